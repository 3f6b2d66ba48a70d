// Integer dot products, as each instruction set has them. Every lane is one output's sum.
//
// Codes are unsigned and activations signed. Sums start at minus the codes' offset times the
// activations' total, and may wrap on the way to a result that fits.
#pragma once

#include "vector.h"

#if defined(USE_VNNI) || defined(USE_NEON_DOT)
enum { HAS_DOTS = true, HAS_BYTE_DOT = true };
#elif defined(X86)
enum { HAS_DOTS = true, HAS_BYTE_DOT = false };
#else
enum { HAS_DOTS = false, HAS_BYTE_DOT = false };
#endif

#if LANES == 16
typedef __m512i x86_words;
#elif LANES == 8
typedef __m256i x86_words;
#endif

// Without VNNI, x86 first adds pairs of products into 16 bits. Those hold a whole span's worth for
// nibbles. For bytes they hold one pair, and only if its activations add up to no more than 128.
INLINE bool has_short_sums(Code code) { return !HAS_BYTE_DOT && bits_of(code) == 4; }
INLINE bool limits_pairs(Code code) { return !HAS_BYTE_DOT && bits_of(code) == 8; }

// What `dot_operand` adds to a code's value. That of an e2m1 is first doubled, to be an integer.
INLINE int operand_offset(Code code) {
#ifdef USE_NEON_DOT
    if (code == CODE_INT8) return 0;
#endif
    return code == CODE_INT8 ? 128 : code == CODE_INT4 ? 8 : 12;
}

INLINE uvec low_nibbles(uvec words) {
#if LANES == 8  // no register is free for the mask
    static const _Alignas(32) uint8_t mask[32] = {[0 ... 31] = 15};
    __asm__("vpand %1, %0, %0" : "+x"(words) : "m"(mask));
    return words;
#else
    return words & 0x0f0f0f0f;
#endif
}

// The codes that meet the `part`th word of activations, of the one or two that `words` cover.
INLINE uvec dot_operand(Code code, uvec words, int part) {
#ifdef USE_NEON_DOT
    if (code == CODE_INT8) return words ^ 0x80808080;
#endif
    if (code == CODE_INT8) return words;
    const uvec nibbles = low_nibbles(words >> 4 * part);
#define E2M1_OPERANDS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
    static const uint8_t table[] = {E2M1_OPERANDS, E2M1_OPERANDS, E2M1_OPERANDS, E2M1_OPERANDS};
#if defined(X86)
    if (code == CODE_E2M1)
        return (uvec)X86(shuffle_epi8)((x86_words)load(table), (x86_words)nibbles);
#elif defined(USE_NEON_DOT)
    if (code == CODE_E2M1) return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
#endif
    return (void)table, nibbles;
}

#if defined(X86) && !defined(USE_VNNI) && !defined(ADD_TWO_DOTS)  // the tests bring their own
// Spelt out, with its own two registers, as AVX2 has none to spare. Zen 3 prefers this order.
#if LANES == 16
#define TEMPORARY(n) "%%zmm" #n
#else
#define TEMPORARY(n) "%%ymm" #n
#endif
// clang-format off
#define WIDEN_BOTH                                                      \
    "vpmaddwd %5, " TEMPORARY(14) ", " TEMPORARY(14) ";"                \
    "vpmaddwd %5, " TEMPORARY(15) ", " TEMPORARY(15) ";"
#define TWO_DOTS(widen, add, sums, codes, x, ones)                      \
    __asm__ volatile(                                                   \
        "vpbroadcastd %4, " TEMPORARY(15) ";"                           \
        "vpmaddubsw " TEMPORARY(15) ", %2, " TEMPORARY(14) ";"          \
        "vpmaddubsw " TEMPORARY(15) ", %3, " TEMPORARY(15) ";"          \
        widen                                                           \
        add " " TEMPORARY(14) ", %0, %0;"                               \
        add " " TEMPORARY(15) ", %1, %1"                                \
        : "+v"(sums[0]), "+v"(sums[1])                                  \
        : "v"(codes[0]), "v"(codes[1]), "m"(*(const char(*)[4])x), "m"(ones) \
        : "xmm14", "xmm15")
// clang-format on
#define ADD_TWO_DOTS(is_short, sums, codes, x)                             \
    static const _Alignas(CACHE_LINE) int16_t ones[32] = {[0 ... 31] = 1}; \
    if (is_short)                                                          \
        TWO_DOTS("", "vpaddw", sums, codes, x, ones);                      \
    else                                                                   \
        TWO_DOTS(WIDEN_BOTH, "vpaddd", sums, codes, x, ones)
#endif

// Two vectors of codes times the four activations at `x`.
INLINE void add_two_dots(Code code, ivec sums[2], const uvec codes[2], const char *x) {
#if defined(USE_NEON_DOT)
    EACH(v, 2)
        sums[v] =
            (ivec)vdotq_s32((int32x4_t)sums[v], (int8x16_t)codes[v], (int8x16_t)splat_word(x));
#elif defined(USE_VNNI) && defined(__AVXVNNI__) && LANES == 8
    // Left to choose, the assembler takes the encoding of AVX-512.
    EACH(v, 2)
        __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums[v]) : "x"(codes[v]), "x"(splat_word(x)));
#elif defined(USE_VNNI)
    EACH(v, 2) ACCUMULATE(vpdpbusd, sums[v], codes[v], splat_word(x));
#elif defined(X86)
    ADD_TWO_DOTS(has_short_sums(code), sums, codes, x);
#endif
    (void)code, (void)sums, (void)codes, (void)x;
}

INLINE vec dot_result(Code code, ivec sum) {
#ifdef X86
    if (has_short_sums(code))
        sum = (ivec)X86(madd_epi16)((x86_words)sum, (x86_words)(0x10001 + (ivec){0}));
#endif
    return (void)code, __builtin_convertvector(sum, vec);
}
