"""Learns a format from probe replies, by seeing what surrounds the reasoning, text and calls."""

import re
from collections.abc import Collection

import msgspec

from shoal.engine.chat.formats.atoms import Atoms, leading_space, trailing_space
from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    ID,
    INDEX,
    NAME,
    CallFormat,
    Envelope,
    ReplyFormat,
    Thinking,
)
from shoal.engine.chat.formats.learn_arguments import PLAIN, learn_syntax, with_arguments_hidden
from shoal.engine.chat.formats.probes import NAMES, REASONING, TEXT, Author, call_id

_IDS = re.compile(f"{call_id(0)}|{call_id(1)}|call0000[01]")
_COUNTER = re.compile(r"(?<![^\W_])[012](?![^\W_])")


def learn_format(
    author: Author, atoms: Atoms, end_tokens: Collection[str], assumed: Thinking | None
) -> ReplyFormat:
    """What the probes suggest, not yet proven. `assumed` stands if they show no reasoning."""
    return _Learner(author, atoms, end_tokens).format(assumed)


def after_prompt(reply: str, prompt: str, atoms: Atoms) -> str:
    """A prompt may have a turn that the history lacks, before the token that both end with."""
    rest, unused = atoms.after_shared(reply, prompt), atoms.after_shared(prompt, reply)
    rest = rest if unused.strip() else rest.removeprefix(unused)
    return atoms.without_starts(rest, "".join(atoms.split(unused)[-1:]))


def until_end(reply: str, end_tokens: Collection[str]) -> str:
    """As far as a model would write."""
    return reply[: min((reply.index(end) for end in end_tokens if end in reply), default=None)]


