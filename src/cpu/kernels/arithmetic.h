/* Arithmetic on floats that has instructions of its own, but no operator in C. */
#ifndef BALUN_CPU_KERNELS_ARITHMETIC_H
#define BALUN_CPU_KERNELS_ARITHMETIC_H

#include "cpu/kernels/vector.h"

/* Rounded once, except on x86 before AVX2. */
INLINE vf v_fma(vf a, vf b, vf c) {
#if AVX512
    return __builtin_ia32_vfmaddps512_mask(a, b, c, ALL_LANES, 4 /* The current rounding mode. */);
#elif defined(__x86_64__) && !AVX2
    return a * b + c;
#elif defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif AVX2
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    return __builtin_aarch64_fmav4sf(a, b, c);
#endif
}

/* A function of one vector, as an instruction of AVX or NEON, or else as calls to the C library. */
#if AVX512 || AVX2
#define INSTRUCTION(x, avx, neon, function) __asm__(avx " %0, %0" : "+v"(x))
#elif defined(__aarch64__)
#define INSTRUCTION(x, avx, neon, function) __asm__(neon " %0.4s, %0.4s" : "+w"(x))
#else
#define INSTRUCTION(x, avx, neon, function)                                                        \
    ((x) = (vf){LIBM(function)((x)[0]), LIBM(function)((x)[1]), LIBM(function)((x)[2]),            \
                LIBM(function)((x)[3])})
#endif
#if AVX512
#define AVX_ROUND "vrndscaleps"
#else
#define AVX_ROUND "vroundps"
#endif

INLINE vf v_sqrt(vf x) {
    INSTRUCTION(x, "vsqrtps", "fsqrt", sqrtf);
    return x;
}

INLINE vf v_round(vf x) {
    INSTRUCTION(x, AVX_ROUND " $8,", "frintn", rintf);
    return x;
}

INLINE vf v_floor(vf x) {
    INSTRUCTION(x, AVX_ROUND " $9,", "frintm", floorf);
    return x;
}

INLINE vf v_ceil(vf x) {
    INSTRUCTION(x, AVX_ROUND " $10,", "frintp", ceilf);
    return x;
}

INLINE vf v_trunc(vf x) {
    INSTRUCTION(x, AVX_ROUND " $11,", "frintz", truncf);
    return x;
}

/* x, unless it is beyond `limit`. A NaN in x stays, as does x where the limit is NaN or equal. */
INLINE vf v_at_least(vf x, vf limit) {
#if AVX512 || AVX2
    vf result;
    __asm__("vmaxps %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
    return result;
#else
    return v_where(x < limit, limit, x);
#endif
}

INLINE vf v_at_most(vf x, vf limit) {
#if AVX512 || AVX2
    vf result;
    __asm__("vminps %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
    return result;
#else
    return v_where(x > limit, limit, x);
#endif
}

/* The same two, but a NaN in either stays. GCC would spend four instructions on what takes two. */
INLINE vf v_max(vf a, vf b) {
#if AVX512
    unsigned short ordered;
    if (!__builtin_constant_p(b[0])) {
        __asm__("vcmpordps %0, %0, %1; vmaxps %2, %0, %0%{%1%}"
                : "+v"(b), "=&Yk"(ordered)
                : "v"(a));
        return b;
    }
#endif
    return v_where(b != b, b, v_at_least(a, b));
}

INLINE vf v_min(vf a, vf b) {
#if AVX512
    unsigned short ordered;
    if (!__builtin_constant_p(b[0])) {
        __asm__("vcmpordps %0, %0, %1; vminps %2, %0, %0%{%1%}"
                : "+v"(b), "=&Yk"(ordered)
                : "v"(a));
        return b;
    }
#endif
    return v_where(b != b, b, v_at_most(a, b));
}

/* `usual` where x is positive and finite, and elsewhere the logarithm of x. */
INLINE vf v_logarithm_limits(vf x, vf usual) {
#if AVX512 /* A nibble for each class of x names the result. */
    __asm__("vfixupimmps $0, %2, %1, %0" : "+v"(usual) : "v"(x), "v"(0x03530422 + (vi){0}));
    return usual;
#else
    return v_where(x > 0, v_where(x < INFINITE, usual, x),
                   v_where(x == 0, v_splat(-INFINITE), v_splat(NOT_A_NUMBER)));
#endif
}

#if AVX512 || AVX2
/* The lanes of `table` that the low bits of each index name. */
INLINE vf v_lookup(vf table, vi index) {
    vf result;
    __asm__("vpermps %2, %1, %0" : "=v"(result) : "v"(index), "v"(table));
    return result;
}
#endif

/* x * 2^n, for whole n within 250 of zero. */
INLINE vf v_scale(vf x, vf n) {
#if AVX512
    vf result;
    __asm__("vscalefps %2, %1, %0" : "=v"(result) : "v"(x), "v"(n));
    return result;
#else
    const vi whole = __builtin_convertvector(n, vi), half = whole >> 1;
    return x * (vf)((vu)(half + 127) << 23) * (vf)((vu)(whole - half + 127) << 23);
#endif
}

#endif
