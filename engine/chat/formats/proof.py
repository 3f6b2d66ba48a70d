"""Proves a format by a round trip: the reader must get back exactly what an author wrote."""

import json
from collections.abc import Collection, Sequence
from itertools import zip_longest

from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import ReplyFormat
from shoal.engine.chat.formats.learning import after_prompt, until_end
from shoal.engine.chat.formats.probes import NAMES, REASONING, TEXT, Author, ProbeCall, schema_of
from shoal.engine.chat.reading.reader import ReplyReader, Thought
from shoal.engine.chat.reply_plan import OfferedTool, Phase, ReplyPlan
from shoal.engine.messages import ToolCallDelta, joined_calls

_ARGUMENTS = {
    "code": 'if a:\n    b("é", c\\d) <e> & f',
    "count": 12,
    "digits": "12",
    "flag": True,
    "rows": [{"name": "x y", "size": 1.5}, {"name": "z", "size": -2}],
}
_CALLS: list[ProbeCall] = [(NAMES[0], _ARGUMENTS), (NAMES[1], {"word": "w"})]


def phase_after(prompt: str, form: ReplyFormat, atoms: Atoms) -> Phase:
    """Where a prompt's last words leave the reply."""
    thinking = form.thinking
    if thinking and atoms.ends_with(prompt, thinking.opener):
        return "reasoning"
    if any(atoms.ends_with(prompt, opener) for opener in form.text_openers):
        return "text"
    if thinking is None:
        return "start"
    is_closed = atoms.ends_with(prompt, thinking.closer) and not thinking.closer_is_common
    return "start" if thinking.model_opens and not is_closed else "answer"


class RoundTrip:
    def __init__(
        self, form: ReplyFormat, author: Author, atoms: Atoms, end_tokens: Collection[str]
    ) -> None:
        self._form, self._author, self._atoms, self._end_tokens = form, author, atoms, end_tokens

    def reads_text(self) -> bool:
        return self._is_read(REASONING, TEXT, [])

    def reads_calls(self) -> bool:
        calls = self._form.calls
        if calls is None or not self._is_read("", f"{TEXT} <b>[1]</b>, f(x) or {{}}.", []):
            return False
        cases = [_CALLS[:1], _CALLS[:1] if calls.next is None else _CALLS]
        return all(self._is_read(REASONING, "", case) for case in cases)

    def _is_read(self, reasoning: str, text: str, calls: Sequence[ProbeCall]) -> bool:
        whole = self._author.write(reasoning if self._form.thinking else "", text, calls)
        reply = after_prompt(whole, self._author.prompts[0], self._atoms)
        prompt = whole.removesuffix(reply)
        phase = phase_after(prompt, self._form, self._atoms)
        if REASONING in reply and not reply.partition(REASONING)[0].strip():
            phase = "reasoning"
        elif REASONING not in reply and phase == "reasoning":
            phase = "answer"
        written = self._until_end(reply)
        tools = (OfferedTool(name, json.dumps(schema_of(given))) for name, given in _CALLS)
        reader = ReplyReader(ReplyPlan(self._form, phase, tools=tuple(tools)))
        pieces = [
            piece for letter in reader.alphabet.signed(written) for piece in reader.feed(letter)
        ]
        pieces += reader.feed("", "stop")
        thought = "".join(piece for piece in pieces if isinstance(piece, Thought))
        said = "".join(piece for piece in pieces if type(piece) is str)
        called = [piece for piece in pieces if isinstance(piece, ToolCallDelta)]
        is_same = (thought, said.strip()) == (REASONING * (REASONING in reply), text)
        return is_same and all(a == b for a, b in zip_longest(_joined(called), calls))

    def _until_end(self, reply: str) -> str:
        """Without what a template puts after the model's last token."""
        atoms, markup = self._atoms, "\0".join(self._form.markup())
        start = max(reply.rfind(word) for word in (TEXT, *NAMES))
        frames = [
            a
            for a in atoms.tokens.intersection(atoms.bare(self._author.prompts[0]))
            if a not in markup
        ]
        tail = until_end(reply[start:], [*self._end_tokens, *frames])
        if tail == reply[start:]:
            turn_end = self._author.write(text=TEXT).partition(TEXT)[2]
            tail = tail.removesuffix(atoms.shared_end(tail, turn_end))
        return reply[:start] + tail


def _joined(pieces: list[ToolCallDelta]) -> list[tuple[str, object]]:
    try:
        return [(call.name or "", json.loads(call.arguments)) for call in joined_calls(pieces)]
    except ValueError:
        return []
