"""The most that a device can read and multiply, and the least of each that a model takes."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from shoal.engine.settings import EngineSettings
from shoal.worker.doctor.rates import SHORT_PROMPT, TokenRates, TrialLoad
from shoal.worker.models import draw_blueprint

GPU_PRODUCT = 8192  # the side of a matrix that fills any GPU
_REPEATS = 4  # between two waits for the device


class DeviceLimits(NamedTuple):
    bandwidth: float  # bytes per second: a GPU's rated figure, and a CPU's measured one
    flops: float  # of a large product in torch

    def __str__(self) -> str:
        return f"{self.bandwidth / 1e9:,.0f} GB/s, {self.flops / 1e12:,.2f} TFLOP/s"


def measure_limits(device: torch.device, dtype: torch.dtype) -> DeviceLimits:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # The clock is in kHz, the width in bits, and data moves twice in each cycle.
        bandwidth = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
        x = torch.randn(GPU_PRODUCT, GPU_PRODUCT, device=device, dtype=dtype)
    else:  # in float32, as torch has no fast product of 16-bit numbers on most processors
        block = torch.ones(64 << 20)
        bandwidth, x = block.nbytes / _best_time(block.sum), torch.randn(1024, 1024)
    return DeviceLimits(bandwidth, 2 * len(x) ** 3 / _best_time(lambda: x @ x.T))


def _best_time(work: Callable[[], Tensor]) -> float:
    def once() -> float:
        start = time.perf_counter()
        results = [work() for _ in range(_REPEATS)]
        results[-1].flatten()[0].item()  # waits for the device
        return (time.perf_counter() - start) / _REPEATS

    return min(once() for _ in range(3))


class LeastWork:
    """For a model whose attention reads its whole context. `settings` have no `auto`."""

    def __init__(self, config: PreTrainedConfig, settings: EngineSettings) -> None:
        blueprint = draw_blueprint(config, settings.on_one_rank())
        with torch.device("meta"):
            layers = AutoModelForCausalLM.from_config(config).model.layers
        self._shared, self._experts = [0, 0], [0, 0]  # weights, and their bytes
        for name, weight in layers.named_parameters():
            if weight.dim() > 1 and "conv" not in name:
                totals = self._experts if ".experts." in name else self._shared
                *outputs, inputs = weight.shape
                totals[0] += weight.numel()
                totals[1] += blueprint.format.num_bytes(math.prod(outputs), inputs)
        table = blueprint.format.for_tables()
        self._head_bytes = table.num_bytes(config.vocab_size, config.hidden_size)
        self._routed = config.num_experts_per_tok / config.num_experts if self._experts[0] else 0
        kv, shapes = blueprint.kv_format, list(blueprint.kv_shapes(0))
        self._kv_bytes = sum(2 * kv.width(*shape) * kv.dtype.itemsize for shape in shapes)
        self._queries = sum(config.num_attention_heads * size for _, size in shapes)
        self._state_bytes = blueprint.state_bytes(0)

    def bytes_per_step(self, streams: int, context: int) -> float:
        """Each matrix in use but the embedding, if routing is even; KV; states, in and out."""
        experts = self._experts[1] * (1 - (1 - self._routed) ** streams)
        each_stream = context * self._kv_bytes + 2 * self._state_bytes
        return float(self._shared[1] + experts + self._head_bytes + streams * each_stream)

    def flops_per_token(self, prompt: int) -> float:
        """The recurrence of a hybrid is not counted."""
        weights = self._shared[0] + self._experts[0] * self._routed
        return float(2 * weights + 2 * self._queries * prompt)

    def shares(self, rates: TokenRates, load: TrialLoad, limits: DeviceLimits) -> list[float]:
        """Of bandwidth for the two kinds of decoding, and of FLOP/s for prefill."""
        alone = self.bytes_per_step(1, SHORT_PROMPT + load.output // 2)
        together = self.bytes_per_step(load.streams, load.prompt + load.output // 2)
        return [
            rates.single * alone / limits.bandwidth,
            rates.crowd / load.streams * together / limits.bandwidth,
            rates.prefill * self.flops_per_token(load.long_prompt) / limits.flops,
        ]


def rate_lines(rates: TokenRates, load: TrialLoad, shares: list[float]) -> list[str]:
    labels = ("decode, 1 stream", f"{load.streams} streams", "prefill")
    limits = ("bandwidth", "bandwidth, prefill included", "FLOP/s")
    return [
        f"{label:<18}{rate:>10,.1f} tokens/s  {share:>4.0%} of {limit}"
        for label, rate, share, limit in zip(labels, rates, shares, limits, strict=True)
    ]
