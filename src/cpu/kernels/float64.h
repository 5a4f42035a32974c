/* The float64 accumulators for moments and for an exp_sum: see accumulator.h. Each field of a State
 * is an array, and adding has no branches, so that the compiler makes vectors of it. */
#ifndef BALUN_CPU_KERNELS_FLOAT64_H
#define BALUN_CPU_KERNELS_FLOAT64_H

#if REDUCER == REDUCE_MOMENTS

typedef struct Accumulator {
    double count[LANES], pivot[LANES], sum[LANES], squares[LANES];
} Accumulator;

INLINE State lane_state(const Accumulator *a, int lane) {
    return (State){a->count[lane], a->pivot[lane], a->sum[lane], a->squares[lane]};
}

INLINE void set_lane(Accumulator *a, int lane, State state) {
    a->count[lane] = state.count, a->pivot[lane] = state.pivot;
    a->sum[lane] = state.sum, a->squares[lane] = state.squares;
}

INLINE State state_before(double sample) {
    return (State){.pivot = state_of(sample, 0).pivot};
}

INLINE State state_after(State a, double element, idx position) {
    const double rest = element - a.pivot;
    return (State){a.count + 1, a.pivot, a.sum + rest, a.squares + rest * rest};
}

#else

typedef struct Accumulator {
    double sum[LANES], peak[LANES];
} Accumulator;

INLINE State lane_state(const Accumulator *a, int lane) {
    return (State){a->sum[lane], a->peak[lane]};
}

INLINE void set_lane(Accumulator *a, int lane, State state) {
    a->sum[lane] = state.sum, a->peak[lane] = state.peak;
}

INLINE State state_before(double sample) {
    return state_empty();
}

/* As state_add. A NaN on either side makes the sum NaN. */
INLINE State state_after(State a, double element, idx position) {
    const double scale = d_exp(element == a.peak ? 0 : -d_abs(element - a.peak));
    const bool rises = element > a.peak;
    return (State){a.sum * (rises ? scale : 1) + (rises ? 1 : scale), d_max(a.peak, element)};
}

#endif
#endif
