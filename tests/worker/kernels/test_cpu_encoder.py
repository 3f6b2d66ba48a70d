from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.encoder_pass import Encoder, EncoderLayer
from shoal.worker.kernels.encoding import LayerNorm, WholeAttention
from shoal.worker.kernels.operands import AttentionSpec, Batch, LayerCache, Rotation
from shoal.worker.pooling.whole_texts import window_bias
from tests.worker.kernels.cases import ints, noise, reference

HEADS = 2


def texts_of(lengths):
    """Each has one block of its own."""
    positions = ints(position for length in lengths for position in range(length))
    blocks, longest = ints(range(len(lengths))), max(lengths)
    slots = positions + longest * blocks.repeat_interleave(ints(lengths))
    starts = ints([0, *accumulate(lengths)])
    return Batch(positions, slots, starts, ints(lengths), blocks, blocks, longest, longest)


def attention_for(lengths, dim, radius=None, bias=None, table=None):
    keys, values = torch.zeros(2, len(lengths), HEADS, max(lengths) * dim)
    bias = window_bias(HEADS, radius, keys.device) if radius else bias
    spec = AttentionSpec(ints(range(HEADS)), dim, dim**-0.5, causal=False, relative_bias=bias)
    cache = LayerCache(keys, values, max(lengths))
    return WholeAttention(Rotation(None, None, table), spec, cache, radius)


def layer_norm(width):
    return LayerNorm(noise(width), noise(width), 1e-5)


def test_gelu_is_exact(routines):
    x = torch.cat([torch.linspace(-9, 9, 20001), torch.tensor([-1e30, 1e30, torch.nan])])
    ours = CpuKernels(routines, torch.float32, 2).gelu(x.clone())
    torch.testing.assert_close(
        ours.double(), F.gelu(x.double()), atol=3e-7, rtol=2e-7, equal_nan=True
    )


@pytest.mark.parametrize("width", [5, 70])
def test_layer_norm(routines, width):
    x, update, norm = noise(37, width) + 9, noise(37, width), layer_norm(width)
    ours, theirs = x.clone(), x.clone()
    normed = CpuKernels(routines, torch.float32, 2).add_layer_norm(ours, update, norm)
    expected = reference().add_layer_norm(theirs, update, norm)
    torch.testing.assert_close(normed, expected, atol=2e-5, rtol=0)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("dim", [10, 32])
@pytest.mark.parametrize("kind", ["plain", "biased", "windowed"])
def test_whole_attention(routines, dim, kind):
    torch.manual_seed(0)
    lengths = [1, 7, 16, 33, 270]
    extras = {
        "plain": {},
        "biased": {"bias": noise(HEADS, 41)},
        "windowed": {"radius": 9, "table": noise(270, dim - 2) / 2},
    }
    attention, texts = attention_for(lengths, dim, **extras[kind]), texts_of(lengths)
    qkv = noise(sum(lengths), 3 * HEADS * dim)
    ours = CpuKernels(routines, torch.float32, 3).attend_whole(qkv, attention, texts)
    expected = reference().attend_whole(qkv, attention, texts)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "is_modern", "first_only"),
    [(torch.float32, False, False), (torch.float32, True, True), (torch.bfloat16, True, False)],
)
@pytest.mark.parametrize("lengths", [[5, 9], [40, 1, 61]], ids=["few", "many"])
def test_one_call_gives_the_bits_of_its_operations(routines, dtype, is_modern, first_only, lengths):
    kernels, hidden = CpuKernels(routines, dtype, 2), 32

    def linear(outputs, inputs):
        return kernels.pack(Floats(dtype).encode(noise(outputs, inputs) / 8), noise(outputs))

    layers = [
        EncoderLayer(
            linear(3 * hidden, hidden),
            attention_for(lengths, hidden // HEADS),
            Merge(linear(hidden, hidden), None),
            layer_norm(hidden),
            linear(64, hidden),
            linear(64, hidden) if is_modern else None,
            Merge(linear(hidden, 64), None),
            layer_norm(hidden),
        )
        for _ in range(2)
    ]
    encoder = Encoder(layers, "gelu", not is_modern, first_only)
    x, texts = noise(sum(lengths), hidden), texts_of(lengths)
    expected = encoder.run(kernels, Solo(), x.clone(), texts)
    assert torch.equal(kernels.bind_encoder(encoder)(x, texts), expected)


def test_a_text_that_outruns_its_rotary_table_is_refused(routines):
    attention = attention_for([9], 4, table=noise(8, 4))
    with pytest.raises(IndexError, match="out of range"):
        CpuKernels(routines, torch.float32, 1).attend_whole(noise(9, 24), attention, texts_of([9]))
