import numpy as np
import pytest
import torch

from shoal.engine.sampling.ops import Filter, SamplingOps, running_mass
from shoal.worker.kernels.triton import cutting, sampling

FILTERS = [
    Filter(top_p=0.9),
    Filter(0.7, 40, 0.8, 0.01),
    Filter(top_p=0.0),
    Filter(min_p=0.1),
    Filter(1.3),
    Filter(top_p=0.55),
]


@pytest.fixture
def scores(device, monkeypatch):
    """Several chunks to a row. Coarse values make ties, as bfloat16 logits have."""
    if device.type == "cpu":
        monkeypatch.setattr(sampling, "LARGEST_CHUNK", 256)
        monkeypatch.setattr(cutting, "LARGEST_CHUNK", 256)
        monkeypatch.setattr(cutting, "ENOUGH_PROGRAMS", 12)
    torch.manual_seed(0)
    scores = 4 * torch.randn(len(FILTERS), 601 if device.type == "cpu" else 50_257)
    scores[0] -= 40
    scores[-1] = scores[-1].round()
    return scores.to(device)


def test_filters_keep_the_tokens_that_plain_torch_keeps(scores):
    expected = scores.clone()
    SamplingOps().warp(expected, FILTERS)
    sampling.TritonSampling().warp(scores, FILTERS)
    assert torch.equal(scores, expected)


@pytest.mark.parametrize(
    "kind", ["random", "ties", "nearly flat", "mostly banned", "huge", "zeros"]
)
def test_any_top_k_and_top_p_keep_the_tokens_that_plain_torch_keeps(scores, kind):
    width = scores.shape[1]
    scores = {
        "random": scores,
        "ties": scores.round(),
        "nearly flat": 1 + (scores * 9).round() * 2**-23,
        "mostly banned": scores.masked_fill(scores < scores.quantile(0.7, 1, True), -torch.inf),
        "huge": scores * 1e30,
        "zeros": (scores / 9).round(),  # of both signs
    }[kind]
    filters = [
        Filter(top_k=257),
        Filter(top_k=width - 1),
        Filter(0.5, 400, 0.7),
        Filter(top_k=3),
        Filter(top_k=10**9, top_p=0.999),
        Filter(top_p=0.01, min_p=0.5),
    ]
    expected = scores.clone()
    SamplingOps().warp(expected, filters)
    sampling.TritonSampling().warp(scores, filters)
    assert torch.equal(scores, expected)


def test_a_huge_top_k_makes_no_row_sort(scores, monkeypatch):
    widths, topk = [], torch.Tensor.topk
    monkeypatch.setattr(
        torch.Tensor, "topk", lambda x, k, **kw: widths.append(k) or topk(x, k, **kw)
    )
    sampling.TritonSampling().warp(scores[:2], [Filter(top_k=500), Filter(top_k=20)])
    assert widths == [20]
    assert scores[:2].isfinite().sum(1).tolist() == [500, 20]


def test_masks_ban_the_tokens_that_plain_torch_bans(scores, monkeypatch):
    monkeypatch.setattr(sampling, "MASK_CHUNK", 256)
    masks = np.random.default_rng(0).integers(
        256, size=(3, scores.shape[1] // 32 * 4 + 12), dtype=np.uint8
    )
    expected = scores.clone()
    SamplingOps().keep_allowed(expected, [0, 2, 5], masks)
    sampling.TritonSampling().keep_allowed(scores, [0, 2, 5], masks)
    assert torch.equal(scores, expected)


@pytest.mark.parametrize("point", [0.0, 0.3, 0.77, 1 - 2**-53])
def test_a_draw_is_the_token_at_which_the_mass_passes_the_point(scores, point):
    scores[1, :300] = scores[2, 300:] = scores[3, ::2] = -torch.inf
    tokens = sampling.TritonSampling().draw(scores, [point] * len(scores))[:, None]
    mass = torch.nn.functional.pad(running_mass(scores), (1, 0))
    assert scores.gather(1, tokens).isfinite().all()
    assert (mass.gather(1, tokens) <= point + 1e-6).all()  # the two exponentials round differently
    assert (mass.gather(1, tokens + 1) > point - 1e-6).all()


def test_an_unsound_row_gives_a_token_that_shows_it(scores):
    scores[0, 400], scores[1, 7], scores[2] = torch.nan, torch.inf, -torch.inf
    scores, ops = scores[:4], sampling.TritonSampling()
    ops.warp(scores, [Filter(top_p=0.5)] * 4)
    chosen = scores.gather(1, ops.draw(scores, [0.5] * 4)[:, None])
    assert chosen.isfinite().flatten().tolist() == [False, False, False, True]
