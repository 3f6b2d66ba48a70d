"""The request log, read back by the simulator."""

import json

from shoal.cluster.simulator.run import Simulation
from shoal.cluster.simulator.setup import Setup
from shoal.cluster.simulator.traces import read_trace
from tests.cluster.api.fronts import wait_for


def test_the_log_says_what_prompts_share_and_nothing_of_what_they_hold(serve, tmp_path):
    fronts, other = serve(), serve()
    opening = [5] * 512
    for prompt, body in [([*opening, 6], {}), ([*opening, 7], {}), (opening, {"cache_salt": "x"})]:
        fronts.complete(prompt=prompt, **body)
    fronts.complete(prompt=[[5, 6], [7, 8]], n=2, temperature=1)
    other.complete(prompt=opening)
    wait_for(lambda: len(fronts.log) == 4 and other.log)
    ids = [tuple(line.get("hash_ids", ())) for line in fronts.log + other.log]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 4  # another salt, or another server's secret, gives other ids

    (tmp_path / "log").write_text("\n".join(map(json.dumps, fronts.log)))
    trace = read_trace(tmp_path / "log")
    assert sorted(request.prompt_tokens for request in trace) == [2, 2, 2, 2, 512, 513, 513]
    assert Simulation(trace, Setup(1, 1, 100, 512, 8192)).run("cache-aware").summary.hit_rate > 0
