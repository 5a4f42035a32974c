/* The gradient of a convolution's filters: a few results, each a sum over every pixel.
 *
 *     result[group, filter, channel, r, s] = sum over image, y, x of slope[image, group, filter, y,
 * x] * pixel[image, group, channel, y * STRIDE_Y + r * DILATION_Y, x * STRIDE_X + s * DILATION_X]
 *
 * A task has a block of the results and one of SPLITS shares of the pixels. It stages a piece of an
 * image at a time with the channels innermost, so that the depth of a product is a walk through the
 * patch and no window is ever copied. Lanes run along the filters. In a DEPTHWISE convolution the
 * groups are both the filters and the channels. */
#include "cpu/kernels/microkernel.h"
#include "cpu/kernels/pack.h"

#define TASK_FILTERS (TASK_PANELS * NR)
#define FILTER_BLOCKS blocks_in(FILTERS, TASK_FILTERS)
#define CHANNEL_BLOCKS (DEPTHWISE ? 1 : blocks_in(CHANNELS, TASK_CHANNELS))
#define BLOCKS (GROUPS * CHANNEL_BLOCKS * FILTER_BLOCKS)

/* The patch values that successive sums multiply lie side by side for a RUN: the channels of one
 * tap, or of a whole row of undilated taps. */
#define RUN_TAPS (DILATION_X == 1 && !DEPTHWISE ? TAPS_X : 1)
#define RUN (DEPTHWISE ? 1 : RUN_TAPS * TASK_CHANNELS)
#define RUNS (TAPS_Y * TAPS_X / RUN_TAPS)

#define REACH(count, axis) (((count)-1) * STRIDE_##axis + (TAPS_##axis - 1) * DILATION_##axis + 1)
#define PATCH_PITCH (REACH(BLOCK_WIDTH, X) * TASK_CHANNELS)

typedef float Sums[TASK_PANELS][RUNS][(RUN + MR - 1) / MR * MR][NR];

typedef struct Block {
    idx group;
    Range filters, channels;
} Block;

/* Of one image's slopes. */
typedef struct Area {
    idx image;
    Range y, x;
} Area;

typedef void ImageHook(const Args *args, idx image, idx group, idx y, idx x, idx channel,
                       lanes_t live, float *result);

/* One row of an image, as to[x][channel]. Whole vectors are stored, in such an order that what
 * they spill is overwritten later or lies past the row's end. */
INLINE void stage_row(const Args *args, ImageHook *load, bool along_channels, idx image, idx group,
                      idx y, Range x, Range channels, float *to, idx pitch) {
    if (along_channels) {
        for (idx at = x.first; at < x.end; at++)
            for (idx c = channels.first; c < channels.end; c += LANES) {
                vf values;
                load(args, image, group, y, at, c, lanes_from(c, channels.end), (float *)&values);
                v_store(to + (at - x.first) * pitch + c - channels.first, values);
            }
        return;
    }
    for (idx c = (range_size(channels) - 1) / LANES * LANES; c >= 0; c -= LANES)
        for (idx at = x.first; at < x.end; at += LANES) {
            vf square[LANES] = {0};
            NO_UNROLL
            for (idx i = 0; i < least(LANES, range_size(channels) - c); i++)
                load(args, image, group, y, at, channels.first + c + i, lanes_below(x.end - at),
                     (float *)&square[i]);
            store_transposed(to + (at - x.first) * pitch + c, pitch, least(LANES, x.end - at),
                             square);
        }
}

MICROKERNEL void add_products(float *sums, const float *patch, idx pitch, const float *slopes,
                              idx height, idx width) {
    Tile tile;
    clear_tile(&tile);
    for (idx y = 0; y < height; y++, patch += STRIDE_Y * pitch) {
        const float *pixel = patch;
        for (idx x = 0; x < width; x++, pixel += (idx)STRIDE_X * TASK_CHANNELS, slopes += NR) {
            UNROLL
            for (idx j = 0; j < (DEPTHWISE ? NR_VECTORS : 0); j++)
                tile.sums[0][j] =
                    v_fma(v_load(pixel + j * LANES), v_load(slopes + j * LANES), tile.sums[0][j]);
            UNROLL
            for (int i = 0; i < (DEPTHWISE ? 0 : MR); i++)
                add_to_row(&tile, i, v_splat(pixel[i]), slopes);
        }
    }
    write_tile(sums, NR, true, &tile);
}

