"""Steps of the fused decoder on each set of CPU kernels, against this machine's limits.

    python -m benchmarks.cpu_kernels [MODEL] [--kernels auto avx2 reference] [--rounds 5]

The limits are what torch reaches here on its easiest work: summing a large array, and multiplying
large matrices in the better of float32 and bfloat16. A step's share is the least time that those
limits allow for its weights, KV and arithmetic, over the time it took; it can pass 100%.
The variants take turns, and each figure is a median.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shoal.engine.plan import StepPlan
from shoal.engine.sampling.ops import Filter
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.group import RankGroup

BLOCK_SIZE, NUM_BLOCKS = 16, 512


@dataclass(frozen=True)
class Shape:
    sequences: int
    new_tokens: int
    context: int
    shared: int = 0

    def plan(self) -> StepPlan:
        count, blocks = self.sequences, -(-self.context // BLOCK_SIZE)
        tables = np.arange(count * blocks).reshape(count, blocks)
        tables[:, : self.shared // BLOCK_SIZE] = tables[0, : self.shared // BLOCK_SIZE]
        starts = np.arange(count + 1) * self.new_tokens
        arrays = {
            "token_ids": np.random.default_rng(0).integers(1000, size=starts[-1]),
            "positions": np.tile(np.arange(self.context - self.new_tokens, self.context), count),
            "query_starts": starts,
            "context_lens": np.full(count, self.context),
            "block_ids": np.unique(tables.ravel(), return_inverse=True)[1],
            "table_starts": np.arange(count)[None] * blocks,
            "copies": np.empty((0, 2)),
            "scored_rows": starts[1:] - 1,
        } | dict.fromkeys(["attached_lens", "attached_starts", "attached_ids"], np.empty(0))
        return StepPlan(**{name: array.astype(np.int32) for name, array in arrays.items()})

    def least_seconds(self, config: Any, bandwidth: float, flops: float) -> float:
        """With weights and KV in bfloat16, each read once."""
        layers, hidden = config.num_hidden_layers, config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        kv = config.num_key_value_heads * config.head_dim
        body = layers * hidden * (2 * queries + 2 * kv + 3 * config.intermediate_size)
        head, seen = hidden * config.vocab_size, self.context - (self.new_tokens - 1) / 2
        cached = self.shared + self.sequences * (self.context - self.shared)
        work = self.sequences * (self.new_tokens * (body + 2 * layers * queries * seen) + head)
        return float(
            max(2 * (body + head + 2 * layers * kv * cached) / bandwidth, 2 * work / flops)
        )


SHAPES = {
    "1 decode": Shape(1, 1, 200),
    "8 decodes": Shape(8, 1, 200),
    "32 decodes": Shape(32, 1, 220),
    "16 decodes, shared prefix": Shape(16, 1, 1070, shared=1024),
    "prefill of 256": Shape(1, 256, 256),
    "8 x 32 after a shared prefix": Shape(8, 32, 1056, shared=1024),
}


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.02)  # lets the last variant's threads go to sleep
            call()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def machine_limits(rounds: int) -> tuple[float, float]:
    """Bytes and floating-point operations per second."""
    array, matrix = torch.ones(2**27), torch.randn(1536, 1536)
    calls = {
        "sum": array.sum,
        "float32": partial(torch.mm, matrix, matrix),
        "bfloat16": partial(torch.nn.functional.linear, matrix.bfloat16(), matrix.bfloat16()),
    }
    seconds = median_seconds(calls, rounds)
    return array.nbytes / seconds.pop("sum"), 2 * len(matrix) ** 3 / min(seconds.values())


def start(model: str, variant: str) -> RankGroup:
    changes: dict[str, dict[str, Any]] = {
        **{form: {"quantization": form} for form in ("int8", "int4", "fp8")},
        "2-ranks": {"tensor_parallel": 2},
    }
    os.environ["SHOAL_KERNELS"] = "auto" if variant in changes else variant
    settings = EngineSettings(
        model=model,
        device="cpu",
        dtype="bfloat16",
        num_blocks=NUM_BLOCKS,
        max_model_len=2048,
        **changes.get(variant, {}),
    )
    group = RankGroup(settings, Checkpoint.open(settings))
    # Copying blocks gives the pool real pages. Untouched ones would all be one page of zeros.
    copies = np.array([(0, block) for block in range(1, NUM_BLOCKS)], np.int32)
    group.run(Shape(1, BLOCK_SIZE, BLOCK_SIZE).plan())
    group.run(replace(Shape(1, 1, 1).plan(), copies=copies))
    return group


def report_sampling(group: RankGroup, rounds: int) -> None:
    ops, plan = group.sampling_ops, SHAPES["32 decodes"].plan()

    def sample() -> None:
        scores = group.run(plan)
        ops.warp(scores, [Filter(temperature=0.8, top_p=0.9)] * len(scores))
        ops.draw(scores, [0.5] * len(scores))

    calls = {"greedy": lambda: ops.argmax(group.run(plan)), "top-p": sample}
    seconds = median_seconds(calls, rounds)
    print(f"32 decodes with top-p take {seconds['top-p'] / seconds['greedy']:.2f}x greedy's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--kernels",
        nargs="+",
        default=["auto", "int8", "int4", "fp8", "2-ranks", "avx2", "reference"],
        help="SHOAL_KERNELS values, int8, int4, fp8 or 2-ranks; speeds are relative to the first",
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    bandwidth, flops = machine_limits(args.rounds)
    print(
        f"{torch.get_num_threads()} threads: {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s"
    )
    config, threads = (
        Checkpoint.open(EngineSettings(model=args.model)).config,
        torch.get_num_threads(),
    )
    with ExitStack() as stack:
        groups = {
            name: stack.enter_context(closing(start(args.model, name))) for name in args.kernels
        }
        torch.set_num_threads(threads)
        first = args.kernels[0]
        print(
            f"{'':30}{groups[first].kernels_name:>12}{'of limit':>10}",
            *(f"{n:>10}" for n in args.kernels[1:]),
        )
        for title, shape in SHAPES.items():
            calls = {name: partial(group.run, shape.plan()) for name, group in groups.items()}
            seconds = median_seconds(calls, args.rounds)
            own = seconds.pop(first)
            share = shape.least_seconds(config, bandwidth, flops) / own
            print(
                f"{title:30}{1e3 * own:9.1f} ms{share:10.0%}",
                *(f"{own / s:9.2f}x" for s in seconds.values()),
            )
        report_sampling(groups[first], args.rounds)


if __name__ == "__main__":
    main()
