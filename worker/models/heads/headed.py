"""A fused decoder that keeps each step's hidden states, for the draft head beside it."""

from dataclasses import replace
from functools import partial

from shoal.engine.cache.memory_plan import Footprint
from shoal.engine.plan import Capacity
from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Decoder, DecoderPass, Kernels
from shoal.worker.loading.weights import Weights
from shoal.worker.models.fused import FusedBlueprint, FusedDecoder
from shoal.worker.models.heads.interface import HeadPlan, ModelEnds
from shoal.worker.models.heads.passes import PlacedHead
from shoal.worker.models.interface import Model
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.interface import PoolPlaces


class HeadedBlueprint(FusedBlueprint):
    """The head's layer follows the model's in the pool, in the same blocks."""

    def __init__(self, plain: FusedBlueprint, head: HeadPlan) -> None:
        super().__init__(plain.architecture, plain.settings, plain.scheme, beside=head.needs)
        self.head = head
        self.notes.append(f"drafts come from {head.title}")

    def footprint(self, rank: int) -> Footprint:
        footprint = super().footprint(rank)
        tapped = len(self.head.taps) * self.hidden * self.activation_bytes
        return replace(footprint, per_token=footprint.per_token + tapped)

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        return HeadedDecoder(self, weights, kernels, collective)


class HeadedDecoder(FusedDecoder):
    head: PlacedHead

    def __init__(
        self, blueprint: HeadedBlueprint, weights: Weights, kernels: Kernels, collective: Collective
    ) -> None:
        self._plan = blueprint.head
        super().__init__(blueprint, weights, kernels, collective)

    def _load_beside(self, slices: Slices) -> None:
        ends = ModelEnds(
            partial(self._vocabulary.embed, table=self._embedding),
            self._final_norm,
            partial(self._vocabulary.logits, head=self._head),
        )
        self._layer = self._plan.load(replace(slices, adaptable=False), ends, self._collective)

    def _bind(self, decoder: Decoder, places: PoolPlaces, capacity: Capacity) -> DecoderPass:
        widths = len(self._plan.taps) * self._blueprint.hidden, self._plan.hidden
        self.head = PlacedHead(
            self._layer, places, capacity, *widths, self._kernels, self._collective
        )
        tapping = replace(decoder, taps=self._plan.taps, tapped=self.head.tapped)
        return super()._bind(tapping, places, capacity)
