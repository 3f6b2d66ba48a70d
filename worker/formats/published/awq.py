"""AWQ in its GEMM layout: nibbles packed along the outputs, the even ones first in each word."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shoal.worker.formats.interface import WeightFormat
from shoal.worker.formats.published.scheme import Scheme, unreadable
from shoal.worker.formats.published.stored import FLOATS, Coded, StoredModule, integers_of


class Awq(Scheme):
    def __init__(self, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            raise unreadable(f"{bits!r:.40}-bit AWQ")
        if layout != "gemm" or settings.get("backend") == "llm-awq":
            raise unreadable(f"AWQ repacked for {'llm-awq' if layout == 'gemm' else layout:.40}")
        self._group = int(settings.get("group_size", settings.get("q_group_size", 128)))

    def _format_of(self, module: str) -> WeightFormat:
        return self._grouped("int4", self._group, zeros=True)

    def read(self, module: StoredModule) -> Coded:
        groups, rows = module.width_of("scales", 0), module.rows
        scales = module.tensor("scales", FLOATS, (groups, module.outputs))
        return Coded(
            "int4",
            self._grouped("int4", None).pack(_own_outputs(module, "qweight", module.inputs)),
            group=module.group_size("scales", groups, [self._group]),
            scales=scales[:, rows.start : rows.stop].t(),
            zeros=_own_outputs(module, "qzeros", groups),
        )


def _own_outputs(module: StoredModule, key: str, width: int) -> Tensor:
    """[rows, width], a byte for each nibble."""
    words, rows = module.tensor(key, [torch.int32], (width, -(-module.outputs // 8))), module.rows
    nibbles = integers_of(words[:, rows.start // 8 : -(-rows.stop // 8)], 4)
    in_order = torch.unflatten(nibbles, 1, (-1, 2, 4)).mT.flatten(1)
    return in_order[:, rows.start % 8 :][:, : len(rows)].t().contiguous()
