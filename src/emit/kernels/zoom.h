/* The square of a float32 beyond 2^64 overflows, and that of one below 2^-75 is lost. So moments
 * take a row's deviations times a power of two, its zoom, which is 1 for ordinary data. The sum of
 * the squares of the row itself, overflowed or not, tells which. */
#ifndef BALUN_EMIT_KERNELS_ZOOM_H
#define BALUN_EMIT_KERNELS_ZOOM_H

INLINE vf by_range(vf squares, float if_tiny, float if_huge) {
    const vf unless_huge =
        v_where(v_lt(squares, SPLAT(vf, 0x1p-60f)), SPLAT(vf, if_tiny), SPLAT(vf, 1.0f));
    return v_where(v_lt(SPLAT(vf, 0x1p120f), squares), SPLAT(vf, if_huge), unless_huge);
}

INLINE vf zoom_for(vf squares) {
    return by_range(squares, 0x1p90f, 0x1p-80f);
}

INLINE vf inverse_zoom_for(vf squares) {
    return by_range(squares, 0x1p-90f, 0x1p80f);
}

#endif
