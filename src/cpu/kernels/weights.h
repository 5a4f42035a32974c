/* Reads a convolution's weights as vectors along the filters, however they lie in memory. The
 * hook's k counts through the channels and taps, with the taps inside if TAPS_INSIDE. */
#ifndef BALUN_CPU_KERNELS_WEIGHTS_H
#define BALUN_CPU_KERNELS_WEIGHTS_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/words.h"

#define PANELS blocks_in(FILTERS, PANEL)
#define DEPTH ((idx)TAPS * CHANNELS * PER_WORD)

/* A vector of filters from `filter`, in one group and phase. */
typedef struct Filters {
    idx group, phase, filter;
} Filters;

#ifdef TAPS_INSIDE
/* Vectors for `count` values of k, up to LANES. Past the last filter, lanes are finite if it is. */
INLINE void load_weights(const Args *args, Filters from, idx k, idx count, vf square[LANES]) {
    NO_UNROLL
    for (idx i = 0; i < (FILTERS_ALONG_K ? LANES : count); i++) {
        if (!FILTERS_ALONG_K) {
            load_filter(args, from.group, from.phase, from.filter, k + i,
                        lanes_below(FILTERS - from.filter), (float *)&square[i]);
            continue;
        }
        const idx filter = least(from.filter + i, FILTERS - 1);
        load_filter(PREFETCHING(args), from.group, from.phase, filter, k + 4 * LINE_FLOATS,
                    ALL_LANES, (float *)&square[i]);
        load_filter(args, from.group, from.phase, filter, k, lanes_below(count),
                    (float *)&square[i]);
    }
    if (FILTERS_ALONG_K)
        store_transposed((float *)square, LANES, LANES, square);
}
#endif

#endif
