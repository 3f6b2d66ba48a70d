"""NVIDIA's ModelOpt: FP8 and NVFP4, perhaps both in one checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from shoal.worker.formats.interface import WeightFormat
from shoal.worker.formats.published.fp8 import read_bytes
from shoal.worker.formats.published.scheme import Modules, Scheme, unreadable
from shoal.worker.formats.published.stored import Coded, StoredModule, fp4


class ModelOpt(Scheme):
    def __init__(self, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(settings := settings.get("quantization") or settings, dtype)
        fp8, nvfp4 = self._grouped("e4m3", None), self._grouped("e2m1", 16, "e4m3")
        blocks = self._grouped("e4m3", 128, "float32")
        formats = {
            **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), fp8),
            **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), nvfp4),
            **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), blocks),
            "MXFP8": self._grouped("e4m3", 32, "e8m0"),
        }
        layers = {"*": settings}
        if settings["quant_algo"] == "MIXED_PRECISION":
            layers = settings["quantized_layers"]
        algorithms = {name: own["quant_algo"] for name, own in layers.items()}
        algorithms = {name: own for name, own in algorithms.items() if own}  # or only its KV is
        if unknown := set(algorithms.values()) - formats.keys():
            raise unreadable(f"ModelOpt's {min(map(str, unknown)):.40}")
        self._formats = [
            (Modules(name for name, own in algorithms.items() if own == algorithm), form)
            for algorithm, form in formats.items()
        ]

    @property
    def _covers_head(self) -> bool:
        return "quantized_layers" in self.settings  # if they name it

    def _format_of(self, module: str) -> WeightFormat | None:
        return next((form for modules, form in self._formats if module in modules), None)

    def read(self, module: StoredModule) -> Coded:
        if module.shape_of("weight_scale_2") is None:
            return read_bytes(module, [(1, 32), (128, 128)])
        return fp4(module, "weight", module.number("weight_scale_2"))
