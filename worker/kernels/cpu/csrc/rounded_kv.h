// Keys and values as 8-bit codes, with a scale for each head of each token. ../../../formats/kv.py
// defines the rounding.
#pragma once

#include "vector.h"

INLINE vec magnitude_of(vec x) { return (vec)((uvec)x & 0x7fffffff); }

// The nearest code, in the low byte of each lane. An addition of a large number does the rounding.
INLINE uvec nearest_codes(KvCode code, vec x) {
    if (code == KV_INT8) return (uvec)(x + 0x1.8p23f);
    const vec size = magnitude_of(x);
    const uvec bits = (uvec)size, normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    const vec codes = if_less(size, splat(0x1p-6f), size + 0x1p14f, (vec)normal);
    return ((uvec)codes & 0x7f) | ((uvec)x >> 24 & 0x80);
}

// Write one head's codes `stride` bytes apart, and return their scale.
static float round_head(KvCode code, float least_scale, uint8_t *to, int64_t stride, Type type,
                        const char *from, int64_t dim) {
    const int64_t size = size_of(type);
    vec largest = splat(0), broken = splat(0);
    for (int64_t at = 0; at < dim; at += LANES) {
        const vec x = load_some(type, from + at * size, dim - at);
        largest = max_of(magnitude_of(x), largest);
        broken += 0 * x;
    }
    const float scale = MAX(largest_lane(largest) / (code == KV_INT8 ? 127 : 448), least_scale);
    for (int64_t at = 0; at < dim; at += LANES) {
        const uvec codes = nearest_codes(code, load_some(type, from + at * size, dim - at) / scale);
        if (at + LANES <= dim)
            EACH(i, LANES) to[(at + i) * stride] = codes[i];
        else
            for (int i = 0; i < dim - at; i++) to[(at + i) * stride] = codes[i];
    }
    return scale + sum_of_lanes(broken);  // no code stands for NaN, so the scale has to
}

// What `widen_codes` has to be multiplied by.
INLINE float code_unit(KvCode code) { return code == KV_FP8 ? 256 : 1; }

// 2 * LANES codes. An e4m3, moved into the bits of a float16, stands for a 256th of its value.
INLINE void widen_codes(KvCode code, const char *from, vec wide[2]) {
    if (code == KV_INT8) {
        EACH(i, 2) wide[i] = load_as(INT8, from + i * LANES);
        return;
    }
    typedef uint16_t two_halves __attribute__((vector_size(LANES * 4)));
#if LANES == 8
    const two_halves extended = (two_halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((void *)from));
#else
    int8_t __attribute__((vector_size(2 * LANES))) codes;
    memcpy(&codes, from, sizeof codes);
    const two_halves extended = __builtin_convertvector(codes, two_halves);
#endif
    const union {
        two_halves both;
        halves each[2];
    } bits = {extended << 7 & 0xbf80};
    EACH(i, 2) wide[i] = from_float16(bits.each[i]);
}

INLINE void store_widened(KvCode code, float *to, const char *from, vec scale) {
    vec wide[2];
    widen_codes(code, from, wide);
    EACH(i, 2) store(to + i * LANES, wide[i] * scale);
}

// to[i] = code i * scales[i * step], for a `count` that is too short for whole vectors.
static __attribute__((noinline)) void widen_few(KvCode code, float *to, const char *from,
                                                int64_t count, const float *scales, int step) {
    char padded[2 * LANES] = {0};
    vec wide[2];
    widen_codes(code, memcpy(padded, from, count), wide);
    for (int i = 0; i < count; i++)
        to[i] = wide[i / LANES][i % LANES] * (scales[i * step] * code_unit(code));
}
