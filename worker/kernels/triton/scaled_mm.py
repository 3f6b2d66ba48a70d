"""The one use of `torch._scaled_mm`, which is private.

Its public form, `F.scaled_mm`, is a prototype too, and runs the same kernels. What it accepts
depends on the chip and on cuBLAS's version, so each kind of weight is tried before it is used.
"""

import torch
from torch import Tensor

ALIGNMENT = 16  # of the inputs and the outputs
BLOCK = 128  # the inputs that share a scale, if not all do
BLOCK_ROWS = 4  # with such scales, cuBLAS needs a multiple of so many rows


def scaled_product(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """x @ weight.T, of e4m3 codes held as dense uint8.

    Scales are float32 and dense, [1, rows] or [inputs / BLOCK, rows].
    """
    x, weight = x.view(torch.float8_e4m3fn), weight.view(torch.float8_e4m3fn)
    # A transposed [1, rows] would have a stride that torch refuses.
    x_scales = x_scales.view(-1, 1) if len(x_scales) == 1 else x_scales.t()
    return torch._scaled_mm(x, weight.t(), x_scales, weight_scales, out_dtype=dtype)


def is_offered(device: torch.device, by_block: bool) -> bool:
    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    return capability == (9, 0) if by_block else capability >= (8, 9)
