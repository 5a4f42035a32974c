/* LANES doubles, as two registers. Compilers keep a whole vd in memory too readily. */
#ifndef BALUN_CPU_KERNELS_DOUBLES_H
#define BALUN_CPU_KERNELS_DOUBLES_H

#include "cpu/kernels/vector.h"

typedef VECTOR_OF(double, LANES / 2) HalfDoubles;
typedef struct Doubles {
    HalfDoubles low, high;
} Doubles;

INLINE Doubles wide_splat(double x) {
    return (Doubles){x - (HalfDoubles){0}, x - (HalfDoubles){0}};
}
INLINE Doubles wide_add(Doubles a, Doubles b) {
    return (Doubles){a.low + b.low, a.high + b.high};
}
INLINE Doubles wide_sub(Doubles a, Doubles b) {
    return (Doubles){a.low - b.low, a.high - b.high};
}
INLINE Doubles wide_mul(Doubles a, Doubles b) {
    return (Doubles){a.low * b.low, a.high * b.high};
}
INLINE Doubles wide_div(Doubles a, Doubles b) {
    return (Doubles){a.low / b.low, a.high / b.high};
}

INLINE HalfDoubles half_fma(HalfDoubles a, HalfDoubles b, HalfDoubles c) {
#if AVX512 || AVX2
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    return a * b + c;
#endif
}

INLINE Doubles wide_fma(Doubles a, Doubles b, Doubles c) {
    return (Doubles){half_fma(a.low, b.low, c.low), half_fma(a.high, b.high, c.high)};
}

INLINE Doubles widen(vf x) {
    Doubles wide;
#if AVX512 || AVX2
    const union {
        vf whole;
        VECTOR_OF(float, LANES / 2) half[2];
    } parts = {x};
    __asm__("vcvtps2pd %1, %0" : "=v"(wide.low) : "v"(parts.half[0]));
    __asm__("vcvtps2pd %1, %0" : "=v"(wide.high) : "v"(parts.half[1]));
#else
    wide = (Doubles){{x[0], x[1]}, {x[2], x[3]}};
#endif
    return wide;
}

/* The even lanes in `low` and the odd ones in `high`. */
INLINE Doubles widen_pairs(vf x) {
#if AVX2 /* Shuffles within 128 bits are much the cheaper. */
    const vf other = v_exchange(x, 4);
    return (Doubles){widen(v_shuffle(x, other, (vi){0, 2, 8, 10, 4, 6, 12, 14})).low,
                     widen(v_shuffle(x, other, (vi){1, 3, 9, 11, 5, 7, 13, 15})).low};
#else
    return widen(v_shuffle(x, x, 2 * LANE_NUMBERS % LANES + 2 * LANE_NUMBERS / LANES));
#endif
}

/* The lanes of a followed by b, from `first` on. */
INLINE HalfDoubles half_shift(HalfDoubles a, HalfDoubles b, int first) {
    return (HalfDoubles)v_shuffle((vf)a, (vf)b, LANE_NUMBERS + 2 * first);
}

/* Fills the first half of the lanes. */
INLINE vf narrow_half(HalfDoubles x) {
#if AVX512
    __asm__("vcvtpd2ps %0, %t0" : "+v"(x));
    return (vf)x;
#elif AVX2
    __asm__("vcvtpd2ps %0, %x0" : "+v"(x));
    return (vf)x;
#else
    return (vf){(float)x[0], (float)x[1]};
#endif
}

INLINE vf narrow(Doubles x) {
    return v_shuffle(narrow_half(x.low), narrow_half(x.high),
                     LANE_NUMBERS + (LANE_NUMBERS & LANES / 2));
}

INLINE double wide_sum_across(Doubles x) {
    HalfDoubles sum = x.low + x.high;
    UNROLL
    for (int distance = LANES / 2; distance > 1; distance /= 2)
        sum += (HalfDoubles)v_exchange((vf)sum, distance);
    return sum[0];
}

#endif
