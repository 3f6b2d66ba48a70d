"""A hybrid and a mixture of experts, in real shapes with random weights, on the CPU.

    python -m benchmarks.hybrid_and_mixture [hybrid|mixture ...]
        [--chat [--continuous] [--patience TIMES]]

One stream's rate is set against reading the active weights, and a prompt's against their
arithmetic, at the limits that `benchmarks.cpu_kernels` measures. Attention and the recurrence are
not counted as work. `--chat` runs that workload in their place, once, and then through transformers
in float32, which is its faster dtype without bfloat16 instructions. It gets padded batches, or with
`--continuous` its continuous batching, which cannot run a hybrid. That takes many minutes, so
`--patience` stops it after so many times Shoal's time.
"""

import argparse
import gc
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from benchmarks.cpu_kernels import machine_limits
from benchmarks.engine import TOKENS, rate
from benchmarks.stock_model import continuous, padded
from shoal.cluster.bench.workloads import PRESETS
from shoal.worker import LLM
from shoal.worker.doctor.random_checkpoint import save_random_checkpoint

PROMPT, ANSWER = 512, 48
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


def active_weights(config: PreTrainedConfig) -> tuple[float, int]:
    """Those of the layers that one token uses, and those of the output projection."""
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).model.layers
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    counts = [p.numel() * (share if ".experts." in n else 1) for n, p in layers.named_parameters()]
    return sum(counts), config.vocab_size * config.hidden_size


def seconds(llm: LLM, prompt: int, answer: int) -> float:
    start = time.perf_counter()
    llm.submit(random.choices(TOKENS, k=prompt), max_new_tokens=answer, ignore_eos=True).result()
    return time.perf_counter() - start


def report_limits(llm: LLM, config: PreTrainedConfig) -> None:
    (body, head), rounds = active_weights(config), []
    seconds(llm, PROMPT, ANSWER)
    for _ in range(3):
        bandwidth, flops = machine_limits(1)
        decode = (seconds(llm, 1, ANSWER + 1) - seconds(llm, 1, 1)) / ANSWER
        prefill = seconds(llm, PROMPT, 1) / PROMPT
        shares = (2 * (body + head) / bandwidth / decode, 2 * body / flops / prefill)
        rounds.append((1 / decode, shares[0], bandwidth / 1e9, 1 / prefill, shares[1], flops / 1e9))
    print(
        f"{(body + head) / 1e9:.2f}B active weights.",
        "One stream: {:.1f} tokens/s, {:.0%} of {:.1f} GB/s. "
        "A prompt: {:.0f} tokens/s, {:.0%} of {:.0f} GFLOP/s.".format(
            *map(statistics.median, zip(*rounds, strict=True))
        ),
        flush=True,
    )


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


def report_chat(ours: float, folder: str, is_padded: bool, patience: float) -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError

    print(f"chat at {ours:.1f} tokens/s; ", end="", flush=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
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
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--continuous", action="store_true")
    parser.add_argument("--patience", type=float, default=0)
    arguments = parser.parse_args()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            save_random_checkpoint(Path(folder), CONFIGS[name], torch.bfloat16)
            print(f"{name}: ", end="")
            with LLM(folder, dtype="bfloat16", device="cpu", speculation="off") as llm:
                if not arguments.chat:
                    report_limits(llm, CONFIGS[name])
                    continue
                ours = rate(llm, PRESETS["chat"])
            del llm
            gc.collect()
            report_chat(ours, folder, not arguments.continuous, arguments.patience)


if __name__ == "__main__":
    main()
