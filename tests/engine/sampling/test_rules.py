"""Rules that are gathered for a batch do what transformers' processors do one after another."""

import random

import pytest
import torch
from transformers.generation import logits_process as stock

from shoal.engine.chat.formats.description import ReplyFormat
from shoal.engine.chat.formats.known import THINK
from shoal.engine.chat.reading.reader import ReplyReader
from shoal.engine.chat.reading.tokens import TokenReader
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.errors import InvalidRequest
from shoal.engine.sampling.biases import Ban, BanCopying, Force, OnlyTokens, TokenBias
from shoal.engine.sampling.edits import Edits, bit_mask, id_array
from shoal.engine.sampling.entropy_warpers import EtaCutoff, TopH
from shoal.engine.sampling.history import History
from shoal.engine.sampling.ops import SamplingOps
from shoal.engine.sampling.thinking_budget import ThinkingBudget
from shoal.engine.text.detokenizer import TokenDecoder
from tests.engine.fake_engine import TOKENIZER, FakeEngine

WIDTH, ALWAYS = 13, range(99)


def rule_and_processor(rng, tokens):
    some = rng.sample(range(WIDTH), rng.randint(1, 6))
    ids, source = id_array(some, WIDTH), [rng.choices(range(3), k=12)]
    kept = torch.full((WIDTH,), -torch.inf).index_fill(0, torch.tensor(some), 0)
    size = rng.randint(1, 4)
    return rng.choice(
        [
            (Ban(ids, ALWAYS, Ban), stock.SuppressTokensLogitsProcessor(some)),
            (
                Force(ids, len(tokens), Force),
                stock.ForcedEOSTokenLogitsProcessor(len(tokens) + 1, some),
            ),
            (OnlyTokens(bit_mask(ids, WIDTH), ALWAYS), lambda _, scores: scores + kept),
            (
                BanCopying(size, source),
                stock.EncoderNoRepeatNGramLogitsProcessor(size, torch.tensor(source)),
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_rules(seed):
    rng, edits = random.Random(seed), Edits(WIDTH)
    scores = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(seed))
    expected = []
    for row in range(len(scores)):
        tokens, result = rng.choices(range(3), k=rng.randint(1, 5)), scores[row : row + 1].clone()
        history = History(tokens[:1]).followed_by(tokens[1:])
        TokenBias({row: 1.5}).edit(history, row, edits)
        result[0, row] += 1.5
        for _ in range(rng.randint(0, 4)):
            rule, processor = rule_and_processor(rng, tokens)
            rule.edit(history, row, edits)
            result = processor(torch.tensor([tokens]), result)
        expected.append(result)
    edits.apply(scores, SamplingOps())
    assert torch.equal(scores, torch.cat(expected))


@pytest.mark.parametrize("value", [0.001, 0.05, 0.4, 0.9])
def test_entropy_warpers_are_transformers(value):
    scores = (
        torch.randn(40, 300, generator=torch.Generator().manual_seed(0))
        * torch.arange(1, 41)[:, None]
        / 8
    )
    scores[::3, 20:] = -torch.inf
    assert torch.equal(TopH(value)(None, scores), stock.TopHLogitsWarper(value)(None, scores))
    theirs = stock.EtaLogitsWarper(value, min_tokens_to_keep=2)
    assert torch.equal(EtaCutoff(value, 2)(None, scores), theirs(None, scores))


def test_a_token_that_the_model_lacks_does_not_reach_the_next_row():
    reader = ReplyReader(ReplyPlan(ReplyFormat(THINK), "reasoning"))
    reading = TokenReader(reader, TokenDecoder(TOKENIZER), [], skips_special=True)
    scores, edits = torch.ones(4, WIDTH), Edits(WIDTH)
    BanCopying(1, [[2, WIDTH]]).edit(History([2]), 0, edits)
    ThinkingBudget(reading, 0, {"": WIDTH}, 1).edit(History([2]), 2, edits)
    edits.apply(scores, SamplingOps())
    assert (scores == 1).sum(1).tolist() == [WIDTH - 1, WIDTH, 0, WIDTH]


def test_a_watermark_that_finds_no_green_token_blames_the_options():
    watermark = {"seeding_scheme": "selfhash", "greenlist_ratio": 1e-6}
    failure = FakeEngine().run([5], watermarking_config=watermark)
    assert failure.code == InvalidRequest.code
    assert "WatermarkLogitsProcessor" in failure.message
