"""A dense model, a mixture and a hybrid, against a GPU's limits and against vLLM.

    python -m benchmarks.gpu                                   # each in bfloat16 and in FP8
    python -m benchmarks.gpu --models dense --quantization none --ranks 1 4
    python -m benchmarks.gpu --results gpu.json --pieces 1     # one more piece each time
    python -m benchmarks.gpu --config config.json --vllm-python other/bin/python
    python -m benchmarks.gpu --smoke      # tiny models on the CPU, whose figures mean nothing

A piece is one engine on one model, with one quantization and one number of ranks. Each runs in a
process of its own. Random weights are written to a temporary folder, 31 GB at most.
"""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import groupby, product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks import gpu_engines
from benchmarks.tiny_configs import tiny_config
from shoal.engine.settings import EngineSettings
from shoal.worker.doctor.limits import DeviceLimits, LeastWork, measure_limits, rate_lines
from shoal.worker.doctor.machine import describe_machine
from shoal.worker.doctor.random_checkpoint import save_random_checkpoint
from shoal.worker.doctor.rates import TokenRates, TrialLoad, measure_rates
from shoal.worker.doctor.scratch import scratch_folder

SHAPES: dict[str, dict[str, Any]] = {
    "dense": {  # Llama 3.1 8B
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    "mixture": {  # Qwen3-30B-A3B, with half of its layers
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "hybrid": {"model_type": "qwen3_5_text"},  # its defaults are those of Qwen3.5-9B
}
SMOKE = TrialLoad(prompt=8, output=4, streams=3, long_prompt=32, long_prompts=2)
BANDWIDTH_TARGET = 0.85


class Piece(NamedTuple):
    model: str
    quantization: str
    ranks: int
    engine: str


def configs_of(args: argparse.Namespace) -> dict[str, PreTrainedConfig]:
    if args.config:
        configs = {str(args.config): AutoConfig.for_model(**json.loads(args.config.read_text()))}
    elif args.smoke:
        configs = {name: tiny_config(SHAPES[name]["model_type"]) for name in args.models}
    else:
        configs = {name: AutoConfig.for_model(**SHAPES[name]) for name in args.models}
    for config in configs.values():  # vLLM goes by this
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    return configs


def pieces_of(args: argparse.Namespace, models: list[str]) -> list[Piece]:
    """transformers runs on one GPU and does not round."""
    pieces = map(Piece._make, product(models, args.quantization, args.ranks, args.engines))
    return [p for p in pieces if p.engine != "transformers" or p[1:3] == ("none", 1)]


def key_of(piece: Piece, args: argparse.Namespace) -> str:
    """All that makes figures comparable, so that one file of results can serve many runs."""
    weights = args.dtype if piece.quantization == "none" else f"{piece.quantization}, {args.dtype}"
    options = [f"{args.kv_cache_dtype} KV"] * (args.kv_cache_dtype != "auto")
    options += ["deterministic"] * (args.deterministic and piece.engine == "shoal")
    options += [args.attention] * (piece.engine == "transformers") + ["smoke"] * args.smoke
    return ", ".join(
        [f"{piece.engine}: {piece.model}", weights, *options, f"{piece.ranks} rank(s)"]
    )


def settings_of(piece: Piece, args: argparse.Namespace, folder: str) -> EngineSettings:
    return EngineSettings(
        model=folder,
        device=args.device,
        dtype=args.dtype,
        deterministic=args.deterministic,
        quantization=None if piece.quantization == "none" else piece.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
        tensor_parallel=piece.ranks,
        max_model_len=2 * args.load.longest,
        speculation="off",
    )


def time_piece(piece: Piece, args: argparse.Namespace, folder: str, vocab_size: int) -> TokenRates:
    open_engine = {
        "shoal": gpu_engines.shoal,
        "vllm": partial(gpu_engines.vllm, python=args.vllm_python),
        "transformers": partial(gpu_engines.generate_batch, attention=args.attention),
    }[piece.engine]
    with open_engine(settings_of(piece, args, folder)) as timer:
        return measure_rates(timer, args.load, vocab_size, args.seconds)


def apart(args: argparse.Namespace, function: Any, *arguments: Any) -> Any:
    """A process gives all of its GPU's memory back only when it ends."""
    if args.smoke:
        return function(*arguments)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def time_pieces(
    pieces: list[Piece],
    configs: dict[str, PreTrainedConfig],
    args: argparse.Namespace,
    results: dict[str, Any],
) -> None:
    """A piece that fails leaves its reason in `results`, and the others go on."""
    for model, group in groupby(pieces, lambda piece: piece.model):
        config, own = configs[model], list(group)
        with scratch_folder() as folder:
            config.save_pretrained(folder)
            if any(piece.engine == "shoal" for piece in own):
                save_random_checkpoint(Path(folder), config, getattr(torch, args.dtype))
            for piece in own:
                print(f"Timing {(key := key_of(piece, args))}", flush=True)
                try:
                    results[key] = apart(args, time_piece, piece, args, folder, config.vocab_size)
                except Exception as error:
                    results[key] = f"failed: {error!r}"
                if args.results:
                    args.results.write_text(json.dumps(results, indent=1))


def remarks_on(piece: Piece, share: float, rates: dict[Piece, TokenRates]) -> list[str]:
    """One for each of Shoal's three figures."""
    remarks: list[list[str]] = [[], [], []]
    if piece.ranks == 1:
        remarks[0].append(_target(f"{BANDWIDTH_TARGET:.0%}", share >= BANDWIDTH_TARGET))
    others = {
        "one rank": piece._replace(ranks=1),
        "transformers": piece._replace(engine="transformers"),
        "vLLM": piece._replace(engine="vllm"),
    }
    for name, other in others.items():
        if other != piece and other in rates:
            for own, ours, theirs in zip(remarks, rates[piece], rates[other], strict=True):
                own.append(f"{ours / theirs:.2f}x {name}")
    if theirs := rates.get(others["vLLM"]):
        remarks[1].append(_target("1x", rates[piece].crowd >= theirs.crowd))
    return ["".join(f"; {remark}" for remark in own) for own in remarks]


def _target(target: str, is_met: bool) -> str:
    return f"target {target} {'met' if is_met else 'MISSED'}"


def report(
    pieces: list[Piece],
    configs: dict[str, PreTrainedConfig],
    args: argparse.Namespace,
    results: dict[str, Any],
) -> None:
    limits = apart(args, measure_limits, torch.device(args.device), getattr(torch, args.dtype))
    print(f"\nOne device: {limits}. {args.load}")
    outcomes = {piece: results.get(key_of(piece, args), "not run yet") for piece in pieces}
    rates = {p: TokenRates(*each) for p, each in outcomes.items() if not isinstance(each, str)}
    for piece, outcome in outcomes.items():
        print(key_of(piece, args))
        if piece not in rates:
            print(f"  {outcome}")
            continue
        work = LeastWork(configs[piece.model], settings_of(piece, args, piece.model))
        of_all = DeviceLimits(*(piece.ranks * limit for limit in limits))
        shares = work.shares(rates[piece], args.load, of_all)
        remarks = remarks_on(piece, shares[0], rates) if piece.engine == "shoal" else [""] * 3
        for line, remark in zip(rate_lines(rates[piece], args.load, shares), remarks, strict=True):
            print(f"  {line}{remark}")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, several = parser.add_argument, partial(parser.add_argument, nargs="+")
    several("--models", choices=list(SHAPES), default=list(SHAPES))
    add("--config", type=Path, help="a config.json, in place of the three models")
    several("--quantization", choices=["none", "fp8", "int8", "int4"], default=["none", "fp8"])
    several("--ranks", type=int, help="default: 1, and 2 and 4 if there are as many GPUs")
    several("--engines", choices=["shoal", "vllm", "transformers"], help="default: the first two")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    add("--deterministic", action="store_true")
    add("--kv-cache-dtype", default="auto", choices=["auto", "fp8", "int8"])
    add("--vllm-python", help="the Python that has vLLM, if it is not this one")
    add("--attention", help="time transformers too, with this attn_implementation")
    add("--seconds", type=float, default=45, help="of timing, for each piece")
    add("--results", type=Path, help="a JSON file that keeps figures; its pieces do not run again")
    add("--pieces", type=int, help="run at most so many")
    add("--smoke", action="store_true", help="check the script, on the CPU")
    args = parser.parse_args(arguments)
    if not args.smoke and not torch.cuda.is_available():
        parser.exit(1, "no GPU is visible; --smoke tries the script without one\n")
    args.device, args.load = ("cpu", SMOKE) if args.smoke else ("cuda", TrialLoad())
    args.seconds *= not args.smoke
    args.ranks = args.ranks or [n for n in (1, 2, 4) if n <= max(torch.cuda.device_count(), 1)]
    has_vllm = bool(args.vllm_python or find_spec("vllm"))
    usual = ["shoal", *["vllm"] * has_vllm, *["transformers"] * bool(args.attention)]
    args.engines, args.attention = args.engines or usual, args.attention or "sdpa"
    args.vllm_python = args.vllm_python or sys.executable
    return args


def main(arguments: list[str] | None = None) -> int:
    args = parse(arguments)
    print(*describe_machine(), sep="\n")
    configs = configs_of(args)
    pieces = pieces_of(args, list(configs))
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    waiting = [piece for piece in pieces if key_of(piece, args) not in results]
    time_pieces(waiting[: args.pieces], configs, args, results)
    report(pieces, configs, args, results)
    return any(isinstance(results.get(key_of(piece, args)), str) for piece in pieces)


if __name__ == "__main__":
    sys.exit(main())
