// A product of float32 rows that are already in this core's cache, on one thread.
//
// Nothing is staged, a panel of weights stays in the nearest cache while all the rows pass it, and
// sums are finished in their registers. Each sum takes its terms in the order that tile.h does.
#pragma once

#include "encoding.h"
#include "tile.h"

static bool is_direct(const Linear *linear, int64_t rows) {
    return linear->type == FLOAT32 && !linear->coding.code && !linear->scale &&
           linear->inputs % CHUNK == 0 && linear->outputs % STRIP == 0 && rows >= REGISTER_ROWS;
}

// `sums` are of REGISTER_ROWS rows and two vectors of columns. `panel` is at the first of those.
INLINE void sum_panel(vec sums[][2], Rows x, const char *panel, int64_t plane, int64_t inputs,
                      const char **ahead, int64_t step) {
    const int planes = plane_count(FLOAT32), lines = lines_per_pair(FLOAT32) / 2;
    const int eight_inputs = 8 * lines / planes * CACHE_LINE;
    const int64_t second = LANES * 4 < CACHE_LINE ? LANES * 4 : plane;
    for (int64_t chunk = 0; chunk < inputs; chunk += CHUNK, *ahead += step) {
        EACH(i, planes) prefetch(*ahead + i * plane);
#pragma GCC unroll 1
        for (int k = 0; k < CHUNK; k += 8, x.data += 8 * 4, panel += eight_inputs)
            EACH(i, 8) {
                const int line = i * lines;
                const char *at = panel + line % planes * plane + line / planes * CACHE_LINE;
                const vec weights[] = {load(at), load(at + second)};
                EACH(r, REGISTER_ROWS) {
                    const vec input = splat_word(row_at(x, r) + 4 * i);
                    EACH(v, 2) sums[r][v] = add_products(1, sums[r][v], input, weights[v]);
                }
            }
    }
}

static void multiply_directly(const Linear *linear, Rows x, int64_t rows, bool with_gelu,
                              Rows out) {
    const int64_t plane = plane_bytes(linear), size = strip_bytes(linear);
    // The next strip is fetched a `step` for each chunk that this one's panels go through.
    const int64_t passes = ceil_div(rows, REGISTER_ROWS) * STRIP / (2 * LANES);
    const int64_t step = MIN(ceil_div(size, passes * linear->inputs / CHUNK), CACHE_LINE);
    for (int64_t strip = 0; strip < linear->outputs / STRIP; strip++) {
        const char *weights = linear->weight + strip * size, *ahead = weights + size;
        for (int column = 0; column < STRIP; column += 2 * LANES)
            for (int64_t next = 0; next < rows; next += REGISTER_ROWS) {
                const int64_t row = MIN(next, rows - REGISTER_ROWS);  // the last may overlap
                const int64_t output = strip * STRIP + column;
                vec sums[REGISTER_ROWS][2];
                EACH(r, REGISTER_ROWS)
                    EACH(v, 2) sums[r][v] = splat(0);
                sum_panel(sums, (Rows){row_at(x, row), x.stride},
                          weights + place_in_pair(FLOAT32, plane, 0, column), plane, linear->inputs,
                          &ahead, step);
                EACH(r, REGISTER_ROWS)
                    EACH(v, 2) {
                        vec sum = sums[r][v];
                        if (linear->bias) sum += load(linear->bias + output + v * LANES);
                        store(row_at(out, row + r) + 4 * (output + v * LANES), sum);
                    }
                for (int r = 0; with_gelu && r < REGISTER_ROWS; r++)
                    EACH(v, 2) {
                        char *at = row_at(out, row + r) + 4 * (output + v * LANES);
                        store(at, exact_gelu(load(at)));
                    }
            }
    }
}
