// Vectors as wide as the instruction set being compiled for. The kernels are written over these.
#pragma once

#include <math.h>
#include <string.h>

#include "shoal.h"

// ACCUMULATORS is how many vectors a product's inner loop may keep in registers.
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define ACCUMULATORS 24
#define X86(operation) _mm512_##operation
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define ACCUMULATORS 12
#define X86(operation) _mm256_##operation
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define ACCUMULATORS 24
#else
#define LANES 4
#define ACCUMULATORS 12
#endif

// Loops of a constant length that must be unrolled, so that what they index stays in registers.
#ifdef __clang__
#define EVERY(i, end, step) _Pragma("unroll") for (int i = 0; i < (end); i += (step))
#else
#define EVERY(i, end, step) _Pragma("GCC unroll 16") for (int i = 0; i < (end); i += (step))
#endif
#define EACH(i, end) EVERY(i, end, 1)

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
typedef int8_t bytes __attribute__((vector_size(LANES)));
#if LANES == 16
typedef __m256i x86_halves;
#elif LANES == 8
typedef __m128i x86_halves;
#endif

INLINE vec splat(float x) { return x - (vec){0}; }

// Any 32 bits, with no arithmetic done on them.
INLINE vec splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vec)(word + (uvec){0});
}

INLINE vec load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, vec x) { memcpy(to, &x, sizeof x); }

