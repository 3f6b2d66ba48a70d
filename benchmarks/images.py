"""What an image costs its own request, and the stream that runs beside it.

python benchmarks/images.py [--model NAME] [--picture FILE] [--transformers]
"""

import argparse
import random
import threading
import time
from itertools import pairwise
from statistics import median

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from shoal.worker import LLM


def chat_about(picture, question="Describe this picture."):
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def gaps_beside(llm, prompt):
    """Between a running stream's tokens, until the prompt's first step and from then on."""
    stream, times = llm.submit([5, 6], max_new_tokens=4000, ignore_eos=True), []
    deltas = iter(stream)
    next(deltas)
    read, is_over = llm.stats().prompt_tokens, threading.Event()
    handle = llm.submit(prompt, max_new_tokens=1)
    threading.Thread(target=lambda: (handle.result(), is_over.set())).start()
    while not is_over.is_set():
        next(deltas)
        times.append((time.perf_counter(), llm.stats().prompt_tokens > read))
    stream.cancel()
    gaps = [(end - start, has_begun) for (start, _), (end, has_begun) in pairwise(times)]
    return ([gap for gap, has_begun in gaps if has_begun == which] for which in (False, True))


def with_transformers(model, picture, dtype):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(model, backend="pil")
    own = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    text = processor.apply_chat_template(chat_about(picture), add_generation_prompt=True)
    start = time.perf_counter()
    own.generate(**processor(picture, text, return_tensors="pt"), max_new_tokens=1)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--picture", default=get_sample_data("grace_hopper.jpg", asfileobj=False))
    parser.add_argument("--transformers", action="store_true", help="time it too, in float32")
    arguments = parser.parse_args()
    picture = Image.open(arguments.picture)
    with LLM(arguments.model, speculation="off") as llm:

        def first_token(name, chat):
            start = time.perf_counter()
            count = len(llm.submit(chat, max_new_tokens=1).result().prompt_ids)
            print(f"{name}: {time.perf_counter() - start:.2f} s for {count} tokens")

        first_token("a new image", chat_about(picture))
        first_token("its blocks cached", chat_about(picture, "Who is it?"))
        system = [{"role": "system", "content": "Be brief."}]
        first_token("its features cached", system + chat_about(picture))
        _, of_text = gaps_beside(llm, random.Random(0).choices(range(100, 1000), k=1536))
        encoding, _ = gaps_beside(llm, chat_about(picture.rotate(180)))
        print(f"gaps beside a text's prefill: {1000 * max(of_text):.0f} ms at most")
        print(
            f"gaps beside encoding: {1000 * median(encoding):.0f} ms at the median, "
            f"{1000 * max(encoding):.0f} ms at most, {sum(encoding):.1f} s in all"
        )
    if arguments.transformers:
        print(f"transformers: {with_transformers(arguments.model, picture, torch.float32):.2f} s")


if __name__ == "__main__":
    main()
