"""A call as both fronts hand it over, before defaults and tokenizing."""

from dataclasses import dataclass, field

from shoal.engine.chat.conversation import Chat
from shoal.engine.messages import ChoiceProgress
from shoal.engine.options.model import Options
from shoal.worker.loading.fingerprint import Fingerprint

Prompt = str | list[int]


@dataclass(frozen=True, slots=True)
class Call:
    """Has either `prompts` or `chat`."""

    prompts: list[Prompt] = field(default_factory=list)
    chat: Chat | None = None
    model: str | None = None
    options: Options = field(default_factory=Options)
    protocol_defaults: Options = field(default_factory=Options)
    add_special_tokens: bool | None = None
    keep_last_tokens: int | None = None  # of each prompt
    negative_prompt: str | None = None
    bad_words: list[str] = field(default_factory=list)
    resume: list[ChoiceProgress] | None = None
    begun_by: Fingerprint | None = None  # the model that wrote what `resume` holds
    elapsed_s: float = 0.0
