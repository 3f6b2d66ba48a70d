"""The grammar of a reply's calls, from the markup that starts them to the markup that ends them."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from shoal.engine.chat.formats.atoms import leading_space, trailing_space
from shoal.engine.chat.formats.call_starts import CallStart, call_starts
from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    NAME,
    CallFormat,
    Envelope,
    KeyedArguments,
)
from shoal.engine.chat.grammar.keyed import KeyedGrammar, closed
from shoal.engine.chat.grammar.writer import SPACE, LarkWriter
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.chat.schemas import standalone
from shoal.engine.parsing import Json
from shoal.engine.text.lark import literal

_GAP = r" /\s*/ "
_TYPE_MEMBER = "(" + _GAP.join(map(literal, ['"type"', ":", '"function"', ","])) + ")?"


class HeldTool(NamedTuple):
    """A tool, with as much of its schema as will be enforced."""

    name: str
    schema: Json
    strict: bool


class CallGrammar:
    def __init__(
        self, lark: LarkWriter, form: CallFormat, plan: ReplyPlan, tools: Sequence[HeldTool]
    ) -> None:
        self._lark, self._form, self._plan, self._tools = lark, form, plan, tools
        self._envelope = form.arguments if isinstance(form.arguments, Envelope) else None
        self._shape = self._envelope.shape if self._envelope else ARGUMENTS
        self._arguments = {tool.name: self._arguments_of(tool) for tool in tools}
        starts = call_starts(form, lark.atoms)
        self._starts = [start for start in starts if not (start.is_stray and plan.must_call)]

    @property
    def starts_as_json(self) -> bool:
        return self._envelope is not None and not self._form.firsts[0].strip()

    def alone(self, before: str = "", *, only_marked: bool = False) -> str:
        """Calls where no free text could stand instead."""
        splits = [self._split(s.markup) for s in self._starts if s.is_marked or not only_marked]
        ways = [
            f"{self._lark.spaced(before + shared)} {self._call(rest)}" for shared, rest in splits
        ]
        return f"{self._lark.either(ways)} {self._ending(then_text=False)}"

    def one_or(self, document: HeldTool) -> str:
        """A call with no markup, or a document. Two JSON grammars cannot run side by side."""
        assert self._envelope is not None
        name_key, arguments_key = self._envelope.name_key, self._envelope.arguments_key
        ways = []
        definitions: Json = {}
        for index, each in enumerate([document, *self._tools]):
            schema = standalone(
                closed(each.schema) if index else each.schema, each.schema, f"of{index}"
            )
            definitions |= schema.pop("$defs", {})
            named = {name_key: {"const": each.name}, arguments_key: schema}
            ways.append(closed({"properties": named, "required": list(named)}) if index else schema)
        strict = all(each.strict for each in [document, *self._tools])
        return self._lark.json(
            {"anyOf": ways, "$defs": definitions}, strict=strict, may_be_compact=True
        )

    def text_starts(self) -> list[str]:
        """Terminals that free text must not start with, as they would start a call."""
        unsought = [start for start in self._starts if not start.is_sought_in_text]
        return [trigger for start in unsought for trigger, _ in self._triggers(start)]

    def in_text(self, text: str, *, then_text: bool, is_first: bool) -> list[str]:
        """The ways in which free text leads to calls."""
        lark, ways = self._lark, []
        for start in self._starts:
            shared, rest = self._split(start.markup)
            if start.is_sought_in_text and lark.atoms.is_marked(shared):
                ways.append(f"{lark.text_until(shared, text)} {self._call(rest)}")
            elif start.is_sought_in_text:
                for trigger, remainder in self._triggers(start):
                    ways.append(f"{lark.rule(f'({text}) {trigger}', flag='[lazy]')} {remainder}")
            elif is_first and (triggers := self._triggers(start)):
                ways += [
                    f"{lark.terminal(_GAP + each)} {remainder}" for each, remainder in triggers
                ]
            elif is_first:
                ways.append(f"{lark.spaced(shared)} {self._call(rest)}")
        return [f"{lark.either(ways)} {self._ending(then_text)}"] if ways else []

    def _triggers(self, start: CallStart) -> list[tuple[str, str]]:
        """For each tool, a terminal of plain text that commits to calling it, and the rest.

        It reaches past the name, since only that tells a call from prose, and takes any spacing.
        """
        lark, (head, _, tail) = self._lark, (start.markup + self._shape).partition(ARGUMENTS)
        atoms = lark.atoms.split(head)
        bare = [atom.lstrip() for atom in atoms]
        own = bare[: bare.index(NAME) + 2] if NAME in bare else []
        if not own or lark.atoms.tokens.intersection(own) or "".join(own).count("«") > 1:
            return []
        rest, triggers = head[len("".join(atoms[: len(own)])) :], []
        # With nothing after it, one name could be the start of another.
        last, rest = (literal(rest), "") if rest and own[-1] == NAME else ("", rest)
        for name, arguments in self._arguments.items():
            fill = self._fill(name)
            pieces = [fill.get(atom) or literal(atom) for atom in own]
            pieces[-1] += f" {last}"
            if self._envelope:
                pieces[len(lark.atoms.bare(start.markup))] += _GAP + _TYPE_MEMBER
            remainder = f"{lark.markup(rest, fill)} {arguments} {lark.markup(tail, fill)}"
            triggers.append((_GAP.join(pieces), remainder))
        return triggers

    def _ending(self, then_text: bool) -> str:
        lark, form, more = self._lark, self._form, ""
        starts_anew = lark.atoms.bare(form.next or "") == lark.atoms.bare(form.end + form.firsts[0])
        if self._plan.may_call_many and form.next is not None and not (then_text and starts_anew):
            shared, rest = self._split(form.next)
            more = f"({lark.spaced(shared)} {self._call(rest)})*"
        # A model that may not write a space after its last call would make up another.
        has_space = not then_text and (more or trailing_space(form.end))
        before = SPACE if leading_space(form.end) and form.end.strip() else ""
        names = {NAME: f"({' | '.join(map(literal, self._arguments))})"}
        end = lark.markup(form.end.strip(), names, before=before, after=SPACE if has_space else "")
        return lark.rule(f"{more} {end}".strip())

    def _split(self, head: str) -> tuple[str, str]:
        """Before and after the point at which the tools begin to differ."""
        whole = head + self._shape
        cut = min(whole.index(hole) for hole in (NAME, ARGUMENTS) if hole in whole)
        return whole[:cut], whole[cut:]

    def _call(self, markup: str) -> str:
        lark, (head, _, tail) = self._lark, markup.partition(ARGUMENTS)
        ways = []
        for name, arguments in self._arguments.items():
            fill = self._fill(name)
            ways.append(f"{lark.markup(head, fill)} {arguments} {lark.markup(tail, fill)}")
        return lark.either(ways)

    def _fill(self, name: str) -> dict[str, str]:
        return {
            NAME: literal(json.dumps(name, ensure_ascii=False)[1:-1] if self._envelope else name)
        }

    def _arguments_of(self, tool: HeldTool) -> str:
        syntax, schema = self._form.arguments, closed(tool.schema)
        if isinstance(syntax, KeyedArguments):
            return KeyedGrammar(self._lark, syntax, schema, tool.strict).arguments()
        is_compact = f'":{ARGUMENTS}' in self._form.firsts[0] + self._shape
        is_free = is_compact or not self._plan.must_call
        return self._lark.json(schema, strict=tool.strict, may_be_compact=is_free)
