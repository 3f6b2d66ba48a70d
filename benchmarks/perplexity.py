"""What each weight format costs in perplexity and in KL divergence from bfloat16, on any text.

    python -m benchmarks.perplexity TEXT_FILE [--model NAME] [--tokens 16384] [--formats int8 q4_0]

The text is scored in separate pieces of 1,024 tokens. Any public-domain book will do.
`q4_0` is llama.cpp's rounding, with the embedding in Q8_0, and needs `pip install gguf`. It runs
in float32, so it is spared the rounding of activations that llama.cpp adds.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.cpu_kernels import BLOCK_SIZE, Shape
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.group import RankGroup

PIECE = 1024
FORMATS = ["int8", "fp8", "int4", "q4_0"]


@torch.no_grad()
def save_as_q4_0(model: str, folder: str) -> None:
    """As the floats that the rounded weights stand for."""
    gguf = import_module("gguf")
    whole: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for name, weight in whole.named_parameters():
        if weight.dim() == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if "layers" in name else "Q8_0"]
            rounded = gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind)
            weight.copy_(torch.from_numpy(rounded))
    whole.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


@contextmanager
def running(model: str, form: str) -> Iterator[RankGroup]:
    with TemporaryDirectory() as folder:
        changes: dict[str, Any] = {"quantization": form} if form in FORMATS else {}
        if form == "q4_0":
            save_as_q4_0(model, folder)
            changes = {"model": folder, "dtype": "float32"}
        room = {"num_blocks": 2 * PIECE // BLOCK_SIZE, "max_model_len": PIECE}
        settings = EngineSettings(**{"model": model, "dtype": "bfloat16"} | room | changes)
        with closing(RankGroup(settings, Checkpoint.open(settings))) as group:
            yield group


def logprobs(group: RankGroup, ids: Sequence[int]) -> Tensor:
    """Of every token of the vocabulary, after each of `ids` but the last."""
    plan = replace(
        Shape(1, len(ids), len(ids)).plan(),
        token_ids=np.array(ids, np.int32),
        scored_rows=np.arange(len(ids) - 1, dtype=np.int32),
    )
    return group.run(plan).log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:-1])
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False)[: args.tokens]
    forms = ["bfloat16", *args.formats]
    losses: dict[str, list[float]] = {form: [] for form in forms}
    divergences: dict[str, list[float]] = {form: [] for form in forms}
    with ExitStack() as stack:
        groups = {form: stack.enter_context(running(args.model, form)) for form in forms}
        for start in range(0, len(ids) - 1, PIECE):
            piece = ids[start : start + PIECE]
            exact = logprobs(groups["bfloat16"], piece)
            for form, group in groups.items():
                own = exact if form == "bfloat16" else logprobs(group, piece)
                losses[form] += (-own[range(len(own)), piece[1:]]).tolist()
                divergences[form] += (exact - own).mul_(exact.exp()).sum(1).tolist()
    perplexities = {form: math.exp(statistics.fmean(losses[form])) for form in forms}
    print(f"{'':10}{'perplexity':>12}{'change':>10}{'KL':>10}")
    for form, perplexity in perplexities.items():
        change, divergence = perplexity / perplexities["bfloat16"] - 1, divergences[form]
        print(f"{form:10}{perplexity:12.3f}{change:+10.2%}{statistics.fmean(divergence):10.4f}")


if __name__ == "__main__":
    main()
