// The AVX-512 instructions that the kernels use, each made of two of AVX2's.
#define _GNU_SOURCE
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define HELPER static __attribute__((noinline, unused))

typedef union {
    __m512 floats;
    __m512i integers;
    __m256 float_halves[2];
    __m256i integer_halves[2];
} Wide;

#define HALF_OF(x, i) ((Wide){(__m512)(x)}.float_halves[i])
#define FLOATS(low, high) ((Wide){.float_halves = {low, high}}.floats)
#define INTEGERS(low, high) ((Wide){.integer_halves = {low, high}}.integers)
#define BOTH(operation) FLOATS(operation(0), operation(1))

HELPER __m512 wide_fma(__m512 a, __m512 b, __m512 c) {
#define FMA(i) _mm256_fmadd_ps(HALF_OF(a, i), HALF_OF(b, i), HALF_OF(c, i))
    return BOTH(FMA);
}

HELPER __m512 wide_max(__m512 a, __m512 b) {
#define LARGER(i) _mm256_max_ps(HALF_OF(a, i), HALF_OF(b, i))
    return BOTH(LARGER);
}

HELPER float wide_largest(__m512 x) {
    float largest = x[0];
    for (int i = 1; i < 16; i++) largest = largest > x[i] ? largest : x[i];
    return largest;
}

HELPER unsigned wide_signs(__m512i x) {
    return _mm256_movemask_ps(HALF_OF(x, 0)) | _mm256_movemask_ps(HALF_OF(x, 1)) << 8;
}

HELPER unsigned wide_less(__m512 a, __m512 b) {
#define LESS(i) _mm256_cmp_ps(HALF_OF(a, i), HALF_OF(b, i), _CMP_LT_OQ)
    return wide_signs((__m512i)BOTH(LESS));
}

HELPER __m512 wide_blend(unsigned mask, __m512 no, __m512 yes) {
    const __m256i to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
#define SIGNS(i) (__m256) _mm256_sllv_epi32(_mm256_set1_epi32(mask >> 8 * i), to_sign)
#define BLEND(i) _mm256_blendv_ps(HALF_OF(no, i), HALF_OF(yes, i), SIGNS(i))
    return BOTH(BLEND);
}

HELPER __m512 wide_from_float16(__m256i x) {
#define WIDEN(i) _mm256_cvtph_ps(_mm256_extracti128_si256(x, i))
    return BOTH(WIDEN);
}

HELPER __m256i wide_to_float16(__m512 x) {
#define NARROW(i) _mm256_cvtps_ph(HALF_OF(x, i), _MM_FROUND_TO_NEAREST_INT)
    return _mm256_setr_m128i(NARROW(0), NARROW(1));
}

HELPER __m512i wide_from_int8(__m128i x) {
    return INTEGERS(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)));
}

HELPER __m512i wide_from_uint16(__m256i x) {
#define EXTEND(i) _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, i))
    return INTEGERS(EXTEND(0), EXTEND(1));
}

#define BY_HALVES(name)                                                              \
    HELPER __m512i wide_##name(__m512i a, __m512i b) {                               \
        const Wide x = {.integers = a}, y = {.integers = b};                         \
        return INTEGERS(_mm256_##name(x.integer_halves[0], y.integer_halves[0]),     \
                        _mm256_##name(x.integer_halves[1], y.integer_halves[1]));    \
    }
BY_HALVES(maddubs_epi16)
BY_HALVES(madd_epi16)
BY_HALVES(add_epi16)
BY_HALVES(shuffle_epi8)

#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#undef _mm512_mask_blend_ps
#define _mm512_fmadd_ps wide_fma
#define _mm512_max_ps wide_max
#define _mm512_reduce_max_ps wide_largest
#define _mm512_movepi32_mask wide_signs
#define _mm512_cmp_ps_mask(a, b, always_less) wide_less(a, b)
#define _mm512_mask_blend_ps wide_blend
#define _mm512_cvtph_ps wide_from_float16
#define _mm512_cvtps_ph(x, always_nearest) wide_to_float16(x)
#define _mm512_cvtepi8_epi32 wide_from_int8
#define _mm512_cvtepu16_epi32 wide_from_uint16
#define _mm512_madd_epi16 wide_madd_epi16
#define _mm512_shuffle_epi8 wide_shuffle_epi8
#ifdef EMULATE_AVX512
#define __AVX512F__ 1
#endif
