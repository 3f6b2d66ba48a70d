"""`speculation: auto` against `off`: `python -m benchmarks.speculation [NAME ...]`.

The two engines take turns at each batch of requests, and must give the same tokens. Every reply is
the model's own, and ends where the model ends it or at its limit. Run nothing beside it.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.worker import LLM

INVENTORY = '''import json


class Inventory:
    """Counts the items in a warehouse."""

    def __init__(self, path):
        self.path = path
        self.items = {}

    def add(self, name, count=1):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count=1):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough of {name}")
        self.items[name] -= count
        if not self.items[name]:
            del self.items[name]

    def save(self):
        with open(self.path, "w") as file:
            json.dump(self.items, file, indent=2)
'''
RETRY = """async function fetchWithRetry(url, options = {}) {
  const attempts = options.attempts || 3;
  let delay = 250;
  for (let i = 0; i < attempts; i++) {
    try {
      const response = await fetch(url, options);
      if (response.ok) {
        return await response.json();
      }
      console.log(`Request failed with status ${response.status}`);
    } catch (error) {
      console.log(`Request failed: ${error.message}`);
    }
    await new Promise((resolve) => setTimeout(resolve, delay));
    delay *= 2;
  }
  throw new Error(`Gave up on ${url}`);
}
"""
SERVICES = """services:
  web:
    image: shop/web:1.4
    ports:
      - "8080:80"
    environment:
      DATABASE_URL: postgres://shop@db:5432/shop
      LOG_LEVEL: debug
    depends_on:
      - db
  db:
    image: postgres:15
    volumes:
      - data:/var/lib/postgresql/data
    restart: unless-stopped
volumes:
  data: {}
"""
EDITS = [
    ("python", INVENTORY, "Rename the class Inventory to Stock."),
    ("python", INVENTORY, "Add a method load that reads the items from the file."),
    ("javascript", RETRY, "Use console.error in place of console.log."),
    ("yaml", SERVICES, "Change LOG_LEVEL to info."),
]
TOPICS = ["a lighthouse", "bees", "jazz", "the desert", "chess", "bread", "glaciers", "a library"]
FORMS = ["Tell me a story about", "Explain what is special about", "Write a poem about", "Describe"]

Batch = list[tuple[str, dict[str, Any]]]  # questions that are asked at once, with their options


class Run(NamedTuple):
    token_ids: list[list[int]]
    seconds: float
    steps: int
    drafted: int
    accepted: int


def edit(round_index: int) -> list[Batch]:
    """One stream that rewrites a file, and is stopped at the file's end, as an agent would do."""
    return [[(text, own | {"stop_strings": ["\n```\n"]})] for [(text, own)] in edit_and_explain(0)]


def edit_and_explain(round_index: int) -> list[Batch]:
    """The same, but the model goes on to comment on its work."""
    ask = "```{}\n{}```\n\n{} Reply with the whole updated file."
    return [[(ask.format(*each), {"max_new_tokens": 320, "do_sample": False})] for each in EDITS]


def chat(round_index: int) -> list[Batch]:
    """One stream with nothing to copy."""
    return [[question] for question in _free_questions(round_index, 128)[::9]]


def crowd(round_index: int) -> list[Batch]:
    """32 streams with nothing to copy."""
    return [_free_questions(round_index, 64)]


def busy_edit(round_index: int) -> list[Batch]:
    """32 streams that rewrite files, whose steps are full of arithmetic without any draft."""
    return [[(text, options | {"max_new_tokens": 96}) for [(text, options)] in edit(0)] * 8]


def _free_questions(round_index: int, max_new_tokens: int) -> Batch:
    questions = [f"{form} {topic}." for form in FORMS for topic in TOPICS]
    options = {"max_new_tokens": max_new_tokens, "do_sample": True, "temperature": 0.8}
    seeded = enumerate(questions, round_index * len(questions))
    return [(question, options | {"top_p": 0.95, "seed": seed}) for seed, question in seeded]


def run(llm: LLM, batch: Batch, clock: Callable[[], float]) -> Run:
    """The time includes reading the prompts."""
    before, start = llm.stats(), clock()
    handles = [llm.submit([{"role": "user", "content": text}], **own) for text, own in batch]
    token_ids = [handle.result().token_ids for handle in handles]
    seconds, after = clock() - start, llm.stats()
    return Run(
        token_ids,
        seconds,
        after.steps - before.steps,
        after.drafted_tokens - before.drafted_tokens,
        after.accepted_tokens - before.accepted_tokens,
    )


def time_in_model(llm: LLM, clock: Callable[[], float]) -> list[float]:
    """Where nothing is drafted, all that `auto` can cost is outside the model."""
    ranks, total = llm._engine.running.ranks, [0.0]
    forward = ranks.run

    def timed(*arguments: Any) -> Any:
        start = clock()
        logits = forward(*arguments)
        total[0] += clock() - start
        return logits

    setattr(ranks, "run", timed)  # noqa: B010
    return total


def compare(name: str, off: LLM, auto: LLM, num_rounds: int, clock: Callable[[], float]) -> None:
    runs: dict[LLM, list[Run]] = {off: [], auto: []}
    ratios, in_model = [], {llm: time_in_model(llm, clock) for llm in runs}
    for round_index in range(num_rounds):
        batches = WORKLOADS[name](round_index)
        for turn, batch in enumerate(batches, round_index):
            for llm in (auto, off) if turn % 2 else (off, auto):
                runs[llm].append(run(llm, batch, clock))
            assert runs[auto][-1].token_ids == runs[off][-1].token_ids, "a draft changed an answer"
        plain, drafting = (sum(r.seconds for r in own[-len(batches) :]) for own in runs.values())
        ratios.append(plain / drafting)
    rounds = ", ".join(f"{ratio:.3f}" for ratio in ratios)
    print(f"{name}: auto is {statistics.median(ratios):.3f}x as fast (rounds: {rounds})")
    for side, (llm, own) in zip(("off", "auto"), runs.items(), strict=True):
        seconds = sum(each.seconds for each in own)
        num_tokens = sum(len(reply) for each in own for reply in each.token_ids)
        print(
            f"  {side}: {num_tokens / seconds:.1f} tokens/s, "
            f"{1 - in_model[llm][0] / seconds:.2%} of the time outside the model, "
            f"{num_tokens} tokens in {sum(each.steps for each in own)} steps, "
            f"{sum(each.accepted for each in own)} of {sum(each.drafted for each in own)} "
            "drafted tokens kept",
            flush=True,
        )


WORKLOADS = {
    workload.__name__: workload for workload in (edit, edit_and_explain, chat, crowd, busy_edit)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy host: one thread, and its CPU time"
    )
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    settings = {"dtype": "bfloat16", "prefix_caching": False, "num_blocks": 1536}
    settings |= {"threads": 1} if arguments.cpu_time else {}
    with (
        LLM(arguments.model, speculation="off", **settings) as off,
        LLM(arguments.model, speculation="auto", **settings) as auto,
    ):
        for llm in (off, auto):
            run(llm, [("Hello.", {"max_new_tokens": 8})], clock)
        for name in arguments.names or WORKLOADS:
            compare(name, off, auto, arguments.rounds, clock)


if __name__ == "__main__":
    main()
