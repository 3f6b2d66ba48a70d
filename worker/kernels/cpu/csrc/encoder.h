// A whole encoder. Between two attentions every row is on its own, so a task takes a few rows
// through all the products there, and what lies between them stays in its core's cache.
#pragma once

#include "direct_product.h"
#include "product.h"
#include "whole_attention.h"

enum { STRETCH_ROWS = 96, LEAST_STRETCH_ROWS = 24 };

// The rest of one layer after its attention, and the start of the next. Either may be null.
typedef struct {
    const Encoder *encoder;
    const EncoderLayer *ending, *starting;
    float *residual, *attended, *qkv, *out;
    int64_t rows, tasks;
} Stretch;

static void project(int threads, const Linear *linear, float *x, int64_t rows, bool with_gelu,
                    float *out) {
    const Rows from = float_rows(x, linear->inputs), to = float_rows(out, linear->outputs);
    if (threads == 1 && is_direct(linear, rows)) {
        multiply_directly(linear, from, rows, with_gelu, to);
        return;
    }
    multiply(threads, (Product){.x = from, .out = to, .rows = rows, .linear = linear});
    if (with_gelu) gelu(threads, out, rows * linear->outputs);
}

static void run_stretch(int threads, const Stretch *s, int64_t first, int64_t rows) {
    const EncoderLayer *layer = s->ending, *next = s->starting;
    const int64_t hidden = s->encoder->layers->qkv.inputs, at = first * hidden;
    float *residual = s->residual + at, *x = residual;
    if (layer) {
        const int64_t width = layer->up.outputs;
        float *update = scratch(FOR_BODY, 4 * rows * (2 * hidden + width + layer->factors.outputs));
        float *inner = update + 2 * rows * hidden, *factors = inner + rows * width;
        if (!s->encoder->norms_residual) x = update + rows * hidden;
        project(threads, &layer->output, s->attended + at, rows, false, update);
        add_layer_norm(threads, residual, update, rows, hidden, &layer->attention_norm, x);
        project(threads, &layer->up, x, rows, true, inner);
        if (layer->factors.outputs) {
            project(threads, &layer->factors, x, rows, false, factors);
            for (int64_t i = 0; i < rows * width; i++) inner[i] *= factors[i];
        }
        project(threads, &layer->down, inner, rows, false, update);
        if (!next) x = s->out + at;
        add_layer_norm(threads, residual, update, rows, hidden, &layer->mlp_norm, x);
    }
    if (next) project(threads, &next->qkv, x, rows, false, s->qkv + 3 * at);
}

static void stretch_task(const void *job, Turn turn) {
    const Stretch *s = job;
    const int64_t tiles = ceil_div(s->rows, TILE_ROWS);
    const int64_t first = tiles * turn.task / s->tasks * TILE_ROWS;
    const int64_t end = MIN(tiles * (turn.task + 1) / s->tasks * TILE_ROWS, s->rows);
    if (first < end) run_stretch(1, s, first, end - first);
}

// With few rows, the threads share out each product's weights instead.
static void stretch(int threads, Stretch s) {
    s.tasks = round_up(ceil_div(s.rows, STRETCH_ROWS), threads);
    if (s.rows < threads * LEAST_STRETCH_ROWS)
        run_stretch(threads, &s, 0, s.rows);
    else
        run_tasks(threads, s.tasks, stretch_task, &s);
}

static Status encode(int threads, const Encoder *encoder, const int32_t *starts, int64_t texts,
                     float *states, int64_t tokens, float *out) {
    const EncoderLayer *layers = encoder->layers, *last = layers + encoder->count - 1;
    const int64_t hidden = layers->qkv.inputs;
    float *qkv = scratch(FOR_DECODER, 4 * 4 * tokens * hidden);
    Stretch s = {encoder, NULL, layers, states, qkv + 3 * tokens * hidden, qkv, out, tokens};
    stretch(threads, s);
    for (s.ending = layers; s.ending <= last; s.ending++) {
        if (attend_whole(threads, &s.ending->attention, starts, texts, qkv, tokens, s.attended))
            return OUT_OF_RANGE;
        s.starting = s.ending == last ? NULL : s.ending + 1;
        if (!s.starting && encoder->first_only) {
            for (s.rows = 0; s.rows < texts; s.rows++) {
                if (starts[s.rows] == starts[s.rows + 1]) return OUT_OF_RANGE;
                const int64_t from = starts[s.rows] * hidden, to = s.rows * hidden;
                memmove(s.residual + to, s.residual + from, 4 * hidden);
                memmove(s.attended + to, s.attended + from, 4 * hidden);
            }
        }
        stretch(threads, s);
    }
    return OK;
}
