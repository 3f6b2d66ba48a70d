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
    if (weights == BFLOAT16) return BFLOAT16;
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
    const int per_word = 4 / size_of(staged_type(type));
    EACH(word, 2 / per_word) {
        vec weights[MAX_VECTORS];
        // Have weights loaded again for their other half: keeping them would push sums to memory.
        if (word && ACCUMULATORS < 24 && rows > 2) __asm__("" : "+r"(pair));
        EACH(v, vectors) {
            const int at = column + v * LANES;
            weights[v] = per_word == 2 ? load(pair + place_in_pair(type, plane, 0, at))
                                       : load_weights(type, pair, plane, word, at);
        }
        EACH(r, rows) {
            vec inputs = splat_word(x + 4 * (r * CHUNK / per_word + word));
            EACH(v, vectors) sums[r][v] = add_products(per_word, sums[r][v], inputs, weights[v]);
        }
    }
}

// Prefetch the lines that `add_pair` would read.
INLINE void prefetch_pair(Type type, int vectors, const char *pair, int64_t plane, int column) {
    const int halves = type == FLOAT32 || type == FLOAT16 ? 2 : 1;
    const int columns_per_line = type == FLOAT32 || type == BFLOAT16 ? 16 : STRIP;
    EACH(half, halves)
        EVERY(i, vectors * LANES, columns_per_line)
            prefetch(pair + place_in_pair(type, plane, half, column + i));
}

// `type` and `rows` are constants wherever this is inlined, so the sums live in registers.
INLINE void multiply_fixed(Type type, int rows, const Tile *tile, float out[][STRIP]) {
    const int vectors = MIN(MAX_VECTORS, 1 << (31 - __builtin_clz(ACCUMULATORS / rows)));
    const int x_size = size_of(staged_type(type)), pairs = pairs_per_round(type);
    const int64_t plane = tile->plane, stride = lines_per_pair(type) * plane;
    for (int column = 0; column < STRIP; column += vectors * LANES) {
        vec sums[REGISTER_ROWS][MAX_VECTORS];
        EACH(r, rows)
            EACH(v, vectors) sums[r][v] = splat(0);
        const char *x = tile->x, *lines = tile->strip, *ahead = tile->ahead;
        for (int64_t left = tile->chunks; left; left--, x += (TILE_ROWS - 1) * CHUNK * x_size)
#pragma GCC unroll 1
            for (const char *end = x + CHUNK * x_size; x != end;) {  // a line of each plane
                const char *pair = lines, *later = ahead;
#pragma GCC unroll 1
                for (int k = 0; k < pairs; k++, pair += stride, later += stride, x += 2 * x_size) {
                    prefetch_pair(type, vectors, later, plane, column);
                    add_pair(type, rows, vectors, sums, x, pair, plane, column);
                }
                lines += CACHE_LINE;
                ahead += tile->step;
            }
        EACH(r, rows)
            EACH(v, vectors) store(&out[r][column + v * LANES], sums[r][v]);
    }
}

INLINE void multiply_typed(Type type, int rows, const Tile *tile, float out[][STRIP]) {
    switch (rows) {
        case 1: multiply_fixed(type, 1, tile, out); break;
        case 2: multiply_fixed(type, 2, tile, out); break;
        case 3: multiply_fixed(type, 3, tile, out); break;
        case 4: multiply_fixed(type, 4, tile, out); break;
        case 5: multiply_fixed(type, 5, tile, out); break;
        case 6: multiply_fixed(type, 6, tile, out); break;
#if ACCUMULATORS == 24
        case 7: multiply_fixed(type, 7, tile, out); break;
        case 8: multiply_fixed(type, 8, tile, out); break;
        case 9: multiply_fixed(type, 9, tile, out); break;
        case 10: multiply_fixed(type, 10, tile, out); break;
        case 11: multiply_fixed(type, 11, tile, out); break;
        case 12: multiply_fixed(type, 12, tile, out); break;
#endif
    }
}

static void multiply_tile(Type type, int rows, const Tile *tile, float out[][STRIP]) {
#ifdef USE_AMX
    if (staged_type(type) == BFLOAT16) {
        multiply_on_matrix_unit(rows, tile, out);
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
            default: multiply_typed(FLOAT16, count, &part, out + row); break;
        }
    }
}
