from dataclasses import replace

import pytest
import torch

from shoal.worker.formats.kv import LeastScales
from shoal.worker.kernels.reference import ReferenceKernels, read_kv
from shoal.worker.kernels.triton import TritonKernels, attention
from tests.kernels_triton.cases import (
    Contexts,
    Shape,
    assert_close,
    ints,
    latent_arguments,
    noise,
    rotary_arguments,
)

SLOTS = [5, -1, 18, 4]
LEAST = LeastScales(keys=0.0075, values=0.02)  # some heads need more


def assert_stores_alike(kernels, cache, write):
    """A code may differ where the division came out near the middle between two."""
    results, slots = [], ints(kernels, [slot for slot in SLOTS if slot >= 0])
    places = (slots // cache.block_size, slots % cache.block_size)
    for each in kernels, ReferenceKernels(kernels.device, kernels.dtype):
        for stored in cache.keys, cache.values:
            stored.zero_()
        write(each, replace(cache, least_scales=LEAST))
        results.append(torch.cat([read_kv(x, cache, *places) for x in (cache.keys, cache.values)]))
        assert not cache.keys[-1].any()
    close = torch.isclose(*results, rtol=2 * torch.finfo(kernels.dtype).eps + 1e-5, atol=0)
    assert close.float().mean() > 0.85
    assert (results[0] - results[1]).norm() < 0.03 * results[1].norm()


@pytest.mark.parametrize("kv", ["fp8", "int8"])
def test_writing(device, dtype, kv):
    kernels, shape = TritonKernels(device, dtype), Shape((2, 1), 24, 8, kv=kv)
    qkv, rotation, cache, spec, batch = rotary_arguments(kernels, shape, SLOTS, normed=True)
    new = noise(kernels, 2, len(SLOTS), 2, 24)
    assert_stores_alike(kernels, cache, lambda k, cache: k.write_kv(*new, cache, batch.slots))
    assert_stores_alike(
        kernels, cache, lambda k, cache: k.rotate_and_write(qkv, rotation, cache, spec, batch)
    )


def test_writing_latents(device, dtype):
    kernels, shape = TritonKernels(device, dtype), Shape((2,), 30, 8, latent=24, kv="fp8")
    *arguments, cache, batch = latent_arguments(kernels, shape, SLOTS)
    assert_stores_alike(
        kernels, cache, lambda k, cache: k.rotate_and_write_latent(*arguments, cache, batch)
    )


@pytest.mark.parametrize(
    "shape",
    [
        Shape((2, 1), 24, 4, window=40, kv="int8"),
        Shape((4,), 128, sinks=True, kv="fp8"),
        Shape((3,), 30, 8, latent=24, kv="fp8"),
    ],
)
def test_prefill_and_decode_match_the_reference_and_each_other(monkeypatch, device, dtype, shape):
    monkeypatch.setattr(attention, "SHORTEST_SEGMENT", 64)
    kernels = TritonKernels(device, dtype, deterministic=True)
    contexts = Contexts(kernels, shape, [70])
    assert contexts.cache.is_rounded
    prompt, last = (contexts.arguments({0: range(start, 70)}) for start in (67, 69))
    expected, prefill = ReferenceKernels(device, dtype).attend(*prompt), kernels.attend(*prompt)
    assert expected.isfinite().all()
    assert_close(prefill, expected)
    assert torch.equal(kernels.attend(*last), prefill[-1:])
    if device.type == "cuda":
        assert_close(TritonKernels(device, dtype).attend(*prompt), expected)
        assert_close(TritonKernels(device, dtype).attend(*last), expected[-1:])
