"""One name for each tensor of a decoder, whatever an adapter or a checkpoint calls it."""

import re
from functools import lru_cache

# What a decoder lies within depends on the class that was trained, and on transformers' version.
_OUTER = re.compile(r"^((model|language_model|text_model|llm|thinker|backbone)\.)+")
_NUMBERED = re.compile(r"(?<=\d\.)w[123](?=\.weight$)")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_LAYER = re.compile(r"\D*\d+\.")


@lru_cache(4096)
def plain_name(name: str) -> str:
    name = _OUTER.sub("", name).replace(".block_sparse_moe.", ".mlp.")
    return _NUMBERED.sub(lambda found: _PROJECTIONS[found[0]], name)


def layer_of(name: str) -> str:
    """No site joins tensors of two layers."""
    return found[0] if (found := _LAYER.match(name)) else ""
