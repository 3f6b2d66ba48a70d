"""Gets each request onto a replica, and onto another when that one is lost.

A request is in one place at a time: waiting here, on a link, or parked with its slow reader.
Failover, isolation and slow readers take it off its link and queue it again. A hand-over takes it
straight to another link.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Protocol

from shoal.cluster.config.model import Config
from shoal.cluster.gateway import affinity
from shoal.cluster.gateway.admission import Admission
from shoal.cluster.gateway.fleet import Fleet, ReplicaLink
from shoal.cluster.gateway.handovers import Handovers
from shoal.cluster.gateway.placing import Destination, Placer, Placing, in_turns
from shoal.cluster.gateway.quarantine import Quarantine
from shoal.cluster.gateway.queue_order import QueueOrder
from shoal.cluster.gateway.stream import Attempt, CallStream, TrackedRequest
from shoal.cluster.history import Ending
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.transport import wire
from shoal.engine.errors import ShoalError, Unavailable, error_for
from shoal.engine.messages import Delta, Event, Request
from shoal.engine.prompt_forms import CONTINUED, PromptForm
from shoal.worker.loading.fingerprint import Fingerprint

_TICK_S = 0.1


class WeightsWatcher(Protocol):
    @property
    def expects_old_weights(self) -> bool: ...

    def nudge(self) -> None:
        """A replica has come, changed or gone."""


class Dispatcher:
    def __init__(
        self,
        config: Config,
        router: Placer,
        kill: Callable[[Member], None],
        notice: Callable[[str], None],
    ) -> None:
        self.fleet = Fleet(self, config.stall_timeout_s, kill)
        self.waiting: dict[TrackedRequest, None] = {}  # an ordered set
        self.last_death: str | None = None
        self.max_model_len: int | None = None
        self.rollout: WeightsWatcher | None = None
        self.placing = Placing(config, self.fleet, router)
        self.handovers = Handovers(config, self.fleet, self.placing, self)
        self._config = config
        self._router = router
        self._notice = notice
        self._work = asyncio.Event()
        self._admission = Admission(config)
        self._order = QueueOrder()
        self._quarantine = Quarantine(self._work.set)
        self._open: set[TrackedRequest] = set()
        self._had_replica_at = 0.0
        prefix = secrets.token_hex(6)
        self._attempt_ids = (f"{prefix}-{number}" for number in itertools.count())

    async def submit(
        self,
        requests: Sequence[Request],
        deadline: float | None = None,
        begun_by: Fingerprint | None = None,
    ) -> CallStream:
        links = [link for link in self.fleet.links.values() if link.decodes]
        self._admission.check(requests, links)
        self._quarantine.check(requests)
        stream = CallStream(requests, self, deadline, begun_by)
        for tracked in stream.requests:
            if not tracked.finished:
                self._open.add(tracked)
                self._admission.add(tracked.request)
                self.enqueue(tracked)
        try:
            await stream.wait_until_validated()
        except BaseException:
            stream.close()
            raise
        return stream

    def expect_text(self, digest: str, form: PromptForm = CONTINUED) -> None:
        """Use only the replicas whose config and tokenizer have this digest."""
        self.fleet.text_digest, self.placing.form = digest, form
        self._work.set()

    def streams(self) -> set[CallStream]:
        return {tracked.stream for tracked in self._open}

    def fail_all(self, error: ShoalError) -> None:
        for tracked in list(self._open):
            tracked.stream.fail(error)

    def enqueue(self, tracked: TrackedRequest) -> None:
        tracked.waiting_since = time.monotonic()
        self.waiting[tracked] = None
        self._work.set()

    def drop(self, tracked: TrackedRequest) -> None:
        if tracked in self._open:
            self._open.remove(tracked)
            self._admission.remove(tracked.request)
        self.waiting.pop(tracked, None)
        self._take_off_link(tracked, "finished" if tracked.finished else "dropped")

    # Moving

    def move(self, tracked: TrackedRequest, target: ReplicaLink, takes_kv: bool = True) -> bool:
        """Start to hand a request over to a less busy replica. Returns whether it can go there."""
        is_free = target in self.heirs_of(tracked)
        if is_free and tracked.attempt and not takes_kv:
            self.send_on(tracked, Destination(target), "rebalanced")
            return True
        return is_free and self.handovers.start(tracked, target, "rebalanced")

    def heirs_of(self, tracked: TrackedRequest) -> list[ReplicaLink]:
        if tracked.is_suspect:  # it must next run alone
            return []
        return [x for x in affinity.eligible(tracked.stream, self._open_links()) if x.ready]

    def requeue(self, tracked: TrackedRequest, ending: Ending) -> None:
        self._take_off_link(tracked, ending)
        self.enqueue(tracked)

    def send_on(self, tracked: TrackedRequest, place: Destination, ending: Ending) -> Attempt:
        assert place.link is not None
        self.requeue(tracked, ending)
        request = tracked.remainder(next(self._attempt_ids))
        return self._send(tracked, request, place.link, place, time.monotonic())

    # Placing

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S if self.waiting or self._leaving() else None):
                    await self._work.wait()
            self._work.clear()
            for link in self._leaving():
                self.handovers.empty(link)
            if links := self.fleet.usable():
                self._had_replica_at = time.monotonic()
                self.max_model_len = links[-1].snapshot.max_model_len
                self._fail_stranded(links)
                await self._place_some(links)
            elif any(link.is_released and link.decodes for link in self.fleet.links.values()):
                self._had_replica_at = time.monotonic()  # it is back once it has loaded
            else:
                self._expire_waiting()

    def _leaving(self) -> list[ReplicaLink]:
        return [link for link in self.fleet.links.values() if link.is_leaving]

    def _open_links(self) -> list[ReplicaLink]:
        return self._quarantine.open_to_all(self.fleet.usable())

    async def _place_some(self, links: list[ReplicaLink]) -> None:
        if suspect := self._quarantine.start_trial(self._placeable(links)):
            self._isolate(suspect, min(affinity.eligible(suspect.stream, links), key=_load))
        if not (links := self._open_links()):
            return
        if not (batch := self._order.next_batch(self._placeable(links), len(links))):
            return
        routing_at = time.monotonic()
        requests = [tracked.remainder(next(self._attempt_ids)) for tracked in batch]
        places = await self.placing.choose(batch, requests, links)

        # Requests may have been cancelled, and replicas lost, at any of these awaits.
        unused, was_any_sent = [], False
        async for tracked, request, place in in_turns(zip(batch, requests, places, strict=True)):
            link = place.link
            allowed = affinity.eligible(tracked.stream, [x for x in links if x.has_weights])
            if link not in allowed:
                link = min(allowed, key=_load, default=None)
            if link is None or tracked not in self.waiting:
                link = None
            else:
                self._send(tracked, request, link, place, routing_at)
                was_any_sent = True
            if place.link is not None and link is not place.link:
                unused.append(request.id)
        if unused:
            self._router.release(unused)
        if self.waiting and was_any_sent:
            self._work.set()
            await asyncio.sleep(0)

    def _placeable(self, links: list[ReplicaLink]) -> Collection[TrackedRequest]:
        """In an update some must wait, and those behind them may be what it is waiting for."""
        if all(link.ready for link in links) and not self._expects_old_weights:
            return self.waiting
        return [tracked for tracked in self.waiting if affinity.eligible(tracked.stream, links)]

    @property
    def _expects_old_weights(self) -> bool:
        return self.rollout is not None and self.rollout.expects_old_weights

    def _isolate(self, suspect: TrackedRequest, link: ReplicaLink) -> None:
        for bystander in list(link.requests.values()):
            self.requeue(bystander, "isolated")
        request = suspect.remainder(next(self._attempt_ids))
        self._send(suspect, request, link, Destination(), time.monotonic())

    def _send(
        self,
        tracked: TrackedRequest,
        request: Request,
        link: ReplicaLink,
        place: Destination,
        routing_at: float,
    ) -> Attempt:
        del self.waiting[tracked]
        times = tracked.waiting_since, routing_at, time.monotonic()
        attempt = Attempt(tracked.request.id, link.id, *times, id=request.id, link=link)
        tracked.attempt, link.requests[request.id] = attempt, tracked
        tracked.stream.history.append(attempt)
        tracked.stream.fingerprint = tracked.stream.fingerprint_on(link.fingerprint)
        tracked.attempts += 1
        self._order.note_sent(tracked, attempt)
        try:
            fetch = self.placing.fetch_order(request, link, place)
            if fetch and (giver := place.prefiller or place.source):
                attempt.source_id, attempt.is_prefilled = giver.id, giver is place.prefiller
            link.channel.send(wire.Submit.of(request, fetch))
        except (OverflowError, RecursionError, TypeError, ValueError) as error:
            tracked.stream.fail(error_for("INVALID_ARGUMENT", f"a value is out of range: {error}"))
        return attempt

    def _take_off_link(self, tracked: TrackedRequest, ending: Ending) -> None:
        attempt, tracked.attempt = tracked.attempt, None
        if attempt is not None:
            attempt.ended_at, attempt.ending = time.monotonic(), ending
            del attempt.link.requests[attempt.id]
            self.handovers.abandon(attempt.id)
            if not tracked.finished:
                attempt.link.channel.send(wire.Cancel(attempt.id))
        self._quarantine.end_trial_of(tracked)

    def _fail_stranded(self, links: list[ReplicaLink]) -> None:
        if self._expects_old_weights:
            return
        for stream in {tracked.stream for tracked in self.waiting}:
            if stream.has_begun and not affinity.eligible(stream, links):
                stream.fail(affinity.stranded(stream))

    def _expire_waiting(self) -> None:
        limit_s = self._config.replica_wait_s
        oldest = time.monotonic() - limit_s
        for tracked in list(self.waiting):
            if max(tracked.waiting_since, self._had_replica_at) <= oldest:
                tracked.stream.fail(
                    Unavailable(f"no replica was ready within {limit_s:g} s (replica_wait_s)")
                )

    # News from the replicas

    def on_accepted(self, link: ReplicaLink, attempt_id: str) -> None:
        if (tracked := link.requests.get(attempt_id)) and tracked.attempt:
            tracked.attempt.accepted = True
            tracked.stream.validate(tracked)

    def on_fetched(self, link: ReplicaLink, fetched: wire.Fetched) -> None:
        if (tracked := link.requests.get(fetched.attempt_id)) and tracked.attempt:
            tracked.attempt.fetched_at = time.monotonic()
            tracked.attempt.fetched_tokens += fetched.tokens
        else:
            self.handovers.on_copied(fetched.attempt_id, fetched.tokens)
        self._work.set()

    def on_output(self, link: ReplicaLink, events: list[Event]) -> None:
        for event in events:
            tracked = link.requests.get(event.request_id)
            if tracked is None or tracked.attempt is None:
                continue  # of an attempt that was given up
            try:
                if not isinstance(event, Delta):
                    raise error_for(event.code, event.message)
                self._deliver(tracked, tracked.attempt, event)
            except ShoalError as error:
                tracked.stream.fail(error)

    def _deliver(self, tracked: TrackedRequest, attempt: Attempt, delta: Delta) -> None:
        queued_s = delta.queued_s
        tracked.record(delta)
        tracked.stream.push(tracked, delta)
        attempt.tokens += len(delta.token_ids)
        if not attempt.has_output:
            attempt.first_output_at, attempt.queued_s = time.monotonic(), queued_s
            if self.waiting:
                self._work.set()
        if tracked.finished:
            self.drop(tracked)
        elif tracked.stream.reader_is_slow:
            self._take_off_link(tracked, "parked")
            tracked.stream.park(tracked)
        elif tracked.is_suspect:
            self._quarantine.note_output(tracked, attempt)

    def on_draining(self, link: ReplicaLink) -> None:
        self._work.set()

    def on_usable(self, link: ReplicaLink) -> None:
        self._work.set()
        if link.ready:
            self.handovers.warm(link)
        if self.rollout:
            self.rollout.nudge()

    def on_lost(self, link: ReplicaLink) -> None:
        self._router.forget(link.id)
        self.handovers.on_lost(link)
        if self.rollout:
            self.rollout.nudge()
        if link.fault is not None:
            self.last_death = f"replica {link.id}: {link.fault}"
            self._notice(f"lost {self.last_death}; moving {len(link.requests)} requests")
        for tracked in list(link.requests.values()):
            if (attempt := tracked.attempt) is None:
                continue  # it failed with another request of its call
            self.requeue(tracked, "drained" if link.fault is None else "lost")
            if link.fault is not None:
                tracked.stream.moves += 1
                if error := self._quarantine.blame(tracked, attempt):
                    tracked.stream.fail(error)
        if link.fault_will_recur and not any(each.decodes for each in self.fleet.links.values()):
            self.fail_all(Unavailable(f"no replica can start: {self.last_death}"))


def _load(link: ReplicaLink) -> int:
    """This gateway's own view, for when the router has none to offer."""
    return len(link.requests)
