"""The engine's own time for one step of 256 streams, with a device that takes none.

    python -m benchmarks.host_time [NAME ...] [--tokenizer NAME] [--streams 256] [--rounds 7]

It runs from scheduling to the deltas' text, and is a median over steps. Run nothing beside it.
Tokens come from a script, and the arithmetic of sampling is left out, as a GPU would do it. What a
GPU's host pays to launch a step is in `benchmarks.launch_cost`.
"""

import argparse
import cProfile
import json
import pstats
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.engine import PASSAGE, SCHEMA
from shoal.engine.chat.formats.description import ReplyFormat
from shoal.engine.chat.formats.known import THINK
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.decoding.jobs import JobFactory
from shoal.engine.engine import Engine
from shoal.engine.messages import Failure, Request
from shoal.engine.options.model import Options
from shoal.engine.plan import Capacity, StepPlan
from shoal.engine.plugins import Registry
from shoal.engine.sampling.ops import SamplingOps
from shoal.engine.scheduling.scheduler import Scheduler

STEPS, PROMPT = 120, 512
NAMES = ["Ada Lovelace", "Alan Turing", "Grace Brewster Hopper", "John von Neumann"]
DOCUMENT = json.dumps([{"name": NAMES[n % 4], "age": 20 + n} for n in range(60)])
WORKLOADS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"do_sample": True, "temperature": 0.8, "top_p": 0.9},
    "min_new_tokens": {"min_new_tokens": 1000},
    "stop_strings": {"stop_strings": ["\nUser:", "###"]},
    "reasoning": {"thinking_token_budget": None},
    "schema": {"structured_output": {"json_schema": SCHEMA}},
}


class Scripted(SamplingOps):
    """A `Runner` and its sampling, whose every stream writes the same tokens."""

    asynchronous = True

    def __init__(self, script: list[int], vocab_size: int, streams: int) -> None:
        tokens = streams * PROMPT
        self.capacity = Capacity(tokens // 4, 16, 4096, tokens, streams)
        self.vocab_size, self.sampling_ops = vocab_size, self
        self._script = torch.tensor(script)
        self._logits = torch.zeros(streams, vocab_size)

    def run(self, plan: StepPlan, last_sampled: Tensor | None = None) -> Tensor:
        self._written = torch.from_numpy(plan.positions[plan.scored_rows]) - PROMPT + 1
        return self._logits[: len(plan.scored_rows)]

    def check(self) -> None: ...

    def warp(self, *_: object) -> None: ...

    def keep_allowed(self, *_: object) -> None: ...

    def argmax(self, scores: Tensor) -> Tensor:
        return self._script[self._written]

    def draw(self, scores: Tensor, uniforms: Sequence[float]) -> Tensor:
        return self.argmax(scores)


def step_seconds(tokenizer: Any, streams: int, options: dict[str, Any], profile: Any) -> float:
    text = DOCUMENT if "structured_output" in options else " ".join([PASSAGE] * 4)
    runner = Scripted(tokenizer.encode(text, add_special_tokens=False), len(tokenizer), streams)
    engine = Engine(runner, Scheduler(runner.capacity, max_running=streams))
    nothing = Registry("", {})
    factory = JobFactory(runner, torch.device("cpu"), tokenizer, nothing, nothing, {})
    parsed = Options.parse({"eos_token_id": tokenizer.eos_token_id, "seed": 1} | options)
    plan = (
        ReplyPlan(ReplyFormat(THINK), "reasoning") if "thinking_token_budget" in options else None
    )
    seconds = []
    with torch.inference_mode():
        for number in range(streams):
            prompt = random.choices(range(1000, 30000), k=PROMPT)
            engine.add(factory.prepare(Request(str(number), prompt, parsed, reply_plan=plan)))
            if number % (streams // 16 or 1) == 0:  # so that their blocks do not all end at once
                engine.step()
        for _ in range(STEPS):
            began = time.perf_counter()
            events = profile.runcall(engine.step) if profile else engine.step()
            engine.stats()
            seconds.append(time.perf_counter() - began)
            assert not [event for event in events if isinstance(event, Failure)], events[0]
    assert len(events) == streams
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="|".join(WORKLOADS))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    profile = cProfile.Profile() if arguments.profile else None
    times: dict[str, list[float]] = {name: [] for name in arguments.names or WORKLOADS}
    for _ in range(arguments.rounds):
        for name, own in times.items():
            own.append(1e3 * step_seconds(tokenizer, arguments.streams, WORKLOADS[name], profile))
    for name, own in times.items():
        print(f"{name}: {statistics.median(own):.2f} ms ({min(own):.2f} to {max(own):.2f})")
    if profile:
        pstats.Stats(profile).sort_stats("tottime").print_stats(40)


if __name__ == "__main__":
    main()
