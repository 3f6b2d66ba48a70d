"""Random sequences on scattered blocks, and the batches that compute them."""

import random
from itertools import accumulate

import torch

from shoal.worker.formats.interface import Matrix, WeightFormat
from shoal.worker.formats.kv import KvFormat
from shoal.worker.kernels.operands import Batch, LayerCache
from shoal.worker.kernels.reference import ReferenceKernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class Negated(WeightFormat):
    """A format that no back end has a kernel for."""

    def encode(self, weight):
        return Matrix(self, (-weight.to(self.dtype),), weight.shape[1])

    def decode(self, parts):
        return -parts[0]

    def num_bytes(self, outputs, inputs):
        return outputs * inputs * self.dtype.itemsize


def reference():
    return ReferenceKernels(torch.device("cpu"), torch.float32)


def noise(*shape, dtype=torch.bfloat16):
    """float32 numbers that `dtype` holds exactly, so that the reference can work in float32."""
    return torch.randn(shape).to(dtype).float()


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


class Pages:
    """Block tables. All sequences share the blocks that their first `shared` tokens fill."""

    def __init__(self, lengths, block_size, shared=0):
        self.lengths, self.block_size = lengths, block_size
        counts = [-(-length // block_size) for length in lengths]
        self.count = sum(counts) + 1
        free = random.Random(0).sample(range(self.count), self.count)
        common = [free.pop() for _ in range(shared // block_size)]
        self.tables = [common + [free.pop() for _ in range(n - len(common))] for n in counts]

    def cache(self, heads, head_dim, dtype):
        """Full of NaN, and narrower than its pool's blocks."""
        elements = self.block_size * KvFormat(dtype).width(1, head_dim)
        pool = torch.empty(2, self.count, heads + 1, elements, dtype=dtype)
        pool.view(torch.uint8).fill_(255)
        return LayerCache(*pool[:, :, :heads], self.block_size)

    def batch(self, spans, window=None):
        """`spans` maps a sequence to the range of its positions to compute."""
        size, tables = self.block_size, []
        for index, span in spans.items():
            gone = max(span.start - window + 1, 0) // size if window else 0
            tables.append([-1] * gone + self.tables[index][gone:])
        tokens = [(self.tables[index], p) for index, span in spans.items() for p in span]
        return Batch(
            positions=ints(p for _, p in tokens),
            slots=ints(table[p // size] * size + p % size for table, p in tokens),
            query_starts=ints([0, *accumulate(map(len, spans.values()))]),
            context_lens=ints(span.stop for span in spans.values()),
            block_ids=ints(block for table in tables for block in table),
            table_starts=ints([0, *accumulate(map(len, tables))][:-1]),
            max_query_len=max(map(len, spans.values())),
            max_context_len=max(self.lengths),
        )

    def steps(self, chunk):
        """Every unfinished sequence moves on by `chunk` tokens a step."""
        for start in range(0, max(self.lengths), chunk):
            unfinished = [(i, n) for i, n in enumerate(self.lengths) if n > start]
            yield {i: range(start, min(start + chunk, n)) for i, n in unfinished}


def in_steps(pages, chunk, inputs, compute, window=None):
    """Run `compute(rows, batch)` on each step, and return all sequences' results end to end."""
    results = [[] for _ in inputs]
    for spans in pages.steps(chunk):
        rows = torch.cat([inputs[i][span.start : span.stop] for i, span in spans.items()])
        out = compute(rows, pages.batch(spans, window)).split([len(s) for s in spans.values()])
        for index, part in zip(spans, out, strict=True):
            results[index].append(part)
    return torch.cat([part for parts in results for part in parts])
