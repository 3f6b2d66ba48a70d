import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster.routing.messages import PlacementRequest, ReplicaReport
from shoal.cluster.routing.policies import POLICIES
from shoal.cluster.routing.reporter import Reporter
from shoal.cluster.routing.router import Router
from shoal.engine.cache.block_pool import BlockPool
from shoal.engine.inputs import Inputs, block_hashes
from shoal.engine.messages import EngineStats

BLOCK = 16
SYSTEM_PROMPT = list(range(1024))


def hashes(token_ids, salt=None):
    return block_hashes(Inputs(token_ids, salt=salt), BLOCK)


class Cluster:
    def __init__(self, names="ab", policy="cache-aware"):
        self.now = 0.0
        self.router = Router(BLOCK, policy, clock=lambda: self.now)
        self.sequences, self.ids = Counter(), itertools.count()
        for name in names:
            self.report(name, full=True)

    def report(self, name, free=4096, running=0, queued=0, adapters=(), stats=None, **fields):
        self.sequences[name] += 1
        stats = EngineStats(4096, free, running, 0, queued, adapters=adapters, **stats or {})
        return self.router.report(ReplicaReport(name, self.sequences[name], stats, **fields))

    def place(self, token_ids=(1,) * 10, salt=None, booking_id=None, output_tokens=32, **fields):
        booking_id = booking_id or str(next(self.ids))
        blocks = hashes(token_ids, salt)
        request = PlacementRequest(booking_id, len(token_ids), output_tokens, 1, blocks, **fields)
        return self.router.place(request)

    def burst(self, count, prefix=()):
        return Counter(self.place([*prefix, *[i] * 40]).replica_id for i in range(count))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("prefix", [[], SYSTEM_PROMPT], ids=["distinct", "one system prompt"])
def test_a_burst_between_two_reports_is_spread_evenly(policy, prefix):
    assert Cluster("abcd", policy).burst(64, prefix) == dict.fromkeys("abcd", 16)


@pytest.mark.parametrize("names", ["ab", "abcdefgh"])
@pytest.mark.parametrize(("length", "most_extra"), [(32, 1), (1024, 4), (32768, 12)])
def test_a_hot_prefix_spills_over_from_the_replica_that_has_it(names, length, most_extra):
    cluster, prefix = Cluster(names), list(range(length))
    cluster.report("a", added=hashes(prefix))

    counts = cluster.burst(64, prefix)

    assert counts.keys() == set(names)
    assert max(counts.values()) <= 64 // len(names) + most_extra


def test_a_conversation_returns_to_its_cache_though_that_replica_is_busier():
    cluster = Cluster()
    cluster.report("b", free=3800, running=2, added=hashes(SYSTEM_PROMPT * 2))
    placement = cluster.place([*SYSTEM_PROMPT * 2, 5, 6])
    assert (placement.replica_id, placement.cached_blocks) == ("b", 128)


def test_a_short_shared_opening_does_not_keep_a_replica_idle():
    cluster = Cluster()
    cluster.report("a", free=4090, running=1, added=hashes(SYSTEM_PROMPT[:48]))
    assert cluster.place([*SYSTEM_PROMPT[:48], 5, 6]).replica_id == "b"


def test_a_salt_hides_the_cache_of_another_tenant():
    cluster = Cluster()
    cluster.report("b", added=hashes(SYSTEM_PROMPT, "one"))
    assert cluster.place(SYSTEM_PROMPT, "two").cached_blocks == 0
    assert cluster.place(SYSTEM_PROMPT, "one").cached_blocks == 64


@pytest.mark.parametrize("policy", ["cache-aware", "free-blocks"])
def test_free_blocks_count_for_more_than_requests(policy):
    cluster = Cluster(policy=policy)
    cluster.report("a", free=100, running=1)
    cluster.report("b", free=4000, running=20)
    assert cluster.burst(20) == {"b": 20}


def test_neither_a_cache_nor_a_short_queue_draws_a_prompt_to_where_it_does_not_fit():
    cluster = Cluster()
    cluster.report("a", free=10, running=1, added=hashes(SYSTEM_PROMPT))
    cluster.report("b", free=4000, running=1, queued=2000)
    assert cluster.place(SYSTEM_PROMPT * 2).replica_id == "b"


@pytest.mark.parametrize("policy", POLICIES)
def test_idle_replicas_take_turns(policy):
    cluster, chosen = Cluster("abc", policy), []
    for _ in range(6):
        chosen.append(cluster.place(booking_id="only").replica_id)
        cluster.router.release("only")
    assert "".join(chosen) == "abcabc"


