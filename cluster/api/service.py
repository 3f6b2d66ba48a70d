"""Everything that the two fronts do alike. They only translate to and from it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from prometheus_client.core import Metric

from shoal.cluster.api.answer import Answer
from shoal.cluster.api.auth import Keys
from shoal.cluster.api.call import Call
from shoal.cluster.api.model_table import ModelTable
from shoal.cluster.api.prepare import Prepared, prepare, tokenize
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.api.telemetry import metrics
from shoal.cluster.api.telemetry.record import Record
from shoal.cluster.status import ClusterStatus
from shoal.engine.errors import Cancelled, Overloaded, ShoalError

T = TypeVar("T")
logger = logging.getLogger(__name__)

_INLINE_BYTES = 4096  # about a millisecond of tokenizing
_INLINE_PARTS = 128
_HUGE_BYTES = 2**18
_MAX_WAITING_BYTES = 2**28
_LOGGED_PROMPT_TOKENS = 256


def _print_line(line: str) -> None:
    with suppress(OSError):  # a closed pipe must not fail requests
        print(line, flush=True)


async def _no_peers() -> list[Metric]:
    return []


class Service:
    """`owner` names this gateway. `peer_metrics` gathers the other gateways' snapshots."""

    def __init__(
        self,
        settings: ApiSettings,
        models: ModelTable,
        *,
        owner: str = "gateway",
        log: Callable[[str], None] = _print_line,
        peer_metrics: Callable[[], Awaitable[list[Metric]]] = _no_peers,
    ) -> None:
        self.settings = settings
        self.models = models
        self.keys = Keys(settings)
        self.metrics = metrics.Metrics(owner)
        self.active = 0  # open requests, probes aside
        self.metrics.open_requests.set_function(lambda: self.active)
        self.metrics.queued_requests.set_function(lambda: models.queued)
        self._owner = owner
        self._log = log
        self._peer_metrics = peer_metrics
        # Huge requests take turns, so that they neither pile up in memory nor delay the others.
        self._large_work = ThreadPoolExecutor(2, "shoal-large")
        self._huge_work = ThreadPoolExecutor(1, "shoal-huge")
        self._waiting_bytes = 0

    @contextmanager
    def track(self, record: Record) -> Iterator[None]:
        """Count and log a request, however it ends. A fault of ours leaves as a `ShoalError`."""
        self.active += not record.is_probe
        try:
            yield
        except ShoalError as error:
            record.error = error
            raise
        except Exception:
            logger.exception("request %s failed", record.request_id)
            record.error = ShoalError(f"internal error; the log has it as {record.request_id}")
            raise record.error from None
        except BaseException:
            record.error = Cancelled("the client went away")
            raise
        finally:
            self.active -= not record.is_probe
            self._report(record)

    async def offload(self, size: int, count_parts: Callable[[], int], work: Callable[[], T]) -> T:
        """Do work on `size` bytes of a request without stalling the streams.

        Each part, such as a prompt, a bad word or a message, costs time however short it is.
        """
        if size <= _INLINE_BYTES and count_parts() <= _INLINE_PARTS:
            return work()
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            raise Overloaded("too many large requests are waiting to be tokenized")
        threads = self._huge_work if size > _HUGE_BYTES else self._large_work
        self._waiting_bytes += size
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self._waiting_bytes -= size

    def prepare(self, call: Call) -> Prepared:
        return prepare(call, self.models.find(call.model), self.settings.limits)

    def tokenize(self, call: Call) -> list[int]:
        return next(tokenize(call, self.models.find(call.model).model, self.settings.limits))

    def detokenize(self, model: str | None, token_ids: list[int], skip_special: bool) -> str:
        vocabulary = self.models.find(model).model.vocabulary
        vocabulary.check(token_ids, "tokens")
        return vocabulary.decode(token_ids, skip_special_tokens=skip_special)

    async def start(
        self, prepared: Prepared, record: Record, deadline: float | None = None
    ) -> Answer:
        """Returns once replicas have accepted the call, so a refusal precedes any output."""
        record.seed = prepared.options.seed
        vocabulary, backend = prepared.listing.model.vocabulary, prepared.listing.backend
        if self.settings.log_prompts and vocabulary.has_tokenizer:
            start = prepared.requests[0].prompt_ids[:_LOGGED_PROMPT_TOKENS]
            record.prompt = vocabulary.decode(start)
        if prepared.sent and all(progress.finished for progress in prepared.sent):
            return Answer(prepared, None, record, self.metrics)
        stream = await backend.submit(prepared.requests, deadline, prepared.call.begun_by)
        answer = Answer(prepared, stream, record, self.metrics)
        self.metrics.prompt_tokens.inc(answer.usage.prompt_tokens)
        return answer

    async def status(self) -> ClusterStatus:
        return await self.models.default.backend.status()

    async def drain_replica(self, replica_id: str) -> None:
        await self.models.default.backend.drain_replica(replica_id)

    async def render_metrics(self) -> bytes:
        status, peers = await asyncio.gather(self.status(), self._peer_metrics())
        return metrics.render([*self.metrics.snapshot(), *peers, *metrics.cluster_metrics(status)])

    def _report(self, record: Record) -> None:
        if record.is_probe and record.code in ("OK", "UNAVAILABLE"):
            return
        duration_s = time.monotonic() - record.started
        self.metrics.count(record, duration_s)
        if self.settings.log_requests:
            with_user_text = self.settings.log_prompts
            self._log(record.log_line(self._owner, duration_s, with_user_text=with_user_text))
