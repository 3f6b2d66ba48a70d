"""How paged attention is launched: tile shapes, groups of heads, and splitting long decodes."""

from bisect import bisect_left
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shoal.worker.kernels.interface import AttentionSpec, Batch, LayerCache
from shoal.worker.kernels.triton.attention_kernels import (
    MAX_SEGMENTS,
    PARTIAL_EXTRA,
    attention_kernel,
    merge_kernel,
)
from shoal.worker.kernels.triton.shapes import cache_strides, ceil_div, dense_rows, power_of_two

SHORTEST_SEGMENT = 256  # a multiple of every tile
MIN_DOT = 16  # the least that `tl.dot` takes along any axis
MERGE_ROWS = 4
PROGRAMS_PER_SM = 4  # decodes are split until there are about this many


class Tiling(NamedTuple):
    rows: int  # query heads of consecutive tokens
    keys: int
    warps: int
    stages: int


class HeadGroups(NamedTuple):
    """Runs of query heads that share a KV head, so that one program reads it for them all."""

    table: Tensor  # int32 [groups, 3]: the KV head, the first query head, the number of them
    widest: int


def segment_starts(shortest: int) -> list[int]:
    """Eight segments to each doubling of the position, so that any context has few of them."""
    starts = [0]
    while len(starts) < MAX_SEGMENTS.value:
        starts.append(starts[-1] + max(shortest, power_of_two(starts[-1] + 1) // 16))
    return starts


def choose_tiling(
    width: int, dtype: torch.dtype, decoding: bool, deterministic: bool, rounded: bool
) -> Tiling:
    """Each fits the 99 KiB of shared memory that the smallest supported GPUs have."""
    if dtype == torch.float32:  # no tensor cores
        return Tiling(MIN_DOT, 32 if width <= 128 else 16, 4, 2)
    keys = 64 if width <= 128 else 32 if width <= 256 else 16
    rows = keys
    if rounded:  # widening a tile takes registers
        keys = max(keys // 2, MIN_DOT)
    if deterministic:  # one shape, and so one binary, for prefill and decode
        return Tiling(rows, keys, 4, 3)
    if decoding:  # fetching block ids takes half of the stages, and five leave two buffers for KV
        return Tiling(MIN_DOT, keys, 4, 5)
    return Tiling(2 * rows, keys, 8 if 64 <= width <= 128 else 4, 3)


class PagedAttention:
    """Grids depend on the batch's shape and never on its contents, as CUDA graphs require."""

    def __init__(self, device: torch.device, deterministic: bool, multiprocessors: int) -> None:
        self._deterministic = deterministic
        self._enough_programs = multiprocessors * PROGRAMS_PER_SM
        self._starts = segment_starts(SHORTEST_SEGMENT)
        self._device_starts = torch.tensor(self._starts, dtype=torch.int32, device=device)
        self._no_partials = torch.empty(1, dtype=torch.float32, device=device)
        self._groups = WeakIdKeyDictionary()

    def __call__(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        queries = dense_rows(queries)
        out = queries.new_empty(*queries.shape[:2], spec.latent or queries.shape[2])
        if not out.numel():
            return out
        if batch.max_query_len > 1:
            self._launch(queries, out, cache, spec, batch, decoding=False)
        all_longest = out.shape[0] == batch.context_lens.shape[0] * batch.max_query_len
        if batch.max_query_len == 1 or not all_longest:
            self._launch(queries, out, cache, spec, batch, decoding=True)
        return out

    def _launch(
        self,
        queries: Tensor,
        out: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
        batch: Batch,
        decoding: bool,
    ) -> None:
        """Attend for the sequences of one token if `decoding`, and else for all the others."""
        (tokens, heads, head_dim), sequences = out.shape, batch.context_lens.shape[0]
        width = max(MIN_DOT, power_of_two(head_dim))
        tiling = choose_tiling(width, out.dtype, decoding, self._deterministic, cache.is_rounded)
        groups = self._head_groups(spec.kv_head_of)
        num_groups = groups.table.shape[0]
        segments = bisect_left(self._starts, batch.max_context_len)
        programs, splits, partials = sequences, 1, self._no_partials
        if decoding:
            splits = max(1, min(segments, ceil_div(self._enough_programs, sequences * num_groups)))
        else:
            programs += tokens // (tiling.rows // groups.widest)
        if splits > 1:
            partials = partials.new_empty(sequences, heads, segments, width + PARTIAL_EXTRA.value)

        bias = None if spec.relative_bias is None else spec.relative_bias.contiguous()
        common = {
            "out": out,
            "partials": partials,
            "positions": batch.positions,
            "query_starts": batch.query_starts,
            "context_lens": batch.context_lens,
            "segment_starts": self._device_starts,
            "num_segments": segments,
            "window": spec.window if spec.causal else None,
            "sinks": None if spec.sinks is None else spec.sinks.contiguous(),
            "CAUSAL": spec.causal,
            "CHUNKED": spec.chunked,
            "HEADS": heads,
            "HEAD_DIM": head_dim,
            "WIDTH": width,
            # The compiler might fuse a multiply and an add in one kernel and not in the other.
            "enable_fp_fusion": not self._deterministic,
        }
        block_stride, kv_head_stride = cache_strides(cache)
        tail = queries.shape[2] - head_dim
        attention_kernel[programs, num_groups, splits](
            queries=queries,
            keys=cache.keys,
            values=None if spec.latent else cache.values,
            block_ids=batch.block_ids,
            table_starts=batch.table_starts,
            head_groups=groups.table,
            token_stride=queries.stride(0),
            head_stride=queries.stride(1),
            block_stride=block_stride,
            kv_head_stride=kv_head_stride,
            num_sequences=sequences,
            decoding=int(decoding),
            scale=float(spec.scale),
            softcap=None if spec.softcap is None else float(spec.softcap),
            relative_bias=bias,
            reach=None if bias is None else bias.shape[1] // 2,
            ROUNDED=cache.is_rounded,
            TAIL=tail,
            TAIL_WIDTH=max(MIN_DOT, power_of_two(tail)),
            GROUP=groups.widest,
            BLOCK_SIZE=cache.block_size,
            ROWS=tiling.rows,
            TILE=tiling.keys,
            SEGMENTED=decoding or self._deterministic,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **common,
        )
        if splits > 1:
            merge_kernel[sequences, ceil_div(heads, MERGE_ROWS)](ROWS=MERGE_ROWS, **common)

    def _head_groups(self, kv_head_of: Tensor) -> HeadGroups:
        """The first sight of a head map waits for the device. That happens in warm-up."""
        groups: HeadGroups | None = self._groups.get(kv_head_of)
        if groups is None:
            rows, first = [], 0
            for kv_head, run in groupby(kv_head_of.tolist()):
                end = first + len(list(run))
                rows += [(kv_head, h, min(MIN_DOT, end - h)) for h in range(first, end, MIN_DOT)]
                first = end
            table = self._device_starts.new_tensor(rows)
            groups = self._groups[kv_head_of] = HeadGroups(table, max(row[2] for row in rows))
        return groups
