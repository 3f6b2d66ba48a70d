"""gpt-oss's MXFP4: stacks of experts in blocks of 32 inputs, each with a power of two."""

from dataclasses import replace

import torch

from shoal.worker.formats.interface import WeightFormat
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.formats.published.stored import Coded, StoredModule


class GptOssMxfp4(Scheme):
    def _format_of(self, module: str) -> WeightFormat | None:
        return self._grouped("e2m1", 32, "e8m0") if "experts" in module else None

    def read(self, module: StoredModule) -> Coded:
        if module.expert:  # outputs come first here, though not in the floats that it stands for
            module = replace(module, expert=module.expert._replace(is_transposed=False))
        groups = -(-module.inputs // 32)
        codes = module.own_rows("weight_blocks", [torch.uint8], groups, 16)
        scales = module.own_rows("weight_scales", [torch.uint8], groups)
        return Coded("e2m1", codes.flatten(1), None, 32, scales)