INLINE vec lane_numbers(void) {
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

// a * b + c. The compiler is told never to fuse by itself, or sums would vary with the tile shape.
INLINE vec fma_of(vec a, vec b, vec c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

// Spelt out because GCC, left to itself, shuffles a loop's sums between registers.
#ifndef ACCUMULATE  // the tests bring their own
#define ACCUMULATE(instruction, sum, a, b) \
    __asm__(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

// sum + a * b, where each lane of `a` and `b` holds one float32 or two bfloat16.
INLINE vec add_products(int per_word, vec sum, vec a, vec b) {
#ifdef USE_AVX512_BF16
    if (per_word == 2) ACCUMULATE(vdpbf16ps, sum, a, b);
#endif
#ifdef X86
    if (per_word == 1) ACCUMULATE(vfmadd231ps, sum, a, b);
#else
    if (per_word == 1) sum = fma_of(a, b, sum);
#endif
    return sum;
}

INLINE vec choose(ivec where, vec yes, vec no) {
    return (vec)((where & (ivec)yes) | (~where & (ivec)no));
}

INLINE vec if_less(vec a, vec b, vec yes, vec no) {
#if LANES == 16
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
#else
    return choose(a < b, yes, no);
#endif
}

// Where either is NaN, the result is `b`.
INLINE vec max_of(vec a, vec b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    return if_less(b, a, a, b);
#endif
}

// Bit i is set if lane i of a comparison's result is.
INLINE unsigned lanes_where(ivec where) {
#if LANES == 16
    return _mm512_movepi32_mask((__m512i)where);
#elif LANES == 8
    return _mm256_movemask_ps((vec)where);
#else
    return (where[0] & 1) | (where[1] & 2) | (where[2] & 4) | (where[3] & 8);
#endif
}

INLINE float largest_lane(vec x) {
#if LANES == 16
    return _mm512_reduce_max_ps(x);
#else
#if LANES == 8
    x = max_of(x, _mm256_permute2f128_ps(x, x, 1));
#endif
    return MAX(MAX(x[0], x[1]), MAX(x[2], x[3]));
#endif
}

INLINE float sum_of_lanes(vec x) {
    float sum = 0;
    for (int i = 0; i < LANES; i += 4) sum += (x[i] + x[i + 1]) + (x[i + 2] + x[i + 3]);
    return sum;
}

// e^x for x <= 88, to about one unit in the last place. Exactly 1 at 0, and 0 below -80, which
// keeps slow denormal numbers out of what follows.
INLINE vec exp_of(vec x) {
    const vec rounder = splat(0x1.8p23f + 127);  // leaves the biased exponent in the low bits
    vec shifted = fma_of(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = fma_of(n, splat(2.12194440e-4f), fma_of(n, splat(-0.693359375f), x));
    static const float terms[] = {8.37481580e-3f, 4.16682256e-2f, 0.166664202f, 0.499999921f, 1, 1};
    vec sum = splat(1.38368460e-3f);
    EACH(i, 6) sum = fma_of(sum, r, splat(terms[i]));
    return if_less(x, splat(-80), splat(0), sum * (vec)((uvec)shifted << 23));
}

// The same for x <= 0, to a twentieth of a bfloat16's last place, in two thirds of the instructions.
INLINE vec rough_exp_of(vec x) {
    const vec rounder = splat(0x1.8p23f + 127), to_base_2 = splat(1.44269504f);
    x = max_of(splat(-88), x);  // there the biased exponent is 0, and so is the result
    const vec shifted = fma_of(x, to_base_2, rounder), r = fma_of(x, to_base_2, rounder - shifted);
    static const float terms[] = {0.24221098f, 0.69328293f, 1};
    vec sum = splat(0.05500893f);
    EACH(i, 3) sum = fma_of(sum, r, splat(terms[i]));
    return sum * (vec)((uvec)shifted << 23);
}

INLINE vec sigmoid_of(vec x) { return 1 / (1 + exp_of(-max_of(splat(-80), x))); }

// cap * tanh(x / cap)
INLINE vec capped(vec x, float cap) { return (2 * sigmoid_of(x * (2 / cap)) - 1) * cap; }

// Float32 bits, rounded to the nearest even bfloat16, in the low half of each lane.
INLINE uvec to_bfloat16(vec x) {
    uvec bits = (uvec)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uvec)choose(x != x, splat(NAN), (vec)rounded) >> 16;
}

INLINE vec from_float16(halves h) {
#ifdef X86
    return X86(cvtph_ps)((x86_halves)h);
#else
    uvec bits = __builtin_convertvector(h, uvec), size = (bits & 0x7fff) << 13;
    vec finite = (vec)size * 0x1p112f;
    vec x = if_less(finite, splat(65536), finite, (vec)(size | 0x7f800000));
    return (vec)((uvec)x | (bits & 0x8000) << 16);
#endif
}

INLINE halves to_float16(vec x) {
#ifdef X86
    return (halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uvec size = (uvec)x & 0x7fffffff;
    uvec normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uvec tiny = (uvec)((vec)size + 0.5f) - (uvec)splat(0.5f);  // the addition does the rounding
    uvec beyond = 0x7c00 | ((uvec)(x != x) & 0x200);
    vec bits = if_less((vec)size, splat(0x1p-14f), (vec)tiny, (vec)normal);
    bits = if_less((vec)size, splat(65536), bits, (vec)beyond);
    return __builtin_convertvector((uvec)bits | ((uvec)x >> 16 & 0x8000), halves);
#endif
}

INLINE vec load_as(Type type, const void *from) {
    if (type == FLOAT32) return load(from);
    if (type == INT8) {
#if LANES == 16
        ivec wide = (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif LANES == 8
        ivec wide = (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#else
        bytes b;
        memcpy(&b, from, sizeof b);
        ivec wide = __builtin_convertvector(b, ivec);
#endif
        return __builtin_convertvector(wide, vec);
    }
    halves h;
    memcpy(&h, from, sizeof h);
    if (type == FLOAT16) return from_float16(h);
#ifdef X86
    return (vec)((uvec)X86(cvtepu16_epi32)((x86_halves)h) << 16);
#else
    return (vec)(__builtin_convertvector(h, uvec) << 16);
#endif
}

INLINE void store_as(Type type, void *to, vec x) {
    if (type == FLOAT32) {
        store(to, x);
        return;
    }
    halves h = type == FLOAT16 ? to_float16(x) : __builtin_convertvector(to_bfloat16(x), halves);
    memcpy(to, &h, sizeof h);
}

// Two vectors as bfloat16, for a dot product that takes pairs, and so reads denormals as 0 anyway.
INLINE void store_operands(void *to, vec low, vec high) {
#ifdef USE_AVX512_BF16
    store(to, (vec)_mm512_cvtne2ps_pbh(high, low));
#else
    store_as(BFLOAT16, to, low);
    store_as(BFLOAT16, (char *)to + 2 * LANES, high);
#endif
}

// The integers must fit.
INLINE void store_bytes(void *to, ivec x) {
#if LANES == 8
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
#else
    const bytes narrow = __builtin_convertvector(x, bytes);
    memcpy(to, &narrow, sizeof narrow);
#endif
}

static __attribute__((noinline)) vec load_tail(Type type, const void *from, int64_t count) {
    char padded[sizeof(vec)] = {0};
    memcpy(padded, from, count * size_of(type));
    return load_as(type, padded);
}

static __attribute__((noinline)) void store_tail(Type type, void *to, vec x, int64_t count) {
    char padded[sizeof(vec)];
    store_as(type, padded, x);
    memcpy(to, padded, count * size_of(type));
}

// The same for the first `count` lanes, which may be all. The others load as 0.
INLINE vec load_some(Type type, const void *from, int64_t count) {
    return __builtin_expect(count >= LANES, 1) ? load_as(type, from) : load_tail(type, from, count);
}

INLINE void store_some(Type type, void *to, vec x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        store_as(type, to, x);
    else
        store_tail(type, to, x, count);
}

static void convert(Type to_type, void *to, Type from_type, const void *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_some(from_type, (const char *)from + i * size_of(from_type), count - i);
        store_some(to_type, (char *)to + i * size_of(to_type), x, count - i);
    }
}

// Fetch into the second-level cache, which can have more misses in flight than the first. Zen 5
// is a tenth to a third faster when lines come all the way.
#ifdef USE_AVX512_BF16
enum { LOCALITY = 3 };
#else
enum { LOCALITY = 2 };
#endif
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, LOCALITY); }
