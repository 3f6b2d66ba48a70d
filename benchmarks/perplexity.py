"""What int8 weights cost in perplexity, on any text.

    python -m benchmarks.perplexity TEXT_FILE [--model NAME] [--tokens 16384] [--tensor-parallel 1]

The text is scored in separate pieces of 1,024 tokens. Any public-domain book will do.
"""

import argparse
import math
import statistics
from pathlib import Path

from shoal.worker import LLM

PIECE = 1024


def perplexity(llm: LLM, text: str, limit: int) -> float:
    ids = llm.tokenizer.encode(text, verbose=False)[:limit]
    handles = [
        llm.submit(ids[start : start + PIECE], max_new_tokens=0, prompt_logprobs=0)
        for start in range(0, len(ids) - 1, PIECE)
    ]
    scored = [token for handle in handles for token in handle.result().prompt_logprobs or ()]
    return math.exp(-statistics.fmean(token.logprob for token in scored if token))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    args = parser.parse_args()
    text, results = args.text.read_text(encoding="utf-8"), []
    for quantization in None, "int8":
        settings = {"quantization": quantization, "tensor_parallel": args.tensor_parallel}
        with LLM(args.model, dtype="bfloat16", **settings) as llm:
            results.append(perplexity(llm, text, args.tokens))
    whole, rounded = results
    print(f"bfloat16 {whole:.3f}, int8 {rounded:.3f} ({rounded / whole - 1:+.2%})")


if __name__ == "__main__":
    main()