INLINE void add_area(const Args *args, Block block, Area area, float *slopes, Sums sums) {
    float *const patch = slopes + BLOCK_HEIGHT * BLOCK_WIDTH * NR;
    const idx height = range_size(area.y), width = range_size(area.x);
    const Range columns = {area.x.first * STRIDE_X, area.x.first * STRIDE_X + REACH(width, X)};
    for (idx y = 0; y < REACH(height, Y); y++)
        stage_row(args, load_pixel, PIXELS_ALONG_CHANNELS, area.image, block.group,
                  area.y.first * STRIDE_Y + y, columns, block.channels, patch + y * PATCH_PITCH,
                  TASK_CHANNELS);
    for (idx panel = 0; panel < blocks_in(range_size(block.filters), NR); panel++) {
        const Range filters = block_of(block.filters.first / NR + panel, NR, FILTERS);
        for (idx y = 0; y < height; y++)
            stage_row(args, load_slope, SLOPES_ALONG_CHANNELS, area.image, block.group,
                      area.y.first + y, area.x, filters, slopes + y * width * NR, NR);
        for (idx run = 0; run < RUNS; run++) {
            const idx r = run * RUN_TAPS / TAPS_X, s = run * RUN_TAPS % TAPS_X;
            const float *const start =
                patch + r * DILATION_Y * PATCH_PITCH + s * DILATION_X * TASK_CHANNELS;
            for (idx at = 0; at < RUN; at += MR)
                add_products(sums[panel][run][at], start + at, PATCH_PITCH, slopes, height, width);
        }
    }
}

INLINE Block block_numbered(idx number) {
    const Range filters = block_of(number % FILTER_BLOCKS, TASK_FILTERS, FILTERS);
    const idx rest = number / FILTER_BLOCKS;
    return (Block){rest / CHANNEL_BLOCKS, filters,
                   DEPTHWISE ? filters : block_of(rest % CHANNEL_BLOCKS, TASK_CHANNELS, CHANNELS)};
}

/* A vector of filters, from the sums of all the splits. */
INLINE void store_filters(const Args *args, Block block, idx filter, const Sums *sums) {
    const idx own = filter - block.filters.first;
    for (idx c = 0; c < (DEPTHWISE ? 1 : range_size(block.channels)); c++)
        for (idx tap = 0; tap < (idx)TAPS_Y * TAPS_X; tap++) {
            vf total = v_splat(0);
            for (idx split = 0; split < SPLITS; split++)
                total += v_load(&sums[split][own / NR][tap / RUN_TAPS]
                                     [tap % RUN_TAPS * TASK_CHANNELS + c][own % NR]);
            store(args, block.group, filter, block.channels.first + c, tap,
                  lanes_from(filter, FILTERS), (float *)&total);
        }
}

INLINE void run(const Args *args, const Team *team) {
    Sums *const sums = SUMS;
    const idx across = blocks_in(WIDTH, BLOCK_WIDTH), down = blocks_in(HEIGHT, BLOCK_HEIGHT);
    clear(OWN_SCRATCH(team), SCRATCH_BYTES);
    FOR_CLAIMED (task, team, BLOCKS * SPLITS, 1) {
        const Range areas = part_of(task % SPLITS, SPLITS, IMAGES * down * across);
        clear(sums[task], sizeof(Sums));
        for (idx i = areas.first; i < areas.end; i++)
            add_area(args, block_numbered(task / SPLITS),
                     (Area){i / across / down, block_of(i / across % down, BLOCK_HEIGHT, HEIGHT),
                            block_of(i % across, BLOCK_WIDTH, WIDTH)},
                     OWN_SCRATCH(team), sums[task]);
    }
    wait_for(team);
    const Range vectors = share_of(team, BLOCKS * TASK_FILTERS / LANES);
    for (idx at = vectors.first * LANES; at < vectors.end * LANES; at += LANES) {
        const Block block = block_numbered(at / TASK_FILTERS);
        const idx filter = block.filters.first + at % TASK_FILTERS;
        if (filter < FILTERS)
            store_filters(args, block, filter, (const Sums *)sums + at / TASK_FILTERS * SPLITS);
    }
}
