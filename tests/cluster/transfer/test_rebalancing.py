"""The real router moves requests between real engines."""

import asyncio
import itertools

from shoal.cluster.gateway.rebalancing import Rebalancing
from shoal.cluster.routing.messages import ReplicaReport
from shoal.cluster.routing.router import Router
from tests.cluster.rig import read
from tests.cluster.traffic import until
from tests.cluster.transfer.doubles import Steps, ask, asking, bits


class HurriedRouter:
    """A second passes with each offer."""

    def __init__(self, hosts):
        self._hosts, self._now = hosts, 0
        self._router, self._sequence = Router(4, clock=lambda: self._now), itertools.count()

    async def rebalance(self, offer):
        self._now += 1
        for name, host in self._hosts.items():
            self._router.report(ReplicaReport(name, next(self._sequence), host.stats()))
        return self._router.rebalance(offer)


async def test_a_new_replica_takes_streams_and_queued_requests_and_no_answer_changes(make_rig):
    rig = make_rig(speculation="off", max_running=6)
    hosts = {"a": (await rig.add_replica("a"))[0]}
    asked = asking(max_new_tokens=150)
    expected, *_ = await ask(rig, asked, "a")
    hosts["b"] = (await rig.add_replica("b"))[0]
    crawling = [Steps(engine) for engine in rig.engines.values()]
    for steps in crawling:
        steps.crawl_s = 0.5
        steps.gate.clear()
    streams = await asyncio.gather(*(rig.gateway.submit([asked]) for _ in range(7)))
    await until(lambda: sum(each.history[0].has_output for each in streams) == 6)
    [queued] = [each for each in streams if not each.history[0].has_output]
    await until(lambda: hosts["a"].stats().longest_wait_s > 1)

    rebalancing, links = Rebalancing(rig.gateway, HurriedRouter(hosts)), rig.gateway.fleet.links
    async with asyncio.timeout(120):
        while len(links["b"].requests) < 3:
            await rebalancing.offer()
            await asyncio.sleep(0.05)
    for steps in crawling:
        steps.gate.set()

    assert [bits(deltas) for deltas in await asyncio.gather(*map(read, streams))] == [expected] * 7
    moved = [each for each in streams if len(each.history) > 1]
    assert queued in moved
    assert any(each.history[0].has_output for each in moved)
    assert {(len(each.history), each.history[0].ending) for each in moved} == {(2, "rebalanced")}
    assert hosts["b"].stats().handovers > 0
