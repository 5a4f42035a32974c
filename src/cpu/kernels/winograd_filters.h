/* Winograd's transformed filters: for each panel of filters and block of taps, 16 planes of
 * [channel][PANEL]. winograd.h has the algebra. */
#ifndef BALUN_CPU_KERNELS_WINOGRAD_FILTERS_H
#define BALUN_CPU_KERNELS_WINOGRAD_FILTERS_H

#include "cpu/kernels/weights.h"

#define PLANES 16
#define BLOCKS_X ((TAPS_X + 2) / 3)
#define BLOCKS ((idx)(TAPS_Y + 2) / 3 * BLOCKS_X)

/* The slack keeps the planes out of each other's cache sets. */
#define FILTER_PLANE ((idx)CHANNELS * PANEL + LANES)

INLINE float *filter_plane(const Args *args, idx block, idx panel, idx plane) {
    return (float *)PACKED_FILTERS + ((panel * BLOCKS + block) * PLANES + plane) * FILTER_PLANE;
}

/* Up to three taps each way, from (y, x). */
typedef struct Block {
    idx y, x, height, width;
} Block;

INLINE idx taps_from(idx first, idx taps) {
    return taps < 3 || (taps % 3 && first + 3 > taps) ? taps % 3 : 3;
}

INLINE Block block_at(idx block) {
    const idx y = block / BLOCKS_X * 3, x = block % BLOCKS_X * 3;
    return (Block){y, x, taps_from(y, TAPS_Y), taps_from(x, TAPS_X)};
}

INLINE bool has_plane(Block block, int plane) {
    return (plane / 4 == 3 || plane / 4 < block.height) &&
           (plane % 4 == 3 || plane % 4 < block.width);
}

#if PACKS_FILTERS
INLINE void filter_line(vf *u, idx stride, idx taps, vf g0, vf g1, vf g2) {
    u[0] = g0;
    u[stride] = taps == 3 ? (g0 + g2 + g1) * 0.5F : g0 + g1;
    u[2 * stride] = (g0 + g2 - g1) * 0.5F;
    u[3 * stride] = g2; /* The last tap, however many there are. */
}

/* `taps` are those of one channel, `stride` apart. */
INLINE void transform_filter(const Args *args, Block block, const vf *taps, idx stride, float *to,
                             lanes_t live) {
    vf g[9], half_done[12], u[PLANES];
    UNROLL
    for (int i = 0; i < 9; i++)
        g[i] = taps[(least(block.y + i / 3, TAPS_Y - 1) * TAPS_X +
                     least(block.x + i % 3, TAPS_X - 1)) *
                    stride];
    UNROLL
    for (idx row = 0; row < 3; row++)
        filter_line(&half_done[4 * row], 1, block.width, g[3 * row], g[3 * row + 1],
                    g[3 * row + 2]);
    UNROLL
    for (int column = 0; column < 4; column++)
        filter_line(&u[column], 4, block.height, half_done[column], half_done[4 + column],
                    half_done[8 + column]);
    UNROLL
    for (int plane = 0; plane < PLANES; plane++)
        v_store_lanes(to + plane * FILTER_PLANE, u[plane], live);
}

INLINE void transform_filters(const Args *args, idx panel, idx column, Range channels) {
    vf weights[TAPS * LANES];
    NO_UNROLL
    for (idx i = 0; i < TAPS; i++) {
        const idx k =
            TAPS_INSIDE ? channels.first * TAPS + i * LANES : i * CHANNELS + channels.first;
        load_weights(args, (Filters){0, 0, panel * PANEL + column}, k,
                     least(LANES, TAPS_INSIDE ? DEPTH - k : range_size(channels)),
                     &weights[i * LANES]);
    }
    NO_UNROLL
    for (idx block = 0; block < BLOCKS; block++)
        for (idx i = 0; i < range_size(channels); i++)
            transform_filter(args, block_at(block), &weights[TAPS_INSIDE ? i * TAPS : i],
                             TAPS_INSIDE ? 1 : LANES,
                             filter_plane(args, block, panel, 0) + (channels.first + i) * PANEL +
                                 column,
                             lanes_from(column, PANEL));
}

INLINE void prepare_filters(const Args *args, const Team *team) {
    const Range own = share_of(team, PANELS);
    for (idx panel = own.first; panel < own.end; panel++)
        for (idx chunk = 0; chunk < blocks_in(CHANNELS, LANES); chunk++)
            NO_UNROLL
    for (idx column = 0; column < PANEL; column += LANES)
        transform_filters(args, panel, column, block_of(chunk, LANES, CHANNELS));
    wait_for(team);
}
#else
#define prepare_filters(args, team) (void)0
#endif

#endif
