/* A direct convolution's filters, packed as [group][phase][panel][tap][channel][PANEL]. A panel is
 * the filters of one tile, or in a DEPTHWISE convolution its groups. CHANNELS counts words. */
#ifndef BALUN_CPU_KERNELS_CONVOLUTION_FILTERS_H
#define BALUN_CPU_KERNELS_CONVOLUTION_FILTERS_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/words.h"

#define PANELS blocks_in(FILTERS, PANEL)
#define DEPTH ((idx)TAPS * CHANNELS * PER_WORD)

INLINE float *filter_panel(const Args *args, idx group, idx phase, idx panel) {
    return (float *)PACKED_FILTERS +
           ((group * PHASES + phase) * PANELS + panel) * TAPS * CHANNELS * PANEL;
}

#if PACKS_FILTERS
/* The hook's k counts through the taps and channels in the order that memory has them. */
INLINE void put_weights(float *panel, idx k, idx column, vf weights) {
    const idx row = TAPS_INSIDE ? k % TAPS * CHANNELS * PER_WORD + k / TAPS : k;
    float *const to = panel + row / PER_WORD * PANEL + column;
    const lanes_t live = lanes_from(column, PANEL);
    if (PAIRS && row % 2) /* The other half came earlier, in either order. */
        weights = as_pairs(v_load_lanes(to, live), weights);
    v_store_lanes(to, weights, live);
}

INLINE void pack_panel(const Args *args, idx group, idx phase, idx panel) {
    float *const to = filter_panel(args, group, phase, panel);
    for (idx k = 0; k < DEPTH; k += FILTERS_ALONG_K ? LANES : 1) {
        NO_UNROLL
        for (idx column = 0; column < PANEL; column += LANES) {
            const idx first = panel * PANEL + column;
            vf square[LANES];
            if (!FILTERS_ALONG_K) {
                load_filter(args, group, phase, first, k, lanes_below(FILTERS - first),
                            (float *)square);
                put_weights(to, k, column, square[0]);
                continue;
            }
            NO_UNROLL
            for (idx i = 0; i < LANES; i++)
                load_filter(args, group, phase, least(first + i, FILTERS - 1), k,
                            lanes_from(k, DEPTH), (float *)&square[i]);
            store_transposed((float *)square, LANES, LANES, square);
            NO_UNROLL
            for (idx i = 0; i < least(LANES, DEPTH - k); i++)
                put_weights(to, k + i, column, square[i]);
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
