"""All that a reader looks for in one format, by where in a reply it looks."""

from collections import defaultdict
from functools import lru_cache

from shoal.engine.chat.formats.call_starts import call_starts
from shoal.engine.chat.formats.description import CallFormat, Envelope, KeyedArguments, ReplyFormat
from shoal.engine.chat.reading.keyed_calls import KeyedPatterns
from shoal.engine.chat.reading.patterns import GAP, Alphabet, MarkupPattern


class FormatPatterns:
    def __init__(self, form: ReplyFormat) -> None:
        self.alphabet = alphabet = Alphabet(form.markers)
        thinking, calls = form.thinking, form.calls
        openers = [thinking.opener, *thinking.other_openers] if thinking else []
        closers = [thinking.closer, *thinking.other_closers] if thinking else []
        self.thinking_openers = list(map(alphabet.whole, openers))
        self.thinking_closers = list(map(alphabet.closing, closers))
        self.text_openers = list(map(alphabet.whole, filter(None, form.text_openers)))
        breaks = [form.text_closer, calls.text_break if calls else ""]
        breaks += closers if form.text_closer and not calls else []
        self.breaks = [alphabet.closing(markup) for markup in breaks if markup.strip()]
        self.in_text = list(self.breaks)
        self.in_reasoning = list(self.thinking_closers)
        self.firsts: list[MarkupPattern] = []
        self.unmarked: list[MarkupPattern] = []
        self.nexts: list[MarkupPattern] = []
        self.after_call: list[MarkupPattern] = []
        self.keyed: KeyedPatterns | None = None
        if calls:
            self._add_calls(calls)
        # Tokens' texts that have been found to hold no part of any markup, by the reader's state.
        self.plain_texts: defaultdict[object, set[str]] = defaultdict(set)
        self.between = [*self.thinking_openers, *self.text_openers, *self.thinking_closers]
        self.between += [*self.breaks, *self.firsts]

    def _add_calls(self, calls: CallFormat) -> None:
        alphabet, is_enveloped = self.alphabet, isinstance(calls.arguments, Envelope)
        then = rf"{GAP}(?=\{{)" if is_enveloped else ""
        for start in call_starts(calls, alphabet.atoms):
            self.firsts.append(pattern := alphabet.whole(start.markup, then))
            if not start.is_marked:
                self.unmarked.append(pattern)
            if start.is_sought_in_text:
                self.in_text.append(pattern)
            if start.is_sought_in_text and start.is_marked:
                self.in_reasoning.append(pattern)
        nexts = [] if calls.next is None else [calls.next]
        nexts += [","] if is_enveloped and calls.next == "; " else []
        self.nexts = [alphabet.whole(markup, then) for markup in nexts]
        last_tag = filter(alphabet.atoms.is_tag, alphabet.atoms.bare(calls.end)[-1:])
        ends = [calls.end, *last_tag]  # a careless model writes no more than that
        self.after_call = self.nexts + [alphabet.or_its_start(end) for end in ends if end.strip()]
        self.after_call += map(alphabet.whole, calls.other_ends)
        if isinstance(calls.arguments, KeyedArguments):
            self.keyed = KeyedPatterns(calls, calls.arguments, alphabet)


patterns_of = lru_cache(maxsize=16)(FormatPatterns)
