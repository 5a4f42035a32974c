/* Winograd's convolution for images that lie along their rows (NCHW). Lanes run along the patches,
 * which are numbered through rows and images. The team transforms the filters. Then a task
 * transforms NR patches, and for each MC filters forms the planes and transforms them back. With
 * several blocks of taps, MC covers all the filters.
 *
 * In a volume, a task takes its patches through several slices. It keeps the last LAYERS of them
 * transformed, one for each tap along z, so that each output slice costs one more transform. */
#include "cpu/kernels/winograd.h"

#define SLICE_CHANNELS (CHANNELS / LAYERS)

/* A plane is [slice % LAYERS][channel][NR], with slack after each slice. */
#define V_SLICE ((idx)SLICE_CHANNELS * NR + LANES)
#define V_PLANE (LAYERS * V_SLICE)
#define V_BLOCK (LAYERS > 1 ? PLANES * V_PLANE : 0)

/* Up to a vector of patches in one row. `x` and `y` are those of the first output. */
typedef struct Span {
    idx image, y, x, offset;
    idx width; /* In outputs. */
} Span;

typedef struct Spans {
    int count;
    Span at[NR];
} Spans;

INLINE void find_spans(const Args *args, Spans *spans, idx task) {
    const Range patches = {task * NR, least((task + 1) * NR, PATCHES)};
    spans->count = 0;
    for (idx patch = patches.first, count; patch < patches.end; patch += count) {
        const idx row = patch / PATCHES_ACROSS, at = patch % PATCHES_ACROSS;
        count = least(LANES, least(PATCHES_ACROSS - at, patches.end - patch));
        spans->at[spans->count++] = (Span){row / PATCHES_DOWN, row % PATCHES_DOWN * 2, at * 2,
                                           patch - patches.first, least(count * 2, WIDTH - at * 2)};
    }
}

/* The even and the odd ones of `width` pixels from x, which are at most two vectors. */
INLINE void load_pixels(const Args *args, idx image, idx channel, idx z, idx y, idx x, idx width,
                        vf even_and_odd[2]) {
    vf low, high = v_splat(0);
    load_image(args, image, channel, z, y, x, lanes_below(width), (float *)&low);
    if (WIDTH + 1 > LANES)
        load_image(args, image, channel, z, y, x + LANES, lanes_below(width - LANES),
                   (float *)&high);
    even_and_odd[0] = v_unzip(low, high, 0);
    even_and_odd[1] = v_unzip(low, high, 1);
}

INLINE void transform_span(const Args *args, float *v, Block block, Span span, idx channel, idx z) {
    vf pixels[PLANES] = {0};
    UNROLL_IF_LIGHT
    for (idx row = 0; row < 4; row++) {
        if (row > block.height)
            break;
        /* An odd height's last patch has no fourth row, and no output that needs one. */
        const idx y = block.y + (HEIGHT % 2 ? least(span.y + row, HEIGHT + 1) : span.y + row);
        load_pixels(args, span.image, channel, z, y, block.x + span.x, span.width + span.width % 2,
                    &pixels[4 * row]);
        if (block.width > 1)
            load_pixels(args, span.image, channel, z, y, block.x + span.x + 2, span.width,
                        &pixels[4 * row + 2]);
    }
    transform_pixels(block, pixels, &v[channel * NR + span.offset], V_PLANE);
}

INLINE void finish_span(const Args *args, Scratch scratch, Span span, idx filter, idx z, idx row) {
    vf y[4], zipped[4];
    Outputs at[4];
    transform_back(y, &scratch.m[row * NR + span.offset], M_PLANE);
    UNROLL
    for (int i = 0; i < 4; i++) {
        const idx right = (idx)(i % 2) * LANES;
        const bool outside = (HEIGHT % 2 && span.y + i / 2 == HEIGHT) || right >= WIDTH;
        zipped[i] = v_zip(y[i & 2], y[i | 1], i % 2);
        at[i] = (Outputs){
            span.image,     filter,         z,
            span.y + i / 2, span.x + right, outside ? 0 : lanes_below(span.width - right)};
    }
    store_guarded(args, at, zipped);
}

/* The last rows of a patch's pixels. In a tall filter, earlier tasks have read the others. */
#define NEW_ROWS least(TAPS_Y + 1, 4)

/* Memory is idle during the products, so between them a few rows are fetched of the outputs that
 * are about to be written, and of the next task's pixels. */
INLINE void prefetch_outputs(const Args *args, const Spans *spans, idx first_filter, idx z,
                             Range rows) {
    const float unused[LANES] = {0};
    for (idx row = rows.first; row < rows.end; row++)
        for (const Span *span = spans->at; span < spans->at + spans->count; span++)
            for (idx x = span->x; x < span->x + span->width; x += LINE_FLOATS)
                store(PREFETCHING(args), span->image, first_filter + row / 2, z, span->y + row % 2,
                      x, ALL_LANES, unused);
}

