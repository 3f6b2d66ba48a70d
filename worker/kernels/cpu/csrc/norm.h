// RMSNorm of one row.
#pragma once

#include "vector.h"

// Add `update`, if there is one, to `x`, and write the norm of the sum to `out`, which may be `x`.
static void add_norm(float *x, const float *update, Norm norm, int64_t width, float *out) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = load_some(FLOAT32, x + i, width - i);
        if (update) {
            value += load_some(FLOAT32, update + i, width - i);
            store_some(FLOAT32, x + i, value, width - i);
        }
        squares = fma_of(value, value, squares);
    }
    float factor = 1 / sqrtf(sum_of_lanes(squares) / width + norm.eps);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * factor * norm.weight[i];
}
