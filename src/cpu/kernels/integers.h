/* Integers of up to 32 bits, held as vi. Once wrapped, each result is what scalar.h gives in 64. */
#ifndef BALUN_CPU_KERNELS_INTEGERS_H
#define BALUN_CPU_KERNELS_INTEGERS_H

#include "cpu/kernels/access.h"

#define WRAP_u8(x) ((x)&0xff)
#define WRAP_i8(x) ((vi)((vu)(x) << 24) >> 24)
#define WRAP_i16(x) ((vi)((vu)(x) << 16) >> 16)
#define WRAP_i32(x) (x)

INLINE vi n_neg(vi a) {
    return (vi) - (vu)a;
}
INLINE vi n_not(vi a) {
    return ~a;
}
INLINE vi n_add(vi a, vi b) {
    return (vi)((vu)a + (vu)b);
}
INLINE vi n_sub(vi a, vi b) {
    return (vi)((vu)a - (vu)b);
}
INLINE vi n_mul(vi a, vi b) {
    return (vi)((vu)a * (vu)b);
}
INLINE vi n_and(vi a, vi b) {
    return a & b;
}
INLINE vi n_or(vi a, vi b) {
    return a | b;
}
INLINE vi n_xor(vi a, vi b) {
    return a ^ b;
}
INLINE vb n_eq(vi a, vi b) {
    return a == b;
}
INLINE vb n_ne(vi a, vi b) {
    return a != b;
}
INLINE vb n_lt(vi a, vi b) {
    return a < b;
}
INLINE vb n_le(vi a, vi b) {
    return a <= b;
}
INLINE vi n_where(vb condition, vi a, vi b) {
    return (vi)v_where(condition, (vf)a, (vf)b);
}
INLINE vi n_abs(vi a) {
    return n_where(a < 0, n_neg(a), a);
}
INLINE vi n_max(vi a, vi b) {
    return n_where(a > b, a, b);
}
INLINE vi n_min(vi a, vi b) {
    return n_where(a < b, a, b);
}
INLINE vi n_shl(vi a, vi b) {
    return (vi)((vu)a << (vu)(b & 31)) & ((vu)b < 32);
}
INLINE vi n_shr(vi a, vi b) {
    return a >> ((b | ((vu)b >= 32)) & 31);
}

/* A quotient of doubles is never rounded across an integer. */
INLINE vi n_div(vi a, vi b) {
    const vb special = (b == 0) | (b == -1);
    const vd quotient = CONVERT(a, double) / CONVERT(n_where(special, 1 + (vi){0}, b), double);
    return n_where(special, n_mul(a, b), CONVERT(quotient, int));
}
INLINE vi n_rem(vi a, vi b) {
    return n_sub(a, n_mul(n_div(a, b), b)) & (b != 0);
}

INLINE vi n_from_floats(vf x) {
    if (mask_as_lanes((x > -0x1p31f) & (x < 0x1p31f)) == ALL_LANES)
        return CONVERT(x, int);
    vi wrapped = {0};
    for (int lane = 0; lane < LANES; lane++)
        wrapped[lane] = (int)i_from_real(x[lane]);
    return wrapped;
}

/* Casts, by the scalar type that the other side has in a template's arrays. */
#define N_FROM_mask(x) ((x)&1)
#define N_FROM_i64(x) CONVERT(x, int)
#define N_FROM_float(x) n_from_floats(x)
#define N_FROM_double(x) CONVERT(EACH(vl, i_from_real(AT(x))), int)
#define N_TO_mask(x) ((x) != 0)
#define N_TO_i64(x) CONVERT(x, i64)
#define N_TO_float(x) CONVERT(x, float)
#define N_TO_double(x) CONVERT(x, double)

#endif
