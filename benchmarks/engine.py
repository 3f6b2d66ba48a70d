"""The engine in process, as ratios from one run: `python -m benchmarks.engine [NAME ...]`.

A comparison alternates its sides $ROUNDS times (3), and takes medians. Run nothing beside it.
"""

import argparse
import itertools
import os
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from shoal.cluster.bench.workloads import PRESETS, WARM_UP, BenchRequest, Workload
from shoal.worker import LLM

ROUNDS = int(os.environ.get("ROUNDS", 3))
TOKENS = range(1000, 30000)
PASSAGE = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be "
    "on his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered as the rightful property of some one or other of "
    "their daughters."
)  # Jane Austen, Pride and Prejudice
SCHEMA = {
    "type": "array",
    "minItems": 50,  # so that no document ends before its request does
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}


def compare(title: str, unit: str, **sides: Callable[[], float]) -> None:
    runs = [[measure() for measure in sides.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(column) for column in zip(*runs, strict=True)]
    cells = [
        f"{name} {value:.4g} ({value / medians[0]:.2f}x)"
        for name, value in zip(sides, medians, strict=True)
    ]
    print(f"{title}, {unit}: {', '.join(cells)}", flush=True)


def rate(llm: LLM, workload: Workload, **options: Any) -> float:
    """Output tokens per second."""

    def complete(job: BenchRequest) -> int:
        limit = {"max_new_tokens": job.output_tokens, "ignore_eos": True}
        return len(llm.submit(job.prompt_ids, **limit, **options).result().token_ids)

    jobs, start = workload.jobs(TOKENS), time.perf_counter()
    with ThreadPoolExecutor(workload.concurrency) as clients:
        return sum(clients.map(complete, jobs)) / (time.perf_counter() - start)


def warmed(model: str, **settings: Any) -> LLM:
    llm = LLM(model, dtype="bfloat16", **settings)
    rate(llm, WARM_UP)
    return llm


def options(model: str) -> None:
    with warmed(model) as llm:
        shaped = {"structured_output": {"json_schema": SCHEMA}}
        rate(llm, WARM_UP, **shaped)
        for name in ("single", "chat"):
            run = partial(rate, llm, PRESETS[name])
            top_p = partial(run, temperature=0.8, top_p=0.9)
            compare(name, "tokens/s", greedy=run, top_p=top_p, schema=partial(run, **shaped))


def quantized(model: str) -> None:
    start = partial(warmed, model, speculation="off")
    with start() as plain, start(quantization="int8") as int8, start(quantization="int4") as int4:
        for name, workload in PRESETS.items():
            engines = {"bfloat16": plain, "int8": int8, "int4": int4}
            sides = {kind: partial(rate, llm, workload) for kind, llm in engines.items()}
            compare(name, "tokens/s", **sides)


def beams(model: str) -> None:
    def run(owner: Any) -> float:
        input_ids, start = torch.randint(TOKENS.start, TOKENS.stop, (8, 64)), time.perf_counter()
        lengths = {"max_new_tokens": 32, "min_new_tokens": 32}
        owner.generate(input_ids, attention_mask=torch.ones_like(input_ids), num_beams=4, **lengths)
        return 8 * 32 / (time.perf_counter() - start)

    # transformers gets both dtypes, since which is faster depends on the processor.
    stock = {
        f"transformers_{dtype}": partial(
            run, AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        )
        for dtype in ("float32", "bfloat16")
    }
    with warmed(model) as llm:
        compare("8 requests of 4 beams", "tokens/s", **stock, shoal=partial(run, llm))


def lookup(model: str) -> None:
    prompt = f"{PASSAGE}\n\nOnce more, word for word:\n\n{PASSAGE[:30]}"
    with warmed(model, prefix_caching=False, speculation="off") as llm:

        def run(**speculation: Any) -> float:
            start = time.perf_counter()
            llm.submit(prompt, max_new_tokens=64, ignore_eos=True, **speculation).result()
            return 64 / (time.perf_counter() - start)

        compare("copying", "tokens/s", plain=run, lookup=partial(run, prompt_lookup_num_tokens=10))


def ranks(model: str) -> None:
    with warmed(model, threads=2) as one, warmed(model, tensor_parallel=2, threads=1) as two:
        for name, workload in PRESETS.items():
            sides = {"one_rank": partial(rate, one, workload), "two": partial(rate, two, workload)}
            compare(name, "tokens/s", **sides)


def stages(model: str) -> None:
    start = partial(warmed, model, speculation="off")
    with start(threads=2) as one, start(pipeline_parallel=2, threads=1) as two:
        sides = {"one_rank": one, "two_stages": two}
        compare(
            "chat", "tokens/s", **{k: partial(rate, v, PRESETS["chat"]) for k, v in sides.items()}
        )


def scale(model: str) -> None:
    with warmed(model, max_running=320) as llm:
        streams = {
            f"streams_{count}": partial(rate, llm, Workload(count, (32, 32), (32, 32), 0, count))
            for count in (32, 320)
        }
        compare("more streams", "tokens/s", **streams)
        for length in (1000, 8000):
            _long_prompt(llm, length)


def pool(model: str) -> None:
    with (
        warmed(model) as usual,
        warmed(model, num_blocks=10 * usual.stats().total_blocks, memory_fraction=1) as large,
    ):
        run = partial(rate, workload=PRESETS["chat"])
        compare("pool", "tokens/s", usual=partial(run, usual), tenfold=partial(run, large))


def _long_prompt(llm: LLM, length: int) -> None:
    handles = [llm.submit([1000 + i] * 8, ignore_eos=True) for i in range(8)]
    arrivals: list[float] = []
    reader = threading.Thread(
        target=lambda: arrivals.extend(time.perf_counter() for _ in handles[0])
    )
    reader.start()
    start = time.perf_counter()
    llm.submit(random.choices(TOKENS, k=length), max_new_tokens=1).result()
    seconds = time.perf_counter() - start
    for handle in handles:
        handle.cancel()
    reader.join()
    gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    print(f"{length}-token prompt beside 8 decodes: {seconds:.2f} s, longest gap {gap:.2f} s")


BENCHMARKS = {
    run.__name__: run for run in (options, quantized, beams, lookup, ranks, stages, scale, pool)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print(f"{arguments.model} on {os.cpu_count()} cores")
    for name in arguments.names or BENCHMARKS:
        BENCHMARKS[name](arguments.model)


if __name__ == "__main__":
    main()
