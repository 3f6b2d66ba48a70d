"""How paged attention is launched: tile shapes, groups of heads, and splitting long contexts."""

from bisect import bisect_left
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shoal.worker.kernels.operands import AttentionSpec, Batch, LayerCache
from shoal.worker.kernels.triton import flash_attention
from shoal.worker.kernels.triton.attention_kernels import (
    MAX_SEGMENTS,
    PARTIAL_EXTRA,
    attention_kernel,
    merge_kernel,
)
from shoal.worker.kernels.triton.attention_runs import (
    DECODES,
    LONG,
    LONGEST_SHORT,
    PLAN_ROWS,
    SHORT,
    plan_kernel,
)
from shoal.worker.kernels.triton.shapes import cache_strides, ceil_div, dense_rows, power_of_two

SHORTEST_SEGMENT = 256  # a multiple of every tile
MIN_DOT = 16  # the least that `tl.dot` takes along any axis
MERGE_ROWS = 4
PROGRAMS_PER_SM = 4  # contexts are split until there are about this many


class Tiling(NamedTuple):
    rows: int  # query heads of consecutive tokens
    keys: int
    warps: int
    stages: int


class HeadGroups(NamedTuple):
    """Runs of query heads that share a KV head, so that one program reads it for them all."""

    table: Tensor  # int32 [groups, 3]: the KV head, the first query head, the number of them
    widest: int
    even_kv_heads: int  # the number of KV heads if each has as many query heads, and else 0


class _Launch(NamedTuple):
    form: int
    tiling: Tiling
    programs: int  # for each group of heads
    split_tokens: int = 0  # the most whose contexts may be split


