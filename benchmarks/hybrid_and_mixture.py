"""A hybrid and a mixture of experts, in real shapes with random weights, against transformers.

    python -m benchmarks.hybrid_and_mixture [hybrid|mixture ...] [--continuous] [--patience TIMES]

It runs `chat` once on the CPU, and then through transformers in `--dtype`. Without bfloat16
instructions, float32 is the faster there. transformers gets padded batches, or with `--continuous`
its continuous batching, which cannot run a hybrid. That takes many minutes, so `--patience` stops
it after so many times Shoal's time.
"""

import argparse
import gc
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine import TOKENS, rate
from benchmarks.stock_model import continuous, padded
from shoal.cluster.bench.workloads import PRESETS
from shoal.worker import LLM
from shoal.worker.doctor.random_checkpoint import save_random_checkpoint

CONFIGS = {
    "hybrid": AutoConfig.for_model(  # Qwen3.5-0.8B
        "qwen3_5_text",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "mixture": AutoConfig.for_model(  # the sizes of Granite 3.1 3B-A800M
        "qwen3_moe",
        vocab_size=49155,
        hidden_size=1536,
        moe_intermediate_size=512,
        num_hidden_layers=32,
        num_attention_heads=24,
        num_key_value_heads=8,
        num_experts=40,
        num_experts_per_tok=8,
        tie_word_embeddings=True,
    ),
}


@torch.inference_mode()
def transformers_rate(model: Any, is_padded: bool) -> float:
    workload = PRESETS["chat"]
    requests = [(job.prompt_ids, job.output_tokens) for job in workload.jobs(TOKENS)]
    start, width = time.perf_counter(), workload.concurrency
    if is_padded:
        for first in range(0, len(requests), width):
            padded(model, requests[first : first + width])
    else:
        with continuous(model, width, 2 * width) as serve:
            serve(requests)
    return sum(new for _, new in requests) / (time.perf_counter() - start)


def report_chat(ours: float, model: Any, is_padded: bool, patience: float) -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError

    print(f"chat at {ours:.1f} tokens/s; ", end="", flush=True)
    tokens = sum(job.output_tokens for job in PRESETS["chat"].jobs(TOKENS))
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(round(patience * tokens / ours))
    try:
        theirs = transformers_rate(model, is_padded)
        print(f"transformers makes {theirs:.1f}, so {ours / theirs:.2f}x", flush=True)
    except TimeoutError:
        print(f"transformers had not finished in {patience} times as long", flush=True)
    signal.alarm(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(CONFIGS))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--continuous", action="store_true")
    parser.add_argument("--patience", type=float, default=0)
    arguments = parser.parse_args()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            save_random_checkpoint(Path(folder), CONFIGS[name], torch.bfloat16)
            print(f"{name}: ", end="")
            with LLM(folder, dtype="bfloat16", device="cpu", speculation="off") as llm:
                ours = rate(llm, PRESETS["chat"])
            del llm
            gc.collect()
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=arguments.dtype)
            report_chat(ours, model, not arguments.continuous, arguments.patience)


if __name__ == "__main__":
    main()
