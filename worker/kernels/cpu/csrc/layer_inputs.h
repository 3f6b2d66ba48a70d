// The step between the two projections of `GatedInput`, of ../../layer_inputs.py.
#pragma once

#include "product.h"

// Row i of `gates` is for token `tokens[i]`, or without `tokens` for token i.
typedef struct {
    float *gates;
    Rows inputs;
    const int32_t *tokens;
    int64_t rows, width;
} InputGating;

// gates = gelu(gates) * the layer's input
static void gate_inputs(const void *job, Turn turn) {
    const InputGating *g = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, width = g->width;
    for (int64_t row = first; row < MIN(g->rows, first + ROWS_PER_TASK); row++) {
        const float *own = (float *)row_at(g->inputs, g->tokens ? g->tokens[row] : row);
        float *gates = g->gates + row * width;
        for (int64_t i = 0; i < width; i += LANES) {
            const vec gate = activate(GELU_TANH, load_some(FLOAT32, gates + i, width - i));
            store_some(FLOAT32, gates + i, gate * load_some(FLOAT32, own + i, width - i), width - i);
        }
    }
}
