"""Products of FP8 weights on tensor cores. Each token's activations are rounded on their own."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.formats.grouped import Grouped
from shoal.worker.kernels.interface import PlainLinear
from shoal.worker.kernels.triton import scaled_mm
from shoal.worker.kernels.triton.codes import to_e4m3
from shoal.worker.kernels.triton.shapes import ceil_div, dense_rows, power_of_two

LONGEST_CHUNK = 4096


@dataclass(frozen=True, slots=True)
class Fp8Linear(PlainLinear):
    """Its matrix serves any other product as well."""

    scales: Tensor  # [spans of inputs, outputs], in the matrix's own memory


def for_tensor_cores(linear: PlainLinear, dtype: torch.dtype) -> PlainLinear:
    """An `Fp8Linear` if the weight and the chip suit one, and else `linear` itself."""
    matrix, sizes = linear.matrix, (linear.in_features, linear.out_features)
    coded, (codes, *_) = matrix.format, matrix.parts
    if not isinstance(coded, Grouped) or coded.code != "e4m3" or coded.has_zeros:
        return linear
    if dtype == torch.float32 or any(not size or size % scaled_mm.ALIGNMENT for size in sizes):
        return linear
    by_block = coded.group is not None
    if by_block and not _has_plain_blocks(linear, coded):
        return linear
    if not scaled_mm.is_available(codes.device, dtype, by_block):
        return linear
    scales = matrix.parts[1][None]
    if by_block:
        scales = matrix.parts[2].t().contiguous()
        matrix = replace(matrix, parts=(*matrix.parts[:2], scales.t()))
    return Fp8Linear(*sizes, matrix, linear.bias, scales)


def _has_plain_blocks(linear: PlainLinear, coded: Grouped) -> bool:
    """Whole blocks, more than one, whose scales are the only ones."""
    blocks, rest = divmod(linear.in_features, scaled_mm.BLOCK)
    suits = (coded.group, coded.scale_type) == (scaled_mm.BLOCK, "float32")
    return suits and blocks > 1 and not rest and bool((linear.matrix.parts[1] == 1).all())


@triton.jit(do_not_specialize=["num_tokens"])
def round_kernel(
    x, codes, scales, num_tokens, token_stride, SPAN: tl.constexpr, CHUNK: tl.constexpr
):
    """The grid is (rows, spans of inputs). Rows past the tokens become zeros."""
    row, span = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = x + row * token_stride + span * SPAN
    target = codes + (row * tl.num_programs(1) + span) * SPAN
    largest = tl.full([CHUNK], 0.0, tl.float32)
    for start in range(0, SPAN, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        chunk = tl.load(source + columns, (columns < SPAN) & (row < num_tokens), 0.0)
        largest = tl.maximum(largest, tl.abs(chunk.to(tl.float32)))
    scale = tl.maximum(tl.max(largest, 0) / 448.0, 1e-20)
    tl.store(scales + span * tl.num_programs(0) + row, scale)
    for start in range(0, SPAN, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        chunk = tl.load(source + columns, (columns < SPAN) & (row < num_tokens), 0.0)
        tl.store(target + columns, to_e4m3(chunk.to(tl.float32) / scale), columns < SPAN)


def round_activations(x: Tensor, spans: int) -> tuple[Tensor, Tensor]:
    """Codes and scales for `scaled_product`, perhaps with more rows than `x`."""
    x, (tokens, inputs) = dense_rows(x), x.shape
    unit, span = scaled_mm.BLOCK_ROWS if spans > 1 else 1, inputs // spans
    rows, chunk = ceil_div(tokens, unit) * unit, min(power_of_two(span), LONGEST_CHUNK)
    codes = x.new_empty((rows, inputs), dtype=torch.uint8)
    scales = x.new_empty((spans, rows), dtype=torch.float32)
    round_kernel[rows, spans](
        x,
        codes,
        scales,
        tokens,
        x.stride(0),
        SPAN=span,
        CHUNK=chunk,
        num_warps=ceil_div(chunk, 512),
    )
    return codes, scales


def multiply(x: Tensor, linear: Fp8Linear) -> Tensor:
    rounded, weight = round_activations(x, len(linear.scales)), linear.matrix.parts[0]
    out = scaled_mm.scaled_product(*rounded, weight, linear.scales, x.dtype)[: len(x)]
    return out if linear.bias is None else out.add_(linear.bias)
