// What an encoder does between its products: LayerNorm and the exact GELU.
#pragma once

#include "vector.h"

// x * Phi(x), to 2e-7. The terms are fitted to the logarithm of Phi's lower tail.
INLINE vec exact_gelu(vec x) {
    static const float terms[] = {-5.16927044e-4f, 5.53757465e-3f, -3.69077064e-2f,
                                  -0.318094462f,   -0.797915637f,  -0.693146467f};
    const vec below = max_of(splat(-6), (vec)((uvec)x | 0x80000000)), size = -below;
    vec log_tail = splat(2.14268293e-5f);
    EACH(i, 6) log_tail = fma_of(log_tail, size, splat(terms[i]));
    return fma_of(below, exp_of(log_tail), max_of(splat(0), x));
}

enum { GELUS_PER_TASK = 16384 };
typedef struct {
    float *x;
    int64_t count;
} Gelus;

static void gelu_task(const void *job, Turn turn) {
    const Gelus *all = job;
    const int64_t first = (int64_t)turn.task * GELUS_PER_TASK;
    float *x = all->x + first;
    const int64_t count = MIN(all->count - first, GELUS_PER_TASK);
    for (int64_t left = count; left > 0; left -= LANES, x += LANES)
        store_some(FLOAT32, x, exact_gelu(load_some(FLOAT32, x, left)), left);
}

static void gelu(int threads, float *x, int64_t count) {
    run_tasks(threads, ceil_div(count, GELUS_PER_TASK), gelu_task, &(Gelus){x, count});
}

// Add `update`, if there is one, to `x`, and write the norm of the sum to `out`, which may be `x`.
static void add_layer_norm_row(float *x, const float *update, const LayerNorm *norm, int64_t width,
                               float *out) {
    vec total = splat(0), squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = load_some(FLOAT32, x + i, width - i);
        if (update) {
            value += load_some(FLOAT32, update + i, width - i);
            store_some(FLOAT32, x + i, value, width - i);
        }
        total += value;
    }
    const float mean = sum_of_lanes(total) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        vec apart = load_some(FLOAT32, x + i, width - i) - mean;
        if (width - i < LANES) apart = if_less(lane_numbers(), splat(width - i), apart, splat(0));
        squares = fma_of(apart, apart, squares);
    }
    const float factor = 1 / sqrtf(sum_of_lanes(squares) / width + norm->eps);
    const float *weight = norm->weight, *bias = norm->bias;
    for (int64_t i = 0; i < width; i++) out[i] = (x[i] - mean) * factor * weight[i] + bias[i];
}

typedef struct {
    float *x, *out;
    const float *update;
    const LayerNorm *norm;
    int64_t rows, width;
} LayerNorming;

static void layer_norm_task(const void *job, Turn turn) {
    const LayerNorming *n = job;
    const int64_t first = (int64_t)turn.task * ROWS_PER_TASK, width = n->width;
    for (int64_t at = first * width; at < MIN(n->rows, first + ROWS_PER_TASK) * width; at += width)
        add_layer_norm_row(n->x + at, n->update ? n->update + at : NULL, n->norm, width,
                           n->out + at);
}

static void add_layer_norm(int threads, float *x, const float *update, int64_t rows, int64_t width,
                           const LayerNorm *norm, float *out) {
    run_tasks(threads, ceil_div(rows, ROWS_PER_TASK), layer_norm_task,
              &(LayerNorming){x, out, update, norm, rows, width});
}
