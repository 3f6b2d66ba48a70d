"""The one place where served requests, `submit` and `generate_batch` get their defaults.

`generate()` takes none of this: it reads the checkpoint's config as transformers does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from shoal.engine.options.foreign import without_unreachable_ids
from shoal.engine.options.model import Options, having
from shoal.engine.options.traits import CutsText

# transformers once wrote its own default length into every config. A zero would empty each reply.
_NOT_MEANT = {"max_length": (20, 0), "max_new_tokens": (0,), "max_time": (0,)}
_NONE = Options()


@dataclass(frozen=True, slots=True)
class Defaults:
    preferred: Options  # a server's `generation_defaults`, or a caller's `generation_config`
    saved: Options  # the checkpoint's

    @classmethod
    def of(
        cls, preferred: Options, saved: Mapping[str, Any], tokenizer: Any, vocab_size: int
    ) -> Self:
        own = Options.parse(without_unreachable_ids(without_stale_limits(saved), vocab_size))
        if preferred.eos_token_id == own.eos_token_id:  # a copy, which lacks the same token
            preferred = preferred.model_copy(update={"eos_token_id": None})
        # A chat model ends its turn with the tokenizer's EOS, which its config may not list.
        eos, listed = getattr(tokenizer, "eos_token_id", None), own.eos_token_id or []
        if eos is not None and eos < vocab_size and eos not in listed:
            own = own.model_copy(update={"eos_token_id": [*listed, eos]})
        return cls(preferred, own)

    def fill(
        self, asked: Options, prompt_len: int = 0, lowest: Options = _NONE, must_call: bool = False
    ) -> Options:
        """A default may shape a reply, but never makes a request fail. `lowest` is a protocol's."""
        saved = self.saved
        if saved.max_length is not None and prompt_len >= saved.max_length:
            saved = saved.model_copy(update={"max_length": None})
        options = asked.with_implied_sampling().over(self.preferred, saved, lowest)
        if not (options.structured_output or must_call):
            return options
        return options.model_copy(update={n: getattr(asked, n) for n, _ in having(CutsText)})


def without_stale_limits(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in saved.items() if value not in _NOT_MEANT.get(name, ())}
