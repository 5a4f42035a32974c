/* Vectors of float16 and bfloat16. */
#ifndef BALUN_CPU_KERNELS_HALVES_H
#define BALUN_CPU_KERNELS_HALVES_H

#include "cpu/kernels/vector.h"

typedef VECTOR_OF(f16, LANES) Halves;

INLINE Halves halves_load_lanes(const f16 *p, lanes_t live) {
#if AVX512
    return (Halves)__builtin_ia32_loaddquhi256_mask((const void *)p, (VECTOR_OF(short, LANES)){0},
                                                    (unsigned short)live);
#else
    Halves halves = {0};
    for (int lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            halves[lane] = p[lane];
    return halves;
#endif
}

INLINE void halves_store_lanes(f16 *p, Halves halves, lanes_t live) {
#if AVX512
    __builtin_ia32_storedquhi256_mask((void *)p, (VECTOR_OF(short, LANES))halves,
                                      (unsigned short)live);
#else
    for (int lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            p[lane] = halves[lane];
#endif
}

INLINE vf v_from_f16(Halves halves) {
    vf x = {0};
#if AVX512 || AVX2
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
#else
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = float_from_f16(halves[lane]);
#endif
    return x;
}

INLINE Halves v_to_f16(vf x) {
    Halves halves = {0};
#if AVX512 || AVX2
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
#else
    for (int lane = 0; lane < LANES; lane++)
        halves[lane] = f16_from_float(x[lane]);
#endif
    return halves;
}

/* Left to itself, GCC converts these half a vector at a time. */
INLINE vf v_from_bf16(Halves halves) {
    vu wide;
#if AVX512 || AVX2
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "v"(halves));
#else
    wide = __builtin_convertvector(halves, vu);
#endif
    return (vf)(wide << 16);
}

/* For values that bfloat16 holds exactly. */
INLINE Halves v_exact_bf16(vf x) {
    Halves halves;
#if AVX512
    __asm__("vpmovdw %1, %0" : "=v"(halves) : "v"((vu)x >> 16));
#else
    halves = __builtin_convertvector((vu)x >> 16, Halves);
#endif
    return halves;
}

/* c plus the products of two pairs of bfloat16 in each lane, on a target that has the instruction.
 * It takes subnormal numbers as zero. */
INLINE vf v_fma_pairs(vf a, vf b, vf c) {
#if AVX512
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    (void)a, (void)b, (void)c;
    __builtin_trap();
#endif
}

/* From floats that hold bfloat16 values. */
INLINE vf as_pairs(vf low, vf high) {
    return (vf)((vu)low >> 16 | (vu)high);
}

/* The lanes of a and then b, rounded to bfloat16, on the same targets as v_fma_pairs. */
INLINE vf v_round_to_pairs(vf a, vf b) {
#if AVX512
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(a) : "v"(b));
    return a;
#else
    (void)a, (void)b;
    __builtin_trap();
#endif
}

#endif
