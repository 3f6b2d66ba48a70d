"""Fits the simulator's cost model to a live server, then tests its prediction on a trace.

    shoal serve MODEL --replicas 2 --max-batch-tokens 512 &
    python benchmarks/check_simulator.py --max-batch-tokens 512 --save cost.yaml

The fit sees only lone prompts and steady batches. The trace is new to it: by default conversations
that share prefixes, at a pace that keeps the server busy. The server must be otherwise idle.
"""

import argparse
import asyncio
import random
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import yaml
from scipy.optimize import nnls

from shoal.cluster.bench.run import run_jobs, warm_up
from shoal.cluster.bench.targets import GrpcTarget
from shoal.cluster.bench.workloads import BenchRequest, Workload
from shoal.cluster.client import AsyncClient
from shoal.cluster.latency import Latency
from shoal.cluster.simulator.arrivals import UNITS
from shoal.cluster.simulator.cost import CostModel
from shoal.cluster.simulator.run import Simulation
from shoal.cluster.simulator.setup import Setup
from shoal.cluster.simulator.traces import CHUNK_TOKENS, TraceRequest, read_trace
from shoal.engine.scheduling.step_costs import Work

PROMPT_PROBES = (8, 64, 256, 768, 1536)
DECODE_PROBES = ((1, 16), (1, 1024), (4, 16), (4, 512), (16, 16))  # streams per replica, context
DECODE_TOKENS = 64
COEFFICIENTS = ("step_s", "sequence_s", "token_s", "context_token_s", "token_pair_s", "request_s")


def prefill_work(length: int, budget: int) -> Work:
    steps = [Work.of_step([(at, min(at + budget, length))]) for at in range(0, length, budget)]
    return Work(*map(sum, zip(*steps, strict=True)))


async def measure(target, dialect, jobs, concurrency=None):
    run = await run_jobs(target, dialect, jobs, concurrency)
    if run.errors:
        raise SystemExit(f"a request failed: {run.errors[0]}")
    return run


