"""The one use of `torch._scaled_mm`, which is private.

Its public form, `F.scaled_mm`, is a prototype too, and runs the same kernels. What it accepts
depends on the chip and on cuBLAS's version, so each kind of scaling is tried before it is used.
"""

import logging
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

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


@cache
def is_available(device: torch.device, dtype: torch.dtype, by_block: bool) -> bool:
    """It waits for the device, the first time."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        return False
    generator, spans = torch.Generator().manual_seed(0), 3 if by_block else 1

    def operand(rows: int) -> tuple[Tensor, Tensor, Tensor]:
        codes = torch.randn(rows, 3 * BLOCK, generator=generator, device="cpu")
        codes = codes.to(torch.float8_e4m3fn)
        scales = torch.rand(spans, rows, generator=generator, device="cpu")
        exact = codes.float().view(rows, spans, -1) * scales.t()[:, :, None]
        return codes.view(torch.uint8).to(device), scales.to(device), exact.flatten(1)

    x, x_scales, exact_x = operand(BLOCK_ROWS if by_block else 1)
    weight, weight_scales, exact_weight = operand(3 * ALIGNMENT)
    try:
        actual = scaled_product(x, x_scales, weight, weight_scales, dtype).cpu()
    except (RuntimeError, ValueError) as error:
        logger.info("FP8 weights will be widened: %s", str(error).partition("\n")[0][:200])
        return False
    expected = exact_x @ exact_weight.t()
    return bool((actual - expected).norm() < 0.02 * expected.norm())
