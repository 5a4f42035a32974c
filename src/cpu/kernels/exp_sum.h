/* The float32 accumulator for an exp_sum, in one pass: see accumulator.h. */
#ifndef BALUN_CPU_KERNELS_EXP_SUM_H
#define BALUN_CPU_KERNELS_EXP_SUM_H

#define CHAINS 2

typedef struct Accumulator {
    Doubles sum; /* Of exp(x - peak). */
    vf peak;
} Accumulator;

INLINE Accumulator accumulator_start(const float *sample, bool by_lane) {
    return (Accumulator){wide_splat(0), v_splat(-INFINITE)};
}

/* Only the side with the lower peak is scaled, so one exponential serves. Equal peaks may be
 * infinite. A sum whose peak is -inf counts its elements, until a higher peak scales it by zero. */
INLINE void accumulator_merge(Accumulator *a, const Accumulator *b) {
    const vf gap = v_where(a->peak == b->peak, v_splat(0), -v_abs(a->peak - b->peak));
    const vf scale = v_exp(gap), one = v_splat(1);
    const vb rises = b->peak > a->peak;
    a->sum = wide_fma(a->sum, widen(v_where(rises, scale, one)),
                      wide_mul(b->sum, widen(v_where(rises, one, scale))));
    a->peak = v_max(a->peak, b->peak);
}

INLINE void accumulator_add(Accumulator *a, const float *values, lanes_t live, idx position,
                            idx position_step) {
    const vf peak = v_where(lanes_as_mask(live), v_load(values), v_splat(-INFINITE));
    accumulator_merge(a, &(Accumulator){wide_splat(1), peak});
}

INLINE void accumulator_fold(Accumulator *a, int lane, const Accumulator *b) {
    vf peak = b->peak;
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2)
        peak = v_max(peak, v_exchange(peak, distance));
    a->peak[lane] = peak[0];
    (lane < LANES / 2 ? &a->sum.low : &a->sum.high)[0][lane % (LANES / 2)] =
        wide_sum_across(wide_mul(b->sum, widen(v_exp(b->peak - peak))));
}

INLINE void accumulator_store(const Args *args, idx row, idx column, lanes_t live,
                              const Accumulator *a) {
    const vf sum = v_where(v_is_finite(a->peak), narrow(a->sum), v_splat(NOT_A_NUMBER));
    store(args, row, column, live, (const float *)&a->peak, (const float *)&sum);
}

#endif
