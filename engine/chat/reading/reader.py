"""Reads any format. What comes out depends on the tokens alone, so a replay rebuilds its state."""

import copy
import json
import re
import secrets
from collections.abc import Callable

from shoal.engine.chat.formats.atoms import trailing_space
from shoal.engine.chat.formats.description import Envelope
from shoal.engine.chat.reading.format_patterns import patterns_of
from shoal.engine.chat.reading.json_calls import CallReader, EnvelopeReader, JsonReader
from shoal.engine.chat.reading.keyed_calls import KeyedReader
from shoal.engine.chat.reading.patterns import Found, MarkupPattern, find
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.messages import FinishReason, ToolCallDelta

# Blank lines after markup belong to it. The indentation of the first real line does not.
_LEADING = re.compile(r"\A(?:\s*\n| (?! ))")
_MOST_PLAIN_TEXTS = 2**16


class Thought(str):
    """A piece of reasoning. A plain `str` is a piece of the answer."""


Piece = Thought | str | ToolCallDelta


class ReplyReader:
    """A state machine. Each state reads some of `_unread`, and says whether to go on."""

    def __init__(
        self, plan: ReplyPlan, *, is_document: bool = False, skips_special: bool = True
    ) -> None:
        self._plan = plan
        self._patterns = patterns = patterns_of(plan.format)
        self.alphabet = alphabet = patterns.alphabet
        self._shown = alphabet.unless_special if skips_special else alphabet.spelt
        self._schemas = {tool.name: json.loads(tool.parameters) for tool in plan.tools}
        self._is_document = is_document
        self._is_strict = any(tool.strict for tool in plan.tools)
        states = {"reasoning": ReplyReader._reasoning, "text": ReplyReader._text}
        self._state: Callable[[ReplyReader], bool] = states.get(plan.phase, ReplyReader._between)
        # Whitespace that belongs to the markup before it. None where there was no markup.
        self._padding = None if plan.is_continued or plan.phase == "start" else ""
        self._unread = self._lead_in = self._draft = ""
        self._call: CallReader | None = None
        self._pieces: list[Piece] = []
        self._has_more, self._is_cut = True, False
        self._plain_texts: set[str] | None = None  # while it is in open text and holds nothing
        self.num_calls = 0
        self.is_over = False  # it began a call that the caller did not allow

    @property
    def is_thinking(self) -> bool:
        return self._state is ReplyReader._reasoning

    @property
    def is_in_call(self) -> bool:
        return self._call is not None

    @property
    def held(self) -> str:
        """What may prove to be markup, without its whitespace."""
        return self._unread and "".join(self._unread.translate(self.alphabet.spelt).split())

    def fork(self) -> "ReplyReader":
        twin = copy.copy(self)
        twin._call = copy.copy(self._call)
        return twin

    def feed(self, text: str, ending: FinishReason | None = None) -> list[Piece]:
        """`text` has signs for markers. With an `ending`, nothing is held back."""
        plain_texts = None if ending else self._plain_texts
        if plain_texts and text in plain_texts:
            return [Thought(text) if self._state is ReplyReader._reasoning else text]
        self._unread += text
        self._has_more, self._is_cut = ending is None, ending in ("length", "time")
        self._pieces = []
        met_markup = False  # whose reading may depend on this request's tools
        while not self.is_over and self._state(self):
            met_markup = True
        is_open = self._state in (ReplyReader._reasoning, ReplyReader._text) and not self.is_over
        is_clear = is_open and not (self._unread or self._draft) and self._padding is None
        known = self._patterns.plain_texts[self._state, self._is_document] if is_clear else None
        is_plain = known is plain_texts and not met_markup and self._pieces == [text]
        if known is not None and is_plain and len(known) < _MOST_PLAIN_TEXTS:
            known.add(text)
        self._plain_texts = known
        return self._pieces

    def _between(self) -> bool:
        """Where a part may begin."""
        patterns = self._patterns
        found = self._find(patterns.between, anchored=True)
        if found.match is None and not found.start:
            return False
        if found.pattern in patterns.firsts:
            return self._open_call(found)
        if found.pattern is None:
            self._state = ReplyReader._text
            return True
        self._pass(found)
        if found.pattern in patterns.thinking_openers:
            self._state = ReplyReader._reasoning
        elif found.pattern in patterns.text_openers:
            self._state = ReplyReader._text
        return True

    def _reasoning(self) -> bool:
        if not self._drop_padding(exact=False):
            return False
        patterns = self._patterns
        found = self._find(patterns.thinking_closers if self._draft else patterns.in_reasoning)
        is_call = found.pattern in patterns.firsts
        if not self._draft:
            self._emit(Thought, self._unread[: found.start])
        if self._draft or is_call:
            return self._hold_draft(found, is_call)
        return self._pass(found, then=ReplyReader._between)

    def _hold_draft(self, found: Found, begins: bool) -> bool:
        """A call in the reasoning is only a thought if a closer follows. Some models omit that."""
        start, end = (found.start, found.end) if begins else (0, found.start)
        self._draft += self._unread[start:end]
        if begins or (found.pattern is None and self._has_more):
            self._unread = self._unread[end:]
            return begins
        draft, self._draft = self._draft, ""
        if found.pattern is None and not self._is_cut:
            self._unread, self._state = draft, ReplyReader._between
            return True
        self._emit(Thought, draft)
        return self._pass(found, then=ReplyReader._between)

    def _text(self) -> bool:
        if self._has_more and self._pieces and isinstance(self._pieces[-1], ToolCallDelta):
            return False  # those who read a delta take its text to come before its calls
        if not self._drop_padding(exact=self._is_document):
            return False
        patterns = self._patterns
        found = self._find(patterns.breaks if self._is_document else patterns.in_text)
        self._emit(str, self._unread[: found.start])
        if found.pattern in patterns.firsts:
            return self._open_call(found)
        return self._pass(found, then=ReplyReader._between)

    def _open_call(self, found: Found) -> bool:
        assert found.match is not None
        calls, keyed = self._plan.format.calls, self._patterns.keyed
        syntax = calls and calls.arguments
        names = self._schemas if found.pattern in self._patterns.unmarked else None
        self._lead_in, self._unread = found.match[0], self._unread[found.end :]
        if isinstance(syntax, Envelope):
            self._call = EnvelopeReader(syntax, names, self._is_strict)
        elif names is not None and found.match["name"] not in names:
            return self._give_back("")
        elif keyed:
            name = found.match["name"]
            self._call = KeyedReader(name, self._schemas, keyed)
        else:
            self._call = JsonReader(found.match["name"])
        self._state = ReplyReader._unnamed_call
        return True

    def _unnamed_call(self) -> bool:
        call, arguments = self._read_call()
        if call.name is None:
            if self._is_cut and not arguments:
                self._lead_in = ""
            return call.is_done and self._give_back(arguments)
        self.is_over = bool(self.num_calls) and not self._plan.may_call_many
        if not self.is_over:
            call_id = f"call_{secrets.token_hex(12)}"
            self._pieces.append(ToolCallDelta(self.num_calls, arguments, call_id, call.name))
            self.num_calls += 1
        self._state = ReplyReader._after_call if call.is_done else ReplyReader._arguments
        return call.is_done

    def _arguments(self) -> bool:
        call, arguments = self._read_call()
        if arguments:
            self._pieces.append(ToolCallDelta(self.num_calls - 1, arguments))
        if call.is_done:
            self._state = ReplyReader._after_call
        return call.is_done

    def _after_call(self) -> bool:
        self._call = None
        has_more = self._has_more or self._is_cut
        found = find(self._patterns.after_call, self._unread, has_more=has_more, anchored=True)
        if found.match is None and not found.start:
            return False
        if found.pattern in self._patterns.nexts:
            return self._open_call(found)
        self._unread = self._unread[found.end if found.match else 0 :]
        self._state, self._padding = ReplyReader._between, ""
        return True

    def _read_call(self) -> tuple[CallReader, str]:
        assert self._call is not None
        call, has_more = self._call, self._has_more
        arguments, self._unread = call.read(self._unread, has_more=has_more, is_cut=self._is_cut)
        return call, arguments.translate(self.alphabet.spelt) if call.name else arguments

    def _give_back(self, taken: str) -> bool:
        """It looked like a call, but was not one."""
        text = self._lead_in + taken
        self._emit(str, text if self._padding is None or self._is_document else text.lstrip())
        self._call, self._state, self._padding = None, ReplyReader._text, None
        return True

    def _find(self, patterns: list[MarkupPattern], anchored: bool = False) -> Found:
        if self._is_cut:  # half of some markup is no answer
            found = find(patterns, self._unread, has_more=True, anchored=anchored)
            rest = self._unread[found.start :].translate(self.alphabet.spelt)
            is_expected = anchored and any(self._plan.format.text_openers[:1])
            if found.match is None and (is_expected or self.alphabet.atoms.starts_with_tag(rest)):
                self._unread = self._unread[: found.start]
        return find(patterns, self._unread, has_more=self._has_more, anchored=anchored)

    def _pass(self, found: Found, then: "Callable[[ReplyReader], bool] | None" = None) -> bool:
        """Move past what was found, and say whether that was markup."""
        self._unread = self._unread[found.end :]
        if found.pattern is not None:
            self._state, self._padding = then or self._state, trailing_space(found.pattern.markup)
        return found.pattern is not None

    def _drop_padding(self, *, exact: bool) -> bool:
        """False while it is not known where the padding ends."""
        if self._padding is None:
            return True
        if not self._unread.strip() and len(self._unread) < 64 and self._has_more:
            return False
        if self.num_calls and not self._unread.strip():
            self._unread = ""
        elif exact:
            self._unread = self._unread.removeprefix(self._padding)
        else:
            self._unread = _LEADING.sub("", self._unread, count=1)
        self._padding = None
        return True

    def _emit(self, kind: type[str], text: str) -> None:
        if shown := text.translate(self._shown):
            self._pieces.append(kind(shown))
