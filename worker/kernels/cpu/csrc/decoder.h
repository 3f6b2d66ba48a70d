// A whole forward pass of a Llama-family decoder. `Kernels.bind` in Python is the same, in small.
#pragma once

#include "attention.h"
#include "product.h"

typedef struct {
    const Decoder *decoder;
    const Layer *layer;
    const Batch *batch;
    float *qkv;
    int64_t tokens;
} Rotation;

static void rotate_head(float *restrict head, const float *restrict angles, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i], cos = angles[i], sin = angles[half + i];
        head[i] = low * cos - high * sin;
        head[half + i] = high * cos + low * sin;
    }
}

static void rotate_tokens(const void *job, Turn turn) {
    const Rotation *r = job;
    const Layer *layer = r->layer;
    const int64_t dim = layer->cache.head_dim, heads = layer->attention.heads;
    const int64_t kv_heads = layer->cache.heads, first = (int64_t)turn.task * ROWS_PER_TASK;
    for (int64_t token = first; token < MIN(r->tokens, first + ROWS_PER_TASK); token++) {
        float *row = r->qkv + token * layer->qkv.outputs;
        for (int64_t head = 0; head < heads + kv_heads; head++) {
            const float *norm = head < heads ? layer->query_norm : layer->key_norm;
            if (norm)
                add_norm(row + head * dim, NULL, norm, r->decoder->eps, dim, row + head * dim);
            rotate_head(row + head * dim, r->decoder->rotary + r->batch->positions[token] * dim,
                        dim / 2);
        }
        write_token(&layer->cache, r->batch->slots[token], FLOAT32, (char *)(row + heads * dim),
                    (char *)(row + (heads + kv_heads) * dim));
    }
}

static bool all_below(const int32_t *values, int64_t count, int64_t limit) {
    for (int64_t i = 0; i < count; i++)
        if (values[i] < 0 || values[i] >= limit) return false;
    return true;
}

// Queries and keys are normed and rotated where they lie.
static Status rotate_and_write(int threads, Rotation r) {
    if (!all_below(r.batch->positions, r.tokens, r.decoder->positions) ||
        !slots_are_valid(&r.layer->cache, r.batch->slots, r.tokens))
        return OUT_OF_RANGE;
    run_tasks(threads, ceil_div(r.tokens, ROWS_PER_TASK), rotate_tokens, &r);
    return OK;
}

typedef struct {
    int threads;
    const Decoder *decoder;
    Group *group;  // null for a single rank
    int64_t rows;
    float *residual;
    float *update;  // what the last block of the model has yet to add to the residual
    float *wide, *attended;
} Pass;

// wide = linear(norm(residual += update))
static void project_up(const Pass *pass, const float *update, const float *norm,
                       const Linear *linear, Gate gate, const Linear *following) {
    multiply(pass->threads,
             (Product){.x = float_rows(pass->residual, pass->decoder->hidden),
                       .out = float_rows(pass->wide, linear->outputs / (gate ? 2 : 1)),
                       .rows = pass->rows,
                       .linear = linear,
                       .gate = gate,
                       .following = following,
                       .norm = norm,
                       .update = update,
                       .eps = pass->decoder->eps});
}

// update = the sum over ranks of linear(x)
static Status project_down(const Pass *pass, float *x, const Linear *linear,
                           const Linear *following) {
    multiply(pass->threads, (Product){.x = float_rows(x, linear->inputs),
                                      .out = float_rows(pass->update, linear->outputs),
                                      .rows = pass->rows,
                                      .linear = linear,
                                      .following = following});
    return pass->group ? shoal_all_reduce(pass->group, pass->update, pass->rows * linear->outputs)
                       : OK;
}

static Status run_decoder(int threads, const Decoder *decoder, Group *group, const Batch *batches,
                          float *embeddings, int64_t tokens, const int32_t *scored,
                          int64_t scored_count, float *out) {
    if (!all_below(scored, scored_count, tokens)) return OUT_OF_RANGE;
    const int64_t hidden = decoder->hidden, room = round_up(MAX(tokens, scored_count), LANES);
    const Layer *last = decoder->layers + decoder->layer_count - 1;
    int64_t wide = 0, attended = 0;
    for (const Layer *layer = decoder->layers; layer <= last; layer++) {
        wide = MAX(wide, MAX(layer->qkv.outputs, layer->down.inputs));
        attended = MAX(attended, layer->output.inputs);
    }
    Pass pass = {threads, decoder, group, tokens, .residual = embeddings};
    pass.update = scratch(FOR_DECODER, 4 * room * (hidden + wide + attended));
    pass.wide = pass.update + room * hidden;
    pass.attended = pass.wide + room * wide;

    for (const Layer *layer = decoder->layers; layer <= last; layer++) {
        const Batch *batch = &batches[layer->group];
        if (!tables_are_valid(&layer->cache, &layer->attention, batch, tokens)) return OUT_OF_RANGE;
        project_up(&pass, layer == decoder->layers ? NULL : pass.update, layer->attention_norm,
                   &layer->qkv, NO_GATE, &layer->output);
        Status status =
            rotate_and_write(threads, (Rotation){decoder, layer, batch, pass.wide, tokens});
        if (status) return status;
        if (layer == last) {  // with their KV written, the tokens that are not scored are done
            for (int64_t i = 0; i < scored_count; i++)
                memcpy(out + i * hidden, embeddings + scored[i] * hidden, 4 * hidden);
            pass.residual = out;
            pass.rows = scored_count;
        }
        attend(threads, &layer->cache, &layer->attention, batch,
               float_rows(pass.wide, layer->qkv.outputs), layer == last ? scored : NULL, pass.rows,
               float_rows(pass.attended, layer->output.inputs));
        if ((status = project_down(&pass, pass.attended, &layer->output, &layer->gate_up)))
            return status;
        project_up(&pass, pass.update, layer->mlp_norm, &layer->gate_up, decoder->gate,
                   &layer->down);
        if ((status = project_down(&pass, pass.wide, &layer->down,
                                   layer == last ? NULL : &layer[1].qkv)))
            return status;
    }
    for (int64_t at = 0; at < scored_count * hidden; at += hidden)
        add_norm(out + at, pass.update + at, decoder->final_norm, decoder->eps, hidden, out + at);
    return OK;
}
