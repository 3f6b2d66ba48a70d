"""Loads a tile of a weight for a product, and decodes it in registers if it is `Grouped`."""

import math
from typing import Any

import triton
import triton.language as tl

from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.triton.codes import INTEGER_BIAS, biased, from_e2m1, from_e4m3, from_e8m0


def weight_arguments(matrix: Matrix, depth: int) -> dict[str, Any]:
    """What a product's kernel takes of a matrix, for tiles of `depth` inputs."""
    weight, *others = matrix.parts
    scale, group_scales, zeros = (*others, None, None, None)[:3]
    coded = matrix.format if isinstance(matrix.format, Grouped) else None
    group = coded.group if coded else None
    return {
        "weight": weight,
        "scale": scale,
        "group_scales": group_scales,
        "zeros": zeros,
        "row_length": weight.shape[1],
        "scale_row_stride": None if group_scales is None else group_scales.stride(0),
        "scale_group_stride": None if group_scales is None else group_scales.stride(1),
        "CODE": coded.code if coded else None,
        "SCALE_TYPE": coded.scale_type if coded and group else None,
        "GROUP": group,
        "SPAN": math.gcd(group, depth) if group else None,
    }


@triton.jit
def _load_elements(weight, rows, real, start, row_length, COUNT: tl.constexpr):
    columns = start + tl.arange(0, COUNT)[None, :]
    return tl.load(weight + rows * row_length + columns, real & (columns < row_length), 0)


@triton.jit
def _widen_scales(stored, SCALE_TYPE: tl.constexpr):
    if SCALE_TYPE == "e4m3":
        scales = from_e4m3(stored)
    elif SCALE_TYPE == "e8m0":
        scales = from_e8m0(stored)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def _spread(x, SPAN: tl.constexpr):
    """Each column SPAN times."""
    wide = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], SPAN])
    return tl.reshape(wide, [x.shape[0], x.shape[1] * SPAN])


@triton.jit
def load_tile(
    weight,
    group_scales,
    zeros,
    rows,
    real,
    start,
    in_features,
    row_length,
    scale_row_stride,
    scale_group_stride,
    CODE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """[rows, DEPTH] from input `start` on, but for the outputs' scales. It is finite past the end.

    SPAN divides both GROUP and DEPTH, so each run of that many inputs lies in one group.
    """
    if CODE == "int4" or CODE == "e2m1":
        pairs = _load_elements(weight, rows, real, start // 2, row_length, DEPTH // 2)
        tile = tl.interleave(pairs & 15, pairs >> 4)
    else:
        tile = _load_elements(weight, rows, real, start, row_length, DEPTH)
    if GROUP is not None:
        firsts = start + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]
        places = rows * scale_row_stride + firsts // GROUP * scale_group_stride
        has_group = real & (firsts < in_features)

    if CODE == "e4m3":
        tile = from_e4m3(tile)
    elif CODE == "e2m1":
        tile = from_e2m1(tile)
    elif zeros is not None:
        tile = biased(tile) - _spread(biased(tl.load(zeros + places, has_group, 0)), SPAN)
    elif CODE is not None:
        tile = biased(tile) - (INTEGER_BIAS + (8.0 if CODE == "int4" else 128.0))
    if GROUP is not None:
        scales = _widen_scales(tl.load(group_scales + places, has_group, 0), SCALE_TYPE)
        tile *= _spread(scales, SPAN)
    return tile
