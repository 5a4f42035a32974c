/* Elementary functions of vectors. Each handles NaN, infinities, signed zeros and subnormals as the
 * C library does. The bounds, in units in the last place, hold for every input and are tested. The
 * polynomials are minimax fits on the ranges named, highest power first. */
#ifndef BALUN_CPU_KERNELS_ELEMENTARY_H
#define BALUN_CPU_KERNELS_ELEMENTARY_H

#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/doubles.h"

#define SIGN_BIT (-0x7fffffff - 1)

INLINE vf v_abs(vf x) {
    return (vf)((vi)x & ~SIGN_BIT);
}
INLINE vf v_with_sign(vf magnitude, vf sign) {
    return (vf)((vi)v_abs(magnitude) | ((vi)sign & SIGN_BIT));
}
INLINE vb v_is_finite(vf x) {
    return v_abs(x) < INFINITE;
}

INLINE vf horner(vf x, const float *coefficients, int count) {
    vf sum = v_splat(coefficients[0]);
    UNROLL
    for (int i = 1; i < count; i++)
        sum = v_fma(sum, x, v_splat(coefficients[i]));
    return sum;
}

#define POLYNOMIAL(x, ...)                                                                         \
    horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

/* Adding this to a float below 2^22 rounds it to a whole number, held in the sum's low bits. */
#define ROUNDER 0x1.8p23F

/* 2^n for whole n up to 127, and 0 for -127. */
INLINE vf v_power_of_two(vf n) {
    return (vf)((vu)(n + (ROUNDER + 127)) << 23);
}

/* The high part has so few bits that its product with an exponent is exact. */
#define LN2_HIGH 0x1.62e4p-1F
#define LN2_LOW 0x1.7f7d1cp-20F

/* Returns r, within ln(2) / 2 of zero, where x = n * ln(2) + r. */
INLINE vf split_exponent(vf x, vf *n) {
    *n = v_fma(x, v_splat(0x1.715476p0F), v_splat(ROUNDER)) - ROUNDER;
    return v_fma(*n, v_splat(-LN2_LOW), v_fma(*n, v_splat(-LN2_HIGH), x));
}

/* (exp(r) - 1 - r) / r^2, for such an r. */
INLINE vf exp_tail(vf r) {
    return POLYNOMIAL(r, 0.00138706958F, 0.00836627185F, 0.0416674353F, 0.166665465F, 0.49999997F);
}

INLINE vf scaled_exp(vf r, vf n) {
    return v_scale(v_fma(exp_tail(r), r * r, r) + 1, n);
}

/* Within 1.5 ulp. */
INLINE vf v_exp(vf x) {
    vf n;
    const vf r = split_exponent(v_at_most(v_at_least(x, v_splat(-105)), v_splat(89)), &n);
    return scaled_exp(r, n);
}

/* Within 2.5 ulp. It is 2^n * (expm1(r) + 1 - 2^-n), which overflows only when it should. */
INLINE vf v_expm1(vf x) {
    vf n;
    const vf r = split_exponent(v_at_most(v_at_least(x, v_splat(-20)), v_splat(89)), &n);
    const vf rest = 1 - v_scale(v_splat(1), -v_at_most(n, v_splat(64)));
    return v_with_sign(v_scale(v_fma(exp_tail(r), r * r, r) + rest, n), x);
}

/* For x of at most 20, where 2^n can be built in one step. A subnormal result may be 0. */
INLINE vf v_exp_bounded(vf x) {
    vf n;
    const vf r = split_exponent(v_at_least(x, v_splat(-88)), &n);
    const vf power = v_power_of_two(n);
    return v_fma(v_fma(exp_tail(r), r * r, r), power, power);
}

/* With e = exp(x), tanh(log(1 + e)) is n / (n + 2) where n = e (e + 2). From 20 on that is 1. */
INLINE vf v_mish(vf x) {
    const vf e = v_exp_bounded(v_at_most(x, v_splat(20))), n = e * (e + 2);
    return x * (n / (n + 2));
}

