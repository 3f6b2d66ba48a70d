"""Fills a replica to its memory cap, and compares the peak with the plan. Linux only.

    python -m benchmarks.memory [MODEL] [--cap 1GiB] [--dtype auto] [--max-model-len N]

The load is prompts of the longest length with their log-probabilities, until every block has been
written, and then as many sampled requests with log-probabilities as may run at once. The peak is
the growth of the process's resident memory, loading included. The exit status is 1 if that is
over the plan, or more than 15% under it.
"""

import argparse
import random
import re
import sys
from pathlib import Path

import torch

from shoal.engine.cache.memory_plan import format_size
from shoal.engine.settings import EngineSettings, parse_size
from shoal.worker import LLM
from shoal.worker.devices.host import host_memory
from shoal.worker.forecast import forecast


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cap", type=parse_size, default="1GiB")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--max-model-len", type=int)
    arguments = parser.parse_args()
    chosen = {"dtype": arguments.dtype, "device": "cpu", "max_model_len": arguments.max_model_len}
    settings = EngineSettings(model=arguments.model, memory_fraction=1, **chosen)
    expected = forecast(settings, arguments.cap)  # this also imports the model's code
    plan, vocab_size = expected.memory_plan, expected.blueprint.vocab_size

    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = resident("VmRSS")
    with LLM(arguments.model, memory_fraction=arguments.cap / host_memory()[1], **chosen) as llm:
        loading = resident("VmHWM") - before
        blocks, length = llm.stats().total_blocks, plan.capacity.max_model_len - 1
        rng = random.Random(0)

        def run(count: int, length: int, **options: object) -> None:
            prompts = [rng.choices(range(vocab_size), k=length) for _ in range(count)]
            llm.generate_batch(prompts, progress_bar=False, ignore_eos=True, **options)

        run(plan.full_length_requests + 1, length, max_new_tokens=1, prompt_logprobs=5)
        sampled = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 5}
        run(settings.max_running, 2, max_new_tokens=6, **sampled)
        peak = resident("VmHWM") - before

    (usage,) = plan.usage
    planned = (
        usage.total + usage.kv * (blocks - plan.capacity.num_blocks) // plan.capacity.num_blocks
    )
    print(f"{arguments.model}, {llm.dtype}, {torch.get_num_threads()} thread(s), {blocks} blocks")
    for name in ("weights", "kv", "activations", "logits", "runtime"):
        print(f"  {name:24} {format_size(getattr(usage, name)):>12}")
    for name, size in (("planned", planned), ("peak while loading", loading), ("peak", peak)):
        print(f"  {name:24} {size / 2**20:8.1f} MiB")
    print(f"  the plan is {planned / peak:.3f} times the peak")
    sys.exit(not peak <= planned <= 1.15 * peak)


if __name__ == "__main__":
    main()
