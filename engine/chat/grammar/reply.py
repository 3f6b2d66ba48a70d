"""A reply's grammar: free reasoning, and then calls, a document, or free text that may call."""

from collections.abc import Sequence

from shoal.engine.chat.formats.atoms import trailing_space
from shoal.engine.chat.grammar.calls import CallGrammar, HeldTool
from shoal.engine.chat.grammar.writer import ANY, SPACE, LarkWriter
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.options.model import StructuredOutput
from shoal.engine.text.lark import literal

DOCUMENT = "document"  # the name of the grammar that an answer must follow, if it has one


def reply_grammar(
    plan: ReplyPlan, tools: Sequence[HeldTool], shape: StructuredOutput | None
) -> str:
    return _Reply(plan, tools, shape).grammar()


class _Reply:
    def __init__(
        self, plan: ReplyPlan, tools: Sequence[HeldTool], shape: StructuredOutput | None
    ) -> None:
        self._plan, self._form, self._shape = plan, plan.format, shape
        self._lark = LarkWriter(plan.format.markers)
        calls = plan.format.calls
        self._calls = CallGrammar(self._lark, calls, plan, tools) if calls else None
        self._text_break = calls.text_break if calls and plan.phase == "text" else ""
        self._openers = [""] if plan.phase == "text" else plan.format.text_openers or [""]

    def grammar(self) -> str:
        lark, thinking, phase = self._lark, self._form.thinking, self._plan.phase
        if thinking is None or phase in ("answer", "text"):
            return lark.grammar(self._answer([]))
        gap = trailing_space(thinking.closer)
        gap = f"{lark.markup(gap)}?" if gap else ""
        thought = f"{lark.text_until(thinking.closer.rstrip())} {gap} {self._answer([])}"
        if phase == "reasoning":
            return lark.grammar(thought)
        thoughtful = f"{lark.spaced(thinking.opener.rstrip())} {thought}"
        return lark.grammar(f"{thoughtful} | {self._answer([literal(thinking.opener.strip())])}")

    def _answer(self, excluded: list[str]) -> str:
        """Free text must not start with what is `excluded`, or the lexer takes that as text."""
        lark, form, calls, shape = self._lark, self._form, self._calls, self._shape
        if calls and not (self._plan.must_call or shape):
            return self._free_answer(calls, excluded)
        if calls and calls.starts_as_json and shape and (schema := shape.schema_if_json):
            either = calls.one_or(HeldTool("", schema, not shape.lenient))
            return lark.either([either, calls.alone(only_marked=True)])
        ways = [calls.alone(self._text_break)] if calls else []
        if shape:
            closer = f"({lark.spaced(form.text_closer, ends=True)})?" if form.text_closer else ""
            openings = [lark.spaced(opener) for opener in self._openers[:-1] or self._openers]
            ways.append(f"{lark.either(openings)} @{DOCUMENT} {closer}")
        return lark.either(ways)

    def _free_answer(self, calls: CallGrammar, excluded: list[str]) -> str:
        lark, answer = self._lark, self._lark.new_name()
        ways = [calls.alone()] if all(self._openers) else []
        for opener in self._openers:
            starts = [] if opener else [*excluded, *calls.text_starts()]
            text = rf"{ANY} & ~(/\s*/ ({' | '.join(starts)}) {ANY})" if starts else ANY
            ways.append(
                f"{lark.spaced(opener.rstrip())} {self._text(calls, text, not opener, answer)}"
            )
        lark.define(answer, " | ".join(ways))
        return answer

    def _text(self, calls: CallGrammar, text: str, is_first: bool, answer: str) -> str:
        """Free text with calls in it. Where a reader would take no more text, calls end it."""
        lark, form = self._lark, self._form
        goes_on = not (form.text_openers or form.text_closer or calls.text_starts())
        rest = lark.new_name()

        def ways(text: str, is_first: bool) -> list[str]:
            found = [lark.terminal(text)]
            if form.text_closer:
                found.append(lark.text_until(form.text_closer.rstrip(), text, after=SPACE))
            if text_break := form.calls and form.calls.text_break.rstrip():
                after = answer if all(self._openers) else calls.alone()
                found.append(f"{lark.text_until(text_break, text)} {after}")
            called = calls.in_text(text, then_text=goes_on, is_first=is_first)
            return found + [f"{way} {rest}" if goes_on else way for way in called]

        if goes_on:
            lark.define(rest, " | ".join(ways(ANY, False)))
        return lark.either(ways(text, is_first))
