"""A reply's grammar: free reasoning, and then calls, a document, or free text that may call."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from shoal.engine.chat.formats.atoms import trailing_space
from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    NAME,
    CallFormat,
    Envelope,
    KeyedArguments,
)
from shoal.engine.chat.grammar.keyed import KeyedGrammar, closed
from shoal.engine.chat.grammar.writer import ANY, SPACE, LarkWriter
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.parsing import Json
from shoal.engine.text.lark import literal

DOCUMENT = "document"  # the name of the grammar that an answer must follow, if it has one


class HeldTool(NamedTuple):
    """A tool, with as much of its schema as will be enforced."""

    name: str
    schema: Json
    strict: bool


def reply_grammar(plan: ReplyPlan, tools: Sequence[HeldTool], *, has_document: bool) -> str:
    return _Reply(plan, tools, has_document).grammar()


class _Reply:
    def __init__(self, plan: ReplyPlan, tools: Sequence[HeldTool], has_document: bool) -> None:
        self._plan, self._form, self._has_document = plan, plan.format, has_document
        self._lark = LarkWriter(plan.format.markers)
        calls = plan.format.calls
        self._calls = _Calls(self._lark, calls, tools, plan.may_call_many) if calls else None

    def grammar(self) -> str:
        lark, thinking, phase = self._lark, self._form.thinking, self._plan.phase
        if thinking is None or phase in ("answer", "text"):
            return lark.grammar(self._answer(is_in_text=phase == "text"))
        gap = trailing_space(thinking.closer)
        gap = f"{lark.markup(gap)}?" if gap else ""
        thought = f"{lark.text_until(thinking.closer.rstrip())} {gap} {self._answer()}"
        if phase == "reasoning":
            return lark.grammar(thought)
        opener = thinking.opener.strip()
        thoughtful = f"{lark.spaced(thinking.opener.rstrip())} {thought}"
        return lark.grammar(f"{thoughtful} | {self._answer(excluded=[literal(opener)])}")

    def _answer(self, is_in_text: bool = False, excluded: Sequence[str] = ()) -> str:
        """Free text must not start with what is `excluded`, or the lexer takes that as text."""
        lark, form, calls = self._lark, self._form, self._calls
        ways = [calls.at_start(calls.form.text_break if is_in_text else "")] if calls else []
        if self._plan.must_call:
            return lark.either(ways)
        openers = [""] if is_in_text else form.text_openers or [""]
        if self._has_document:
            closer = f"({lark.spaced(form.text_closer, ends=True)})?" if form.text_closer else ""
            openings = [lark.spaced(o) for o in openers[:-1] or openers]
            return lark.either([*ways, f"{lark.either(openings)} @{DOCUMENT} {closer}"])
        assert calls is not None
        starts = [*excluded, *calls.plain_starts]
        for opener in openers:
            text = (
                ANY if opener or not starts else rf"{ANY} & ~(/\s*/ ({' | '.join(starts)}) {ANY})"
            )
            opening = lark.spaced(opener.rstrip())
            ways.append(f"{opening} {lark.terminal(text)}")
            if form.text_closer:
                ways.append(
                    f"{opening} {lark.text_until(form.text_closer.rstrip(), text, after=SPACE)}"
                )
            if calls.form.follows_text:
                ways.append(f"{opening} {calls.after(text)}")
        return lark.either(ways)


class _Calls:
    def __init__(
        self, lark: LarkWriter, form: CallFormat, tools: Sequence[HeldTool], may_call_many: bool
    ) -> None:
        self._lark, self.form = lark, form
        self._is_enveloped = isinstance(form.arguments, Envelope)
        self._shape = form.arguments.shape if isinstance(form.arguments, Envelope) else ARGUMENTS
        self._arguments = {tool.name: self._arguments_of(tool) for tool in tools}
        more = ""
        if may_call_many and form.next is not None:
            start, rest = self._split(form.next)
            more = f"({lark.spaced(start)} {self._call(rest)})*"
        # A model that cannot write the space before its end might begin another call instead.
        end = lark.spaced(form.end, ends=True)
        self._ending = lark.rule(f"{more} {end}".strip())

    @property
    def plain_starts(self) -> list[str]:
        """How a call starts in plain text, with any spacing."""
        starts = []
        for first in self.form.firsts:
            atoms = self._lark.atoms.bare(self._split(first)[0])
            if (
                atoms
                and not self._lark.atoms.tokens.intersection(atoms)
                and "«" not in "".join(atoms)
            ):
                starts.append(r" /\s*/ ".join(map(literal, atoms)))
        return starts

    def at_start(self, text_break: str) -> str:
        lark = self._lark
        ways = [
            f"{lark.spaced(text_break + start)} {self._call(rest)}"
            for start, rest in map(self._split, self.form.firsts)
        ]
        return f"{lark.either(ways)} {self._ending}"

    def after(self, text: str) -> str:
        lark, text_break = self._lark, self.form.text_break
        if text_break.strip():
            return f"{lark.text_until(text_break.rstrip(), text)} {self.at_start('')}"
        ways = [
            f"{lark.text_until(start, text)} {self._call(rest)}"
            for start, rest in map(self._split, self.form.firsts)
            if start.strip()
        ]
        return f"{lark.either(ways)} {self._ending}"

    def _split(self, head: str) -> tuple[str, str]:
        """Before and after the point at which the tools begin to differ."""
        whole = head + self._shape
        cut = min(whole.index(hole) for hole in (NAME, ARGUMENTS) if hole in whole)
        return whole[:cut], whole[cut:]

    def _call(self, markup: str) -> str:
        lark, ways = self._lark, []
        before, _, after = markup.partition(ARGUMENTS)
        for name, arguments in self._arguments.items():
            fill = {
                NAME: literal(
                    json.dumps(name, ensure_ascii=False)[1:-1] if self._is_enveloped else name
                )
            }
            ways.append(f"{lark.markup(before, fill)} {arguments} {lark.markup(after, fill)}")
        return lark.either(ways)

    def _arguments_of(self, tool: HeldTool) -> str:
        syntax, schema = self.form.arguments, closed(tool.schema)
        if isinstance(syntax, KeyedArguments):
            return KeyedGrammar(self._lark, syntax, schema, tool.strict).arguments()
        is_compact = f'":{ARGUMENTS}' in self.form.firsts[0] + self._shape
        return self._lark.json(schema, strict=tool.strict, is_compact=is_compact)
