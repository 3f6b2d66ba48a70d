"""Gaps between tokens with and without `target_gap_s`: `python -m benchmarks.smoothness`.

The sides take turns in one process, $ROUNDS times (3). Run nothing beside it.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

from benchmarks.engine import ROUNDS, TOKENS, warmed
from shoal.cluster.bench.workloads import PRESETS, BenchRequest
from shoal.cluster.latency import Latency
from shoal.worker import LLM

LONG_PROMPT_TOKENS = 8000


def stream(llm: LLM, job: BenchRequest) -> list[float]:
    """When it was sent, and when each token came."""
    sent = time.perf_counter()
    handle = llm.submit(job.prompt_ids, max_new_tokens=job.output_tokens, ignore_eos=True)
    return [sent, *(time.perf_counter() for _ in handle)]


def run(llm: LLM, workload: str) -> dict[str, float]:
    preset = PRESETS[workload.removesuffix("+long")]
    jobs = preset.jobs(TOKENS)
    if workload.endswith("+long"):  # it arrives as the first stream ends
        long = [token for job in preset.jobs(TOKENS) * 64 for token in job.prompt_ids]
        jobs.insert(preset.concurrency, BenchRequest(long[:LONG_PROMPT_TOKENS], 1))
    began = time.perf_counter()
    with ThreadPoolExecutor(preset.concurrency) as clients:
        times = list(clients.map(lambda job: stream(llm, job), jobs))
    seconds = time.perf_counter() - began
    gaps = [later - earlier for each in times for earlier, later in pairwise(each[1:])]
    latency, first = Latency.of(gaps), Latency.of(each[1] - each[0] for each in times)
    return {
        "tokens/s": sum(job.output_tokens for job in jobs) / seconds,
        "gap p50": latency.p50,
        "p99": latency.p99,
        "longest": 1000 * max(gaps),
        "first token p50": first.p50,
        "p99 ms": first.p99,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["chat", "chat+long"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", nargs="+", default=["off", "auto"])
    arguments = parser.parse_args()
    print(f"{arguments.model} on {os.cpu_count()} cores")
    with ExitStack() as stack:
        engines = {
            target: stack.enter_context(
                warmed(arguments.model, speculation="off", target_gap_s=target)
            )
            for target in arguments.target
        }
        for workload in arguments.workloads:
            rounds = [[run(llm, workload) for llm in engines.values()] for _ in range(ROUNDS)]
            for target, runs in zip(engines, zip(*rounds, strict=True), strict=True):
                cells = (f"{key} {statistics.median(r[key] for r in runs):,.0f}" for key in runs[0])
                print(f"{workload}, {target}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
