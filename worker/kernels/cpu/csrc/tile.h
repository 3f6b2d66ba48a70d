// The inner loop of a matrix product: a few rows of activations times one strip of weights.
//
// Each output has one accumulator, which takes its terms in the order of the inputs. Nothing about
// a tile's shape changes that, so a row's result does not depend on the rows around it.
#pragma once

#include "vector.h"

// A strip is [inputs / 2][STRIP][2] in bfloat16, and [inputs][STRIP] in the other types.
// A tile of activations is [inputs / CHUNK][TILE_ROWS][CHUNK].
enum { STRIP = 32, CHUNK = 32, MAX_VECTORS = STRIP / LANES, REGISTER_ROWS = ACCUMULATORS / 2 };
#ifdef USE_AMX
enum { TILE_ROWS = 32 };
#else
enum { TILE_ROWS = REGISTER_ROWS };
#endif

typedef struct {
    const char *x, *strip;
    int64_t chunks;
    const char *ahead;  // weights to prefetch, evenly, while this tile is computed
    int64_t ahead_bytes;
} Tile;

// The weights of LANES columns for input `half` of the pair at `pair`.
INLINE vec load_weights(Type type, const char *pair, int half, int column) {
    if (type != BFLOAT16) return load_as(type, pair + (half * STRIP + column) * size_of(type));
    uvec both = (uvec)load(pair + column * 4);
    return (vec)(half ? both & 0xffff0000 : both << 16);
}

#if defined(USE_AVX512_BF16) || defined(USE_AMX)
// The processor multiplies pairs of bfloat16, which hold any int8 exactly.
INLINE Type staged_type(Type type) { return type == BFLOAT16 || type == INT8 ? BFLOAT16 : FLOAT32; }

INLINE vec load_weight_pairs(Type type, const char *pair, int column) {
    if (type == BFLOAT16) return load(pair + column * 4);
    return (vec)((uvec)load_weights(type, pair, 0, column) >> 16 |
                 (uvec)load_weights(type, pair, 1, column));
}
#else
INLINE Type staged_type(Type type) { return (void)type, FLOAT32; }
#endif

#ifdef USE_AMX
#include "amx.h"
#else
INLINE void claim_matrix_unit(void) {}
INLINE void release_matrix_unit(void) {}
#endif

INLINE void add_pair(Type type, int rows, int vectors, vec sums[][MAX_VECTORS], const char *x,
                     const char *pair, int column) {
    vec weights[MAX_VECTORS];
#ifdef USE_AVX512_BF16
    if (staged_type(type) == BFLOAT16) {
        UNROLLED for (int v = 0; v < vectors; v++)
            weights[v] = load_weight_pairs(type, pair, column + v * LANES);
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
            weights[v] = load_weights(type, pair, half, column + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec input = splat(((const float *)x)[r * CHUNK + half]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = fma_of(input, weights[v], sums[r][v]);
        }
    }
}

// `type` and `rows` are constants wherever this is inlined, so the sums live in registers.
INLINE void multiply_fixed(Type type, int rows, const Tile *tile, float out[][STRIP]) {
    const int room = ACCUMULATORS / rows, vectors = MIN(room >= 8 ? 8 : room >= 4 ? 4 : 2, MAX_VECTORS);
    const int passes = MAX_VECTORS / vectors, x_size = size_of(staged_type(type));
    const int lines = ceil_div(size_of(type), passes);  // per pair of inputs
    const int64_t step = ceil_div(tile->ahead_bytes, tile->chunks * (CHUNK / 2) * passes * lines);
    const char *ahead = tile->ahead;
    for (int column = 0; column < STRIP; column += vectors * LANES) {
        vec sums[REGISTER_ROWS][MAX_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
        const char *x = tile->x, *pair = tile->strip;
        for (int64_t chunk = 0; chunk < tile->chunks; chunk++, x += TILE_ROWS * CHUNK * x_size) {
            _Pragma("GCC unroll 1")
            for (int k = 0; k < CHUNK; k += 2, pair += 2 * STRIP * size_of(type)) {
                UNROLLED for (int line = 0; line < lines; line++, ahead += step) prefetch(ahead);
                add_pair(type, rows, vectors, sums, x + k * x_size, pair, column);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) store(&out[r][column + v * LANES], sums[r][v]);
    }
}

INLINE void multiply_typed(Type type, int rows, const Tile *tile, float out[][STRIP]) {
#define CASE(n) case n: multiply_fixed(type, n, tile, out); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if ACCUMULATORS == 24
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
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
    for (int row = 0; row < rows; row += REGISTER_ROWS, part.ahead_bytes = 0) {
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
