"""A mixture of experts. Each expert is divided among ranks as an MLP is, so all work alike."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shoal.engine.errors import SetupError
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.interface import Matrix, Patchwork, join
from shoal.worker.kernels.bodies import Mixture, SharedBeside
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.low_rank.sites import StoredPart, end_to_end
from shoal.worker.kernels.operands import ClampedGate, ExpertGate, ExpertWeight, num_factors
from shoal.worker.loading.stacked_experts import Stacking, UnstackedExperts
from shoal.worker.models.expert_parts import ExpertParts
from shoal.worker.models.sharding import Division, MatrixShape, named, shifted, split_width
from shoal.worker.models.slices import Part, Slices, stacked
from shoal.worker.models.sublayers.interface import (
    BodyPlan,
    Needs,
    PoolPlaces,
    RmsNorm,
)
from shoal.worker.models.sublayers.mlp import MlpPlan
from shoal.worker.models.sublayers.router import RouterPlan

__all__ = ["ClampedGate", "MixturePlan", "SharedExpert", "Stacking"]

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Finer than an MLP's: experts are most of a model, and the fullest rank sets the pool for all.
_ALIGNMENT = 32
_TILE_BYTES = 64  # for each input: the most that the CPU kernels pad one expert's rows by

_PartsOfExpert = Callable[[int], Sequence[StoredPart]]


class SharedExpert(NamedTuple):
    """An MLP that every token goes through. If it can, it runs as so many more experts."""

    name: str
    width: int
    projections: Sequence[str] = _PROJECTIONS


class _Source(NamedTuple):
    """Where one expert is stored: from column `start` of an MLP that is `width` wide."""

    slices: Slices
    names: Sequence[str]  # of the gate, up and down projections; the first may be two, or missing
    width: int
    start: int
    bias: bool


@dataclass(frozen=True, slots=True)
class MixturePlan(BodyPlan):
    """Experts load from a tensor each, or from the stacks that transformers keeps them in."""

    names: Sequence[str]  # each way that checkpoints name it
    router: RouterPlan
    width: int  # of one expert
    gate: ExpertGate
    projections: Sequence[str] = _PROJECTIONS  # of experts that are stored apart
    stacking: Stacking = field(default_factory=Stacking)
    bias: bool = False
    shared: SharedExpert | None = None
    norms: tuple[RmsNorm, RmsNorm] | None = None  # of the router's input, and of the experts'

    def __post_init__(self) -> None:
        if not self.width:
            raise SetupError("the config has experts, but gives them no width")

    def needs(self, hidden: int, division: Division) -> Needs:
        columns, rule = self._columns(division), self.router.rule
        own, down = len(columns[division.rank]), division.merge_shape(hidden, columns)
        gate_up = num_factors(self.gate) * own
        shared = -(-self.shared.width // self.width) if self.shared else 0

        def experts(count: int, name: str, projections: Sequence[str]) -> list[MatrixShape]:
            module = f"{self.names[0]}.{name}.{projections[-1]}"
            return named(module, (count * gate_up, hidden), (count * down[0], down[1]))

        matrices = experts(rule.routed, "experts.0", self.projections)
        if self.shared:
            matrices += experts(shared, self.shared.name, self.shared.projections)
        count, router = rule.routed + shared, self.router.most_bytes(hidden)
        return Needs(
            matrices,
            activations=rule.routed + (rule.chosen + shared) * (own + down[1] + hidden),
            plain_bytes=router + 4 * count * (2 * own + down[0]) * self.bias,
            spare_bytes=count * _TILE_BYTES * max(hidden, down[1]),
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        if self.shared and not self._shared_is_like_the_others(self._inside(slices), self.shared):
            return self._load_apart(slices, self.shared)
        mixture = self.mixture(slices, slices.hidden)
        return lambda _: mixture

    def mixture(self, slices: Slices, width: int) -> Mixture:
        """Its experts take and give this many columns."""
        inside = self._inside(slices)
        router, rule = self.router.load(inside)
        sources = [*self._sources(replace(inside, hidden=width))]
        columns = self._columns(slices.division)
        own, pack = columns[slices.division.rank], inside.experts
        gate_up = pack(len(sources), (_gate_up(source, own, self.gate) for source in sources))
        down = pack(len(sources), (_down(source, columns) for source in sources))
        opening, closing = self._stored_parts(sources, columns)
        return Mixture(
            router,
            replace(rule, shared=len(sources) - rule.routed),
            inside.adapt_stack(gate_up, opening),
            self.gate,
            inside.adapt_stack(down, closing),
            slices.division.merge_widths(width, columns),
            (self.norms[0].load(slices), self.norms[1].load(slices)) if self.norms else None,
        )

    def _stored_parts(
        self, sources: Sequence[_Source], columns: Sequence[range]
    ) -> tuple[_PartsOfExpert, _PartsOfExpert]:
        """Of the two stacks. They do not refer to the sources, which hold the checkpoint open."""
        slices, count = sources[0].slices, self.router.rule.routed
        own = columns[slices.division.rank]
        outputs, inputs = slices.division.merge_part(slices.hidden, columns)
        sizes = (count, slices.hidden, self.width, num_factors(self.gate) > 1)
        routed = ExpertParts(f"{slices.prefix}experts", *sizes, self.stacking.interleaved)
        openings, closings = [], []
        for source in sources[count:]:
            parts = _gate_up_parts(source, own, self.gate)
            openings.append(end_to_end([*map(source.slices.stored, parts)]))
            name, shape = f"{slices.prefix}{source.names[-1]}.weight", (slices.hidden, source.width)
            closings.append([StoredPart(name, shape, outputs, shifted(inputs, source.start))])
        return (
            lambda e: routed.opening(e, own) if e < count else openings[e - count],
            lambda e: routed.closing(e, outputs, inputs) if e < count else closings[e - count],
        )

    def _columns(self, division: Division) -> list[range]:
        return split_width(self.width, division.size, _ALIGNMENT)

    def _inside(self, slices: Slices) -> Slices:
        stored = (name for name in self.names if slices.has(f"{name}.{self.router.name}.weight"))
        return replace(slices, prefix=f"{slices.prefix}{next(stored, self.names[0])}.")

    def _shared_is_like_the_others(self, slices: Slices, shared: SharedExpert) -> bool:
        """Checkpoints often leave it in floats. Every rank must come to the same answer."""
        if shared.width % self.width:
            return False
        routed, *_, last = self._sources(slices)
        samples = [*_first_rows(routed, self.gate), *_first_rows(last, self.gate)]
        formats = [None if isinstance(each, Patchwork) else each.format for each in samples]
        cuts_a_group = shared.width > self.width and self.width % (
            getattr(formats[1], "group", 1) or 1
        )
        return formats[:2] == formats[2:] and None not in formats and not cuts_a_group

    def _load_apart(self, slices: Slices, shared: SharedExpert) -> Callable[[PoolPlaces], Body]:
        assert isinstance(self.gate, str)
        *opening, down = shared.projections
        gated = num_factors(self.gate) > 1
        mlp = MlpPlan(shared.name, shared.width, self.gate, opening, down=down, gated=gated)
        routed = replace(self, shared=None, router=replace(self.router, shared_gate=None))
        inside, name = self._inside(slices), self.router.shared_gate
        floats = replace(inside, format=Floats(slices.kernels.dtype))
        gate = floats.outward(Part(name, 1, range(1)), bias=False) if name else None
        mixture, place = routed.mixture(slices, slices.hidden), mlp.load(inside)
        return lambda places: SharedBeside(mixture, place(places), gate)

    def _sources(self, slices: Slices) -> Iterator[_Source]:
        routed, projections, count = slices, self.projections, self.router.rule.routed
        if slices.has("experts.down_proj"):
            factors, stacking = num_factors(self.gate), self._stacking_in(slices)
            unstacked = UnstackedExperts(slices.weights, count, stacking, gated=factors > 1)
            routed, projections = replace(slices, weights=unstacked), _PROJECTIONS[-1 - factors :]
        for expert in range(count):
            names = [f"experts.{expert}.{projection}" for projection in projections]
            yield _Source(routed, names, self.width, 0, self.bias)
        if self.shared:
            names = [f"{self.shared.name}.{projection}" for projection in self.shared.projections]
            for start in range(0, self.shared.width, self.width):
                yield _Source(slices, names, self.shared.width, start, False)

    def _stacking_in(self, slices: Slices) -> Stacking:
        """Qwen3-VL is published transposed, and transformers saves it either way.

        One of the two stacks may be square, but never both.
        """
        names = (f"{slices.prefix}experts.{name}_proj" for name in ("gate_up", "down"))
        shapes = [slices.weights.stored_shape(name)[1:] for name in names]
        if shapes == [(slices.hidden, 2 * self.width), (self.width, slices.hidden)]:
            return replace(self.stacking, transposed=True)
        return self.stacking


def _first_rows(source: _Source, gate: ExpertGate) -> tuple[Matrix, Matrix]:
    down = Part(source.names[-1], source.slices.hidden, range(1))
    gate_up = join(_gate_up(source, range(1), gate).matrices)
    return gate_up, replace(source.slices, hidden=source.width).rows(down)


def _gate_up_parts(source: _Source, own: range, gate: ExpertGate) -> list[Part]:
    shares = [shifted(own, source.start), range(source.width)]  # the last gives the whole width
    return stacked(source.names[:-1], [shares] * num_factors(gate), 0)


def _gate_up(source: _Source, own: range, gate: ExpertGate) -> ExpertWeight:
    parts = _gate_up_parts(source, own, gate)
    bias = source.slices.biases(*parts) if source.bias else None
    return ExpertWeight([source.slices.rows(part) for part in parts], bias)


def _down(source: _Source, columns: Sequence[range]) -> ExpertWeight:
    shares = [shifted(share, source.start) for share in columns]
    matrix, bias = source.slices.merging(source.names[-1], source.width, shares, bias=source.bias)
    return ExpertWeight([matrix], bias)
