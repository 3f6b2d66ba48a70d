"""Decode against a GPU's memory bandwidth, prefill against its FLOP/s, and transformers beside it.

    python -m benchmarks.gpu                     # an 8B Llama's shape, with random weights
    python -m benchmarks.gpu --config config.json --quantization fp8 --kv-cache-dtype fp8
    python -m benchmarks.gpu --smoke             # a tiny run on the CPU, whose figures mean nothing

The weights are written to a temporary folder, 16 GB for the default shape.
Each figure is the median of three runs on fresh random prompts, after one run to warm up.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.random_checkpoint import save_random_checkpoint
from shoal.engine.decoding.generation import Hooks
from shoal.engine.options.model import Options
from shoal.engine.settings import EngineSettings
from shoal.worker.formats import format_for
from shoal.worker.formats.kv import KvFormat
from shoal.worker.llm.handle import Handle
from shoal.worker.llm.local_engine import LocalEngine

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
TINY = LLAMA_8B | {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
}


@dataclass(frozen=True, slots=True)
class Workload:
    prompt: int = 256  # tokens; a crowd's prompts vary by half of this either way
    output: int = 256
    streams: int = 64
    long_prompt: int = 2048
    long_prompts: int = 8


SMOKE = Workload(prompt=8, output=4, streams=3, long_prompt=32, long_prompts=2)


class Bench:
    """One model's shape and workload, and the least work that they take."""

    def __init__(self, config: Any, work: Workload, settings: EngineSettings) -> None:
        self.config, self.work, self.settings = config, work, settings
        self.device, self.dtype = torch.device(settings.device), getattr(torch, settings.dtype)
        head_dim = getattr(config, "head_dim", None)
        self._head_dim = head_dim = head_dim or config.hidden_size // config.num_attention_heads
        layers = config.num_hidden_layers
        self._queries = layers * config.num_attention_heads * head_dim
        self._kv = layers * 2 * config.num_key_value_heads * head_dim
        mlp = layers * 3 * config.intermediate_size
        self._layer_weights = config.hidden_size * (2 * self._queries + self._kv + mlp)
        self._random = random.Random(0)

    def bytes_per_step(self, streams: int) -> int:
        """Every matrix but the embedding, and the KV of contexts half-way through their output."""
        hidden, stored = self.config.hidden_size, format_for(self.settings.quantization, self.dtype)
        weights = stored.num_bytes(self._layer_weights // hidden, hidden)
        weights += stored.for_tables().num_bytes(self.config.vocab_size, hidden)
        kv = KvFormat.named(self.settings.kv_cache_dtype, self.dtype)
        per_token = kv.width(self._kv // self._head_dim, self._head_dim) * kv.dtype.itemsize
        return weights + streams * (self.work.prompt + self.work.output // 2) * per_token

    def flops_per_prompt_token(self) -> int:
        return int(2 * self._layer_weights + 2 * self._queries * self.work.long_prompt)

    def prompts(self, count: int, length: int, spread: int = 0) -> list[list[int]]:
        lengths = torch.linspace(length - spread, length + spread, count).round().int().tolist()
        return [self._random.choices(range(self.config.vocab_size), k=n) for n in lengths]

    def crowd(self) -> list[list[int]]:
        return self.prompts(self.work.streams, self.work.prompt, self.work.prompt // 2)


def median(measure: Callable[[], float]) -> float:
    measure()
    return statistics.median(measure() for _ in range(3))


def time_shoal(bench: Bench, ranks: int) -> dict[str, float]:
    """Tokens per second: of one stream's decoding, of a crowd from start to end, of prefill."""
    work = bench.work
    settings = bench.settings.model_copy(update={"tensor_parallel": ranks})
    started = time.perf_counter()
    engine = LocalEngine(settings)
    kernels = engine.running.ranks.kernels_name
    print(f"{ranks} rank(s), {kernels} kernels, ready in {time.perf_counter() - started:.0f} s")

    def submit(prompt: list[int], tokens: int) -> Handle:
        return engine.start(prompt, Options(max_new_tokens=tokens, ignore_eos=True), Hooks())

    def single() -> float:
        handle = submit(bench.prompts(1, work.prompt)[0], work.output)
        times = [time.perf_counter() for delta in handle for _ in delta.token_ids]
        return (len(times) - 1) / (times[-1] - times[0])

    def seconds(prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        for handle in [submit(prompt, tokens) for prompt in prompts]:
            assert len(handle.result().token_ids) == tokens
        return time.perf_counter() - start

    def prefill() -> float:
        prompts = bench.prompts(work.long_prompts, work.long_prompt)
        return work.long_prompts * work.long_prompt / seconds(prompts, 1)

    try:
        return {
            "single": median(single),
            "crowd": work.streams
            * work.output
            / median(lambda: seconds(bench.crowd(), work.output)),
            "prefill": median(prefill),
        }
    finally:
        engine.close()


def time_transformers(bench: Bench, attention: str) -> float:
    """The crowd's tokens per second, from its first request's arrival to its last one's end."""
    with bench.device:
        model: Any = transformers.AutoModelForCausalLM.from_config(
            bench.config, dtype=bench.dtype, attn_implementation=attention
        ).eval()
    tokens = bench.work.output
    options = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    small = {"num_blocks": 16, "max_batch_tokens": 64} if bench.device.type == "cpu" else {}
    batching = transformers.ContinuousBatchingConfig(**small)  # type: ignore[arg-type]

    def crowd() -> float:
        results = model.generate_batch(
            bench.crowd(), options, batching, progress_bar=False, persistent_manager=True
        ).values()
        if [len(result.generated_tokens) for result in results] != [tokens] * bench.work.streams:
            raise RuntimeError("generate_batch did not finish every request")
        start = min(result.created_time for result in results)
        return float(
            len(results) * tokens / (max(result.lifespan[1] for result in results) - start)
        )

    try:
        return median(crowd)
    finally:
        model.destroy_cached_continuous_batching_manager()


def device_limits(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Bytes per second as the memory's clock and bus allow, and FLOP/s of a large product."""
    on_gpu = device.type == "cuda"
    size, repeats = (8192, 20) if on_gpu else (64, 1)
    x = torch.randn(size, size, device=device, dtype=dtype)

    def flops() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            product = x @ x.T
        product[0, 0].item()  # waits for the device
        return repeats * 2 * size**3 / (time.perf_counter() - start)

    if not on_gpu:
        return float("nan"), median(flops)
    from triton.testing import get_dram_gbps

    return get_dram_gbps(torch.cuda.current_device()) * 1e9, median(flops)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def show(label: str, rate: float, remark: str = "") -> None:
    print(f"  {label:<28}{rate:>10,.1f} tokens/s   {remark}", flush=True)


def report(bench: Bench, most_ranks: int, attention: str) -> None:
    work = bench.work
    bandwidth, flops = device_limits(bench.device, bench.dtype)
    name = torch.cuda.get_device_name() if bench.device.type == "cuda" else "CPU"
    print(f"{name}: {bandwidth / 1e9:,.0f} GB/s rated, {flops / 1e12:,.1f} TFLOP/s measured")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}; {work}")

    one = time_shoal(bench, 1)
    share = one["single"] * bench.bytes_per_step(1) / bandwidth
    show("decode, 1 stream", one["single"], f"{share:.0%} of bandwidth (target 70%)")
    share = one["crowd"] / work.streams * bench.bytes_per_step(work.streams) / bandwidth
    show(f"{work.streams} streams", one["crowd"], f"{share:.0%} of bandwidth, prefill included")
    share = one["prefill"] * bench.flops_per_prompt_token() / flops
    show("prefill", one["prefill"], f"{share:.0%} of FLOP/s")

    for ranks in (count for count in (2, 4, 8) if count <= most_ranks):
        free_memory()
        for key, rate in time_shoal(bench, ranks).items():
            target = " (target 3x)" if (key, ranks) == ("single", 4) else ""
            show(key, rate, f"{rate / one[key]:.2f}x one rank{target}")

    free_memory()
    print(f"transformers, asked for {attention} attention")
    theirs = time_transformers(bench, attention)
    ratio = f"Shoal is {one['crowd'] / theirs:.2f}x (target 1.5x)"
    show(f"generate_batch, {work.streams} streams", theirs, ratio)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--config", type=Path, help="a Llama-family config.json")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--quantization", choices=["int8", "int4", "fp8"])
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "fp8", "int8"])
    parser.add_argument("--max-ranks", type=int, default=min(4, torch.cuda.device_count()))
    parser.add_argument("--attention", default="sdpa", help="transformers' attn_implementation")
    parser.add_argument("--smoke", action="store_true", help="check the script, on the CPU")
    args = parser.parse_args(arguments)
    if not args.smoke and not torch.cuda.is_available():
        parser.exit(1, "no GPU is visible; --smoke tries the script without one\n")
    shape = json.loads(args.config.read_text()) if args.config else TINY if args.smoke else LLAMA_8B
    config = transformers.AutoConfig.for_model(**shape)
    with tempfile.TemporaryDirectory() as folder:
        save_random_checkpoint(Path(folder), config, getattr(torch, args.dtype))
        settings = EngineSettings(
            model=folder,
            device="cpu" if args.smoke else "cuda",
            dtype=args.dtype,
            deterministic=args.deterministic,
            quantization=args.quantization,
            kv_cache_dtype=args.kv_cache_dtype,
        )
        bench = Bench(config, SMOKE if args.smoke else Workload(), settings)
        report(bench, args.max_ranks, args.attention)


if __name__ == "__main__":
    main()
