/* LANES reductions in progress, side by side.
 *
 *     accumulator_start(sample, by_lane)   `sample` has some element of each lane's reduction, or
 *                                          unless `by_lane`, of all of them in its first lane
 *     accumulator_add(a, values, live, position, position_step)
 *     accumulator_merge(a, b)              lane by lane; both started from the same sample
 *     accumulator_fold(a, lane, b)         one lane of a becomes all the lanes of b, merged
 *     accumulator_store(args, row, column, live, a)
 *
 * CHAINS of them hide the latency of adding. Float32 has vector forms, and the rest a general one.
 */
#ifndef BALUN_CPU_KERNELS_ACCUMULATOR_H
#define BALUN_CPU_KERNELS_ACCUMULATOR_H

#include "cpu/kernels/prelude.h"
#include "emit/kernels/reducers.h"

#if ELEMENT == ELEMENT_F32 && REDUCER == REDUCE_SUM

#define CHAINS 4

/* Templates add only short runs. Merging keeps what it rounds away, so long sums do not drift. */
typedef struct Accumulator {
    vf sum, lost;
} Accumulator;

INLINE Accumulator accumulator_start(const float *sample, bool by_lane) {
    return (Accumulator){v_splat(0), v_splat(0)};
}

INLINE void accumulator_add(Accumulator *a, const float *values, lanes_t live, idx position,
                            idx position_step) {
    a->sum += v_where(lanes_as_mask(live), v_load(values), v_splat(0));
}

INLINE void accumulator_merge(Accumulator *a, const Accumulator *b) {
    const vf sum = a->sum + b->sum, from_b = sum - a->sum;
    a->lost += b->lost + ((a->sum - (sum - from_b)) + (b->sum - from_b));
    a->sum = sum;
}

INLINE vf accumulator_result(const Accumulator *a) {
    return a->sum - v_where(v_is_finite(a->lost), 0 - a->lost, v_splat(0));
}

INLINE void accumulator_fold(Accumulator *a, int lane, const Accumulator *b) {
    a->sum = v_where(LANE_NUMBERS == lane, v_splat(v_sum_across(accumulator_result(b))), a->sum);
}

#elif ELEMENT == ELEMENT_F32 && REDUCER == REDUCE_MOMENTS

#define CHAINS 2

/* Sums of differences from one of the elements, in double, so that a large mean cancels nothing. */
typedef struct Accumulator {
    Doubles sum, squares;
    vf pivot;
} Accumulator;

INLINE Accumulator accumulator_start(const float *sample, bool by_lane) {
    const vf pivot = by_lane ? v_load(sample) : v_splat(sample[0]);
    return (Accumulator){wide_splat(0), wide_splat(0),
                         v_where(v_is_finite(pivot), pivot, v_splat(0))};
}

INLINE void accumulator_add(Accumulator *a, const float *values, lanes_t live, idx position,
                            idx position_step) {
    const Doubles difference =
        wide_sub(widen(v_where(lanes_as_mask(live), v_load(values), a->pivot)), widen(a->pivot));
    a->sum = wide_add(a->sum, difference);
    a->squares = wide_fma(difference, difference, a->squares);
}

INLINE void accumulator_merge(Accumulator *a, const Accumulator *b) {
    a->sum = wide_add(a->sum, b->sum);
    a->squares = wide_add(a->squares, b->squares);
}

INLINE void accumulator_fold(Accumulator *a, int lane, const Accumulator *b) {
    a->pivot[lane] = b->pivot[0];
    (lane < LANES / 2 ? &a->sum.low : &a->sum.high)[0][lane % (LANES / 2)] =
        wide_sum_across(b->sum);
    (lane < LANES / 2 ? &a->squares.low : &a->squares.high)[0][lane % (LANES / 2)] =
        wide_sum_across(b->squares);
}

/* A NaN stays. */
INLINE Doubles wide_not_negative(Doubles x) {
    return (Doubles){(HalfDoubles)((vi)x.low & ~(vi)(x.low < 0)),
                     (HalfDoubles)((vi)x.high & ~(vi)(x.high < 0))};
}

INLINE void accumulator_store(const Args *args, idx row, idx column, lanes_t live,
                              const Accumulator *a) {
    const Doubles count = wide_splat(ELEMENTS_EACH), offset = wide_div(a->sum, count);
    const vf mean = narrow(wide_add(widen(a->pivot), offset));
    const Doubles variance =
        wide_not_negative(wide_div(wide_sub(a->squares, wide_mul(a->sum, offset)), count));
    store(args, row, column, live, (const float *)&mean, (const double *)&variance);
}

#elif ELEMENT == ELEMENT_F32 && REDUCER == REDUCE_EXP_SUM

#include "cpu/kernels/exp_sum.h"

#elif (ELEMENT == ELEMENT_F32 || ELEMENT == ELEMENT_BOOL) &&                                       \
    (REDUCER == REDUCE_MAX || REDUCER == REDUCE_MIN)

#define CHAINS 4

typedef struct Accumulator {
    vf best; /* Or the bits of a vb. */
} Accumulator;

INLINE vf better(vf a, vf b) {
    if (ELEMENT == ELEMENT_BOOL)
        return (vf)(SEEKS_LARGEST ? (vb)a | (vb)b : (vb)a & (vb)b);
    return SEEKS_LARGEST ? v_max(a, b) : v_min(a, b);
}

INLINE vf worst(void) {
    return (vf)SPLAT(VECTOR_OF(Element, LANES), state_first(state_empty()));
}

