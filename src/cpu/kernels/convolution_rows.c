/* A direct convolution whose lanes run along the rows of the patch, and on from one row into the
 * next, so that short rows waste only their halo. A tile is MR filters by NR positions. After each,
 * the vectors of outputs that it has completed go to the store hook. */
#include "cpu/kernels/convolution.h"

/* A filter's sums in a tile follow the last vector of the tile before. */
#define KEPT (LANES + NR)
typedef float Sums[PHASES_X][MR][KEPT];
_Static_assert(sizeof(Sums) + sizeof(vf) <= SUMS_FLOATS * sizeof(float), "too few sums");

MICROKERNEL void convolve_run(float *sums, bool adds, const Tap *taps, idx count,
                              const float *patch, idx channels, idx channel_step,
                              const float *panel) {
    Tile tile;
    clear_tile(&tile);
    for (const Tap *tap = taps; tap < taps + count; tap++) {
        const float *pixels = patch + tap->pixels;
        const float *weights = panel + tap->weights;
        NO_UNROLL
        for (idx channel = 0; channel < channels; channel++, pixels += channel_step) {
            UNROLL
            for (int i = 0; i < MR; i++)
                add_to_row(&tile, i, v_splat_word(&weights[channel * MR + i]), pixels);
        }
    }
    if (!adds) {
        UNROLL
        for (idx i = 0; i < MR; i++)
            v_store(sums + i * KEPT, v_load(sums + i * KEPT + NR));
    }
    write_tile(sums + LANES, KEPT, adds, &tile);
}

INLINE void convolve_tile(const Args *args, float *sums, const Taps *taps, const float *patch,
                          const float *panel) {
    FOR_RUNS (tap, channel, taps->count)
        convolve_run(sums, tap || channel, &taps->at[tap], least(RUN_TAPS, taps->count - tap),
                     patch + channel * CHANNEL_STEP, least(LONGEST_RUN, CHANNELS - channel),
                     CHANNEL_STEP, panel + channel * MR);
}

/* Vector `part` of one filter's outputs, in which the phases take turns. */
INLINE vf interleaved(const float *sums, int part) {
    const vi output = LANE_NUMBERS + part * LANES;
    vf result = v_load(sums);
    vi from = output / PHASES_X;
    UNROLL
    for (int phase = 1; phase < PHASES_X; phase++) {
        const vb own = output % PHASES_X == phase;
        result = v_shuffle(result, v_load(sums + (idx)phase * MR * KEPT),
                           (own & (output / PHASES_X + LANES)) | (~own & from));
        from = LANE_NUMBERS;
    }
    return result;
}

/* The outputs of a vector of positions from (y, x), for each filter of the panel. */
INLINE void store_positions(const Args *args, const Task *task, idx panel, idx phase, idx y, idx x,
                            const float *sums) {
    const Range filters = block_of(panel, MR, FILTERS);
    const idx count = least(LANES, task->columns.end - x) * PHASES_X;
    float outputs[PHASES_X > 1 ? MR : 1][PHASES_X * LANES];
    for (idx i = 0; PHASES_X > 1 && i < MR; i++) {
        UNROLL
        for (int part = 0; part < PHASES_X; part++)
            v_store(&outputs[i][(idx)part * LANES], interleaved(sums + i * KEPT, part));
    }
    NO_UNROLL
    for (idx at = 0; at < (PHASES_X > 1 ? count : 1); at += LANES) {
        const lanes_t live = lanes_below(count - at);
        for (idx filter = filters.first, i = 0; filter < filters.end; filter++, i++) {
            if (PREFETCH_OUTPUT)
                store(PREFETCHING(args), task->image, task->group, filter, phase / PHASES_X,
                      y + ROWS_AHEAD, x * PHASES_X + at + COLUMNS_AHEAD, ALL_LANES, sums);
            store(args, task->image, task->group, filter, phase / PHASES_X, y, x * PHASES_X + at,
                  live, PHASES_X > 1 ? &outputs[i][at] : sums + i * KEPT);
        }
    }
}

INLINE void convolve(const Args *args, Scratch *scratch, const Task *task, idx panel, idx phase,
                     Coming *coming) {
    const idx width = range_size(task->columns);
    idx end = 0; /* Of the positions that have been summed, counted through the patch. */
    for (idx row = 0; row < range_size(task->rows); row++) {
        for (idx column = 0; column < width; column += LANES) {
            const idx first = row * PITCH + column;
            if (end < first + least(LANES, width - column)) {
                const idx start = end > first ? end : first;
                prefetch_patch(args, coming, scratch->patch);
                NO_UNROLL
                for (idx i = 0; i < PHASES_X; i++)
                    convolve_tile(args, &scratch->sums[i * MR * KEPT], &scratch->taps[phase + i],
                                  scratch->patch + start,
                                  filter_panel(args, task->group, phase + i, panel));
                end = start + NR;
            }
            store_positions(args, task, panel, phase, task->rows.first + row,
                            task->columns.first + column, &scratch->sums[KEPT - (end - first)]);
        }
    }
}
