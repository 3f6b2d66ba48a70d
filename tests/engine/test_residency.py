"""Which adapters are resident, and whose turn it is, with a store that holds nothing."""

import threading
from dataclasses import dataclass

import pytest

from shoal.engine.adapters.residency import Residency
from shoal.engine.adapters.store import AdapterContent
from shoal.engine.errors import InvalidRequest, Overloaded
from shoal.engine.inputs import Adapter


@dataclass(eq=False)
class FakeJob:
    adapter: Adapter


class Store:
    """An adapter's digest is a letter, once for each byte that it takes."""

    def __init__(self, max_count, max_bytes):
        self.max_count, self.max_bytes, self.slots = max_count, max_bytes, {}
        self.may_read = threading.Event()

    def read(self, adapter):
        if adapter.source == "slow":
            assert self.may_read.wait(60)
        if adapter.source == "gone":
            raise InvalidRequest("gone")
        return AdapterContent(len(adapter.digest), [adapter.digest])

    def install(self, slot, content):
        assert slot not in self.slots
        self.slots[slot] = content.parts[0]
        assert slot < self.max_count
        assert len("".join(self.slots.values())) <= self.max_bytes
        yield
        if content.parts == ["!"]:
            raise Overloaded("no memory")

    def evict(self, slot):
        del self.slots[slot]


class Bench:
    def __init__(self, max_count=2, max_bytes=9):
        self.store = Store(max_count, max_bytes)
        self.residency, self.outcomes = Residency(self.store), {}

    def ask(self, digest, source="folder"):
        job = FakeJob(Adapter(digest, source, digest))
        self.residency.enqueue(job, job.adapter)
        self.settle()
        return job

    def end(self, job):
        self.residency.release(job, job.adapter)
        self.settle()

    def settle(self):
        for _ in range(3):  # a failed read, the next, and an installation that ran out of time
            self.outcomes |= self.residency.advance()
            for wanted in self.residency._wanted.values():
                if wanted.reading and (wanted.source != "slow" or self.store.may_read.is_set()):
                    wanted.reading.exception(60)
        self.outcomes |= self.residency.advance()

    def runs(self, *jobs):
        return [self.outcomes.get(job, "waits") is None for job in jobs]


def test_the_least_recently_used_goes():
    bench = Bench()
    for digest in "abac":
        bench.end(bench.ask(digest))
    assert bench.residency.digests == ("a", "c")


def test_an_adapter_that_is_always_in_use_still_makes_way():
    bench = Bench()
    a, b, c = map(bench.ask, "abc")
    later_a, later_b = map(bench.ask, "ab")
    assert bench.runs(a, b, c, later_a, later_b) == [True, True, False, False, True]
    bench.end(a)
    assert bench.runs(c, later_a) == [True, False]
    bench.end(c)
    assert bench.runs(later_a) == [True]


def test_a_large_one_is_not_overtaken_by_small_ones():
    bench = Bench(max_count=9, max_bytes=3)
    a, b, large, c = map(bench.ask, ["a", "b", "xxx", "c"])
    bench.end(a)
    assert bench.runs(large, c, bench.ask("a")) == [False] * 3
    bench.end(b)
    assert bench.runs(large, c) == [True, False]


def test_a_job_that_gives_up_holds_nothing_back():
    bench = Bench(max_count=1)
    _, b, later = map(bench.ask, "aba")
    bench.end(b)
    assert bench.runs(later) == [True]
    assert not bench.residency.has_work


def test_a_slow_read_holds_up_no_other_and_a_failed_one_tries_another_source():
    bench = Bench()
    slow = bench.ask("a", "slow")
    assert bench.runs(slow, bench.ask("b")) == [False, True]
    gone, copy = FakeJob(Adapter("c", "gone", "c")), FakeJob(Adapter("d", "folder", "c"))
    bench.end(slow)
    bench.store.may_read.set()
    for job in gone, copy:
        bench.residency.enqueue(job, job.adapter)
    bench.settle()
    assert isinstance(bench.outcomes[gone], InvalidRequest)
    assert bench.runs(copy) == [True]


def test_a_device_that_runs_out_fails_only_that_adapter():
    bench = Bench()
    failed, other = map(bench.ask, "!a")
    assert isinstance(bench.outcomes[failed], Overloaded)
    assert bench.runs(other) == [True]
    assert bench.store.slots == {0: "a"}


@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_retired_one_goes_once_it_is_idle(is_in_use):
    bench = Bench()
    job = bench.ask("a")
    if not is_in_use:
        bench.end(job)
    bench.residency.retire("a")
    assert bool(bench.store.slots) == is_in_use
    bench.end(job)
    assert not bench.store.slots