def test_a_booking_is_the_uncached_prompt_and_a_capped_guess_at_the_output():
    cluster = Cluster("a")
    cluster.report("a", added=hashes(SYSTEM_PROMPT))
    cluster.place([*SYSTEM_PROMPT, *[7] * 33], output_tokens=10**9)
    assert cluster.router.snapshot().booked_blocks == {"a": 3 + 256 // BLOCK}


def test_asking_twice_books_once_unless_the_replica_is_ruled_out():
    cluster = Cluster()
    first = cluster.place(booking_id="x")
    assert cluster.place(booking_id="x") == first
    assert cluster.place(booking_id="x", candidates=["b"]).replica_id == "b" != first.replica_id
    assert cluster.router.snapshot().booked_blocks == {"a": 0, "b": 3}


def test_a_booking_outlives_reports_until_one_admits_it():
    cluster = Cluster()
    cluster.place(SYSTEM_PROMPT, booking_id="x")
    cluster.report("a")
    assert cluster.burst(2) == {"b": 2}
    cluster.report("a", admitted=["x"])
    assert cluster.burst(2) == {"a": 2}


def test_a_booking_that_never_arrives_expires_with_its_promised_prefix():
    cluster = Cluster("a")
    cluster.place(SYSTEM_PROMPT)
    cluster.now = 11
    assert cluster.router.snapshot().bookings == 0
    assert cluster.place(SYSTEM_PROMPT).cached_blocks == 0


def test_an_overtaken_report_changes_nothing():
    cluster = Cluster()
    cluster.report("a", free=0)
    cluster.router.report(ReplicaReport("a", 1, EngineStats(4096, 4096, 0, 0), full=True))
    assert cluster.burst(4) == {"b": 4}


def test_draining_replicas_get_nothing_and_silent_ones_only_as_a_last_resort():
    cluster = Cluster("abc")
    cluster.now = 6
    cluster.report("b", accepting=False)
    cluster.report("c", free=0)
    assert cluster.burst(3) == {"c": 3}
    assert cluster.place(candidates=["a", "b"]).replica_id == "a"
    assert cluster.place(candidates=["b"]) is None
    assert cluster.place(candidates=[]) is None
    cluster.now = 100
    assert cluster.router.snapshot().booked_blocks == {}


def test_a_replica_inherits_nothing_from_the_one_whose_slot_it_takes():
    cluster = Cluster()
    cluster.report("a", free=0, added=hashes(SYSTEM_PROMPT), accepting=False)
    cluster.router.forget("a")
    cluster.report("b", free=4000)
    placement = cluster.place(SYSTEM_PROMPT, candidates=["b", "new"])
    assert (placement.replica_id, placement.cached_blocks) == ("new", 0)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_router_that_has_heard_nothing_still_spreads_requests(policy):
    cluster = Cluster("", policy)
    chosen = [cluster.place(candidates=["a", "b"]).replica_id for _ in range(10)]
    assert Counter(chosen) == {"a": 5, "b": 5}


class PoolEngine:
    def __init__(self):
        self.pool = BlockPool(8)
        self.cache_changes = self.pool.journal.take_changes

    def stats(self):
        return EngineStats(8, self.pool.num_free, 0, 0)

    def compute(self, name):
        block = self.pool.take()
        self.pool.publish(block, name)
        self.pool.release([block])


@given(st.lists(st.sampled_from(["compute", "report", "lose", "restart"]), max_size=60))
def test_the_index_is_exact_two_reports_after_any_losses_and_restarts(events):
    engine, router = PoolEngine(), Router(BLOCK)
    reporter, names = Reporter("a", engine), []
    for event in [*events, "report", "report"]:
        if event == "compute":
            names.append(b"%d" % len(names))
            engine.compute(names[-1])
        elif event == "restart":
            router = Router(BLOCK)
        elif event == "lose":
            reporter.next_report()
        elif router.report(reporter.next_report()):
            reporter.resync()

    assert not router.report(reporter.next_report())
    for name in names:
        placement = router.place(PlacementRequest(name.decode(), BLOCK, block_hashes=[name]))
        assert placement.cached_blocks == (engine.pool.find(name) is not None)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["place", "release", "admit", "forget", "wait"]),
            st.sampled_from("abc"),
            st.sampled_from("uvwxyz"),
        ),
        max_size=40,
    )
)
def test_no_order_of_events_leaves_a_trace_once_bookings_have_ended(events):
    cluster = Cluster("abc")
    for action, name, booking_id in events:
        if action == "place":
            cluster.place(SYSTEM_PROMPT[:64], booking_id=booking_id, candidates=[name, "a"])
        elif action == "release":
            cluster.router.release(booking_id)
        elif action == "admit":
            cluster.report(name, admitted=[booking_id])
        elif action == "forget":
            cluster.router.forget(name)
        else:
            cluster.now += 4
    for name in "abc":
        cluster.report(name)
    for booking_id in "uvwxyz":
        cluster.router.release(booking_id)

    assert cluster.router.snapshot().booked_blocks == dict.fromkeys("abc", 0)
    placements = [cluster.place(SYSTEM_PROMPT[:64]) for _ in range(3)]
    assert {(p.replica_id, p.cached_blocks) for p in placements} == {(name, 0) for name in "abc"}


def test_a_booking_counts_the_recurrent_state_of_a_hybrid():
    cluster = Cluster("a")
    cluster.router.report(ReplicaReport("a", 2, EngineStats(4096, 4096, 0, 0, state_blocks=100)))
    cluster.place([1] * BLOCK, output_tokens=BLOCK)
    assert cluster.router.snapshot().booked_blocks == {"a": 102}


