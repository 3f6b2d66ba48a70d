// How a quantized weight lies in memory, and what its codes stand for.
//
// A strip is a series of [STRIP] 32-bit words. A word holds one output's codes for 4 or 8 inputs,
// which is what integer dot products take. The cache lines of the series are dealt among planes as
// in weights.h. The groups' scales and zeros lie apart, each as [strips][groups][STRIP].
#pragma once

#include "dot.h"
#include "weights.h"

// Loops take a step of inputs at a time, so a group is whole steps.
enum { STEP = 16, WORDS_PER_LINE = CACHE_LINE / 4 };

INLINE int codes_per_word(Code code) { return 32 / bits_of(code); }
INLINE int lines_per_step(Code code) { return STEP * STRIP * bits_of(code) / 8 / CACHE_LINE; }
INLINE int middle_of(Code code) { return code == CODE_INT8 ? 128 : code == CODE_INT4 ? 8 : 0; }

// Where in a word the code of its input `i` starts. Masking a word then gives neighbouring inputs.
INLINE int shift_of(int i) { return i % 4 * 8 + i / 4 * 4; }

// From the start of a strip to that of a step. `pace` is CACHE_LINE, except when prefetching.
INLINE int64_t place_of_step(Code code, int64_t plane, uint64_t step, int64_t pace) {
    const uint64_t lines = lines_per_step(code), planes = plane_count(FLOAT32);
    if (lines >= planes) return step * (lines / planes) * pace;
    return step * lines % planes * plane + step * lines / planes * pace;
}

// From the start of a step to the `word`th word of output `column`.
INLINE int64_t place_in_step(int64_t plane, unsigned word, unsigned column) {
    const unsigned line = (word * STRIP + column) / WORDS_PER_LINE, planes = plane_count(FLOAT32);
    return line % planes * plane + line / planes * CACHE_LINE + column % WORDS_PER_LINE * 4;
}

INLINE int64_t place_of_word(Code code, int64_t plane, uint64_t input, int column) {
    return place_of_step(code, plane, input / STEP, CACHE_LINE) +
           place_in_step(plane, input % STEP / codes_per_word(code), column);
}

// The values of each word's input `i`. An integer's is counted from the middle of its range, and
// an e4m3's is short of a factor. Its group's scale brings that, and so must be below 256.
#define E4M3_FACTOR 0x1p120f
INLINE vec code_values(Code code, uvec words, int i) {
    const uvec top = words << (32 - bits_of(code) - shift_of(i));
    if (code == CODE_E4M3) return (vec)((uvec)((ivec)top >> 4) & 0x87f00000);
    if (code == CODE_E2M1) {
        const uvec doubled = (0xc8643210 + (uvec){0}) >> (top >> 26 & 28) & 15;
        const vec size = __builtin_convertvector((ivec)doubled, vec) * 0.5f;
        return (vec)((uvec)size | (top & 0x80000000));
    }
    return __builtin_convertvector((ivec)(top ^ 0x80000000) >> (32 - bits_of(code)), vec);
}

INLINE int scale_size(ScaleType type) {
    return type == SCALE_FLOAT32 ? 4 : type == SCALE_FLOAT16 || type == SCALE_BFLOAT16 ? 2 : 1;
}

INLINE uvec load_unsigned_bytes(const void *from) {
    return (uvec) __builtin_convertvector(load_as(INT8, from), ivec) & 255;
}

INLINE vec load_scales(ScaleType type, const char *from) {
    if (type == SCALE_E8M0) return (vec)(load_unsigned_bytes(from) << 23);
    if (type == SCALE_E4M3)
        return code_values(CODE_E4M3, load_unsigned_bytes(from), 0) * E4M3_FACTOR;
    return load_as(type == SCALE_FLOAT32   ? FLOAT32
                   : type == SCALE_FLOAT16 ? FLOAT16
                                           : BFLOAT16,
                   from);
}

// One strip, with its scales and zeros widened so that the inner loops need not know their types.
typedef struct {
    Code code;
    const char *words;
    int64_t plane, inputs, group;  // without groups, one holds all the inputs
    const float *scales, *zeros;   // [groups][STRIP]; zeros are counted from the middle, or null
} CodedStrip;

INLINE void widen_scales(ScaleType type, float *to, const char *from, int64_t count) {
    for (int64_t i = 0; i < count; i += STRIP)
        EVERY(lane, STRIP, LANES)
            store(to + i + lane, load_scales(type, from + (i + lane) * scale_size(type)));
}

