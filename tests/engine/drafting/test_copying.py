"""What the lookup guesses."""

import random
from types import SimpleNamespace

import pytest

from shoal.engine.decoding.drafting.copying import CopyDrafter, IndexedPrompt
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.inputs import Inputs


class Counted(list):
    """Tokens that count how many of them are read."""

    num_read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.num_read += len(found) if isinstance(index, slice) else 1
        return found


def guess(prompt, reply, count=3):
    drafter = CopyDrafter(Governor(None, asynchronous=False), prompt, 100)
    token_ids = [0] * prompt.reply_start + reply
    branch = SimpleNamespace(sequences=[SimpleNamespace(token_ids=token_ids)])
    if not drafter.chances(branch, count):
        return []
    with pytest.raises(StopIteration) as stop:
        next(drafter.propose(branch, None, count))
    return stop.value.value


def test_the_longest_match_beats_the_latest():
    prompt = IndexedPrompt(Inputs([1, 2, 3, 4, 50, 51, 52, 9, 3, 4, 60, 61, 62]))
    assert guess(prompt, [1, 2, 3, 4]) == [50, 51, 52]
    assert guess(prompt, [8, 3, 4]) == [60, 61, 62]
    assert guess(prompt, [77]) == []


def test_a_loop_in_the_reply_goes_on():
    assert guess(IndexedPrompt(Inputs([1])), [7, 8, 7, 8, 7], count=5) == [8, 7, 8, 7, 8]


def test_an_encoders_input_is_copied():
    prompt = IndexedPrompt(Inputs([0], attached_ids=[5, 6, 7, 8, 9]))
    assert guess(prompt, [5, 6]) == [7, 8, 9]


def test_a_long_prompt_is_not_read_again():
    token_ids = Counted(random.Random(0).choices(range(1, 1000), k=100_000))
    prompt = IndexedPrompt(Inputs(token_ids))
    copied, token_ids.num_read = token_ids[500:523], 0
    assert guess(prompt, copied[:20]) == copied[20:]
    assert token_ids.num_read < 200