def test_a_cached_prefix_draws_no_request_to_where_its_state_has_no_room():
    cluster = Cluster()
    for name, free, added in [("a", 150, []), ("b", 90, hashes(SYSTEM_PROMPT))]:
        stats = EngineStats(4096, free, 0, 0, state_blocks=100)
        cluster.router.report(ReplicaReport(name, 2, stats, added=added))
    assert cluster.place([*SYSTEM_PROMPT[:640], 5]).replica_id == "a"


@pytest.mark.parametrize("policy", POLICIES)
def test_an_adapter_draws_its_requests_until_its_replica_is_much_the_busiest(policy):
    cluster = Cluster("abc", policy)
    cluster.report("b", adapters=("held",))
    chosen = [cluster.place(adapter="held").replica_id for _ in range(30)]
    assert chosen[:5] == ["b"] * 5
    assert set(chosen) == set("abc")
    assert len({cluster.place(adapter="new").replica_id for _ in range(2)}) == 1


@pytest.mark.parametrize("policy", POLICIES)
def test_a_prefix_is_fetched_from_the_replica_that_has_most_even_if_that_drains(policy):
    cluster = Cluster("abcd", policy)
    cluster.report("a", added=hashes(SYSTEM_PROMPT[:512]))
    cluster.report("b", added=hashes(SYSTEM_PROMPT), accepting=False)
    cluster.report("c", on_disk=hashes(SYSTEM_PROMPT))
    placements = [cluster.place([*SYSTEM_PROMPT, 5], candidates=["d"]) for _ in range(2)]
    assert [each.source_id for each in placements] == ["b", "b"]  # the first may not have it yet


def test_nothing_is_fetched_from_a_silent_replica_from_a_booking_or_for_a_few_tokens():
    cluster = Cluster("abc")
    cluster.report("a", added=hashes(SYSTEM_PROMPT), accepting=False)
    cluster.report("b", added=hashes(SYSTEM_PROMPT[:960]))
    assert cluster.place(SYSTEM_PROMPT, candidates=["b"]).source_id is None
    cluster.now = 6
    cluster.report("b", removed=hashes(SYSTEM_PROMPT))
    cluster.report("c")
    assert cluster.place(SYSTEM_PROMPT, candidates=["c"]).source_id is None


def test_a_queue_behind_the_cache_is_left_sooner_if_the_prefix_can_be_fetched():
    def choice(queued, fetches):
        cluster = Cluster("")
        cluster.router = Router(BLOCK, fetches=fetches, clock=lambda: 0)
        cluster.report("a", queued=queued, added=hashes(SYSTEM_PROMPT))
        cluster.report("b")
        placement = cluster.place([*SYSTEM_PROMPT, 5])
        return placement.replica_id, placement.source_id

    assert choice(50, True) == choice(150, False) == ("a", None)
    assert choice(150, True) == ("b", "a")
    assert choice(300, False) == ("b", None)


def test_a_booking_that_fetches_holds_up_later_prompts_less():
    cluster = Cluster("abc")
    cluster.report("c", added=hashes(SYSTEM_PROMPT))
    cluster.place(SYSTEM_PROMPT[::-1], candidates=["a"])
    cluster.place(SYSTEM_PROMPT, candidates=["b"])
    assert cluster.place(candidates=["a", "b"]).replica_id == "b"


def test_a_replica_stops_fetching_while_computing_has_proved_faster():
    cluster = Cluster()
    sources = []
    warmed = {"warmed_bytes": 10**9, "fetch_seconds": 30}
    slow = warmed | {"prompt_token_s": 1e-3, "fetched_tokens": 4000, "fetch_seconds": 50}
    for cluster.now, stats in [(0, warmed), (1, slow), (10_000, slow)]:
        cluster.report("a", added=hashes(SYSTEM_PROMPT))
        cluster.report("b", stats=stats)
        sources.append(cluster.place(SYSTEM_PROMPT, candidates=["b"]).source_id)
    assert sources == ["a", None, "a"]


def test_memory_beats_a_disk_and_a_disk_beats_nothing():
    cluster, pool = Cluster("abc"), BlockPool(64)
    for name in hashes(SYSTEM_PROMPT):
        pool.journal.record_on_disk(name, True)
        pool.publish(pool.take(), name)
    changes = pool.journal.take_changes()
    assert not changes.on_disk
    cluster.report("b", added=changes.added)
    cluster.report("c", added=changes.added)
    for block in range(8, 64):
        pool.withdraw(block)
    changes = pool.journal.take_changes()
    assert changes.added == changes.removed == []
    cluster.report("b", on_disk=changes.on_disk)

    assert cluster.place(SYSTEM_PROMPT, booking_id="x").replica_id == "c"
    placement = cluster.place(SYSTEM_PROMPT, candidates=["a", "b"])
    assert (placement.replica_id, placement.cached_blocks, placement.source_id) == ("b", 64, None)
