"""Chooses a model's format: the operator's, its `response_template`'s, or its chat template's."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from shoal.engine.chat.formats import known
from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import (
    FILLER,
    CallFormat,
    KeyedArguments,
    Marker,
    ReplyFormat,
)
from shoal.engine.chat.formats.learn_arguments import PLAIN
from shoal.engine.chat.formats.learning import learn_format
from shoal.engine.chat.formats.probes import KEYS, NAMES, REASONING, TEXT, VALUE, Author
from shoal.engine.chat.formats.proof import RoundTrip
from shoal.engine.chat.formats.response_template import WAYS, ResponseTemplateAuthor, widened
from shoal.engine.chat.formats.strays import with_strays
from shoal.engine.chat.formats.writing import write_calls

ToolFormatName = Literal["auto", "hermes", "llama"]
ReasoningFormatName = Literal["auto", "none", "think"]

_TEMPLATE, _DECLARED = "learnt from the chat template", "from the response_template"

logger = logging.getLogger("shoal")


@dataclass(frozen=True, slots=True)
class ChosenFormat:
    format: ReplyFormat
    calls_origin: str = ""  # or why there is no format for them
    thinking_origin: str = ""

    @property
    def calls_summary(self) -> str:
        if self.format.calls is None:
            return f"none: {self.calls_origin}"
        example = write_calls(self.format.calls, [("NAME", {"KEY": "VALUE"})])
        return f"{self.calls_origin}: {' '.join(example.split())}"

    @property
    def thinking_summary(self) -> str | None:
        if (thinking := self.format.thinking) is None:
            return None
        example = f"{thinking.opener.strip()}...{thinking.closer.strip()}"
        return f"{self.thinking_origin}: {' '.join(example.split())}"


class FormatChooser:
    def __init__(
        self, tokenizer: Any, source: str, author: Author, end_ids: Collection[int]
    ) -> None:
        self._source, self._author = source, author
        self._declared: Any = getattr(tokenizer, "response_template", None)
        special_ids = set(tokenizer.all_special_ids)
        self._markers = {
            token.content: Marker(token.content, i, token.special or i in special_ids)
            for i, token in tokenizer.added_tokens_decoder.items()
            if len(token.content) > 2
            and token.content == token.content.strip()
            and not token.content.replace("_", "").isalnum()
        }
        self._ends = [m.spelling for m in self._markers.values() if m.token_id in end_ids]

    def choose(self, tools: ToolFormatName, reasoning: ReasoningFormatName) -> ChosenFormat:
        form = self._proven(self._author)
        calls_origin = thinking_origin = _TEMPLATE
        if self._declared:
            form, calls_origin, thinking_origin = self._as_declared(form)
        if reasoning != "auto":
            thinking = known.THINK if reasoning == "think" else None
            form, thinking_origin = ReplyFormat(thinking, calls=form.calls), "reasoning_format"
        if tools != "auto":
            form, calls_origin = replace(form, calls=known.BY_NAME[tools]), tools
        elif form.calls is None:
            calls, calls_origin = self._unrendered_calls()
            form = replace(form, calls=calls)
        form = self.with_markers(with_strays(form, self._source))
        return ChosenFormat(form, calls_origin, thinking_origin)

    def with_markers(self, form: ReplyFormat) -> ReplyFormat:
        markup = "\0".join(form.markup())
        return replace(form, markers=tuple(m for s, m in self._markers.items() if s in markup))

    def _proven(self, author: Author) -> ReplyFormat:
        """What an author's replies show, less whatever fails the round trip."""
        samples = [
            author.write(REASONING, TEXT),
            author.write(REASONING, calls=[(NAMES[0], PLAIN)]),
        ]
        seen = "\0".join([self._source, *author.prompts, *samples])
        atoms = Atoms(spelling for spelling in self._markers if spelling in seen)
        assumed = known.unrendered_thinking(self._source, self._author)
        form = self.with_markers(learn_format(author, atoms, self._ends, assumed))
        if not RoundTrip(replace(form, calls=None), author, atoms, self._ends).reads_text():
            form = self.with_markers(ReplyFormat(assumed, calls=form.calls))
        is_proven = RoundTrip(form, author, atoms, self._ends).reads_calls()
        return form if is_proven else replace(form, calls=None)

    def _as_declared(self, learnt: ReplyFormat) -> tuple[ReplyFormat, str, str]:
        """Where the two agree, the chat template adds what regexes leave open, such as spacing."""
        try:
            author, *others = (ResponseTemplateAuthor(self._declared, way) for way in WAYS)
            declared = widened(self._proven(author), [self._proven(other) for other in others])
            declared = _with_ignored_tag(declared)
        except Exception as error:  # it is a checkpoint's, and may hold anything
            logger.warning("the response_template cannot be used: %r", error)
            return learnt, _TEMPLATE, _TEMPLATE

        probe = [(NAMES[0], dict.fromkeys(KEYS, VALUE))]
        form, calls_origin, thinking_origin = learnt, _TEMPLATE, _TEMPLATE
        if learnt.thinking and author.agrees_on_reasoning(learnt):
            thinking_origin = _DECLARED
        elif declared.thinking and author.agrees_on_reasoning(declared):
            form, thinking_origin = replace(declared, calls=learnt.calls), _DECLARED
        if learnt.calls and author.agrees_on_calls(write_calls(learnt.calls, probe), probe):
            calls_origin = _DECLARED
        elif declared.calls:
            form, calls_origin = replace(form, calls=declared.calls), _DECLARED
        is_learnt = form.calls is learnt.calls  # then its exact spacing must not be loosened
        wide = widened(form, [declared])
        if is_learnt and form.calls and wide.calls:
            wide = replace(wide, calls=replace(form.calls, strays=wide.calls.strays))
        return wide, calls_origin, thinking_origin

    def _unrendered_calls(self) -> tuple[CallFormat | None, str]:
        if self._declared and "tool_calls" in str(self._declared):
            return None, "the response_template has calls that Shoal cannot read"
        written = self._author.write(calls=[(NAMES[0], PLAIN)])
        if VALUE in written and '"tool_calls"' not in written:  # not a mere dump of the message
            return None, "the chat template writes calls in a way that Shoal cannot read back"
        if found := known.unrendered_calls(self._source, self._markers):
            return found[1], f"known as {found[0]}"
        if "tool_calls" in self._source and "tools" in self._source:
            return None, "the chat template fails to write a call"
        return known.HERMES, "Hermes, as the chat template has none"


def _with_ignored_tag(declared: ReplyFormat) -> ReplyFormat:
    """transformers passes over text between a call's tags, so a template may leave a closer out."""
    calls = declared.calls
    if calls is None or not isinstance(calls.arguments, KeyedArguments):
        return declared
    ends = (*calls.other_ends, f"</{FILLER}>{calls.end}")
    return replace(declared, calls=replace(calls, other_ends=ends))