INLINE Accumulator accumulator_start(const Element *sample, bool by_lane) {
    return (Accumulator){worst()};
}

INLINE void accumulator_add(Accumulator *a, const Element *values, lanes_t live, idx position,
                            idx position_step) {
    a->best = better(a->best, v_where(lanes_as_mask(live), v_load(values), worst()));
}

INLINE void accumulator_merge(Accumulator *a, const Accumulator *b) {
    a->best = better(a->best, b->best);
}

INLINE vf accumulator_result(const Accumulator *a) {
    return a->best;
}

INLINE void accumulator_fold(Accumulator *a, int lane, const Accumulator *b) {
    vf best = b->best;
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2)
        best = better(best, v_exchange(best, distance));
    a->best = v_where(LANE_NUMBERS == lane, best, a->best);
}

#elif ELEMENT == ELEMENT_F32 && REDUCER >= REDUCE_ARGMAX && FEW_ELEMENTS

#define CHAINS 2

typedef struct Accumulator {
    vf best;
    vi position;
} Accumulator;

INLINE Accumulator accumulator_start(const float *sample, bool by_lane) {
    return (Accumulator){v_splat(state_first(state_empty())), SPLAT(vi, 1 << 30)};
}

INLINE vb v_beats(vf a, vf b) {
    return ~(SEEKS_LARGEST ? a <= b : a >= b) & (b == b);
}

INLINE void take_where(Accumulator *a, vb wanted, const Accumulator *b) {
    a->best = v_where(wanted, b->best, a->best);
    a->position = b_where(wanted, b->position, a->position);
}

/* Positions only grow, so a tie keeps what is there, unless nothing is. */
INLINE void accumulator_add(Accumulator *a, const float *values, lanes_t live, idx position,
                            idx position_step) {
    const Accumulator b = {v_load(values), (int)position + LANE_NUMBERS * (int)position_step};
    take_where(a, (v_beats(b.best, a->best) | (a->position == 1 << 30)) & lanes_as_mask(live), &b);
}

INLINE void accumulator_merge(Accumulator *a, const Accumulator *b) {
    take_where(
        a,
        b_where(b->position < a->position, ~v_beats(a->best, b->best), v_beats(b->best, a->best)),
        b);
}

INLINE void accumulator_fold(Accumulator *a, int lane, const Accumulator *b) {
    Accumulator all = *b;
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2)
        accumulator_merge(&all, &(Accumulator){v_exchange(all.best, distance),
                                               (vi)v_exchange((vf)all.position, distance)});
    take_where(a, LANE_NUMBERS == lane, &all);
}

INLINE void accumulator_store(const Args *args, idx row, idx column, lanes_t live,
                              const Accumulator *a) {
    const vl position = CONVERT(a->position, i64);
    store(args, row, column, live, (const float *)&a->best, (const i64 *)&position);
}

#else

#define CHAINS 1
#define GENERAL_ACCUMULATOR 1

#if ELEMENT == ELEMENT_F64 && (REDUCER == REDUCE_MOMENTS || REDUCER == REDUCE_EXP_SUM)
#include "cpu/kernels/float64.h"
#else
typedef struct Accumulator {
    State lane[LANES];
} Accumulator;

#define lane_state(a, at) ((a)->lane[at])
#define set_lane(a, at, state) ((a)->lane[at] = (state))
#define state_before(sample) state_empty()
#define state_after state_add
#endif

INLINE Accumulator accumulator_start(const Element *sample, bool by_lane) {
    Accumulator a;
    for (int lane = 0; lane < LANES; lane++)
        set_lane(&a, lane, state_before(sample[by_lane ? lane : 0]));
    return a;
}

INLINE void accumulator_add(Accumulator *a, const Element *values, lanes_t live, idx position,
                            idx position_step) {
    for (int lane = 0; lane < LANES; lane++)
        if (live == ALL_LANES || live >> lane & 1)
            set_lane(
                a, lane,
                state_after(lane_state(a, lane), values[lane], position + lane * position_step));
}

INLINE void accumulator_merge(Accumulator *a, const Accumulator *b) {
    for (int lane = 0; lane < LANES; lane++)
        set_lane(a, lane, state_merge(lane_state(a, lane), lane_state(b, lane)));
}

INLINE void accumulator_fold(Accumulator *a, int lane, const Accumulator *b) {
    State all = lane_state(b, 0);
    for (int i = 1; i < LANES; i++)
        all = state_merge(all, lane_state(b, i));
    set_lane(a, lane, all);
}

INLINE void accumulator_store(const Args *args, idx row, idx column, lanes_t live,
                              const Accumulator *a) {
    Element first[LANES];
    for (int lane = 0; lane < LANES; lane++)
        first[lane] = state_first(lane_state(a, lane));
#if RESULTS == 2
    Second second[LANES];
    for (int lane = 0; lane < LANES; lane++)
        second[lane] = state_second(lane_state(a, lane));
    store(args, row, column, live, first, second);
#else
    store(args, row, column, live, first);
#endif
}

#endif

#if RESULTS == 1 && !GENERAL_ACCUMULATOR
INLINE void accumulator_store(const Args *args, idx row, idx column, lanes_t live,
                              const Accumulator *a) {
    const vf result = accumulator_result(a);
    store(args, row, column, live, (const Element *)&result);
}
#endif

_Static_assert(sizeof(Accumulator) <= 32 * LANES, "the schedule has reserved too little");

#endif
