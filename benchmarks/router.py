"""How fast the router decides, and how fast it takes in reports.

    python benchmarks/router.py [--replicas 256] [--block-size 16] [--trace MOONCAKE.jsonl]

Prompts are conversations behind one system prompt, or a trace's. The replicas are stand-ins that
cache what they are sent, hold it for a while and report. Only the router's own calls are timed.
"""

import argparse
import random
import time
from collections import deque
from pathlib import Path

from shoal.cluster.routing.messages import PlacementRequest, ReplicaReport
from shoal.cluster.routing.policies import POLICIES
from shoal.cluster.routing.router import Router
from shoal.cluster.simulator.prompts import prompt_hashes
from shoal.cluster.simulator.traces import CHUNK_TOKENS, TraceRequest, read_trace
from shoal.engine.messages import EngineStats

CACHE_TOKENS = 1_000_000
OPEN_PER_REPLICA = 16
PLACEMENTS_PER_REPORT = 250  # 5,000 a second, and a report every 50 ms


def conversations(count: int) -> list[TraceRequest]:
    rng, requests = random.Random(0), []
    for number in range(count):
        history = rng.choice(requests).chunk_ids if requests and rng.random() < 0.4 else (0,)
        chunk_ids = history + tuple(range(64 * number + 1, 64 * number + rng.randint(2, 28)))
        requests.append(TraceRequest(0, len(chunk_ids) * CHUNK_TOKENS, 1, chunk_ids))
    return requests


def measure(policy, trace, prompts, num_replicas: int, block_size: int) -> None:
    router, total = Router(block_size, policy, clock=lambda: 0.0), CACHE_TOKENS // block_size
    names = [f"replica-{index}" for index in range(num_replicas)]
    requests, held = dict.fromkeys(names, 0), dict.fromkeys(names, 0)
    open_requests, arrived = deque(), {}
    placing_s = reporting_s = num_added = 0
    for number, (request, hashes) in enumerate(zip(trace, prompts, strict=True)):
        if number % PLACEMENTS_PER_REPORT == 0:
            for name in names:
                admitted, added = arrived.pop(name, ([], []))
                stats = EngineStats(total, total - held[name], requests[name], 0)
                report = ReplicaReport(
                    name, number // PLACEMENTS_PER_REPORT, stats, admitted, added
                )
                began = time.perf_counter()
                router.report(report)
                reporting_s += time.perf_counter() - began
                num_added += len(added)

        asked = PlacementRequest(str(number), request.prompt_tokens, None, 1, hashes, names)
        began = time.perf_counter()
        placement = router.place(asked)
        placing_s += time.perf_counter() - began

        admitted, added = arrived.setdefault(placement.replica_id, ([], []))
        admitted.append(asked.booking_id)
        added += hashes[placement.cached_blocks :]
        open_requests.append((placement.replica_id, len(hashes)))
        changes = [(*open_requests[-1], 1)]
        if len(open_requests) > OPEN_PER_REPLICA * num_replicas:
            changes.append((*open_requests.popleft(), -1))
        for name, blocks, sign in changes:
            requests[name] += sign
            held[name] += sign * blocks
    alone, in_all = len(trace) / placing_s, len(trace) / (placing_s + reporting_s)
    print(
        f"{policy:<15}{alone:>14,.0f}{in_all:>14,.0f}{num_added / max(reporting_s, 1e-9):>18,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicas", type=int, default=256)
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--requests", type=int, default=6000)
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--policy", choices=POLICIES, action="append")
    args = parser.parse_args()
    trace = read_trace(args.trace)[: args.requests] if args.trace else conversations(args.requests)
    prompts = prompt_hashes(trace, args.block_size)
    print(
        f"{len(trace):,} prompts of {sum(map(len, prompts)) // len(trace):,} blocks on average, "
        f"{args.replicas} replicas\n"
        f"{'':<15}{'placements/s':>14}{'with reports':>14}{'indexed blocks/s':>18}"
    )
    for policy in args.policy or POLICIES:
        measure(policy, trace, prompts, args.replicas, args.block_size)


if __name__ == "__main__":
    main()
