// Attention within texts that are whole in one step, so that nothing goes through the cache.
//
// A task is one head of one text. Its sums therefore depend on that text alone.
#pragma once

#include "vector.h"

enum {
    PANEL = 2 * LANES,  // columns of a tile of sums
    PANEL_ROWS = 6,
    QUERIES_AT_ONCE = 4 * PANEL_ROWS,  // they share each panel of keys or values that is fetched
    VALUES_AT_ONCE = 256,
};

typedef struct {
    const WholeAttention *attention;
    const int32_t *starts;
    const float *qkv;
    float *out;
} WholeTexts;

// One head of a text, in a task's own memory. Whatever pads it is zero.
typedef struct {
    int64_t length, padded, dim, width;  // the last two are a head's size, and that in whole panels
    float *keys;                         // [padded / PANEL][dim][PANEL]
    float *values;                       // [width / PANEL][length][PANEL]
    float *bias;                         // for each distance, from 1 - length on
    float *queries, *sums;               // [QUERIES_AT_ONCE][width]
    float *scores;                       // [QUERIES_AT_ONCE][padded + PANEL]
} TextHead;

// out = a @ panel, or out += a @ panel. The panel is [depth][PANEL].
INLINE void multiply_panel(bool adds, const float *a, int64_t a_stride, const float *panel,
                           int64_t depth, float *out, int64_t out_stride) {
    vec sums[PANEL_ROWS][2];
    EACH(r, PANEL_ROWS)
        EACH(v, 2) sums[r][v] = adds ? load(out + r * out_stride + v * LANES) : splat(0);
    for (int64_t k = 0; k < depth; k++, panel += PANEL) {
        const vec terms[] = {load(panel), load(panel + LANES)};
        EACH(r, PANEL_ROWS) {
            const vec factor = splat_word(a + r * a_stride + k);
            EACH(v, 2) sums[r][v] = add_products(1, sums[r][v], factor, terms[v]);
        }
    }
    EACH(r, PANEL_ROWS)
        EACH(v, 2) store(out + r * out_stride + v * LANES, sums[r][v]);
}

INLINE void copy_turned(const Rotation *rotation, int64_t position, const float *from, float scale,
                        int64_t dim, float *to, int64_t stride) {
    const int64_t half = rotation->width / 2;
    for (int64_t i = 0; i < half; i++) {
        const float *angles = rotation->table + position * rotation->width;
        const float cos = angles[i], sin = angles[half + i];
        to[i * stride] = (from[i] * cos - from[half + i] * sin) * scale;
        to[(half + i) * stride] = (from[half + i] * cos + from[i] * sin) * scale;
    }
    for (int64_t i = 2 * half; i < dim; i++) to[i * stride] = from[i] * scale;
}

// `qkv` is at the head's query, in the text's first row.
static TextHead open_head(const WholeAttention *attention, int head, const float *qkv,
                          int64_t length) {
    const AttentionSpec *spec = &attention->spec;
    const int64_t dim = attention->head_dim, part = spec->heads * dim;
    TextHead h = {length, round_up(length, PANEL), dim, round_up(dim, PANEL)};
    const int64_t of_queries = QUERIES_AT_ONCE * (2 * h.width + h.padded + PANEL);
    h.keys = scratch(FOR_TASK, 4 * (h.padded * (dim + h.width + 2) + of_queries));
    h.values = h.keys + h.padded * dim;
    h.bias = h.values + h.padded * h.width;
    h.queries = h.bias + 2 * h.padded;
    h.sums = h.queries + QUERIES_AT_ONCE * h.width;
    h.scores = h.sums + QUERIES_AT_ONCE * h.width;
    memset(h.keys + (h.padded - PANEL) * dim, 0, 4 * PANEL * dim);
    for (int64_t t = 0; t < length; t++) {
        const float *key = qkv + (3 * t + 1) * part, *value = key + part;
        // A head is a few lines in each of many rows, which no hardware foresees. Fetch the next.
        for (int64_t at = dim; at < 2 * dim; at += CACHE_LINE / 4)
            EACH(i, 3) prefetch(qkv + (3 * t + i) * part + at);
        float *to = h.keys + t / PANEL * PANEL * dim + t % PANEL;
        copy_turned(&attention->rotation, t, key, 1, dim, to, PANEL);
        for (int64_t d = 0; d < h.width; d += LANES)
            store(h.values + (d / PANEL * length + t) * PANEL + d % PANEL,
                  d < dim ? load_some(FLOAT32, value + d, dim - d) : splat(0));
    }
    const int64_t reach = spec->reach;
    for (int64_t i = 0; spec->relative_bias && i < length + h.padded; i++)
        h.bias[i] = spec->relative_bias[head * (2 * reach + 1) + reach +
                                        MAX(-reach, MIN(i + 1 - length, reach))];
    return h;
}

