// AVX-512 BF16 and AMX as their manuals define them, in software, so that the kernels written for
// them can be tested on any processor with AVX-512. Included before the kernels.
#define _GNU_SOURCE
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define HELPER static inline __attribute__((always_inline))

// Both instruction sets read a denormal number as zero, and write one as zero.
HELPER __m512 flushed(__m512 x) {
    return _mm512_mask_mov_ps(x, _mm512_fpclass_ps_mask(x, 0x20), _mm512_setzero_ps());
}

HELPER __m512 low_halves(__m512i pairs) { return flushed((__m512)_mm512_slli_epi32(pairs, 16)); }
HELPER __m512 high_halves(__m512i pairs) { return low_halves(_mm512_srli_epi32(pairs, 16)); }
HELPER __m512 add_product(__m512 x, __m512 a, __m512 b) { return flushed(_mm512_fmadd_ps(a, b, x)); }

static __attribute__((noinline)) __m512 dot_pairs(__m512 sums, __m512i a, __m512i b) {
    sums = add_product(flushed(sums), high_halves(a), high_halves(b));
    return add_product(sums, low_halves(a), low_halves(b));
}

#define ACCUMULATE_PAIRS(sum, a, b) sum = dot_pairs(sum, (__m512i)(a), (__m512i)(b))

static __thread int configured;
static __thread int32_t registers[8][16][16];

static inline int32_t (*matrix(int index))[16] {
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
        __m512 even = _mm512_setzero_ps(), odd = even;
        for (int k = 0; k < 16; k++) {
            __m512i x = _mm512_set1_epi32(matrix(a)[row][k]), y = _mm512_loadu_si512(matrix(b)[k]);
            even = add_product(even, low_halves(x), low_halves(y));
            odd = add_product(odd, high_halves(x), high_halves(y));
        }
        __m512 sum = _mm512_loadu_ps(matrix(sums)[row]) + flushed(even + odd);
        _mm512_storeu_ps(matrix(sums)[row], flushed(sum));
    }
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig configure
#define _tile_release() (configured = 0)
#define _tile_zero(index) memset(matrix(index), 0, sizeof registers[0])
#define _tile_dpbf16ps multiply_matrices
#define _tile_loadd(index, base, stride) \
    for (int i = 0; i < 16; i++) memcpy(matrix(index)[i], (const char *)(base) + i * (stride), 64)
#define _tile_stored(index, base, stride) \
    for (int i = 0; i < 16; i++) memcpy((char *)(base) + i * (stride), matrix(index)[i], 64)