/* Within 3 ulp. It is t / (t + 2) with t = expm1(2x), which rounds to 1 from x = 10 on. */
INLINE vf v_tanh(vf x) {
    vf n;
    const vf r = split_exponent(v_at_most(v_abs(x + x), v_splat(20)), &n);
    const vf power = v_power_of_two(n), t = v_fma(v_fma(exp_tail(r), r * r, r), power, power - 1);
    return v_with_sign(t / (t + 2), x);
}

/* Within 3 ulp; a subnormal result may be 0, as it is in PyTorch. */
INLINE vf v_sigmoid(vf x) {
    return 1 / (1 + v_exp(-x));
}

/* Returns m, between sqrt(1/2) and sqrt(2), where a positive, finite x = m * 2^n. */
INLINE vf split_mantissa(vf x, vf *n) {
    const vb subnormal = x < 0x1p-126F;
    const vu bits = (vu)v_where(subnormal, x * 0x1p23F, x);
    const vi exponent = (vi)(bits - 0x3f3504f3) >> 23;
    *n = __builtin_convertvector(exponent - (subnormal & 23), vf);
    return (vf)(bits - ((vu)exponent << 23));
}

/* log(x) + small. */
INLINE vf log_plus(vf x, vf small) {
    vf n;
    const vf f = split_mantissa(x, &n) - 1;
    const vf tail = POLYNOMIAL(f, -0.0762286186F, 0.129084989F, -0.132446885F, 0.14181219F,
                               -0.166087627F, 0.20002F, -0.250016004F, 0.333333254F, -0.499999881F);
    const vf rest = v_fma(tail, f * f, v_fma(n, v_splat(LN2_LOW), small)) + f;
    return v_logarithm_limits(x, v_fma(n, v_splat(LN2_HIGH), rest));
}

/* Within 1.5 ulp. */
INLINE vf v_log(vf x) {
    return log_plus(x, v_splat(0));
}

/* Within 2 ulp. The second term puts back what rounding took from 1 + x. */
INLINE vf v_log1p(vf x) {
    const vf sum = x + 1;
    return v_where(x == 0, x, log_plus(sum, (x - (sum - 1)) / sum));
}

/* Rare arguments go to the C library, a lane at a time. */
static __attribute__((noinline, unused)) vf redo_unary(float (*function)(float), vf result,
                                                       lanes_t lanes, vf x) {
    for (int lane = 0; lane < LANES; lane++)
        if (lanes >> lane & 1)
            result[lane] = function(x[lane]);
    return result;
}

static __attribute__((noinline, unused)) vf redo_binary(float (*function)(float, float), vf result,
                                                        lanes_t lanes, vf x, vf y) {
    for (int lane = 0; lane < LANES; lane++)
        if (lanes >> lane & 1)
            result[lane] = function(x[lane], y[lane]);
    return result;
}

float sinf(float), cosf(float), powf(float, float), fmodf(float, float);

/* x - multiple * pi, for x up to 2^17. The product with the high part of pi must not be rounded:
 * where no instruction fuses it, it is exact in double. */
INLINE vf less_multiple_of_pi(vf x, vf multiple) {
#if defined(__x86_64__) && !AVX512 && !AVX2
    const Doubles near = wide_fma(widen(multiple), wide_splat(-0x1.921fb544p1), widen(x));
    return narrow(wide_fma(widen(multiple), wide_splat(-0x1.0b4611a626331p-33), near));
#else
    const vf near = v_fma(multiple, v_splat(-0x1.921fb6p1F), x);
    return v_fma(multiple, v_splat(0x1.ee59dap-49F),
                 v_fma(multiple, v_splat(0x1.777a5cp-24F), near));
#endif
}

