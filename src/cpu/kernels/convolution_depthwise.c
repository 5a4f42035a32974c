/* A depthwise convolution with lanes along the channels, that reads its image in place. A task is a
 * row of outputs, and a panel is one vector. Only the taps that meet a pixel first prefetch. */
#include "cpu/kernels/convolution_filters.h"

INLINE void convolve_vector(const Args *args, idx image, idx y, idx x, idx channel, lanes_t live) {
    const float *const weights = filter_panel(args, 0, 0, channel / LANES);
    vf sum = v_splat(0);
    UNROLL
    for (idx tap = 0; tap < TAPS; tap++) {
        vf pixels;
        if (PREFETCH && tap / TAPS_X % TAPS_Y >= TAPS_Y - STRIDE_Y &&
            tap % TAPS_X >= TAPS_X - STRIDE_X)
            load_image(PREFETCHING(args), image, 0, tap, y, x + COLUMNS_AHEAD, channel, live,
                       (float *)&pixels);
        load_image(args, image, 0, tap, y, x, channel, live, (float *)&pixels);
        sum = v_fma(pixels, v_load(weights + tap * LANES), sum);
    }
    if (PREFETCH)
        store(PREFETCHING(args), image, 0, channel, 0, y, x + COLUMNS_AHEAD, live,
              (const float *)&sum);
    store(args, image, 0, channel, 0, y, x, live, (const float *)&sum);
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    prepare_filters(args, team);
    const Range rows = share_of(team, (idx)IMAGES * HEIGHT);
    for (idx row = rows.first; row < rows.end; row++)
        for (idx x = 0; x < WIDTH; x++)
            NO_UNROLL
    for (idx channel = 0; channel < FILTERS; channel += LANES)
        convolve_vector(args, row / HEIGHT, row % HEIGHT, x, channel, lanes_from(channel, FILTERS));
}
