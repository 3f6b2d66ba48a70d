// Products of float32 activations and codes, which are decoded on the way.
//
// A few rows meet each weight in a register. For more, the strip is decoded once and goes through
// tile.h. Both add the same terms in the same order.
#pragma once

#include "codes.h"
#include "tile.h"

enum { DECODING_ROWS = 2 };

// With `rows` of 0 it stores the weights in `decoded`, as a float32 strip whose planes are `apart`.
INLINE void decode_fixed(Code code, int rows, const CodedStrip *strip, const Tile *tile,
                         float out[][STRIP], char *decoded, int64_t apart) {
    const CodedStrip s = *strip;
    const int per_word = codes_per_word(code), vectors = MIN(MAX_VECTORS, 4);
    const bool has_zeros = middle_of(code) && s.zeros;
#pragma GCC unroll 1
    for (int column = 0; column < STRIP; column += vectors * LANES) {
        vec sums[DECODING_ROWS][MAX_VECTORS] = {0};
        int64_t at = column, left_in_group = s.group;
#pragma GCC unroll 1
        for (uint64_t first = 0; first < (uint64_t)tile->chunks * CHUNK; first += per_word) {
            const int64_t within = place_in_step(s.plane, first % STEP / per_word, column);
            const char *words =
                s.words + place_of_step(code, s.plane, first / STEP, CACHE_LINE) + within;
            const char *later =
                tile->ahead + place_of_step(code, s.plane, first / STEP, tile->step) + within;
            const char *x = tile->x + 4 * (first / CHUNK * TILE_ROWS * CHUNK + first % CHUNK);
            EVERY(i, vectors * LANES, WORDS_PER_LINE)
                prefetch(later + place_in_step(s.plane, 0, i));
            EACH(v, vectors) {
                const uvec word = (uvec)load(words + place_in_step(s.plane, 0, v * LANES));
                const vec scale = load(s.scales + at + v * LANES);
                const vec zero = has_zeros ? load(s.zeros + at + v * LANES) : splat(0);
                EACH(i, per_word) {
                    const vec value = code_values(code, word, i);
                    const vec weight = (middle_of(code) ? value - zero : value) * scale;
                    EACH(r, rows)
                        sums[r][v] =
                            fma_of(splat_word(x + 4 * (r * CHUNK + i)), weight, sums[r][v]);
                    if (rows) continue;
                    const uint64_t pair = first / 2 + i / 2, pairs = pairs_per_round(FLOAT32);
                    store(decoded + pair / pairs * CACHE_LINE +
                              pair % pairs * lines_per_pair(FLOAT32) * apart +
                              place_in_pair(FLOAT32, apart, i % 2, column + v * LANES),
                          weight);
                }
            }
            if (!(left_in_group -= per_word)) left_in_group = s.group, at += STRIP;
        }
        EACH(r, rows)
            EACH(v, vectors) store(&out[r][column + v * LANES], sums[r][v]);
    }
}

INLINE void decode_any(int rows, const CodedStrip *s, const Tile *tile, float out[][STRIP],
                       char *decoded, int64_t apart) {
    switch (s->code) {
        case CODE_INT8: decode_fixed(CODE_INT8, rows, s, tile, out, decoded, apart); break;
        case CODE_INT4: decode_fixed(CODE_INT4, rows, s, tile, out, decoded, apart); break;
        case CODE_E2M1: decode_fixed(CODE_E2M1, rows, s, tile, out, decoded, apart); break;
        default: decode_fixed(CODE_E4M3, rows, s, tile, out, decoded, apart); break;
    }
}

static void multiply_while_decoding(int rows, const CodedStrip *strip, const Tile *tile,
                                    float out[][STRIP]) {
    if (rows == 1)
        decode_any(1, strip, tile, out, NULL, 0);
    else
        decode_any(2, strip, tile, out, NULL, 0);
}

// Point `tile` at a float32 copy of the strip, which lasts for this task.
static void decode_strip(const CodedStrip *strip, Tile *tile) {
    const Linear copy = {.inputs = strip->inputs, .outputs = STRIP, .type = FLOAT32};
    const int64_t apart = plane_bytes(&copy);
    char *decoded = scratch(FOR_TASK, plane_count(FLOAT32) * apart);
    decode_any(0, strip, tile, NULL, decoded, apart);
    tile->strip = decoded;
    tile->plane = apart;
    tile->step = 0;  // there is nothing more to fetch
    tile->ahead = decoded;
}
