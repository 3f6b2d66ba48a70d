// Writing to and reading from the paged KV cache.
//
// One head of a block is a series of runs of up to RUN tokens. A run's values are [token][head_dim]
// and its keys are [head_dim][token], so that both products of attention go along rows. Latent
// attention's keys are its values too, and lie as values do. Where the elements are 8-bit
// codes, the runs are followed by a float32 scale for each token of the block.
#pragma once

#include "rounded_kv.h"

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

INLINE int64_t scale_offset(const Cache *cache, int64_t block, int head, int64_t token) {
    return offset_of(cache, block, head, cache->block_size) + token * sizeof(float);
}

static bool slots_are_valid(const Cache *cache, const int32_t *slots, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (slots[i] >= cache->blocks * cache->block_size) return false;
    return true;
}

// Round and store one head of a token's keys, or of its values.
static void write_codes(const Cache *cache, bool keys, int32_t slot, int head, Type type,
                        const char *from) {
    const int64_t block = slot / cache->block_size, token = slot % cache->block_size;
    const int64_t stride = keys && cache->keys != cache->values ? run_length(cache) : 1;
    char *stored = keys ? cache->keys : cache->values;
    char *to = stored + offset_of(cache, block, head, token - token % stride) + token % stride;
    const float least = keys ? cache->least_key_scale : cache->least_value_scale;
    *(float *)(stored + scale_offset(cache, block, head, token)) =
        round_head(cache->code, least, (uint8_t *)to, stride, type, from, cache->head_dim);
}

// `keys` and `values` are one token's, [heads][head_dim].
static void write_token(const Cache *cache, int32_t slot, Type type, const char *keys,
                        const char *values) {
    if (slot < 0) return;
    const int64_t block = slot / cache->block_size, token = slot % cache->block_size;
    const int64_t dim = cache->head_dim, run = run_length(cache), place = token % run;
    char *key = scratch(FOR_TASK, dim * 4);
    for (int head = 0; head < cache->heads; head++) {
        if (cache->code) {
            write_codes(cache, true, slot, head, type, keys + head * dim * size_of(type));
            write_codes(cache, false, slot, head, type, values + head * dim * size_of(type));
            continue;
        }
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

INLINE int64_t run_scales_offset(const Cache *cache, const Span *span, int position) {
    int shift = __builtin_ctzll(cache->block_size);
    return scale_offset(cache, span->table[position >> shift], span->head,
                        position & (cache->block_size - 1));
}

// Fetches a span's keys and values a line at a time, from inside the loops that work on the span
// before it. Fetching in bursts would leave memory idle in between.
enum { STREAMS = 2 * KEY_TILE / RUN };
typedef struct {
    const char *runs[STREAMS];
    uint32_t done, lines;
} Lookahead;

static Lookahead look_ahead(const Cache *cache, const Span *span) {
    if (!span->to) return (Lookahead){0};
    const int run = run_length(cache);
    Lookahead ahead = {.lines = STREAMS *
                                ceil_div(run * cache->head_dim * size_of(cache->type), CACHE_LINE)};
    for (int i = 0; i < STREAMS / 2; i++) {
        const int position = MIN(span->from + i * run, span->to - 1) & -run;
        const int64_t offset = run_offset(cache, span, position);
        ahead.runs[2 * i] = cache->keys + offset;
        ahead.runs[2 * i + 1] = cache->values + offset;
        if (!cache->code) continue;
        prefetch(cache->keys + run_scales_offset(cache, span, position));
        prefetch(cache->values + run_scales_offset(cache, span, position));
    }
    return ahead;
}

// `done` stands in for `ahead->done`, so that a loop can keep it in a register.
INLINE void fetch_line(const Lookahead *ahead, uint32_t *done) {
    if (*done >= ahead->lines) return;
    prefetch(ahead->runs[*done % STREAMS] + *done / STREAMS * CACHE_LINE);
    ++*done;
}
