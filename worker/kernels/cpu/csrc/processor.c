// What this processor and its operating system can run.
#define _GNU_SOURCE
#include <string.h>

#include "shoal.h"

#ifdef __x86_64__
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

// Features that older compilers have no name for are read from CPUID leaf 7.
static bool has_avx512_bf16(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
}

static bool has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

static bool may_use_amx(void) {
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 22 & 1 && d >> 24 & 1 &&
           d >> 25 & 1 && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

bool shoal_can_run(const char *isa) {
    __builtin_cpu_init();
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (!strcmp(isa, "amx")) return vnni && may_use_amx();
    if (!strcmp(isa, "avx512bf16")) return vnni && has_avx512_bf16();
    if (!strcmp(isa, "avx512vnni")) return vnni;
    if (!strcmp(isa, "avx512")) return avx512;
    if (!strcmp(isa, "avxvnni")) return avx2 && has_avx_vnni();
    if (!strcmp(isa, "avx2")) return avx2;
    return !strcmp(isa, "portable");
}

// Intel's cores have the bfloat16 dot product too, but run it slower than float32 arithmetic.
bool shoal_suits(const char *isa) {
    return strcmp(isa, "avx512bf16") || !__builtin_cpu_is("intel");
}
#else
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_neon_dot(void) { return true; }  // every Mac with an ARM processor does
#else
static bool has_neon_dot(void) { return false; }
#endif

bool shoal_can_run(const char *isa) {
    return !strcmp(isa, "neon") ? has_neon_dot() : !strcmp(isa, "portable");
}

bool shoal_suits(const char *isa) { return shoal_can_run(isa); }
#endif
