"""Small steps as CUDA graphs: one launch in place of several hundred.

A graph replays fixed addresses and shapes. So a step is padded to a bucket's size and copied into
one static buffer, of which every bucket's inputs are views.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.engine.plan import Capacity, Ints, StepPlan
from shoal.worker.devices.executor import Executor, LoadedRank, slots_of
from shoal.worker.kernels.interface import Batch
from shoal.worker.models.interface import DeviceStep

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records some work, and returns what replays it

LARGEST_BUCKET = 512
# The rows of a bucket's inputs. The last three come once for each cache group.
_TOKEN_IDS, _POSITIONS, _SCORED_ROWS, _QUERY_STARTS, _SLOTS, _CONTEXT_LENS, _TABLE_STARTS = range(7)
_PER_GROUP = 3


class Bucket(NamedTuple):
    mixed: bool  # whether a sequence may have several tokens, as a chunk or a draft does
    size: int  # in tokens, and also in sequences and in scored rows


def buckets_for(capacity: Capacity) -> list[Bucket]:
    """In order. Decodes are the common case, so their sizes lie closer together."""
    largest = min(capacity.max_batch_tokens, capacity.max_scored_rows, LARGEST_BUCKET)
    decodes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32))
    mixed = (1 << power for power in range(2, largest.bit_length()))
    return [
        *(Bucket(False, size) for size in decodes if size < largest),
        Bucket(False, largest),
        *(Bucket(True, size) for size in mixed if size < largest),
        Bucket(True, largest),
    ]


class GraphExecutor(Executor):
    """Replays a graph for each step that fits a bucket, and runs the others as they come."""

    def __init__(self, rank: LoadedRank, capture: Capture) -> None:
        super().__init__(rank)
        capacity, device = rank.capacity, rank.kernels.device
        self._buckets = buckets_for(capacity)
        self._pinned = device.type == "cuda"
        self._rows = _SLOTS + _PER_GROUP * len(capacity.groups)
        largest = self._buckets[-1].size
        longest = (capacity.max_model_len, capacity.block_size)
        self._max_block_ids = largest * sum(g.longest_table(*longest) for g in capacity.groups)
        with torch.inference_mode(False):  # any thread may write them later, in any mode
            length = self._rows * (largest + 1) + self._max_block_ids
            self._inputs = torch.zeros(length, dtype=torch.int32, device=device)
            rows = largest if rank.collective.rank == 0 else 0
            shape = (rows, rank.blueprint.vocab_size)
            self._logits = torch.empty(shape, dtype=torch.float32, device=device)
        self._replays: dict[Bucket, Work] = {}
        # Largest first, so that the smaller graphs fit in the memory that it leaves behind.
        for bucket in sorted(self._buckets, key=lambda bucket: -bucket.size):
            self._upload(None, bucket.size)
            forward = partial(_forward, rank.model.forward, self._step(bucket), self._logits)
            self._replays[bucket] = capture(forward)

    def __call__(self, plan: StepPlan, last_sampled: Tensor | None = None) -> Tensor | None:
        bucket = self.bucket_of(plan)
        if bucket is None:
            return super().__call__(plan, last_sampled)
        if len(plan.copies):
            self.rank.kernels.copy_blocks(self.rank.pool, self.tensor(plan.copies))
        self._upload(plan, bucket.size)
        if plan.token_ids.min() < 0:
            token_ids = self._inputs[: len(plan.token_ids)]
            token_ids.copy_(self.resolve(token_ids, last_sampled))
        self._replays[bucket]()
        return self._logits[: len(plan.scored_rows)] if self.rank.collective.rank == 0 else None

    def bucket_of(self, plan: StepPlan) -> Bucket | None:
        tokens, sequences = len(plan.token_ids), len(plan.context_lens)
        fits = 0 < sequences <= tokens <= self._buckets[-1].size
        if not fits or len(plan.block_ids) > self._max_block_ids:
            return None
        mixed = bool(np.diff(plan.query_starts).max() > 1)
        return self._buckets[bisect_left(self._buckets, (mixed, tokens))]

    def _upload(self, plan: StepPlan | None, size: int) -> None:
        """Copy a padded plan, or with None only padding, to the device without waiting.

        The last step may still be running. The copy queues behind it, and torch does not hand a
        pinned buffer out again until its copy is done.
        """
        header = self._rows * (size + 1)
        length = header + (0 if plan is None else len(plan.block_ids))
        staged = torch.empty(length, dtype=torch.int32, device="cpu", pin_memory=self._pinned)
        array = staged.numpy()
        _pad(array[:header].reshape(self._rows, size + 1), plan, self.rank.capacity)
        if plan is not None:
            array[header:] = plan.block_ids
        self._inputs[:length].copy_(staged, non_blocking=True)

    def _step(self, bucket: Bucket) -> DeviceStep:
        header = self._rows * (bucket.size + 1)
        table = self._inputs[:header].view(self._rows, bucket.size + 1)
        rows = table[:, : bucket.size]
        batches = [
            Batch(
                positions=rows[_POSITIONS],
                slots=rows[_SLOTS + shift],
                query_starts=table[_QUERY_STARTS],
                context_lens=rows[_CONTEXT_LENS + shift],
                block_ids=self._inputs[header:],
                table_starts=rows[_TABLE_STARTS + shift],
                max_query_len=bucket.size if bucket.mixed else 1,
                max_context_len=self.rank.capacity.max_model_len,
            )
            for shift in range(0, self._rows - _SLOTS, _PER_GROUP)
        ]
        return DeviceStep(rows[_TOKEN_IDS], batches, rows[_SCORED_ROWS])


def _forward(forward: Callable[[DeviceStep], Tensor | None], step: DeviceStep, out: Tensor) -> None:
    if (logits := forward(step)) is not None:
        out[: len(logits)] = logits


def _pad(table: Ints, plan: StepPlan | None, capacity: Capacity) -> None:
    """Each padding token is a sequence of its own, with no context to read and no slot to write."""
    size = table.shape[1] - 1
    tokens, sequences = (0, 0) if plan is None else (len(plan.token_ids), len(plan.context_lens))
    table[:] = 0
    table[_SLOTS::_PER_GROUP] = -1
    table[_QUERY_STARTS] = np.minimum(np.arange(size + 1) + (tokens - sequences), size)
    if plan is None:
        return
    table[_TOKEN_IDS, :tokens] = plan.token_ids
    table[_POSITIONS, :tokens] = plan.positions
    table[_SCORED_ROWS, : len(plan.scored_rows)] = plan.scored_rows
    table[_QUERY_STARTS, : sequences + 1] = plan.query_starts
    table[_CONTEXT_LENS::_PER_GROUP, :sequences] = plan.context_lens
    table[_TABLE_STARTS::_PER_GROUP, :sequences] = plan.table_starts
    for group, slots in enumerate(table[_SLOTS::_PER_GROUP]):
        slots[:tokens] = slots_of(plan, group, capacity)
