// AVX-512 BF16 and AMX as their manuals define them, in software, so that the kernels written for
// them can be tested on any processor with AVX-512. Included before the kernels.
#define _GNU_SOURCE
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static inline __m512 low_halves(__m512i pairs) { return (__m512)_mm512_slli_epi32(pairs, 16); }
static inline __m512 high_halves(__m512i pairs) { return low_halves(_mm512_srli_epi32(pairs, 16)); }

static __attribute__((noinline)) __m512 dot_pairs(__m512 sums, __m512i a, __m512i b) {
    sums = _mm512_fmadd_ps(high_halves(a), high_halves(b), sums);
    return _mm512_fmadd_ps(low_halves(a), low_halves(b), sums);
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
}

static inline void multiply_matrices(int sums, int a, int b) {
    for (int row = 0; row < 16; row++) {
        __m512 sum = _mm512_loadu_ps(matrix(sums)[row]);
        for (int k = 0; k < 16; k++)
            sum = dot_pairs(sum, _mm512_set1_epi32(matrix(a)[row][k]), _mm512_loadu_si512(matrix(b)[k]));
        _mm512_storeu_ps(matrix(sums)[row], sum);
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
