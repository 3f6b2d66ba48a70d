// Rounds a row of activations to integers, a span of inputs at a time.
//
// Nothing here looks beyond the row, so its result depends on neither the batch nor the ranks.
#pragma once

#include "codes.h"
#include "tile.h"

// An input this many times the row's mean size would take its neighbours' precision with it, so it
// stays a float. No more than one input in so many can be that large.
// Beside the error of 4-bit weights, only the worst matter.
INLINE int outlier_ratio(Code code) { return bits_of(code) == 8 ? 16 : 32; }

// A tile is [spans][TILE_ROWS] of these, each followed by its integers, and then [TILE_ROWS] lists
// of outliers.
typedef struct {
    float scale, total;  // the total is of the rounded activations
    int32_t first_sum, unused;
} RoundedSpan;

typedef struct {
    int32_t input;  // -1 ends a list
    float value;
} Outlier;

INLINE bool rounds_inputs(const Linear *linear) {
    return HAS_DOTS && linear->coding.may_round && linear->coding.code != CODE_E4M3;
}

INLINE int longest_span(Code code) { return bits_of(code) == 4 ? 32 : 64; }
INLINE int span_bytes(Code code) { return sizeof(RoundedSpan) + longest_span(code); }

typedef struct {
    Code code;
    int64_t inputs, span, spans;  // no span crosses from one of the weight's groups to another
    int64_t list_length;          // room for a row's outliers
} Rounding;

INLINE Rounding rounding_for(const Linear *linear) {
    const Coding *c = &linear->coding;
    const int bits = __builtin_ctzll(c->group | longest_span(c->code));
    return (Rounding){c->code, linear->inputs, 1 << bits,
                      (linear->inputs + (1 << bits) - 1) >> bits,
                      linear->inputs / outlier_ratio(c->code) + 2};
}

INLINE int64_t place_of_outliers(const Rounding *r, int row) {
    return r->spans * TILE_ROWS * span_bytes(r->code) + row * r->list_length * sizeof(Outlier);
}

// With a line to spare, as the matrix unit reads a whole one from a shorter span.
INLINE int64_t rounded_tile_bytes(const Rounding *r) {
    return round_up(place_of_outliers(r, TILE_ROWS), CACHE_LINE) + CACHE_LINE;
}

INLINE vec size_of_each(vec x) { return (vec)((uvec)x & 0x7fffffff); }

// The size that becomes 127.
INLINE float reach_of(Code code, const float *x, int count) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof(vec))));
    vec largest = splat(1e-30f);
    for (int i = 0; i < count; i += LANES) {
        const vec each = load(x + i);
        largest = max_of(size_of_each(each), largest);
        if (limits_pairs(code))
            largest = max_of(size_of_each(each + (vec)((pairs)each >> 32)), largest);
    }
    return largest_lane(largest);
}

INLINE void round_span(Code code, RoundedSpan *span, const float *x, int count, float reach) {
    const vec factor = splat(127 / reach), rounder = splat(0x1.8p23f);
    ivec totals = {0};
    for (int i = 0; i < count; i += LANES) {
        const ivec rounded = (ivec)fma_of(load(x + i), factor, rounder) - (ivec)rounder;
        store_bytes((char *)(span + 1) + i, rounded);
        totals += rounded;
    }
    typedef int32_t four __attribute__((vector_size(16)));
    four parts[LANES / 4], folded = {0};
    memcpy(parts, &totals, sizeof totals);
    EACH(i, LANES / 4) folded += parts[i];
    // A short sum takes two of every four inputs.
    const int32_t low = folded[0] + folded[1], high = folded[2] + folded[3];
    const uint32_t offset = -operand_offset(code);
    span->scale = reach / 127 * (code == CODE_E2M1 ? 0.5f : 1);
    span->total = (low + high) * span->scale;
    span->first_sum = has_short_sums(code) ? (offset * low & 0xffff) | offset * high << 16
                                           : offset * (low + high);
}

INLINE void round_spans(Code code, int count, const Rounding *r, char *tile, int row, float *x) {
    vec sizes = splat(0);
    for (int64_t i = 0; i < r->spans * count; i += LANES) sizes += size_of_each(load(x + i));
    const float mean = sum_of_lanes(sizes) / MAX(r->inputs, 1);
    const float limit = MAX(1e-30f, outlier_ratio(code) * mean);
    Outlier *outlier = (Outlier *)(tile + place_of_outliers(r, row));
    for (int64_t s = 0; s < r->spans; s++, x += count) {
        float reach = reach_of(code, x, count);
        if (reach > limit) {
            for (int i = 0; i < count; i++)
                if (fabsf(x[i]) > limit) *outlier++ = (Outlier){s * count + i, x[i]}, x[i] = 0;
            reach = reach_of(code, x, count);
        }
        RoundedSpan *span = (RoundedSpan *)(tile + (s * TILE_ROWS + row) * span_bytes(code));
        round_span(code, span, x, count, reach);
        span->scale += 0 * mean;  // NaN and infinity must not turn into numbers
    }
    outlier->input = -1;
}

// Spans of the usual length get loops of their own.
INLINE void round_row_fixed(Code code, const Rounding *r, char *tile, int row, float *x) {
    if (r->span == longest_span(code))
        round_spans(code, longest_span(code), r, tile, row, x);
    else
        round_spans(code, r->span, r, tile, row, x);
}

static void round_row(const Linear *linear, char *tile, int row, Type type, const char *from) {
    const Rounding r = rounding_for(linear);
    float *x = scratch(FOR_CODES, 4 * r.spans * r.span);
    if (type == FLOAT32)
        memcpy(x, from, 4 * r.inputs);
    else
        convert(FLOAT32, x, type, from, r.inputs);
    memset(x + r.inputs, 0, 4 * (r.spans * r.span - r.inputs));
    if (r.code == CODE_INT8)
        round_row_fixed(CODE_INT8, &r, tile, row, x);
    else
        round_row_fixed(r.code == CODE_INT4 ? CODE_INT4 : CODE_E2M1, &r, tile, row, x);
}
