"""Reads a chat reply into its reasoning, its text and its tool calls."""

from dataclasses import dataclass

from shoal.cluster.api.chat.reasoning import ReasoningSplitter
from shoal.cluster.api.chat.tools.formats import ToolFormat
from shoal.cluster.api.chat.tools.parser import ToolCallParser
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.messages import ToolCallDelta
from shoal.engine.text.chat_prompt import Markers


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    reasoning_markers: Markers | None
    starts_thinking: bool  # the prompt ends inside the markers
    tool_format: ToolFormat | None
    tool_names: frozenset[str]
    parallel_tool_calls: bool

    def has_special_marker(self, vocabulary: Vocabulary) -> bool:
        """Whether skipping special tokens would hide a marker from the reader."""
        markers = list(self.reasoning_markers or ())
        if self.tool_format is not None:
            markers += [self.tool_format.opener, self.tool_format.closer]
        return any(vocabulary.added_ids.get(m) in vocabulary.special_ids for m in markers)


class ReplyReader:
    """Reads one choice."""

    def __init__(self, form: ReplyFormat) -> None:
        self._splitter: ReasoningSplitter | None = None
        self._parser: ToolCallParser | None = None
        if form.reasoning_markers:
            self._splitter = ReasoningSplitter(form.reasoning_markers, opened=form.starts_thinking)
        if form.tool_format:
            self._parser = ToolCallParser(
                form.tool_format, form.tool_names, parallel=form.parallel_tool_calls
            )

    @property
    def called_tools(self) -> bool:
        return self._parser is not None and self._parser.num_calls > 0

    def feed(self, text: str, *, final: bool) -> tuple[str, str, list[ToolCallDelta]]:
        """Return what is new of the reasoning, the text and the calls."""
        reasoning = ""
        if self._splitter:
            reasoning, text = self._splitter.feed(text, final=final)
        if self._parser:
            return reasoning, *self._parser.feed(text, final=final)
        return reasoning, text, []
