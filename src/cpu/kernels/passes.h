/* What the two templates for several passes share. */
#ifndef BALUN_CPU_KERNELS_PASSES_H
#define BALUN_CPU_KERNELS_PASSES_H

#include "cpu/kernels/prelude.h"
#include "emit/kernels/sweeps.h"

/* What one hook call leaves for the same call of a later sweep. */
typedef float Held[HELD ? HELD : 1][LANES];

/* Blocks are summed in float32 and their sums in double, so that long rows do not drift. */
typedef struct Total {
    vf extreme;
    Doubles sum, squares;
} Total;

INLINE Total total_empty(SweepKind kind) {
    return (Total){partial_empty(kind).value, wide_splat(0), wide_splat(0)};
}

INLINE void total_add(SweepKind kind, Total *total, Partial block) {
    if (is_sum(kind))
        total->sum = wide_add(total->sum, widen(block.value));
    else
        total->extreme = combined(kind, total->extreme, block.value);
    if (has_squares(kind))
        total->squares = wide_add(total->squares, widen(block.squares));
}

INLINE Partial total_rounded(SweepKind kind, const Total *total) {
    return (Partial){is_sum(kind) ? narrow(total->sum) : total->extreme, narrow(total->squares)};
}

INLINE Partial take_vector(Sweep sweep, const Args *args, idx row, idx column, idx segment,
                           idx position, lanes_t live, const Known *known, Held *held,
                           Partial partial) {
    vf x = {0};
    call_sweep(sweep.number, args, row, column, segment, position, live, known, **held,
               (float *)&x);
    return partial_add(args, sweep.kind, partial, x, lanes_as_mask(live));
}

/* Fetches the lines that a sweep will touch there. */
INLINE void prefetch_vector(int number, const Args *args, idx row, idx column, idx segment,
                            idx position) {
    Held held = {0};
    float unused[LANES];
    call_sweep(number, PREFETCHING(args), row, column, segment, position, ALL_LANES, &(Known){0},
               *held, unused);
}

INLINE void end_sweep(Sweep sweep, const Args *args, idx row, idx column, lanes_t live,
                      Partial total, Known *known) {
    Focus focus = {v_load(known->centre), v_load(known->zoom), v_load(known->inverse_zoom)};
    const Results results = conclude(args, sweep.kind, total, &focus);
    v_store(known->centre, focus.centre);
    if (sweep.kind == SWEEP_MEAN) {
        v_store(known->zoom, focus.zoom);
        v_store(known->inverse_zoom, focus.inverse_zoom);
    }
    call_finish(sweep.number, args, row, column, live, true, (const float *)&results.first,
                (const float *)&results.second, (const double *)&results.variance, known);
}

#endif
