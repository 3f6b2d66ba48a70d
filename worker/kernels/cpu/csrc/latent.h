// Latent attention's own steps. ../../latent.py has the whole of it, in small.
#pragma once

#include "attention.h"
#include "experts.h"
#include "pieces.h"
#include "rotation.h"

enum { FEWEST_HEADS = 4 };  // of a task; with fewer it spends its time copying keys

// Float32 rows: one of `turning` and of `queries` for each head of each token.
typedef struct {
    const LatentRotation *rotation;
    const Cache *cache;
    const Batch *batch;
    Rows turning, keys, queries;
    int64_t tokens, heads;
} LatentTurning;

static void rotate_latent_token(const void *job, Turn turn) {
    const LatentTurning *t = job;
    const Cache *cache = t->cache;
    const int64_t token = turn.task, width = t->rotation->width, latent = cache->head_dim - width;
    const float *angles = t->rotation->table + t->batch->positions[token] * width;
    for (int64_t row = token * t->heads; row < (token + 1) * t->heads; row++) {
        float *tail = (float *)row_at(t->queries, row) + latent;
        rotate_head(memcpy(tail, row_at(t->turning, row), 4 * width), angles, width / 2);
    }
    const int32_t slot = t->batch->slots[token];
    if (slot < 0) return;
    float *key = scratch(FOR_TASK, 4 * cache->head_dim);
    memcpy(key, row_at(t->keys, token), 4 * cache->head_dim);
    add_norm(key, NULL, t->rotation->norm, latent, key);
    rotate_head(key + latent, angles, width / 2);
    const int64_t offset = offset_of(cache, slot / cache->block_size, 0, slot % cache->block_size);
    if (cache->code)
        write_codes(cache, true, slot, 0, FLOAT32, (char *)key);
    else
        convert(cache->type, cache->keys + offset, FLOAT32, key, cache->head_dim);
}

// Store the keys, and fill in the end of each query.
static Status rotate_latents(int threads, LatentTurning t) {
    if (!all_below(t.batch->positions, t.tokens, t.rotation->positions) ||
        !slots_are_valid(t.cache, t.batch->slots, t.tokens))
        return OUT_OF_RANGE;
    run_tasks(threads, t.tokens, rotate_latent_token, &t);
    return OK;
}

// A task has one KV head, so with a single one a decode would keep a single thread busy. Here the
// query heads are dealt among several KV heads that all lie at the same address.
static void attend_to_latents(int threads, Cache cache, AttentionSpec spec, const Batch *batch,
                              Rows queries, const int32_t *rows, int64_t count, Rows out) {
    if (!count) return;
    cache.heads = MIN(ceil_div(threads, count), ceil_div(spec.heads, FEWEST_HEADS));
    cache.heads = MAX(cache.heads, ceil_div(spec.heads, MAX_TEAM_ROWS));
    cache.head_stride = 0;
    int32_t kv_head_of[spec.heads];
    for (int64_t head = 0; head < spec.heads; head++)
        kv_head_of[head] = head * cache.heads / spec.heads;
    spec.kv_head_of = kv_head_of;
    attend(threads, &cache, &spec, batch, queries, rows, count, out);
}

// Each token has a row of `x` and of `out` for each head. `heads` has room for as many numbers.
static void multiply_by_head(int threads, const ExpertStack *stack, int32_t *heads, Rows x,
                             int64_t tokens, Rows out) {
    const int64_t rows = tokens * stack->count;
    for (int64_t row = 0; row < rows; row++) heads[row] = row % stack->count;
    multiply_grouped(threads, stack, &(ExpertChoice){heads, NULL, tokens, stack->count}, x, rows,
                     NULL, out);
}

// Each token's queries, head by head, from the start of its row of `opened`.
static void expand_queries(int threads, const Latent *l, Rows opened, int64_t tokens, Rows out) {
    if (l->query_norm.weight)
        multiply_any(threads, (Product){opened, out, tokens, &l->query_up, .norm = l->query_norm});
    else
        for (int64_t row = 0; row < tokens; row++)
            memcpy(row_at(out, row), row_at(opened, row), out.stride);
}

// All between the opening and the closing. Only `count` tokens attend, as in `attend`.
static Status apply_latent(int threads, const Latent *l, const Batch *batch, Rows opened,
                           int64_t tokens, const int32_t *rows, int64_t count, float *out) {
    const int64_t heads = l->spec.heads, dim = l->cache.head_dim, latent = l->spec.latent;
    const int64_t still = l->into_latent.linear.inputs, narrow = still + l->rotation.width;
    const int64_t room = MAX(tokens, count) * heads;
    if (!tables_are_valid(&l->cache, &l->spec, batch, tokens)) return OUT_OF_RANGE;
    float *expanded = scratch(FOR_BODY, 4 * room * (narrow + dim + latent + 1));
    float *queries = expanded + room * narrow, *gathered = queries + room * dim;
    int32_t *numbers = (int32_t *)(gathered + room * latent);

    expand_queries(threads, l, opened, tokens, float_rows(expanded, heads * narrow));
    multiply_by_head(threads, &l->into_latent, numbers, float_rows(expanded, narrow), tokens,
                     float_rows(queries, dim));
    const Rows keys = {opened.data + opened.stride - 4 * dim, opened.stride, FLOAT32};
    const Status status = rotate_latents(
        threads, (LatentTurning){&l->rotation, &l->cache, batch, float_rows(expanded + still, narrow),
                                 keys, float_rows(queries, dim), tokens, heads});
    if (status) return status;
    attend_to_latents(threads, l->cache, l->spec, batch, float_rows(queries, heads * dim), rows,
                      count, float_rows(gathered, heads * latent));
    multiply_by_head(threads, &l->out_of_latent, numbers, float_rows(gathered, latent), count,
                     float_rows(out, l->out_of_latent.outputs));
    return OK;
}
