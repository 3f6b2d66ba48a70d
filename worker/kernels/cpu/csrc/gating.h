// Work that goes row by row, between a body's products.
#pragma once

#include "product.h"

// out = x * gating(gates). Both are float32, and either may have its rows picked from a list.
typedef struct {
    Gate gating;
    Rows x, gates;
    int64_t rows, width;
    float *out;
    const int32_t *x_rows, *gate_rows;
} Gating;

static void gate_some_rows(const void *job, Turn turn) {
    const Gating *g = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, width = g->width;
    for (int64_t row = first; row < MIN(g->rows, first + ROWS_PER_TASK); row++) {
        const float *x = (float *)row_at(g->x, g->x_rows ? g->x_rows[row] : row);
        const float *gates = (float *)row_at(g->gates, g->gate_rows ? g->gate_rows[row] : row);
        for (int64_t i = 0; i < width; i += LANES) {
            vec gate = load_some(FLOAT32, gates + i, width - i);
            if (g->gating) gate = activate(g->gating, gate);
            store_some(FLOAT32, g->out + row * width + i,
                       load_some(FLOAT32, x + i, width - i) * gate, width - i);
        }
    }
}

static void gate_rows(int threads, Gating gating) {
    run_tasks(threads, ceil_div(gating.rows, ROWS_PER_TASK), gate_some_rows, &gating);
}

// Each `span` columns are normed where they lie. `norm` has weights for `period` columns.
typedef struct {
    float *x;
    int64_t rows, width, span, period;
    Norm norm;
} SpanNorming;

static void norm_some_spans(const void *job, Turn turn) {
    const SpanNorming *n = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK;
    const int64_t end = MIN(n->rows, first + ROWS_PER_TASK) * n->width;
    for (int64_t at = first * n->width; at < end; at += n->span)
        add_norm(n->x + at, NULL, (Norm){n->norm.weight + at % n->period, n->norm.eps}, n->span,
                 n->x + at);
}

static void norm_spans(int threads, SpanNorming norming) {
    run_tasks(threads, ceil_div(norming.rows, ROWS_PER_TASK), norm_some_spans, &norming);
}
