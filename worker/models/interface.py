"""What a rank needs from a model family: a blueprint from the config, and then the loaded model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shoal.engine.cache.image_room import ImageBytes, ImageShape
from shoal.engine.cache.memory_plan import CacheShape, Footprint
from shoal.engine.errors import SetupError
from shoal.engine.images.placed import PlacedImage
from shoal.engine.plan import Capacity, Ints
from shoal.engine.scheduling.image_queue import ImageWork
from shoal.engine.settings import EngineSettings
from shoal.worker.adapters.room import adapter_room
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats import format_for
from shoal.worker.formats.kv import KvFormat
from shoal.worker.formats.published.scheme import OUTPUT_PROJECTION, Scheme
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Batch
from shoal.worker.loading.weights import Weights
from shoal.worker.models.cache_layout import CacheLayout
from shoal.worker.models.sharding import EMBEDDING, Division, Heads, MatrixShape
from shoal.worker.models.stored_parts import BlockPart, in_planes
from shoal.worker.vision.families.interface import DecoderTraits, ImageFamily

_SAMPLER_COPIES = 3  # of a step's logits, on rank 0
_RUNTIME_BYTES = 96 << 20


@dataclass(frozen=True, slots=True)
class StepImages:
    """The tokens of a step that stand for parts of images."""

    rows: Tensor  # int64 [N]
    embeddings: Tensor  # [N, hidden]
    # int64 [N, 3]: the positions by which each rotates for time, height and width, if it does.
    # Token i's angles then belong in row `max_model_len + i` of the rotary tables.
    places: Tensor | None


@dataclass(frozen=True, slots=True)
class DeviceStep:
    """A `StepPlan` as int32 tensors on the device."""

    token_ids: Tensor  # none negative
    batches: Sequence[Batch]  # one for each cache group
    scored_rows: Tensor
    attached_ids: Tensor | None = None  # of the attachments that this step encodes
    attached: Batch | None = None  # those attachments, as sequences in the group that holds them
    images: StepImages | None = None


class Tower(Protocol):
    family: ImageFamily
    features: Tensor  # [slots, 1 + deep layers, hidden]

    def attach(self, capacity: Capacity) -> None: ...

    def start(self, image: PlacedImage, slots: Ints) -> ImageWork:
        """An `ImageEncoder`."""


class TowerPlan(Protocol):
    traits: DecoderTraits
    shape: ImageShape
    feature_shape: tuple[int, int]  # of one token's: 1 + deep layers, and the hidden size
    weight_bytes: int
    cost: ImageBytes

    def load(self, weights: Weights, kernels: Kernels) -> Tower: ...


class Model(ABC):
    """One rank's slice of a model. Every rank makes the same calls."""

    role = ""  # how a check's name tells it from the model that is served
    capturable = True  # whether to try to hold its steps in graphs
    runs_foreign_code = False  # which, unlike Shoal's own, may wait for the device or keep state
    tower: Tower | None = None  # on rank 0, if the model takes images

    @abstractmethod
    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        """Keep KV in this pool from now on."""

    def verify(self) -> None:  # noqa: B027 (most models have nothing to prove)
        """Raise `SetupError` on rank 0 if the answers would be wrong. Comes before `attach`."""

    def reset(self) -> None:  # noqa: B027 (most models keep everything in the pool)
        """Forget whatever one step leaves for the next outside the pool."""

    @abstractmethod
    def forward(self, step: DeviceStep) -> Tensor | None:
        """Float32 logits of the scored rows on rank 0, and None on the others."""


