"""Products of FP8 weights on tensor cores. Each token's activations are rounded on their own."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.formats.grouped import Grouped, code_values
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.operands import PlainLinear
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
    coded = matrix.format
    if not (isinstance(coded, Grouped) and dtype != torch.float32 and _suits(coded, *sizes)):
        return linear
    codes, output_scales, *of_groups = matrix.parts
    by_block = matrix.inputs > (coded.group or matrix.inputs)
    if not scaled_mm.is_offered(codes.device, by_block):
        return linear
    scales = output_scales[None]
    if coded.group:  # torch takes one kind of scale, in float32, with the outputs adjacent
        scales = code_values(of_groups[0], coded.scale_type).t() * scales
        scales = scales.new_empty(scales.shape).copy_(scales)  # even an axis of 1 gets its stride
        parts = (codes, torch.ones_like(output_scales), scales.t())
        matrix = Matrix(replace(coded, scale_type="float32"), parts, matrix.inputs)
    return Fp8Linear(*sizes, matrix, linear.bias, scales)


def _suits(coded: Grouped, inputs: int, outputs: int) -> bool:
    if coded.code != "e4m3" or coded.has_zeros or coded.group not in (None, scaled_mm.BLOCK):
        return False
    is_aligned = inputs % (coded.group or scaled_mm.ALIGNMENT) == outputs % scaled_mm.ALIGNMENT == 0
    return is_aligned and inputs * outputs > 0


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
    if not len(x):
        return x.new_empty(0, linear.out_features)
    rounded, weight = round_activations(x, len(linear.scales)), linear.matrix.parts[0]
    out = scaled_mm.scaled_product(*rounded, weight, linear.scales, x.dtype)[: len(x)]
    return out if linear.bias is None else out.add_(linear.bias)