// Turn `count` scores into weights, of which there is room for `padded`. Returns their sum.
INLINE float weigh_row(float *scores, const float *bias, int64_t count, int64_t padded) {
    store(scores + count, splat(-INFINITY));
    vec peak = splat(-INFINITY), total = splat(0);
    for (int64_t i = 0; i < padded; i += LANES) {
        if (bias) store(scores + i, load(scores + i) + load(bias + i));
        peak = max_of(load(scores + i), peak);
    }
    peak = splat(largest_lane(peak));
    for (int64_t i = 0; i < padded; i += LANES) {
        const vec weights = exp_of(load(scores + i) - peak);
        store(scores + i, weights);
        total += weights;
    }
    return sum_of_lanes(total);
}

// For the `count` queries from position `first` on, which are in the head's memory.
static void attend_queries(const WholeAttention *attention, const TextHead *h, int64_t first,
                           int64_t count, float *out, int64_t out_stride) {
    const int64_t radius = attention->radius ? attention->radius : h->length;
    const int64_t from = MAX(first - radius, 0) / PANEL * PANEL;
    const int64_t keys = MIN(first + count + radius, h->length) - from;
    const int64_t stride = round_up(keys, PANEL) + PANEL, width = h->width;
    for (int64_t key = 0; key < keys; key += PANEL)
        for (int64_t r = 0; r < count; r += PANEL_ROWS)
            multiply_panel(false, h->queries + r * width, width, h->keys + (from + key) * h->dim,
                           h->dim, h->scores + r * stride + key, stride);
    float totals[QUERIES_AT_ONCE];
    for (int64_t r = 0; r < count; r++) {
        const float *bias = h->bias + h->length - 1 + from - first - r;
        totals[r] = weigh_row(h->scores + r * stride, attention->spec.relative_bias ? bias : NULL,
                              keys, round_up(keys, LANES));
    }
    memset(h->sums, 0, 4 * round_up(count, PANEL_ROWS) * width);
    for (int64_t d = 0; d < width; d += PANEL)
        for (int64_t key = 0; key < keys; key += VALUES_AT_ONCE)
            for (int64_t r = 0; r < count; r += PANEL_ROWS)
                multiply_panel(true, h->scores + r * stride + key, stride,
                               h->values + d * h->length + (from + key) * PANEL,
                               MIN(keys - key, VALUES_AT_ONCE), h->sums + r * width + d, width);
    for (int64_t r = 0; r < count; r++)
        for (int64_t d = 0; d < h->dim; d += LANES)
            store_some(FLOAT32, out + r * out_stride + d,
                       load(h->sums + r * width + d) * (1 / totals[r]), h->dim - d);
}

static void attend_head(const void *job, Turn turn) {
    const WholeTexts *texts = job;
    const WholeAttention *attention = texts->attention;
    const int64_t heads = attention->spec.heads, dim = attention->head_dim, part = heads * dim;
    const int64_t head = turn.task % heads, start = texts->starts[turn.task / heads];
    const int64_t length = texts->starts[turn.task / heads + 1] - start;
    if (!length) return;
    const float *qkv = texts->qkv + 3 * start * part + head * dim;
    const TextHead h = open_head(attention, head, qkv, length);
    for (int64_t first = 0; first < length; first += QUERIES_AT_ONCE) {
        const int64_t count = MIN(length - first, QUERIES_AT_ONCE);
        for (int64_t r = 0; r < count; r++)
            copy_turned(&attention->rotation, first + r, qkv + 3 * (first + r) * part,
                        attention->spec.scale, dim, h.queries + r * h.width, 1);
        memset(h.queries + count * h.width, 0, 4 * (round_up(count, PANEL_ROWS) - count) * h.width);
        attend_queries(attention, &h, first, count,
                       texts->out + (start + first) * part + head * dim, part);
    }
}

static Status attend_whole(int threads, const WholeAttention *attention, const int32_t *starts,
                           int64_t texts, const float *qkv, int64_t tokens, float *out) {
    const Rotation *rotation = &attention->rotation;
    if (starts[0] || starts[texts] != tokens || rotation->width > attention->head_dim)
        return OUT_OF_RANGE;
    for (int64_t text = 0; text < texts; text++) {
        const int64_t length = starts[text + 1] - starts[text];
        if (length < 0 || (rotation->width && length > rotation->positions)) return OUT_OF_RANGE;
    }
    run_tasks(threads, texts * attention->spec.heads, attend_head,
              &(WholeTexts){attention, starts, qkv, out});
    return OK;
}
