"""How much of a rank's memory the plan sets aside for adapters."""

from collections.abc import Iterable

from shoal.engine.settings import EngineSettings
from shoal.worker.formats.published.scheme import OUTPUT_PROJECTION
from shoal.worker.models.sharding import EMBEDDING, MatrixShape

_USUAL_RANK = 64
_PADDING = 64  # the most outputs that a site is padded by
_SEVERAL = 4
_LITTLE = 128 << 20


def adapter_room(settings: EngineSettings, matrices: Iterable[MatrixShape], itemsize: int) -> int:
    """Unless told, it is enough for one adapter of rank 64 on every layer but the experts.

    It is for several if that takes little, or if the settings name any adapter.
    """
    if not settings.max_adapters or settings.adapter_memory:
        return (settings.adapter_memory or 0) * bool(settings.max_adapters)
    layers = others = 0
    for outputs, inputs, *named in matrices:
        # A matrix joins two projections on average, and each reads the inputs for itself.
        # Outputs count for more, as a window widens where a projection ends within a group.
        size = (3 * outputs // 2 + _PADDING + 2 * inputs) * _USUAL_RANK * itemsize
        module = "".join(map(str, named))
        if module in (EMBEDDING, OUTPUT_PROJECTION) or ".experts." in module:
            others += 2 * size
        else:
            layers += size
    return max(
        layers * (_SEVERAL if settings.adapters else 1), min(16 * (layers + others), _LITTLE)
    )
