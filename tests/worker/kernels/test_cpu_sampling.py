import itertools

import numpy as np
import pytest
import torch

from shoal.engine.sampling.ops import BANNED, Filter, SamplingOps
from shoal.worker.kernels.cpu.sampling import CpuSamplingOps

FILTERS = [
    Filter(*values)
    for values in itertools.product(
        [1.0, 0.7], [0, 1, 40, 10**6], [1.0, 0.9, 0.3, 0.0], [0.0, 0.05]
    )
]


def rows_of_each_kind(count, width):
    torch.manual_seed(width)
    scores = torch.randn(count, width)
    yield scores * 3
    yield scores * 100  # most tokens lie beyond the histogram
    yield scores / 1000  # all in one bucket
    yield (scores * 2).round()  # ties
    yield scores.masked_fill(scores < scores.amax(1, keepdim=True).clamp(max=2), BANNED)


@pytest.mark.parametrize("width", [1, 13, 2500])
def test_filters_keep_what_the_reference_keeps(routines, width):
    for expected in rows_of_each_kind(len(FILTERS), width):
        actual = expected.clone()
        SamplingOps().warp(expected, FILTERS)
        CpuSamplingOps(routines, 2).warp(actual, FILTERS)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("width", [1, 13, 2500])
def test_the_same_tokens_are_picked(routines, width):
    tuned, plain = CpuSamplingOps(routines, 2), SamplingOps()
    uniforms = [0.0, *(i * 0.618034 % 1 for i in range(1, 30))]
    for scores in rows_of_each_kind(len(uniforms), width):
        assert torch.equal(tuned.argmax(scores), plain.argmax(scores))
        assert torch.equal(tuned.draw(scores, uniforms), plain.draw(scores, uniforms))
        last = tuned.draw(scores, [1 - 2**-53] * len(scores))
        assert scores.gather(1, last[:, None]).isfinite().all()


def test_an_unsound_row_gives_a_token_that_shows_it(routines):
    scores = torch.randn(4, 100)
    scores[0, [37, 99]], scores[1, 98], scores[2] = torch.nan, torch.inf, BANNED
    ops = CpuSamplingOps(routines, 2)
    assert torch.equal(ops.argmax(scores), scores.argmax(1))
    ops.warp(scores, [Filter(0.8, 5, 0.9, 0.01)] * 4)
    drawn = scores.gather(1, ops.draw(scores, [0.5] * 4)[:, None])
    assert drawn.isfinite().flatten().tolist() == [False, False, False, True]


@pytest.mark.parametrize("width", [1, 33, 2500])
def test_a_mask_bans_the_tokens_whose_bits_are_clear(routines, width):
    torch.manual_seed(width)
    scores, rows = torch.randn(6, width), [0, 2, 3, 5]
    allowed = torch.rand(4, width // 32 * 32 + 32) < torch.tensor([[0.0], [0.03], [0.9], [1.0]])
    expected = scores.clone()
    expected[rows] = scores[rows].masked_fill(~allowed[:, :width], BANNED)
    masks = np.packbits(allowed.numpy(), axis=1, bitorder="little")
    for ops in SamplingOps(), CpuSamplingOps(routines, 2):
        ops.keep_allowed(actual := scores.clone(), rows, masks)
        assert torch.equal(actual, expected)
