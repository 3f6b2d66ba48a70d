"""The recurrent operations. A program takes some columns of one sequence through all its tokens.

It reads its part of the state before it writes any, so the two may be the same state. A padding
token has no slot, and is at position 0 or in no sequence.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.operands import Batch, Convolution, Recurrence, StatePlace
from shoal.worker.kernels.triton.shapes import ceil_div, dense_rows, power_of_two

DECODE_TILE = (1, 128)  # tokens and channels
PROMPT_TILE = (16, 32)  # no fewer tokens than taps, so that only the first tile reads a state
BAND = 32  # value columns of one program

_BATCH = ["positions", "slots", "query_starts", "block_ids", "table_starts"]


@triton.jit
def _addresses(pool, plane_stride, table, floats, real, PLANES: tl.constexpr, PAGE: tl.constexpr):
    """Of the floats with these numbers, in the state whose blocks are listed at `table`."""
    page = floats // PAGE
    block = tl.load(table + page // PLANES, real, 0).to(tl.int64)
    return pool + (page % PLANES).to(tl.int64) * plane_stride + block * PAGE + floats % PAGE


@triton.jit
def _earlier_inputs(
    x,
    index,
    real,
    goes_on,
    token_stride,
    pool,
    plane_stride,
    table,
    newest,
    channels,
    PLANES: tl.constexpr,
    PAGE: tl.constexpr,
):
    """The inputs at each `index` within the chunk. Those before it come from the state."""
    stored = real & (index < 0) & goes_on
    floats = tl.where(index < 0, newest + index * channels, 0)
    old = tl.load(_addresses(pool, plane_stride, table, floats, stored, PLANES, PAGE), stored, 0.0)
    new = tl.load(x + index.to(tl.int64) * token_stride, real & (index >= 0), 0.0)
    return tl.where(index < 0, old, new.to(tl.float32))


@triton.jit(do_not_specialize=_BATCH)
def convolve_kernel(
    x,
    weight,
    bias,
    out,
    pool,
    positions,
    slots,
    query_starts,
    block_ids,
    table_starts,
    token_stride,
    plane_stride: tl.int64,  # one binary for a pool of any size
    offset,
    channels,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    PLANES: tl.constexpr,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The state is [taps - 1, channels], oldest first."""
    sequence = tl.program_id(0)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if start >= end:
        return
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    table, goes_on = block_ids + tl.load(table_starts + sequence), tl.load(positions + start) > 0
    own, newest = x + start.to(tl.int64) * token_stride + columns, offset + columns
    newest += (TAPS - 1) * channels
    for done in range(0, end - start, TOKENS):
        index = (done + tl.arange(0, TOKENS))[:, None]
        real = (index < end - start) & (columns < channels)
        total = tl.full([TOKENS, WIDTH], 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _earlier_inputs(
                own, index - (TAPS - 1 - tap), real, goes_on, token_stride,
                pool, plane_stride, table, newest, channels, PLANES, PAGE,
            )  # fmt: skip
            total += inputs * tl.load(weight + tap * channels + columns, columns < channels, 0.0)
        if bias is not None:
            total += tl.load(bias + columns, columns < channels, 0.0)
        if SILU:
            total = total / (1.0 + tl.exp(-total))
        place = out + (start + index).to(tl.int64) * channels + columns
        tl.store(place, total.to(out.dtype.element_ty), real)

        slot = tl.load(slots + start + index, index < end - start, -1)
        saved = real & (slot >= 0)
        for row in tl.static_range(TAPS - 1):  # each is made from later rows only
            inputs = _earlier_inputs(
                own, index - (TAPS - 2 - row), saved, goes_on, token_stride,
                pool, plane_stride, table, newest, channels, PLANES, PAGE,
            )  # fmt: skip
            tl.debug_barrier()
            floats = offset + row * channels + columns
            target = _addresses(pool, plane_stride, block_ids + slot, floats, saved, PLANES, PAGE)
            tl.store(target, inputs, saved)


def _blank(x: Tensor, width: int, batch: Batch) -> Tensor:
    """Rows of no sequence are zeros, so that a router sends them all to the same experts."""
    return (x.new_empty if batch.max_query_len == 1 else x.new_zeros)(len(x), width)


def convolve(x: Tensor, convolution: Convolution, state: StatePlace, batch: Batch) -> Tensor:
    x, (taps, channels) = dense_rows(x), convolution.weight.shape
    out = _blank(x, channels, batch)
    tokens, width = DECODE_TILE if batch.max_query_len == 1 else PROMPT_TILE
    convolve_kernel[len(batch.table_starts), ceil_div(channels, width)](
        x,
        convolution.weight,
        convolution.bias,
        out,
        state.pool,
        *(getattr(batch, name) for name in _BATCH),
        x.stride(0),
        state.pool.stride(0),
        state.offset,
        channels,
        TAPS=taps,
        SILU=convolution.silu,
        PLANES=len(state.pool),
        PAGE=state.pool.shape[2],
        TOKENS=tokens,
        WIDTH=width,
        enable_fp_fusion=False,  # prompts and decodes are two binaries, which must round alike
    )
    return out


@triton.jit
def _softplus(x):
    """log(1 + small) loses the digits of a small step, so its rounding is divided out."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    exact = tl.log(1.0 + small) * small / tl.maximum(rounded, 1e-30)
    return tl.maximum(x, 0.0) + tl.where(rounded > 0.0, exact, small)


# Nothing that differs between ranks is specialized on, so all of them add in one order.
@triton.jit(do_not_specialize=[*_BATCH, "steps", "steps_stride", "heads", "key_heads"])
def recur_kernel(
    qkv,
    steps,
    key_head_of,
    rates,
    step_bias,
    skip,
    out,
    pool,
    positions,
    slots,
    query_starts,
    block_ids,
    table_starts,
    steps_stride,
    plane_stride: tl.int64,
    offset,
    heads,
    key_heads,
    least_step,
    most_step,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PLANES: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The state is [heads, key_dim, value_dim]."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if start >= end:
        return
    rows, columns = tl.arange(0, ROWS), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    real = (rows < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    floats = offset + (head * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    table = block_ids + tl.load(table_starts + sequence)
    stored = real & (tl.load(positions + start) > 0)
    state = tl.load(
        _addresses(pool, plane_stride, table, floats, stored, PLANES, PAGE), stored, 0.0
    )
    tl.debug_barrier()

    rate, bias, key_head = (
        tl.load(rates + head),
        tl.load(step_bias + head),
        tl.load(key_head_of + head),
    )
    token = start.to(tl.int64)
    for _ in range(start, end):
        row = qkv + token * (2 * key_heads * KEY_DIM + heads * VALUE_DIM)
        own = row + key_head * KEY_DIM + rows
        query = tl.load(own, rows < KEY_DIM, 0.0).to(tl.float32)
        key = tl.load(own + key_heads * KEY_DIM, rows < KEY_DIM, 0.0).to(tl.float32)
        own = row + 2 * key_heads * KEY_DIM + head * VALUE_DIM
        value = tl.load(own + columns, columns < VALUE_DIM, 0.0).to(tl.float32)
        raw = steps + token * steps_stride + head
        step = _softplus(tl.load(raw).to(tl.float32) + bias)
        step = tl.minimum(tl.maximum(step, least_step), most_step)
        state *= tl.exp(rate * step)
        if skip is None:
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            news = value - tl.sum(state * key[:, None], 0)
            news /= 1.0 + tl.exp(-tl.load(raw + heads).to(tl.float32))
        else:
            news = value * step
        state += key[:, None] * news[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skip is not None:
            result += value * tl.load(skip + head)
        place = out + (token * heads + head) * VALUE_DIM + columns
        tl.store(place, result.to(out.dtype.element_ty), columns < VALUE_DIM)
        slot = tl.load(slots + token)
        if slot >= 0:
            target = _addresses(pool, plane_stride, block_ids + slot, floats, real, PLANES, PAGE)
            tl.store(target, state, real)
        token += 1


def recur(qkv: Tensor, steps: Tensor, rule: Recurrence, state: StatePlace, batch: Batch) -> Tensor:
    heads, steps = len(rule.rates), dense_rows(steps)
    out = _blank(qkv, heads * rule.value_dim, batch)
    recur_kernel[len(batch.table_starts), heads, ceil_div(rule.value_dim, BAND)](
        qkv.contiguous(),
        steps,
        rule.key_head_of,
        rule.rates,
        rule.step_bias,
        rule.skip,
        out,
        state.pool,
        *(getattr(batch, name) for name in _BATCH),
        steps.stride(0),
        state.pool.stride(0),
        state.offset,
        heads,
        rule.key_heads,
        *map(float, rule.step_limits),
        KEY_DIM=rule.key_dim,
        VALUE_DIM=rule.value_dim,
        PLANES=len(state.pool),
        PAGE=state.pool.shape[2],
        ROWS=power_of_two(rule.key_dim),
        WIDTH=BAND,
        enable_fp_fusion=False,
    )
    return out
