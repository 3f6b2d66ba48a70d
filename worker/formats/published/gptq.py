"""GPTQ: integers packed along the inputs, which may be dealt into groups in any order."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.formats.interface import WeightFormat
from shoal.worker.formats.published.scheme import Modules, Scheme, unreadable
from shoal.worker.formats.published.stored import (
    FLOATS,
    Coded,
    StoredModule,
    bytes_of,
    integer_code,
    integers_of,
)


class Gptq(Scheme):
    def __init__(self, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise unreadable(f"GPTQ repacked for {'marlin' if layout == 'gptq' else layout!r:.40}")
        dynamic = settings.get("dynamic") or {}
        for own in (settings, *filter(None, dynamic.values())):
            if (bits := own.get("bits", settings["bits"])) not in (4, 8):
                raise unreadable(f"{bits!r:.40}-bit GPTQ")
        if settings.get("pack_dtype", "int32") != "int32" or settings.get("adapter"):
            raise unreadable("GPTQ in words other than int32, or with an adapter")
        self._left_out = Modules(f"re:{key[2:]}" for key in dynamic if key.startswith("-:"))
        self._lowers_zeros = layout == "gptq"
        self._group = int(settings.get("group_size", 128))
        self.reorders_inputs = bool(settings.get("desc_act"))

    def _format_of(self, module: str) -> WeightFormat | None:
        if module in self._left_out:
            return None
        code = integer_code(self.settings["bits"])
        return self._grouped(code, self._group, zeros=not self.settings.get("sym", True))

    def read(self, module: StoredModule) -> Coded:
        rows, outputs = slice(module.rows.start, module.rows.stop), module.outputs
        words, groups = module.width_of("qweight", 0), module.width_of("scales", 0)
        bits = module.bits("qweight", words, module.inputs)
        codes = bytes_of(module.tensor("qweight", [torch.int32], (words, outputs))[:, rows].t())
        scales = module.tensor("scales", FLOATS, (groups, outputs))[:, rows].t()
        packed = module.tensor("qzeros", [torch.int32], (groups, -(-outputs * bits // 32)))
        if self._lowers_zeros:  # by whole words, so a zero of 0 has borrowed from its neighbour
            packed = packed + (0x11111111 if bits == 4 else 0x01010101)
        zeros = integers_of(packed, bits)[:, :outputs]
        is_symmetric = self.settings.get("sym", True) and (zeros == 1 << bits - 1).all()
        return Coded(
            integer_code(bits),
            codes,
            group=module.group_size("scales", groups, [self._group]),
            scales=scales,
            zeros=None if is_symmetric else zeros[:, rows].t(),
            group_of_input=groups_of_inputs(module, "g_idx", groups),
        )


def groups_of_inputs(module: StoredModule, key: str, groups: int) -> Tensor | None:
    if module.shape_of(key) in (None, (0,)):
        return None
    found = module.tensor(key, [torch.int32, torch.int64], (module.inputs,))
    if found.min() < 0 or found.max() >= groups:
        raise SetupError(f"the tensor {module.name_of(key)!r} names a group outside its {groups}")
    return found
