from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.operands import AttentionSpec, LatentRotation, Norm
from tests.worker.kernels.cases import DTYPES, Pages, in_steps, ints, noise, reference

KV_HEAD_OF = [0, 0, 0, 0, 1, 2, 2]
HEADS = [len(KV_HEAD_OF), 3, 3]  # of queries, keys and values
LENGTHS = [150, 1, 67]

SEEDED = torch.Generator().manual_seed(0)
FEATURES = {
    "plain": {},
    "window": {"window": 37},
    "chunks": {"window": 37, "chunked": True},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": torch.randn(7, generator=SEEDED)},
    "encoder": {"causal": False, "relative_bias": torch.randn(7, 19, generator=SEEDED)},
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def attend(kernels, pages, chunk, inputs, dtype=torch.bfloat16, **features):
    dim = inputs[0].shape[2]
    spec = AttentionSpec(ints(KV_HEAD_OF), dim, dim**-0.5, **features)
    cache = pages.cache(3, dim, dtype)

    def compute(rows, batch):
        queries, keys, values = rows.split(HEADS, dim=1)
        kernels.write_kv(keys, values, cache, batch.slots)
        return kernels.attend(queries, cache, spec, batch)

    return in_steps(pages, chunk, inputs, compute, spec.window)


@pytest.mark.parametrize("feature", FEATURES)
def test_attention_matches_the_reference(routines, feature):
    shapes = zip([64, 5, 80, 34], [16, 4, 256, 8], [*DTYPES, torch.bfloat16], strict=True)
    for head_dim, block_size, dtype in shapes:
        inputs = [noise(length, sum(HEADS), head_dim) for length in LENGTHS]
        case = (Pages(LENGTHS, block_size), 70, inputs, dtype)
        both = CpuKernels(routines, dtype, 2), reference()
        rounds = (routines.isa, dtype) == ("avx512bf16", torch.bfloat16)  # queries and weights
        results = (attend(k, *case, **FEATURES[feature]) for k in both)
        assert_close(*results, atol=2e-2 if rounds else 1e-5, rtol=1e-5)


@pytest.mark.parametrize("feature", ["plain", "window", "chunks", "sinks"])
def test_chunks_blocks_threads_and_sharing_change_no_bit(routines, feature):
    lengths, prefix = [170, 141, 200, 150], noise(140, sum(HEADS), 32)
    inputs = [torch.cat([prefix, noise(n - 140, sum(HEADS), 32)]) for n in lengths]
    ways = [(200, 16, 1, 0), (1, 16, 2, 140), (7, 4, 3, 140), (65, 128, 2, 140), (33, 32, 1, 70)]
    first, *others = (
        attend(
            CpuKernels(routines, torch.bfloat16, threads),
            Pages(lengths, block_size, shared),
            chunk,
            inputs,
            **FEATURES[feature],
        )
        for chunk, block_size, threads, shared in ways
    )
    assert all(torch.equal(first, other) for other in others)


def attend_to_latents(kernels, pages, chunk, inputs, dtype, latent):
    """The last head of each input is the key."""
    _, heads, dim = inputs[0].shape
    angles = torch.arange(max(pages.lengths))[:, None] / torch.arange(1, 1 + (dim - latent) // 2)
    norm = Norm(torch.linspace(0.5, 1.5, latent), 1e-5)
    rotation = LatentRotation(norm, torch.cat([angles.cos(), angles.sin()], 1))
    spec = AttentionSpec(ints([0] * (heads - 1)), dim, dim**-0.5, latent=latent)
    cache = pages.cache(1, dim, dtype)
    cache = replace(cache, values=cache.keys)

    def compute(rows, batch):
        parts = (*rows[:, :-1].tensor_split([latent], 2), rows[:, -1])
        queries = kernels.rotate_and_write_latent(*parts, rotation, cache, batch)
        return kernels.attend(queries, cache, spec, batch)

    return in_steps(pages, chunk, inputs, compute)


@pytest.mark.parametrize(
    ("heads", "latent", "block_size", "dtype"),
    [(100, 26, 4, torch.float32), (9, 38, 8, torch.bfloat16), (3, 64, 32, torch.float16)],
)
def test_latents_match_the_reference_and_repeat(routines, heads, latent, block_size, dtype):
    lengths = [70, 1, 9]
    inputs = [noise(length, heads + 1, latent + 12) for length in lengths]

    def run(kernels, chunk=70, size=block_size):
        return attend_to_latents(kernels, Pages(lengths, size), chunk, inputs, dtype, latent)

    actual = run(CpuKernels(routines, dtype, 1))
    assert_close(actual, run(reference()), atol=max(1e-5, 3 * torch.finfo(dtype).eps), rtol=0)
    assert torch.equal(run(CpuKernels(routines, dtype, 3), chunk=1, size=16), actual)


def test_queries_in_the_models_dtype_give_that_dtype(routines):
    inputs, kernels = [noise(20, sum(HEADS), 24)], CpuKernels(routines, torch.bfloat16, 1)
    wide = attend(kernels, Pages([20], 16), 9, inputs)
    narrow = attend(kernels, Pages([20], 16), 9, [inputs[0].bfloat16()])
    assert_close(narrow, wide.bfloat16(), atol=0, rtol=0)


def test_padding_writes_nothing_and_reads_nothing(routines):
    kernels, pages = CpuKernels(routines, torch.float32, 1), Pages([2, 2], 16)
    cache, spec = pages.cache(3, 8, torch.float32), AttentionSpec(ints(KV_HEAD_OF), 8, 1.0)
    batch = pages.batch({0: range(2), 1: range(1)})
    batch = replace(batch, slots=ints([-1] * 4), positions=ints([0] * 4), context_lens=ints([0, 0]))
    kernels.write_kv(*noise(2, 4, 3, 8), cache, batch.slots)
    assert cache.keys.isnan().all()
    assert not kernels.attend(noise(4, 7, 8), cache, spec, batch).any()


def test_a_block_outside_the_pool_is_an_error(routines):
    kernels, pages = CpuKernels(routines, torch.float32, 1), Pages([2], 16)
    cache, spec = pages.cache(3, 8, torch.float32), AttentionSpec(ints(KV_HEAD_OF), 8, 1.0)
    with pytest.raises(IndexError):
        kernels.write_kv(*noise(2, 1, 3, 8), cache, ints([16 * pages.count]))
    for block in -1, pages.count:
        batch = replace(pages.batch({0: range(2)}), block_ids=ints([block]))
        with pytest.raises(IndexError):
            kernels.attend(noise(2, 7, 8), cache, spec, batch)
