// Writing to and reading from the paged KV cache.
//
// One head of a block is a series of runs of up to RUN tokens. A run's values are [token][head_dim]
// and its keys are [head_dim][token], so that both products of attention go along rows.
#pragma once

#include "vector.h"

enum { RUN = 16, KEY_TILE = 64 };

// Some keys of one head of one sequence, all in one tile.
typedef struct {
    const int32_t *table;
    int head, from, to;
} Span;

INLINE int run_length(const Cache *cache) { return MIN(cache->block_size, RUN); }

INLINE int64_t offset_of(const Cache *cache, int64_t block, int head, int64_t token) {
    return block * cache->block_stride + head * cache->head_stride +
           token * cache->head_dim * size_of(cache->type);
}

static bool slots_are_valid(const Cache *cache, const int32_t *slots, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (slots[i] >= cache->blocks * cache->block_size) return false;
    return true;
}

// `keys` and `values` are one token's, [heads][head_dim].
static void write_token(const Cache *cache, int32_t slot, Type type, const char *keys,
                        const char *values) {
    if (slot < 0) return;
    const int64_t block = slot / cache->block_size, token = slot % cache->block_size;
    const int64_t dim = cache->head_dim, run = run_length(cache), place = token % run;
    char *key = scratch(FOR_TASK, dim * 4);
    for (int head = 0; head < cache->heads; head++) {
        convert(cache->type, cache->values + offset_of(cache, block, head, token), type,
                values + head * dim * size_of(type), dim);
        convert(cache->type, key, type, keys + head * dim * size_of(type), dim);
        char *to = cache->keys + offset_of(cache, block, head, token - place);
        if (cache->type == FLOAT32)
            for (int64_t d = 0; d < dim; d++) memcpy(to + (d * run + place) * 4, key + d * 4, 4);
        else
            for (int64_t d = 0; d < dim; d++) memcpy(to + (d * run + place) * 2, key + d * 2, 2);
    }
}

INLINE int64_t run_offset(const Cache *cache, const Span *span, int position) {
    int shift = __builtin_ctzll(cache->block_size);
    return offset_of(cache, span->table[position >> shift], span->head,
                     position & (cache->block_size - 1));
}

// Widen [rows][width] to float32, with `stride` between the rows, and prefetch as much elsewhere.
INLINE void widen_fixed(Type type, float *to, int64_t stride, const char *from, int64_t rows,
                        int64_t width, const char *ahead) {
    for (int64_t row = 0; row < rows; row++, to += stride) {
        int64_t i = 0;
        for (; i + RUN <= width; i += RUN, from += RUN * size_of(type), ahead += RUN * size_of(type)) {
            prefetch(ahead);
            UNROLLED for (int lane = 0; lane < RUN; lane += LANES)
                store(to + i + lane, load_as(type, from + lane * size_of(type)));
        }
        if (i == width) continue;
        convert(FLOAT32, to + i, type, from, width - i);
        from += (width - i) * size_of(type);
        ahead += (width - i) * size_of(type);
    }
}

INLINE void widen(Type type, float *to, int64_t stride, const char *from, int64_t rows,
                  int64_t width, const char *ahead) {
    if (type == FLOAT32) widen_fixed(FLOAT32, to, stride, from, rows, width, ahead);
    else if (type == BFLOAT16) widen_fixed(BFLOAT16, to, stride, from, rows, width, ahead);
    else widen_fixed(FLOAT16, to, stride, from, rows, width, ahead);
}

// Copy a span out as float32: keys to [head_dim][KEY_TILE], or values to [KEY_TILE][stride]. Whole
// runs are copied, so the caller must ignore what lies outside the span, which may be anything.
static void read_span(const Cache *cache, bool keys, const Span *span, const Span *upcoming,
                      float *to, int64_t stride) {
    const int run = run_length(cache);
    const char *stored = keys ? cache->keys : cache->values;
    int at = span->from & -run, ahead_at = upcoming->from & -run;
    for (; at < span->to; at += run, ahead_at += run) {
        const char *from = stored + run_offset(cache, span, at), *ahead = from;
        if (ahead_at < upcoming->to) ahead = stored + run_offset(cache, upcoming, ahead_at);
        if (!keys) widen(cache->type, to + at % KEY_TILE * stride, stride, from, run, cache->head_dim, ahead);
        else if (run == RUN) widen(cache->type, to + at % KEY_TILE, stride, from, cache->head_dim, RUN, ahead);
        else widen(cache->type, to + at % KEY_TILE, stride, from, cache->head_dim, run, ahead);
    }
    for (; ahead_at < upcoming->to; ahead_at += run) {
        const char *ahead = stored + run_offset(cache, upcoming, ahead_at);
        for (int64_t i = 0; i < run * cache->head_dim * size_of(cache->type); i += CACHE_LINE)
            prefetch(ahead + i);
    }
}
