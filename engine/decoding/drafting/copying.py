"""A drafter which guesses that a reply goes on copying its prompt, or itself."""

from collections.abc import Sequence

from shoal.engine.decoding.branch import Branch
from shoal.engine.decoding.choice import ChoiceWriter
from shoal.engine.decoding.drafting.acceptance import LONGEST_RUN
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.drafting.ngrams import LONGEST_NGRAM, NgramTable, ending_hashes
from shoal.engine.decoding.tasks import Steps
from shoal.engine.inputs import Inputs

_MOST_FOLLOWED = 32  # new tokens that are read one by one; more are indexed together
_REPLY_REACH = 4096  # about how many of a reply's last tokens stay in its table


class IndexedPrompt:
    """Made before a request reaches the step loop, and shared by its choices."""

    def __init__(self, inputs: Inputs) -> None:
        self.reply_start = len(inputs.token_ids)
        self.token_ids = inputs.attached_ids or inputs.token_ids
        self.table = NgramTable(len(self.token_ids))
        self.table.add_all(self.token_ids, 0, len(self.token_ids) - 1)


class CopyDrafter:
    """It follows one match for as long as that holds, and looks for another when it is short.

    Every token shows whether the match would have guessed it. So the acceptance is learnt without
    drafting, and a reply that copies nothing never pays for a draft.
    """

    runs_model = False

    def __init__(self, governor: Governor, prompt: IndexedPrompt, max_new_tokens: int) -> None:
        self._acceptance = governor.acceptance("copying", _assumed_rate)
        self._prompt = prompt
        self._reply_table = NgramTable(min(max_new_tokens, _REPLY_REACH - 1))
        self._num_read = prompt.reply_start
        # The last `_run` tokens that were read are also those before `_source[_position]`.
        self._source: Sequence[int] = ()
        self._position = self._run = 0

    def chances(self, branch: Branch, room: int) -> list[float]:
        self._catch_up(branch.sequences[0].token_ids)
        return self._acceptance.chances(self._run, room) if self._run else []

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        yield from ()
        guesses = list(self._source[self._position : self._position + room])
        if self._source is branch.sequences[0].token_ids:
            return (guesses * room)[:room]  # a match near the end is a loop
        return guesses

    def report(self, num_guessed: int, num_kept: int) -> None:
        """The tokens themselves tell it as much, when it reads them."""

    def _catch_up(self, token_ids: list[int]) -> None:
        length = len(token_ids)
        if length - self._num_read > _MOST_FOLLOWED:
            start = max(0, self._num_read - LONGEST_NGRAM, length - _REPLY_REACH)
            self._reply_table.add_all(token_ids, start, length - 1)
            self._num_read, self._run = length - 1, 0
        for end in range(self._num_read + 1, length + 1):
            self._follow(token_ids[end - 1])
            hashes = ending_hashes(token_ids, end)
            if self._run < LONGEST_NGRAM:
                self._search(token_ids, end, token_ids, self._reply_table.find(hashes))
                self._search(
                    token_ids, end, self._prompt.token_ids, self._prompt.table.find(hashes)
                )
            self._reply_table.add(hashes, end)
        self._num_read = length

    def _follow(self, token_id: int) -> None:
        if self._run:
            was_right = self._source[self._position] == token_id
            self._acceptance.observe(self._run, was_right)
            self._position += 1
            self._run = self._run + 1 if was_right and self._position < len(self._source) else 0

    def _search(
        self, token_ids: list[int], end: int, source: Sequence[int], positions: list[int]
    ) -> None:
        """Move to the longest match among `positions`, if it is longer than the present one."""
        for position in reversed(positions):
            run, most = 0, min(position, end, LONGEST_RUN)
            while run < most and source[position - run - 1] == token_ids[end - run - 1]:
                run += 1
            if run > self._run:
                self._source, self._position, self._run = source, position, run


def _assumed_rate(run: int) -> float:
    return min(run / (run + 4), 0.9)
