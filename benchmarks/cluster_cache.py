"""How near routing comes to one pooled cache, in the simulator, and what moving KV adds.

    python benchmarks/cluster_cache.py MOONCAKE.jsonl [--host-pools 4] [--speed 1] [-n REQUESTS]

Eight replicas of the simulator's stand-in model, each with a pool of 1M tokens.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from shoal.cluster.simulator.cost import CostModel
from shoal.cluster.simulator.run import Simulation
from shoal.cluster.simulator.setup import Setup
from shoal.cluster.simulator.traces import CHUNK_TOKENS, read_trace

POOL_BLOCKS = 10**6 // CHUNK_TOKENS
KV_BYTES = 131_072  # of a token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--host-pools", type=int, default=4, help="the host tier, in pools")
    parser.add_argument("--speed", type=float, default=1)
    parser.add_argument("--requests", "-n", type=int)
    args = parser.parse_args()
    trace = read_trace(args.trace)[: args.requests]
    trace = [replace(each, arrival_s=each.arrival_s / args.speed) for each in trace]
    still = {"fetches": False, "rebalances": False, "target_gap_s": "off"}
    alone = Setup(8, 8, POOL_BLOCKS, CHUNK_TOKENS, 8192, **still)
    tiered = replace(alone, host_blocks=args.host_pools * POOL_BLOCKS)
    moving = replace(tiered, fetches=True, rebalances=True)
    setups = {
        "pools alone": alone,
        "with host tiers": tiered,
        "and peers at 1 GB/s": replace(moving, cost=CostModel(peer_token_s=KV_BYTES / 1e9)),
        "or at 10 GB/s": moving,
        "and smooth streams": replace(moving, target_gap_s="auto"),
    }
    print(f"{'':<22}   hits  of pooled  p50, ms  p99, ms      fetched  moves")
    for name, setup in setups.items():
        simulation = Simulation(trace, setup)
        run = simulation.run("cache-aware").summary
        print(
            f"{name:<22}{run.hit_rate:>7.1%}{run.hit_rate / simulation.pooled_hit_rate():>11.1%}"
            f"{run.first_token_ms.p50:>9,.0f}{run.first_token_ms.p99:>9,.0f}"
            f"{run.fetched_tokens:>13,}{run.moves:>7,}"
        )


if __name__ == "__main__":
    main()
