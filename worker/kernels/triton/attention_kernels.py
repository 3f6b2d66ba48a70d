"""Paged attention, as it runs on the device.

A query's keys fall into segments, and each segment into tiles, at fixed positions. A segment is
summed tile by tile, and segments are merged left to right, either by the program that summed them
or, when a context is split among programs, by `merge_kernel`. A tile or segment that a query
cannot see changes none of its bits. So with equal tile shapes, prefill, decode and split queries
all give the same result.

A running softmax is three values per query: its `peak` score, the `mass` of exp(score - peak), and
the values `mixed` with those weights.
"""

import triton
import triton.language as tl

from shoal.worker.kernels.triton.attention_runs import find_run, find_split_token, num_splits
from shoal.worker.kernels.triton.rounded_kv import from_codes, scale_pointer

MAX_SEGMENTS = tl.constexpr(128)
PARTIAL_EXTRA = tl.constexpr(4)  # a stored segment is mixed, peak, mass and padding to 16 bytes
NO_PEAK = tl.constexpr(-1e30)  # finite, so that exp(peak - peak) is never NaN
MERGE_UNROLL = tl.constexpr(4)

# Triton compiles a kernel again when an argument is 1 or a multiple of 16. These vary by step.
_PER_STEP = ["positions", "last_keys", "query_starts", "context_lens"]
_PER_STEP += ["num_sequences", "num_segments", "form"]


@triton.jit
def _window_start(position, window, CHUNKED: tl.constexpr):
    return position - (position % window if CHUNKED else window - 1)


@triton.jit
def _visible(
    first_position, last_key, context_len, window, CAUSAL: tl.constexpr, CHUNKED: tl.constexpr
):
    """The range of keys that consecutive queries can see between them."""
    start = tl.zeros_like(context_len)
    end = context_len
    if CAUSAL:
        end = tl.minimum(end, last_key + 1)
    if window is not None:
        start = tl.maximum(start, _window_start(first_position, window, CHUNKED))
    return start, end


@triton.jit
def _segments_of(segment_starts, start, end):
    starts = tl.load(segment_starts + tl.arange(0, MAX_SEGMENTS))
    return tl.sum((starts <= start).to(tl.int32), 0) - 1, tl.sum((starts < end).to(tl.int32), 0)


@triton.jit
def _empty(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    return peak, tl.full([ROWS], 0.0, tl.float32), tl.full([ROWS, WIDTH], 0.0, tl.float32)


@triton.jit
def _merge(peak, mass, mixed, next_peak, next_mass, next_mixed):
    top = tl.maximum(peak, next_peak)
    old = tl.exp(peak - top)
    new = tl.exp(next_peak - top)
    return top, mass * old + next_mass * new, mixed * old[:, None] + next_mixed * new[:, None]


@triton.jit
def _finish(peak, mass, mixed, sinks, heads, real):
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=real, other=0.0)
        top = tl.maximum(peak, sink)
        fade = tl.exp(peak - top)
        mass = mass * fade + tl.exp(sink - top)
        mixed = mixed * fade[:, None]
    return mixed / tl.where(mass > 0, mass, 1.0)[:, None]  # a padding sequence has no mass


@triton.jit
def _shape_scores(scores, distances, heads, real, softcap, relative_bias, reach):
    """Soft-cap and bias scaled scores. A distance is a key's position minus the query's."""
    if softcap is not None:
        scores = softcap * (1.0 - 2.0 / (tl.exp(scores * (2.0 / softcap)) + 1.0))  # a tanh
    if relative_bias is not None:
        columns = tl.minimum(tl.maximum(distances + reach, 0), 2 * reach)
        biases = relative_bias + heads[:, None] * (2 * reach + 1) + columns
        scores += tl.load(biases, mask=real[:, None], other=0.0)
    return scores


@triton.jit
def _scales(heads, within, live, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr):
    return tl.load(scale_pointer(heads, within, BLOCK_SIZE, HEAD_DIM), live, 0.0)


