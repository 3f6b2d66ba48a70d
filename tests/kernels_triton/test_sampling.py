import pytest
import torch

from shoal.engine.sampling.ops import Filter, SamplingOps, running_mass
from shoal.worker.kernels.triton import sampling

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
