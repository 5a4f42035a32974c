/* Winograd's convolution for images that lie along their channels (NHWC), where lanes run too. The
 * team transforms the filters. Then a task transforms MC patches, and for each NR filters forms the
 * planes and transforms them back. */
#include "cpu/kernels/winograd.h"

/* The slack keeps the planes out of each other's cache sets. */
typedef float FilterPanel[PLANES][CHANNELS * NR + LANES];

typedef struct Scratch {
    float v[PLANES][MC * CHANNEL_STRIDE + LANES];
    float m[PLANES][MC * NR + LANES];
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the schedule has reserved too little");

/* The first output of a patch. */
INLINE Outputs corner_of(idx patch) {
    const idx row = patch / PATCHES_ACROSS;
    return (Outputs){row / PATCHES_DOWN, 0, row % PATCHES_DOWN * 2, patch % PATCHES_ACROSS * 2, 0};
}

/* Where a side is odd, its last patch has no fourth pixel, and no output that needs one. */
INLINE void load_pixels(const Args *args, Outputs corner, idx channel, vf pixels[PLANES]) {
    UNROLL_IF_LIGHT
    for (int row = 0; row < 4; row++) {
        const idx y = HEIGHT % 2 ? least(corner.y + row, HEIGHT + 1) : corner.y + row;
        UNROLL
        for (int column = 0; column < 4; column++) {
            const idx x = WIDTH % 2 ? least(corner.x + column, WIDTH + 1) : corner.x + column;
            load_image(args, corner.image, channel, y, x, lanes_from(channel, CHANNELS),
                       (float *)&pixels[4 * row + column]);
        }
    }
}

INLINE void finish_patch(const Args *args, const float *m, Outputs corner, Range filters) {
    for (idx filter = filters.first; filter < filters.end; filter += LANES) {
        vf y[4];
        Outputs at[4];
        transform_back(y, m + (filter - filters.first), MC * NR + LANES);
        UNROLL
        for (int i = 0; i < 4; i++) {
            at[i] = (Outputs){corner.image, filter, corner.y + i / 2, corner.x + i % 2,
                              lanes_from(filter, FILTERS)};
            if ((HEIGHT % 2 && at[i].y == HEIGHT) || (WIDTH % 2 && at[i].x == WIDTH))
                at[i].live = 0;
        }
        store_guarded(args, at, y);
    }
}

/* A patch's lower right pixels are those that no earlier patch has read. */
INLINE void prefetch_pixels(const Args *args, Range patches) {
    float unused[LANES];
    for (idx patch = patches.first; patch < patches.end; patch++) {
        const Outputs corner = corner_of(patch);
        for (int i = 0; i < 4; i++)
            for (idx channel = 0; channel < CHANNELS; channel += LINE_FLOATS)
                load_image(PREFETCHING(args), corner.image, channel, corner.y + 2 + i / 2,
                           corner.x + 2 + i % 2, ALL_LANES, unused);
    }
}

INLINE void run_task(const Args *args, Scratch *scratch, FilterPanel *panels, Range patches) {
    for (idx patch = patches.first; patch < patches.end; patch++) {
        for (idx channel = 0; channel < CHANNELS; channel += LANES) {
            vf pixels[PLANES];
            load_pixels(args, corner_of(patch), channel, pixels);
            transform_pixels(pixels,
                             &scratch->v[0][(patch - patches.first) * CHANNEL_STRIDE + channel],
                             MC * CHANNEL_STRIDE + LANES);
        }
    }
    const idx panel_count = blocks_in(FILTERS, NR);
    for (idx panel = 0; panel < panel_count; panel++) {
        for (int plane = 0; plane < PLANES; plane++) {
            if (PREFETCH) {
                const Range some = part_of(panel * PLANES + plane, panel_count * PLANES, MC);
                prefetch_pixels(args, (Range){patches.end + some.first, patches.end + some.end});
            }
            for (idx row = 0; row < range_size(patches); row += MR)
                multiply_plane(&scratch->m[plane][row * NR],
                               &scratch->v[plane][row * CHANNEL_STRIDE], panels[panel][plane]);
        }
        for (idx patch = patches.first; patch < patches.end; patch++)
            finish_patch(args, &scratch->m[0][(patch - patches.first) * NR], corner_of(patch),
                         block_of(panel, NR, FILTERS));
    }
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    FilterPanel *const panels = FILTER_PANELS;
    const Range own = share_of(team, blocks_in(FILTERS, NR) * NR_VECTORS);
    for (idx filter = own.first * LANES; filter < own.end * LANES; filter += LANES)
        for (idx channel = 0; channel < CHANNELS; channel++)
            transform_filter(
                args, filter, channel, FILTERS % NR ? lanes_below(FILTERS - filter) : ALL_LANES,
                &panels[filter / NR][0][channel * NR + filter % NR], CHANNELS * NR + LANES);
    wait_for(team);

    Scratch *const scratch = OWN_SCRATCH(team);
    clear(scratch->v, sizeof scratch->v);
    FOR_CLAIMED (task, team, blocks_in(PATCHES, MC), TASKS_PER_CLAIM)
        run_task(args, scratch, panels, block_of(task, MC, PATCHES));
}
