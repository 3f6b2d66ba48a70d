"""A convolution and a recurrence with random weights, on states that lie scattered in a pool."""

from itertools import accumulate

import torch

from shoal.worker.kernels.operands import Batch, Convolution, Recurrence, StatePlace

HEADS, KEY_HEAD_OF, TAPS, PLANES, STATES = 3, [0, 0, 1], 4, 3, 6


class RecurrentCase:
    def __init__(self, kernels, is_delta, key_dim, value_dim, page=52):
        generator, self.device = torch.Generator().manual_seed(0), kernels.device

        def noise(*shape):
            return torch.randn(shape, generator=generator).to(self.device)

        self.channels = channels = 4 * key_dim + HEADS * value_dim
        bias, skip = (None, None) if is_delta else (noise(channels), noise(HEADS))
        self.convolution = Convolution(noise(TAPS, channels) / 2, bias, silu=True)
        shape = (self._ints(KEY_HEAD_OF), 2, key_dim, value_dim)
        self.rule = Recurrence(*shape, -noise(HEADS).exp() / 9, noise(HEADS), skip, (0.1, 2.0))
        self.inputs = noise(STATES, 64, channels + 2 * HEADS).to(kernels.dtype)
        self.offsets = (64, 64 + TAPS * channels)
        blocks = -(-(self.offsets[1] + HEADS * key_dim * value_dim) // (PLANES * page))
        self.tables = torch.randperm(STATES * blocks, generator=generator).view(STATES, -1)
        self.pool = torch.full((PLANES, STATES * blocks, page), torch.nan, device=self.device)

    def run(self, kernels, lengths, starts=None, sources=None, saves=None, texts=None):
        """Sequence i reads state `sources[i]`. `saves[i]` maps positions to states to write."""
        count, table = len(lengths), self.tables.shape[1]
        spans = [range(at, at + n) for at, n in zip(starts or [0] * count, lengths, strict=True)]
        saves = saves or [{span.stop: index} for index, span in enumerate(spans)]
        slots = [
            max(own.get(position + 1, -1) * table, -1)
            for span, own in zip(spans, saves, strict=True)
            for position in span
        ]
        batch = Batch(
            self._ints([position for span in spans for position in span]),
            self._ints(slots),
            self._ints([0, *accumulate(lengths)]),
            self._ints([span.stop for span in spans]),
            self._ints(self.tables.flatten().tolist()),
            self._ints([state * table for state in sources or range(count)]),
            max(lengths),
            64,
        )
        each = zip(texts or range(count), spans, strict=True)
        x = torch.cat([self.inputs[text, span.start : span.stop] for text, span in each])
        x, steps = x.to(kernels.activation_dtype).tensor_split([self.channels], 1)
        first, second = (StatePlace(self.pool, offset) for offset in self.offsets)
        qkv = kernels.convolve(x, self.convolution, first, batch)
        return kernels.recur(qkv, steps, self.rule, second, batch).split(lengths)

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def check_recurrence(kernels, reference, is_delta, key_dim, value_dim):
    """The reference's numbers, and the same bits when going on from any state that was saved."""
    expected = RecurrentCase(reference, is_delta, key_dim, value_dim).run(reference, [21, 2])
    case = RecurrentCase(kernels, is_delta, key_dim, value_dim)
    whole, short = case.run(kernels, [21, 2], saves=[{1: 0, 17: 1, 18: 2}, {}])
    for actual, wanted in zip((whole, short), expected, strict=True):
        torch.testing.assert_close(actual.cpu().float(), wanted.float(), rtol=1e-4, atol=1e-4)
    # The first overwrites its own state, and the other two read the same one.
    parts = case.run(
        kernels, [2, 1, 3], [1, 17, 17], [0, 1, 1], [{2: 3, 3: 0}, {}, {20: 4}], [0] * 3
    )
    assert torch.equal(torch.cat(parts), whole[[1, 2, 17, 17, 18, 19]])
    parts = case.run(kernels, [1] * 4, [3, 2, 18, 20], [0, 3, 2, 4], [{4: 0}, {}, {}, {}], [0] * 4)
    assert torch.equal(torch.cat(parts), whole[[3, 2, 18, 20]])
    assert torch.equal(case.run(kernels, [1], [4])[0], whole[4:5])
