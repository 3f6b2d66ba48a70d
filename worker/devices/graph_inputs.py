"""The inputs of every graph, as views of one buffer on the device that a single copy fills."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from shoal.engine.cache.kinds import Cross
from shoal.engine.plan import Capacity, Ints, StepPlan
from shoal.worker.devices.buckets import Bucket
from shoal.worker.devices.executor import slots_of
from shoal.worker.kernels.operands import Batch
from shoal.worker.models.interface import DeviceStep

Array = TypeVar("Array", Ints, Tensor)

# The rows of the table by token, and of that by sequence. The last ones repeat for each group.
_TOKEN_IDS, _SOURCES, _POSITIONS, _ROTARY_POSITIONS, _SCORED_ROWS, _SLOTS = range(6)
_QUERY_STARTS, _CONTEXT_LENS, _TABLE_STARTS = range(3)


class _Layout(NamedTuple):
    """A bucket's table by token, then its table by sequence, and then the block ids."""

    bucket: Bucket
    groups: int

    @property
    def _by_token(self) -> int:
        return (_SLOTS + self.groups) * self.bucket.tokens

    @property
    def header(self) -> int:
        return self._by_token + (1 + 2 * self.groups) * (self.bucket.sequences + 1)

    def split(self, numbers: Array) -> tuple[Array, Array, Array]:
        middle, end = self._by_token, self.header
        return (
            numbers[:middle].reshape(-1, self.bucket.tokens),
            numbers[middle:end].reshape(-1, self.bucket.sequences + 1),
            numbers[end:],
        )


class GraphInputs:
    """The buffer starts with the tokens last sampled, and a token's source is its index in it.

    So one gather in the graph finds both the ids that the host sent and those it has yet to see.
    """

    def __init__(self, capacity: Capacity, buckets: Iterable[Bucket], device: torch.device) -> None:
        self._capacity, self._pinned = capacity, device.type == "cuda"
        self._most_sampled = capacity.max_batch_tokens
        layouts = [_Layout(bucket, len(capacity.groups)) for bucket in buckets]
        self._padded = {layout.bucket: (layout, self._padding(layout)) for layout in layouts}
        longest = (capacity.max_model_len, capacity.block_size)
        tables = sum(group.longest_table(*longest) for group in capacity.groups)
        self._most_block_ids = tables * max(layout.bucket.sequences for layout in layouts)
        length = max(layout.header for layout in layouts) + self._most_block_ids
        with torch.inference_mode(False):  # any thread may write it later, in any mode
            self._buffer = torch.zeros(
                self._most_sampled + length, dtype=torch.int32, device=device
            )
            self._sent = self._buffer[self._most_sampled :]

    def has_room_for(self, plan: StepPlan) -> bool:
        few_sampled = -plan.token_ids.min() <= self._most_sampled
        return bool(few_sampled) and len(plan.block_ids) <= self._most_block_ids

    def upload(self, bucket: Bucket, plan: StepPlan | None, last_sampled: Tensor | None) -> None:
        """Copy a padded plan, or with None only padding, to the device without waiting.

        The last step may still be running. The copy queues behind it, and torch does not hand a
        pinned buffer out again until its copy is done.
        """
        layout, padding = self._padded[bucket]
        length = len(padding) + (0 if plan is None else len(plan.block_ids))
        staged = torch.empty(length, dtype=torch.int32, device="cpu", pin_memory=self._pinned)
        numbers = staged.numpy()
        numbers[: len(padding)] = padding
        if plan is not None:
            self._fill(*layout.split(numbers), plan)
            if last_sampled is not None and (needed := -int(plan.token_ids.min())) > 0:
                self._buffer[:needed].copy_(last_sampled[:needed])
        self._sent[:length].copy_(staged, non_blocking=True)

    def step(self, bucket: Bucket) -> DeviceStep:
        """Of whatever was uploaded last. It launches the gather, so it belongs in the graph."""
        by_token, by_sequence, block_ids = self._padded[bucket][0].split(self._sent)
        batches = [
            Batch(
                positions=by_token[_POSITIONS],
                slots=slots,
                query_starts=by_sequence[_QUERY_STARTS],
                context_lens=by_sequence[_CONTEXT_LENS + 2 * group, :-1],
                block_ids=block_ids,
                table_starts=by_sequence[_TABLE_STARTS + 2 * group, :-1],
                max_query_len=bucket.tokens if bucket.mixed else 1,
                max_context_len=self._capacity.max_model_len,
                rotary_positions=by_token[_ROTARY_POSITIONS],
            )
            for group, slots in enumerate(by_token[_SLOTS:])
        ]
        token_ids = self._buffer.index_select(0, by_token[_SOURCES])
        rows = by_token[_SCORED_ROWS, : self._capacity.max_scored_rows]
        return DeviceStep(token_ids, batches, rows)

    def _padding(self, layout: _Layout) -> Ints:
        """A padding token has no slot to write, and a padding sequence no context to read.

        Among decodes each such token is a sequence. In a mixed step it belongs to none, and what
        is computed for it may be NaN.
        """
        numbers, bucket = np.zeros(layout.header, np.int32), layout.bucket
        by_token, by_sequence, _ = layout.split(numbers)
        by_token[_SOURCES] = self._most_sampled + np.arange(bucket.tokens)
        by_token[_SLOTS:] = -1
        if not bucket.mixed:
            by_sequence[_QUERY_STARTS] = np.arange(bucket.sequences + 1)
        return numbers

    def _fill(self, by_token: Ints, by_sequence: Ints, block_ids: Ints, plan: StepPlan) -> None:
        ids, starts = plan.token_ids, by_sequence[_QUERY_STARTS]
        tokens, sequences = len(ids), len(plan.context_lens)
        by_token[_TOKEN_IDS, :tokens] = ids
        np.copyto(by_token[_SOURCES, :tokens], -1 - ids, where=ids < 0)
        by_token[_POSITIONS, :tokens] = plan.positions
        by_token[_ROTARY_POSITIONS, :tokens] = plan.rotary_positions
        by_token[_SCORED_ROWS, : len(plan.scored_rows)] = plan.scored_rows
        np.maximum(starts, tokens, out=starts)
        starts[: sequences + 1] = plan.query_starts
        by_sequence[_TABLE_STARTS::2, :sequences] = plan.table_starts
        block_ids[:] = plan.block_ids
        for index, group in enumerate(self._capacity.groups):
            lengths = group.num_entries(plan.context_lens, plan.attached_lens)
            by_sequence[_CONTEXT_LENS + 2 * index, :sequences] = lengths
            if not isinstance(group, Cross):
                by_token[_SLOTS + index, :tokens] = slots_of(plan, index, self._capacity)
