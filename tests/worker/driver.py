"""Feeds token sequences to a runner by hand: packed together, in chunks, on scattered blocks."""

import random
from itertools import accumulate

import numpy as np
import torch

from shoal.engine.cache.kinds import State
from shoal.engine.plan import NO_BLOCK, StepPlan


def random_tokens(lengths, vocab_size, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def ints(values, *shape):
    return np.array(values, np.int32).reshape(shape or -1)


class Driver:
    def __init__(self, runner, sequences, sources=None):
        self.runner, self.sequences = runner, sequences
        self.sources = sources or [[] for _ in sequences]
        capacity = runner.capacity
        free = random.Random(0).sample(range(capacity.num_blocks), capacity.num_blocks)

        def table(group, tokens, source):
            count = -(-group.num_entries(len(tokens), len(source)) // capacity.block_size)
            return [free.pop() for _ in range(group.blocks if isinstance(group, State) else count)]

        self.tables = [
            [table(group, *each) for each in zip(sequences, self.sources, strict=True)]
            for group in capacity.groups
        ]

    def plan(self, spans, copies=()):
        """`spans` maps a sequence's index to the range of its positions to compute."""
        size, tables = self.runner.capacity.block_size, []
        for group, group_tables in zip(self.runner.capacity.groups, self.tables, strict=True):
            for index, span in spans.items():
                gone = group.first_needed(span.start) // size
                tables.append([NO_BLOCK] * gone + group_tables[index][gone:])
        encoded = [self.sources[index] * (span.start == 0) for index, span in spans.items()]
        table_starts = ints([0, *accumulate(map(len, tables))][:-1], -1, len(spans))
        state_slots = [
            table if position == span[-1] else -1
            for table, span in zip(table_starts[-1], spans.values(), strict=True)
            for position in span
        ]
        return StepPlan(
            token_ids=ints([self.sequences[i][p] for i, span in spans.items() for p in span]),
            positions=ints([p for span in spans.values() for p in span]),
            query_starts=ints([0, *accumulate(map(len, spans.values()))]),
            context_lens=ints([span.stop for span in spans.values()]),
            block_ids=ints([block for table in tables for block in table]),
            table_starts=table_starts,
            copies=ints(copies, -1, 2),
            scored_rows=ints(range(sum(map(len, spans.values())))),
            attached_lens=ints([len(self.sources[index]) for index in spans]),
            attached_starts=ints([0, *accumulate(map(len, encoded))]),
            attached_ids=ints([token for source in encoded for token in source]),
            state_slots=ints(state_slots if self.runner.capacity.state_blocks else []),
        )

    def logits(self, chunk=13, tail=3):
        """Each sequence's logits at every position. The last `tail` go one token at a time."""
        done, results = [0] * len(self.sequences), [[] for _ in self.sequences]
        for step in range(10_000):
            spans = {
                index: range(at, max(min(at + chunk, len(tokens) - tail), at + 1))
                for index, (tokens, at) in enumerate(zip(self.sequences, done, strict=True))
                if at < len(tokens) and index // 2 <= step  # some join while others run
            }
            if not spans:
                break
            rows = self.runner.run(self.plan(spans)).clone().split([len(s) for s in spans.values()])
            for (index, span), logits in zip(spans.items(), rows, strict=True):
                results[index].append(logits)
                done[index] = span.stop
        return [torch.cat(result) for result in results]


@torch.no_grad()
def expected_logits(model, sequences, sources=None):
    if sources is None:
        return [model(torch.tensor([ids]), use_cache=False).logits[0].float() for ids in sequences]
    return [
        model(torch.tensor([source]), decoder_input_ids=torch.tensor([ids])).logits[0].float()
        for ids, source in zip(sequences, sources, strict=True)
    ]


def assert_matches(runner, model, lengths=(41, 7, 22), source_lengths=None, tolerance=3e-4):
    """The same logits as transformers at every position, and so the same greedy tokens."""
    sequences = random_tokens(lengths, runner.vocab_size)
    sources = source_lengths and random_tokens(source_lengths, runner.vocab_size, seed=1)
    actual = torch.cat(Driver(runner, sequences, sources).logits())
    expected = torch.cat(expected_logits(model, sequences, sources))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.std().item())
    assert actual.argmax(1).tolist() == expected.argmax(1).tolist()
