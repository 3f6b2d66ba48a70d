"""Steps as CUDA graphs: one launch in place of several hundred.

A graph of decodes ends with their logits. A mixed step scores few of its tokens, so its graph ends
with their hidden states, and a plain call then projects exactly those.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal.engine.plan import StepPlan
from shoal.worker.devices.buckets import Bucket, Buckets
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.devices.graph_inputs import GraphInputs
from shoal.worker.models.interface import TwoStageModel

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records some work, and returns what replays it


class _Output:
    """Where graphs leave their rows. The dry run before the first capture shows how wide."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._buffer: Tensor | None = None

    def write(self, rows: Tensor) -> None:
        if self._buffer is None:
            with torch.inference_mode(False):  # any thread may write it later, in any mode
                self._buffer = rows.new_empty(self._most_rows, *rows.shape[1:])
        self._buffer[: len(rows)] = rows

    def read(self, count: int) -> Tensor:
        assert self._buffer is not None
        return self._buffer[:count]


class GraphExecutor(Executor):
    """Replays a graph for each step that fits a bucket, and runs the others as they come."""

    def __init__(self, rank: LoadedRank, capture: Capture) -> None:
        super().__init__(rank)
        self._buckets = Buckets(rank.capacity, mixed=isinstance(rank.model, TwoStageModel))
        self._inputs = GraphInputs(rank.capacity, self._buckets, self._device)
        self._outputs: dict[bool, _Output] = {}  # of mixed buckets, and of the others
        self._replays: dict[Bucket, Work] = {}
        self.capture = capture
        for bucket in self._buckets:
            most_rows = min(bucket.tokens, rank.capacity.max_scored_rows)
            output = self._outputs.setdefault(bucket.mixed, _Output(most_rows))
            self._inputs.upload(bucket, None, None)
            self._replays[bucket] = capture(partial(_run, rank, self._inputs, bucket, output))

    def twin(self, capture: Capture) -> "GraphExecutor":
        """One with graphs of its own on the same buffers. `capture` must not run anything yet."""
        twin, run = copy.copy(self), partial(_run, self.rank, self._inputs)
        twin._replays = {b: capture(partial(run, b, self._outputs[b.mixed])) for b in self._replays}
        return twin

    @property
    def num_graphs(self) -> int:
        return len(self._replays)

    def __call__(self, plan: StepPlan, last_sampled: Tensor | None = None) -> Tensor | None:
        bucket, rank = self.bucket_of(plan), self.rank
        if bucket is None:
            return super().__call__(plan, last_sampled)
        if len(plan.copies):
            rank.kernels.copy_blocks(rank.pool, self.tensor(plan.copies))
        self._inputs.upload(bucket, plan, last_sampled)
        self._replays[bucket]()
        rows = len(plan.scored_rows)
        if bucket.mixed:
            assert isinstance(rank.model, TwoStageModel)
            return rank.model.logits(self._outputs[True].read(rows))
        return self._outputs[False].read(rows) if rank.collective.rank == 0 else None

    def bucket_of(self, plan: StepPlan) -> Bucket | None:
        tokens, sequences, starts = len(plan.token_ids), len(plan.context_lens), plan.query_starts
        if len(plan.attached_ids) or len(plan.image_tokens) or not 0 < sequences <= tokens:
            return None
        if len(plan.scored_rows) > self.rank.capacity.max_scored_rows:
            return None
        mixed = tokens > sequences or bool((starts[1:] == starts[:-1]).any())
        bucket = self._buckets.holding(tokens, sequences, mixed=mixed)
        return bucket if bucket and self._inputs.has_room_for(plan) else None


def _run(rank: LoadedRank, inputs: GraphInputs, bucket: Bucket, output: _Output) -> None:
    """It does not refer to the executor, whose graphs must be freed as soon as it is dropped."""
    step, model = inputs.step(bucket), rank.model
    step = replace(step, token_ids=rank.collective.broadcast(step.token_ids))
    if bucket.mixed and isinstance(model, TwoStageModel):
        output.write(model.states(step))
    elif (logits := model.forward(step)) is not None and rank.collective.rank == 0:
        output.write(logits)
