// Products with a weight whose runs of outputs differ in format, or in the order of their inputs.
#pragma once

#include "gating.h"

// A piece's float32 inputs: those of the whole product, normed and put in its order.
typedef struct {
    const Product *whole;
    const Piece *piece;
    float *out;
} Reordering;

static void reorder_rows(const void *job, Turn turn) {
    const Reordering *r = job;
    const Product *p = r->whole;
    const int64_t width = r->piece->linear.inputs, first = (int64_t)turn.task * ROWS_PER_TASK;
    for (int64_t row = first; row < MIN(p->rows, first + ROWS_PER_TASK); row++) {
        const float *from = (const float *)prepare_row(p, row);
        for (int64_t i = 0; i < width; i++) r->out[row * width + i] = from[r->piece->columns[i]];
    }
}

// The rows are float32.
static void multiply_pieces(int threads, Product whole) {
    const Linear *linear = whole.linear;
    const Piece *end = linear->pieces + linear->piece_count;
    int64_t widest = 0;
    for (const Piece *piece = linear->pieces; piece < end; piece++)
        if (piece->columns) widest = MAX(widest, piece->linear.inputs);
    // A gate and what it multiplies may lie in different pieces, so they meet afterwards.
    const bool is_gated = factors_of(whole.gate) == 2;
    float *reordered = scratch(FOR_PIECES, 4 * whole.rows * (widest + is_gated * linear->outputs));
    float *both = reordered + whole.rows * widest;
    Rows out = is_gated ? float_rows(both, linear->outputs) : whole.out;
    for (const Piece *piece = linear->pieces; piece < end; piece++) {
        Product part = {whole.x,
                        out,
                        whole.rows,
                        &piece->linear,
                        is_gated ? NO_GATE : whole.gate,
                        .following = piece + 1 < end ? &piece[1].linear : whole.following};
        if (piece->columns) {
            run_tasks(threads, ceil_div(whole.rows, ROWS_PER_TASK), reorder_rows,
                      &(Reordering){&whole, piece, reordered});
            part.x = float_rows(reordered, piece->linear.inputs);
        } else {
            part.update = whole.update;
            part.norm = whole.norm;
        }
        multiply(threads, part);
        whole.update = NULL;  // it has been added
        out.data += 4 * piece->linear.outputs;
    }
    const int64_t half = linear->outputs / 2;
    if (is_gated)
        gate_rows(threads, (Gating){whole.gate, float_rows(both + half, linear->outputs),
                                    float_rows(both, linear->outputs), whole.rows, half,
                                    (float *)whole.out.data});
}

static void multiply_any(int threads, Product product) {
    (product.linear->pieces ? multiply_pieces : multiply)(threads, product);
}
