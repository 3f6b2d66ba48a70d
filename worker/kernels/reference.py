"""Every kernel in plain torch: what the tuned ones are tested against, and the fallback."""

import torch
from torch import Tensor

from shoal.engine.sampling.ops import SamplingOps
from shoal.worker.formats.kv import round_heads, widen_heads
from shoal.worker.kernels import reference_recurrence
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import (
    AttentionSpec,
    Batch,
    Convolution,
    LatentRotation,
    LayerCache,
    Norm,
    Recurrence,
    Rotation,
    StatePlace,
)

MAX_SCORES = 2**24  # attention scores held at once


class ReferenceKernels(Kernels):
    """A cached block is [KV heads, block_size, head_dim], for keys and values alike."""

    name = "torch"
    repeatable = False  # torch picks a summation order to suit each shape

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.activation_dtype = device, dtype, dtype
        self.sampling_ops = SamplingOps()

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, norm)

    def write_kv(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        real = slots >= 0
        slots = slots[real].long()
        blocks, offsets = slots // cache.block_size, slots % cache.block_size
        least = cache.least_scales
        # Keys go last, for latent attention, whose values they overwrite.
        for stored, new, floor in (
            (cache.values, values, least.values),
            (cache.keys, keys, least.keys),
        ):
            (elements, scales), new = _by_token(stored, cache), new[real]
            if scales is not None:
                new, scales[blocks, :, offsets] = round_heads(new, stored.dtype, floor)
            elements[blocks, :, offsets] = new.to(stored)

    def rotate_and_write(
        self, qkv: Tensor, rotation: Rotation, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        heads = torch.unflatten(qkv, 1, (-1, spec.head_dim))
        kv_heads = cache.keys.shape[1] * rotation.stores_kv
        queries, keys, values = torch.split(heads, [len(spec.kv_head_of), kv_heads, kv_heads], 1)
        if rotation.query_norm:
            queries = _rms_norm(queries, rotation.query_norm)
        if rotation.key_norm:
            keys = _rms_norm(keys, rotation.key_norm)
        if rotation.value_norm:
            values = _rms_norm(values, rotation.value_norm)
        if rotation.table is not None:
            angles = rotation.table[batch.turning_positions, None]
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        if rotation.query_growth:
            span, rate = rotation.query_growth
            factors = 1 + rate * ((batch.positions + 1) // span).log1p()
            queries = (queries * factors[:, None, None]).to(queries.dtype)
        if rotation.stores_kv:
            self.write_kv(keys, values, cache, batch.slots)
        return queries

    def rotate_and_write_latent(
        self,
        absorbed: Tensor,
        turning: Tensor,
        keys: Tensor,
        rotation: LatentRotation,
        cache: LayerCache,
        batch: Batch,
    ) -> Tensor:
        angles = rotation.table[batch.positions, None]
        latent, tail = keys[:, None].tensor_split([absorbed.shape[2]], 2)
        keys = torch.cat([_rms_norm(latent, rotation.norm), _rotate(tail, angles)], 2)
        self.write_kv(keys, keys, cache, batch.slots)
        return torch.cat([absorbed, _rotate(turning, angles)], 2)

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        result = queries.new_zeros(*queries.shape[:2], spec.latent or queries.shape[2])
        starts, tables = batch.query_starts.tolist(), batch.table_starts.tolist()
        last_keys = batch.last_keys_for(spec.window)
        lasts = batch.positions if last_keys is None else last_keys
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
                read_kv(stored, cache, blocks, context % cache.block_size).transpose(0, 1)[
                    spec.kv_head_of
                ]
                for stored in (cache.keys, cache.values)
            )
            stride = max(1, MAX_SCORES // max(1, len(keys) * len(context)))
            for row in range(start, end, stride):
                rows = slice(row, min(row + stride, end))
                scores = queries[rows].float().transpose(0, 1) @ keys.mT
                weights = _weigh(
                    scores, batch.positions[rows, None], lasts[rows, None], context, spec
                )
                result[rows] = (weights @ values[..., : spec.latent]).transpose(0, 1)
        return result

    def convolve(
        self, x: Tensor, convolution: Convolution, state: StatePlace, batch: Batch
    ) -> Tensor:
        return reference_recurrence.convolve(x, convolution, state, batch)

    def recur(
        self, qkv: Tensor, steps: Tensor, rule: Recurrence, state: StatePlace, batch: Batch
    ) -> Tensor:
        return reference_recurrence.recur(qkv, steps, rule, state, batch)


def _by_token(stored: Tensor, cache: LayerCache) -> tuple[Tensor, Tensor | None]:
    """Views of the elements, [blocks, KV heads, block_size, head_dim], and of any scales."""
    elements, scales = stored.tensor_split([cache.block_size * cache.head_dim], 2)
    elements = torch.unflatten(elements, 2, (cache.block_size, -1))
    return elements, scales.view(torch.float32) if cache.is_rounded else None


def read_kv(stored: Tensor, cache: LayerCache, blocks: Tensor, offsets: Tensor) -> Tensor:
    """The keys or the values in these slots, as float32."""
    elements, scales = _by_token(stored, cache)
    own = elements[blocks, :, offsets]
    return own.float() if scales is None else widen_heads(own, scales[blocks, :, offsets])


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    factor = (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return (wide * factor * norm.weight).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, -1)
    low, high, rest = x.tensor_split([cos.shape[-1], angles.shape[-1]], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)


def _weigh(
    scores: Tensor, positions: Tensor, lasts: Tensor, context: Tensor, spec: AttentionSpec
) -> Tensor:
    """Turn [heads, queries, keys] dot products into attention weights."""
    scores, distances = scores * spec.scale, context - positions
    if spec.softcap is not None:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    if spec.relative_bias is not None:
        reach = spec.relative_bias.shape[1] // 2
        scores += spec.relative_bias[:, distances.clamp(-reach, reach) + reach]
    if spec.causal:
        scores.masked_fill_(context > lasts, -torch.inf)
        if spec.window is not None:
            behind = positions % spec.window if spec.chunked else spec.window - 1
            scores.masked_fill_(distances < -behind, -torch.inf)
    if spec.sinks is None:
        return scores.softmax(-1)
    sinks = spec.sinks[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
