/* What the two templates for float32 pools share. There are [ROWS, COLUMNS] windows, each of DEPTH
 * rows of TAPS elements.
 *
 * The rows of the windows are reduced first, across the input's WIDTH, into a line that stays in
 * L1. The taps are then taken from the line. So the input is read densely whatever the stride, its
 * prologue runs once for each row of windows, and the padding at the sides is only in the line. */
#ifndef BALUN_CPU_KERNELS_POOL_H
#define BALUN_CPU_KERNELS_POOL_H

#include "cpu/kernels/prelude.h"
#include "emit/kernels/reducers.h"

#define NEUTRAL v_splat(REDUCER == REDUCE_SUM ? 0 : REDUCER == REDUCE_MAX ? -INFINITE : INFINITE)

INLINE vf joined(vf a, vf b) {
    return REDUCER == REDUCE_SUM ? a + b : REDUCER == REDUCE_MAX ? v_max(a, b) : v_min(a, b);
}

/* With PREFETCH, it fetches what it will need ROWS_AHEAD and COLUMNS_AHEAD later. */
INLINE vf reduce_rows(const Args *args, idx row, idx at, idx channel, lanes_t live) {
    vf total = {0}, x;
    UNROLL_IF_LIGHT
    for (idx depth = 0; depth < DEPTH; depth++) {
        if (PREFETCH)
            load(PREFETCHING(args), row + ROWS_AHEAD, depth, at + COLUMNS_AHEAD * STRIDE, channel,
                 live, (float *)&x);
        load(args, row, depth, at, channel, live, (float *)&x);
        total = depth ? joined(total, x) : x;
    }
    return total;
}

INLINE vf load_tap(const float *p, int stride) {
    return stride > 2 && stride <= LANES ? load_spaced(p, sizeof(float), stride)
                                         : load_floats(p, stride, stride == 2 ? 0 : -1, ALL_LANES);
}

/* In the line, lanes are `stride` apart and taps `gap`. */
INLINE vf reduce_taps(const float *first, int stride, idx gap) {
    vf total = load_tap(first, stride);
#if TAPS * STRIDE <= 32
    UNROLL
#else
    NO_UNROLL
#endif
    for (idx tap = 1; tap < TAPS; tap++)
        total = joined(total, load_tap(first + tap * gap, stride));
    return REDUCER == REDUCE_SUM ? total + 0 : total; /* A sum is never -0. */
}

/* What some windows cover, padding included. */
INLINE Range inputs_of(const Args *args, Range columns) {
    return (Range){START + columns.first * STRIDE,
                   START + (columns.end - 1) * STRIDE + (TAPS - 1LL) * DILATION + 1};
}

#endif
