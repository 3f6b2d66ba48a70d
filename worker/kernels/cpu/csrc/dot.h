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

// Without VNNI, x86 multiplies bytes into 16-bit sums. Those hold the products of 32 nibbles, but
// not even two of bytes. Bytes therefore meet 16-bit activations, which takes no more instructions.
INLINE bool has_short_sums(Code code) { return !HAS_BYTE_DOT && bits_of(code) == 4; }
INLINE int inputs_per_dot(Code code) { return !HAS_BYTE_DOT && code == CODE_INT8 ? 2 : 4; }

// What `dot_operand` adds to a code's value. That of an e2m1 is first doubled, to be an integer.
INLINE int operand_offset(Code code) {
#ifdef USE_NEON_DOT
    if (code == CODE_INT8) return 0;
#endif
    return code == CODE_INT8 ? 128 : code == CODE_INT4 ? 8 : 12;
}

// The codes that meet the `part`th word of activations, of the one or two that `words` cover.
INLINE uvec dot_operand(Code code, uvec words, int part) {
#ifdef USE_NEON_DOT
    if (code == CODE_INT8) return words ^ 0x80808080;
#endif
    if (code == CODE_INT8 && HAS_BYTE_DOT) return words;
    if (code == CODE_INT8) {
        typedef uint16_t shorts __attribute__((vector_size(sizeof words)));
        return part ? (uvec)((shorts)words >> 8) : words & 0x00ff00ff;
    }
    const uvec nibbles = words >> 4 * part & 0x0f0f0f0f;
#define E2M1_OPERANDS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
    static const uint8_t table[] = {E2M1_OPERANDS, E2M1_OPERANDS, E2M1_OPERANDS, E2M1_OPERANDS};
#if defined(X86)
    if (code == CODE_E2M1) return (uvec)X86(shuffle_epi8)((x86_words)load(table), (x86_words)nibbles);
#elif defined(USE_NEON_DOT)
    if (code == CODE_E2M1) return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
#endif
    return (void)table, nibbles;
}

INLINE ivec add_dot(Code code, ivec sum, uvec codes, uvec x) {
#if defined(USE_NEON_DOT)
    sum = (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
#elif defined(USE_VNNI) && LANES == 8 && defined(__AVXVNNI__)
    // Left to choose, the assembler takes the encoding of AVX-512.
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#elif defined(USE_VNNI)
    ACCUMULATE(vpdpbusd, sum, codes, x);
#elif defined(X86)
    if (has_short_sums(code))
        ACCUMULATE(vpaddw, sum, sum, X86(maddubs_epi16)((x86_words)codes, (x86_words)x));
    else
        ACCUMULATE(vpaddd, sum, sum, X86(madd_epi16)((x86_words)codes, (x86_words)x));
#endif
    return (void)code, (void)codes, (void)x, sum;
}

INLINE vec dot_result(Code code, ivec sum) {
#ifdef X86
    if (has_short_sums(code))
        sum = (ivec)X86(madd_epi16)((x86_words)sum, (x86_words)(0x10001 + (ivec){0}));
#endif
    return (void)code, __builtin_convertvector(sum, vec);
}
