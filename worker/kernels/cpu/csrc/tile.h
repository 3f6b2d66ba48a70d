// The inner loop of a matrix product: a few rows of activations times one strip of weights.
//
// Each output has one accumulator, which takes its terms in the order of the inputs. Nothing about
// a tile's shape changes that, so a row's result does not depend on the rows around it.
#pragma once

#include "weights.h"

// Activations are staged in tiles of [inputs / CHUNK][TILE_ROWS][CHUNK].
enum { MAX_VECTORS = STRIP / LANES, REGISTER_ROWS = ACCUMULATORS / 2 };
#ifdef USE_AMX
enum { TILE_ROWS = 32 };
#else
enum { TILE_ROWS = REGISTER_ROWS };
#endif

INLINE Type staged_type(Type weights) {
#if defined(USE_AVX512_BF16) || defined(USE_AMX)
    if (weights == BFLOAT16 || weights == INT8) return BFLOAT16;
#endif
    return (void)weights, FLOAT32;
}

typedef struct {
    const char *x, *strip;
    int64_t chunks, plane;
    const char *ahead;  // where to prefetch in the first plane, and likewise in the others
    int64_t step;       // how far `ahead` moves for each line that is read from a plane
} Tile;

#ifdef USE_AMX
#include "amx.h"
#else
INLINE void claim_matrix_unit(void) {}
INLINE void release_matrix_unit(void) {}
#endif

INLINE void add_pair(Type type, int rows, int vectors, vec sums[][MAX_VECTORS], const char *x,
                     const char *pair, int64_t plane, int column) {
    vec weights[MAX_VECTORS];
#ifdef USE_AVX512_BF16
    if (staged_type(type) == BFLOAT16) {
        UNROLLED for (int v = 0; v < vectors; v++)
            weights[v] = load_weight_pairs(type, pair, plane, column + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            int32_t both;
            memcpy(&both, x + r * CHUNK * 2, sizeof both);
            __m512bh inputs = (__m512bh)_mm512_set1_epi32(both);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)weights[v], inputs);
        }
        return;
    }
#endif
    UNROLLED for (int half = 0; half < 2; half++) {
        UNROLLED for (int v = 0; v < vectors; v++)
            weights[v] = load_weights(type, pair, plane, half, column + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec input = splat(((const float *)x)[r * CHUNK + half]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = add_product(sums[r][v], input, weights[v]);
        }
    }
}

// Prefetch the lines that `add_pair` would read.
INLINE void prefetch_pair(Type type, int vectors, const char *pair, int64_t plane, int column) {
    const int halves = type == FLOAT32 || type == FLOAT16 ? 2 : 1;
    const int columns_per_line = type == FLOAT32 || type == BFLOAT16 ? 16 : STRIP;
    UNROLLED for (int half = 0; half < halves; half++) UNROLLED
        for (int i = 0; i < vectors * LANES; i += columns_per_line)
            prefetch(pair + place_in_pair(type, plane, half, column + i));
}

// `type` and `rows` are constants wherever this is inlined, so the sums live in registers.
INLINE void multiply_fixed(Type type, int rows, const Tile *tile, float out[][STRIP]) {
    const int room = ACCUMULATORS / rows, vectors = MIN(room >= 8   ? 8
                                                        : room >= 4 ? 4
                                                                    : 2,
                                                        MAX_VECTORS);
    const int x_size = size_of(staged_type(type)), span = 2 * pairs_per_round(type);
    const int64_t plane = tile->plane;
    for (int column = 0; column < STRIP; column += vectors * LANES) {
        vec sums[REGISTER_ROWS][MAX_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED
            for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
        const char *round = tile->strip, *ahead = tile->ahead;
        for (uint64_t input = 0; input < (uint64_t)tile->chunks * CHUNK;
             input += span, round += CACHE_LINE, ahead += tile->step) {
            const char *x = tile->x + (input / CHUNK * TILE_ROWS * CHUNK + input % CHUNK) * x_size;
            NOT_UNROLLED for (int64_t k = 0, at = 0; k < span;
                              k += 2, at += lines_per_pair(type) * plane) {
                prefetch_pair(type, vectors, ahead + at, plane, column);
                add_pair(type, rows, vectors, sums, x + k * x_size, round + at, plane, column);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED
            for (int v = 0; v < vectors; v++) store(&out[r][column + v * LANES], sums[r][v]);
    }
}

INLINE void multiply_typed(Type type, int rows, const Tile *tile, float out[][STRIP]) {
#define CASE(n) \
    case n: multiply_fixed(type, n, tile, out); break;
    switch (rows) {
        CASE(1)
        CASE(2)
        CASE(3)
        CASE(4)
        CASE(5)
        CASE(6)
#if ACCUMULATORS == 24
        CASE(7)
        CASE(8)
        CASE(9)
        CASE(10)
        CASE(11)
        CASE(12)
#endif
    }
#undef CASE
}

static void multiply_tile(Type type, int rows, const Tile *tile, float out[][STRIP]) {
#ifdef USE_AMX
    if (staged_type(type) == BFLOAT16) {
        multiply_on_matrix_unit(type, rows, tile, out);
        return;
    }
#endif
    Tile part = *tile;
    for (int row = 0; row < rows; row += REGISTER_ROWS) {
        const int count = MIN(rows - row, REGISTER_ROWS);
        part.x = tile->x + row * CHUNK * size_of(staged_type(type));
        switch (type) {
            case FLOAT32: multiply_typed(FLOAT32, count, &part, out + row); break;
            case BFLOAT16: multiply_typed(BFLOAT16, count, &part, out + row); break;
            case FLOAT16: multiply_typed(FLOAT16, count, &part, out + row); break;
            case INT8: multiply_typed(INT8, count, &part, out + row); break;
        }
    }
}
