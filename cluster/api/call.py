"""A call as both fronts hand it over, before defaults and tokenizing."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from shoal.engine.chat.conversation import Chat
from shoal.engine.messages import ChoiceProgress
from shoal.engine.options.model import Options
from shoal.worker.loading.fingerprint import Fingerprint

Prompt = str | list[int]

ALL = -1  # as a count: every alternative, or as many of a prompt's tokens as fit


@dataclass(frozen=True, slots=True)
class Call:
    """Has either `prompts` or `chat`."""

    prompts: list[Prompt] = field(default_factory=list)
    chat: Chat | None = None
    model: str | None = None
    options: Options = field(default_factory=Options)
    protocol_defaults: Options = field(default_factory=Options)
    add_special_tokens: bool | None = None
    kept_tokens: int | None = None  # of each prompt
    cut_side: Literal["left", "right"] = "left"
    wants_all: tuple[str, ...] = ()  # the options that ask for every alternative
    negative_prompt: str | None = None
    bad_words: list[str] = field(default_factory=list)
    resume: list[ChoiceProgress] | None = None
    begun_by: Fingerprint | None = None  # the model that wrote what `resume` holds
    elapsed_s: float = 0.0

    def for_vocabulary(self, size: int) -> Self:
        """With a number for `wants_all`, which the limits then apply to."""
        if not self.wants_all:
            return self
        return replace(
            self, options=self.options.model_copy(update=dict.fromkeys(self.wants_all, size))
        )