/* sin(x + turns * pi), for turns of 0 or 1/2, as +-sin(r) with r within pi / 2 of zero. */
INLINE vf shifted_sine(vf x, float turns, float (*exact)(float)) {
    const vf rounded = v_fma(x, v_splat(0x1.45f306p-2F), v_splat(turns)) + ROUNDER;
    const vf r = less_multiple_of_pi(x, rounded - ROUNDER - turns);
    const vf square = r * r;
    const vf tail = POLYNOMIAL(square, -2.54940922e-08F, 2.76267292e-06F, -0.000198430906F,
                               0.00833335053F, -0.166666672F);
    /* Rounding could pass 1, which would make acos(cos(x)) a NaN. */
    const vf sine = v_at_least(v_at_most(v_fma(tail * square, r, r), v_splat(1)), v_splat(-1));
    const vf result = (vf)((vu)sine ^ ((vu)rounded << 31));
    const lanes_t large = mask_as_lanes(v_abs(x) > 0x1p17F);
    return __builtin_expect(large, 0) ? redo_unary(exact, result, large, x) : result;
}

/* Both within 2.5 ulp. */
INLINE vf v_sin(vf x) {
    return v_where(x == 0, x, shifted_sine(x, 0, sinf));
}
INLINE vf v_cos(vf x) {
    return shifted_sine(x, 0.5F, cosf);
}

/* Within 2.5 ulp. The polynomial is for [0, 1], and past that atan(x) is pi / 2 - atan(1 / x). */
INLINE vf v_atan(vf x) {
    const vb large = v_abs(x) > 1;
    const vf r = v_where(large, 1 / v_abs(x), v_abs(x)), square = r * r;
    const vf rest = POLYNOMIAL(square, 0.00292068464F, -0.0163678993F, 0.043211814F, -0.0755221024F,
                               0.106660031F, -0.142110556F, 0.199937731F, -0.333331525F);
    const vf angle = v_fma(rest * square, r, r);
    return v_with_sign(v_where(large, 0x1.921fb6p0F - angle, angle), x);
}

#if AVX512
/* Within 2 ulp. Each lane picks one of sixteen polynomials, in the distance from the nearest
 * multiple of 17/64. At the last of those, erf rounds to 1. */
INLINE vf v_erf(vf x) {
    static const vf pieces[] = {
        {0.106955074F, 0.07619147F, -0.000751609856F, -0.0589201823F, -0.0657818764F,
         -0.0370486416F, -0.00515551679F, 0.01090822F, 0.0124384332F, 0.00807427708F,
         0.00383123849F, 0.00143099634F, 0.000434391579F, 0.000109127584F, 2.29403522e-05F,
         0.026050739F},
        {0.00151943706F, 0.131887421F, 0.182302892F, 0.137014434F, 0.0482996255F, -0.0222108811F,
         -0.0488582663F, -0.0428035483F, -0.0262685232F, -0.0123490272F, -0.00498318672F,
         -0.00157953158F, -0.000475409615F, 0.000206324461F, 0.000244111099F, 0.00981479138F},
        {-0.376270115F, -0.301047534F, -0.123560525F, 0.0538057312F, 0.152986988F, 0.162942261F,
         0.121027358F, 0.0701110885F, 0.0330379046F, 0.012929772F, 0.00425330549F, 0.00118495885F,
         0.000281032757F, 5.69473341e-05F, 9.88615193e-06F, 0.00136210152F},
        {5.39716029e-06F, -0.27929765F, -0.452041477F, -0.476501435F, -0.387712508F, -0.256822973F,
         -0.141824573F, -0.0661275759F, -0.0262270197F, -0.00889510568F, -0.00258169882F,
         -0.000645231688F, -0.000137637864F, -3.24111315e-05F, -9.91811794e-06F, 8.34837047e-05F},
        {0.128379166F, 1.05150831F, 0.850914001F, 0.597962379F, 0.364902914F, 0.193373084F,
         0.088987723F, 0.0355614461F, 0.0123408195F, 0.00371898105F, 0.000973238435F,
         0.000221171984F, 4.36472183e-05F, 7.47995273e-06F, 1.11315899e-06F, 2.34080949e-06F},
        {0.0F, 0.292823225F, 0.547528446F, 0.740236998F, 0.867058277F, 0.939653337F, 0.975797713F,
         0.99145031F, 0.997345984F, 0.999277413F, 0.999827683F, 0.999964058F, 0.999993443F,
         0.999998987F, 0.999999881F, 1.0F}};
    const float width = 17.0F / 64;
    const vf size = v_at_most(v_abs(x), v_splat(15 * width));
    const vf piece = v_fma(size, v_splat(1 / width), v_splat(ROUNDER));
    const vf distance = v_fma(piece - ROUNDER, v_splat(-width), size);
    vf sum = v_lookup(pieces[0], (vi)piece);
    UNROLL
    for (int i = 1; i < 5; i++)
        sum = v_fma(sum, distance, v_lookup(pieces[i], (vi)piece));
    /* The first piece's constant is 0, and its slope is held less 1, which keeps more of its bits.
     */
    const vf base = v_at_least(v_lookup(pieces[5], (vi)piece), distance);
    return v_with_sign(v_fma(sum, distance, base), x);
}
#else
/* Within 2 ulp. Between 1 and 4, the polynomial is the logarithm of 1 - erf. */
INLINE vf v_erf(vf x) {
    const vf size = v_at_most(v_abs(x), v_splat(4));
    const vf near = POLYNOMIAL(size * size, 7.80690316e-05F, -0.00079978531F, 0.0051871622F,
                               -0.0268533472F, 0.112835787F, -0.37612626F, 0.128379166F);
    const vf logarithm = POLYNOMIAL(size, -0.00115723873F, 0.0148319537F, -0.0887999758F,
                                    -0.654239774F, -1.11762142F, -0.00261913985F);
    vf n;
    const vf r = split_exponent(logarithm, &n);
    return v_with_sign(v_where(size < 1, v_fma(near, size, size), 1 - scaled_exp(r, n)), x);
}
#endif

