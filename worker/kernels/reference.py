"""Every kernel in plain torch: what the tuned ones are tested against, and the fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.engine.sampling.ops import SamplingOps
from shoal.worker.kernels.interface import (
    Activation,
    AttentionSpec,
    Batch,
    Decoder,
    DecoderLayer,
    Kernels,
    LayerCache,
    Linear,
    Quantization,
    quantize_rows,
)

MAX_SCORES = 2**24  # attention scores held at once


class ReferenceKernels(Kernels):
    """A cached block is [KV heads, block_size, head_dim], for keys and values alike."""

    name = "torch"
    repeatable = False  # torch picks a summation order to suit each shape

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None
    ) -> None:
        self.device, self.dtype, self.activation_dtype = device, dtype, dtype
        self.quantization = quantization
        self.sampling_ops = SamplingOps()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        weight, scale = weight.detach().to(self.device, self.dtype, copy=True), None
        if self.quantization:
            weight, scale = quantize_rows(weight)
        if bias is not None:
            bias = bias.detach().to(self.device, self.dtype, copy=True)
        return Linear(weight.contiguous(), bias, weight.shape[1], weight.shape[0], scale)

    def weight_rows(self, linear: Linear, rows: Tensor) -> Tensor:
        found = linear.weight[rows]
        if linear.scale is not None:
            found = found * linear.scale[rows, None]
        return found.to(self.activation_dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        if linear.scale is not None:
            weight = (weight * linear.scale[:, None]).to(self.dtype)
        return F.linear(x, weight, linear.bias)

    def gated_linear(self, x: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        gate, up = self.linear(x, gate_up).tensor_split(2, dim=-1)
        return up * (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh"))

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps)

    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        real = slots >= 0
        slots = slots[real].long()
        blocks, offsets = slots // cache.block_size, slots % cache.block_size
        for stored, new in (cache.keys, keys), (cache.values, values):
            stored.unflatten(2, (cache.block_size, -1))[blocks, :, offsets] = new[real].to(stored)

    def rotate_and_write(
        self, qkv: Tensor, layer: DecoderLayer, decoder: Decoder, batch: Batch
    ) -> Tensor:
        spec, kv_heads = layer.attention, layer.cache.keys.shape[1]
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        queries, keys, values = heads.split([len(spec.kv_head_of), kv_heads, kv_heads], dim=1)
        if layer.query_norm is not None:
            queries = _rms_norm(queries, layer.query_norm, decoder.norm_eps)
        if layer.key_norm is not None:
            keys = _rms_norm(keys, layer.key_norm, decoder.norm_eps)
        angles = decoder.rotary[batch.positions, None]
        self.write_kv(_rotate(keys, angles), values, layer.cache, batch.slots)
        return _rotate(queries, angles)

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        result = queries.new_zeros(queries.shape)
        starts, tables = batch.query_starts.tolist(), batch.table_starts.tolist()
        for index, length in enumerate(batch.context_lens.tolist()):
            start, end = starts[index : index + 2]
            if length == 0 or start == end:
                continue
            first = 0
            if spec.causal and spec.window is not None:
                first = max(0, int(batch.positions[start]) - spec.window + 1)
            context = torch.arange(first, length, device=queries.device)
            blocks = batch.block_ids[tables[index] + context // cache.block_size]
            keys, values = (
                stored.unflatten(2, (cache.block_size, -1))[blocks, :, context % cache.block_size]
                .float()
                .transpose(0, 1)[spec.kv_head_of]
                for stored in (cache.keys, cache.values)
            )
            stride = max(1, MAX_SCORES // max(1, len(keys) * len(context)))
            for row in range(start, end, stride):
                rows = slice(row, min(row + stride, end))
                distances = context - batch.positions[rows, None]
                weights = _weigh(queries[rows].float().transpose(0, 1) @ keys.mT, distances, spec)
                result[rows] = (weights @ values).transpose(0, 1)
        return result


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = x.chunk(2, -1), angles.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def _weigh(scores: Tensor, distances: Tensor, spec: AttentionSpec) -> Tensor:
    """Turn [heads, queries, keys] dot products into attention weights."""
    scores = scores * spec.scale
    if spec.softcap is not None:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    if spec.relative_bias is not None:
        reach = spec.relative_bias.shape[1] // 2
        scores += spec.relative_bias[:, distances.clamp(-reach, reach) + reach]
    if spec.causal:
        scores.masked_fill_(distances > 0, -torch.inf)
        if spec.window is not None:
            scores.masked_fill_(distances <= -spec.window, -torch.inf)
    if spec.sinks is None:
        return scores.softmax(-1)
    sinks = spec.sinks[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
