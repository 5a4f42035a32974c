/* A direct convolution whose lanes run along the filters, so that no image is too small to fill
 * them. A tile is MR positions by NR filters. A long sum is cut into blocks of taps, and every tile
 * meets one block of a panel before the next is read. */
#include "cpu/kernels/convolution.h"

typedef struct Position {
    idx row, column;
} Position;

INLINE void advance(Position *position, const Task *task) {
    if (++position->column == range_size(task->columns))
        *position = (Position){position->row + 1, 0};
}

/* Some taps of a panel. Beside each row of them, a tile fetches from `coming` and moves that on by
 * `step`, so that all the tiles together fetch the next block. */
typedef struct Block {
    const Tap *taps;
    idx count;
    const float *panel;
    const char *coming;
    idx step;
} Block;

INLINE void add_products(Tile *tile, int i, const float *pixel, const float *weights) {
    if (!DEPTHWISE)
        add_to_row(tile, i, v_splat_word(pixel), weights);
    UNROLL
    for (idx j = 0; j < (DEPTHWISE ? NR_VECTORS : 0); j++)
        tile->sums[i][j] =
            v_fma(v_load(pixel + j * LANES), v_load(weights + j * LANES), tile->sums[i][j]);
}

MICROKERNEL void convolve_run(float *sums, bool adds, const Block *block,
                              const float *const starts[MR], idx first_pixel, idx channels,
                              idx channel_step) {
    const float *pixels[MR];
    UNROLL
    for (int i = 0; i < MR; i++)
        pixels[i] = starts[i];
    Tile tile;
    clear_tile(&tile);
    const char *coming = block->coming;
    for (const Tap *tap = block->taps; tap < block->taps + block->count; tap++) {
        const float *weights = block->panel + tap->weights;
        const float *const end = weights + (DEPTHWISE ? 1 : channels) * NR;
        NO_UNROLL
        for (idx offset = first_pixel + tap->pixels; weights < end;
             offset += channel_step, weights += NR) {
            if (!DEPTHWISE)
                fetch_line(coming += block->step);
            UNROLL
            for (int i = 0; i < MR; i++)
                add_products(&tile, i, pixels[i] + offset, weights);
        }
    }
    write_tile(sums, NR, adds, &tile);
}

INLINE void convolve_tile(const Args *args, float *sums, bool adds, const Block *block,
                          const float *const starts[MR]) {
    FOR_RUNS (tap, channel, block->count) {
        const Block run = {block->taps + tap, least(RUN_TAPS, block->count - tap),
                           block->panel + channel * NR,
                           block->coming + (tap * CHANNELS + channel) * block->step, block->step};
        convolve_run(sums, adds || tap || channel, &run, starts, channel * CHANNEL_STEP,
                     least(LONGEST_RUN, CHANNELS - channel), CHANNEL_STEP);
    }
}

INLINE void store_tile(const Args *args, const Task *task, idx panel, idx phase, Position at,
                       const float *sums) {
    for (idx i = 0; i < MR && at.row < range_size(task->rows); i++, advance(&at, task)) {
        const idx y = task->rows.first + at.row;
        const idx x = (task->columns.first + at.column) * PHASES_X + phase % PHASES_X;
        UNROLL_IF_LIGHT
        for (idx j = 0; j < NR_VECTORS; j++) {
            const idx filter = panel * NR + j * LANES;
            if (FILTERS % NR && filter >= FILTERS)
                break;
            if (PREFETCH_OUTPUT)
                store(PREFETCHING(args), task->image, task->group, filter, phase / PHASES_X, y,
                      x + (idx)MR * PHASES_X, ALL_LANES, sums);
            store(args, task->image, task->group, filter, phase / PHASES_X, y, x,
                  lanes_from(filter, FILTERS), &sums[i * NR + j * LANES]);
        }
    }
}

INLINE void convolve_phase(const Args *args, Scratch *scratch, const Task *task, idx panel,
                           idx phase, Coming *coming) {
    const Taps *const taps = &scratch->taps[phase];
    const float *const weights = filter_panel(args, task->group, phase, panel);
    const idx rows = range_size(task->rows);
    const idx tiles = blocks_in(rows * range_size(task->columns), MR);
    idx tap = 0;
    do {
        const idx count = least(TAPS_PER_BLOCK, taps->count - tap);
        Block block = {&taps->at[tap], count, weights, (const char *)weights, 0};
        if (PREFETCH_FILTERS) {
            block.coming = (const char *)(weights + (tap + count) * CHANNELS * NR);
            block.step = blocks_in(NR * sizeof(float), tiles);
        }
        Position next = {0, 0};
        for (idx tile = 0; tile < tiles; tile++) {
            const Position first = next;
            const float *starts[MR];
            UNROLL
            for (int i = 0; i < MR; i++, advance(&next, task))
                starts[i] =
                    scratch->patch + (least(next.row, rows - 1) * PITCH + next.column) * PIXEL_STEP;
            float *const sums = &scratch->sums[BLOCKS_TAPS ? tile * MR * NR : 0];
            prefetch_patch(args, coming, scratch->patch);
            convolve_tile(args, sums, BLOCKS_TAPS && tap > 0, &block, starts);
            block.coming += block.step * count * CHANNELS;
            if (tap + count == taps->count)
                store_tile(args, task, panel, phase, first, sums);
        }
        tap += count;
    } while (tap < taps->count);
}

INLINE void convolve(const Args *args, Scratch *scratch, const Task *task, idx panel, idx phase,
                     Coming *coming) {
    NO_UNROLL
    for (idx i = 0; i < PHASES_X; i++)
        convolve_phase(args, scratch, task, panel, phase + i, coming);
}
