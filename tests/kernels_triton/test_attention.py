from dataclasses import replace

import pytest
import torch
import triton.language as tl

from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.triton import TritonKernels, attention, attention_runs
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
    """The interpreter is slow, so it gets its many segments and long queries from few tokens."""
    if device.type == "cpu":
        monkeypatch.setattr(attention, "SHORTEST_SEGMENT", 64)
        for module in attention, attention_runs:
            monkeypatch.setattr(module, "LONGEST_SHORT", tl.constexpr(6))


def make_kernels(monkeypatch, device, dtype, *, split, deterministic=False):
    monkeypatch.setattr(attention, "PROGRAMS_PER_SM", 12 if split else 0)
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


@pytest.fixture
def workers(monkeypatch, device):
    """The programs that have multiplied anything."""
    from triton.runtime.interpreter import InterpreterBuilder

    if device.type == "cuda":
        pytest.skip("only the interpreter shows its programs")
    seen, dot = set(), InterpreterBuilder.create_dot

    def record(self, *arguments):
        seen.add((self.grid_dim, self.grid_idx))
        return dot(self, *arguments)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", record)
    return seen


def in_a_bucket(queries, cache, spec, batch, tokens=16, sequences=5):
    """One padding sequence has a token. The others have none, and the other tokens no sequence."""

    def pad(x, size, value=0):
        return torch.cat([x, x.new_full((size - len(x), *x.shape[1:]), value)])

    batch = replace(
        batch,
        positions=pad(batch.positions, tokens),
        query_starts=pad(batch.query_starts, sequences + 1, len(queries) + 1),
        context_lens=pad(batch.context_lens, sequences),
        table_starts=pad(batch.table_starts, sequences),
        max_query_len=tokens,
        max_context_len=2048,
    )
    return pad(queries, tokens, 1), cache, spec, batch


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("deterministic", "runs"), [(False, 3), (True, 2)])
def test_short_queries_split_a_long_context(
    monkeypatch, device, workers, deterministic, runs, padded
):
    """A draft of five tokens and a decode, each of which sees four segments."""
    results = []
    for split in False, True:
        torch.manual_seed(0)
        monkeypatch.setattr(attention, "PROGRAMS_PER_SM", 12 * split)
        kernels = TritonKernels(device, torch.float16, deterministic)
        contexts = Contexts(kernels, Shape(groups=(4,), head_dim=16), [250, 200])
        arguments = contexts.arguments({0: range(245, 250), 1: range(199, 200)})
        arguments = in_a_bucket(*arguments) if padded else arguments
        workers.clear()
        results.append(kernels.attend(*arguments))
        assert len(workers) == runs * (4 if split else 1)
    assert torch.equal(*results)
    assert_close(results[0], ReferenceKernels(device, torch.float16).attend(*arguments))


def test_short_queries_that_fill_the_gpu_take_wide_tiles(monkeypatch, device, workers):
    monkeypatch.setattr(attention, "PROGRAMS_PER_SM", 2)
    kernels = TritonKernels(device, torch.float16)
    contexts = Contexts(kernels, Shape(groups=(4,), head_dim=16), [70] * 4)
    check(kernels, contexts, {**dict.fromkeys(range(3), range(64, 70)), 3: range(69, 70)})
    assert len(workers) == 3 + 2  # the decode still splits


def test_a_plan_covers_more_sequences_than_it_reads_at_once(monkeypatch, device):
    kernels = make_kernels(monkeypatch, device, torch.float16, split=False)
    contexts = Contexts(kernels, Shape(groups=(1,), head_dim=16), [3, *[0] * 254, 9])
    check(kernels, contexts, dict(enumerate([range(3), *[range(0)] * 254, range(9)])))


def test_segments_are_whole_tiles_and_few(device):
    starts = attention.segment_starts(256)
    assert starts[:3] == [0, 256, 512]
    assert all(start % 256 == 0 for start in starts)
    assert sum(start < 131_072 for start in starts) == 56
    assert 2**24 < starts[-1] < 2**31


@pytest.mark.parametrize(("window", "only_windows"), [(None, False), (None, True), (20, True)])
def test_an_image_s_tokens_attend_to_those_after_them(monkeypatch, device, window, only_windows):
    """A long query whose image lies across two segments, and a short one that is split."""
    kernels = make_kernels(monkeypatch, device, torch.float16, split=True)
    contexts = Contexts(kernels, Shape(groups=(2,), window=window), [72, 66])
    *operands, causal = contexts.arguments({0: range(50, 72), 1: range(61, 66)})
    lasts = [50, 51, *[69] * 18, 70, 71, *[64] * 4, 65]
    batch = replace(causal, last_keys=causal.positions.new_tensor(lasts), only_windows=only_windows)
    reference = ReferenceKernels(device, kernels.dtype)
    expected = reference.attend(*operands, batch)
    stays_causal = only_windows and window is None
    assert expected.equal(reference.attend(*operands, causal)) == stays_causal
    assert_close(kernels.attend(*operands, batch), expected)
