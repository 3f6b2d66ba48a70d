"""`chat` over eight rank-16 adapters, beside the base model: `python -m benchmarks.adapters`.

Each adapter changes every linear layer, and the requests take them in turn. The two sides
alternate $ROUNDS times (3) on one engine. Run nothing beside it.
"""

import argparse
import itertools
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks.engine import compare, rate, warmed
from shoal.cluster.bench.workloads import PRESETS, WARM_UP
from shoal.worker import LLM


class InTurn:
    """An `LLM` that gives each request the next adapter."""

    def __init__(self, llm: LLM) -> None:
        self._llm, self._names = llm, itertools.cycle(llm.adapters)

    def submit(self, prompt: list[int], **options: Any) -> Any:
        return self._llm.submit(prompt, adapter=next(self._names), **options)


@torch.no_grad()
def save_adapters(model: str, folder: Path, count: int, rank: int) -> dict[str, str]:
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    sources = {f"adapter-{index}": str(folder / str(index)) for index in range(count)}
    for source in sources.values():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.02)
        adapted.save_pretrained(source, save_embedding_layers=False)
    return sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["chat"], metavar="|".join(PRESETS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    arguments = parser.parse_args()
    print(f"{arguments.model} on {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        sources = save_adapters(arguments.model, Path(folder), arguments.adapters, arguments.rank)
        # Random prompts make replies loop, which drafts would profit from by chance.
        with warmed(arguments.model, adapters=sources, speculation="off") as llm:
            adapted: Any = InTurn(llm)
            rate(adapted, WARM_UP)
            for name in arguments.workloads:
                run = partial(rate, workload=PRESETS[name])
                compare(name, "tokens/s", base=partial(run, llm), adapters=partial(run, adapted))


if __name__ == "__main__":
    main()
