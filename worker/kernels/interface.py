"""The operations that a back end provides, and the data that they work on.

Activations are packed, [tokens, width]. A back end that sets `repeatable` sums each output
element in one fixed order, whatever else is in the batch and however a prompt was chunked.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shoal.engine.sampling.ops import SamplingOps
from shoal.worker.collectives.interface import Collective

Activation = Literal["silu", "gelu_tanh"]
Quantization = Literal["int8"]


@dataclass(frozen=True, slots=True)
class Linear:
    """A weight in the layout that its back end prefers. Only that back end reads `weight`."""

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    scale: Tensor | None = None  # float32, one per output, if `weight` is quantized


def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round an [out, in] weight to int8. Row r is then about `result[r] * scale[r]`."""
    result = torch.empty_like(weight, dtype=torch.int8)
    scale = weight.new_ones(len(weight), dtype=torch.float32)
    for start in range(0, len(weight) if weight.numel() else 0, 1024):  # bounds the float32 copy
        rows = slice(start, start + 1024)
        wide = weight[rows].float()
        scale[rows] = (wide.abs().amax(1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        result[rows] = (wide / scale[rows, None]).round()
    return result, scale


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's KV on one rank: [blocks, KV heads, block_size * head_dim] each.

    The order within the last axis is the back end's own. Blocks may be strided, and a slot that
    was never written may hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor
    block_size: int


@dataclass(frozen=True, slots=True)
class Batch:
    """A `StepPlan`, seen by one cache group, as int32 tensors on the device."""

    positions: Tensor  # [T]
    slots: Tensor  # [T]; block * block_size + offset; a negative slot (padding) is not written
    query_starts: Tensor  # [S + 1]
    context_lens: Tensor  # [S]; 0 marks a padding sequence, which reads nothing
    block_ids: Tensor
    table_starts: Tensor  # [S]
    max_query_len: int
    max_context_len: int  # an upper bound


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """How one layer attends on one rank."""

    kv_head_of: Tensor  # int32 [query heads], ascending; groups may differ in size
    head_dim: int
    scale: float
    window: int | None = None  # position p attends to (p - window, p]
    softcap: float | None = None
    sinks: Tensor | None = None  # float32 [query heads]; a logit that only joins the denominator
    causal: bool = True  # False reads the whole context, as cross-attention does
    # float32 [query heads, 2 * reach + 1], added to scaled scores; key position minus query
    # position, clamped to the reach, picks the column (0 is the middle one).
    relative_bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    """One rank's slice of a Llama-family layer. Only rank 0 holds `output` and `down` biases."""

    attention_norm: Tensor
    qkv: Linear  # queries, then keys, then values
    query_norm: Tensor | None  # [head_dim]; RMSNorm of each head, before the rotation
    key_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear  # from `pack_gated`
    down: Linear
    attention: AttentionSpec
    cache: LayerCache
    group: int  # the cache group, and so the `Batch`, of this layer


@dataclass(frozen=True, slots=True)
class Decoder:
    """Everything between the embedding and the output projection."""

    layers: Sequence[DecoderLayer]
    final_norm: Tensor
    norm_eps: float
    activation: Activation
    rotary: Tensor  # float32 [positions, head_dim]: cosines, then sines; pairs (i, i + half)


# (embeddings [T, hidden], a batch per cache group, int32 rows [R]) -> normed states [R, hidden].
# It may overwrite the embeddings.
DecoderPass = Callable[[Tensor, Sequence[Batch], Tensor], Tensor]


class Kernels(ABC):
    """Weights and KV have the model's dtype. Activations may be wider: an operation accepts the
    model's dtype or `activation_dtype`, and returns the dtype that it was given."""

    name: str  # for start-up and status, such as "cpu-avx512"
    repeatable: bool
    capturable = False  # whether no operation waits for the device, so that graphs can hold them
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    sampling_ops: SamplingOps
    quantization: Quantization | None = None  # what `pack` does to every weight

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Take an [out, in] weight of any size, on any device, for `linear`."""

    def pack_gated(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> Linear:
        """Take the two weights for `gated_linear`. `bias` is the gate's, then the other's."""
        return self.pack(torch.cat([gate, up]), bias)

    @abstractmethod
    def weight_rows(self, linear: Linear, rows: Tensor) -> Tensor:
        """Rows of the original weight, as activations. A tied embedding needs no second copy."""

    @abstractmethod
    def linear(self, x: Tensor, linear: Linear) -> Tensor: ...

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        """`linear` with a float32 result."""
        return self.linear(x, linear).float()

    @abstractmethod
    def gated_linear(self, x: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        """activation(x @ gate.T) * (x @ up.T)"""

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return torch.nn.functional.gelu(x, approximate="tanh")

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the RMSNorm of the sum."""

    @abstractmethod
    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        """Store [T, KV heads, head_dim] keys and values, which may be strided."""

    @abstractmethod
    def rotate_and_write(
        self, qkv: Tensor, layer: DecoderLayer, decoder: Decoder, batch: Batch
    ) -> Tensor:
        """Norm and rotate queries and keys, store the KV, and return [T, heads, head_dim]."""

    @abstractmethod
    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        """Paged attention of [T, heads, head_dim] queries, which may be strided; the same shape."""

    def copy_blocks(self, pool: Tensor, copies: Tensor) -> None:
        """In a [planes, blocks, elements] pool, copy each int32 (source, target) pair."""
        sources, targets = copies.long().unbind(1)
        pool[:, targets] = pool[:, sources]

    def bind(self, decoder: Decoder, collective: Collective) -> DecoderPass:
        """The decoder's forward pass. A back end may replace it with fewer, larger calls."""

        def forward(residual: Tensor, batches: Sequence[Batch], rows: Tensor) -> Tensor:
            update, eps = None, decoder.norm_eps
            for layer in decoder.layers:
                batch = batches[layer.group]
                x = self.add_rms_norm(residual, update, layer.attention_norm, eps)
                queries = self.rotate_and_write(self.linear(x, layer.qkv), layer, decoder, batch)
                x = self.attend(queries, layer.cache, layer.attention, batch).flatten(1)
                update = collective.all_reduce(self.linear(x, layer.output))
                x = self.add_rms_norm(residual, update, layer.mlp_norm, eps)
                x = self.gated_linear(x, layer.gate_up, decoder.activation)
                update = collective.all_reduce(self.linear(x, layer.down))
            return self.add_rms_norm(residual, update, decoder.final_norm, eps)[rows]

        return forward
