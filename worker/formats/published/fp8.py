"""A byte for each weight, with scales by tensor, by output, by group or by block."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shoal.worker.formats.interface import WeightFormat
from shoal.worker.formats.published.scheme import Scheme, unreadable
from shoal.worker.formats.published.stored import E4M3, FLOATS, Coded, StoredModule
from shoal.worker.loading.weights import Shape


class Fp8(Scheme):
    def __init__(self, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        if settings.get("fmt", "e4m3") != "e4m3":
            raise unreadable(f"FP8 in the form {settings['fmt']!r:.40}")
        height, width = settings.get("weight_block_size") or (0, 0)
        self._blocks = [(int(height), int(width))] if width else []

    def _format_of(self, module: str) -> WeightFormat:
        return self._grouped("e4m3", self._blocks[0][1] if self._blocks else None, "float32")

    def read(self, module: StoredModule) -> Coded:
        return read_bytes(module, self._blocks)


def read_bytes(module: StoredModule, blocks: Sequence[tuple[int, int]]) -> Coded:
    """FP8 or int8. `blocks` has the outputs and inputs of each kind that the config states.

    Shapes cannot tell them: 192 rows in two blocks may be 128 and 64.
    """
    weight = module.own_rows("weight", [E4M3, torch.int8], module.inputs)
    key = "weight_scale" if module.shape_of("weight_scale_inv") is None else "weight_scale_inv"
    outputs, inputs = module.outputs, module.inputs
    blocks = [*blocks, (1, inputs), (outputs, inputs)]
    by_shape: dict[Shape, tuple[int, int]] = {
        (outputs,): blocks[-2],
        (): blocks[-1],
        (1,): blocks[-1],
    }
    by_shape |= {(-(-outputs // h), -(-inputs // w)): (h, w) for h, w in reversed(blocks)}
    likely = [shape for shape, block in by_shape.items() if block == blocks[0]]
    stored = module.tensor(key, (*FLOATS, torch.uint8), *likely, *by_shape)
    height, width = by_shape[tuple(stored.shape)]
    rows = torch.arange(module.rows.start, module.rows.stop, device="cpu") // height
    scales = stored.reshape(-(-outputs // height), -1)[rows]
    if weight.dtype == E4M3:
        return Coded("e4m3", weight.view(torch.uint8), None, width, scales)
    zeros = None
    if module.shape_of("weight_zero_point") is not None:
        signed = module.tensor("weight_zero_point", [torch.int8], tuple(stored.shape))
        zeros = signed.reshape(-(-outputs // height), -1)[rows].view(torch.uint8) ^ 128
        zeros = zeros if signed.any() else None
    return Coded("int8", weight.view(torch.uint8) ^ 128, None, width, scales, zeros)
