// `Batch.add_additions`, of ../../operands.py.
#pragma once

#include "shoal.h"

// Row i of `residual` is for token `kept[i]`, or without `kept` for token i.
static void add_additions(const Batch *batch, int64_t done, int64_t tokens, int64_t hidden,
                          float *residual, const int32_t *kept, int64_t rows) {
    if (!batch->additions || done % batch->addition_period) return;
    const int64_t part = done / batch->addition_period - 1;
    if (part < 0 || part >= batch->addition_count) return;
    for (int64_t row = 0; row < rows; row++) {
        const float *added = batch->additions + (part * tokens + (kept ? kept[row] : row)) * hidden;
        for (int64_t i = 0; i < hidden; i++) residual[row * hidden + i] += added[i];
    }
}
