/* A direct convolution's filters, packed as [group][phase][panel][tap][channel][PANEL]. A panel is
 * the filters of one tile, or in a DEPTHWISE convolution its groups. CHANNELS counts words. */
#ifndef BALUN_CPU_KERNELS_CONVOLUTION_FILTERS_H
#define BALUN_CPU_KERNELS_CONVOLUTION_FILTERS_H

#include "cpu/kernels/weights.h"

INLINE float *filter_panel(const Args *args, idx group, idx phase, idx panel) {
    return (float *)PACKED_FILTERS +
           ((group * PHASES + phase) * PANELS + panel) * TAPS * CHANNELS * PANEL;
}

#if PACKS_FILTERS
INLINE void put_weights(const Args *args, float *column, idx k, vf weights, lanes_t live) {
    const idx row = TAPS_INSIDE ? k % TAPS * CHANNELS * PER_WORD + k / TAPS : k;
    float *const to = column + row / PER_WORD * PANEL;
    if (PAIRS && row % 2) /* The other half came earlier, in either order. */
        weights = as_pairs(v_load_lanes(to, live), weights);
    v_store_lanes(to, weights, live);
}

INLINE void pack_panel(const Args *args, idx group, idx phase, idx panel) {
    float *const to = filter_panel(args, group, phase, panel);
    for (idx first = 0; first < DEPTH; first += LANES) {
        const idx count = least(LANES, DEPTH - first);
        NO_UNROLL
        for (idx column = 0; column < PANEL; column += LANES) {
            vf square[LANES];
            load_weights(args, (Filters){group, phase, panel * PANEL + column}, first, count,
                         square);
            NO_UNROLL
            for (idx k = first; k < first + count; k++) {
                put_weights(args, to + column, k, square[k - first], lanes_from(column, PANEL));
            }
        }
    }
}

INLINE void prepare_filters(const Args *args, const Team *team) {
    const Range own = share_of(team, PANELS * GROUPS * PHASES);
    for (idx i = own.first; i < own.end; i++)
        pack_panel(args, i / PANELS / PHASES, i / PANELS % PHASES, i % PANELS);
    wait_for(team);
}
#else
#define prepare_filters(args, team) (void)0
#endif

#endif
