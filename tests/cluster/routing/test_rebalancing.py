import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.cluster.routing.messages import Movable, MoveOffer, ReplicaReport
from shoal.cluster.routing.rebalancing import MOST_OFFERED, OFFER_INTERVAL_S
from shoal.cluster.routing.router import Router
from shoal.engine.messages import EngineStats


class Cluster:
    """Requests of 10 blocks that never end, spread over some gateways."""

    def __init__(self, counts, gateways=1, places=1000):
        self.now, self.gateways, self.places = 0.0, gateways, places
        self.router = Router(16, clock=lambda: self.now)
        numbers, self.sequence = itertools.count(), itertools.count()
        self.requests = {name: [*itertools.islice(numbers, n)] for name, n in counts.items()}
        self.extra = {name: {} for name in counts}
        self.moves = []

    def report(self):
        for name, held in self.requests.items():
            running = min(len(held), self.places)
            waiting = len(held) - running
            stats = {"free_blocks": 4096 - 10 * running, "longest_wait_s": 5 * bool(waiting)}
            stats |= {"running": running, "waiting": waiting, "queued_blocks": 10 * waiting}
            stats = EngineStats(4096, **stats | self.extra[name])
            self.router.report(ReplicaReport(name, next(self.sequence), stats))

    def run(self, seconds, unsettled=()):
        for _ in range(int(seconds / OFFER_INTERVAL_S)):
            self.report()  # every gateway then meets the same stale figures
            for gateway in range(self.gateways):
                movables = {name: self.movables(name, gateway) for name in self.requests}
                for move in self.router.rebalance(MoveOffer(movables, list(unsettled))):
                    self.requests[move.source_id].remove(int(move.id))
                    self.requests[move.target_id].append(int(move.id))
                    self.moves.append(move)
            self.now += OFFER_INTERVAL_S
        return {name: len(held) for name, held in self.requests.items()}

    def movables(self, name, gateway):
        own = [(i, n) for i, n in enumerate(self.requests[name]) if n % self.gateways == gateway]
        return [Movable(str(n), 159, i < self.places) for i, n in own[::-1][:MOST_OFFERED]]


@pytest.mark.parametrize("gateways", [1, 3])
def test_a_new_replica_takes_half_after_a_while_and_at_a_bounded_rate(gateways):
    cluster = Cluster({"old": 60, "new": 0}, gateways)
    assert cluster.run(2)["new"] == 0
    assert cluster.run(1)["new"] == 8
    assert 27 <= cluster.run(20)["new"] == len(cluster.moves) <= 30
    assert cluster.router.snapshot().moves == len(cluster.moves)


def test_a_short_queue_moves_where_streams_would_not():
    assert Cluster({"old": 3, "new": 0}).run(10)["new"] == 0
    cluster = Cluster({"old": 3, "new": 0}, places=2)
    assert cluster.run(10)["new"] == 1
    assert cluster.requests["new"] == [2]


def test_an_imbalance_that_passes_moves_nothing():
    cluster = Cluster({"a": 20, "b": 0})
    for _ in range(5):
        cluster.extra["b"] = {}
        cluster.run(1.5)
        cluster.extra["b"] = {"running": 20}
        cluster.run(0.5)
    assert not cluster.moves


def test_nothing_moves_to_a_fuller_pool_or_while_earlier_moves_are_under_way():
    cluster = Cluster({"a": 20, "b": 1})
    assert cluster.run(10, unsettled=["b"])["b"] == 1
    cluster.extra["b"] = {"free_blocks": 1000}
    assert cluster.run(10)["b"] == 1


def test_over_a_slow_link_only_streams_take_their_kv():
    cluster = Cluster({"a": 22, "b": 0}, places=20)
    cluster.report()
    cluster.extra["b"] = {"prompt_token_s": 1e-3, "fetched_tokens": 1000, "fetch_seconds": 50}
    assert cluster.run(10)["b"] >= 10
    assert {move.id for move in cluster.moves if not move.takes_kv} == {"20", "21"}


@settings(max_examples=30)
@given(st.lists(st.integers(0, 60), min_size=2, max_size=5), st.integers(1, 3), st.integers(8, 64))
def test_any_load_comes_to_rest_with_nothing_sent_back(counts, gateways, places):
    cluster = Cluster(dict(zip("abcde", counts, strict=False)), gateways, places)
    after = cluster.run(30)
    assert cluster.run(4) == after
    assert max(after.values()) <= max(counts)
    assert min(after.values()) >= min(counts)
    routes = Counter((move.id, *sorted((move.source_id, move.target_id))) for move in cluster.moves)
    assert set(routes.values()) <= {1}