INLINE void prefetch_pixels(const Args *args, const Spans *spans, idx z, Range rows) {
    float unused[LANES];
    for (idx row = rows.first; row < rows.end; row++)
        for (const Span *span = spans->at; span < spans->at + spans->count; span++)
            for (idx x = span->x; x < span->x + span->width + TAPS_X - 1; x += LINE_FLOATS)
                load_image(PREFETCHING(args), span->image, row / NEW_ROWS, z,
                           span->y + TAPS_Y - row % NEW_ROWS, x, ALL_LANES, unused);
}

/* A plane of filters is [channel][layer][MR]. */
MICROKERNEL void multiply_run(float *m, bool adds, const float *u, const float *v, idx channels,
                              idx z, Range layers, idx count) {
    Tile tile;
    clear_tile(&tile);
    NO_UNROLL
    for (idx layer = LAYERS > 1 ? layers.first : 0; layer < (LAYERS > 1 ? layers.end : 1);
         layer++) {
        const float *pixels = v + (z + layer) % LAYERS * (channels * NR + LANES);
        const float *weights = u + layer * MR;
        NO_UNROLL
        for (idx k = 0; k < count; k++, pixels += NR, weights += (idx)LAYERS * MR) {
            UNROLL
            for (int i = 0; i < MR; i++)
                add_to_row(&tile, i, v_splat(weights[i]), pixels);
        }
    }
    write_tile(m, NR, adds, &tile);
}

/* Adds up the taps `layers` of output slice z. */
INLINE void multiply_slices(float *m, bool adds, const float *u, const float *v, idx channels,
                            idx z, Range layers) {
    const idx run = blocks_in(run_length(channels * LAYERS), LAYERS);
    NO_UNROLL
    for (idx first = 0; first < channels; first += run)
        multiply_run(m, (BLOCKS > 1 && adds) || first > 0, u + first * LAYERS * MR, v + first * NR,
                     channels, z, layers, least(run, channels - first));
}

INLINE void transform_slice(const Args *args, float *v, Block block, const Spans *spans, idx z) {
    for (idx channel = 0; channel < SLICE_CHANNELS; channel++)
        for (int i = 0; i < spans->count; i++)
            transform_span(args, v + z % LAYERS * V_SLICE, block, spans->at[i], channel, z);
}

/* Slices outside FIRST_SLICE to END_SLICE are zeros that may be left out. */
INLINE void run_slice(const Args *args, Scratch scratch, const Spans *spans, const Spans *coming,
                      idx z, bool continues) {
    const Range layers = {LAYERS > 1 && FIRST_SLICE > z ? FIRST_SLICE - z : 0,
                          LAYERS > 1 ? least(LAYERS, END_SLICE - z) : 1};
    const idx strips = blocks_in(FILTERS, MC);
    idx step = 0;
    NO_UNROLL
    for (idx block = 0; block < BLOCKS; block++) {
        float *const v = scratch.v + block * V_BLOCK;
        NO_UNROLL
        for (idx layer = layers.first; layer < layers.end; layer++)
            if (!continues || layer == LAYERS - 1)
                transform_slice(args, v, block_at(block), spans, z + layer);
        for (idx strip = 0; strip < strips; strip++) {
            const Range filters = block_of(strip, MC, FILTERS);
            for (int plane = 0; plane < PLANES; plane++, step++) {
                if (PREFETCH) {
                    prefetch_pixels(
                        args, coming, LAYERS > 1 ? z + LAYERS : 0,
                        part_of(step, BLOCKS * strips * PLANES, NEW_ROWS * SLICE_CHANNELS));
                    prefetch_outputs(
                        args, spans, filters.first, z,
                        part_of(block * PLANES + plane, BLOCKS * PLANES, 2 * range_size(filters)));
                }
                if (!has_plane(block_at(block), plane))
                    continue;
                for (idx row = 0; row < range_size(filters); row += MR)
                    multiply_slices(&scratch.m[plane * M_PLANE + row * NR], block > 0,
                                    filter_plane(args, block, (filters.first + row) / MR, plane),
                                    &v[plane * V_PLANE], SLICE_CHANNELS, z, layers);
            }
            for (idx filter = filters.first; block + 1 == BLOCKS && filter < filters.end; filter++)
                for (int i = 0; i < spans->count; i++)
                    finish_span(args, scratch, spans->at[i], filter, z, filter - filters.first);
        }
    }
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    prepare_filters(args, team);
    const Scratch scratch = own_scratch(args, team);
    clear(scratch.v, ((BLOCKS - 1) * V_BLOCK + PLANES * V_PLANE) * sizeof(float));
    const idx stacks = blocks_in(SLICES, TASK_SLICES);
    FOR_CLAIMED (task, team, blocks_in(PATCHES, NR) * stacks, TASKS_PER_CLAIM) {
        Spans spans, next;
        find_spans(args, &spans, task / stacks);
        find_spans(args, &next, task / stacks + 1);
        const Range slices = block_of(task % stacks, TASK_SLICES, SLICES);
        for (idx z = slices.first; z < slices.end; z++)
            run_slice(args, scratch, &spans, LAYERS > 1 ? &spans : &next, z, z > slices.first);
    }
}
