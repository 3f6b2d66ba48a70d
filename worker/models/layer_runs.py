"""Which layers each stage of a pipeline holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.interface import Architecture, Needs

# The first stage also projects to the vocabulary, which a prompt's tokens skip. So that matrix
# counts for less than a layer's of its size.
_OUTPUT_SHARE = 0.75


@dataclass(frozen=True, slots=True)
class LayerRun:
    """One stage's part of a decoder."""

    layers: range
    sublayers: slice
    cached: slice  # its part of the sublayers that keep KV
    first_state: int  # the number of its first part of the recurrent state


def divide_layers(
    model: Architecture, needs: Sequence[Needs], settings: EngineSettings
) -> list[LayerRun]:
    """`needs` are one rank's, for each sublayer."""
    count, stages = model.config.num_hidden_layers, settings.pipeline_parallel
    if (asked := settings.pipeline_layers) and (len(asked), sum(asked)) != (stages, count):
        raise SetupError(
            f"pipeline_layers has {len(asked)} number(s) that add up to {sum(asked)}; it needs one "
            f"for each stage (pipeline_parallel is {stages}), and the model has {count} layers"
        )
    if stages == 1:
        return [LayerRun(range(count), slice(0, None), slice(0, None), 0)]
    each, rest = divmod(len(model.sublayers), count)
    if rest:
        raise SetupError("pipeline_parallel needs layers that have equally many sublayers")
    cached = [*accumulate((n.cache is not None for n in needs), initial=0)][::each]
    states = [*accumulate((len(n.states) for n in needs), initial=0)][::each]
    sizes = [*accumulate((sum(m[0] * m[1] for m in n.matrices) for n in needs), initial=0)][::each]
    borrowed = [
        (index // each, part.body.kv_from)
        for index, part in enumerate(model.sublayers)
        if isinstance(part.body, AttentionPlan) and part.body.kv_from is not None
    ]
    output = model.config.vocab_size * model.config.hidden_size / settings.tensor_parallel

    def fault(first: int, stop: int) -> str | None:
        if any(first <= layer < stop and owner < cached[first] for layer, owner in borrowed):
            return "reads the KV of an earlier layer, which must be in the same stage"
        return None if cached[first] < cached[stop] else "has no layer with attention"

    def work(first: int, stop: int) -> float | None:
        own = sizes[stop] - sizes[first] + (0 if first else _OUTPUT_SHARE * output)
        return None if fault(first, stop) else own

    if asked:
        edges = [*accumulate(asked, initial=0)]
        for first, stop in pairwise(edges):
            if reason := fault(first, stop):
                raise SetupError(
                    f"pipeline_layers: the stage of layers {first} to {stop - 1} {reason}"
                )
    elif not (edges := _most_even(count, stages, work)):
        raise SetupError(
            f"the model's {count} layers do not make {stages} stages, as each needs a layer that "
            "keeps KV, and those that read it; lower --pipeline-parallel"
        )
    return [
        LayerRun(
            range(first, stop),
            slice(first * each, stop * each),
            slice(cached[first], cached[stop]),
            states[first],
        )
        for first, stop in pairwise(edges)
    ]


def _most_even(count: int, stages: int, work: Callable[[int, int], float | None]) -> list[int]:
    """The edges that give the least sum of squares of the stages' work, or none."""
    best = {0: (0.0, [0])}  # by where the stages so far end
    for _ in range(min(stages, count + 1)):
        longer: dict[int, tuple[float, list[int]]] = {}
        for first, (total, edges) in best.items():
            for stop in range(first + 1, count + 1):
                if (own := work(first, stop)) is not None:
                    option = total + own**2, [*edges, stop]
                    longer[stop] = min(option, longer.get(stop, option))
        best = longer
    return best[count][1] if count in best else []
