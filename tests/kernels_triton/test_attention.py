import pytest
import torch

from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.triton import TritonKernels, attention
from tests.kernels_triton.cases import Contexts, Shape, assert_close

SHAPES = {
    "uneven groups": Shape(groups=(3, 1)),
    "small blocks and an odd head": Shape(groups=(1,), head_dim=80, block_size=4),
    "a window": Shape(groups=(4,), head_dim=128, block_size=8, window=70),
    "chunks": Shape(groups=(2,), head_dim=16, window=33, chunked=True),
    "a soft cap": Shape(groups=(2,), head_dim=256, block_size=32, softcap=1.5),
    "sinks and a window": Shape(groups=(5,), block_size=64, sinks=True, window=3),
    "a group wider than a tile": Shape(groups=(19,), head_dim=8, block_size=128),
    "cross-attention": Shape(groups=(1,), head_dim=96, block_size=256, causal=False),
    "a bias, both ways": Shape(groups=(2,), head_dim=32, causal=False, reach=9),
    "a bias, causal": Shape(groups=(2,), head_dim=16, reach=40),
    "a latent": Shape(groups=(17,), head_dim=30, block_size=4, latent=24),
}
EVERYTHING = Shape(groups=(3,), window=150, softcap=20.0, sinks=True, reach=5)


@pytest.fixture(autouse=True)
def short_segments(monkeypatch, device):
    """The interpreter is slow, so it gets its many segments from short contexts."""
    if device.type == "cpu":
        monkeypatch.setattr(attention, "SHORTEST_SEGMENT", 64)


def make_kernels(monkeypatch, device, dtype, *, split, deterministic=False):
    monkeypatch.setattr(attention, "PROGRAMS_PER_SM", 64 if split else 0)
    return TritonKernels(device, dtype, deterministic)


def check(kernels, contexts, spans):
    arguments = contexts.arguments(spans)
    expected = ReferenceKernels(kernels.device, kernels.dtype).attend(*arguments)
    assert expected.isfinite().all()
    assert_close(kernels.attend(*arguments), expected)


@pytest.mark.parametrize("name", SHAPES)
def test_a_mixed_batch_equals_the_reference(monkeypatch, device, dtype, name):
    """A chunk, a long decode, padding, an empty sequence, a whole prompt and a lone token."""
    kernels = make_kernels(monkeypatch, device, dtype, split=dtype != torch.float32)
    stretch = 1 if device.type == "cpu" else 23
    chunk, long = 70 * stretch, 135 * stretch
    contexts = Contexts(kernels, SHAPES[name], [chunk, long, 0, 0, 5 * stretch, 1])
    spans = [range(chunk - 9 * stretch, chunk), range(long - 1, long), range(1), range(0)]
    check(kernels, contexts, dict(enumerate([*spans, range(5 * stretch), range(1)])))


@pytest.mark.parametrize("split", [False, True])
def test_decodes_at_the_edges_of_segments(monkeypatch, device, dtype, split):
    kernels = make_kernels(monkeypatch, device, dtype, split=split)
    edge = attention.SHORTEST_SEGMENT
    lengths = [edge - 1, edge, edge + 1, 5 * edge + 1] + [40_000] * (device.type == "cuda")
    contexts = Contexts(kernels, Shape(groups=(5,)), lengths)
    check(kernels, contexts, {index: range(n - 1, n) for index, n in enumerate(lengths)})


@pytest.mark.parametrize(
    "shape",
    [Shape(groups=(4,), head_dim=128), EVERYTHING, Shape(groups=(2,), head_dim=24, latent=16)],
)
def test_deterministic_prefill_and_decode_give_the_same_bits(monkeypatch, device, dtype, shape):
    whole, split = (
        make_kernels(monkeypatch, device, dtype, split=split, deterministic=True)
        for split in (False, True)
    )
    end = 3 * attention.SHORTEST_SEGMENT + 6
    start = end - 14 if device.type == "cpu" else 0
    contexts = Contexts(whole, shape, [end, 7])
    arguments = contexts.arguments({0: range(start, end)})
    prefill = whole.attend(*arguments)
    assert_close(prefill, ReferenceKernels(device, dtype).attend(*arguments))
    for span in range(end - 9, end - 3), range(end - 7, end - 6), range(end - 1, end):
        for kernels in whole, split:
            crowded = kernels.attend(*contexts.arguments({1: range(4, 7), 0: span}))
            assert torch.equal(crowded[3:], prefill[span.start - start : span.stop - start])


def test_segments_are_whole_tiles_and_few(device):
    starts = attention.segment_starts(256)
    assert starts[:3] == [0, 256, 512]
    assert all(start % 256 == 0 for start in starts)
    assert sum(start < 131_072 for start in starts) == 56
    assert 2**24 < starts[-1] < 2**31
