"""Trials of what reads and writes the KV pool."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from shoal.worker.kernels.operands import AttentionSpec, Batch, LatentRotation, LayerCache, Rotation
from shoal.worker.kernels.reference import read_kv
from shoal.worker.kernels.trials.judge import HOST, Judge, Operation, on_host

# The positions that sequences compute: a chunk of a prompt, a draft and a decode whose contexts
# have two segments, a first token, and padding.
_SPANS = (range(24, 90), range(285, 290), range(270, 271), range(1), range(0))
_STEPS = {"a mixed step": (0, 1, 2, 3, 4), "decodes": (2, 3)}
_WINDOW = 48
_RUN = 32  # tokens that attend to each other, as an image's do
# The widest step between two codes, as a share of the largest value. Under a checkpoint's own
# scale, that value may be any e4m3 code, and the next after a power of two is an eighth more.
_ONE_CODE = 0.125
_WRITTEN_BLOCKS = 3


class AttentionTrial:
    """Several ways to attend can be tried on the same operands."""

    def __init__(
        self,
        judge: Judge,
        queries: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
        looks_ahead: bool = False,
    ) -> None:
        self._looks_ahead = looks_ahead
        self._judge, self._queries, self._cache = judge, queries, cache
        # Small enough to matter here. Triton compiles for a window's remainder by 16.
        window = spec.window and min(spec.window, _WINDOW + spec.window % 16)
        self._spec = replace(spec, window=window, softcap=spec.softcap and 3.0)
        self._first_results: dict[str, Tensor] = {}

    def run(self, attend: Operation, same_bits: bool = False) -> None:
        """`same_bits` asks for exactly the results of the first run."""
        for what, operands, expected in self._steps:
            actual = attend(*operands)
            # Each sequence alone, as long contexts give far smaller results than short ones.
            lengths = [len(_SPANS[index]) for index in _STEPS[what]]
            for pair in zip(actual.to(HOST).split(lengths), expected.split(lengths), strict=True):
                self._judge.compare(what, *pair)
            if same_bits:
                self._judge.compare_exactly(
                    f"the bits of {what}", actual, self._first_results[what]
                )
            self._first_results.setdefault(what, actual)

    @cached_property
    def _steps(self) -> list[tuple[str, tuple[Tensor, LayerCache, AttentionSpec, Batch], Tensor]]:
        judge, spec, size = self._judge, self._spec, self._cache.block_size
        counts = [-(-span.stop // size) for span in _SPANS]
        block_ids, tables = judge.shuffled(sum(counts)), [0, *accumulate(counts)]
        slots = [
            block_ids[table + position // size] * size + position % size
            for span, table in zip(_SPANS, tables, strict=False)
            for position in range(span.stop)
        ]
        cache = _blank_cache(judge, self._cache, len(block_ids))
        filled = on_host(cache)
        new = judge.normal(2, len(slots), cache.keys.shape[1], spec.head_dim)
        judge.reference.write_kv(new[0], new[1], filled, torch.tensor(slots, device=HOST))
        cache.keys.copy_(filled.keys)
        cache.values.copy_(filled.values)

        sharpness, steps = 2 / (spec.scale * spec.head_dim**0.5), []
        for what, indices in _STEPS.items():
            batch = judge.batch(
                [_SPANS[i] for i in indices], block_ids, [tables[i] for i in indices]
            )
            if self._looks_ahead:
                spans = (_SPANS[i] for i in indices)
                lasts = [min(at | _RUN - 1, span.stop - 1) for span in spans for at in span]
                batch = replace(batch, last_keys=batch.positions.new_tensor(lasts))
            queries = judge.like(
                self._queries, len(batch.positions), lambda n: sharpness * judge.normal(n)
            )
            expected = judge.reference.attend(on_host(queries), filled, *on_host((spec, batch)))
            steps.append((what, (queries, cache, spec, batch), expected))
        return steps


def try_write(
    judge: Judge, write: Operation, keys: Tensor, values: Tensor, cache: LayerCache
) -> None:
    slots = _scattered(judge, cache, 1).slots
    new = (judge.like(keys, len(slots)), judge.like(values, len(slots)))
    cache = _blank_cache(judge, cache, _WRITTEN_BLOCKS)
    known = on_host(cache)
    judge.reference.write_kv(*on_host(new), known, on_host(slots))
    write(*new, cache, slots)
    _compare_caches(judge, cache, known)


def try_rotation(
    judge: Judge,
    rotate: Operation,
    qkv: Tensor,
    rotation: Rotation,
    cache: LayerCache,
    spec: AttentionSpec,
) -> None:
    batch = _scattered(judge, cache, 1 << 16 if rotation.table is None else len(rotation.table))
    cache = _blank_cache(judge, cache, _WRITTEN_BLOCKS)
    operands = (judge.like(qkv, len(batch.slots)), rotation, cache, spec, batch)
    copies = on_host(operands)
    judge.compare("queries", rotate(*operands), judge.reference.rotate_and_write(*copies))
    _compare_caches(judge, cache, copies[2])


def try_latent_rotation(
    judge: Judge,
    rotate: Operation,
    parts: Sequence[Tensor],
    rotation: LatentRotation,
    cache: LayerCache,
) -> None:
    batch = _scattered(judge, cache, len(rotation.table))
    cache = _blank_cache(judge, cache, _WRITTEN_BLOCKS)
    absorbed, turning, keys = (judge.like(part, len(batch.slots)) for part in parts)
    operands = (absorbed, turning, keys, rotation, cache, batch)
    copies = on_host(operands)
    judge.compare("queries", rotate(*operands), judge.reference.rotate_and_write_latent(*copies))
    _compare_caches(judge, cache, copies[4])


def try_block_copy(judge: Judge, copy_blocks: Operation, pool: Tensor) -> None:
    known = judge.integers(256, min(len(pool), 3), 4, pool.shape[2]).to(pool.dtype)
    pool, copies = known.to(judge.device, copy=True), judge.ints([3, 0, 3, 2]).view(2, 2)
    judge.reference.copy_blocks(known, on_host(copies))
    copy_blocks(pool, copies)
    judge.compare_exactly("the pool", pool, known)


def _blank_cache(judge: Judge, real: LayerCache, blocks: int) -> LayerCache:
    """Every element is NaN, or has NaN for its scale."""

    def all_ones(count: int) -> Tensor:
        ones = torch.full([count * real.keys.itemsize], 255, dtype=torch.uint8, device=HOST)
        return ones.view(real.keys.dtype)

    keys = judge.like(real.keys, blocks, all_ones)
    is_latent = real.values.data_ptr() == real.keys.data_ptr()
    values = keys if is_latent else judge.like(real.values, blocks, all_ones)
    return replace(real, keys=keys, values=values)


def _scattered(judge: Judge, cache: LayerCache, positions: int) -> Batch:
    """Lone tokens, one of them padding, for an operation that reads only positions and slots."""
    slots = [_WRITTEN_BLOCKS * cache.block_size - 1, 0, -1, cache.block_size + 1]
    spans = [range(at, at + 1) for at in (positions - 1, 0, 0, positions // 3)]
    return judge.batch(spans, [0], [0] * len(spans), slots)


def _compare_caches(judge: Judge, actual: LayerCache, expected: LayerCache) -> None:
    actual, size = on_host(actual), actual.block_size
    slots = torch.arange(_WRITTEN_BLOCKS * size, device=HOST)
    for what in "keys", "values":
        ours, known = (
            read_kv(getattr(each, what), each, slots // size, slots % size)
            for each in (actual, expected)
        )
        judge.compare(f"stored {what}", ours, known, _ONE_CODE * actual.is_rounded)
