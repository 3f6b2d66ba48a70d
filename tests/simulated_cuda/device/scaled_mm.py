"""`torch._scaled_mm` as an H100 takes it. The CPU's has other rules, and fewer kinds of scale."""

import torch

from tests.simulated_cuda.device.gpu import Fault


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None):
    (rows, inputs), outputs, spans = a.shape, b.shape[1], len(scale_b)
    by_row = spans == 1 and scale_a.is_contiguous() and scale_a.stride(1) == 1
    by_block = spans * 128 == inputs and scale_a.stride() == (1, rows) and rows % 4 == 0
    rules = {
        "e4m3 operands": a.dtype == b.dtype == torch.float8_e4m3fn,
        "rows times columns": a.is_contiguous() and b.t().is_contiguous(),
        "multiples of 16": inputs % 16 == outputs % 16 == 0,
        "float32 scales": scale_a.dtype == scale_b.dtype == torch.float32,
        "a scale for each row": (scale_a.shape, scale_b.shape) == ((rows, spans), (spans, outputs)),
        "dense scales": scale_b.is_contiguous() and (by_row or by_block),
        "a 16-bit result": out_dtype in (torch.bfloat16, torch.float16),
        "no bias or scale of the result here": bias is None and scale_result is None,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Fault(f"_scaled_mm needs {', '.join(broken)}")
    left = a.float() * scale_a.repeat_interleave(inputs // spans, 1)
    return (left @ (b.float() * scale_b.repeat_interleave(inputs // spans, 0))).to(out_dtype)
