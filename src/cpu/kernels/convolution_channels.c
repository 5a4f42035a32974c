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

/* What is fetched beside each row of a panel: the same share of the next block, for every tile. */
typedef struct Ahead {
    const char *next;
    idx step;
} Ahead;

INLINE void add_taps(Tile *tile, const Tap *taps, idx count, const float *const pixels[MR],
                     idx channel_step, const float *panel, Ahead *ahead) {
    const char *next = ahead->next;
    for (idx tap = 0; tap < count; tap++) {
        const float *weights = panel + taps[tap].weights;
        idx offset = taps[tap].pixels;
        NO_UNROLL
        for (idx channel = 0; channel < CHANNELS; channel++) {
            if (PREFETCH_FILTERS)
                fetch_line(next += ahead->step);
            UNROLL
            for (idx i = 0; i < MR; i++) {
                if (!DEPTHWISE)
                    add_to_row(tile, (int)i, v_splat_word(&pixels[i][offset]), weights);
                UNROLL
                for (idx j = 0; j < (DEPTHWISE ? NR_VECTORS : 0); j++)
                    tile->sums[i][j] = v_fma(v_load(pixels[i] + offset + j * LANES),
                                             v_load(weights + j * LANES), tile->sums[i][j]);
            }
            offset += channel_step;
            weights += NR;
        }
    }
    ahead->next = next;
}

MICROKERNEL void convolve_tile(float *sums, bool adds, const Tap *taps, idx count,
                               const float *const starts[MR], idx channel_step, const float *panel,
                               Ahead *ahead) {
    const float *pixels[MR];
    UNROLL
    for (int i = 0; i < MR; i++)
        pixels[i] = starts[i];
    Tile tile;
    clear_tile(&tile);
    add_taps(&tile, taps, count, pixels, channel_step, panel, ahead);
    write_tile(sums, NR, TAPS > BLOCK_TAPS && adds, &tile);
}

INLINE void store_tile(const Args *args, const Task *task, idx panel, idx phase, Position at,
                       const float *sums) {
    NO_UNROLL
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
        const idx count = least(BLOCK_TAPS, taps->count - tap);
        Ahead ahead = {(const char *)(weights + (tap + count) * CHANNELS * NR),
                       blocks_in(NR * sizeof(float), tiles)};
        Position next = {0, 0};
        for (idx tile = 0; tile < tiles; tile++) {
            const Position first = next;
            const float *starts[MR];
            UNROLL
            for (int i = 0; i < MR; i++, advance(&next, task))
                starts[i] =
                    scratch->patch + (least(next.row, rows - 1) * PITCH + next.column) * PIXEL_STEP;
            float *const sums = &scratch->sums[TAPS > BLOCK_TAPS ? tile * MR * NR : 0];
            prefetch_patch(args, coming, scratch->patch);
            convolve_tile(sums, tap > 0, &taps->at[tap], count, starts, CHANNEL_STEP, weights,
                          &ahead);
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
