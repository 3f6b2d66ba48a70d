"""compressed-tensors, as llm-compressor writes it: integers, FP8 and FP4."""

from collections.abc import Mapping
from typing import Any

import torch

from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.interface import WeightFormat
from shoal.worker.formats.published.fp8 import read_bytes
from shoal.worker.formats.published.gptq import groups_of_inputs
from shoal.worker.formats.published.scheme import Modules, Scheme, unreadable
from shoal.worker.formats.published.stored import (
    FLOATS,
    Coded,
    StoredModule,
    bytes_of,
    fp4,
    integer_code,
    integers_of,
)

_LAYOUTS = """
dense float-quantized int-quantized naive-quantized pack-quantized mixed-precision
mxfp4-pack-quantized mxfp8-quantized nvfp4-pack-quantized
"""


class CompressedTensors(Scheme):
    _covers_head = True  # unless it is among those ignored

    def __init__(self, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise unreadable(f"compressed-tensors' {sparsity!s:.40} sparsity")
        if _has_online_transforms(settings):
            raise unreadable("compressed-tensors' transforms of activations")
        self._formats: list[tuple[Modules, Grouped]] = []
        self._blocks: list[tuple[int, int]] = []
        for group in (settings.get("config_groups") or {}).values():
            layout = group.get("format") or settings.get("format") or "dense"
            if layout not in _LAYOUTS.split():
                raise unreadable(f"compressed-tensors' {layout!s:.40} layout")
            if (weights := group.get("weights")) and layout != "dense":
                targets = ["*" if name == "Linear" else name for name in group["targets"]]
                place = len(self._formats) if "*" in targets else 0  # a name overrides the class
                self._formats.insert(place, (Modules(targets), self._note(weights)))

    def _note(self, weights: Mapping[str, Any]) -> Grouped:
        kind, bits = weights.get("type", "int"), weights["num_bits"]
        group = int(weights.get("group_size") or 0)
        if bits not in (4, 8):
            raise unreadable(f"compressed-tensors' {bits!r:.40}-bit {kind!s:.40} weights")
        if block := weights.get("block_structure"):
            height, group = map(int, block.split("x") if isinstance(block, str) else block)
            self._blocks.append((height, group))
        elif group > 0:
            self._blocks.append((1, group))
        self.reorders_inputs |= weights.get("actorder") in (True, "group", "dynamic")
        if kind == "int":
            zeros = not weights.get("symmetric", True)
            return self._grouped(integer_code(bits), group or zeros * 128, zeros=zeros)
        return (
            self._grouped("e4m3", group, "float32")
            if bits == 8
            else self._grouped("e2m1", group, "e4m3")
        )

    def _format_of(self, module: str) -> WeightFormat | None:
        return next((form for modules, form in self._formats if module in modules), None)

    def read(self, module: StoredModule) -> Coded:
        if module.shape_of("weight_packed") is None:
            return read_bytes(module, self._blocks)
        if module.shape_of("weight_global_scale") is not None:
            return fp4(module, "weight_packed", 1 / module.number("weight_global_scale"))
        if module.tensor("weight_packed", [torch.uint8, torch.int32]).dtype == torch.uint8:
            return fp4(module, "weight_packed")
        return self._read_integers(module)

    def _read_integers(self, module: StoredModule) -> Coded:
        words, rows = module.width_of("weight_packed", 1), module.rows
        bits = module.bits("weight_packed", words, module.inputs)
        codes = bytes_of(module.own_rows("weight_packed", [torch.int32], words))
        if module.shape_of("weight_scale") in ((), (1,)):
            return Coded(integer_code(bits), codes, module.number("weight_scale"))
        groups, zeros = module.width_of("weight_scale", 1), None
        if (shape := module.shape_of("weight_zero_point")) == (module.outputs, groups):
            signed = module.own_rows("weight_zero_point", [torch.int8], groups)
            zeros = (signed.int() + (1 << bits - 1)).byte()
        elif shape is not None:
            height = -(-module.outputs * bits // 32)
            packed = module.tensor("weight_zero_point", [torch.int32], (height, groups))
            zeros = integers_of(packed.t(), bits)[:, rows.start : rows.stop].t()
        elif all(form.has_zeros for _, form in self._formats):
            raise module.lack("weight_zero_point")
        return Coded(
            integer_code(bits),
            codes,
            group=module.group_size("weight_scale", groups, [width for _, width in self._blocks]),
            scales=module.own_rows("weight_scale", FLOATS, groups),
            zeros=zeros,
            group_of_input=groups_of_inputs(module, "weight_g_idx", groups),
        )


def _has_online_transforms(settings: Mapping[str, Any]) -> bool:
    """A rotation that was folded into the weights needs nothing of a server."""
    groups = (settings.get("transform_config") or {}).get("config_groups") or {}
    steps = (step for group in groups.values() for step in group.get("apply") or ())
    return any(not str(step.get("location")).startswith("weight_") for step in steps)
