/* Winograd's convolution for images that lie along their channels (NHWC), where lanes run too. The
 * team transforms the filters. Then a task transforms MC patches, and for each of its panels forms
 * the planes and transforms them back. */
#include "cpu/kernels/winograd.h"

#define CHANNEL_STRIDE (blocks_in(CHANNELS, LANES) * LANES)
#define V_PLANE ((idx)MC * CHANNEL_STRIDE + LANES)

/* The first output of a patch. */
INLINE Outputs corner_of(const Args *args, idx patch) {
    const idx row = patch / PATCHES_ACROSS;
    return (Outputs){row / PATCHES_DOWN,         0, 0, row % PATCHES_DOWN * 2,
                     patch % PATCHES_ACROSS * 2, 0};
}

/* Where a side is odd, its last patch has no fourth pixel, and no output that needs one. */
INLINE void load_pixels(const Args *args, Block block, Outputs corner, idx channel,
                        vf pixels[PLANES]) {
    UNROLL_IF_LIGHT
    for (int row = 0; row <= least(TAPS_Y, 3); row++) {
        const idx y = HEIGHT % 2 ? least(corner.y + row, HEIGHT + 1) : corner.y + row;
        UNROLL
        for (int column = 0; column < 4; column++) {
            const idx x = WIDTH % 2 ? least(corner.x + column, WIDTH + 1) : corner.x + column;
            load_image(args, corner.image, channel, 0, block.y + y, block.x + x,
                       lanes_from(channel, CHANNELS), (float *)&pixels[4 * row + column]);
        }
    }
}

INLINE void finish_patch(const Args *args, const float *m, Outputs corner, Range filters) {
    for (idx filter = filters.first; filter < filters.end; filter += LANES) {
        vf y[4];
        Outputs at[4];
        transform_back(y, m + (filter - filters.first), M_PLANE);
        UNROLL
        for (int i = 0; i < 4; i++) {
            at[i] = (Outputs){corner.image,     filter,           0,
                              corner.y + i / 2, corner.x + i % 2, lanes_from(filter, FILTERS)};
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
        const Outputs corner = corner_of(args, patch);
        for (int i = 0; i < 4; i++)
            for (idx channel = 0; channel < CHANNELS; channel += LINE_FLOATS)
                load_image(PREFETCHING(args), corner.image, channel, 0,
                           corner.y + TAPS_Y - 1 + i / 2, corner.x + TAPS_X - 1 + i % 2, ALL_LANES,
                           unused);
    }
}

INLINE void transform_patches(const Args *args, Scratch scratch, idx block, Range patches) {
    for (idx patch = patches.first; patch < patches.end; patch++) {
        for (idx channel = 0; channel < CHANNELS; channel += LANES) {
            vf pixels[PLANES] = {0};
            load_pixels(args, block_at(block), corner_of(args, patch), channel, pixels);
            transform_pixels(block_at(block), pixels,
                             &scratch.v[block * PLANES * V_PLANE +
                                        (patch - patches.first) * CHANNEL_STRIDE + channel],
                             V_PLANE);
        }
    }
}

/* As multiply_tile, while it fetches `step` bytes from `coming` for each channel. */
MICROKERNEL void multiply_run(float *m, bool adds, const float *v, idx stride, const float *u,
                              idx channels, const char *coming, idx step) {
    Tile tile;
    clear_tile(&tile);
    for (idx channel = 0; channel < channels; channel++, coming += step) {
        fetch_line(coming);
        UNROLL
        for (int i = 0; i < MR; i++)
            add_to_row(&tile, i, v_splat(v[i * stride + channel]), u + channel * NR);
    }
    write_tile(m, NR, adds, &tile);
}

INLINE void multiply_patches(float *m, bool adds, const float *v, const float *u, idx channels,
                             const char *coming, idx step) {
    const idx run = run_length(channels), stride = blocks_in(channels, LANES) * LANES;
    NO_UNROLL
    for (idx first = 0; first < channels; first += run)
        multiply_run(m, (BLOCKS > 1 && adds) || first > 0, v + first, stride, u + first * NR,
                     least(run, channels - first), coming + first * step, step);
}

/* The tiles share the fetching of the next plane of filters. */
INLINE void multiply_plane(const Args *args, Scratch scratch, idx block, int plane, const float *u,
                           idx patches) {
    const idx step = least(blocks_in(NR * sizeof(float), blocks_in(patches, MR)), 64);
    const char *coming = (const char *)(u + FILTER_PLANE);
    for (idx row = 0; row < patches; row += MR, coming += step * CHANNELS)
        multiply_patches(&scratch.m[plane * M_PLANE + row * NR], block > 0,
                         &scratch.v[(block * PLANES + plane) * V_PLANE + row * CHANNEL_STRIDE], u,
                         CHANNELS, coming, PREFETCH_FILTERS ? step : 0);
}

INLINE void run_task(const Args *args, Scratch scratch, Range patches, Range panels) {
    NO_UNROLL
    for (idx block = 0; block < BLOCKS; block++)
        transform_patches(args, scratch, block, patches);
    idx step = 0;
    for (idx panel = panels.first; panel < panels.end; panel++) {
        for (int i = 0; i < BLOCKS * PLANES; i++, step++) {
            if (PREFETCH) {
                const Range some = part_of(step, range_size(panels) * BLOCKS * PLANES, MC);
                prefetch_pixels(args, (Range){patches.end + some.first, patches.end + some.end});
            }
            if (has_plane(block_at(i / PLANES), i % PLANES))
                multiply_plane(args, scratch, i / PLANES, i % PLANES,
                               filter_plane(args, i / PLANES, panel, i % PLANES),
                               range_size(patches));
        }
        for (idx patch = patches.first; patch < patches.end; patch++)
            finish_patch(args, &scratch.m[(patch - patches.first) * NR], corner_of(args, patch),
                         block_of(panel, NR, FILTERS));
    }
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    prepare_filters(args, team);
    const Scratch scratch = own_scratch(args, team);
    const idx strips = blocks_in(PATCHES, MC);
    if (PATCHES % MR)
        clear(scratch.v, BLOCKS * PLANES * V_PLANE * sizeof(float));
    FOR_CLAIMED (task, team, strips * blocks_in(PANELS, TASK_PANELS), TASKS_PER_CLAIM)
        run_task(args, scratch, block_of(task % strips, MC, PATCHES),
                 block_of(task / strips, TASK_PANELS, PANELS));
}
