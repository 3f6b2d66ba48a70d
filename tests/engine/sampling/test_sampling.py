import math
import random

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    SequenceBiasLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from shoal.engine.sampling.biases import PhraseBias
from shoal.engine.sampling.ops import Filter, SamplingOps
from shoal.engine.sampling.penalties import Penalties, apply_penalties
from shoal.engine.sampling.randomness import Randomness


def test_one_batch_of_mixed_filters_equals_transformers_row_by_row():
    filters = [
        Filter(temperature, top_k, top_p, min_p)
        for temperature in (0.3, 1.0)
        for top_k in (0, 1, 40, 9999)
        for top_p in (0.0, 0.7, 1.0)
        for min_p in (0.0, 0.1)
    ]
    logits = 2 * torch.randn(len(filters), 500, generator=torch.Generator().manual_seed(0))
    scores = logits.clone()
    SamplingOps().warp(scores, filters)
    for row, ours, (temperature, top_k, top_p, min_p) in zip(logits, scores, filters, strict=True):
        theirs = TopKLogitsWarper(top_k or 500)(None, row[None] / temperature)
        theirs = TopPLogitsWarper(top_p)(None, theirs) if top_p < 1 else theirs
        torch.testing.assert_close(ours, MinPLogitsWarper(min_p)(None, theirs)[0])


@pytest.mark.parametrize("varying", range(3), ids=["seed", "choice", "position"])
def test_draws_follow_the_distribution(varying):
    scores, count = torch.tensor([0.0, -torch.inf, 1.0, 2.0, -1.0]), 5000
    keys = [[i if part == varying else 3 for part in range(3)] for i in range(count)]
    drawn = SamplingOps().draw(
        scores.repeat(count, 1), [Randomness(*key[:2]).uniform(key[2]) for key in keys]
    )
    counts, allowed = drawn.bincount(minlength=5), scores.isfinite()
    assert counts[1] == 0
    assert chisquare(counts[allowed], count * scores.double().softmax(0)[allowed]).pvalue > 0.001


def test_penalties_follow_openai_and_transformers():
    penalties = Penalties([0, 0, 1], repetition=2.0, presence=0.5, frequency=0.25).fork()
    for token_id in (1, 2, 2):
        penalties.observe(token_id)
    scores = torch.tensor([[9.0] * 5, [4.0, -4.0, 4.0, 4.0, 4.0]])
    apply_penalties(scores, [(1, penalties)])
    assert scores.tolist() == [[9.0] * 5, [2.0, -8.75, 1.0, 4.0, 4.0]]


@pytest.mark.parametrize("seed", range(20))
def test_phrase_biases_are_transformers(seed):
    dice = random.Random(seed)
    phrases = [tuple(dice.choices(range(4), k=dice.randint(1, 4))) for _ in range(30)]
    biases = {phrase: dice.choice([dice.random(), -math.inf]) for phrase in phrases}
    input_ids = torch.tensor([dice.choices(range(4), k=1 + seed % 5) for _ in range(6)])
    scores = torch.zeros(6, 5)
    ours = PhraseBias(biases.items(), torch.device("cpu"))(input_ids, scores)
    assert torch.equal(ours, SequenceBiasLogitsProcessor(biases)(input_ids, scores))


def test_a_huge_top_k_widens_no_other_rows_search(monkeypatch):
    scores, widths, topk = torch.randn(4, 1000), [], torch.Tensor.topk
    monkeypatch.setattr(
        torch.Tensor, "topk", lambda x, k, **o: widths.append((x.numel(), k)) or topk(x, k, **o)
    )
    SamplingOps().warp(scores, [Filter(top_k=k) for k in (5, 900, 10**9, 0)])
    assert scores.isfinite().sum(1).tolist() == [5, 900, 1000, 1000]
    assert widths == [(4000, 5), (1000, 900)]
