// How a weight matrix lies in memory.
//
// It is cut into strips of STRIP outputs. A strip is a series of pairs of inputs: [STRIP][2] in
// bfloat16, where the two share a 32-bit word, and [2][STRIP] in the other types. The cache lines
// of that series are then dealt round among planes. A core that reads many planes at once keeps
// its prefetcher busy on as many pages, and draws far more bandwidth than from one stream.
#pragma once

#include "vector.h"

enum { STRIP = 32, CHUNK = 32, CODED_CHUNK = 64, PAGE = 4096 };  // inputs are padded to whole chunks

// Ice Lake reads fastest from 16 planes. Zen 3 and 5 do from 4, and lose up to a fifth with more.
// The matrix unit wants one stride between all the pairs of a chunk.
INLINE int plane_count(Type type) {
    (void)type;
#if defined(USE_AMX)
    return type == BFLOAT16 ? 32 : 16;
#elif defined(USE_AVX512_BF16)
    return 4;
#else
    return LANES == 16 ? 16 : 4;
#endif
}

INLINE int lines_per_pair(Type type) { return 2 * STRIP * size_of(type) / CACHE_LINE; }
INLINE int pairs_per_round(Type type) { return plane_count(type) / lines_per_pair(type); }
INLINE int64_t strip_count(const Linear *linear) { return ceil_div(linear->outputs, STRIP); }

// How much of each plane one strip takes.
INLINE int64_t strip_bytes(const Linear *linear) {
    if (linear->coding.code)
        return round_up(linear->inputs, CODED_CHUNK) * bits_of(linear->coding.code) *
               (STRIP / 8) / plane_count(FLOAT32);
    return round_up(linear->inputs, CHUNK) / 2 / pairs_per_round(linear->type) * CACHE_LINE;
}

// An odd count of pages and a share of one more, so that the planes fall into different sets of the
// caches and the TLB, and reach the ends of their pages at different times.
INLINE int64_t plane_bytes(const Linear *linear) {
    const int64_t pages = ceil_div(strip_count(linear) * strip_bytes(linear), PAGE) | 1;
    return pages * PAGE + PAGE / plane_count(linear->type);
}

// From the start of a pair to the weight of its input `half` for output `column`.
INLINE int64_t place_in_pair(Type type, int64_t plane, int half, int column) {
    const int byte = (type == BFLOAT16 ? 2 * column + half : half * STRIP + column) * size_of(type);
    return byte / CACHE_LINE * plane + byte % CACHE_LINE;
}

// The weights of LANES outputs for one input.
INLINE vec load_weights(Type type, const char *pair, int64_t plane, int half, int column) {
    if (type != BFLOAT16) return load_as(type, pair + place_in_pair(type, plane, half, column));
    uvec both = (uvec)load(pair + place_in_pair(type, plane, 0, column));
    return (vec)(half ? both & 0xffff0000 : both << 16);
}

// Copy the weights of one output from `row` into their places, or else back.
INLINE void move_row_fixed(Type type, const Linear *linear, int64_t output, char *row,
                           bool inward) {
    const int64_t plane = plane_bytes(linear), inputs = linear->inputs, size = size_of(type);
    char *strip = linear->weight + output / STRIP * strip_bytes(linear);
    char *starts[] = {strip + place_in_pair(type, plane, 0, output % STRIP),
                      strip + place_in_pair(type, plane, 1, output % STRIP)};
    for (uint64_t k = 0; k < (uint64_t)inputs; k++) {
        const uint64_t line = k / 2 * lines_per_pair(type);
        char *place = starts[k % 2] + line % plane_count(type) * plane +
                      line / plane_count(type) * CACHE_LINE;
        memcpy(inward ? place : row + k * size, inward ? row + k * size : place, size);
    }
}

INLINE void move_row(const Linear *linear, int64_t output, char *row, bool inward) {
    switch (linear->type) {
        case FLOAT32: move_row_fixed(FLOAT32, linear, output, row, inward); break;
        case BFLOAT16: move_row_fixed(BFLOAT16, linear, output, row, inward); break;
        default: move_row_fixed(FLOAT16, linear, output, row, inward); break;
    }
}

// Plain rows of a weight: those of the outputs from `first` on, or those in `ids`.
typedef struct {
    const Linear *linear;
    Rows rows;
    int64_t count, first;
    const int64_t *ids;
} WeightRows;

static void pack_strip(const void *job, Turn turn) {
    const WeightRows *w = job;
    for (int64_t row = turn.task * STRIP; row < MIN(w->count, (turn.task + 1) * STRIP); row++)
        move_row(w->linear, w->first + row, row_at(w->rows, row), true);
}

static void look_up_row(const void *job, Turn turn) {
    const WeightRows *w = job;
    const Linear *linear = w->linear;
    const int64_t id = w->ids[turn.task];
    char *stored = scratch(FOR_TASK, linear->inputs * size_of(linear->type));
    float *row = (float *)row_at(w->rows, turn.task);
    move_row(linear, id, stored, false);
    convert(FLOAT32, row, linear->type, stored, linear->inputs);
}