def segment_starts(shortest: int) -> list[int]:
    """Eight segments to each doubling of the position, so that any context has few of them."""
    starts = [0]
    while len(starts) < MAX_SEGMENTS.value:
        starts.append(starts[-1] + max(shortest, power_of_two(starts[-1] + 1) // 16))
    return starts


def has_early_cores(device: torch.device) -> bool:
    """Before Hopper, tensor cores take both of their operands from registers."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)


def choose_tiling(
    width: int, dtype: torch.dtype, narrow: bool, deterministic: bool, rounded: bool, early: bool
) -> Tiling:
    """Each fits the 99 KiB of shared memory that the smallest supported GPUs have."""
    if dtype == torch.float32:  # no tensor cores
        return Tiling(MIN_DOT, 32 if width <= 128 else 16, 4, 2)
    keys = 64 if width <= 128 else 32 if width <= 256 else 16
    rows = keys
    # Widening a tile takes registers, and so do a second running softmax and early tensor cores.
    is_tight = width == 128 and (deterministic or (early and not narrow))
    if rounded or is_tight:
        keys = max(keys // 2, MIN_DOT)
    if deterministic:  # one shape, and so one binary, for prefill and decode
        return Tiling(rows, keys, 8 if is_tight and early else 4, 3)
    if narrow:  # fetching block ids takes half of the stages, and five leave two buffers for KV
        return Tiling(MIN_DOT, keys, 4, 5)
    return Tiling(2 * rows, keys, 8 if 64 <= width <= 128 else 4, 3)


class PagedAttention:
    """Grids depend on the batch's shape and never on its contents, as CUDA graphs require."""

    def __init__(self, device: torch.device, deterministic: bool, multiprocessors: int) -> None:
        self._deterministic, self._early = deterministic, has_early_cores(device)
        self._enough_programs = multiprocessors * PROGRAMS_PER_SM
        self._starts = segment_starts(SHORTEST_SEGMENT)
        self._device_starts = torch.tensor(self._starts, dtype=torch.int32, device=device)
        self._no_partials = torch.empty(1, dtype=torch.float32, device=device)
        self._no_plan = torch.empty(1, dtype=torch.int32, device=device)
        self._groups = WeakIdKeyDictionary()

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
        batch: Batch,
        *,
        split: bool,
        flash: bool,
    ) -> Tensor:
        """With `flash`, long queries go to FlashAttention, which must suit the layer."""
        queries, (tokens, heads, head_dim) = dense_rows(queries), queries.shape
        only_decodes, sequences = batch.max_query_len == 1, batch.context_lens.shape[0]
        blank = queries.new_empty if only_decodes else queries.new_zeros  # a plan skips padding
        out = blank(tokens, heads, spec.latent or head_dim)
        if not out.numel():
            return out
        groups = self._head_groups(spec.kv_head_of)
        launch = partial(self._launch, queries, out, cache, spec, batch)
        narrow, wide = (
            choose_tiling(
                _width(out), out.dtype, each, self._deterministic, cache.is_rounded, self._early
            )
            for each in (True, False)
        )
        enough = ceil_div(self._enough_programs, groups.table.shape[0])
        most_splits = max(1, self._num_segments(batch) * split)
        if only_decodes:
            splits = max(1, min(most_splits, ceil_div(enough, sequences)))
            split_tokens = sequences * (splits > 1)
            launch(self._no_plan, _Launch(DECODES.value, narrow, sequences * splits, split_tokens))
            return out

        short_run, long_run = narrow.rows // groups.widest, wide.rows // groups.widest
        room = min(tokens, enough + LONGEST_SHORT.value)
        plan = self._no_plan.new_empty(PLAN_ROWS.value * (sequences + 1) + 1)
        lengths = (batch.query_starts, batch.context_lens, sequences)
        plan_kernel[(1,)](plan, *lengths, room, most_splits, enough, short_run, long_run)
        if tokens > LONGEST_SHORT.value:
            if flash and batch.last_keys is None:
                flash_attention.attend_long(queries, out, cache, spec, batch, plan)
            else:
                long_runs = tokens // long_run + min(sequences, tokens // 2)
                launch(plan, _Launch(LONG.value, wide, long_runs))
        # Either all short queries fit in the room, or each is one run.
        runs = min(tokens, max(sequences, room))
        programs = max(runs, min(runs * most_splits, 2 * enough))
        launch(plan, _Launch(SHORT.value, narrow, programs, room * (most_splits > 1)))
        return out

    def suits_flash(self, cache: LayerCache, spec: AttentionSpec) -> bool:
        is_even = self._head_groups(spec.kv_head_of).even_kv_heads == cache.keys.shape[1]
        return is_even and flash_attention.suits(cache, spec)

    def _num_segments(self, batch: Batch) -> int:
        return bisect_left(self._starts, batch.max_context_len)

    def _launch(
        self,
        queries: Tensor,
        out: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
        batch: Batch,
        plan: Tensor,
        launch: _Launch,
    ) -> None:
        (_, heads, head_dim), width, tiling = out.shape, _width(out), launch.tiling
        groups, segments = self._head_groups(spec.kv_head_of), self._num_segments(batch)
        partials = self._no_partials
        if launch.split_tokens:
            partials = partials.new_empty(
                launch.split_tokens, heads, segments, width + PARTIAL_EXTRA.value
            )

        bias = None if spec.relative_bias is None else spec.relative_bias.contiguous()
        common = {
            "out": out,
            "partials": partials,
            "plan": plan,
            "positions": batch.positions,
            "last_keys": batch.last_keys_for(spec.window),
            "query_starts": batch.query_starts,
            "context_lens": batch.context_lens,
            "segment_starts": self._device_starts,
            "num_sequences": batch.context_lens.shape[0],
            "num_segments": segments,
            "form": launch.form,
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
        attention_kernel[launch.programs, groups.table.shape[0]](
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
            SEGMENTED=launch.form != LONG.value or self._deterministic,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **common,
        )
        if launch.split_tokens:
            merge_kernel[launch.split_tokens, ceil_div(heads, MERGE_ROWS)](
                ROWS=MERGE_ROWS, **common
            )

    def _head_groups(self, kv_head_of: Tensor) -> HeadGroups:
        """The first sight of a head map waits for the device. That happens in warm-up."""
        groups: HeadGroups | None = self._groups.get(kv_head_of)
        if groups is None:
            rows, first, owners = [], 0, kv_head_of.tolist()
            for kv_head, run in groupby(owners):
                end = first + len(list(run))
                rows += [(kv_head, h, min(MIN_DOT, end - h)) for h in range(first, end, MIN_DOT)]
                first = end
            table = self._device_starts.new_tensor(rows)
            count = len(set(owners))
            is_even = owners == [head * count // first for head in range(first)]
            is_even &= first % count == 0
            groups = HeadGroups(table, max(row[2] for row in rows), count * is_even)
            self._groups[kv_head_of] = groups
        return groups


def _width(out: Tensor) -> int:
    return max(MIN_DOT, power_of_two(out.shape[2]))
