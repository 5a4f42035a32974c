/* A direct convolution. A task is a block of positions in one image and group. It stages the pixels
 * under the block once, through the hook, so that padding, strides, types and the prologue cost
 * nothing more. Every tap of every filter and phase then reads that patch at some offset.
 *
 * The patch has PLANES_? planes along each side, as plan/stencil.h explains. Tap t reads plane
 * t % PLANES_?, moved by t / PLANES_? * SHIFT_? positions. Along z each tap has its own plane. */
#ifndef BALUN_CPU_KERNELS_CONVOLUTION_H
#define BALUN_CPU_KERNELS_CONVOLUTION_H

#include "cpu/kernels/convolution_filters.h"
#include "cpu/kernels/microkernel.h"

#define PLANES ((idx)TAPS_Z * PLANES_Y * PLANES_X)
#define HALO_Y ((idx)(TAPS_Y - 1) / PLANES_Y * SHIFT_Y)
#define HALO_X ((idx)(TAPS_X - 1) / PLANES_X * SHIFT_X)

/* A plane is [channel][row][column] or, if CHANNELS_INSIDE, [row][column][channel]. */
#define PATCH_CHANNELS (DEPTHWISE ? NR : CHANNELS)
#define PITCH (BLOCK_WIDTH + HALO_X)
#define PIXEL_STEP (CHANNELS_INSIDE ? PATCH_CHANNELS : 1)
#define CHANNEL_STEP (CHANNELS_INSIDE ? 1 : PATCH_AREA)
#define PLANE_STEP ((idx)PATCH_AREA * PATCH_CHANNELS)

/* Where a tap's first channel is, in the patch and in a panel. */
typedef struct Tap {
    int pixels, weights;
} Tap;

typedef struct Taps {
    int count;
    Tap at[TAPS];
} Taps;

/* Rounding errors grow with the run of products that one register adds up. So a long sum is cut
 * into runs of a few taps, or of part of one tap's channels. */
#define LONGEST_RUN 192
#define IS_LONG_SUM (!DEPTHWISE && (idx)TAPS * CHANNELS > LONGEST_RUN)
#define RUN_TAPS (!IS_LONG_SUM ? TAPS : CHANNELS < LONGEST_RUN ? LONGEST_RUN / (int)CHANNELS : 1)

/* Loops over the runs of `count` taps, at least once. The body sees where each starts. */
#define FOR_RUNS(tap, channel, count)                                                              \
    NO_UNROLL                                                                                      \
    for (idx tap = 0; (tap) == 0 || (IS_LONG_SUM && (tap) < (count)); (tap) += RUN_TAPS)           \
        NO_UNROLL                                                                                  \
    for (idx channel = 0; (channel) < (DEPTHWISE ? 1 : CHANNELS); (channel) += LONGEST_RUN)

