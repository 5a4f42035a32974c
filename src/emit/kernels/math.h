/* Activations that both back ends build from their own primitives. Bounds are in docs/cpu.md and
 * docs/cuda.md. A prelude first defines, beside the basic operations:
 *
 *     v_exp_bounded(x)       exp of a number that is at most 20; 0 may stand for a subnormal
 *     v_ratio(a, b)          a / b within 2 ulps, for 1 <= b < 2^60
 *     v_at_most(x, limit)    the smaller; either of the two if x is NaN */
#ifndef BALUN_EMIT_KERNELS_MATH_H
#define BALUN_EMIT_KERNELS_MATH_H

/* With e = exp(x), tanh(log(1 + e)) is n / (n + 2) where n = e (e + 2). From 20 on that is 1. */
INLINE vf v_mish(vf x) {
    const vf two = SPLAT(vf, 2.0f);
    const vf e = v_exp_bounded(v_at_most(x, SPLAT(vf, 20.0f)));
    const vf n = e * (e + two);
    return x * v_ratio(n, n + two);
}

#endif
