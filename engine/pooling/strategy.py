"""The strategy of a request that wants its text's vector: score it once, and send that row."""

import time
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from shoal.engine.decoding.tasks import Job, Rows, Score, Steps
from shoal.engine.errors import InvalidRequest, ShoalError
from shoal.engine.inputs import Inputs
from shoal.engine.messages import Delta, Request
from shoal.engine.options.validation import check_token_ids
from shoal.engine.pooling.marks import TextMarks
from shoal.engine.prompt_forms import Pooled, PromptForm
from shoal.engine.runner import Runner
from shoal.engine.scheduling.sequence import Ticket


class PoolingJobs:
    """`prepare` is thread-safe."""

    def __init__(self, runner: Runner, form: PromptForm) -> None:
        self._runner, self._form = runner, form
        self._on_device: Tensor | None = None
        self._on_host = np.zeros((0, 0), np.float32)
        self._are_finite: Any = None  # of each row

    def prepare(self, request: Request, marks: TextMarks) -> Job:
        token_ids, capacity = request.prompt_ids, self._runner.capacity
        if not isinstance(self._form, Pooled):
            raise InvalidRequest("this model generates text, and gives no vectors or scores")
        if request.adapter:
            raise InvalidRequest("adapters cannot be used with an embedding or reranking model")
        most = capacity.max_attached_len or capacity.max_model_len
        if not 0 < len(token_ids) <= most:
            raise InvalidRequest(
                f"a text has {len(token_ids)} tokens, and this replica takes from 1 to {most}"
            )
        check_token_ids("a text", token_ids, self._runner.vocab_size)
        if self._form.reads_whole:
            token_ids = marks.marked(token_ids)
        inputs = self._form.inputs(token_ids, request.options)
        ticket = Ticket(len(token_ids), 0, request.options.priority or 0, request.share)
        return Job(request.id, ticket, partial(self._pool, inputs), created_at=time.monotonic())

    def _pool(self, inputs: Inputs, job: Job) -> Steps[None]:
        (row,) = yield Score([job.add(inputs)])
        delta = Delta(job.id, 0, 0, [], "", "stop", vector=self._download(row))
        delta.cached_tokens, delta.queued_s = job.ticket.cached_tokens or 0, job.queued_s
        job.emit(delta)

    def _download(self, row: Rows) -> bytes:
        """All of a step's rows come to the host at once."""
        if row.logits is not self._on_device:
            self._on_device, self._on_host = row.logits, row.logits.cpu().numpy()
            self._are_finite = np.isfinite(self._on_host).all(1).tolist()
        if not self._are_finite[row.first]:
            raise ShoalError("the model gave NaN or infinity; serve it with a wider dtype")
        return bytes(self._on_host[row.first].astype("<f4", copy=False).data)
