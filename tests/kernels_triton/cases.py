"""Seeded inputs for the kernels, and how closely two back ends must agree."""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch

from shoal.engine.plan import NO_BLOCK
from shoal.worker.formats import format_for
from shoal.worker.formats.kv import KvFormat
from shoal.worker.kernels.operands import (
    AttentionSpec,
    Batch,
    LatentRotation,
    LayerCache,
    Norm,
    Rotation,
)
from shoal.worker.kernels.reference import ReferenceKernels

TOLERANCE = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Arguments for `Grouped`.
CODED = {
    "int4 with zeros": ("int4", 128, "float16", True),
    "int4 in odd groups": ("int4", 48, "bfloat16"),
    "int4 by output": ("int4",),
    "int8 with zeros": ("int8", 32, "float32", True),
    "int8 by output": ("int8",),
    "mxfp4": ("e2m1", 32, "e8m0"),
    "nvfp4": ("e2m1", 16, "e4m3"),
    "fp8": ("e4m3",),
    "fp8 in long groups": ("e4m3", 512, "float32"),
}


def assert_close(actual, expected):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def noise(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def matrix(kernels, weight, quantization=None):
    return format_for(quantization, kernels.dtype).encode(weight)


def ints(kernels, values):
    """Off the 16-byte grid, as the views of a graph's static buffer are."""
    return torch.tensor([0, *values], dtype=torch.int32, device=kernels.device)[1:]


def blank_cache(kernels, blocks, kv_heads, head_dim, block_size, latent=None, kv="auto"):
    """Full of NaN, and with a gap after each block."""
    stored = KvFormat.named(kv, kernels.dtype)
    shape = (2, blocks, kv_heads + 1, block_size * stored.width(1, head_dim))
    pool = torch.empty(shape, dtype=stored.dtype, device=kernels.device)
    pool.view(torch.uint8).fill_(255)
    return LayerCache(pool[0, :, :kv_heads], pool[0 if latent else 1, :, :kv_heads], block_size)


@dataclass
class Shape:
    groups: tuple = (3, 1)  # query heads on each KV head
    head_dim: int = 64
    block_size: int = 16
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    causal: bool = True
    reach: int = 0
    chunked: bool = False
    query_growth: tuple | None = None
    latent: int | None = None
    kv: str = "auto"

    def spec(self, device):
        kv_head_of = [kv for kv, count in enumerate(self.groups) for _ in range(count)]
        heads = len(kv_head_of)
        return AttentionSpec(
            torch.tensor(kv_head_of, dtype=torch.int32, device=device),
            self.head_dim,
            self.head_dim**-0.5,
            self.window,
            self.softcap,
            2 * torch.randn(heads).to(device) if self.sinks else None,
            self.causal,
            torch.randn(heads, 2 * self.reach + 1).to(device) if self.reach else None,
            self.chunked,
            self.latent,
        )


class Contexts:
    """Sequences whose KV lies in scattered blocks, with a query ready for every position."""

    def __init__(self, kernels, shape, lengths):
        self.kernels, self.shape, self.lengths = kernels, shape, lengths
        self.spec, size = shape.spec(kernels.device), shape.block_size
        kv_heads, blocks = len(shape.groups), sum(n // size + 1 for n in lengths) + 1
        free = random.Random(0).sample(range(1, blocks), blocks - 1)  # block 0 stays NaN
        self.tables = [[free.pop() for _ in range(0, n, size)] for n in lengths]
        self.cache = blank_cache(
            kernels, blocks, kv_heads, shape.head_dim, size, shape.latent, shape.kv
        )
        for table, length in zip(self.tables, lengths, strict=True):
            slots = ints(kernels, [table[at // size] * size + at % size for at in range(length)])
            new = noise(kernels, 2, length, kv_heads, shape.head_dim)
            ReferenceKernels(kernels.device, kernels.dtype).write_kv(*new, self.cache, slots)
        heads = sum(shape.groups)
        self.queries = [noise(kernels, n + 1, heads + 2, shape.head_dim) for n in lengths]

    def arguments(self, spans):
        """For `attend`. `spans` maps a sequence's index to the positions to compute."""
        shape, kernels, tables = self.shape, self.kernels, []
        for index, span in spans.items():
            gone = max(span.start - shape.window + 1, 0) // shape.block_size if shape.window else 0
            tables.append([NO_BLOCK] * gone + self.tables[index][gone:])
        lengths = [
            min(span.stop, self.lengths[index]) if shape.causal else self.lengths[index]
            for index, span in spans.items()
        ]
        positions = [position for span in spans.values() for position in span]
        batch = Batch(
            positions=ints(kernels, positions),
            slots=ints(kernels, [-1] * len(positions)),
            query_starts=ints(kernels, [0, *accumulate(map(len, spans.values()))]),
            context_lens=ints(kernels, lengths),
            block_ids=ints(kernels, [block for table in tables for block in table]),
            table_starts=ints(kernels, [0, *accumulate(map(len, tables))][:-1]),
            max_query_len=max(map(len, spans.values())),
            max_context_len=max(lengths),
        )
        queries = torch.cat([self.queries[i][s.start : s.stop] for i, s in spans.items()])
        return queries[:, 1:-1], self.cache, self.spec, batch


def rotary_arguments(kernels, shape, slots, normed, cache=None, turning=1.0):
    """For `rotate_and_write`, with a blank cache unless one is given. `turning` is a share."""
    kv_heads, dim = len(shape.groups), shape.head_dim
    cache = cache or blank_cache(kernels, 5, kv_heads, dim, shape.block_size, kv=shape.kv)
    norms = [Norm(w.float() / 4 + 1, 1e-5) if normed else None for w in noise(kernels, 2, dim)]
    angles = 6 * torch.rand(50, int(dim * turning) // 2).to(kernels.device)
    table = torch.cat([angles.cos(), angles.sin()], 1) if turning else None
    rotation = Rotation(*norms, table, shape.query_growth)
    positions = ints(kernels, torch.randint(50, [len(slots)]).tolist())
    batch = Batch(positions, ints(kernels, slots), *[None] * 6)
    qkv = noise(kernels, len(slots), (sum(shape.groups) + 2 * kv_heads) * dim)
    return qkv, rotation, cache, shape.spec(kernels.device), batch


def latent_arguments(kernels, shape, slots):
    """For `rotate_and_write_latent`, with a blank cache. Queries and keys are strided."""
    _, rotation, _, _, batch = rotary_arguments(kernels, shape, slots, normed=True)
    (heads,), dim, latent = shape.groups, shape.head_dim, shape.latent
    absorbed, turning = noise(kernels, len(slots), heads, dim).split([latent, dim - latent], 2)
    norm = Norm(rotation.key_norm.weight[:latent], 1e-5)
    return (
        absorbed,
        turning,
        noise(kernels, len(slots), 16 + dim)[:, 16:],
        LatentRotation(norm, rotation.table[:, latent:]),
        blank_cache(kernels, 5, 1, dim, shape.block_size, latent, shape.kv),
        batch,
    )
