"""The data that the kernels' operations work on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from shoal.worker.formats.interface import Matrix
from shoal.worker.formats.kv import SCALE_BYTES, LeastScales
from shoal.worker.kernels.low_rank.sites import AdapterSite

Activation = Literal["silu", "gelu_tanh", "relu2"]
Gating = Literal["silu", "sigmoid"] | None


@dataclass(frozen=True, slots=True)
class Linear:
    """A weight in the layout that its back end prefers. Only that back end looks inside."""

    in_features: int
    out_features: int
    site: AdapterSite | None = field(default=None, kw_only=True)  # for `Kernels.project`


@dataclass(frozen=True, slots=True)
class PlainLinear(Linear):
    """As its format has it, on the device."""

    matrix: Matrix
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class PiecedLinear(Linear):
    """A `Patchwork`: a product for each piece, with its order of the inputs if it has one."""

    pieces: Sequence[tuple[Linear, Tensor | None]]

    def apply(self, x: Tensor, product: Callable[[Tensor, Linear], Tensor]) -> Tensor:
        parts = [product(x if own is None else x[:, own], each) for each, own in self.pieces]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


@dataclass(frozen=True, slots=True)
class ExpertWeight:
    """One projection of one expert."""

    matrices: Sequence[Matrix]  # one, or a gate and what it multiplies
    bias: Tensor | None = None  # of each in turn


@dataclass(frozen=True, slots=True)
class ExpertStack:
    """The same projection of every expert, as one weight."""

    linear: Linear
    count: int
    outputs: int  # of one expert, gates included
    columns: Tensor | None = None  # int64 [count, inputs]; each expert's, as in a `Piece`


@dataclass(frozen=True, slots=True)
class ClampedGate:
    """gate * sigmoid(slope * gate) * (up + 1), where gate <= limit and |up| <= limit."""

    slope: float
    limit: float


ExpertGate = Activation | ClampedGate


def num_factors(gate: ExpertGate | None) -> int:
    """How many of a product's outputs make one result. A squared ReLU multiplies no other."""
    return 1 if gate in (None, "relu2") else 2


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's KV on one rank: [blocks, KV heads, block_size * head_dim] each.

    The order within the last axis is the back end's own. Blocks may be strided, and a slot that
    was never written may hold anything, NaN included. Latent attention has one tensor as both.
    If the elements are 8-bit codes, each head of a block ends with its tokens' float32 scales.
    """

    keys: Tensor
    values: Tensor
    block_size: int
    least_scales: LeastScales = field(default_factory=LeastScales)

    @property
    def is_rounded(self) -> bool:
        return self.keys.dtype.itemsize == 1

    @property
    def head_dim(self) -> int:
        return self.keys.shape[2] // self.block_size - SCALE_BYTES * self.is_rounded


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
    # The rest is for sequences that have images.
    rotary_positions: Tensor | None = None  # [T]; rows of a `Rotation`'s table, if not `positions`
    last_keys: Tensor | None = None  # [T]; the last position that each attends to, if not its own
    only_windows: bool = False  # whether layers that have no window pass over `last_keys`
    # [K, T, hidden]. Part k joins the hidden state after k + 1 periods of sublayers.
    additions: Tensor | None = None
    addition_period: int = 0

    @property
    def turning_positions(self) -> Tensor:
        return self.positions if self.rotary_positions is None else self.rotary_positions

    def last_keys_for(self, window: int | None) -> Tensor | None:
        return None if self.only_windows and window is None else self.last_keys

    def add_additions(self, residual: Tensor, num_done: int) -> None:
        """Those that are due after so many sublayers."""
        if self.additions is not None:
            count, rest = divmod(num_done, self.addition_period)
            if not rest and 0 < count <= len(self.additions):
                residual += self.additions[count - 1]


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
    chunked: bool = False  # whether p's window starts at the last multiple of its size instead
    latent: int | None = None  # if set, a value is just so many of its key's first elements


@dataclass(frozen=True, slots=True)
class Rotation:
    """What is done to each head of the queries and keys before the keys are stored."""

    query_norm: Norm | None
    key_norm: Norm | None  # with the same `eps`
    # float32 [positions, width]: cosines, then sines. Of a head's first `width` elements,
    # element i turns with element i + width / 2.
    table: Tensor | None
    # (span, rate): the query at position p is multiplied by 1 + rate * log(1 + (p + 1) // span).
    query_growth: tuple[int, float] | None = None
    value_norm: Norm | None = None  # with the same `eps`
    stores_kv: bool = True  # False for a layer that has only queries, and reads another's KV


@dataclass(frozen=True, slots=True)
class LatentRotation:
    """In latent attention, a key is a latent and then a part that turns."""

    norm: Norm  # of the latent
    table: Tensor  # as a `Rotation`'s


@dataclass(frozen=True, slots=True)
class StatePlace:
    """Where one operation's part of every recurrent state lies, in an order of the back end's own.

    A state is floats that fill the blocks of its table in turn, and each block plane by plane.
    In its group's `Batch`, a slot is the index in `block_ids` of the table to write to.
    """

    pool: Tensor  # float32 [planes, blocks, floats]
    offset: int


@dataclass(frozen=True, slots=True)
class Convolution:
    """Each channel is a weighted sum of its last few inputs, which are the state."""

    weight: Tensor  # float32 [taps, channels]; the last tap is of the token itself
    bias: Tensor | None  # float32
    silu: bool


@dataclass(frozen=True, slots=True)
class Recurrence:
    """Each head has a [key_dim, value_dim] state S, and a step d = softplus(a + bias) a token.

    A token decays S by exp(rate * d), adds key ⊗ u, and gives Sᵀ query. In Mamba-2, u = d * value.
    By the delta rule, u = sigmoid(b) * (value - Sᵀ key), and queries and keys are first scaled to
    the lengths 1 / sqrt(key_dim) and 1.
    """

    key_head_of: Tensor  # int32 [heads]
    key_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor  # float32 [heads], as are the next two
    step_bias: Tensor
    skip: Tensor | None  # Mamba-2 adds value * skip to the result. None means the delta rule.
    step_limits: tuple[float, float] = (0.0, math.inf)
