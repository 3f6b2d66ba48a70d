// The inner loop of a product of rounded activations and integer codes.
//
// A span's sum is exact. It is scaled and added to the output's one float, span after span, so a
// row's result does not depend on the shape of its tile.
#pragma once

#include "rounding.h"

enum { DOT_ROWS = 6 };

// `at` is the place of the outputs' scales and zeros.
INLINE void add_span(const CodedStrip *s, bool has_zeros, int64_t at, const RoundedSpan *span, vec dots,
                     float *out) {
    if (has_zeros) dots = fma_of(load(s->zeros + at), splat(-span->total), dots);
    store(out, fma_of(dots, load(s->scales + at) * splat(span->scale), load(out)));
}

#ifdef USE_AMX
#include "amx_integers.h"
#endif

INLINE void add_step(Code code, int rows, int vectors, ivec sums[][MAX_VECTORS], const char *x,
                     const char *step, int64_t plane, int column) {
    const int parts = codes_per_word(code) / inputs_per_dot(code);
    EACH(dot, STEP / inputs_per_dot(code)) {
        uvec codes[MAX_VECTORS];
        // Have words loaded again for their other part: keeping them would push sums to memory.
        if (ACCUMULATORS < 24 && rows > 1) __asm__ volatile("" : "+r"(step));
        EACH(v, vectors) {
            const vec words = load(step + place_in_step(plane, dot / parts, column + v * LANES));
            codes[v] = dot_operand(code, (uvec)words, dot % parts);
        }
        EACH(r, rows) {
            const uvec inputs = (uvec)splat_word(x + r * span_bytes(code) + 4 * dot);
            EACH(v, vectors) sums[r][v] = add_dot(code, sums[r][v], codes[v], inputs);
        }
    }
}

// `code` and `rows` are constants wherever this is inlined, so the sums live in registers.
INLINE void multiply_integers_fixed(Code code, int rows, const CodedStrip *strip,
                                    const Rounding *rounding, const Tile *tile, float out[][STRIP]) {
    const int most = rows == 2 ? ACCUMULATORS / 2 - 2 : ACCUMULATORS / rows;
    const int vectors = MIN(MAX_VECTORS, 1 << (31 - __builtin_clz(rows == 3 ? most - 1 : most)));
    const CodedStrip s = *strip;
    const int64_t steps = rounding->span / STEP, pace = tile->step;
    const char *ahead = tile->ahead;
#pragma GCC unroll 1
    for (int column = 0; column < STRIP; column += vectors * LANES) {
        const int64_t across = place_in_step(s.plane, 0, column);
        const char *spans = tile->x;
        int64_t at = column, left_in_group = s.group;
        for (int64_t step = 0, last = rounding->spans * steps; step < last;) {
            ivec sums[DOT_ROWS][MAX_VECTORS];
#define SPAN(r) ((const RoundedSpan *)(spans + (r) * span_bytes(code)))
            EACH(r, rows)
                EACH(v, vectors) sums[r][v] = (ivec)splat_word(&SPAN(r)->first_sum);
            const char *x = spans + sizeof(RoundedSpan);
            const int64_t end = step + steps;
#pragma GCC unroll 1
            do {
                const char *later = ahead + across + place_of_step(code, s.plane, step, pace);
                EACH(word, STEP / codes_per_word(code))
                    EVERY(i, vectors * LANES, WORDS_PER_LINE)
                        prefetch(later + place_in_step(s.plane, word, i));
                add_step(code, rows, vectors, sums, x,
                         s.words + across + place_of_step(code, s.plane, step, CACHE_LINE), s.plane, 0);
                x += STEP * 4 / inputs_per_dot(code);
            } while (++step < end);
#define ADD_SPANS(has_zeros)                                                            \
    EACH(r, rows)                                                                       \
        EACH(v, vectors)                                                                \
            add_span(&s, has_zeros, at + v * LANES, SPAN(r), dot_result(code, sums[r][v]), \
                     &out[r][column + v * LANES])
            if (code != CODE_E2M1 && s.zeros) {
                ADD_SPANS(true);
            } else {
                ADD_SPANS(false);
            }
            spans += TILE_ROWS * span_bytes(code);
            if (!(left_in_group -= steps * STEP)) left_in_group = s.group, at += STRIP;
        }
    }
}

INLINE void multiply_integers_coded(Code code, int rows, const CodedStrip *strip,
                                    const Rounding *rounding, const Tile *tile, float out[][STRIP]) {
    switch (rows) {
        case 1: multiply_integers_fixed(code, 1, strip, rounding, tile, out); break;
        case 2: multiply_integers_fixed(code, 2, strip, rounding, tile, out); break;
        case 3: multiply_integers_fixed(code, 3, strip, rounding, tile, out); break;
        case 4: multiply_integers_fixed(code, 4, strip, rounding, tile, out); break;
        case 5: multiply_integers_fixed(code, 5, strip, rounding, tile, out); break;
        case 6: multiply_integers_fixed(code, 6, strip, rounding, tile, out); break;
    }
}

static void add_integer_products(int rows, const CodedStrip *strip, const Rounding *rounding,
                                 const Tile *tile, float out[][STRIP]) {
#ifdef USE_AMX
    if (rows > DOT_ROWS) {
        add_integers_on_matrix_unit(rows, strip, rounding, tile, out);
        return;
    }
#endif
    Tile part = *tile;
    for (int row = 0; row < rows; row += DOT_ROWS, part.x += DOT_ROWS * span_bytes(strip->code)) {
        const int count = MIN(rows - row, DOT_ROWS);
        if (strip->code == CODE_INT8)
            multiply_integers_coded(CODE_INT8, count, strip, rounding, &part, out + row);
        else if (strip->code == CODE_INT4)
            multiply_integers_coded(CODE_INT4, count, strip, rounding, &part, out + row);
        else
            multiply_integers_coded(CODE_E2M1, count, strip, rounding, &part, out + row);
    }
}

static void multiply_integer_tile(int rows, const CodedStrip *strip, const Rounding *rounding,
                                  const Tile *tile, float out[][STRIP]) {
    memset(out, 0, rows * sizeof *out);
    add_integer_products(rows, strip, rounding, tile, out);
    for (int r = 0; r < rows; r++) {
        const Outlier *outlier = (const Outlier *)(tile->x + place_of_outliers(rounding, r));
        for (; outlier->input >= 0; outlier++)
            add_input(strip, outlier->input, outlier->value, out[r]);
    }
}
