/* Element types, and the operations that both back ends do one lane at a time. */
#ifndef BALUN_EMIT_KERNELS_SCALAR_H
#define BALUN_EMIT_KERNELS_SCALAR_H

typedef unsigned char boolean, u8;
typedef signed char i8;
typedef short i16;
typedef int i32, mask;
typedef long long i64;
typedef unsigned short f16, bf16;
typedef float f32;
typedef double f64;
typedef unsigned u32, lanes_t;
typedef unsigned long long u64;

INLINE float float_from_bits(u32 bits) {
    const union {
        u32 bits;
        float value;
    } pun = {bits};
    return pun.value;
}

INLINE double double_from_bits(i64 bits) {
    const union {
        i64 bits;
        double value;
    } pun = {bits};
    return pun.value;
}

INLINE u32 bits_of_float(float value) {
    const union {
        float value;
        u32 bits;
    } pun = {value};
    return pun.bits;
}

#define INFINITE float_from_bits(0x7f800000)
#define NOT_A_NUMBER float_from_bits(0x7fc00000)

/* A back end whose processor converts half types defines these two itself. */
#ifndef NATIVE_HALF_CONVERSIONS
INLINE float float_from_f16(f16 half) {
    const u32 sign = (u32)(half & 0x8000) << 16, rest = (u32)(half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00)
        return float_from_bits(sign | rest | 0x7f800000);
    return float_from_bits(sign | bits_of_float(float_from_bits(rest) * 0x1p112f));
}

