"""Turns the kernel interface's data into the library's structures."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from shoal.worker.kernels.cpu import library
from shoal.worker.kernels.cpu.packing import PackedLinear
from shoal.worker.kernels.interface import (
    AttentionSpec,
    Batch,
    Decoder,
    DecoderLayer,
    LayerCache,
    Linear,
)


def native(linear: Linear) -> library.Linear:
    return cast(PackedLinear, linear).native


class Arguments:
    """Keeps every tensor that it has pointed to alive, so it must outlive the calls."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held: list[object] = []

    def array(self, tensor: Tensor | None, dtype: torch.dtype) -> int | None:
        if tensor is None:
            return None
        if tensor.dtype != dtype or not tensor.is_contiguous():
            tensor = tensor.to(dtype).contiguous()
        self._held.append(tensor)
        return tensor.data_ptr()

    def rows(self, tensor: Tensor) -> library.Rows:
        """Of [rows, width] or [rows, heads, head_dim]. Rows may be strided."""
        strides = tensor.stride()
        if strides[-1] != 1 or (len(strides) == 3 and strides[1] != tensor.shape[2]):
            tensor = tensor.contiguous()
            strides = tensor.stride()
        self._held.append(tensor)
        dtype = tensor.dtype
        return library.Rows(tensor.data_ptr(), strides[0] * dtype.itemsize, library.TYPES[dtype])

    def cache(self, cache: LayerCache) -> library.Cache:
        keys, values, block_size = cache.keys, cache.values, cache.block_size
        (blocks, heads, elements), strides, size = keys.shape, keys.stride(), keys.dtype.itemsize
        if values.shape != keys.shape or values.stride() != strides or strides[2] != 1:
            raise ValueError("keys and values must have one shape and layout")
        self._held.append(cache)
        return library.Cache(
            *(keys.data_ptr(), values.data_ptr(), strides[0] * size, strides[1] * size),
            *(blocks, heads, elements // block_size, block_size, library.TYPES[keys.dtype]),
        )

    def batch(self, batch: Batch) -> library.Batch:
        by_token = (batch.positions, batch.slots)
        by_sequence = (batch.query_starts, batch.context_lens, batch.block_ids, batch.table_starts)
        arrays = [self.array(tensor, torch.int32) for tensor in (*by_token, *by_sequence)]
        return library.Batch(*arrays, batch.context_lens.numel(), batch.block_ids.numel())

    def spec(self, spec: AttentionSpec) -> library.AttentionSpec:
        bias = spec.relative_bias
        return library.AttentionSpec(
            self.array(spec.kv_head_of, torch.int32),
            self.array(spec.sinks, torch.float32),
            self.array(bias, torch.float32),
            spec.kv_head_of.numel(),
            spec.window or 0,
            spec.causal,
            0 if bias is None else bias.shape[1] // 2,
            spec.scale,
            spec.softcap or 0,
        )

    def decoder(self, decoder: Decoder, layers: Sequence[DecoderLayer]) -> library.Decoder:
        self._held.append(layers)
        return library.Decoder(
            (library.Layer * len(layers))(*map(self._layer, layers)),
            self.array(decoder.final_norm, torch.float32),
            self.array(decoder.rotary, torch.float32),
            len(layers),
            len(decoder.final_norm),
            len(decoder.rotary),
            library.GATES[decoder.activation],
            decoder.norm_eps,
        )

    def _layer(self, layer: DecoderLayer) -> library.Layer:
        norms = (layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm)
        return library.Layer(
            *(self.array(norm, torch.float32) for norm in norms),
            *map(native, (layer.qkv, layer.output, layer.gate_up, layer.down)),
            self.spec(layer.attention),
            self.cache(layer.cache),
            layer.group,
        )
