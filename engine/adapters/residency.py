"""Keeps a bounded set of adapters on the ranks, and holds back each job until its own is there.

A job that waits has no sequences yet, and so no KV. Adapters come in the order of their oldest
jobs. If one needs the room of others that are in use, those take no new jobs, so none starves.
"""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

import numpy as np

from shoal.engine.adapters.store import AdapterContent, AdapterStore
from shoal.engine.decoding.tasks import Job
from shoal.engine.errors import Overloaded
from shoal.engine.inputs import Adapter
from shoal.engine.plan import StepPlan
from shoal.engine.scheduling.step import Chunk

_READ_AHEAD = 4  # adapters that are in host memory at once
_INSTALLING_S = 0.025  # of each step, after which no further part is begun

Outcome = tuple[Job, Exception | None]


@dataclass(eq=False, slots=True)
class _Resident:
    slot: int
    num_bytes: int
    jobs: set[Job] = field(default_factory=set)
    is_retired: bool = False  # whether it goes as soon as it is idle


@dataclass(eq=False, slots=True)
class _Wanted:
    jobs: dict[Job, Adapter] = field(default_factory=dict)
    reading: Future[AdapterContent] | None = None
    source: str = ""  # that is being read; the same content may lie in several places


class Residency:
    """Only the engine's thread may use it."""

    def __init__(self, store: AdapterStore) -> None:
        self._store = store
        self._residents: dict[str, _Resident] = {}  # by digest, least recently used first
        self._wanted: dict[str, _Wanted] = {}  # by digest, in order of their oldest jobs
        self._installing: tuple[str, _Resident, Iterator[None]] | None = None
        self._readers = ThreadPoolExecutor(_READ_AHEAD, "shoal-adapters")

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(self._residents)

    @property
    def has_work(self) -> bool:
        return bool(self._wanted or self._installing)

    def enqueue(self, job: Job, adapter: Adapter) -> None:
        self._wanted.setdefault(adapter.digest, _Wanted()).jobs[job] = adapter

    def release(self, job: Job, adapter: Adapter) -> None:
        """The job has ended, whether or not it ever began."""
        digest = adapter.digest
        if (wanted := self._wanted.get(digest)) and wanted.jobs.pop(job, None):
            if not wanted.jobs:
                self._forget(digest)
        elif (resident := self._residents.get(digest)) and job in resident.jobs:
            resident.jobs.remove(job)
            if not resident.jobs:
                self._touch(digest)
                if resident.is_retired and digest not in self._wanted:
                    self._evict(digest)

    def advance(self) -> list[Outcome]:
        """The jobs that may now begin, and those whose adapter cannot be had, with the cause."""
        outcomes: list[Outcome] = []
        deadline, leaving = time.monotonic() + _INSTALLING_S, set[str]()
        while True:
            if not self._installing and (found := self._next_read(outcomes)):
                leaving = self._begin(*found)
            if not (installed := self._install_until(deadline, outcomes)):
                break
            self._admit(installed, outcomes)  # before the next in line can take its place
        for digest in [each for each in self._residents if each not in leaving]:
            self._admit(digest, outcomes)
        return outcomes

    def wait_for_reads(self, timeout_s: float) -> None:
        reads = [wanted.reading for wanted in self._wanted.values() if wanted.reading]
        if not self._installing:
            wait(reads, timeout_s, FIRST_COMPLETED)

    def with_slots(self, plan: StepPlan, chunks: list[Chunk]) -> StepPlan:
        if not self._residents:
            return plan
        adapters = [chunk.sequence.inputs.adapter for chunk in chunks]
        if not any(adapters):
            return plan
        slots = [self._residents[each.digest].slot if each else -1 for each in adapters]
        return replace(plan, adapter_slots=np.array(slots, np.int32))

    def offer(self, digest: str, content: AdapterContent) -> None:
        """Make an adapter resident before any job asks for it, if that displaces no other."""
        if resident := self._residents.get(digest):
            resident.is_retired = False
        elif not (self.has_work or self._victims(content.num_bytes)):
            self._begin(digest, content)
            self._install_until(float("inf"), [])

    def retire(self, digest: str) -> None:
        """Free an adapter's memory once the jobs that use it have ended."""
        if resident := self._residents.get(digest):
            resident.is_retired = True
            if not resident.jobs and digest not in self._wanted:
                self._evict(digest)

    def _next_read(self, outcomes: list[Outcome]) -> tuple[str, AdapterContent] | None:
        """The first in line of the adapters that have been read. A slow read holds up no other."""
        absent = (pair for pair in self._wanted.items() if pair[0] not in self._residents)
        for digest, wanted in list(itertools.islice(absent, _READ_AHEAD)):
            if wanted.reading is None:
                adapter = next(iter(wanted.jobs.values()))
                wanted.reading = self._readers.submit(self._store.read, adapter)
                wanted.source = adapter.source
            if not wanted.reading.done():
                continue
            if not isinstance(error := wanted.reading.exception(), Exception):
                return digest, wanted.reading.result()
            wanted.reading = None
            for job, adapter in list(wanted.jobs.items()):
                if adapter.source == wanted.source:
                    self.release(job, adapter)
                    outcomes.append((job, error))
        return None

    def _begin(self, digest: str, content: AdapterContent) -> set[str]:
        """Start to install it, or else return the adapters whose jobs it has to wait for."""
        victims = self._victims(content.num_bytes)
        if any(self._residents[each].jobs for each in victims):
            return set(victims)
        for each in victims:
            self._evict(each)
        taken = {resident.slot for resident in self._residents.values()}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        parts = self._store.install(slot, content)
        self._installing = digest, _Resident(slot, content.num_bytes), parts
        return set()

    def _victims(self, num_bytes: int) -> list[str]:
        residents, victims = self._residents, list[str]()
        missing = num_bytes + sum(r.num_bytes for r in residents.values()) - self._store.max_bytes
        # The order of those in use must not depend on who asks for them, or none would drain.
        idle = sorted(
            (d for d in residents if not residents[d].jobs), key=self._wanted.__contains__
        )
        for digest in (*idle, *(d for d in residents if residents[d].jobs)):
            if missing <= 0 and len(residents) - len(victims) < self._store.max_count:
                break
            victims.append(digest)
            missing -= residents[digest].num_bytes
        return victims

    def _install_until(self, deadline: float, outcomes: list[Outcome]) -> str | None:
        """The digest of the adapter that has become resident, if one has."""
        if self._installing is None:
            return None
        digest, resident, parts = self._installing
        try:
            if any(time.monotonic() > deadline for _ in parts):
                return None
        except Overloaded as error:
            self._installing = None
            self._store.evict(resident.slot)
            outcomes += [(job, error) for job in self._forget(digest)]
            return None
        self._installing, self._residents[digest] = None, resident
        return digest

    def _admit(self, digest: str, outcomes: list[Outcome]) -> None:
        if jobs := self._forget(digest):
            self._residents[digest].jobs.update(jobs)
            self._touch(digest)
            outcomes += [(job, None) for job in jobs]

    def _forget(self, digest: str) -> list[Job]:
        """Take an adapter out of the line, and return the jobs that waited for it."""
        if (wanted := self._wanted.pop(digest, None)) is None:
            return []
        if wanted.reading:
            wanted.reading.cancel()
        return list(wanted.jobs)

    def _touch(self, digest: str) -> None:
        self._residents[digest] = self._residents.pop(digest)

    def _evict(self, digest: str) -> None:
        self._store.evict(self._residents.pop(digest).slot)
