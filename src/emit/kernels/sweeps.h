/* What a sweep over a row of SEGMENTS x LENGTH elements gathers, for kernels of several passes.
 *
 * Moments and exp_sum take two sweeps, of which the first finds a centre. The second's hook gives
 * exp(x - centre), or the deviation x * zoom + centre, whose centre has been multiplied by -zoom.
 * The deviations' own sum corrects the mean's rounding. */
#ifndef BALUN_EMIT_KERNELS_SWEEPS_H
#define BALUN_EMIT_KERNELS_SWEEPS_H

#include "emit/kernels/zoom.h"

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

/* Only the two sweeps of moments have `squares`. */
typedef struct Partial {
    vf value, squares;
} Partial;

INLINE bool is_sum(SweepKind kind) {
    return kind != SWEEP_MAX && kind != SWEEP_MIN && kind != SWEEP_PEAK;
}

INLINE bool has_squares(SweepKind kind) {
    return kind == SWEEP_MEAN || kind == SWEEP_DEVIATIONS;
}

INLINE float share_of_row(const Args *args) {
    return (float)(1.0 / SEGMENTS / LENGTH);
}

/* The largest power of two within that share: a row's sum, weighted by it, cannot overflow. */
INLINE float exact_share(const Args *args) {
    return float_from_bits(bits_of_float(share_of_row(args)) & 0x7f800000);
}

INLINE Partial partial_empty(SweepKind kind) {
    const float neutral = is_sum(kind) ? 0.0f : kind == SWEEP_MIN ? INFINITE : -INFINITE;
    const Partial empty = {SPLAT(vf, neutral), SPLAT(vf, 0.0f)};
    return empty;
}

INLINE vf combined(SweepKind kind, vf a, vf b) {
    return is_sum(kind) ? a + b : kind == SWEEP_MIN ? v_min(a, b) : v_max(a, b);
}

INLINE Partial partial_add(const Args *args, SweepKind kind, Partial a, vf x, vb live) {
    x = v_where(live, x, partial_empty(kind).value);
    a.value = kind == SWEEP_MEAN ? v_fma(x, SPLAT(vf, exact_share(args)), a.value)
                                 : combined(kind, a.value, x);
    if (has_squares(kind))
        a.squares = v_fma(x, x, a.squares);
    return a;
}

INLINE Partial partial_merge(SweepKind kind, Partial a, Partial b) {
    a.value = combined(kind, a.value, b.value);
    if (has_squares(kind))
        a.squares += b.squares;
    return a;
}

/* What the first sweep of a pass leaves for the second. */
typedef struct Focus {
    vf centre, zoom, inverse_zoom;
} Focus;

typedef struct Results {
    vf first, second;
    vd variance;
} Results;

/* From a whole row's total to the focus for the next sweep, or to the pass's results. */
INLINE Results conclude(const Args *args, SweepKind kind, Partial total, Focus *focus) {
    const vf zero = SPLAT(vf, 0.0f), share = SPLAT(vf, share_of_row(args));
    Results results = {total.value, total.value};
    if (kind == SWEEP_MEAN) {
        focus->zoom = zoom_for(total.squares);
        focus->inverse_zoom = inverse_zoom_for(total.squares);
        const vf mean = total.value * focus->zoom * (share_of_row(args) / exact_share(args));
        /* A centre that is not finite would make an infinite mean NaN. One that is small beside the
         * elements is not needed, and all would round away the same low bits of it. */
        const vb small =
            b_and(v_lt(4 * mean * mean, total.squares * share), v_eq(focus->zoom, SPLAT(vf, 1.0f)));
        focus->centre = v_where(b_and(v_eq(mean - mean, zero), b_not(small)), -mean, zero);
    }
    if (kind == SWEEP_PEAK)
        focus->centre = total.value;
    if (kind == SWEEP_EXPONENTIALS)
        results.first = focus->centre;
    if (kind == SWEEP_DEVIATIONS) {
        const vf mean = total.value * share, back = focus->inverse_zoom;
        const vf zoomed = v_max((total.squares - total.value * mean) * share, zero);
        results.first = (mean - focus->centre) * back;
        results.variance = EACH(vd, (double)AT(zoomed) * AT(back) * AT(back));
    }
    return results;
}

INLINE void call_sweep(int number, const Args *args, idx row, idx column, idx segment, idx position,
                       lanes_t live, const Known *known, float *held, float *result) {
#define CALL_SWEEP(n, kind, reads, writes)                                                         \
    if (number == (n))                                                                             \
        sweep##n(args, row, column, segment, position, live, known, held, result);
    EACH_SWEEP(CALL_SWEEP)
}

INLINE void call_finish(int number, const Args *args, idx row, idx column, lanes_t live,
                        bool stores, const float *first, const float *second,
                        const double *variance, Known *known) {
#define CALL_FINISH(n, kind, reads, writes)                                                        \
    if (number == (n))                                                                             \
        finish##n(args, row, column, live, stores, first, second, variance, known);
    EACH_SWEEP(CALL_FINISH)
}

#endif
