"""Deals a batch's queries to attention's programs, each of which takes a run of tokens.

A CUDA graph knows only bounds of its batch, so the device decides. Short queries take narrow tiles,
and if they are too few to fill the GPU, several programs split each run's context among them.

A plan has three rows of running totals over the sequences: the runs of long queries, the runs of
short ones, and the tokens of short ones. Last comes the number of programs for each short run.
"""

import triton
import triton.language as tl

# Whom a launch serves. A batch of only decodes needs no plan.
LONG, SHORT, DECODES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SHORT_TOKENS, PLAN_ROWS = tl.constexpr(2), tl.constexpr(3)
LONGEST_SHORT = tl.constexpr(64)
_CHUNK = tl.constexpr(256)


@triton.jit
def _query_lens(query_starts, context_lens, sequences, num_sequences):
    """Padding counts as no tokens."""
    real = tl.load(context_lens + sequences, sequences < num_sequences, 0) > 0
    ends = tl.load(query_starts + sequences + 1, real, 0)
    return ends - tl.load(query_starts + sequences, real, 0)


@triton.jit
def _add_up(row, counts, before, sequences, num_sequences):
    tl.store(row + sequences, before + tl.cumsum(counts, 0) - counts, sequences <= num_sequences)
    return before + tl.sum(counts, 0)


@triton.jit(
    do_not_specialize=["query_starts", "context_lens", "num_sequences", "room", "most_splits"]
)
def plan_kernel(
    plan,
    query_starts,
    context_lens,
    num_sequences,
    room,
    most_splits,
    enough_programs,
    SHORT_RUN: tl.constexpr,
    LONG_RUN: tl.constexpr,
):
    """`room` is the most tokens whose contexts can be split."""
    wanted = tl.full([], 0, tl.int32)
    for done in range(0, num_sequences, _CHUNK):
        lens = _query_lens(query_starts, context_lens, done + tl.arange(0, _CHUNK), num_sequences)
        wanted += tl.sum(tl.where(lens <= LONGEST_SHORT, lens, 0), 0)
    # Narrow tiles read a context once for each run, which pays only on a GPU that is not full.
    limit = tl.where(wanted <= room, LONGEST_SHORT, SHORT_RUN)

    stride = num_sequences + 1
    long_runs = tl.full([], 0, tl.int32)
    runs, tokens = long_runs, long_runs
    for done in range(0, stride, _CHUNK):
        own = done + tl.arange(0, _CHUNK)
        lens = _query_lens(query_starts, context_lens, own, num_sequences)
        short = tl.where(lens <= limit, lens, 0)
        long_runs = _add_up(plan, tl.cdiv(lens - short, LONG_RUN), long_runs, own, num_sequences)
        runs = _add_up(plan + SHORT * stride, tl.cdiv(short, SHORT_RUN), runs, own, num_sequences)
        tokens = _add_up(plan + SHORT_TOKENS * stride, short, tokens, own, num_sequences)
    splits = tl.minimum(tl.cdiv(enough_programs, tl.maximum(runs, 1)), most_splits)
    tl.store(plan + PLAN_ROWS * stride, tl.where(tokens <= room, tl.maximum(splits, 1), 1))


@triton.jit
def _owner(totals, index, num_sequences):
    """The sequence that has a row's item, and the item's number within it, or else -1."""
    exists = (index >= 0) & (index < tl.load(totals + num_sequences))
    low = tl.zeros_like(index)
    high = tl.where(exists, num_sequences, 1)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(totals + middle) <= index
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, tl.where(exists, index - tl.load(totals + low), -1)


@triton.jit
def num_splits(plan, num_sequences, form):
    splits = tl.num_programs(0) // num_sequences
    if form != DECODES:
        splits = tl.where(form == SHORT, tl.load(plan + PLAN_ROWS * (num_sequences + 1)), 1)
    return splits


@triton.jit
def find_run(plan, query_starts, num_sequences, form, splits, RUN: tl.constexpr):
    """This program's sequence, its first token, that token's place among the split ones, and how
    many tokens it has: none, if it is spare."""
    sequence = tl.program_id(0) // splits
    run, place = tl.zeros_like(sequence), sequence
    if form != DECODES:
        totals = plan + form * (num_sequences + 1)
        last = tl.load(totals + num_sequences) - 1  # late tokens take longest: start them first
        sequence, run = _owner(totals, last - sequence, num_sequences)
        place = tl.load(plan + SHORT_TOKENS * (num_sequences + 1) + sequence) + run * RUN
    token = tl.load(query_starts + sequence) + run * RUN
    count = tl.minimum(tl.load(query_starts + sequence + 1) - token, RUN)
    return sequence, token, place, tl.where(run < 0, 0, count)


@triton.jit
def find_split_token(plan, query_starts, num_sequences, form, place):
    """The sequence and the token at a place, and whether there is such a token."""
    sequence, within = place, tl.zeros_like(place)
    if form != DECODES:
        index = tl.where(num_splits(plan, num_sequences, form) > 1, place, -1)
        sequence, within = _owner(plan + SHORT_TOKENS * (num_sequences + 1), index, num_sequences)
    token = tl.load(query_starts + sequence) + within
    return sequence, token, (within >= 0) & (token < tl.load(query_starts + sequence + 1))