INLINE f16 f16_from_float(float value) {
    const u32 sign = bits_of_float(value) >> 16 & 0x8000, rest = bits_of_float(value) & 0x7fffffff;
    if (rest >= 0x47800000)
        return (f16)(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (rest < 0x38800000) /* Adding a half rounds to the subnormals' spacing. */
        return (f16)(sign | (bits_of_float(float_from_bits(rest) + 0.5f) - 0x3f000000));
    return (f16)(sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13);
}
#endif

INLINE float float_from_bf16(bf16 half) {
    return float_from_bits((u32)half << 16);
}

#ifndef NATIVE_BF16_ROUNDING
INLINE bf16 bf16_from_float(float value) {
    const u32 bits = bits_of_float(value);
    return (bf16)(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
#endif

INLINE mask read_boolean(const boolean *p) {
    return MASK(*p != 0);
}
INLINE i64 read_u8(const u8 *p) {
    return *p;
}
INLINE i64 read_i8(const i8 *p) {
    return *p;
}
INLINE i64 read_i16(const i16 *p) {
    return *p;
}
INLINE i64 read_i32(const i32 *p) {
    return *p;
}
INLINE i64 read_i64(const i64 *p) {
    return *p;
}
INLINE float read_f16(const f16 *p) {
    return float_from_f16(*p);
}
INLINE float read_bf16(const bf16 *p) {
    return float_from_bf16(*p);
}
INLINE float read_f32(const f32 *p) {
    return *p;
}
INLINE double read_f64(const f64 *p) {
    return *p;
}

INLINE void write_boolean(boolean *p, mask value) {
    *p = value != 0;
}
INLINE void write_u8(u8 *p, i64 value) {
    *p = (u8)value;
}
INLINE void write_i8(i8 *p, i64 value) {
    *p = (i8)value;
}
INLINE void write_i16(i16 *p, i64 value) {
    *p = (i16)value;
}
INLINE void write_i32(i32 *p, i64 value) {
    *p = (i32)value;
}
INLINE void write_i64(i64 *p, i64 value) {
    *p = value;
}
INLINE void write_f16(f16 *p, float value) {
    *p = f16_from_float(value);
}
INLINE void write_bf16(bf16 *p, float value) {
    *p = bf16_from_float(value);
}
INLINE void write_f32(f32 *p, float value) {
    *p = value;
}
INLINE void write_f64(f64 *p, double value) {
    *p = value;
}

/* Unsigned division is cheaper, and a negative dividend comes only from dead lanes. */
#define QUOTIENT(dividend, divisor) ((idx)((unsigned_idx)(dividend) / (divisor)))

INLINE bool is_within(idx index, idx extent) {
    return (unsigned_idx)index < (unsigned_idx)extent;
}

/* An index from the data, or 0 if it is outside its axis. */
INLINE idx safe_index(i64 index, i64 extent) {
    return (u64)index < (u64)extent ? (idx)index : 0;
}

/* The first `count` of `lanes` lanes: none if it is negative, all if it is larger. */
INLINE lanes_t first_lanes(idx count, int lanes) {
    return (lanes_t)((1ULL << (count < 0 ? 0 : count > lanes ? lanes : count)) - 1);
}

/* The lanes in which 0 <= start + lane * step < extent. */
INLINE lanes_t lanes_within(idx start, idx step, idx extent, int lanes) {
    if (step == 0 || lanes == 1)
        return is_within(start, extent) ? first_lanes(lanes, lanes) : 0;
    if (step < 0) {
        start = extent - 1 - start;
        step = -step;
    }
    /* Division truncates, but a count that should be negative may as well be zero. */
    return first_lanes((extent - start + step - 1) / step, lanes) &
           ~first_lanes((step - 1 - start) / step, lanes);
}

#define LANES_WITHIN(start, step, extent) lanes_within(start, step, extent, HOOK_LANES)

/* Integers wrap, and no operand traps. */
INLINE i64 i_from_real(double a) {
    return a > -0x1p63 && a < 0x1p63 ? (i64)a : (i64)(1ULL << 63);
}
INLINE i64 i_neg(i64 a) {
    return (i64)(0 - (u64)a);
}
INLINE i64 i_abs(i64 a) {
    return a < 0 ? i_neg(a) : a;
}
INLINE i64 i_not(i64 a) {
    return ~a;
}
INLINE i64 i_add(i64 a, i64 b) {
    return (i64)((u64)a + (u64)b);
}
INLINE i64 i_sub(i64 a, i64 b) {
    return (i64)((u64)a - (u64)b);
}
INLINE i64 i_mul(i64 a, i64 b) {
    return (i64)((u64)a * (u64)b);
}
INLINE i64 i_div(i64 a, i64 b) {
    return b == 0 ? 0 : b == -1 ? i_neg(a) : a / b;
}
INLINE i64 i_rem(i64 a, i64 b) {
    return b == 0 || b == -1 ? 0 : a % b;
}
INLINE i64 i_max(i64 a, i64 b) {
    return a > b ? a : b;
}
INLINE i64 i_min(i64 a, i64 b) {
    return a < b ? a : b;
}
INLINE i64 i_and(i64 a, i64 b) {
    return a & b;
}
INLINE i64 i_or(i64 a, i64 b) {
    return a | b;
}
INLINE i64 i_xor(i64 a, i64 b) {
    return a ^ b;
}
INLINE i64 i_shl(i64 a, i64 b) {
    return (u64)b < 64 ? (i64)((u64)a << b) : 0;
}
INLINE i64 i_shr(i64 a, i64 b) {
    return a >> ((u64)b < 64 ? b : 63);
}
INLINE mask i_eq(i64 a, i64 b) {
    return MASK(a == b);
}
INLINE mask i_ne(i64 a, i64 b) {
    return MASK(a != b);
}
INLINE mask i_lt(i64 a, i64 b) {
    return MASK(a < b);
}
INLINE mask i_le(i64 a, i64 b) {
    return MASK(a <= b);
}
INLINE i64 i_where(mask condition, i64 a, i64 b) {
    return condition ? a : b;
}

INLINE double d_neg(double a) {
    return -a;
}
INLINE double d_abs(double a) {
    return LIBM(fabs)(a);
}
INLINE double d_floor(double a) {
    return LIBM(floor)(a);
}
INLINE double d_ceil(double a) {
    return LIBM(ceil)(a);
}
INLINE double d_trunc(double a) {
    return LIBM(trunc)(a);
}
INLINE double d_round(double a) {
    return LIBM(rint)(a);
}
INLINE double d_sqrt(double a) {
    return LIBM(sqrt)(a);
}
INLINE double d_rsqrt(double a) {
    return 1 / LIBM(sqrt)(a);
}
#ifdef INLINE_EXP
/* Within 1.5 ulp, and without branches, so that a loop of it becomes vectors. With a = n ln 2 + r
 * it is exp(r), by Taylor's series, times two halves of 2^n: the whole may be out of range. */
INLINE double d_exp(double a) {
    const double rounder = 0x1.8p52, x = a < -746 ? -746 : a > 710 ? 710 : a;
    const double n = x * 0x1.71547652b82fep0 + rounder - rounder, half = n / 2 + rounder - rounder;
    const double r = x - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33, r2 = r * r, r4 = r2 * r2;
    const double low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120));
    const double middle = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880));
    const double high =
        (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (1.0 / 479001600 + r * (1.0 / 6227020800));
    union {
        double real;
        u64 bits;
    } first = {half + (rounder + 1023)}, second = {n - half + (rounder + 1023)};
    first.bits <<= 52, second.bits <<= 52;
    return (1 + (r + r2 * (low + r4 * (middle + r4 * high)))) * first.real * second.real;
}
#else
INLINE double d_exp(double a) {
    return LIBM(exp)(a);
}
#endif
INLINE double d_expm1(double a) {
    return LIBM(expm1)(a);
}
INLINE double d_log(double a) {
    return LIBM(log)(a);
}
INLINE double d_log1p(double a) {
    return LIBM(log1p)(a);
}
INLINE double d_sin(double a) {
    return LIBM(sin)(a);
}
INLINE double d_cos(double a) {
    return LIBM(cos)(a);
}
INLINE double d_atan(double a) {
    return LIBM(atan)(a);
}
INLINE double d_tanh(double a) {
    return LIBM(tanh)(a);
}
INLINE double d_erf(double a) {
    return LIBM(erf)(a);
}
INLINE double d_sigmoid(double a) {
    return 1 / (1 + d_exp(-a));
}
INLINE double d_mish(double a) {
    return a * d_tanh(d_log1p(d_exp(a)));
}
INLINE double d_add(double a, double b) {
    return a + b;
}
INLINE double d_sub(double a, double b) {
    return a - b;
}
INLINE double d_mul(double a, double b) {
    return a * b;
}
INLINE double d_div(double a, double b) {
    return a / b;
}
INLINE double d_rem(double a, double b) {
    return LIBM(fmod)(a, b);
}
INLINE double d_pow(double a, double b) {
    return LIBM(pow)(a, b);
}
INLINE double d_max(double a, double b) {
    return a > b || a != a ? a : b;
}
INLINE double d_min(double a, double b) {
    return a < b || a != a ? a : b;
}
INLINE mask d_eq(double a, double b) {
    return MASK(a == b);
}
INLINE mask d_ne(double a, double b) {
    return MASK(a != b);
}
INLINE mask d_lt(double a, double b) {
    return MASK(a < b);
}
INLINE mask d_le(double a, double b) {
    return MASK(a <= b);
}
INLINE double d_fma(double a, double b, double c) {
    return a * b + c;
}
INLINE double d_where(mask condition, double a, double b) {
    return condition ? a : b;
}

#endif