class _Learner:
    def __init__(self, author: Author, atoms: Atoms, end_tokens: Collection[str]) -> None:
        self._author, self._atoms, self._end_tokens = author, atoms, end_tokens
        self._syntax = learn_syntax(author, atoms)
        self._turn_end = author.write(text=TEXT).partition(TEXT)[2]

    def format(self, assumed: Thinking | None) -> ReplyFormat:
        """In `<think>R</think><say>T</say>`, `<say>` opens the text, as it stands there with no
        reasoning too. So it is taken off the reasoning's closer."""
        atoms, author = self._atoms, self._author
        thinking = self._thinking() or assumed
        opener = atoms.without_starts(self._lead(author.write(text=TEXT), TEXT), *_ends(thinking))
        to_text = _between(author.write(REASONING, TEXT), REASONING, TEXT) or ""
        shorter = to_text.removesuffix(opener.lstrip())
        if thinking and shorter.strip() and len(shorter) < len(thinking.closer) and opener.strip():
            is_common = all(atoms.ends_with(prompt, shorter) for prompt in author.prompts)
            thinking = msgspec.structs.replace(thinking, closer=shorter, closer_is_common=is_common)
        beside_call = self._lead(self._with_calls(text=TEXT)[0], TEXT)
        leads = [opener, to_text if thinking else "", beside_call]
        leads = [atoms.without_starts(lead, *_ends(thinking)) for lead in leads]
        openers = list({lead.strip(): lead for lead in leads if lead.strip()}.values())
        closer = until_end(self._turn_end, self._end_tokens)
        is_known_to_close = openers or closer != self._turn_end
        closer = closer if is_known_to_close and atoms.starts_with_tag(closer) else ""
        form = ReplyFormat(thinking, tuple(openers), closer)
        return msgspec.structs.replace(form, calls=self._calls(form))

    def _thinking(self) -> Thinking | None:
        """The closer is what follows reasoning both before text and before a call."""
        atoms = self._atoms
        with_text, with_call = self._author.write(REASONING, TEXT), self._with_calls(REASONING)[0]
        to_text = _between(with_text, REASONING, TEXT)
        to_call = with_call.partition(REASONING)[2]
        if to_text is None and not to_call:
            return None
        if to_text is not None:
            closer = atoms.shared_start(to_text, to_call or to_text) or to_text
            closer += leading_space(to_text[len(closer) :])
        else:
            closer = to_call.removesuffix(atoms.shared_end(to_call, self._with_calls()[0]))
            closer = closer if closer.strip() else "".join(atoms.split(to_call)[:1])
        before = (with_call if to_text is None else with_text).partition(REASONING)[0]
        opener, model_opens = self._thinking_opener(before, closer)
        if not (closer.strip() and opener):
            return None
        return Thinking(
            opener if model_opens else opener.lstrip(),
            closer,
            model_opens,
            atoms.ends_with(before.removesuffix(opener), closer),
        )

    def _thinking_opener(self, before: str, closer: str) -> tuple[str, bool]:
        """A prompt may leave it to the model, write it, or write the closer in its place."""
        atoms, prompts = self._atoms, self._author.prompts
        rests = {prompt: atoms.after_shared(before, prompt) for prompt in prompts}
        for prompt, rest in rests.items():
            if rest.strip() and atoms.starts_with(before, prompt):
                return rest.removeprefix(trailing_space(prompt)), True
        if rest := next((rest for rest in rests.values() if rest.strip()), ""):
            return rest, False
        beyond = atoms.after_shared(prompts[0], before)
        if beyond.strip() and not atoms.starts_with(beyond, closer):
            return beyond, False
        split = atoms.split(before)
        tags = [index for index, atom in enumerate(split) if atoms.is_tag(atom.lstrip())]
        return before[len("".join(split[: tags[-1]])) :] if tags else "", False

    def _calls(self, form: ReplyFormat) -> CallFormat | None:
        """Replies with one call and with two show what leads to, joins and follows arguments."""
        atoms, syntax = self._atoms, self._syntax
        one, two = self._with_calls(), self._with_calls(count=2)
        if syntax is None or len(one) != 2 or not (NAME in one[0] or isinstance(syntax, Envelope)):
            return None
        opener, (opening, closing) = "".join(form.text_openers[:1]), _ends(form.thinking)
        # Some templates write an empty part for the reasoning and the text that a reply lacks.
        first = atoms.without_starts(self._lead(one[0]), opening, closing)
        if opener and atoms.starts_with(first, opener):
            first = atoms.without_starts(first, opener, closing, form.text_closer)
        after_text = self._with_calls(text=TEXT)[0].partition(TEXT)[2]
        follows_text = atoms.ends_with(after_text, first) or (
            bool(after_text) and not first.strip()
        )
        text_break = atoms.without_end(after_text, first) if follows_text else ""
        # A token that only frames turns shows where the reply ended, if no end token does.
        frames = atoms.tokens.intersection(atoms.bare(self._author.prompts[0]))
        frames -= {*atoms.bare(first), *atoms.bare("".join(two[1:-1]))}
        end = until_end(one[1], {*self._end_tokens, *frames})
        if end == one[1]:
            end = end.removesuffix(atoms.shared_end(end, self._turn_end))
        if isinstance(syntax, Envelope):
            syntax = msgspec.structs.replace(syntax, shape=self._with_holes(syntax.shape))
        between = (
            two[1] if len(two) == 3 and until_end(two[1], self._end_tokens) == two[1] else None
        )
        return CallFormat(
            (self._with_holes(first),),
            None if NAME in end else between and self._with_holes(between),
            self._with_holes(end),
            syntax,
            text_break,
            follows_text,
        )

    def _with_calls(self, reasoning: str = "", text: str = "", count: int = 1) -> list[str]:
        """The markup around the arguments of each call."""
        if self._syntax is None:
            return [""]
        reply = self._author.write(reasoning, text, [(name, PLAIN) for name in NAMES[:count]])
        return re.sub("|".join(NAMES), NAME, with_arguments_hidden(reply, self._syntax)).split(
            ARGUMENTS
        )

    def _lead(self, reply: str, word: str | None = None) -> str:
        """What a model writes of `reply`, up to `word` if that is given."""
        if word is not None:
            reply = reply.partition(word)[0] if word in reply else ""
        return after_prompt(reply, self._author.prompts[0], self._atoms)

    def _with_holes(self, markup: str) -> str:
        markup = _IDS.sub(ID, markup)
        atoms = self._atoms.split(markup)
        holed = (a if self._atoms.is_tag(a.lstrip()) else _COUNTER.sub(INDEX, a) for a in atoms)
        return "".join(holed) + markup[len("".join(atoms)) :]


def _ends(thinking: Thinking | None) -> tuple[str, str]:
    return (thinking.opener, thinking.closer) if thinking else ("", "")


def _between(text: str, start: str, end: str) -> str | None:
    found = re.search(f"{start}(.*?){end}", text, re.DOTALL)
    return found and found[1]
