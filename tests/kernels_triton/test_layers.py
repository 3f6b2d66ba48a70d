"""Every kernel but attention, against the reference."""

import pytest
import torch

from shoal.worker.kernels.operands import Batch, LayerCache, Norm
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.triton import TritonKernels
from tests.kernels_triton.cases import (
    Shape,
    assert_close,
    blank_cache,
    ints,
    latent_arguments,
    matrix,
    noise,
    rotary_arguments,
)


@pytest.fixture
def kernels(device, dtype):
    return TritonKernels(device, dtype)


@pytest.fixture
def reference(device, dtype):
    return ReferenceKernels(device, dtype)


@pytest.mark.parametrize("width", [1, 96, 577, 4096])
@pytest.mark.parametrize("adding", [False, True])
def test_add_and_norm(kernels, reference, width, adding):
    residual = noise(kernels, 3, width + 5)[:, :width]
    norm = Norm(noise(kernels, width).float(), 1e-5)
    update = noise(kernels, 3, width) if adding else None
    twin = residual.clone()
    expected = reference.add_rms_norm(twin, update, norm)
    assert_close(kernels.add_rms_norm(residual, update, norm), expected)
    assert torch.equal(residual, twin)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_activation(kernels, reference, activation):
    x, (gate, up) = noise(kernels, 3, 16), noise(kernels, 2, 1100, 16)
    x[0] *= 30  # far enough out for exp to overflow
    packed = kernels.pack_gated(matrix(kernels, gate), matrix(kernels, up / 64))
    expected = reference.gated_linear(x, packed, activation)
    assert_close(kernels.gated_linear(x, packed, activation), expected)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "deterministic"),
    [(1, 300, 67, False), (70, 128, 64, False), (1100, 37, 131, True), (257, 96, 5, False)],
)
def test_products(device, dtype, quantization, tokens, inputs, outputs, deterministic):
    kernels = TritonKernels(device, dtype, deterministic)
    reference = ReferenceKernels(device, dtype)
    bias = noise(kernels, outputs) if outputs % 2 else None
    weight = noise(kernels, outputs, inputs) / inputs**0.5
    linear = kernels.pack(matrix(kernels, weight, quantization), bias)
    x, rows = noise(kernels, tokens, inputs + 3)[:, :inputs], ints(kernels, [4, 0, 4])
    expected = reference.linear(x, linear)
    assert_close(kernels.linear(x, linear), expected)
    logits = kernels.logits(x[:2], linear)
    assert logits.dtype == torch.float32
    assert_close(logits.to(dtype), expected[:2])
    assert kernels.linear(x[:0], linear).shape == (0, outputs)
    assert torch.equal(kernels.weight_rows(linear, rows), reference.weight_rows(linear, rows))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_deterministic_product_ignores_the_other_rows(device, dtype, quantization):
    kernels = TritonKernels(device, dtype, True)
    tokens, inputs, outputs = (70, 200, 40) if device.type == "cpu" else (2500, 4096, 1000)
    linear = kernels.pack(matrix(kernels, noise(kernels, outputs, inputs), quantization))
    x = noise(kernels, tokens, inputs)
    together = kernels.linear(x, linear)
    for rows in slice(0, 1), slice(69, 70), slice(5, 21), slice(3, 68):
        assert torch.equal(kernels.linear(x[rows].clone(), linear), together[rows])


@pytest.mark.parametrize(
    ("shape", "normed", "turning"),
    [
        (Shape((3, 1), 64, 4), False, 1),
        (Shape((5, 5, 4), 80, 16), True, 1),
        (Shape((1,), 256, 256), True, 0.75),
        (Shape((4,) * 8, 128, 32), False, 0),
        (Shape((2,), 16, query_growth=(7, 0.1)), False, 0),
    ],
)
def test_rotate_and_write(kernels, reference, shape, normed, turning):
    slots = [17, -1, 0, 5 * shape.block_size - 1, 3]
    qkv, rotation, cache, *rest = rotary_arguments(kernels, shape, slots, normed, turning=turning)
    twin = blank_cache(kernels, 5, len(shape.groups), shape.head_dim, shape.block_size)
    expected = reference.rotate_and_write(qkv, rotation, twin, *rest)
    assert_close(kernels.rotate_and_write(qkv, rotation, cache, *rest), expected)
    assert_close(cache.keys._base, twin.keys._base)  # the whole pool, gaps included


def test_rotate_and_write_a_latent(kernels, reference):
    shape = Shape((3,), 38, 4, latent=26)
    *inputs, cache, batch = latent_arguments(kernels, shape, [17, -1, 0])
    twin = blank_cache(kernels, 5, 1, shape.head_dim, shape.block_size, shape.latent)
    expected = reference.rotate_and_write_latent(*inputs, twin, batch)
    assert_close(kernels.rotate_and_write_latent(*inputs, cache, batch), expected)
    assert_close(cache.keys._base, twin.keys._base)


@pytest.mark.parametrize(("kv_heads", "head_dim"), [(1, 64), (19, 40)])
def test_write_strided_kv(kernels, reference, kv_heads, head_dim):
    keys = noise(kernels, kv_heads, 4, head_dim).transpose(0, 1)
    values = noise(kernels, 4, head_dim, kv_heads).transpose(1, 2)
    caches = [blank_cache(kernels, 3, kv_heads, head_dim, 8) for _ in range(2)]
    for back_end, cache in zip((kernels, reference), caches, strict=True):
        back_end.write_kv(keys, values, cache, ints(kernels, [23, -1, 8, 0]))
    assert_close(caches[0].keys._base, caches[1].keys._base)


def test_copy_blocks(kernels, reference):
    pool = noise(kernels, 3, 7, 4100).view(torch.uint8)
    twin, copies = pool.clone(), ints(kernels, [0, 6, 3, 1, 0, 2]).view(3, 2)
    kernels.copy_blocks(pool, copies)
    reference.copy_blocks(twin, copies)
    assert torch.equal(pool, twin)


def test_offsets_past_two_to_the_31(device):
    """Only the blocks in use are touched, so on a CPU this pool costs no memory."""
    kernels, shape = TritonKernels(device, torch.float16), Shape((2,), 64, 16)
    far = 2**31 // 2048 + 5  # keys and values take turns, so one pool of 4 GiB holds both
    pool = torch.empty(far + 2, 2, 1024, dtype=torch.float16, device=device).transpose(0, 1)
    cache = LayerCache(pool[0, :, None], pool[1, :, None], 16)
    qkv, rotation, _, spec, batch = rotary_arguments(kernels, shape, [far * 16], False, cache)
    queries = kernels.rotate_and_write(qkv, rotation, cache, spec, batch)
    keys, values = noise(kernels, 2, 1, 1, 64)
    kernels.write_kv(keys, values, cache, ints(kernels, [far * 16 + 1]))
    kernels.copy_blocks(pool.view(torch.uint8), ints(kernels, [far, far + 1]).view(1, 2))
    assert torch.equal(pool[1, far + 1, :128], torch.cat([qkv[0, -64:], values[0, 0]]))

    vectors = [1], [-1], [0, 1], [2], [far + 1], [0]
    batch = Batch(*(ints(kernels, vector) for vector in vectors), 1, 2)
    arguments = queries, cache, spec, batch
    expected = ReferenceKernels(device, torch.float16).attend(*arguments)
    assert_close(kernels.attend(*arguments), expected)