/* Within 1.5 ulp. The exponent y * log2|x| needs more bits than a float has, so it is found in
 * double, from log(m) = 2 * atanh(s) with s = (m - 1) / (m + 1). */
INLINE vf v_pow(vf x, vf y) {
    vf exponent;
    const Doubles m = widen(split_mantissa(v_abs(x), &exponent));
    const Doubles s = wide_div(wide_sub(m, wide_splat(1)), wide_add(m, wide_splat(1)));
    const Doubles square = wide_mul(s, s);
    Doubles series = wide_splat(0);
    UNROLL
    for (int power = 13; power > 0; power -= 2)
        series = wide_fma(series, square, wide_splat(2 * 0x1.71547652b82fep0 / power));
    exponent = v_where(x == 0, v_splat(-0x1p100F), exponent);
    const Doubles power = wide_mul(wide_fma(series, s, widen(exponent)), widen(y));

    const vf n = v_round(v_at_most(v_at_least(narrow(power), v_splat(-160)), v_splat(160)));
    const vf r = narrow(wide_mul(wide_sub(power, widen(n)), wide_splat(0x1.62e42fefa39efp-1)));
    const vf size = scaled_exp(v_at_most(v_at_least(r, v_splat(-1)), v_splat(1)), n);

    const vb whole = v_round(y) == y, odd = whole & (v_round(y * 0.5F) * 2 != y);
    const vf result =
        v_where((x < 0) & ~whole, v_splat(NOT_A_NUMBER), (vf)((vi)size | ((vi)x & odd & SIGN_BIT)));
    const vb tiny_power_of_zero = (x == 0) & (v_abs(y) < 0x1p-90F);
    const lanes_t rare = mask_as_lanes(~(v_is_finite(x) & v_is_finite(y)) | tiny_power_of_zero);
    return __builtin_expect(rare, 0) ? redo_binary(powf, result, rare, x, y) : result;
}

/* Exact. While the quotient is a small whole number, its product with y is exact in double. */
INLINE vf v_rem(vf x, vf y) {
    const vf quotient = v_trunc(x / y);
    const vf rest = narrow(wide_sub(widen(x), wide_mul(widen(quotient), widen(y))));
    const vb rounded_up = (((vi)rest ^ (vi)x) < 0) & (rest != 0);
    const lanes_t rare =
        mask_as_lanes(~((v_abs(quotient) < 0x1p23F) & v_is_finite(y)) | rounded_up);
    return rare ? redo_binary(fmodf, v_with_sign(rest, x), rare, x, y) : v_with_sign(rest, x);
}

#endif
