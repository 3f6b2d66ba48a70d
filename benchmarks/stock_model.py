"""A model on the stock path against transformers' `generate()` and `generate_batch`.

    python -m benchmarks.stock_model [MODEL] [--requests 32] [--rounds 3] [--dtype float32]

All requests are there at the start. Prompts have 16 to 256 tokens and answers 16 to 128, greedy
and with no early stop. Only the tokens that were asked for count. Each round has fresh prompts, so
that no prefix cache helps. `generate()` takes them as one padded batch. `generate_batch` is tried
with several limits on running requests, and credited with its best.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from shoal.worker import LLM

Requests = list[tuple[list[int], int]]  # prompts, each with the length of its answer
Serve = Callable[[Requests], None]
PAGE = 32


def make_requests(count: int, vocab_size: int, seed: int) -> Requests:
    lengths, tokens = random.Random(0), random.Random(seed)
    return [
        (tokens.choices(range(1, vocab_size), k=lengths.randint(16, 256)), lengths.randint(16, 128))
        for _ in range(count)
    ]


def shoal(llm: LLM, requests: Requests) -> None:
    handles = [llm.submit(ids, max_new_tokens=new, ignore_eos=True) for ids, new in requests]
    assert [len(handle.result().token_ids) for handle in handles] == [new for _, new in requests]


def padded(model: Any, requests: Requests) -> None:
    prompts, lengths = zip(*requests, strict=True)
    width, new = max(map(len, prompts)), max(lengths)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    options = {"max_new_tokens": new, "eos_token_id": None, "pad_token_id": 0}
    output = model.generate(ids, attention_mask=(ids > 0).long(), do_sample=False, **options)
    assert output.shape[1] == width + new


@contextmanager
def continuous(model: Any, running: int, count: int) -> Iterator[Serve]:
    """The manager behind `generate_batch`, kept warm, as only it takes a length per request."""
    config = ContinuousBatchingConfig(
        page_size=PAGE,
        num_blocks=count * (384 // PAGE + 1),
        max_batch_tokens=512,
        max_requests_per_batch=running,
        safety_margin=0.0,
        auto_switch_to_flash=False,
    )
    generation = GenerationConfig(do_sample=False, max_new_tokens=128, eos_token_id=-1)
    with model.continuous_batching_context_manager(
        generation_config=generation, continuous_batching_config=config
    ) as manager:

        def serve(requests: Requests) -> None:
            for ids, new in requests:
                manager.add_request(ids, max_new_tokens=new)
            made = sum(len(manager.get_result(timeout=600).generated_tokens) for _ in requests)
            assert made == sum(new for _, new in requests)

        try:
            yield serve
        except BaseException:
            manager.stop(hard_stop=True)  # or leaving would wait for every request
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).eval()
    count, rates = arguments.requests, defaultdict(list)

    def measure(name: str, serve: Serve, seed: int) -> None:
        requests = make_requests(count, model.config.vocab_size, seed)
        serve([([1, 2, 3], 2)])
        start = time.perf_counter()
        serve(requests)
        rates[name].append(sum(new for _, new in requests) / (time.perf_counter() - start))
        print(f"round {seed + 1}: {name}: {rates[name][-1]:.0f} tokens/s", flush=True)

    with LLM(arguments.model, dtype=arguments.dtype, device="cpu") as llm:
        for seed in range(arguments.rounds):
            measure("Shoal", partial(shoal, llm), seed)
            with torch.inference_mode():
                measure("generate()", partial(padded, model), seed)
                for size in (count, max(count // 2, 1), max(count // 4, 1)):
                    with continuous(model, size, count) as serve:
                        measure(f"generate_batch, {size} at once", serve, seed)

    medians = {name: statistics.median(values) for name, values in sorted(rates.items())}
    for name, rate in medians.items():
        print(f"{name:28} {rate:7.0f} tokens/s")
    print(
        f"Shoal is {medians.pop('Shoal') / max(medians.values()):.2f} times the best of the others"
    )


if __name__ == "__main__":
    main()