async def fit(target, dialect, replicas: int, budget: int) -> CostModel:
    """Least squares on relative error. Every replica works at once, as they may share cores."""
    rows = []
    for length in PROMPT_PROBES:
        waits = []
        for _ in range(3):
            jobs = Workload(replicas, (length, length), (1, 1)).jobs(dialect.token_ids)
            waits += (await measure(target, dialect, jobs)).first_tokens_s
        rows.append(np.array([*prefill_work(length, budget), 1]) / median(waits))
    for streams, length in DECODE_PROBES:
        probe = Workload(streams * replicas, (length, length), (DECODE_TOKENS, DECODE_TOKENS))
        run = await measure(target, dialect, probe.jobs(dialect.token_ids))
        work = Work.of_decoding(1, streams, streams * (length + DECODE_TOKENS // 2))
        rows.append(np.array([*work, 0]) / median(run.gaps_s))
    scales = np.max(rows, axis=0)
    solution, _ = nnls(np.array(rows) / scales, np.ones(len(rows)))
    values = {
        name: float(f"{x:.3g}") for name, x in zip(COEFFICIENTS, solution / scales, strict=True)
    }
    return CostModel(**values | {"step_s": max(values["step_s"], 1e-6)})


def conversations(count: int) -> list[TraceRequest]:
    rng, trace, arrival_s = random.Random(0), [], 0.0
    for number in range(count):
        earlier = [request.chunk_ids for request in trace[:-4] if len(request.chunk_ids) < 3]
        history = rng.choice(earlier) if earlier and rng.random() < 0.6 else ()
        ids = (*history, number) if rng.random() < 0.5 else history
        length = len(ids) * CHUNK_TOKENS + rng.randint(16, 256)
        trace.append(TraceRequest(arrival_s, length, rng.randint(16, 96), ids))
        arrival_s += rng.expovariate(1)
    return trace


def paced(trace: list[TraceRequest], setup: Setup, load: float) -> list[TraceRequest]:
    """At `load` times the rate at which the simulated cluster clears it, given all at once."""
    at_once = [replace(request, arrival_s=0) for request in trace]
    seconds = Simulation(at_once, setup).run("cache-aware").summary.seconds
    stretch = seconds / load / (trace[-1].arrival_s or 1)
    return [replace(request, arrival_s=request.arrival_s * stretch) for request in trace]


def as_jobs(trace: list[TraceRequest], token_ids: range) -> list[BenchRequest]:
    chunk = cache(lambda _: random.choices(token_ids, k=CHUNK_TOKENS))
    jobs = []
    for request in trace:
        prompt = [token for chunk_id in request.chunk_ids for token in chunk(chunk_id)]
        prompt += random.choices(token_ids, k=max(request.prompt_tokens - len(prompt), 0))
        jobs.append(
            BenchRequest(prompt[: request.prompt_tokens], request.output_tokens, request.arrival_s)
        )
    return jobs


def compare(predicted, run, block_size: int) -> None:
    real, replies = run.summary(), [reply for _, reply in run.answered]
    per_token = Latency.of(
        (reply.chunk_times[-1] - reply.chunk_times[0]) / (reply.output_tokens - 1)
        for reply in replies
        if reply.output_tokens > 1
    )
    prompt_blocks = sum(-(-reply.prompt_tokens // block_size) for reply in replies)
    hit_rate = real.cached_tokens / block_size / prompt_blocks
    rows = {
        "output tokens/s": (predicted.output_tokens_per_s, real.output_tokens_per_s),
        "cache hits, %": (100 * predicted.hit_rate, 100 * hit_rate),
    }
    for label, ours, theirs in (
        ("first token", predicted.first_token_ms, real.first_token_ms),
        ("per token", predicted.per_token_ms, per_token),
    ):
        for name in ("mean", "p50", "p90"):
            rows[f"{label} {name}, ms"] = getattr(ours, name), getattr(theirs, name)
    print(f"{'':<22}{'predicted':>10}{'measured':>10}{'ratio':>7}")
    for label, (ours, theirs) in rows.items():
        ratio = f"{ours / theirs:.2f}" if theirs else "-"
        print(f"{label:<22}{ours:>10.1f}{theirs:>10.1f}{ratio:>7}")


async def check(args: argparse.Namespace) -> None:
    async with AsyncClient(args.server, api_key=args.api_key) as client:
        status, target = await client.status(), GrpcTarget(client, None, 600)
        ready = [replica for replica in status.replicas if replica.state == "ready"]
        dialect = await warm_up(target)
        cost = await fit(target, dialect, len(ready), args.max_batch_tokens)
        fitted = yaml.safe_dump(cost.model_dump(exclude_unset=True), sort_keys=False)
        print(fitted, flush=True)
        if args.save:
            args.save.write_text(fitted)

        sizes = ready[0].total_blocks, args.block_size, args.max_batch_tokens
        setup = Setup(
            len(ready),
            len(ready),
            *sizes,
            max_model_len=status.max_model_len,
            cost=cost,
            device=ready[0].ranks[0].device.partition(":")[0],
        )
        trace = conversations(args.requests)
        if args.trace:
            trace = read_trace(args.trace, args.time_unit)
        trace = [r for r in trace if r.prompt_tokens < status.max_model_len][: args.requests]
        trace = paced(trace, setup, args.load)
        predicted = Simulation(trace, setup).run(status.router.policy).summary
        run = await measure(target, dialect, as_jobs(trace, dialect.token_ids))
    print(f"{len(trace)} requests in {run.seconds:.0f} s on {len(ready)} replicas")
    compare(predicted, run, args.block_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--server", default="127.0.0.1:9000", help="the gRPC address")
    parser.add_argument("--api-key")
    parser.add_argument("--max-batch-tokens", type=int, required=True, help="the server's")
    parser.add_argument("--block-size", type=int, default=16, help="the server's")
    parser.add_argument("--trace", type=Path, help="replay the start of this one")
    parser.add_argument("--time-unit", choices=UNITS, help="of its timestamps, if that is unclear")
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--load", type=float, default=0.5, help="as a share of full speed")
    parser.add_argument("--save", type=Path, help="write the cost model here")
    asyncio.run(check(parser.parse_args()))


if __name__ == "__main__":
    main()