#define IS_LIVE_TAP(side, phase, tap)                                                              \
    ((u64)LIVE_TAPS_##side >> ((phase) % PHASES_##side * TAPS_##side + (tap)) % 64 & 1)

/* Leaves out the taps that a phase of a transposed convolution lacks. */
INLINE void list_taps(const Args *args, Taps *taps, int phase) {
    taps->count = 0;
    NO_UNROLL
    for (int tap = 0; tap < TAPS; tap++) {
        const idx z = tap / TAPS_X / TAPS_Y, y = tap / TAPS_X % TAPS_Y, x = tap % TAPS_X;
        const idx plane = (z * PLANES_Y + y % PLANES_Y) * PLANES_X + x % PLANES_X;
        const idx moved = y / PLANES_Y * SHIFT_Y * PITCH + x / PLANES_X * SHIFT_X;
        if (IS_LIVE_TAP(Z, phase / PHASES_X / PHASES_Y, z) && IS_LIVE_TAP(Y, phase / PHASES_X, y) &&
            IS_LIVE_TAP(X, phase, x))
            taps->at[taps->count++] = (Tap){(int)(plane * PLANE_STEP + moved * PIXEL_STEP),
                                            (int)((idx)tap * CHANNELS * PANEL)};
    }
}

/* Tasks that differ only in their panels are neighbours, and share a patch. */
typedef struct Task {
    idx patch, image, group;
    Range rows, columns, panels;
} Task;

#define PANEL_BLOCKS blocks_in(PANELS, TASK_PANELS)
#define ROW_BLOCKS blocks_in(HEIGHT, BLOCK_HEIGHT)
#define COLUMN_BLOCKS blocks_in(WIDTH, BLOCK_WIDTH)

INLINE Task task_at(const Args *args, idx number) {
    const idx row_of_blocks = number / PANEL_BLOCKS / COLUMN_BLOCKS;
    return (Task){DEPTHWISE ? number : number / PANEL_BLOCKS,
                  row_of_blocks / ROW_BLOCKS / GROUPS,
                  row_of_blocks / ROW_BLOCKS % GROUPS,
                  block_of(row_of_blocks % ROW_BLOCKS, BLOCK_HEIGHT, HEIGHT),
                  block_of(number / PANEL_BLOCKS % COLUMN_BLOCKS, BLOCK_WIDTH, WIDTH),
                  block_of(number % PANEL_BLOCKS, TASK_PANELS, PANELS)};
}

/* A plane is staged as strips of lines, with lanes along each line. */
typedef struct Extents {
    idx strips, lines;
} Extents;

INLINE Extents extents_of(const Args *args, const Task *task) {
    const idx rows = range_size(task->rows) + HALO_Y;
    return CHANNELS_INSIDE ? (Extents){rows, range_size(task->columns) + HALO_X}
                           : (Extents){CHANNELS, rows};
}

/* It may overwrite a vector past the line's end, so lines go in the order of their addresses. */
INLINE void stage_line(const Args *args, const Task *task, float *patch, idx plane, idx strip,
                       idx line) {
    const idx channel = DEPTHWISE ? task->panels.first * NR : 0;
    const idx length = !CHANNELS_INSIDE ? range_size(task->columns) + HALO_X
                       : DEPTHWISE      ? least(NR, FILTERS - channel)
                                        : CHANNELS;
    float *const to =
        patch + plane * PLANE_STEP +
        (CHANNELS_INSIDE ? (strip * PITCH + line) * PIXEL_STEP : strip * PATCH_AREA + line * PITCH);
    NO_UNROLL
    for (idx at = 0; at < length; at += LANES) {
        vf pixels[PER_WORD];
        UNROLL
        for (idx i = 0; i < PER_WORD; i++) {
            if (CHANNELS_INSIDE) {
                const idx first = (channel + at) * PER_WORD + i * LANES;
                load_image(args, task->image, task->group, plane, task->rows.first + strip,
                           task->columns.first + line, first,
                           PAIRS ? lanes_below(CHANNELS * 2LL - first)
                                 : lanes_from(first, DEPTHWISE ? FILTERS : CHANNELS),
                           (float *)&pixels[i]);
            } else if (at + LANES <= length) {
                load_image(args, task->image, task->group, plane, task->rows.first + line,
                           task->columns.first + at, strip * PER_WORD + i, ALL_LANES,
                           (float *)&pixels[i]);
            } else {
                load_image(args, task->image, task->group, plane, task->rows.first + line,
                           task->columns.first + at, strip * PER_WORD + i, lanes_below(length - at),
                           (float *)&pixels[i]);
            }
        }
        if (PAIRS && !is_prefetching(args))
            pixels[0] =
                (CHANNELS_INSIDE ? neighbours_as_pairs : as_pairs)(pixels[0], pixels[PER_WORD - 1]);
        if (!is_prefetching(args))
            v_store(to + at, pixels[0]);
    }
}

INLINE void stage_patch(const Args *args, const Task *task, float *patch) {
    const Extents extents = extents_of(args, task);
    NO_UNROLL
    for (idx plane = 0; plane < PLANES; plane++)
        NO_UNROLL
    for (idx strip = 0; strip < extents.strips; strip++)
        for (idx line = 0; line < extents.lines; line++)
            stage_line(args, task, patch, plane, strip, line);
}

/* How far the next task's pixels have been fetched. A few lines are before each tile. */
typedef struct Coming {
    Task task;
    idx plane, strip, line;
} Coming;

INLINE void prefetch_patch(const Args *args, Coming *coming, float *patch) {
    const Extents extents = extents_of(args, &coming->task);
    for (idx i = 0; i < PREFETCHED_LINES && coming->plane < PLANES; i++) {
        stage_line(PREFETCHING(args), &coming->task, patch, coming->plane, coming->strip,
                   coming->line);
        if (++coming->line < extents.lines)
            continue;
        coming->line = 0;
        if (++coming->strip < extents.strips)
            continue;
        coming->strip = 0;
        coming->plane += CHANNELS_INSIDE ? 1 : PLANES_X; /* Those between share cache lines. */
    }
}

/* One thread's. */
typedef struct Scratch {
    float sums[SUMS_FLOATS];
    Taps taps[PHASES];
    _Alignas(64) float patch[];
} Scratch;

_Static_assert(sizeof(Scratch) <= PATCH_OFFSET, "the schedule has reserved too little");

INLINE void convolve(const Args *args, Scratch *scratch, const Task *task, idx panel, idx phase,
                     Coming *coming);

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    prepare_filters(args, team);
    Scratch *const scratch = OWN_SCRATCH(team);
    for (int phase = 0; phase < PHASES; phase++)
        list_taps(args, &scratch->taps[phase], phase);
    if (!CHANNELS_INSIDE)
        clear(scratch->patch, (PLANES * PLANE_STEP + NR) * sizeof(float));

    const idx task_count = ROW_BLOCKS * COLUMN_BLOCKS * PANEL_BLOCKS * IMAGES * GROUPS;
    idx staged = -1;
    FOR_CLAIMED (number, team, task_count, TASKS_PER_CLAIM) {
        const Task task = task_at(args, number);
        Coming coming = {task_at(args, least(number + 1, task_count - 1)), 0, 0, 0};
        if (staged != task.patch)
            stage_patch(args, &task, scratch->patch);
        staged = task.patch;
        NO_UNROLL
        for (idx panel = task.panels.first; panel < task.panels.end; panel++)
            NO_UNROLL
        for (idx phase = 0; phase < PHASES; phase += PHASES_X)
            convolve(args, scratch, &task, panel, phase, &coming);
    }
}

#endif
