"""vLLM's side of `benchmarks.gpu`. It imports nothing of Shoal, so any environment can run it.

The argument holds the keywords of `vllm.LLM`. Each line of input is a list of prompts and a number
of tokens, and each line of output the seconds that they took.
"""

import json
import os
import sys
import time


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output
    import vllm

    llm = vllm.LLM(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        options = vllm.SamplingParams(
            max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False
        )
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], options, use_tqdm=False)
        print(time.perf_counter() - start, file=answers)


if __name__ == "__main__":
    main()
