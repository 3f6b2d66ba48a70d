"""How matrices are stored. A format needs no kernel of its own: any back end can decode it."""

from collections.abc import Callable
from functools import partial

import torch

from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import WeightFormat

_BY_QUANTIZATION: dict[str | None, Callable[[torch.dtype], WeightFormat]] = {
    None: Floats,
    "int8": Int8,
    "int4": partial(Grouped, code="int4", group=32),
    "fp8": partial(Grouped, code="e4m3"),
}


def format_for(quantization: str | None, dtype: torch.dtype) -> WeightFormat:
    """What the weights that a checkpoint has as floats are held as."""
    return _BY_QUANTIZATION[quantization](dtype)
