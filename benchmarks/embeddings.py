"""Texts per second on mixed lengths: `LLM.embed` or `LLM.rerank` beside sentence-transformers.

Both tokenize, and both use every core. The peer sorts by length, and is given its fastest batch
size. They take turns, so that a machine whose speed drifts slows both.
"""

import argparse
import random
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from shoal.engine.pooling.recipe import recipe_of
from shoal.worker import LLM

QUERY = "how do I catch an exception and raise another one"


def mixed_texts(count: int) -> list[str]:
    """Runs of Python's manual. Half have under 30 words, as queries do, and a tenth over 100."""
    draw = random.Random(0)
    words = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    lengths = [min(max(round(draw.lognormvariate(3.4, 0.95)), 3), 400) for _ in range(count)]
    starts = [draw.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def seconds(work) -> float:
    time.sleep(0.2)  # the other side's threads spin for a while after their work
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--per-call", type=int, help="texts in one call; by default all of them")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 8, 16, 32, 64, 128])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quantization", help="of Shoal alone")
    args = parser.parse_args()
    texts, size = mixed_texts(args.texts), args.per_call or args.texts
    calls = [texts[start : start + size] for start in range(0, len(texts), size)]

    llm = LLM(args.model, quantization=args.quantization, prefix_caching=False)
    reranks = recipe_of(llm.config).task == "rerank"
    kind = CrossEncoder if reranks else SentenceTransformer
    peer = kind(args.model, device=str(llm.device), model_kwargs={"dtype": llm.dtype})

    def ours(some: list[str]) -> np.ndarray:
        if not reranks:
            return llm.embed(some, truncate=True)
        ranked = sorted(llm.rerank(QUERY, some, truncate=True), key=lambda each: each.index)
        return np.array([each.relevance_score for each in ranked])

    def theirs(some: list[str], batch_size: int) -> np.ndarray:
        if reranks:
            return peer.predict([(QUERY, text) for text in some], batch_size=batch_size)
        return peer.encode(some, batch_size=batch_size)

    def time_peer(batch_size: int) -> float:
        return seconds(lambda: [theirs(some, batch_size) for some in calls])

    difference = np.abs(ours(texts[:64]) - theirs(texts[:64], 16)).max()
    print(f"{llm.kernels}, {torch.get_num_threads()} threads; results differ by {difference:.1e}")
    by_size = {batch_size: time_peer(batch_size) for batch_size in args.batch_sizes}
    for batch_size, taken in by_size.items():
        print(f"sentence-transformers, batch_size {batch_size}: {len(texts) / taken:.1f} texts/s")
    best, before = min(by_size, key=by_size.get), llm.stats().prompt_tokens
    rounds = [
        (seconds(lambda: [ours(some) for some in calls]), time_peer(best))
        for _ in range(args.rounds)
    ]
    length = (llm.stats().prompt_tokens - before) / args.rounds / len(texts)
    own, other = (len(texts) / statistics.median(each) for each in zip(*rounds, strict=True))
    ratios = ", ".join(f"{peers / shoals:.2f}" for shoals, peers in rounds)
    print(f"{length:.0f} tokens a text. Shoal {own:.1f} texts/s, and the peer {other:.1f}")
    print(f"at batch_size {best}: {own / other:.2f}x ({ratios})")


if __name__ == "__main__":
    main()
