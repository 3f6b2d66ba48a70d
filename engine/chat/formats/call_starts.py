"""Where a call may start. The reader and the grammar must agree on this."""

from typing import NamedTuple

from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import CallFormat


class CallStart(NamedTuple):
    markup: str
    is_marked: bool  # otherwise it could be prose, and counts only with an offered tool's name
    is_sought_in_text: bool
    is_stray: bool


def call_starts(form: CallFormat, atoms: Atoms) -> list[CallStart]:
    starts = []
    for markup in dict.fromkeys([*form.firsts, *form.strays]):
        is_marked = atoms.is_marked(markup)
        is_sought = (is_marked or form.follows_text) and not form.text_break.strip()
        starts.append(CallStart(markup, is_marked, is_sought, markup not in form.firsts))
    return starts
