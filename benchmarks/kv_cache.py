"""What `kv_cache_dtype` costs in quality on any text, and in the time of CPU attention.

    python -m benchmarks.kv_cache [--text FILE] [--model NAME] [--tokens 2048]

The text is scored in separate pieces of 1,024 tokens. Without one, only attention is timed.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from shoal.worker.formats.kv import KvFormat
from shoal.worker.kernels import load_kernels
from shoal.worker.kernels.operands import AttentionSpec
from tests.worker.driver import Driver
from tests.worker.kernels.cases import Pages, ints
from tests.worker.threads import ThreadRanks

KINDS = ("auto", "int8", "fp8")
PIECE = 1024
# Sequences, their length, and the tokens that each computes.
STEPS = {
    "decode, 1 x 1k": (1, 1024, 1),
    "decode, 64 x 2k": (64, 2048, 1),
    "prefill": (1, 2048, 256),
}


def report_quality(model: str, text: str, limit: int) -> None:
    ids = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)[:limit]
    pieces = [ids[start : start + PIECE] for start in range(0, len(ids) - 1, PIECE)]
    targets, exact = torch.tensor([token for piece in pieces for token in piece[1:]]), None
    for kind in KINDS:
        runner = ThreadRanks(model, dtype="bfloat16", block_size=16, kv_cache_dtype=kind)
        logits = [Driver(runner, [piece]).logits(chunk=128, tail=0)[0][:-1] for piece in pieces]
        scores = torch.cat(logits).log_softmax(1)
        exact = scores if exact is None else exact
        divergence = F.kl_div(scores, exact, reduction="batchmean", log_target=True)
        print(f"{kind}: perplexity {F.nll_loss(scores, targets).exp():.3f}, KL {divergence:.5f}")


def attention_seconds(sequences: int, length: int, tokens: int) -> dict[str, float]:
    """The least of many turns, on one thread, for one layer of SmolLM2-135M."""
    kernels = load_kernels(torch.device("cpu"), torch.bfloat16, threads=1)
    pages, spec = Pages([length] * sequences, 16), AttentionSpec(ints(range(9)) // 3, 64, 0.125)
    caches = {kind: pages.cache(3, 64, KvFormat.named(kind, kernels.dtype).dtype) for kind in KINDS}
    for index in range(sequences):
        slots, new = pages.batch({index: range(length)}).slots, torch.randn(2, length, 3, 64)
        for cache in caches.values():
            kernels.write_kv(*new, cache, slots)
    batch = pages.batch(dict.fromkeys(range(sequences), range(length - tokens, length)))
    queries, times = torch.randn(sequences * tokens, 9, 64), {kind: [] for kind in KINDS}
    for _ in range(30):
        for kind, cache in caches.items():
            start = time.thread_time()
            kernels.attend(queries, cache, spec, batch)
            times[kind].append(time.thread_time() - start)
    return {kind: min(each) for kind, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name, step in STEPS.items():
        times = attention_seconds(*step).items()
        print(f"{name}:", ", ".join(f"{kind} {1e3 * seconds:.3f} ms" for kind, seconds in times))
    if args.text:
        report_quality(args.model, args.text.read_text(encoding="utf-8"), args.tokens)


if __name__ == "__main__":
    main()
