// AVX-512, its BF16 extension, VNNI and AMX as their manuals define them, in software, so that the
// kernels written for them can be tested on any processor with AVX2. Included before the kernels.
#include <stdlib.h>

#include "wide_vectors.h"

typedef uint32_t Words __attribute__((vector_size(64)));

// The bfloat16 instructions read a denormal number as zero, and write one as zero.
HELPER __m512 flushed(__m512 x) {
    const Words exponent = (Words)x & 0x7f800000, is_denormal = -((exponent - 1) >> 31);
    return (__m512)((Words)x & ~is_denormal);
}

HELPER __m512 low_halves(Words pairs) { return flushed((__m512)(pairs << 16)); }
HELPER __m512 high_halves(Words pairs) { return low_halves(pairs >> 16); }
HELPER __m512 add_product(__m512 x, __m512 a, __m512 b) { return flushed(wide_fma(a, b, x)); }

HELPER __m512 dot_pairs(__m512 sums, Words a, Words b) {
    sums = add_product(flushed(sums), high_halves(a), high_halves(b));
    return add_product(sums, low_halves(a), low_halves(b));
}

// Each lane's four unsigned bytes of `a` times its four signed bytes of `b`.
HELPER __m256i dot_bytes(__m256i a, __m256i b) {
    const __m256i even = _mm256_madd_epi16(a & _mm256_set1_epi16(255),
                                           _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8));
    const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
    return _mm256_add_epi32(even, odd);
}

HELPER Words wide_dot_bytes(Words a, Words b) {
#define DOT(i) dot_bytes((__m256i)HALF_OF(a, i), (__m256i)HALF_OF(b, i))
    return (Words)INTEGERS(DOT(0), DOT(1));
}

#define ACCUMULATE(instruction, sum, a, b) instruction(sum, a, b)
#define ADD_TWO_DOTS(is_short, sums, codes, x)                                                  \
    for (int v = 0; v < 2; v++) {                                                               \
        const __m512i pairs = wide_maddubs_epi16((__m512i)codes[v], (__m512i)splat_word(x));    \
        sums[v] = is_short                                                                      \
                      ? (ivec)wide_add_epi16((__m512i)sums[v], pairs)                           \
                      : sums[v] + (ivec)wide_madd_epi16(pairs, (__m512i)(0x10001 + (ivec){0})); \
    }
#ifdef EMULATE_AVX512
#define vfmadd231ps(sum, a, b) sum = wide_fma(a, b, sum)
#define vpdpbusd(sum, a, b) sum += (ivec)wide_dot_bytes((Words)(a), (Words)(b))
#else
#define vfmadd231ps(sum, a, b) sum = _mm256_fmadd_ps(a, b, sum)
#define vpdpbusd(sum, a, b) sum += (ivec)dot_bytes((__m256i)(a), (__m256i)(b))
#endif
#define vdpbf16ps(sum, a, b) sum = dot_pairs(sum, (Words)(a), (Words)(b))

static __thread int configured;
static __thread Words registers[8][16];

static inline Words *matrix(int index) {
    if (!configured) abort();
    return registers[index];
}

// Bytes 16 to 47 are 16-bit row lengths, and the rest from there are row counts.
static inline void configure(const void *shapes) {
    uint8_t expected[64] = {1};
    for (int i = 0; i < 8; i++) expected[16 + 2 * i] = 64, expected[48 + i] = 16;
    configured = !memcmp(shapes, expected, sizeof expected);
    memset(registers, 0, sizeof registers);
}

// The even and the odd terms are summed apart, and only then join the running sum.
static inline void multiply_matrices(int sums, int a, int b) {
    for (int row = 0; row < 16; row++) {
        __m512 even = {0}, odd = even;
        for (int k = 0; k < 16; k++) {
            Words x = matrix(a)[row][k] + (Words){0}, y = matrix(b)[k];
            even = add_product(even, low_halves(x), low_halves(y));
            odd = add_product(odd, high_halves(x), high_halves(y));
        }
        matrix(sums)[row] = (Words)flushed((__m512)matrix(sums)[row] + flushed(even + odd));
    }
}

static inline void multiply_signed_by_unsigned(int sums, int a, int b) {
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            matrix(sums)[row] += wide_dot_bytes(matrix(b)[k], matrix(a)[row][k] + (Words){0});
}

#undef _tile_dpbsud
#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig configure
#define _tile_release() (configured = 0)
#define _tile_zero(index) memset(matrix(index), 0, sizeof registers[0])
#define _tile_dpbsud multiply_signed_by_unsigned
#define _tile_dpbf16ps multiply_matrices
#define _tile_loadd(index, base, stride) \
    for (int i = 0; i < 16; i++) memcpy(matrix(index) + i, (const char *)(base) + i * (stride), 64)
#define _tile_stored(index, base, stride) \
    for (int i = 0; i < 16; i++) memcpy((char *)(base) + i * (stride), matrix(index) + i, 64)

HELPER __m512 to_bfloat16_pairs(__m512 high, __m512 low) {
    union {
        uint16_t halves[32];
        __m512 all;
    } out;
    const Words bits[] = {(Words)flushed(low), (Words)flushed(high)};
    for (int i = 0; i < 32; i++) {
        const uint32_t x = bits[i / 16][i % 16], is_nan = (x & 0x7fffffff) > 0x7f800000;
        out.halves[i] = is_nan ? x >> 16 | 0x40 : (x + 0x7fff + (x >> 16 & 1)) >> 16;
    }
    return out.all;
}

HELPER __m512i pick_halves(__m512i a, __m512i places, __m512i b) {
    union {
        __m512i vectors[4];
        uint16_t halves[128];
    } all = {{a, b, places}};
    for (int i = 0; i < 32; i++) all.halves[96 + i] = all.halves[all.halves[64 + i] % 64];
    return all.vectors[3];
}

#define _mm512_cvtne2ps_pbh to_bfloat16_pairs
#define _mm512_permutex2var_epi16 pick_halves
