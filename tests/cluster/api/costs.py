"""Takes options and limits to their largest legal sizes, through HTTP to a real engine.

    python -m tests.cluster.api.costs FOLDER SEED PAIRS

It is a process of its own, so that its memory can be capped and its CPU time counted.
"""

import json
import random
import re
import resource
import sys
import time
from pathlib import Path

import psutil

from shoal.cluster.api.settings import Limits
from shoal.engine.settings import EngineSettings
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import Fronts, wait_for
from tests.models import save_tiny_model

VOCABULARY, CONTEXT, HEADROOM = 32768, 2048, 2**30
LIMITS = Limits()
ITEMS = LIMITS.max_option_items


def ids(count):
    return [300 + number % (VOCABULARY - 300) for number in range(count)]


def chain(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def chat(*messages):
    return {"prompt": None, "messages": [{"role": "user", "content": "a"}, *messages]}


def call(arguments):
    function = {"name": "f", "arguments": json.dumps({"a": arguments})}
    return {"role": "assistant", "tool_calls": [{"function": function}]}


def tools(count):
    listed = [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]
    return chat() | {"tools": listed, "tool_choice": "required"}


# Each has its largest size, and the fields for a size.
SIZED = {
    "max_tokens": (500, lambda n: {"max_tokens": n}),
    "prompt": (CONTEXT - 500, lambda n: {"prompt": ids(n)}),
    "prompts": (LIMITS.max_prompts, lambda n: {"prompt": ["a"] * n}),
    "long text": (LIMITS.max_prompt_chars, lambda n: {"prompt": "é" * n}),
    "truncated text": (
        LIMITS.max_prompt_chars,
        lambda n: {"prompt": "a b" * (n // 3), "truncate_prompt_tokens": 9},
    ),
    "negative_prompt": (
        LIMITS.max_prompt_chars,
        lambda n: {"negative_prompt": "a" * n, "guidance_scale": 2},
    ),
    "messages": (LIMITS.max_messages - 1, lambda n: chat(*chat()["messages"] * n)),
    "past arguments": (12_000_000, lambda n: chat(call("a" * n))),
    "marks": (LIMITS.max_prompt_chars - 9, lambda n: chat({"role": "user", "content": "<" * n})),
    "tools": (LIMITS.max_tools, tools),
    "n": (LIMITS.max_choices, lambda n: {"n": n}),
    "num_beams": (LIMITS.max_beams, lambda n: {"num_beams": n}),
    "logprobs": (LIMITS.max_logprobs, lambda n: {"logprobs": n}),
    "prompt_logprobs": (LIMITS.max_logprobs, lambda n: {"prompt_logprobs": n}),
    "top_k": (2**31 - 1, lambda n: {"top_k": n}),
    "repetition_penalty": (10, lambda n: {"repetition_penalty": n + 1, "frequency_penalty": 1}),
    "logit_bias": (VOCABULARY - 300, lambda n: {"logit_bias": dict.fromkeys(ids(n), -1)}),
    "sequence_bias": (
        ITEMS // 6,
        lambda n: {"sequence_bias": [[[i % 9, t], 1] for i, t in enumerate(ids(n))]},
    ),
    "bad_words_ids": (
        ITEMS // 3,
        lambda n: {"bad_words_ids": [[i % 99, t] for i, t in enumerate(ids(n))]},
    ),
    "bad_words": (LIMITS.max_bad_words, lambda n: {"bad_words": [f"w{i}" for i in range(n)]}),
    "eos_token_id": (ITEMS, lambda n: {"eos_token_id": ids(n)}),
    "stop_token_ids": (ITEMS, lambda n: {"stop_token_ids": [299] * n}),
    "allowed_token_ids": (ITEMS, lambda n: {"allowed_token_ids": ids(n)}),
    "suppress_tokens": (ITEMS, lambda n: {"suppress_tokens": ids(n)}),
    "begin_suppress_tokens": (ITEMS, lambda n: {"begin_suppress_tokens": ids(n)}),
    "forced_eos_token_id": (ITEMS, lambda n: {"forced_eos_token_id": ids(n)}),
    "negative_prompt_ids": (
        CONTEXT - 500,
        lambda n: {"negative_prompt_ids": ids(n), "guidance_scale": 2},
    ),
    "no_repeat_ngram_size": (256, lambda n: {"no_repeat_ngram_size": n}),
    "encoder_no_repeat_ngram_size": (256, lambda n: {"encoder_no_repeat_ngram_size": n}),
    "prompt_lookup_num_tokens": (2**31 - 1, lambda n: {"prompt_lookup_num_tokens": n}),
    "watermarking_config": (
        64,
        lambda n: {"watermarking_config": {"ngram_len": 5, "keys": ids(n)}},
    ),
    "stop_strings": (
        LIMITS.max_stop_length - 2,
        lambda n: {"stop": [f"{'a' * n}{i}" for i in range(LIMITS.max_stop_strings)]},
    ),
    "stop_regex": (1000, lambda n: {"stop_regex": f".{{{n}}}" * 4 + "\x01"}),
    "choice": (50_000, lambda n: {"guided_choice": [f"label {i}" for i in range(n)]}),
    "regex": (100_000, lambda n: {"guided_regex": "(a|bc)" * n}),
    "definitions": (20_000, lambda n: {"guided_json": chain(n)}),
    "properties": (
        3000,
        lambda n: {
            "guided_json": {"type": "object", "properties": {f"p{i}": {} for i in range(n)}}
        },
    ),
}
# The pairs that multiply each other's work. Others are drawn.
PAIRS = [
    ("n", "logit_bias"),
    ("n", "logprobs"),
    ("n", "bad_words_ids"),
    ("bad_words_ids", "eos_token_id"),
    ("stop_token_ids", "choice"),
    ("max_tokens", "stop_regex"),
    ("prompt", "prompt_logprobs"),
]


def cost(fronts, names, smaller=None):
    """The status and CPU seconds of a call, with one of its parts a tenth of its largest size."""
    body = {"prompt": "a", "max_tokens": 4, "ignore_eos": True, "seed": 1}
    for name in names:
        largest, fields = SIZED[name]
        body |= fields(largest // 10 if name == smaller else largest)
    path = "/v1/chat/completions" if body["prompt"] is None else "/v1/completions"
    content, began = json.dumps(body, ensure_ascii=False).encode(), time.process_time()
    status = fronts.http.post(path, content=content, timeout=300).status_code
    wait_for(lambda: fronts.backend.at_rest, 300)
    return status, time.process_time() - began


def peak_resident():
    """getrusage's figure would include the parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(folder, seed, num_pairs):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 24, "num_hidden_layers": 1}
    save_tiny_model(Path(folder), **sizes)
    backend = EngineBackend(EngineSettings(model=folder, threads=1, num_blocks=2048))
    fronts = Fronts(backend, folder)
    fronts.complete(prompt="a", guided_regex="a")
    process = psutil.Process()
    # Threads' stacks count against the cap, so it is loose. What is resident is checked too.
    resource.setrlimit(resource.RLIMIT_DATA, (process.memory_info().data + 2 * HEADROOM,) * 2)
    resident = process.memory_info().rss
    # These multiply the model's own work, and so only take long together.
    wide = {"max_tokens", "prompts", "n", "num_beams", "watermarking_config", "properties"}
    dice, drawn = random.Random(int(seed)), []
    while len(drawn) < int(num_pairs):
        if len(wide & {*(pair := dice.sample(list(SIZED), 2))}) < 2:
            drawn.append(tuple(pair))
    for names in [*((name,) for name in SIZED), *PAIRS, *drawn]:
        small, large = cost(fronts, names, smaller=names[0]), cost(fronts, names)
        grown = peak_resident() - resident
        print(
            json.dumps({"names": names, "small": small, "large": large, "grown": grown}), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
