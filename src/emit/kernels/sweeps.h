/* What a sweep over a row of SEGMENTS x LENGTH elements gathers, for kernels of several passes.
 *
 * Moments and exp_sum take two sweeps. The first finds a centre, and the second's hook gives
 * x - centre or exp(x - centre). The deviations' own sum corrects the mean's rounding. */
#ifndef BALUN_EMIT_KERNELS_SWEEPS_H
#define BALUN_EMIT_KERNELS_SWEEPS_H

typedef enum SweepKind {
    SWEEP_SUM,
    SWEEP_MAX,
    SWEEP_MIN,
    SWEEP_MEAN,
    SWEEP_DEVIATIONS,
    SWEEP_PEAK,
    SWEEP_EXPONENTIALS,
    SWEEP_STORE,
} SweepKind;

/* `reads` and `writes` have a bit for each slot of `held`. */
typedef struct Sweep {
    int number;
    SweepKind kind;
    int reads, writes;
} Sweep;

/* Only deviations have `squares`. */
typedef struct Partial {
    vf value, squares;
} Partial;

INLINE bool is_sum(SweepKind kind) {
    return kind != SWEEP_MAX && kind != SWEEP_MIN && kind != SWEEP_PEAK;
}

INLINE Partial partial_empty(SweepKind kind) {
    const float neutral = is_sum(kind) ? 0.0f : kind == SWEEP_MIN ? INFINITE : -INFINITE;
    const Partial empty = {SPLAT(vf, neutral), SPLAT(vf, 0.0f)};
    return empty;
}

INLINE vf combined(SweepKind kind, vf a, vf b) {
    return is_sum(kind) ? a + b : kind == SWEEP_MIN ? v_min(a, b) : v_max(a, b);
}

INLINE Partial partial_add(SweepKind kind, Partial a, vf x, vb live) {
    x = v_where(live, x, partial_empty(kind).value);
    a.value = combined(kind, a.value, x);
    if (kind == SWEEP_DEVIATIONS)
        a.squares = v_fma(x, x, a.squares);
    return a;
}

INLINE Partial partial_merge(SweepKind kind, Partial a, Partial b) {
    a.value = combined(kind, a.value, b.value);
    if (kind == SWEEP_DEVIATIONS)
        a.squares += b.squares;
    return a;
}

/* From a whole row's total to the centre for the next sweep, or to the pass's results. */
INLINE void conclude(const Args *args, SweepKind kind, Partial total, vf *centre, vf *first,
                     vf *second) {
    const vf zero = SPLAT(vf, 0.0f), share = SPLAT(vf, (float)(1.0 / SEGMENTS / LENGTH));
    const vf mean = total.value * share;
    *first = *second = total.value;
    if (kind == SWEEP_MEAN) /* A centre that is not finite would make an infinite mean NaN. */
        *centre = v_where(v_eq(mean - mean, zero), mean, zero);
    if (kind == SWEEP_PEAK)
        *centre = total.value;
    if (kind == SWEEP_EXPONENTIALS)
        *first = *centre;
    if (kind == SWEEP_DEVIATIONS) {
        *first = *centre + mean;
        *second = v_max((total.squares - total.value * mean) * share, zero);
    }
}

INLINE void call_sweep(int number, const Args *args, idx row, idx column, idx segment, idx position,
                       lanes_t live, const Known *known, float *held, float *result) {
#define CALL_SWEEP(n, kind, reads, writes)                                                         \
    if (number == (n))                                                                             \
        sweep##n(args, row, column, segment, position, live, known, held, result);
    EACH_SWEEP(CALL_SWEEP)
}

INLINE void call_finish(int number, const Args *args, idx row, idx column, lanes_t live,
                        bool stores, const float *first, const float *second, Known *known) {
#define CALL_FINISH(n, kind, reads, writes)                                                        \
    if (number == (n))                                                                             \
        finish##n(args, row, column, live, stores, first, second, known);
    EACH_SWEEP(CALL_FINISH)
}

#endif
