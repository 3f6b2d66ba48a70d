"""What takes the place of a tower's products and attention.

Each goes by blocks of rows, between which a slice may end. The blocks depend only on the image, so
nothing else can change the features' bits. On a CPU they run on Shoal's kernels.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.encoding import LayerNorm
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import AttentionSpec, Batch, LayerCache, Linear
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.models.stock.attention import dispatch
from shoal.worker.vision.slicing import Spend

# Towers make no masks for a name with "flash" in it. Pixtral's would take hundreds of MB.
TOWER_ATTENTION = "shoal_flash"
AttentionInterface.register(TOWER_ATTENTION, dispatch)

spend: ContextVar[Spend] = ContextVar("spend")

_BLOCK_COST = {"cpu": 1 << 31, "cuda": 1 << 37}  # multiplications
_LEAST_ROWS = 96
_KV_BLOCK = 64

_ByRows = Callable[[Tensor], Tensor]


class TowerOperations:
    """In plain torch, which needs no kernel to be compiled for an image's shapes."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def adopt(self, module: nn.Module) -> None:
        """Run a loaded module that is no product in some faster way, if there is one."""

    def project(self, linear: Linear, x: Tensor) -> Tensor:
        rows = x.reshape(-1, linear.in_features).to(self.kernels.activation_dtype)
        cost = linear.in_features * linear.out_features
        y = self._by_blocks(rows, cost, lambda block: self.kernels.linear(block, linear))
        return y.view(*x.shape[:-1], -1)

    def convolve(self, linear: Linear, window: tuple[int, ...], x: Tensor) -> Tensor:
        """For a convolution whose windows lie side by side."""
        for axis, size in enumerate(window, 2):
            x = x.unfold(axis, size, size)
        axes = len(window)
        windows = x.movedim(1, 1 + axes).flatten(1 + axes)
        return self.project(linear, windows).movedim(-1, 1)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        """One image's patches, which all see each other. They come as [1, heads, patches, size]."""
        heads, count, size = query.shape[1:]
        attend = self._attention(heads, key[0], value[0], options.get("scaling") or size**-0.5)
        return self._by_blocks(query[0].transpose(0, 1), 2 * count * heads * size, attend)[None]

    def _attention(self, heads: int, keys: Tensor, values: Tensor, scale: float) -> _ByRows:
        def attend(queries: Tensor) -> Tensor:
            by_head, is_grouped = queries.transpose(0, 1)[None], heads > len(keys)
            attended = F.scaled_dot_product_attention(
                by_head, keys[None], values[None], scale=scale, enable_gqa=is_grouped
            )
            return attended[0].transpose(0, 1)

        return attend

    def _by_blocks(self, rows: Tensor, row_cost: int, operation: _ByRows) -> Tensor:
        most = max(_BLOCK_COST[rows.device.type] // row_cost, _LEAST_ROWS)
        out, start = None, 0
        for block in rows.tensor_split(-(-len(rows) // most)):
            spend.get()(len(block) * row_cost)
            result = operation(block)
            if len(block) == len(rows):
                return result
            out = result.new_empty(len(rows), *result.shape[1:]) if out is None else out
            out[start : (start := start + len(block))] = result
        assert out is not None
        return out


class CpuTowerOperations(TowerOperations):
    def adopt(self, module: nn.Module) -> None:
        """What is left to torch runs on one thread."""
        kernels, kind = self.kernels, type(module).__name__
        if kind == "GELUTanh":
            module.forward = kernels.gelu_tanh
        elif kind == "LayerNorm" and module.bias is not None:
            norm = LayerNorm(*(getattr(module, name) for name in ("weight", "bias", "eps")))
            module.forward = partial(self._layer_norm, norm)

    def _layer_norm(self, norm: LayerNorm, x: Tensor) -> Tensor:
        return self.kernels.add_layer_norm(x.flatten(0, -2), None, norm).view_as(x)

    def _attention(self, heads: int, keys: Tensor, values: Tensor, scale: float) -> _ByRows:
        (kv_heads, count, size), kernels = keys.shape, self.kernels
        blocks, ints = -(-count // _KV_BLOCK), partial(torch.tensor, dtype=torch.int32)
        stored = torch.empty(2, blocks, kv_heads, _KV_BLOCK * size, dtype=kernels.dtype)
        cache = LayerCache(stored[0], stored[1], _KV_BLOCK)
        numbers = torch.arange(count, dtype=torch.int32)
        kernels.write_kv(keys.transpose(0, 1), values.transpose(0, 1), cache, numbers)
        owners = ints([head * kv_heads // heads for head in range(heads)])
        spec = AttentionSpec(owners, size, scale, causal=False)

        def attend(queries: Tensor) -> Tensor:
            own, context = numbers[: len(queries)], (ints([count]), numbers[:blocks], ints([0]))
            batch = Batch(own, own, ints([0, len(own)]), *context, len(own), count)
            return kernels.attend(queries, cache, spec, batch)

        return attend


def operations_for(kernels: Kernels) -> TowerOperations:
    if isinstance(kernels, CpuKernels):
        return CpuTowerOperations(kernels)
    return TowerOperations(ReferenceKernels(kernels.device, kernels.dtype))
