"""The workloads against what this machine allows: `python -m benchmarks.limits [MODEL ...]`.

A MODEL is a checkpoint, or `hybrid` or `mixture` for a real shape with random weights. It runs in
process, in bfloat16 and with no drafts. The least time of a workload is that of its prompts'
arithmetic, plus the longer of its decodes' arithmetic and their reading of weights and KV. A shared
prefix counts once, and a recurrence not at all.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.cpu_kernels import machine_limits
from benchmarks.engine import ROUNDS, TOKENS, rate, warmed
from benchmarks.hybrid_and_mixture import CONFIGS
from shoal.cluster.bench.workloads import PRESETS, Workload
from shoal.worker.doctor.random_checkpoint import save_random_checkpoint

BYTES = 2  # of a weight, or of one number of KV


@dataclass(frozen=True)
class Sizes:
    dense: int  # weights of the layers, but for their experts
    experts: int
    chosen: float  # the share of the experts that one token uses
    head: int
    queries: int  # numbers for one token, over all layers; and as many each of keys and values
    keys: int

    @classmethod
    def of(cls, model: str) -> "Sizes":
        config = AutoConfig.from_pretrained(model)
        with torch.device("meta"):
            layers = AutoModelForCausalLM.from_config(config).model.layers
        experts = sum(p.numel() for name, p in layers.named_parameters() if ".experts." in name)
        width = sum(layer.self_attn.head_dim for layer in layers if hasattr(layer, "self_attn"))
        return cls(
            dense=sum(p.numel() for p in layers.parameters()) - experts,
            experts=experts,
            chosen=config.num_experts_per_tok / config.num_experts if experts else 0,
            head=config.vocab_size * config.hidden_size,
            queries=width * config.num_attention_heads,
            keys=width * config.num_key_value_heads,
        )

    def operations(self, start: int, end: int, scored: int) -> float:
        """To compute these positions of one sequence."""
        products = self.dense + self.chosen * self.experts + self.queries * (start + end)
        return 2 * ((end - start) * products + scored * self.head)


def best_rate(sizes: Sizes, workload: Workload, bandwidth: float, flops: float) -> float:
    jobs, shared, width = workload.jobs(TOKENS), workload.shared_prefix, workload.concurrency
    spans = [(len(job.prompt_ids), len(job.prompt_ids) + job.output_tokens - 1) for job in jobs]
    prompts = sizes.operations(0, shared, 0) + sum(sizes.operations(shared, a, 1) for a, _ in spans)
    decodes = sum(sizes.operations(a, b, b - a) for a, b in spans)
    steps = sum(b - a for a, b in spans) / width
    weights = sizes.dense + sizes.head + sizes.experts * (1 - (1 - sizes.chosen) ** width)
    cached = steps * shared + sum((b - a) * ((a + b) / 2 - shared) for a, b in spans)
    read = BYTES * (steps * weights + 2 * sizes.keys * cached)
    seconds = prompts / flops + max(decodes / flops, read / bandwidth)
    return sum(job.output_tokens for job in jobs) / seconds


@contextmanager
def checkpoint(name: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        if name in CONFIGS:
            save_random_checkpoint(Path(folder), CONFIGS[name], torch.bfloat16)
        yield folder if name in CONFIGS else name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--gflops", type=float, help="the processor's peak, in place of torch's")
    parser.add_argument("--gbps", type=float, help="the memory's GB/s, in place of torch's")
    arguments = parser.parse_args()
    for name in arguments.models:
        bandwidth, flops = machine_limits(9)
        bandwidth = 1e9 * arguments.gbps if arguments.gbps else bandwidth
        flops = 1e9 * arguments.gflops if arguments.gflops else flops
        print(f"{name}, with {bandwidth / 1e9:.0f} GB/s and {flops / 1e9:.0f} GFLOP/s")
        with checkpoint(name) as model, warmed(model, speculation="off") as llm:
            for title, workload in PRESETS.items():
                own = statistics.median(rate(llm, workload) for _ in range(ROUNDS))
                best = best_rate(Sizes.of(model), workload, bandwidth, flops)
                print(f"  {title}: {own:.1f} tokens/s, {own / best:.0%} of {best:.1f}", flush=True)


if __name__ == "__main__":
    main()
