"""transformers' token healing: each prompt's last token may become one that extends it."""

from typing import Any

import torch

from shoal.engine.decoding.generation import Hooks
from shoal.engine.errors import InvalidRequest
from shoal.engine.inputs import Adapter
from shoal.engine.options.model import Options
from shoal.worker.llm.generate.inputs import Padded
from shoal.worker.llm.local_engine import LocalEngine

_EXTENSION_BIAS = 10.0
_ORIGINAL_BIAS = 11.0  # slightly more, so that a token is not replaced on a whim


def heal(
    engine: LocalEngine, prompts: Padded, tokenizer: Any, pad_token_id: int, adapter: Adapter | None
) -> Padded:
    vocabulary, vocab_size = engine.running.loop.factory.vocabulary, engine.running.ranks.vocab_size
    if tokenizer is None or vocabulary is None:
        raise InvalidRequest("token_healing needs a tokenizer, and this checkpoint has none")
    texts = [tokenizer.decode(row, skip_special_tokens=True).strip() for row in prompts.attended()]
    rows: list[list[int]] = tokenizer(texts)["input_ids"]
    handles, hooks = [], Hooks(adapter=adapter, wants_text=False)
    for row in rows:
        extensions = [i for i in vocabulary.extensions(row[-1]) if i < vocab_size] if row else []
        if len(row) > 1 and len(extensions) > 1:
            bias = dict.fromkeys(extensions, _EXTENSION_BIAS) | {row[-1]: _ORIGINAL_BIAS}
            options = Options(max_new_tokens=1, logit_bias=bias)
            handles.append((row, engine.start(row[:-1], options, hooks)))
    for row, handle in handles:
        row[-1:] = handle.result().token_ids
    width = max(map(len, rows))
    ids = [[pad_token_id] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return Padded.of("input_ids", torch.tensor(ids, device=prompts.ids.device), mask)
