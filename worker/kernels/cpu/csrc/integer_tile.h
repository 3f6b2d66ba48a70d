// The inner loop of a product of rounded activations and integer codes.
//
// A span's sum is exact. It is scaled and added to the output's one float, span after span, so a
// row's result does not depend on the shape of its tile.
#pragma once

#include "rounding.h"

enum { DOT_ROWS = 6 };

INLINE const RoundedSpan *span_at(Code code, const char *spans, int row) {
    return (const RoundedSpan *)(spans + row * span_bytes(code));
}

INLINE void add_span(vec scales, vec dots, float *out) {
    store(out, fma_of(dots, scales, load(out)));
}

#ifdef USE_AMX
#include "amx_integers.h"
#endif

INLINE void add_step(Code code, int rows, int vectors, ivec sums[][MAX_VECTORS], const char *x,
                     const char *step, int64_t plane) {
    const int parts = codes_per_word(code) / 4;
    EACH(dot, STEP / 4) {
        uvec codes[MAX_VECTORS];
        // Have words loaded again for their other part: keeping them would push sums to memory.
        if (ACCUMULATORS < 24 && rows > 1) __asm__ volatile("" : "+r"(step));
        EACH(v, vectors) {
            const vec words = load(step + place_in_step(plane, dot / parts, v * LANES));
            codes[v] = dot_operand(code, (uvec)words, dot % parts);
        }
        EACH(r, rows)
            EVERY(v, vectors, 2)
                add_two_dots(code, &sums[r][v], &codes[v], x + r * span_bytes(code) + 4 * dot);
    }
}

// `code` and `rows` are constants wherever this is inlined, so the sums live in registers.
// So is `per_round`, in steps. A span of nibbles is one round, too short to pay for a loop.
INLINE void multiply_integers_fixed(Code code, int rows, int per_round, const CodedStrip *strip,
                                    const Rounding *rounding, const Tile *tile,
                                    float out[][STRIP]) {
    const int vectors = rows <= 2 || ACCUMULATORS >= 24 ? MIN(MAX_VECTORS, 4) : 2;
    const CodedStrip s = *strip;
    const int64_t steps = bits_of(code) == 4 ? per_round : rounding->span / STEP, pace = tile->step;
    const int64_t last = rounding->spans * steps;
    const bool holds_floats = 2 * rows * vectors <= ACCUMULATORS;  // else they stay in `out`
#pragma GCC unroll 1
    for (int column = 0; column < STRIP; column += vectors * LANES) {
        __asm__("" : "+r"(column));  // or GCC unrolls the loop all the same
        const char *words = s.words + place_in_step(s.plane, 0, column), *spans = tile->x;
        const char *ahead = tile->ahead + place_in_step(s.plane, 0, column);
        const float *group_scales = s.scales + column;
        int64_t left_in_group = s.group;
        vec floats[DOT_ROWS][MAX_VECTORS] = {0};
        for (int64_t step = 0; step != last; spans += TILE_ROWS * span_bytes(code)) {
            ivec sums[DOT_ROWS][MAX_VECTORS];
            EACH(r, rows)
                EACH(v, vectors) sums[r][v] = (ivec)splat_word(&span_at(code, spans, r)->first_sum);
            const char *x = spans + sizeof(RoundedSpan);
            const int64_t end = step + steps;
#pragma GCC unroll 1
            do {
                EACH(part, per_round) {
                    const char *later = ahead + place_of_step(code, s.plane, step, pace);
                    EACH(word, STEP / codes_per_word(code))
                        EVERY(i, vectors * LANES, WORDS_PER_LINE)
                            prefetch(later + place_in_step(s.plane, word, i));
                    add_step(code, rows, vectors, sums, x,
                             words + place_of_step(code, s.plane, step, CACHE_LINE), s.plane);
                    x += STEP, step++;
                }
            } while (bits_of(code) == 8 && step != end);
            float *to = &out[0][column];
            __asm__("" : "+r"(to));  // or GCC keeps an address for every sum, on the stack
            vec scales[MAX_VECTORS];
            EACH(v, vectors) scales[v] = load(group_scales + v * LANES);
            EACH(r, rows) {
                const vec own = splat(span_at(code, spans, r)->scale);
                EACH(v, vectors) {
                    const vec dots = dot_result(code, sums[r][v]);
                    if (holds_floats)
                        floats[r][v] = add_products(1, floats[r][v], dots, scales[v] * own);
                    else
                        add_span(scales[v] * own, dots, to + r * STRIP + v * LANES);
                }
            }
            __asm__ volatile("" : : : "memory");  // or the floats compete for the sums' registers
            if (!(left_in_group -= steps * STEP)) left_in_group = s.group, group_scales += STRIP;
        }
        if (holds_floats)
            EACH(r, rows)
                EACH(v, vectors) store(&out[r][column + v * LANES], floats[r][v]);
    }
}

