/* Winograd's convolution for images that lie along their rows (NCHW). Lanes run along the patches,
 * which are numbered through rows and images. The team transforms the filters. Then a task
 * transforms NR patches, and for each MC filters forms the planes and transforms them back. With
 * several blocks of taps, MC covers all the filters. */
#include "cpu/kernels/winograd.h"

#define V_PLANE ((idx)CHANNELS * NR + LANES)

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
INLINE void load_pixels(const Args *args, idx image, idx channel, idx y, idx x, idx width,
                        vf even_and_odd[2]) {
    vf low, high = v_splat(0);
    load_image(args, image, channel, y, x, lanes_below(width), (float *)&low);
    if (WIDTH + 1 > LANES)
        load_image(args, image, channel, y, x + LANES, lanes_below(width - LANES), (float *)&high);
    even_and_odd[0] = v_unzip(low, high, 0);
    even_and_odd[1] = v_unzip(low, high, 1);
}

INLINE void transform_span(const Args *args, Scratch scratch, Block block, Span span, idx channel) {
    vf pixels[PLANES] = {0};
    UNROLL_IF_LIGHT
    for (idx row = 0; row < 4; row++) {
        if (row > block.height)
            break;
        /* An odd height's last patch has no fourth row, and no output that needs one. */
        const idx y = block.y + (HEIGHT % 2 ? least(span.y + row, HEIGHT + 1) : span.y + row);
        load_pixels(args, span.image, channel, y, block.x + span.x, span.width + span.width % 2,
                    &pixels[4 * row]);
        if (block.width > 1)
            load_pixels(args, span.image, channel, y, block.x + span.x + 2, span.width,
                        &pixels[4 * row + 2]);
    }
    transform_pixels(block, pixels, &scratch.v[channel * NR + span.offset], V_PLANE);
}

INLINE void finish_span(const Args *args, Scratch scratch, Span span, idx filter, idx row) {
    vf y[4], zipped[4];
    Outputs at[4];
    transform_back(y, &scratch.m[row * NR + span.offset], M_PLANE);
    UNROLL
    for (int i = 0; i < 4; i++) {
        const idx right = (idx)(i % 2) * LANES;
        const bool outside = (HEIGHT % 2 && span.y + i / 2 == HEIGHT) || right >= WIDTH;
        zipped[i] = v_zip(y[i & 2], y[i | 1], i % 2);
        at[i] = (Outputs){span.image, filter, span.y + i / 2, span.x + right,
                          outside ? 0 : lanes_below(span.width - right)};
    }
    store_guarded(args, at, zipped);
}

/* The last rows of a patch's pixels. In a tall filter, earlier tasks have read the others. */
#define NEW_ROWS least(TAPS_Y + 1, 4)

/* Memory is idle during the products, so between them a few rows are fetched of the outputs that
 * are about to be written, and of the next task's pixels. */
INLINE void prefetch_outputs(const Args *args, const Spans *spans, idx first_filter, Range rows) {
    const float unused[LANES] = {0};
    for (idx row = rows.first; row < rows.end; row++)
        for (const Span *span = spans->at; span < spans->at + spans->count; span++)
            for (idx x = span->x; x < span->x + span->width; x += LINE_FLOATS)
                store(PREFETCHING(args), span->image, first_filter + row / 2, span->y + row % 2, x,
                      ALL_LANES, unused);
}

INLINE void prefetch_pixels(const Args *args, const Spans *spans, Range rows) {
    float unused[LANES];
    for (idx row = rows.first; row < rows.end; row++)
        for (const Span *span = spans->at; span < spans->at + spans->count; span++)
            for (idx x = span->x; x < span->x + span->width + TAPS_X - 1; x += LINE_FLOATS)
                load_image(PREFETCHING(args), span->image, row / NEW_ROWS,
                           span->y + TAPS_Y - row % NEW_ROWS, x, ALL_LANES, unused);
}

INLINE void run_task(const Args *args, Scratch scratch, idx task) {
    Spans spans, coming;
    find_spans(args, &spans, task);
    find_spans(args, &coming, task + 1);
    const idx strips = blocks_in(FILTERS, MC), steps = BLOCKS * strips * PLANES;
    idx step = 0;
    NO_UNROLL
    for (idx block = 0; block < BLOCKS; block++) {
        for (idx channel = 0; channel < CHANNELS; channel++)
            for (int i = 0; i < spans.count; i++)
                transform_span(args, scratch, block_at(block), spans.at[i], channel);
        for (idx strip = 0; strip < strips; strip++) {
            const Range filters = block_of(strip, MC, FILTERS);
            for (int plane = 0; plane < PLANES; plane++, step++) {
                if (PREFETCH) {
                    prefetch_pixels(args, &coming, part_of(step, steps, NEW_ROWS * CHANNELS));
                    prefetch_outputs(
                        args, &spans, filters.first,
                        part_of(block * PLANES + plane, BLOCKS * PLANES, 2 * range_size(filters)));
                }
                if (!has_plane(block_at(block), plane))
                    continue;
                for (idx row = 0; row < range_size(filters); row += MR)
                    multiply_planes(&scratch.m[plane * M_PLANE + row * NR], block > 0,
                                    filter_plane(args, block, (filters.first + row) / MR, plane), 1,
                                    MR, &scratch.v[plane * V_PLANE], CHANNELS, 0, 0);
            }
            for (idx filter = filters.first; block + 1 == BLOCKS && filter < filters.end; filter++)
                for (int i = 0; i < spans.count; i++)
                    finish_span(args, scratch, spans.at[i], filter, filter - filters.first);
        }
    }
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    prepare_filters(args, team);
    const Scratch scratch = own_scratch(args, team);
    clear(scratch.v, PLANES * V_PLANE * sizeof(float));
    FOR_CLAIMED (task, team, blocks_in(PATCHES, NR), TASKS_PER_CLAIM)
        run_task(args, scratch, task);
}
