// Norms and rotates each head of the queries and keys where it lies, and stores the KV.
#pragma once

#include "cache.h"
#include "norm.h"

typedef struct {
    const Attention *attention;
    const Batch *batch;
    float *qkv;
    int64_t tokens;
} Turning;

INLINE const int32_t *turning_positions(const Batch *batch) {
    return batch->rotary_positions ? batch->rotary_positions : batch->positions;
}

static void rotate_head(float *restrict head, const float *restrict angles, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i], cos = angles[i], sin = angles[half + i];
        head[i] = low * cos - high * sin;
        head[half + i] = high * cos + low * sin;
    }
}

static void rotate_tokens(const void *job, Turn turn) {
    const Turning *t = job;
    const Cache *cache = &t->attention->cache;
    const Rotation *rotation = &t->attention->rotation;
    const int64_t dim = cache->head_dim, heads = t->attention->spec.heads;
    const int64_t kv_heads = rotation->stores_kv ? cache->heads : 0;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK;
    for (int64_t token = first; token < MIN(t->tokens, first + ROWS_PER_TASK); token++) {
        float *row = t->qkv + token * ((heads + 2 * kv_heads) * dim + t->attention->gates);
        float *values = row + (heads + kv_heads) * dim;
        for (int64_t head = 0; head < heads + kv_heads; head++) {
            const Norm norm = head < heads ? rotation->query_norm : rotation->key_norm;
            if (norm.weight) add_norm(row + head * dim, NULL, norm, dim, row + head * dim);
            if (rotation->table)
                rotate_head(row + head * dim,
                            rotation->table + turning_positions(t->batch)[token] * rotation->width,
                            rotation->width / 2);
        }
        if (rotation->growth_span) {
            const int64_t spans = (t->batch->positions[token] + 1) / rotation->growth_span;
            const float factor = 1 + rotation->growth_rate * (float)log1p(spans);
            for (int64_t i = 0; i < heads * dim; i++) row[i] *= factor;
        }
        for (int64_t at = 0; rotation->value_norm.weight && at < kv_heads * dim; at += dim)
            add_norm(values + at, NULL, rotation->value_norm, dim, values + at);
        if (rotation->stores_kv)
            write_token(cache, t->batch->slots[token], FLOAT32, (char *)(row + heads * dim),
                        (char *)values);
    }
}

static bool all_below(const int32_t *values, int64_t count, int64_t limit) {
    for (int64_t i = 0; i < count; i++)
        if (values[i] < 0 || values[i] >= limit) return false;
    return true;
}

static Status rotate_and_write(int threads, const Attention *attention, const Batch *batch,
                               float *qkv, int64_t tokens) {
    const Rotation *rotation = &attention->rotation;
    if ((rotation->table && !all_below(turning_positions(batch), tokens, rotation->positions)) ||
        !slots_are_valid(&attention->cache, batch->slots, tokens))
        return OUT_OF_RANGE;
    run_tasks(threads, ceil_div(tokens, ROWS_PER_TASK), rotate_tokens,
              &(Turning){attention, batch, qkv, tokens});
    return OK;
}