typedef void IntegerLoop(const CodedStrip *, const Rounding *, const Tile *, float out[][STRIP]);

// A function for each, as one that held them all would be slow to compile and short of registers.
#define DEFINE_LOOP(code, rows)                                                     \
    static void code##_by_##rows(const CodedStrip *strip, const Rounding *rounding, \
                                 const Tile *tile, float out[][STRIP]) {            \
        if (bits_of(code) == 4 && rounding->span == 2 * STEP)                       \
            multiply_integers_fixed(code, rows, 2, strip, rounding, tile, out);     \
        else                                                                        \
            multiply_integers_fixed(code, rows, 1, strip, rounding, tile, out);     \
    }
#define NAME_LOOP(code, rows) [code][rows - 1] = code##_by_##rows,
#define EACH_HEIGHT(F, code) F(code, 1) F(code, 2) F(code, 3) F(code, 4) F(code, 5) F(code, 6)
#define EACH_LOOP(F) EACH_HEIGHT(F, CODE_INT8) EACH_HEIGHT(F, CODE_INT4) EACH_HEIGHT(F, CODE_E2M1)
EACH_LOOP(DEFINE_LOOP)
static IntegerLoop *const integer_loops[][DOT_ROWS] = {EACH_LOOP(NAME_LOOP)};

// The spans' sums take every zero to be the middle of the range. This adds what that leaves out.
static void subtract_zeros(const CodedStrip *s, const Rounding *rounding, const char *spans,
                           float out[STRIP]) {
    vec sums[MAX_VECTORS];
    EACH(v, MAX_VECTORS) sums[v] = load(out + v * LANES);
    const int64_t per_group = s->group / rounding->span, stride = TILE_ROWS * span_bytes(s->code);
    for (int64_t left = rounding->spans, at = 0; left > 0; left -= per_group, at += STRIP) {
        float total = 0;
        for (int64_t i = 0; i < MIN(left, per_group); i++, spans += stride)
            total += ((const RoundedSpan *)spans)->total;
        EACH(v, MAX_VECTORS) {
            const vec offsets = load(s->zeros + at + v * LANES) * load(s->scales + at + v * LANES);
            sums[v] = fma_of(offsets, splat(-total), sums[v]);
        }
    }
    EACH(v, MAX_VECTORS) store(out + v * LANES, sums[v]);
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
    for (int row = 0; row < rows; row += DOT_ROWS, part.x += DOT_ROWS * span_bytes(strip->code))
        integer_loops[strip->code][MIN(rows - row, DOT_ROWS) - 1](strip, rounding, &part,
                                                                  out + row);
}

INLINE void add_outliers(Code code, const CodedStrip *s, const Outlier *outlier, float out[STRIP]) {
    vec sums[MAX_VECTORS];
    EACH(v, MAX_VECTORS) sums[v] = load(out + v * LANES);
    for (; outlier->input >= 0; outlier++) add_input(code, s, outlier->input, outlier->value, sums);
    EACH(v, MAX_VECTORS) store(out + v * LANES, sums[v]);
}

static void multiply_integer_tile(int rows, const CodedStrip *strip, const Rounding *rounding,
                                  const Tile *tile, float out[][STRIP]) {
    memset(out, 0, rows * sizeof *out);
    add_integer_products(rows, strip, rounding, tile, out);
    for (int r = 0; r < rows; r++) {
        if (strip->zeros)
            subtract_zeros(strip, rounding, tile->x + r * span_bytes(strip->code), out[r]);
        const Outlier *outlier = (const Outlier *)(tile->x + place_of_outliers(rounding, r));
        if (outlier->input < 0) continue;
        switch (strip->code) {
            case CODE_INT8: add_outliers(CODE_INT8, strip, outlier, out[r]); break;
            case CODE_INT4: add_outliers(CODE_INT4, strip, outlier, out[r]); break;
            default: add_outliers(CODE_E2M1, strip, outlier, out[r]); break;
        }
    }
}
