"""The operations that a back end provides.

Activations are packed, [tokens, width]. A back end that sets `repeatable` sums each output
element in one fixed order, whatever else is in the batch and however a prompt was chunked.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.engine.sampling.ops import SamplingOps
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.interface import Matrix, Patchwork, WeightFormat, join
from shoal.worker.kernels.encoding import LayerNorm, WholeAttention
from shoal.worker.kernels.low_rank.bank import AdapterBank
from shoal.worker.kernels.low_rank.plain import add_changes
from shoal.worker.kernels.low_rank.sites import AdapterSite
from shoal.worker.kernels.operands import (
    Activation,
    AttentionSpec,
    Batch,
    ClampedGate,
    Convolution,
    ExpertGate,
    ExpertStack,
    ExpertWeight,
    Gating,
    LatentRotation,
    LayerCache,
    Linear,
    Norm,
    PiecedLinear,
    PlainLinear,
    Recurrence,
    Rotation,
    StatePlace,
)
from shoal.worker.kernels.routing import ExpertChoice, RoutingRule, choose_experts

_DECODED_AT_ONCE = 1 << 22  # weights, of a format that has no kernel


# (normed states [T, hidden], a batch per cache group, ...) -> the same shape, on every rank
Body = Callable[[Tensor, Sequence[Batch], "Kernels", Collective], Tensor]


@dataclass(frozen=True, slots=True)
class Sublayer:
    """hidden = scale * (hidden + gain * after(body(before(hidden))))"""

    before: Norm | None
    body: Body
    after: Norm | None = None
    gain: float = 1.0
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Decoder:
    """Everything between the embedding and the output projection, or one stage of that."""

    sublayers: Sequence[Sublayer]
    final_norm: Norm | None  # None if another stage follows
    # For a draft head: each pass leaves in `tapped`, side by side, every token's hidden state
    # after each of these numbers of sublayers, which ascend.
    taps: Sequence[int] = ()
    tapped: Tensor | None = None  # [the most tokens of a step, taps * hidden]


# (embeddings [T, hidden], a batch per cache group, int32 rows [R]) -> normed states [R, hidden].
# Without a final norm it gives every token's hidden state. It may overwrite the embeddings.
DecoderPass = Callable[[Tensor, Sequence[Batch], Tensor], Tensor]


class Kernels(ABC):
    """Weights and KV have the model's dtype unless rounded. Activations may be wider: an operation
    accepts the model's dtype or `activation_dtype`, and returns the dtype that it was given."""

    name: str  # for start-up and status, such as "cpu-avx512"
    repeatable: bool
    capturable = False  # whether no operation waits for the device, so that graphs can hold them
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    sampling_ops: SamplingOps
    formats: Collection[type[WeightFormat]] = ()  # those that it multiplies without decoding

    @cached_property
    def adapters(self) -> AdapterBank:
        return AdapterBank(self.device, self.dtype)

    def do_without(self, names: Collection[str]) -> None:  # noqa: B027 (most have no parts)
        """From now on, replace the parts that these checks are of. Other names are ignored."""

    def has_kernel(self, matrix: Matrix) -> bool:
        return type(matrix.format) in self.formats and not isinstance(matrix, Patchwork)

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        """Take a weight of any size and format, on any device, for `linear`."""
        if isinstance(matrix, Patchwork):
            heights = [piece.matrix.outputs for piece in matrix.pieces]
            biases = [None] * len(heights) if bias is None else bias.split(heights)
            pieces = [
                (self.pack(own, each), None if columns is None else columns.to(self.device))
                for (own, columns), each in zip(matrix.pieces, biases, strict=True)
            ]
            return PiecedLinear(matrix.inputs, matrix.outputs, pieces)
        self.repeatable &= self.has_kernel(matrix)
        if bias is not None:
            bias = bias.detach().to(self.device, self.dtype, copy=True).to(self.activation_dtype)
        return PlainLinear(matrix.inputs, matrix.outputs, matrix.copy_to(self.device), bias)

    def pack_gated(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        """Take the two weights for `gated_linear`. `bias` is the gate's, then the other's."""
        return self.pack(join([gate, up]), bias)

    def pack_experts(self, count: int, experts: Iterable[ExpertWeight]) -> ExpertStack:
        """Take the weights for `grouped_linear`. Only one expert's are held at a time."""
        for index, expert in enumerate(experts):
            own = join(expert.matrices)
            if index == 0:
                self.repeatable &= self.has_kernel(own)
                total = count * own.outputs
                parts = [p.new_empty(total, *p.shape[1:], device=self.device) for p in own.parts]
                matrix, bias = replace(own, parts=tuple(parts)), None
                if expert.bias is not None:
                    bias = torch.zeros(total, dtype=self.activation_dtype, device=self.device)
            rows = slice(index * own.outputs, (index + 1) * own.outputs)
            for whole, part in zip(parts, own.parts, strict=True):
                whole[rows] = part.to(self.device)
            if bias is not None and expert.bias is not None:
                bias[rows] = expert.bias.to(self.device, self.dtype)
        return ExpertStack(PlainLinear(own.inputs, total, matrix, bias), count, own.outputs)

    def weight_rows(self, linear: Linear, rows: Tensor) -> Tensor:
        """Rows of the original weight, as activations. A tied embedding needs no second copy."""
        assert isinstance(linear, PlainLinear)
        return linear.matrix.rows(rows).decode(self.activation_dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        """This form decodes the weight as it goes, a few rows at a time."""
        if isinstance(linear, PiecedLinear):
            return linear.apply(x, self.project)
        assert isinstance(linear, PlainLinear)
        matrix, bias, parts = linear.matrix, linear.bias, []
        height = max(_DECODED_AT_ONCE // max(matrix.inputs, 1), 1)
        for start in range(0, max(matrix.outputs, 1), height):
            rows = slice(start, start + height)
            weight = matrix.rows(rows).decode(x.dtype)
            parts.append(F.linear(x, weight, None if bias is None else bias[rows].to(x.dtype)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def project(self, x: Tensor, linear: Linear) -> Tensor:
        """`linear`, plus what each row's adapter adds."""
        return self.adapted(self.linear(x, linear), x, linear)

    def adapted(
        self, out: Tensor, x: Tensor, linear: Linear, choice: ExpertChoice | None = None
    ) -> Tensor:
        """Add what adapters do to `out`, which the weight has made of rows or token ids `x`.

        A weight has no `site` if the back end's own operations have done that already.
        """
        if (site := linear.site) and (rows := self.adapters.rows) and out.numel():
            experts = None if choice is None else choice.experts
            slots = rows.scored if site.origin.use == "scored" else rows.tokens
            self.add_low_rank(
                out, x, site, slots[: len(out if experts is None else experts)], experts
            )
        return out

    def add_low_rank(
        self, out: Tensor, x: Tensor, site: AdapterSite, slots: Tensor, experts: Tensor | None
    ) -> None:
        """`slots` has each token's. With `experts`, the rows are as in `grouped_linear`."""
        add_changes(out, x, site, slots, experts)

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        """`linear` with a float32 result."""
        return self.linear(x, linear).float()

    def gated_linear(self, x: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        """activation(x @ gate.T) * (x @ up.T), or its first factor if the activation has one."""
        return self.activate(self.project(x, gate_up), activation)

    def activate(self, both: Tensor, kind: ExpertGate) -> Tensor:
        """What `gated_linear` does after its product."""
        if kind == "relu2":
            return both.relu().square()
        gate, up = both.tensor_split(2, dim=-1)
        if isinstance(kind, ClampedGate):
            gate, up = gate.clamp(max=kind.limit), up.clamp(-kind.limit, kind.limit)
            return (up + 1) * (gate * (kind.slope * gate).sigmoid())
        return self.gate(up, gate, kind) if kind == "silu" else up * self.gelu_tanh(gate)

    def route(self, x: Tensor, router: Linear, rule: RoutingRule) -> ExpertChoice:
        return self.choose(self.adapted(self.router_logits(x, router), x, router), rule)

    def router_logits(self, x: Tensor, router: Linear) -> Tensor:
        """The router's weight is floats, perhaps wider than `x`. Its logits are float32."""
        return self.linear(x.float(), router)

    def choose(self, logits: Tensor, rule: RoutingRule) -> ExpertChoice:
        return choose_experts(logits, rule)

    def choose_all(self, tokens: int, count: int) -> ExpertChoice:
        """Slot i goes to expert i, so that `grouped_linear` can give each head its own matrix."""
        experts = torch.arange(count, dtype=torch.int32, device=self.device).expand(tokens, -1)
        weight = torch.ones((), dtype=torch.float32, device=self.device)
        return ExpertChoice(experts, weight.expand(tokens, count))

    def project_grouped(
        self, x: Tensor, stack: ExpertStack, choice: ExpertChoice, gate: ExpertGate | None = None
    ) -> Tensor:
        """`grouped_linear`, with what each token's adapter adds."""
        if gate is None or stack.linear.site is None or self.adapters.rows is None:
            return self.adapted(
                self.grouped_linear(x, stack, choice, gate), x, stack.linear, choice
            )
        addend = x.new_zeros(choice.experts.numel(), stack.outputs)
        addend = self.adapted(addend, x, stack.linear, choice)
        return self.grouped_linear(x, stack, choice, gate, addend)

    def grouped_linear(
        self,
        x: Tensor,
        stack: ExpertStack,
        choice: ExpertChoice,
        gate: ExpertGate | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """A row for each slot of each token, by its expert's weight. `addend` precedes the gate.

        `x` has those rows too, or one for each token. This form waits for the device.
        """
        whole, experts = stack.linear, choice.experts.flatten()
        assert isinstance(whole, PlainLinear)
        out, sharing = x.new_empty(len(experts), stack.outputs), len(experts) // len(x)
        for expert, rows in enumerate(experts.argsort().split(experts.bincount().tolist())):
            if len(rows):
                own = slice(expert * stack.outputs, (expert + 1) * stack.outputs)
                bias = None if whole.bias is None else whole.bias[own]
                linear = PlainLinear(whole.in_features, stack.outputs, whole.matrix.rows(own), bias)
                out[rows] = self.linear(x[rows // sharing], linear)
        out = out if addend is None else out + addend
        return self.activate(out, gate) if gate else out

    def mix(self, x: Tensor, weights: Tensor) -> Tensor:
        """Add up each token's rows of `x`, times its float32 weights, from first slot to last."""
        rows = torch.unflatten(x, 0, weights.shape)
        total = rows[:, 0] * weights[:, :1]
        for slot in range(1, weights.shape[1]):
            total.addcmul_(rows[:, slot], weights[:, slot, None])
        return total.to(x.dtype)

    def gate(self, x: Tensor, gates: Tensor, gating: Gating) -> Tensor:
        """x * gating(gates), element by element. The rows of both may be strided."""
        wide = gates.float()
        return (x * (getattr(F, gating)(wide) if gating else wide)).to(x.dtype)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def gelu(self, x: Tensor) -> Tensor:
        """The exact one. It may overwrite `x`."""
        return F.gelu(x)

    def add_layer_norm(self, residual: Tensor, update: Tensor | None, norm: LayerNorm) -> Tensor:
        """Add `update` to `residual` in place, and return the LayerNorm of the sum."""
        if update is not None:
            residual += update
        return F.layer_norm(residual, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def attend_whole(self, qkv: Tensor, attention: WholeAttention, texts: Batch) -> Tensor:
        """[T, heads * head_dim], for texts that are all in this step. It may overwrite `qkv`."""
        cache, spec = attention.cache, attention.spec
        queries = self.rotate_and_write(qkv, attention.rotation, cache, spec, texts)
        return self.attend(queries, cache, spec, texts).flatten(1)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap). It may overwrite them."""
        return logits.div_(cap).tanh_().mul_(cap)

    @abstractmethod
    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to `residual` in place, and return the RMSNorm of the sum."""

    @abstractmethod
    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        """Store [T, KV heads, head_dim] keys and values, which may be strided."""

    @abstractmethod
    def rotate_and_write(
        self, qkv: Tensor, rotation: Rotation, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        """Norm and rotate queries and keys, store the KV, and return [T, heads, head_dim]."""

    @abstractmethod
    def rotate_and_write_latent(
        self,
        absorbed: Tensor,
        turning: Tensor,
        keys: Tensor,
        rotation: LatentRotation,
        cache: LayerCache,
        batch: Batch,
    ) -> Tensor:
        """Norm, rotate and store [T, head_dim] keys. Return [T, heads, head_dim] queries, each of
        which is its `absorbed` part and then its `turning` part, rotated."""

    @abstractmethod
    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        """Paged attention of [T, heads, head_dim] queries, which may be strided.

        The result has that shape too, but for `spec.latent`.
        """

    @abstractmethod
    def convolve(
        self, x: Tensor, convolution: Convolution, state: StatePlace, batch: Batch
    ) -> Tensor:
        """Of [T, channels], whose rows may be strided; the same shape."""

    @abstractmethod
    def recur(
        self, qkv: Tensor, steps: Tensor, rule: Recurrence, state: StatePlace, batch: Batch
    ) -> Tensor:
        """[T, heads * value_dim]. `steps` has each head's a, then its b. It may overwrite `qkv`.

        It goes token by token in a prompt too, so that no bit depends on where that was cut.
        """

    def copy_blocks(self, pool: Tensor, copies: Tensor) -> None:
        """In a [planes, blocks, bytes] pool, copy each int32 (source, target) pair."""
        sources, targets = copies.long().unbind(1)
        pool[:, targets] = pool[:, sources]

    def bind(self, decoder: Decoder, collective: Collective) -> DecoderPass:
        """The decoder's forward pass. A back end may replace it with fewer, larger calls."""

        def tap(residual: Tensor, num_done: int) -> None:
            for index, wanted in enumerate(decoder.taps):
                if wanted == num_done and decoder.tapped is not None:
                    tokens, hidden = residual.shape
                    decoder.tapped[:tokens, index * hidden : (index + 1) * hidden] = residual

        def forward(residual: Tensor, batches: Sequence[Batch], rows: Tensor) -> Tensor:
            update = None
            for num_done, sublayer in enumerate(decoder.sublayers):
                batches[0].add_additions(residual, num_done)
                if sublayer.before:
                    x = self.add_rms_norm(residual, update, sublayer.before)
                else:
                    x = residual if update is None else residual.add_(update)
                tap(residual, num_done)
                update = sublayer.body(x, batches, self, collective)
                if sublayer.after:
                    update = self.add_rms_norm(update, None, sublayer.after)
                if sublayer.gain != 1:
                    update *= sublayer.gain
                if sublayer.scale != 1:
                    residual *= sublayer.scale
                    update *= sublayer.scale
            batches[0].add_additions(residual, len(decoder.sublayers))
            if decoder.final_norm is None:
                return residual if update is None else residual.add_(update)
            states = self.add_rms_norm(residual, update, decoder.final_norm)
            tap(residual, len(decoder.sublayers))
            return states[rows]

        return forward
