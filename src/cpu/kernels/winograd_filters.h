/* Winograd's transformed filters: for each block of taps and panel of filters, 16 planes. Lanes run
 * along the filters if CHANNELS_LAST, where a plane is [channel][NR], and else along the channels,
 * where it is [MR][channel]. winograd.h has the algebra. */
#ifndef BALUN_CPU_KERNELS_WINOGRAD_FILTERS_H
#define BALUN_CPU_KERNELS_WINOGRAD_FILTERS_H

#include "cpu/kernels/prelude.h"

#define PLANES 16
#define BLOCKS_X ((TAPS_X + 2) / 3)
#define BLOCKS ((idx)(TAPS_Y + 2) / 3 * BLOCKS_X)
#define PANELS blocks_in(FILTERS, PANEL)

/* Between the rows of a product's left operand. */
#define CHANNEL_STRIDE ((idx)(CHANNELS + LANES - 1) / LANES * LANES)

/* The slack keeps the planes out of each other's cache sets. */
#define FILTER_PLANE (CHANNELS_LAST ? (idx)CHANNELS * PANEL + LANES : PANEL * CHANNEL_STRIDE)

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

INLINE void transform_filter(const Args *args, Block block, idx filter, idx channel, lanes_t live,
                             float *to) {
    vf g[9], half_done[12], u[PLANES];
    NO_UNROLL
    for (int tap = 0; tap < 9; tap++)
        load_filter(args, filter, channel, least(block.y + tap / 3, TAPS_Y - 1),
                    least(block.x + tap % 3, TAPS_X - 1), live, (float *)&g[tap]);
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
        v_store(to + plane * FILTER_PLANE, u[plane]);
}

INLINE void prepare_filters(const Args *args, const Team *team) {
    const idx step = CHANNELS_LAST ? LANES : 1;
    const Range own = share_of(team, PANELS * PANEL / step);
    for (idx filter = own.first * step; filter < own.end * step; filter += step) {
        NO_UNROLL
        for (idx block = 0; block < BLOCKS; block++) {
            float *const to = filter_plane(args, block, filter / PANEL, 0);
            for (idx channel = 0; channel < CHANNELS; channel += LANES / step) {
                if (CHANNELS_LAST)
                    transform_filter(args, block_at(block), filter, channel,
                                     FILTERS % PANEL ? lanes_below(FILTERS - filter) : ALL_LANES,
                                     to + channel * PANEL + filter % PANEL);
                else
                    transform_filter(args, block_at(block), least(filter, FILTERS - 1), channel,
                                     lanes_from(channel, CHANNELS),
                                     to + filter % PANEL * CHANNEL_STRIDE + channel);
            }
        }
    }
    wait_for(team);
}
#else
#define prepare_filters(args, team) (void)0
#endif

#endif
