"""The operands of what an encoder needs beside a decoder's operations."""

from dataclasses import dataclass

from torch import Tensor

from shoal.worker.kernels.operands import AttentionSpec, LayerCache, Rotation


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Tensor  # in the activations' dtype, as is the bias
    bias: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class WholeAttention:
    """Every token of a text sees every other. Each query head has a KV head of its own."""

    rotation: Rotation  # with no norms
    spec: AttentionSpec
    cache: LayerCache  # room for one layer's keys and values, for a back end that needs it
    radius: int | None = None  # `spec.relative_bias` hides all further keys, so they may be skipped
