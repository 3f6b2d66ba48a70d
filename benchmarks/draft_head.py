"""What a draft head costs: `python -m benchmarks.draft_head`.

The model has Qwen3.5-0.8B's shape and random weights, so its head is never right, and this shows
the cost alone. It runs on one thread and counts CPU time, which a busy host disturbs less.
"""

import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from shoal.worker import LLM
from shoal.worker.doctor.random_checkpoint import save_random_checkpoint

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
WORKLOADS = {"decode": (2, 20, 14), "prefill": (256, 1, 4)}  # tokens of prompt and reply; rounds


def add_head(folder: Path) -> None:
    """Its layer is a copy of the model's last."""
    index, hidden = folder / "model.safetensors.index.json", SHAPE["hidden_size"]
    files = json.loads(index.read_text())["weight_map"]
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head = {f"mtp.{name}.weight": torch.zeros(hidden) for name in norms}
    head["mtp.fc.weight"] = 0.02 * torch.randn(hidden, 2 * hidden)
    for name, file in files.items():
        if rest := name.partition(f".layers.{SHAPE['num_hidden_layers'] - 1}.")[2]:
            head[f"mtp.layers.0.{rest}"] = load_file(folder / file)[name]
    save_file(head, folder / "head.safetensors")
    index.write_text(json.dumps({"weight_map": files | dict.fromkeys(head, "head.safetensors")}))


def timed(call: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def wrapper(*arguments: Any) -> Any:
        start = time.process_time()
        result = call(*arguments)
        times.append(time.process_time() - start)
        return result

    return wrapper


def compare(name: str, off: LLM, auto: LLM, passes: dict[str, list[float]]) -> None:
    (prompt_len, reply_len, rounds), ratios = WORKLOADS[name], []
    for seed in range(rounds):
        prompt, seconds = random.Random(seed).choices(range(1000), k=prompt_len), {}
        for llm in (auto, off) if seed % 2 else (off, auto):
            start = time.process_time()
            llm.submit(prompt, max_new_tokens=reply_len, do_sample=True, seed=seed).result()
            seconds[llm] = time.process_time() - start
        ratios.append(seconds[auto] / seconds[off])
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{name}: auto takes {statistics.median(ratios):.3f} of off's time (rounds: {spread})")
    for method, times in passes.items():
        if times:
            print(
                f"  {method}: {len(times)} calls, median {1000 * statistics.median(times):.2f} ms"
            )
        times.clear()


def main() -> None:
    settings = {"dtype": "bfloat16", "threads": 1, "num_blocks": 2048, "prefix_caching": False}
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("qwen3_5_text", **SHAPE)
        save_random_checkpoint(Path(folder), config, torch.bfloat16)
        add_head(Path(folder))
        with LLM(folder, speculation="off", **settings) as off, LLM(folder, **settings) as auto:
            ranks, passes = auto._engine.running.ranks, defaultdict[str, list[float]](list)
            for llm in (off, auto):
                llm.submit([1] * 256, max_new_tokens=1).result()
            for method in ("run", "store_for_head", "draft_with_head"):
                setattr(ranks, method, timed(getattr(ranks, method), passes[method]))
            plain = off._engine.running.ranks
            setattr(plain, "run", timed(plain.run, passes["run, with no head"]))  # noqa: B010
            for name in WORKLOADS:
                compare(name, off, auto, passes)
            stats = auto.stats()
            print(f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were kept")


if __name__ == "__main__":
    main()