class TwoStageModel(Model):
    """The layers' work depends on a step's tokens, and the last projection's on its scored rows."""

    @abstractmethod
    def states(self, step: DeviceStep) -> Tensor:
        """What the output projection reads, for each scored row, on every rank."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor | None: ...

    def forward(self, step: DeviceStep) -> Tensor | None:
        return self.logits(self.states(step))


class Blueprint(ABC):
    """How a model divides among the ranks and what each needs, worked out without its weights."""

    name: str  # for start-up, such as "fused decoder"
    repeatable = False  # whether kernels that repeat make the whole model repeat
    generates = True  # False if a scored row is a text's vector, and not logits to draw from
    takes_adapters = False
    takes_stages = False
    vocab_size: int
    context: CacheShape
    layout: CacheLayout
    heads: Sequence[Heads]  # of each rank
    tower: TowerPlan | None = None

    def __init__(self, settings: EngineSettings, scheme: Scheme | None = None) -> None:
        self.settings, self.scheme = settings, scheme
        if not self.takes_stages and (settings.pipeline_parallel > 1 or settings.pipeline_layers):
            raise SetupError(
                f"pipeline_parallel needs a fused decoder, and the model runs as {self.name}; "
                "use --tensor-parallel"
            )
        self.size = settings.tensor_parallel  # the ranks of one stage; stages follow each other
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.activation_bytes = self.dtype.itemsize if settings.device == "cuda" else 4
        self.format = format_for(settings.quantization, self.dtype)
        self.kv_format = KvFormat.named(settings.kv_cache_dtype, self.dtype)
        self.notes: list[str] = []

    def division(self, rank: int) -> Division:
        """Gathers are cheap in a host's shared memory, and between GPUs they are not."""
        exact = self.settings.device == "cpu" or self.settings.deterministic
        # Inputs that are dealt into groups out of order cannot be cut without padding.
        exact = exact or bool(self.scheme and self.scheme.reorders_inputs)
        return Division(rank % self.size, self.size, exact)

    def layers_of(self, rank: int) -> range | None:
        """Those of the rank's stage, if there are several."""
        return None

    @abstractmethod
    def kv_shapes(self, rank: int) -> Iterable[tuple[int, int]]:
        """The number and size of the rank's KV heads, in each layer that has any."""

    def stored_parts(self, rank: int) -> Iterable[BlockPart]:
        """All that the rank keeps in blocks which have names."""
        size = self.settings.block_size
        head_bytes = size * self.kv_format.dtype.itemsize
        layers = [
            (own, head_bytes * self.kv_format.width(1, dim)) for own, dim in self._kv_heads(rank)
        ]
        return in_planes(self.layout, self.pool_shape(rank, 1, size)[2], layers)

    def _kv_heads(self, rank: int) -> Iterable[tuple[range, int]]:
        """Which KV heads the rank has and their size, for each layer of the `layout`."""
        return [(self.heads[rank].kv, dim) for _, dim in self.kv_shapes(rank)]

    def kv_width(self, rank: int) -> int:
        return max(heads * size for heads, size in self.kv_shapes(rank))

    def state_bytes(self, rank: int) -> int:
        """The rank's part of one sequence's recurrent state."""
        return 0

    def pool_shape(self, rank: int, num_blocks: int, block_size: int) -> tuple[int, int, int]:
        """In bytes."""
        width = max(self.kv_format.width(*shape) for shape in self.kv_shapes(rank))
        return self.layout.pool_shape(
            num_blocks, block_size * width * self.kv_format.dtype.itemsize
        )

    @abstractmethod
    def footprint(self, rank: int) -> Footprint: ...

    @abstractmethod
    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        """Read the part of `collective`'s stage and rank, without calling on the other ranks."""

    def _num_bytes(self, outputs: int, inputs: int, module: str = "") -> int:
        stored = self.scheme.format_of(module) if self.scheme and module != EMBEDDING else None
        rounded = (
            self.format.for_tables() if module in (EMBEDDING, OUTPUT_PROJECTION) else self.format
        )
        return (stored or rounded).num_bytes(outputs, inputs)

    def _footprint(
        self,
        rank: int,
        matrices: Sequence[MatrixShape],
        plain_bytes: int,
        activations: int,
        per_position: int = 0,
    ) -> Footprint:
        """`matrices` are shapes, and `activations` counts the elements alive for each token."""
        itemsize, has_adapters = self.dtype.itemsize, self.takes_adapters and self.generates
        gives_logits = self.size > 1 and rank < self.size  # the first stage's ranks each have some
        logits = -(-self.vocab_size // self.size) if gives_logits else 0
        if rank == 0:
            logits += (1 + _SAMPLER_COPIES) * self.vocab_size
        images = ImageBytes()
        if self.tower:
            # A step's features, as they come and as they are laid out.
            activations += 2 * math.prod(self.tower.feature_shape)
            if rank == 0:
                plain_bytes, images = plain_bytes + self.tower.weight_bytes, self.tower.cost
        return Footprint(
            weights=sum(self._num_bytes(*shape) for shape in matrices) + plain_bytes,
            per_slot=math.prod(self.pool_shape(rank, num_blocks=1, block_size=1)),
            per_token=activations * self.activation_bytes,
            per_row=4 * logits,
            per_position=per_position,
            runtime=_RUNTIME_BYTES,
            adapters=adapter_room(self.settings, matrices, itemsize) if has_adapters else 0,
            images=images,
        )
