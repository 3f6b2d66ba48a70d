"""Structured output at each step: bans the tokens that a grammar does not allow next."""

from collections.abc import Iterable
from concurrent.futures import Future

from shoal.engine.errors import InvalidRequest
from shoal.engine.sampling.documents import OpenDocument
from shoal.engine.sampling.edits import Edits
from shoal.engine.sampling.history import History
from shoal.engine.sampling.rules import ReadingRule


class GrammarMask(ReadingRule[OpenDocument]):
    def __init__(self, start: OpenDocument, prompt_len: int) -> None:
        super().__init__(start, prompt_len)
        self.grammar = start.grammar

    def edit(self, history: History, row: int, edits: Edits) -> None:
        document = self.after(history)
        mask = document.allowed()
        if document.matcher.is_error():
            raise unusable(document.matcher.get_error())
        edits.keep(row, mask)

    def make_ahead(self, history: History) -> Future[None]:
        """Once this is done, the edit after these tokens costs next to nothing."""
        return self.grammar.thread.submit(self._make, history)

    def make_rows_ahead(self, rows: list[list[int]]) -> Future[None]:
        """The same, for a call with these `input_ids`."""

        def make() -> None:
            for mask, row in zip(self.for_rows(rows), rows, strict=True):
                mask._make(History(row))

        return self.grammar.thread.submit(make)

    def _make(self, history: History) -> None:
        self.after(history).allowed()


def mask_among(processors: Iterable[object]) -> GrammarMask | None:
    return next((each for each in processors if isinstance(each, GrammarMask)), None)


def unusable(reason: str) -> InvalidRequest:
    if "Current row has" in reason:  # llguidance's advice is about left recursion
        reason = "it allows too many things at one point"
    return InvalidRequest(f"structured_output cannot be used: {' '.join(reason.split())[:300]!r}")