@triton.jit(do_not_specialize=[*_PER_STEP, "block_ids", "table_starts"])
def attention_kernel(
    queries,
    keys,
    values,
    out,
    partials,
    plan,
    positions,
    last_keys,
    query_starts,
    context_lens,
    block_ids,
    table_starts,
    head_groups,
    segment_starts,
    token_stride,
    head_stride,
    block_stride,
    kv_head_stride,
    num_sequences,
    num_segments,
    form,
    scale,
    softcap,
    window,
    sinks,
    relative_bias,
    reach,
    CAUSAL: tl.constexpr,
    CHUNKED: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUNDED: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SEGMENTED: tl.constexpr,
):
    """The grid is (each split of each run, groups of heads). A row is one head of one token.

    In latent attention a key is its value and then TAIL more elements, and `values` is None.
    """
    splits = num_splits(plan, num_sequences, form)
    sequence, token, place, count = find_run(
        plan, query_starts, num_sequences, form, splits, ROWS // GROUP
    )
    if count <= 0:
        return
    group = head_groups + 3 * tl.program_id(1)
    kv_offset = tl.load(group).to(tl.int64) * kv_head_stride
    table = block_ids + tl.load(table_starts + sequence)
    position = tl.load(positions + token)
    context_len = tl.load(context_lens + sequence)
    last_key = position + count - 1
    if last_keys is not None:
        last_key = tl.load(last_keys + token + count - 1)
    start, end = _visible(position, last_key, context_len, window, CAUSAL, CHUNKED)

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)[None, :]
    tokens = (token + rows // GROUP).to(tl.int64)
    heads = tl.load(group + 1) + rows % GROUP
    real = (rows // GROUP < count) & (rows % GROUP < tl.load(group + 2))
    wanted = real[:, None] & (dims < HEAD_DIM)
    query_rows = queries + tokens * token_stride + heads.to(tl.int64) * head_stride
    query = tl.load(query_rows[:, None] + dims, mask=wanted, other=0.0)
    if values is None:
        tail = HEAD_DIM + tl.arange(0, TAIL_WIDTH)[None, :]
        in_tail = tail < HEAD_DIM + TAIL
        query_tail = tl.load(query_rows[:, None] + tail, mask=real[:, None] & in_tail, other=0.0)
    query_positions = position + rows // GROUP
    query_lasts = query_positions
    if last_keys is not None:
        query_lasts = tl.load(last_keys + tokens, mask=real, other=0)

    if SEGMENTED:
        first, last = _segments_of(segment_starts, start, end)
    else:
        first = 0
        last = 1
    all_peak, all_mass, all_mixed = _empty(ROWS, WIDTH)
    for segment in range(first + tl.program_id(0) % splits, last, splits):
        low = start // TILE * TILE
        high = end
        if SEGMENTED:
            low = tl.maximum(low, tl.load(segment_starts + segment))
            high = tl.minimum(high, tl.load(segment_starts + segment + 1))
        peak, mass, mixed = _empty(ROWS, WIDTH)
        for tile in range(low, high, TILE):
            key_positions = tile + tl.arange(0, TILE)
            # Outside this range a block may be gone, and a slot may hold NaN.
            live = (key_positions >= start) & (key_positions < end)
            blocks = tl.load(table + key_positions // BLOCK_SIZE, mask=live, other=0)
            offsets = kv_offset + blocks.to(tl.int64) * block_stride
            within = key_positions % BLOCK_SIZE
            slots = (offsets + within * (HEAD_DIM + TAIL))[:, None]
            stored = live[:, None] & (dims < HEAD_DIM)
            key = tl.load(keys + slots + dims, mask=stored, other=0)
            value = key if values is None else tl.load(values + slots + dims, stored, other=0)
            if ROUNDED:
                key_scales = _scales(keys + offsets, within, live, BLOCK_SIZE, HEAD_DIM + TAIL)
                value_scales = key_scales
                if values is not None:
                    value_scales = _scales(values + offsets, within, live, BLOCK_SIZE, HEAD_DIM)
                key = from_codes(key).to(query.dtype)  # exactly; the scores take the scale
                value = (from_codes(value) * value_scales[:, None]).to(query.dtype)

            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if values is None:
                key_tail = tl.load(keys + slots + tail, mask=live[:, None] & in_tail, other=0)
                if ROUNDED:
                    key_tail = from_codes(key_tail).to(query.dtype)
                scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
            if ROUNDED:
                scores *= key_scales[None, :]
            scores *= scale
            distances = key_positions[None, :] - query_positions[:, None]
            scores = _shape_scores(scores, distances, heads, real, softcap, relative_bias, reach)
            seen = live[None, :]
            if CAUSAL:
                seen = seen & (key_positions[None, :] <= query_lasts[:, None])
            if window is not None:
                firsts = _window_start(query_positions, window, CHUNKED)
                seen = seen & (key_positions[None, :] >= firsts[:, None])
            scores = tl.where(seen, scores, float("-inf"))

            top = tl.maximum(peak, tl.max(scores, 1))
            fade = tl.exp(peak - top)
            weights = tl.exp(scores - top[:, None])
            peak = top
            mass = mass * fade + tl.sum(weights, 1)
            mixed = mixed * fade[:, None]
            mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")

        if not SEGMENTED:
            all_peak, all_mass, all_mixed = peak, mass, mixed
        elif splits == 1:
            all_peak, all_mass, all_mixed = _merge(all_peak, all_mass, all_mixed, peak, mass, mixed)
        else:
            index = ((place + rows // GROUP) * HEADS + heads).to(tl.int64) * num_segments + segment
            partial = partials + index * (WIDTH + PARTIAL_EXTRA)
            tl.store(partial[:, None] + dims, mixed, mask=real[:, None])
            tl.store(partial + WIDTH, peak, mask=real)
            tl.store(partial + WIDTH + 1, mass, mask=real)

    if splits == 1:
        result = _finish(all_peak, all_mass, all_mixed, sinks, heads, real)
        out_rows = out + (tokens * HEADS + heads) * HEAD_DIM
        tl.store(out_rows[:, None] + dims, result.to(out.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=_PER_STEP)
def merge_kernel(
    out,
    partials,
    plan,
    positions,
    last_keys,
    query_starts,
    context_lens,
    segment_starts,
    num_sequences,
    num_segments,
    form,
    window,
    sinks,
    CAUSAL: tl.constexpr,
    CHUNKED: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Join the segments of split contexts. The grid is (places of tokens, runs of heads)."""
    place = tl.program_id(0)
    sequence, token, exists = find_split_token(plan, query_starts, num_sequences, form, place)
    if not exists:
        return
    position = tl.load(positions + token)
    last_key = position
    if last_keys is not None:
        last_key = tl.load(last_keys + token)
    start, end = _visible(
        position, last_key, tl.load(context_lens + sequence), window, CAUSAL, CHUNKED
    )
    first, last = _segments_of(segment_starts, start, end)

    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)[None, :]
    real = heads < HEADS
    peak, mass, mixed = _empty(ROWS, WIDTH)
    for segment in range(first, last, MERGE_UNROLL):
        for step in tl.static_range(MERGE_UNROLL):  # lets the loads overlap
            index = (place * HEADS + heads).to(tl.int64) * num_segments + segment + step
            partial = partials + index * (WIDTH + PARTIAL_EXTRA)
            there = heads < tl.where(segment + step < last, HEADS, 0)
            next_mixed = tl.load(partial[:, None] + dims, mask=there[:, None], other=0.0)
            next_peak = tl.load(partial + WIDTH, mask=there, other=NO_PEAK)
            next_mass = tl.load(partial + WIDTH + 1, mask=there, other=0.0)
            peak, mass, mixed = _merge(peak, mass, mixed, next_peak, next_mass, next_mixed)

    result = _finish(peak, mass, mixed, sinks, heads, real).to(out.dtype.element_ty)
    out_rows = out + (token.to(tl.int64) * HEADS + heads) * HEAD_DIM
    tl.store(out_rows[:, None] + dims, result, mask=real[:, None] & (dims < HEAD_DIM))
