// The delta rule and Mamba-2, token by token.
//
// A head's value columns do not mix. So its state is stored in bands of BAND columns, each
// [key_dim][columns], and one band at a time stays in the first-level cache for a whole prompt.
#pragma once

#include "state.h"

enum { BAND_VECTORS = 4, BAND = BAND_VECTORS * LANES };

// What one token does to one head.
typedef struct {
    float decay, share;
} Step;

typedef struct {
    const Recurrence *rule;
    const Batch *batch;
    float *qkv, *out;
    Rows raw_steps;
    Step *steps;
    int64_t tokens, stride, bands;  // the stride is of `qkv`, and the bands are of one head
} Recurring;

static void scale_to_length(float *x, int64_t width, float length) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        const vec value = load_some(FLOAT32, x + i, width - i);
        squares = fma_of(value, value, squares);
    }
    const float factor = length / sqrtf(sum_of_lanes(squares) + 1e-6f);
    for (int64_t i = 0; i < width; i++) x[i] *= factor;
}

static void prepare_tokens(const void *job, Turn turn) {
    const Recurring *r = job;
    const Recurrence *rule = r->rule;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, dim = rule->key_dim;
    for (int64_t token = first; token < MIN(r->tokens, first + ROWS_PER_TASK); token++) {
        const float *raw = (float *)row_at(r->raw_steps, token);
        for (int64_t head = 0; head < rule->heads; head++) {
            float step = raw[head] + rule->step_bias[head];
            if (step < 20) step = log1pf(expf(step));
            step = MIN(MAX(step, rule->least_step), rule->most_step);
            r->steps[token * rule->heads + head] =
                (Step){expf(rule->rates[head] * step),
                       rule->skip ? step : 1 / (1 + expf(-raw[rule->heads + head]))};
        }
        for (int64_t head = 0; !rule->skip && head < 2 * rule->key_heads; head++)
            scale_to_length(r->qkv + token * r->stride + head * dim, dim,
                            head < rule->key_heads ? 1 / sqrtf(dim) : 1);
    }
}

// One token, and one band of one head.
typedef struct {
    const float *query, *key, *value, *skip;
    float *state, *out;
    int64_t key_dim;
    Step step;
    const char *ahead;  // a band's worth of memory to fetch meanwhile
} Update;

INLINE vec load_part(const float *row, int part, int columns) {
    const int count = columns - part * LANES;
    return count > 0 ? load_some(FLOAT32, row + part * LANES, count) : splat(0);
}

INLINE void store_part(float *row, int part, int columns, vec x) {
    if (columns > part * LANES) store_some(FLOAT32, row + part * LANES, x, columns - part * LANES);
}

INLINE void update_band(int columns, const Update u) {
    const vec decay = splat(u.step.decay);
    vec news[BAND_VECTORS], sums[BAND_VECTORS];
    EACH(v, BAND_VECTORS) news[v] = sums[v] = splat(0);
    for (int64_t k = 0; !u.skip && k < u.key_dim; k++)  // what the state already says of this key
        EACH(v, BAND_VECTORS)
            news[v] = fma_of(load_part(u.state + k * columns, v, columns), splat(u.key[k]), news[v]);
    EACH(v, BAND_VECTORS)
        news[v] = (load_part(u.value, v, columns) - news[v] * decay) * u.step.share;
    for (int64_t k = 0; k < u.key_dim; k++) {
        float *row = u.state + k * columns;
        const vec key = splat(u.key[k]), query = splat(u.query[k]);
        EVERY(at, 4 * BAND, CACHE_LINE) prefetch(u.ahead + 4 * BAND * k + at);
        EACH(v, BAND_VECTORS) {
            const vec updated = fma_of(key, news[v], load_part(row, v, columns) * decay);
            store_part(row, v, columns, updated);
            sums[v] = fma_of(updated, query, sums[v]);
        }
    }
    EACH(v, BAND_VECTORS) {
        if (u.skip) sums[v] = fma_of(load_part(u.value, v, columns), splat(*u.skip), sums[v]);
        store_part(u.out, v, columns, sums[v]);
    }
}

typedef struct {
    int64_t sequence, head, column, columns, at;
} Band;

INLINE Band band_of(const Recurring *r, int64_t task) {
    const Recurrence *rule = r->rule;
    Band b = {task / r->bands / rule->heads, task / r->bands % rule->heads, task % r->bands * BAND};
    b.columns = MIN(BAND, rule->value_dim - b.column);
    b.at = (b.head * rule->value_dim + b.column) * rule->key_dim;
    return b;
}

// Where the task's band begins in the pool, or null if it reads none.
static const float *stored_band(const Recurring *r, int task) {
    if (task < 0) return NULL;
    const Band b = band_of(r, task);
    const int32_t *starts = r->batch->query_starts + b.sequence;
    if (starts[0] == starts[1] || !r->batch->positions[starts[0]]) return NULL;
    const int32_t *table = r->batch->block_ids + r->batch->table_starts[b.sequence];
    return find_floats(&r->rule->state, table, b.at, &(int64_t){0});
}

static void recur_band(const void *job, Turn turn) {
    const Recurring *r = job;
    const Recurrence *rule = r->rule;
    const Band b = band_of(r, turn.task);
    const int64_t start = r->batch->query_starts[b.sequence];
    const int64_t end = r->batch->query_starts[b.sequence + 1];
    if (start == end) return;

    const int64_t keys = rule->key_heads * rule->key_dim, count = rule->key_dim * b.columns;
    const int64_t column = b.head * rule->value_dim + b.column;
    const float *upcoming = stored_band(r, turn.next);
    Update u = {.skip = rule->skip ? rule->skip + b.head : NULL,
                .state = scratch(FOR_TASK, 4 * count),
                .key_dim = rule->key_dim};
    read_state(&rule->state, r->batch, b.sequence, b.at, count, u.state);
    for (int64_t token = start; token < end; token++) {
        const float *row = r->qkv + token * r->stride;
        u.query = row + rule->key_head_of[b.head] * rule->key_dim;
        u.key = u.query + keys;
        u.value = row + 2 * keys + column;
        u.out = r->out + token * rule->heads * rule->value_dim + column;
        u.step = r->steps[token * rule->heads + b.head];
        u.ahead = (const char *)(upcoming && token + 1 == end ? upcoming : u.state);
        for (int64_t at = 0; token + 1 < end && at < rule->key_dim; at += CACHE_LINE / 4) {
            prefetch(u.query + r->stride + at);
            prefetch(u.key + r->stride + at);
        }
        if (b.columns == BAND)
            update_band(BAND, u);
        else
            update_band(b.columns, u);
        write_state(&rule->state, r->batch, token, b.at, count, u.state);
    }
}

static Status recur(int threads, const Recurrence *rule, const Batch *batch, float *qkv, Rows *steps,
                    int64_t tokens, float *out) {
    const int64_t values = rule->heads * rule->value_dim;
    if (!states_are_valid(&rule->state, values * rule->key_dim, batch, tokens)) return OUT_OF_RANGE;
    Recurring r = {rule, batch, qkv, out, *steps, .tokens = tokens,
                   .steps = scratch(FOR_STEPS, tokens * rule->heads * sizeof(Step)),
                   .stride = 2 * rule->key_heads * rule->key_dim + values,
                   .bands = ceil_div(rule->value_dim, BAND)};
    run_tasks(threads, ceil_div(tokens, ROWS_PER_TASK), prepare_tokens, &r);
    run_tasks(threads, batch->sequences * rule->heads * r.bands, recur_band, &r);
    return OK;
}
