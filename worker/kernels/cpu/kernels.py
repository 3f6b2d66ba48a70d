"""The kernel interface, on the C library."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.collectives.shared_memory import SharedMemoryCollective
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.cpu.adapters import CpuAdapterBank
from shoal.worker.kernels.cpu.arguments import Arguments
from shoal.worker.kernels.cpu.encoder_pass import (
    NativeEncoder,
    attention_fields,
    is_native,
    norm_fields,
)
from shoal.worker.kernels.cpu.fused_pass import FusedPass, NotNative
from shoal.worker.kernels.cpu.library import CPU, GATES, Routines, check, pointer
from shoal.worker.kernels.cpu.packing import PackedLinear, Packer, can_pack
from shoal.worker.kernels.cpu.sampling import CpuSamplingOps
from shoal.worker.kernels.encoder_pass import Encoder, EncoderPass
from shoal.worker.kernels.encoding import LayerNorm, WholeAttention
from shoal.worker.kernels.interface import Decoder, DecoderPass, Kernels
from shoal.worker.kernels.operands import (
    Activation,
    AttentionSpec,
    Batch,
    Convolution,
    ExpertGate,
    ExpertStack,
    ExpertWeight,
    Gating,
    LatentRotation,
    LayerCache,
    Linear,
    Norm,
    Recurrence,
    Rotation,
    StatePlace,
    num_factors,
)
from shoal.worker.kernels.routing import ExpertChoice, RoutingRule


class CpuKernels(Kernels):
    """A list that holds one structure's fields is cffi's way to pass a pointer to it."""

    repeatable = True
    device = CPU
    activation_dtype = torch.float32
    formats = (Floats, Int8, Grouped)

    def __init__(self, routines: Routines, dtype: torch.dtype, threads: int) -> None:
        self.name, self.dtype = f"cpu-{routines.isa}", dtype
        self.sampling_ops = CpuSamplingOps(routines, threads)
        self._routines, self._threads = routines, threads
        self._packer = Packer(routines, threads, dtype)
        self.adapters = CpuAdapterBank(dtype)

    def has_kernel(self, matrix: Matrix) -> bool:
        form = matrix.format
        return super().has_kernel(matrix) and (not isinstance(form, Grouped) or can_pack(form))

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        if not self.has_kernel(matrix):
            return super().pack(matrix, bias)
        return self._packer.pack(matrix, bias)

    def pack_gated(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        if gate.format != up.format or not (self.has_kernel(gate) and self.has_kernel(up)):
            return super().pack_gated(gate, up, bias)
        return self._packer.pack_gated(gate, up, bias)

    def pack_experts(self, count: int, experts: Iterable[ExpertWeight]) -> ExpertStack:
        first = next(experts := iter(experts))
        is_native = all(map(self.has_kernel, first.matrices))
        pack = self._packer.pack_experts if is_native else super().pack_experts
        return pack(count, chain([first], experts))

    def weight_rows(self, linear: Linear, rows: Tensor) -> Tensor:
        if not isinstance(linear, PackedLinear):
            return super().weight_rows(linear, rows)
        held, out = Arguments(), _floats(*rows.shape, linear.in_features)
        ids, count = held.array(rows, torch.int64), rows.numel()
        check(self._routines.weight_rows(self._threads, linear.native, ids, count, pointer(out)))
        return out

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if not isinstance(linear, PackedLinear):
            return super().linear(x, linear)
        return self._multiply(x, linear, None, x.dtype)

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        if not isinstance(linear, PackedLinear):
            return super().logits(x, linear)
        return self._multiply(x, linear, None, torch.float32)

    def gated_linear(self, x: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        if not isinstance(gate_up, PackedLinear):
            return super().gated_linear(x, gate_up, activation)
        return self._multiply(x, gate_up, activation, x.dtype)

    def _multiply(
        self, x: Tensor, linear: PackedLinear, gate: Activation | None, dtype: torch.dtype
    ) -> Tensor:
        count, width = x.shape
        if width != linear.in_features:
            raise ValueError(f"the weight takes {linear.in_features} inputs, not {width}")
        held = Arguments()
        out = torch.empty(count, linear.out_features // num_factors(gate), dtype=dtype, device=CPU)
        self._routines.linear(
            self._threads, linear.native, GATES[gate], held.rows(x), count, held.rows(out)
        )
        return out

    def route(self, x: Tensor, router: Linear, rule: RoutingRule) -> ExpertChoice:
        if router.out_features != rule.routed + rule.shared_gate:
            raise ValueError(f"a router of {router.out_features} outputs does not suit the rule")
        held, logits, weights = Arguments(), self.logits(x, router), _floats(len(x), rule.slots)
        experts = torch.empty_like(weights, dtype=torch.int32)
        choice = (pointer(experts), pointer(weights), *weights.shape)
        self._routines.route(self._threads, [held.rule(rule)], pointer(logits), [choice])
        return ExpertChoice(experts, weights)

    def grouped_linear(
        self,
        x: Tensor,
        stack: ExpertStack,
        choice: ExpertChoice,
        gate: ExpertGate | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(stack.linear, PackedLinear):
            return super().grouped_linear(x, stack, choice, gate, addend)
        assert addend is None  # the library applies adapters itself
        held, (tokens, slots) = Arguments(), choice.experts.shape
        if len(x) not in (tokens, tokens * slots) or x.shape[1] != stack.linear.in_features:
            raise ValueError(f"the experts cannot take an input of {list(x.shape)}")
        out = x.new_empty(tokens * slots, stack.outputs // num_factors(gate))
        chosen = (held.array(choice.experts, torch.int32), pointer(None), tokens, slots)
        work = ([held.stack(stack, gate)], [chosen], held.rows(x), len(x), held.rows(out))
        check(self._routines.grouped_linear(self._threads, *work))
        return out

    def mix(self, x: Tensor, weights: Tensor) -> Tensor:
        held, out = Arguments(), _floats(len(weights), x.shape[1])
        choice = (pointer(None), held.array(weights, torch.float32), *weights.shape)
        rows = held.array(torch.unflatten(x, 0, weights.shape), torch.float32)
        self._routines.mix(self._threads, [choice], rows, x.shape[1], pointer(out))
        return out.to(x.dtype)

    def gate(self, x: Tensor, gates: Tensor, gating: Gating) -> Tensor:
        held, out = Arguments(), _floats(*x.shape)
        both = (held.rows(x.float()), held.rows(gates.float().expand_as(x)))
        self._routines.gate(self._threads, GATES[gating], *both, *out.shape, pointer(out))
        return out.to(x.dtype)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        held, out = Arguments(), _floats(*x.shape)
        values = held.array(x, torch.float32)
        self._routines.gelu_tanh(self._threads, values, x.numel(), pointer(out))
        return out.to(x.dtype)

    def gelu(self, x: Tensor) -> Tensor:
        wide = x.float().contiguous()
        self._routines.gelu(self._threads, pointer(wide), wide.numel())
        return wide.to(x.dtype)

    def add_layer_norm(self, residual: Tensor, update: Tensor | None, norm: LayerNorm) -> Tensor:
        if update is not None and (residual.dtype != torch.float32 or not residual.is_contiguous()):
            residual, update = residual.add_(update), None
        held, out = Arguments(), _floats(*residual.shape)
        if norm.weight.shape != out.shape[1:] or (update is not None and update.shape != out.shape):
            raise ValueError(f"the norm or the update does not suit {list(out.shape)}")
        x, added = (held.array(each, torch.float32) for each in (residual, update))
        own = [norm_fields(held, norm)]
        self._routines.add_layer_norm(self._threads, x, added, *out.shape, own, pointer(out))
        return out.to(residual.dtype)

    def attend_whole(self, qkv: Tensor, attention: WholeAttention, texts: Batch) -> Tensor:
        held, spec = Arguments(), attention.spec
        out = _floats(len(qkv), len(spec.kv_head_of) * spec.head_dim)
        if qkv.shape[1] != 3 * out.shape[1]:
            raise ValueError(f"the heads cannot take an input of {list(qkv.shape)}")
        own = [attention_fields(held, attention)]
        starts = (held.array(texts.query_starts, torch.int32), len(texts.query_starts) - 1)
        rows = (held.array(qkv, torch.float32), len(qkv), pointer(out))
        check(self._routines.attend_whole(self._threads, own, *starts, *rows))
        return out.to(qkv.dtype)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        logits = logits.float().contiguous()
        self._routines.soft_cap(self._threads, pointer(logits), logits.numel(), cap)
        return logits

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        held, out = Arguments(), _floats(*residual.shape)
        x = held.array(residual, torch.float32)
        self._routines.rms_norm(x, *out.shape, [held.norm(norm)], pointer(out))
        return out.to(residual.dtype)

    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        held = Arguments()
        places = ([held.cache(cache)], held.array(slots, torch.int32), keys.shape[0])
        rows = (held.rows(keys), held.rows(values.to(keys.dtype)))
        check(self._routines.write_kv(self._threads, *places, *rows))

    def rotate_and_write(
        self, qkv: Tensor, rotation: Rotation, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        held, rotated = Arguments(), _floats(*qkv.shape).copy_(qkv)
        work = ([held.attention(rotation, cache, spec)], [held.batch(batch)], pointer(rotated))
        check(self._routines.rotate_and_write(self._threads, *work, len(qkv)))
        heads = torch.unflatten(rotated, 1, (-1, spec.head_dim))
        return heads[:, : len(spec.kv_head_of)].to(qkv.dtype)

    def rotate_and_write_latent(
        self,
        absorbed: Tensor,
        turning: Tensor,
        keys: Tensor,
        rotation: LatentRotation,
        cache: LayerCache,
        batch: Batch,
    ) -> Tensor:
        held, (tokens, heads, latent) = Arguments(), absorbed.shape
        queries = _floats(tokens, heads, keys.shape[1])
        queries[..., :latent] = absorbed
        context = ([held.latent_rotation(rotation)], [held.cache(cache)], [held.batch(batch)])
        rows = [held.rows(x.flatten(0, -2).float()) for x in (turning, keys, queries)]
        check(self._routines.rotate_and_write_latent(self._threads, *context, *rows, tokens, heads))
        return queries.to(absorbed.dtype)

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        held, out = (
            Arguments(),
            queries.new_empty(*queries.shape[:2], spec.latent or queries.shape[2]),
        )
        context = ([held.cache(cache)], [held.spec(spec)], [held.batch(batch)])
        rows = (held.rows(queries), queries.shape[0], held.rows(out))
        check(self._routines.attend(self._threads, *context, *rows))
        return out

    def convolve(
        self, x: Tensor, convolution: Convolution, state: StatePlace, batch: Batch
    ) -> Tensor:
        held, out = Arguments(), _floats(len(x), convolution.weight.shape[1])
        work = ([held.convolution(convolution, state)], [held.batch(batch)])
        rows = (held.rows(x.float().expand_as(out)), len(x), pointer(out))
        check(self._routines.convolve(self._threads, *work, *rows))
        return out.to(x.dtype)

    def recur(
        self, qkv: Tensor, steps: Tensor, rule: Recurrence, state: StatePlace, batch: Batch
    ) -> Tensor:
        held, out = Arguments(), _floats(len(qkv), len(rule.rates) * rule.value_dim)
        work = ([held.recurrence(rule, state)], [held.batch(batch)], held.array(qkv, torch.float32))
        rows = (held.rows(steps.float()), len(qkv), pointer(out))
        check(self._routines.recur(self._threads, *work, *rows))
        return out.to(qkv.dtype)

    def bind(self, decoder: Decoder, collective: Collective) -> DecoderPass:
        """One call per step, unless the ranks can only reach each other through Python."""
        peers = collective if isinstance(collective, SharedMemoryCollective) else None
        if peers is not None or collective.size == 1:
            with suppress(NotNative):
                return FusedPass(self._routines, self._threads, decoder, peers)
        return super().bind(decoder, collective)

    def bind_encoder(self, encoder: Encoder) -> EncoderPass | None:
        """One call per step for a lone rank, if the library can run this encoder."""
        return NativeEncoder(self._routines, self._threads, encoder) if is_native(encoder) else None


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=CPU)
