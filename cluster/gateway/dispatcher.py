"""Gets each request onto a replica, and onto another when that one is lost.

A request is in one place at a time: waiting here, on a link, or parked with its slow reader.
Failover, draining, isolation and slow readers all take it off its link and queue it again.
"""

import asyncio
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from shoal.cluster.config.model import Config
from shoal.cluster.gateway import admission, affinity, quarantine
from shoal.cluster.gateway.fleet import Fleet, ReplicaLink
from shoal.cluster.gateway.stream import Attempt, CallStream, TrackedRequest
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.routing.messages import PlacementRequest
from shoal.cluster.transport import wire
from shoal.engine.errors import ShoalError, Unavailable, error_for
from shoal.engine.messages import Delta, Event, Request
from shoal.engine.prompt_forms import CONTINUED, PromptForm
from shoal.engine.scheduling.share import FairShare
from shoal.worker.loading.fingerprint import Fingerprint

T = TypeVar("T")

_TICK_S = 0.1
_BATCH = 64
_TURN_S = 0.005  # of hashing prompts and encoding options, after which the streams get the loop
# Resuming recomputes a whole context, so each replica starts only a few at a time.
RESUMING_PER_REPLICA = 8
_RESUMING_FOR_S = 1.0


class Placer(Protocol):
    async def place(
        self, requests: list[PlacementRequest], candidates: list[str]
    ) -> list[str | None]:
        """A replica for each request, or None where the router gave no answer."""

    def release(self, booking_ids: list[str]) -> None: ...

    def forget(self, replica_id: str) -> None: ...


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
        self._config = config
        self._form = CONTINUED
        self._router = router
        self._notice = notice
        self._admission = admission.Admission(config)
        self._killers = quarantine.Killers()
        self._open: set[TrackedRequest] = set()
        self._resuming: list[tuple[TrackedRequest, Attempt]] = []
        self._on_trial: TrackedRequest | None = None
        self._had_replica_at = 0.0
        self._work = asyncio.Event()
        prefix = secrets.token_hex(6)
        self._attempt_ids = (f"{prefix}-{number}" for number in itertools.count())

    async def submit(
        self,
        requests: Sequence[Request],
        deadline: float | None = None,
        begun_by: Fingerprint | None = None,
    ) -> CallStream:
        links = list(self.fleet.links.values())
        self._admission.check(requests, links)
        self._killers.check(requests)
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
        self.fleet.text_digest, self._form = digest, form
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
        self._take_off_link(tracked)

    # Placing

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S if self.waiting else None):
                    await self._work.wait()
            self._work.clear()
            if links := self.fleet.usable():
                self._had_replica_at = time.monotonic()
                self.max_model_len = links[-1].snapshot.max_model_len
                self._fail_stranded(links)
                await self._place_some(links)
            elif any(link.is_released for link in self.fleet.links.values()):
                self._had_replica_at = time.monotonic()  # it is back once it has loaded
            else:
                self._expire_waiting()

    async def _place_some(self, links: list[ReplicaLink]) -> None:
        if self._on_trial is None:
            self._start_trial(links)
        if self._on_trial is not None and (trial := self._on_trial.attempt):
            links = [link for link in links if link is not trial.link]
        if not links or not (batch := self._next_batch(links)):
            return
        requests = [tracked.remainder(next(self._attempt_ids)) for tracked in batch]
        choices: Sequence[str | None] = [None] * len(batch)
        if len(links) > 1:
            wanted = [
                admission.placement_request(request, self._form, self._config)
                async for request in _in_turns(requests)
            ]
            choices = await self._router.place(wanted, [link.id for link in links])

        # Requests may have been cancelled, and replicas lost, at any of these awaits.
        by_id, unused, was_any_sent = {link.id: link for link in links}, [], False
        async for tracked, request, choice in _in_turns(zip(batch, requests, choices, strict=True)):
            link = by_id.get(choice or "")
            allowed = affinity.eligible(tracked.stream, [x for x in links if x.has_weights])
            if link not in allowed:
                link = min(allowed, key=_load, default=None)
            if link is None or tracked not in self.waiting:
                link = None
            else:
                self._send(tracked, request, link)
                was_any_sent = True
            if choice is not None and (link is None or link.id != choice):
                unused.append(request.id)
        if unused:
            self._router.release(unused)
        if self.waiting and was_any_sent:
            self._work.set()
            await asyncio.sleep(0)

    def _next_batch(self, links: list[ReplicaLink]) -> list[TrackedRequest]:
        """Resumed requests at their pace, then new ones, from each tenant in turn."""
        recent = time.monotonic() - _RESUMING_FOR_S
        self._resuming = [
            (tracked, attempt)
            for tracked, attempt in self._resuming
            if tracked.attempt is attempt and not attempt.has_output and attempt.sent_at > recent
        ]
        allowance = max(RESUMING_PER_REPLICA * len(links) - len(self._resuming), 0)
        waiting = self._placeable(links)
        resumed = [j for j in waiting if j.attempts and not j.is_suspect]
        if len(resumed) > allowance:
            return resumed[: min(allowance, _BATCH)]
        places: dict[FairShare, Iterator[int]] = defaultdict(itertools.count)
        new = (tracked for tracked in waiting if not tracked.attempts)
        return [*resumed, *sorted(new, key=lambda j: next(places[j.request.share]))][:_BATCH]

    def _placeable(self, links: list[ReplicaLink]) -> Collection[TrackedRequest]:
        """In an update some must wait, and those behind them may be what it is waiting for."""
        if all(link.ready for link in links) and not self._expects_old_weights:
            return self.waiting
        return [tracked for tracked in self.waiting if affinity.eligible(tracked.stream, links)]

    @property
    def _expects_old_weights(self) -> bool:
        return self.rollout is not None and self.rollout.expects_old_weights

    def _start_trial(self, links: list[ReplicaLink]) -> None:
        if suspect := next((j for j in self._placeable(links) if j.is_suspect), None):
            link = min(affinity.eligible(suspect.stream, links), key=_load)
            for bystander in list(link.requests.values()):
                self._take_off_link(bystander)
                self.enqueue(bystander)
            self._on_trial = suspect
            self._send(suspect, suspect.remainder(next(self._attempt_ids)), link)

    def _send(self, tracked: TrackedRequest, request: Request, link: ReplicaLink) -> None:
        del self.waiting[tracked]
        tracked.attempt = Attempt(request.id, link, time.monotonic())
        tracked.stream.fingerprint = tracked.stream.fingerprint_on(link.fingerprint)
        link.requests[request.id] = tracked
        if tracked.attempts and request.num_places:
            self._resuming.append((tracked, tracked.attempt))
        tracked.attempts += 1
        try:
            link.channel.send(wire.Submit.of(request))
        except (OverflowError, RecursionError, TypeError, ValueError) as error:
            tracked.stream.fail(error_for("INVALID_ARGUMENT", f"a value is out of range: {error}"))

    def _take_off_link(self, tracked: TrackedRequest) -> None:
        attempt, tracked.attempt = tracked.attempt, None
        if attempt is not None:
            del attempt.link.requests[attempt.id]
            if not tracked.finished:
                attempt.link.channel.send(wire.Cancel(attempt.id))
        if tracked is self._on_trial:
            self._end_trial()

    def _end_trial(self) -> None:
        self._on_trial = None
        self._work.set()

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
        tracked.record(delta)
        tracked.stream.push(tracked, delta)
        attempt.tokens += len(delta.token_ids)
        if not attempt.has_output:
            attempt.has_output = True
            if self.waiting:
                self._work.set()
        if tracked.finished:
            self.drop(tracked)
        elif tracked.stream.reader_is_slow:
            self._take_off_link(tracked)
            tracked.stream.park(tracked)
        elif tracked is self._on_trial and quarantine.has_passed_trial(tracked, attempt):
            tracked.is_suspect, tracked.guilt = False, 0
            self._end_trial()

    def on_usable(self, link: ReplicaLink) -> None:
        self._work.set()
        if self.rollout:
            self.rollout.nudge()

    def on_lost(self, link: ReplicaLink) -> None:
        self._router.forget(link.id)
        if self.rollout:
            self.rollout.nudge()
        if link.fault is not None:
            self.last_death = f"replica {link.id}: {link.fault}"
            self._notice(f"lost {self.last_death}; moving {len(link.requests)} requests")
        for tracked in list(link.requests.values()):
            attempt, alone = tracked.attempt, tracked is self._on_trial
            if attempt is None:
                continue  # it failed with another request of its call
            self._take_off_link(tracked)
            if link.fault is not None:
                tracked.stream.moves += 1
                if quarantine.blame(tracked, attempt, alone=alone):
                    self._killers.remember(tracked.request, was_accepted=attempt.accepted)
                    tracked.stream.fail(ShoalError(_POISON))
                    continue
            self.enqueue(tracked)
        if link.fault_will_recur and not self.fleet.links:
            self.fail_all(Unavailable(f"no replica can start: {self.last_death}"))


_POISON = "this request brought down several replicas, the last while running alone; do not retry"


async def _in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """The work on each item is as large as its client made it, so let other tasks run between."""
    ends_at = time.monotonic() + _TURN_S
    for item in items:
        if time.monotonic() >= ends_at:
            await asyncio.sleep(0)
            ends_at = time.monotonic() + _TURN_S
        yield item


def _load(link: ReplicaLink) -> int:
    """This gateway's own view, for when the router has none to offer."""
    return len(link.requests)