// It lasts until this thread opens another.
static CodedStrip open_strip(const Linear *linear, int64_t strip) {
    const Coding *c = &linear->coding;
    const int64_t count = MAX(c->groups, 1) * STRIP;
    float *scales = scratch(FOR_CODES, 2 * 4 * count), *zeros = c->zeros ? scales + count : NULL;
    const char *stored = c->scales + strip * c->groups * STRIP * scale_size(c->scale_type);
    if (!c->groups)
        EVERY(lane, STRIP, LANES) store(scales + lane, splat(1));
    else if (c->scale_type == SCALE_FLOAT16)
        widen_scales(SCALE_FLOAT16, scales, stored, count);
    else
        widen_scales(c->scale_type, scales, stored, count);
    for (int64_t i = 0; c->code == CODE_E4M3 && i < count; i++) scales[i] *= E4M3_FACTOR;
    for (int64_t i = 0; zeros && i < count; i += LANES) {
        const ivec zero = (ivec)load_unsigned_bytes(c->zeros + strip * count + i);
        store(zeros + i, __builtin_convertvector(zero - middle_of(c->code), vec));
    }
    const int64_t group = c->groups ? c->group : round_up(linear->inputs, CODED_CHUNK);
    return (CodedStrip){c->code,
                        linear->weight + strip * strip_bytes(linear),
                        plane_bytes(linear),
                        linear->inputs,
                        group,
                        scales,
                        zeros};
}

INLINE void prefetch_groups(const Linear *linear, int64_t strip) {
    const Coding *c = &linear->coding;
    const int64_t count = c->groups * STRIP, size = count * scale_size(c->scale_type);
    for (int64_t at = 0; at < size; at += CACHE_LINE) prefetch(c->scales + strip * size + at);
    for (int64_t at = 0; c->zeros && at < count; at += CACHE_LINE)
        prefetch(c->zeros + strip * count + at);
}

// One input's weights for LANES outputs, short of the outputs' own scales.
INLINE vec weights_of_input(Code code, const CodedStrip *s, uint32_t input, int column) {
    const uvec words = (uvec)load(s->words + place_of_word(code, s->plane, input, column));
    const int64_t at = input / (uint32_t)s->group * STRIP + column;
    const vec values = code_values(code, words, input % codes_per_word(code));
    return (s->zeros ? values - load(s->zeros + at) : values) * load(s->scales + at);
}

// sums += x * the input's weights
INLINE void add_input(Code code, const CodedStrip *s, int64_t input, float x, vec sums[]) {
    EACH(v, STRIP / LANES)
        sums[v] = fma_of(splat(x), weights_of_input(code, s, input, v * LANES), sums[v]);
}

INLINE void pack_coded_row(Code code, const Linear *linear, int64_t output, const char *row) {
    const int64_t plane = plane_bytes(linear), size = ceil_div(linear->inputs * bits_of(code), 8);
    const int bits = bits_of(code);
    char *strip = linear->weight + output / STRIP * strip_bytes(linear);
    for (int64_t at = 0; at < size; at += 4) {
        uint32_t plain = 0, word = 0;
        if (at + 4 <= size)
            memcpy(&plain, row + at, 4);
        else
            memcpy(&plain, row + at, size - at);
        EACH(i, 32 / bits) word |= (plain >> i * bits & ((1 << bits) - 1)) << shift_of(i);
        memcpy(strip + place_of_word(code, plane, at * 8 / bits, output % STRIP), &word, 4);
    }
}

static void pack_coded_strip(const void *job, Turn turn) {
    const WeightRows *w = job;
    const Code code = w->linear->coding.code;
    for (int64_t row = turn.task * STRIP; row < MIN(w->count, (turn.task + 1) * STRIP); row++) {
        const char *from = row_at(w->rows, row);
        if (code == CODE_INT8)
            pack_coded_row(CODE_INT8, w->linear, w->first + row, from);
        else if (code == CODE_E4M3)
            pack_coded_row(CODE_E4M3, w->linear, w->first + row, from);
        else  // both kinds of nibble lie alike
            pack_coded_row(CODE_INT4, w->linear, w->first + row, from);
    }
}

static void look_up_coded_row(const void *job, Turn turn) {
    const WeightRows *w = job;
    const int64_t id = w->ids[turn.task], lane = id % LANES;
    const CodedStrip strip = open_strip(w->linear, id / STRIP);
    float *row = (float *)row_at(w->rows, turn.task);
    for (int64_t k = 0; k < strip.inputs; k++) {
        const int column = id % STRIP - lane;
        const vec weights = strip.code == CODE_INT8
                                ? weights_of_input(CODE_INT8, &strip, k, column)
                                : weights_of_input(strip.code, &strip, k, column);
        row[k] = weights[lane] * w->linear->scale[id];
    }
}
