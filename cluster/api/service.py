"""Everything that the two fronts do alike. They only translate to and from it."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from operator import attrgetter
from typing import TypeVar

from prometheus_client.core import Metric

from shoal.cluster.api.answer import Answer
from shoal.cluster.api.auth import Access, Keys
from shoal.cluster.api.call import Call
from shoal.cluster.api.caller import Caller
from shoal.cluster.api.held import HeldLogprobs
from shoal.cluster.api.ignored import IgnoredNames
from shoal.cluster.api.images.intake import ImageIntake
from shoal.cluster.api.model_table import Listing, ModelTable, Task
from shoal.cluster.api.pace import Pace
from shoal.cluster.api.prepare import Prepared, prepare
from shoal.cluster.api.prompts import room_for, tokenize
from shoal.cluster.api.quotas import Quotas
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.api.telemetry import metrics
from shoal.cluster.api.telemetry.record import TRACKED, Asked, Record, note_model
from shoal.cluster.api.telemetry.replay import replay_fields
from shoal.cluster.api.telemetry.tracing import TRACE_HEADERS, Tracing
from shoal.cluster.status import ClusterStatus
from shoal.cluster.turns import SharedThreads
from shoal.engine.errors import Cancelled, NotFound, Overloaded, ShoalError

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


async def _ready(result: T) -> T:
    return result


async def _no_peers() -> list[Metric]:
    return []


def _task(call: Call) -> Task:
    return "complete" if call.chat is None else "images" if call.chat.images else "chat"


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
        is_proxied: bool = False,
        tracing: Tracing | None = None,
        log_secret: str | None = None,  # that gateways share, so that their `hash_ids` agree
    ) -> None:
        self.settings = settings
        self.models = models
        self.keys = Keys(settings)
        self.ignored = IgnoredNames(ignores_unknown=settings.unknown_fields == "ignore")
        self.quotas = Quotas(settings.tenants)
        names = [row.name for row in models.rows] if models.is_list else []
        self.metrics = metrics.GatewayMetrics(owner, self.quotas, names)
        self.is_leaving = False  # it still serves, but asks balancers to send no more
        self.active = 0  # open requests, probes aside
        self.metrics.open_requests.set_function(lambda: self.active)
        for row in models.rows:
            queued = partial(attrgetter("queued"), row.backend)
            self.metrics.of(row.name).queued_requests.set_function(queued)
        self._owner = owner
        self._log = log
        self._log_secret = log_secret or secrets.token_hex(16)
        self._tracing = tracing
        self._is_proxied = is_proxied
        self._peer_metrics = peer_metrics
        # Huge requests take turns, so that they neither pile up in memory nor delay the others.
        self._large_work = SharedThreads("shoal-large", 2, each=2)
        self._huge_work = SharedThreads("shoal-huge", 1, each=1)
        self._waiting_bytes: Counter[str] = Counter()  # by tenant
        self._calls: Counter[str] = Counter()  # open, by tenant
        self._held = HeldLogprobs(settings.limits)
        self._images = ImageIntake(settings)

    @contextmanager
    def track(self, record: Record) -> Iterator[None]:
        """Count and log a request, however it ends. A fault of ours leaves as a `ShoalError`."""
        self.active += not record.is_probe
        TRACKED.set(record)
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
            TRACKED.set(None)
            if record.caller.tenant is not None:
                self._calls[record.caller.tenant] -= 1
            self._images.release(record)
            self._report(record)
            record.error = None  # a cycle, which would keep the request until a full collection

    def identify(
        self, record: Record, headers: Mapping[str, str], access: Access, peer: str
    ) -> None:
        """Check a tracked call's key. A tenant may take half of the connections that are left."""
        if self._tracing is not None:
            record.trace_headers = {
                name: headers[name] for name in TRACE_HEADERS if name in headers
            }
        caller = self.keys.check(headers, access, peer)
        record.caller, calls = caller, self._calls
        if caller.tenant is not None:
            calls[caller.tenant] += 1
            if calls[caller.tenant] > max(self.settings.limits.max_connections - calls.total(), 1):
                raise Overloaded("this tenant has too many calls open (limits.max_connections)")

    async def offload(
        self, caller: Caller, size: int, count_parts: Callable[[], int], work: Callable[[], T]
    ) -> T:
        """Do work on `size` bytes of a request without stalling the streams.

        Each part, such as a prompt, a bad word or a message, costs time however short it is.
        """
        if size <= _INLINE_BYTES and count_parts() <= _INLINE_PARTS:
            return work()
        tenant, waiting = caller.tenant or "", self._waiting_bytes
        own = waiting[tenant] if caller.tenant else size
        if waiting.total() > _MAX_WAITING_BYTES and own > _HUGE_BYTES:
            raise Overloaded("too many large requests are waiting to be tokenized")
        threads = self._huge_work if size > _HUGE_BYTES else self._large_work
        waiting[tenant] += size
        try:
            return await threads.run(tenant, partial(copy_context().run, work))
        finally:
            waiting[tenant] -= size

    def after_images(
        self, call: Call, record: Record, work: Callable[[], T]
    ) -> Callable[[], Awaitable[T]]:
        """Do `work` on a call now or, if it has images, when the result is called and awaited."""
        if not (images := call.chat.images if call.chat else None):
            return partial(_ready, work())
        self.tokenizing(call).model.template.image_markup()  # it refuses before any is fetched
        return partial(self._images.take, images, record, work, call.options.cache_salt)

    def prepare(self, call: Call, caller: Caller) -> Prepared:
        return prepare(
            call, self.models.find(call.model, _task(call)), self.settings.limits, caller
        )

    def tokenizing(self, call: Call) -> Listing:
        return self.models.find_tokenizer(call.model, _task(call))

    def tokenize(self, call: Call) -> list[int]:
        limits = self.settings.limits
        room = room_for("prompt" if call.chat is None else "messages", None, limits)
        ids = next(tokenize(call, self.tokenizing(call).model, room, limits))
        if len(ids) > room.most:
            raise room.refusal(len(ids))
        return ids

    def detokenize(self, model: str | None, token_ids: list[int], skip_special: bool) -> str:
        vocabulary = self.models.find_tokenizer(model).model.vocabulary
        vocabulary.check(token_ids, "tokens")
        return vocabulary.decode(token_ids, skip_special_tokens=skip_special)

    async def start(
        self,
        prepared: Prepared,
        record: Record,
        deadline: float | None = None,
        task: Task | None = None,
    ) -> Answer:
        """Returns once replicas have accepted the call, so a refusal precedes any output."""
        record.seed = prepared.options.seed
        record.asked = Asked(task or _task(prepared.call), prepared.call.model, prepared.options)
        vocabulary, backend = prepared.listing.model.vocabulary, prepared.listing.backend
        if self.settings.log_prompts and vocabulary.has_tokenizer:
            start = prepared.requests[0].prompt_ids[:_LOGGED_PROMPT_TOKENS]
            record.prompt = vocabulary.decode(start)
        if self.settings.log_requests:
            record.shape = replay_fields(prepared.requests, self._log_secret)
        tenant, stream = record.caller.tenant, None
        is_over = bool(prepared.sent and all(progress.finished for progress in prepared.sent))
        prompt_tokens = 0 if is_over else sum(len(each.prompt_ids) for each in prepared.requests)
        to_read = 0 if is_over else prompt_tokens + prepared.num_other_tokens
        self.quotas.open(tenant, prepared.num_sequences)
        self.quotas.borrow(tenant, to_read)  # now, or a burst would all pass
        try:
            if not is_over:
                stream = await backend.submit(prepared.requests, deadline, prepared.call.begun_by)
        except BaseException:
            self.quotas.close(tenant, prepared.num_sequences)
            raise
        finally:
            self.quotas.borrow(tenant, -to_read)
        self.quotas.spend(tenant, to_read)
        counted = self.metrics.of(prepared.listing.model.name)
        counted.prompt_tokens.inc(prompt_tokens)
        return Answer(prepared, stream, record, counted, self.quotas, self._held)

    def pace(self) -> Pace:
        """For one stream."""
        return Pace(self.settings.limits.max_proxied_stream_size if self._is_proxied else None)

    @property
    def healthy(self) -> bool:
        return self.models.healthy and not self.is_leaving

    async def status(self) -> ClusterStatus:
        each = await asyncio.gather(*(row.status() for row in self.models.rows))
        if not self.models.is_list:
            return each[0]
        replicas = [replica for status in each for replica in status.replicas]
        queued = sum(status.queued for status in each)
        return each[0].model_copy(update={"replicas": replicas, "queued": queued, "models": each})

    async def drain_replica(self, replica_id: str) -> None:
        *others, last = self.models.rows
        for row in others:
            with suppress(NotFound):
                await row.backend.drain_replica(replica_id)
                note_model(row.name)
                return
        await last.backend.drain_replica(replica_id)
        note_model(last.name)

    async def swap_metrics(self) -> list[Metric]:
        """Tell the other gateways of this one, and hear of them."""
        peers = await self._peer_metrics()
        self.quotas.hear(metrics.tenant_use(peers))
        return peers

    async def render_metrics(self, caller: Caller, *, own_part: bool = False) -> bytes:
        """With `own_part`, the gateways' replies together have each series once."""
        status, peers = await asyncio.gather(self.status(), self.swap_metrics())
        own, shared = self.metrics.snapshot(), [*metrics.cluster_metrics(status)]
        is_first = all(self._owner < other for other in metrics.owners(peers))
        families = [
            *own,
            *([] if own_part else peers),
            *(shared if is_first or not own_part else []),
        ]
        if caller.tenant is not None and not caller.is_operator:
            metrics.keep_one_tenant(families, caller.tenant)
        return metrics.render(families)

    def _report(self, record: Record) -> None:
        if record.is_probe and record.code in ("OK", "UNAVAILABLE"):
            return
        duration_s = time.monotonic() - record.started
        self.metrics.count(record, duration_s)
        if self._tracing is not None:
            self._tracing.trace(record, record.started + duration_s)
        if self.settings.log_requests:
            with_user_text = self.settings.log_prompts
            self._log(record.log_line(self._owner, duration_s, with_user_text=with_user_text))
