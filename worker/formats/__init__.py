"""How matrices are stored. A format needs no kernel of its own: any back end can decode it."""

import torch

from shoal.worker.formats.floats import Floats
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import WeightFormat

_BY_QUANTIZATION: dict[str | None, type[WeightFormat]] = {None: Floats, "int8": Int8}


def format_for(quantization: str | None, dtype: torch.dtype) -> WeightFormat:
    return _BY_QUANTIZATION[quantization](dtype)
