"""What a checkpoint's generation config means for served requests, `submit` and `generate_batch`.

`generate()` takes none of this: it reads the config as transformers does.
"""

from collections.abc import Mapping
from typing import Any

from shoal.engine.options.model import Options

# transformers once wrote its own default length into every config. A zero would empty each reply.
_NOT_MEANT = {"max_length": (20, 0), "max_new_tokens": (0,), "max_time": (0,)}


def without_stale_limits(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in saved.items() if value not in _NOT_MEANT.get(name, ())}


def with_tokenizers_eos(options: Options, tokenizer: Any, vocab_size: int) -> Options:
    """A chat model ends its turn with the tokenizer's EOS, which its config may not list."""
    eos, listed = getattr(tokenizer, "eos_token_id", None), options.eos_token_id or []
    if eos is None or eos >= vocab_size or eos in listed:
        return options
    return options.model_copy(update={"eos_token_id": [*listed, eos]})


def without_outgrown_limit(options: Options, prompt_len: int) -> Options:
    """For a `max_length` that only the checkpoint gave: it may shorten a reply, not refuse one."""
    if options.max_length is None or prompt_len < options.max_length:
        return options
    return options.model_copy(update={"max_length": None})
