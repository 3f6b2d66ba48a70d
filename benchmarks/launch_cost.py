"""The host's time to launch one step on a GPU, with no GPU: thread CPU time, in milliseconds.

    TRITON_INTERPRET=1 python -m benchmarks.launch_cost [--steps 30]

The executors, the models and the Triton back end run unchanged on narrow CPU tensors. A Triton
launch binds its arguments and computes nothing, and a replay does nothing. So a plain step lacks
the driver's time for each launch, and has a little arithmetic of torch's in its place. A replayed
one lacks the driver's time for one copy and one graph.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from shoal.engine.plan import StepPlan
from shoal.worker.devices.executor import Executor
from shoal.worker.devices.graphs import GraphExecutor
from shoal.worker.doctor.random_checkpoint import save_random_checkpoint
from tests.simulated_cuda.device.launches import _binder
from tests.worker.driver import Driver
from tests.worker.threads import ThreadRanks

NARROW = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
MODELS = {"stock": ("cohere", 48), "fused": ("qwen3", 36)}
CONTEXT, PROMPT = 1000, 300
# (model, decodes, tokens of a prompt beside them)
CASES = [("stock", 1, 0), ("fused", 1, 0), ("fused", 256, 0)]
CASES += [("fused", 1, PROMPT), ("fused", 256, PROMPT), ("stock", 1, PROMPT)]


def load(folder: Path, family: str, layers: int) -> ThreadRanks:
    """It starts on plain torch, as a stock model has to compute its proof."""
    from shoal.worker.kernels.reference import ReferenceKernels
    from shoal.worker.kernels.triton import TritonKernels

    tokens = {"bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, num_hidden_layers=layers, **NARROW | tokens)
    save_random_checkpoint(folder, config, torch.float32)
    sizes = {"block_size": 16, "num_blocks": 17000, "max_batch_tokens": 2048, "max_running": 257}
    runner = ThreadRanks(folder, **sizes)
    kernels = runner.ranks[0].kernels
    assert type(kernels) is ReferenceKernels
    vars(kernels).update(vars(TritonKernels(kernels.device, kernels.dtype)))
    kernels.__class__ = TritonKernels
    return runner


def plan_of(runner: ThreadRanks, decodes: int, prompt: int) -> StepPlan:
    """Each decode's token is still on the device, as when steps overlap."""
    driver = Driver(runner, [[5] * CONTEXT] * decodes + [[5] * prompt])
    spans = dict.fromkeys(range(decodes), range(CONTEXT - 1, CONTEXT))
    plan = driver.plan(spans | ({decodes: range(prompt)} if prompt else {}))
    plan.token_ids[:decodes] = -1 - np.arange(decodes)
    return replace(plan, scored_rows=plan.query_starts[1:] - 1)


def median_ms(execute: Callable[..., object], plan: StepPlan, steps: int) -> float:
    sampled, times = torch.ones(256, dtype=torch.int64), []
    for _ in range(steps):
        start = time.thread_time()
        execute(plan, sampled)
        times.append(time.thread_time() - start)
    return 1e3 * statistics.median(times)


def bind_only(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
    _binder(kernel, GPUTarget("cuda", 90, 32))(*arguments, **options)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    os.environ["SHOAL_KERNELS"] = "reference"
    InterpretedFunction.run = bind_only
    print(f"{'model':18} {'decodes':>8} {'prompt':>7} {'plain':>8} {'as served':>10}")
    for name, (family, layers) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            runner = load(Path(folder), family, layers)
        plain = served = Executor(rank := runner.ranks[0])
        if rank.model.capturable:
            served = GraphExecutor(rank, lambda work: work() or (lambda: None))
        for _, decodes, prompt in (case for case in CASES if case[0] == name):
            plan = plan_of(runner, decodes, prompt)
            figures = [median_ms(execute, plan, steps) for execute in (plain, served)]
            title = f"{name}, {layers} layers"
            print(f"{title:18} {decodes:8} {prompt:7} {figures[0]:8.2f} {figures[1]:10.2f}")


if __name__ == "__main__":
    main()
