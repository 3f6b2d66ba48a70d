"""The first token after a long prefix: computed, or restored from host memory or from disk.

    python -m benchmarks.tiers [--model NAME] [--tokens 4000]

The disk's files are dropped from the page cache first.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from shoal.worker import LLM


def first_token(llm: LLM, prompt: list[int]) -> str:
    began = time.perf_counter()
    result = llm.submit(prompt, max_new_tokens=1).result()
    return f"{time.perf_counter() - began:.3f} s, with {result.cached_tokens} tokens cached"


def forget_pages(folder: str) -> None:
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    args = parser.parse_args()
    rng = random.Random(0)
    prefix, other = (rng.choices(range(100, 20000), k=args.tokens) for _ in range(2))
    settings = {"num_blocks": args.tokens // 16 + 4, "max_model_len": args.tokens + 48}
    with tempfile.TemporaryDirectory() as folder:
        disk = {"disk": "8GiB", "path": folder}
        with LLM(args.model, kv_offload={"memory": "2GiB"} | disk, **settings) as llm:
            first_token(llm, other[:8])
            print("computed:   ", first_token(llm, [*prefix, 1]))
            first_token(llm, other)
            print("host memory:", first_token(llm, [*prefix, 2]))
        forget_pages(folder)
        with LLM(args.model, kv_offload=disk, **settings) as llm:
            first_token(llm, other[:8])
            print("disk:       ", first_token(llm, [*prefix, 3]))


if __name__ == "__main__":
    main()
