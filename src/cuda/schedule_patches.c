/* Tiles for kernels/contract_patch.cu. There are many ways to cut a convolution, so this tries them
 * all against a rough count of one multiprocessor's cycles. */
#include "base/integers.h"
#include "cuda/geometry.h"

enum {
    MOST_TAPS = 49,             /* They are unrolled. */
    MOST_IN_FLIGHT = 64,        /* Registers of a thread's share of a patch. */
    LONGEST_CHAIN = 128,        /* Truncating additions that a float32 sum can bear. */
    SMALLEST_PRODUCT = 1 << 29, /* Multiplications. Below this, one launch is better than two. */
};

typedef struct Tiling {
    Geometry geometry;
    int filters, fragments, steps, images, box[2];
    bool keeps_filters, restarts;
    int resident;
    int64_t shared_bytes, boxes;
    double cycles;
} Tiling;

static int64_t patch_extent(const Tiling *tiling, int side) {
    const Geometry *geometry = &tiling->geometry;
    return (tiling->box[side] - 1) * geometry->sliding[side].stride +
           (geometry->taps[side] - 1) * geometry->sliding[side].dilation + 1;
}

static int64_t count_boxes(const Tiling *tiling) {
    const Geometry *geometry = &tiling->geometry;
    return ceil_div(geometry->image_count, tiling->images) *
           ceil_div(geometry->extent[0], tiling->box[0]) *
           ceil_div(geometry->extent[1], tiling->box[1]);
}

static double larger(double a, double b) {
    return a > b ? a : b;
}

/* Fills in what follows from a tiling's sizes. False if it does not fit. */
static bool assess(const Matmul *matmul, Tiling *tiling) {
    const Gpu *gpu = matmul->gpu;
    const Geometry *geometry = &tiling->geometry;
    const int groups = 2 * tiling->steps, products = matmul->format == FORMAT_BF16X6 ? 6 : 1;
    const int64_t taps = geometry->taps[0] * geometry->taps[1];
    const int64_t slabs = ceil_div(geometry->k_length, (int64_t)groups * group_k(matmul));
    const int64_t rows = tiling->images * patch_extent(tiling, 0);
    const int64_t pixels = rows * patch_extent(tiling, 1);
    const int64_t in_flight =
        group_k(matmul) * (geometry->along_k ? ceil_div(pixels * groups, WARPGROUP)
                                             : ceil_div(pixels, WARPGROUP) * groups);
    const int64_t turns = taps * tiling->steps;
    tiling->restarts = products > 1 && slabs * turns * products > LONGEST_CHAIN;
    /* Sizes that are arguments take registers of their own. */
    const bool has_sizes = matmul->schedule->plan->graph->sizes_vary && !matmul->on_wgmma;
    const int64_t registers =
        16LL * has_sizes +
        (int64_t)tiling->fragments *
            (tiling->filters / 2 * (1 + tiling->restarts) + group_bytes(matmul) / 2 + 2) +
        in_flight * 3 / 2 + (geometry->turned ? 48 : 64) + (is_half(matmul->format) ? 16 : 0);
    if (in_flight > MOST_IN_FLIGHT || registers > 255 || turns > MOST_TAPS)
        return false;

    const int64_t slots = rows * round_up(patch_extent(tiling, 1), geometry->sliding[1].stride) | 1;
    const int64_t turntable = geometry->turned ? turntable_bytes(min_of(tiling->filters, 32)) : 0;
    const int64_t patch_bytes = 2 * max_of(slots * groups * group_bytes(matmul), turntable);
    const int64_t slab_bytes = taps * groups * tiling->filters * group_bytes(matmul);
    /* mma.sync holds fragments of the filters too. */
    const int64_t padded = min_of(registers + (matmul->on_wgmma ? 0 : 16), 255);
    const int64_t by_registers = min_of(512 / round_up(padded, 8), 4);
    const int64_t share = (gpu->shared_bytes + 1024) / by_registers - 1024;
    tiling->keeps_filters = slabs <= 2 || patch_bytes + slabs * slab_bytes <= share;
    tiling->shared_bytes = patch_bytes + (tiling->keeps_filters ? slabs : 2) * slab_bytes;
    tiling->resident =
        (int)min_of(by_registers, (gpu->shared_bytes + 1024) / (tiling->shared_bytes + 1024));
    if (tiling->resident == 0)
        return false;

    /* Fitted to an H100, on which these costs mostly add up rather than overlap. */
    const double per_mma = tiling->filters / (matmul->on_wgmma ? 2.0 : 1.25);
    const double reading = group_bytes(matmul) + products * tiling->filters / 4.0;
    const double multiplying =
        (double)(turns * tiling->fragments) * larger(products * per_mma, reading);
    const double segment = geometry->along_k ? 1 : 1 + 4.0 / (double)patch_extent(tiling, 1);
    const double fetching = (double)in_flight * (geometry->k_lanes == 4 ? 28 : 40) * segment +
                            (tiling->keeps_filters ? 0 : (double)slab_bytes / 100);
    const double storing = tiling->fragments * tiling->filters * 20.0 * (1 + 16.0 / tiling->box[1]);
    const double per_tile = (double)slabs * (0.9 * multiplying + fetching + 100) + storing;
    tiling->boxes = count_boxes(tiling);
    const int64_t tiles =
        matmul->batch * tiling->boxes * ceil_div(geometry->filters, tiling->filters);
    const int64_t each = ceil_div(tiles, gpu->multiprocessors);
    const int64_t together = min_of(tiling->resident, each);
    tiling->cycles = (double)each * per_tile * (together == 1 ? 1.6 : together == 2 ? 1 : 0.93);
    return true;
}

static bool allowed(const Gpu *gpu, const char *name, int value) {
    return tuned(gpu, name, value) == value;
}

static void try_boxes(const Matmul *matmul, Tiling tiling, Tiling *best) {
    const Geometry *geometry = &tiling.geometry;
    const int places = 64 * tiling.fragments;
    const int64_t width = geometry->extent[1], height = geometry->extent[0];
    for (int widest = places; widest >= 8; widest /= 2) {
        /* As wide as divides the row evenly into the same number of boxes, then likewise tall. */
        tiling.box[1] = (int)round_up(ceil_div(width, ceil_div(width, widest)), 2);
        tiling.box[0] = (int)ceil_div(height, ceil_div(height, places / tiling.box[1]));
        tiling.images =
            (int)min_of(geometry->image_count, places / (tiling.box[0] * tiling.box[1]));
        if (allowed(matmul->gpu, "patch_width", widest) && assess(matmul, &tiling) &&
            (!best->resident || tiling.cycles < best->cycles))
            *best = tiling;
    }
}

static void try_tilings(const Matmul *matmul, const Geometry *geometry, Tiling *best) {
    static const int widths[] = {128, 96, 64, 32, 16};
    const Gpu *gpu = matmul->gpu;
    for (int i = 0; i < COUNT_OF(widths); i++)
        for (int fragments = 4; fragments >= 1; fragments /= 2)
            for (int steps = 4; steps >= 1; steps /= 2)
                if (allowed(gpu, "patch_filters", widths[i]) &&
                    allowed(gpu, "patch_fragments", fragments) &&
                    allowed(gpu, "patch_steps", steps))
                    try_boxes(matmul, (Tiling){*geometry, widths[i], fragments, steps}, best);
}

static void launch(const Matmul *matmul, const Tiling *tiling) {
    const Gpu *gpu = matmul->gpu;
    const Geometry *geometry = &tiling->geometry;
    const Product *product = &geometry->product;
    const int packed = pack_operand(
        matmul, (Packing){product->b, product->n,
                          axes_joined(geometry->sliding[0].tap, geometry->sliding[1].tap),
                          geometry->k, tiling->filters, 2 * tiling->steps,
                          product->b == matmul->product.b ? matmul->b_along_k : matmul->a_along_k});

    /* Persistent blocks, unless so few boxes would fall to each that they come out uneven. */
    const int64_t kinds = matmul->batch * ceil_div(geometry->filters, tiling->filters);
    const int64_t room = (int64_t)tiling->resident * gpu->multiprocessors;
    const int64_t workers =
        room / kinds * kinds >= room - room / 16
            ? min_of(room / kinds, tiling->boxes)
            : ceil_div(tiling->boxes, max_of(1, tiling->boxes * kinds / (16 * room)));

    Emitter *emitter = emitter_start(matmul->schedule, matmul->kernel);
    reserve_index(emitter, (tiling->boxes + workers) * tiling->images);
    const Constant constants[] = {
        {"FORMAT", matmul->format},
        {"ON_WGMMA", matmul->on_wgmma},
        {"TILE_IMAGES", tiling->images},
        {"TILE_Y", tiling->box[0]},
        {"TILE_X", tiling->box[1]},
        {"TILE_FILTERS", tiling->filters},
        {"FRAGMENTS", tiling->fragments},
        {"STEPS", tiling->steps},
        {"K_LANES", geometry->k_lanes},
        {"TURNED", geometry->turned},
        {"PAIRED", geometry->paired},
        {"ALONG_K", geometry->along_k},
        {"KEEPS_FILTERS", tiling->keeps_filters},
        {"RESTARTS", tiling->restarts},
        {"RESIDENT_BLOCKS", tiling->resident},
    };
    emit_each(emit_constant, emitter, constants, COUNT_OF(constants));
    emit_argument(emitter, "WORKERS", workers);
    emit_prepared(emitter, "PACKED", packed);

    emit_geometry(emitter, geometry, geometry->k_lanes,
                  geometry->turned && !geometry->paired ? 4 : 2);
    const char *variant = formatted(
        matmul->schedule->plan->arena,
        "contract by patches, %s on %s: %d filters, %dx%dx%d positions, %dx%d taps of %d k, %d "
        "resident",
        format_name(matmul), matmul->on_wgmma ? "wgmma" : "mma.sync", tiling->filters,
        tiling->images, tiling->box[0], tiling->box[1], (int)geometry->taps[0],
        (int)geometry->taps[1], 2 * tiling->steps * group_k(matmul), tiling->resident);
    finish_launch(gpu, emitter, variant, "contract_patch.cu",
                  (Grid){kinds * workers, WARPGROUP, tiling->shared_bytes});
}

/* What tiles are chosen for when sizes vary: a large batch, and a long sequence. In a convolution
 * along one axis the batch is y. */
static Geometry typical(Geometry geometry) {
    enum { LARGE_BATCH = 256, LONG_SEQUENCE = 4096, SHORT_SEQUENCE = 64 };
    if (geometry.images.count) {
        geometry.image_count = LARGE_BATCH;
    } else if (!geometry.sliding[0].tap.count && geometry.sliding[1].tap.count) {
        geometry.extent[0] = geometry.y.count ? LARGE_BATCH : 1;
        geometry.extent[1] = geometry.extent[1] > SHORT_SEQUENCE ? LONG_SEQUENCE : SHORT_SEQUENCE;
    }
    return geometry;
}

bool schedule_patches(const Matmul *matmul, bool even_if_small) {
    const bool is_convolution = has_windows(matmul), vary = sizes_vary(matmul->schedule);
    if (vary && !is_convolution && !even_if_small)
        return false;
    Tiling best = {0};
    for (int sides = 2; sides >= 0; sides--) {
        Geometry geometry;
        if (!allowed(matmul->gpu, "patch_sides", sides + 1) ||
            !find_geometry(matmul, sides, &geometry) || (vary && best.resident))
            continue;
        const Geometry assumed = vary ? typical(geometry) : geometry;
        try_tilings(matmul, &assumed, &best);
        if (vary)
            best.geometry = geometry;
    }
    if (!best.resident || (!even_if_small && !is_convolution && best.geometry.filters <= 32))
        return false;
    best.boxes = count_boxes(&best);
    const int64_t tiles =
        matmul->batch * best.boxes * ceil_div(best.geometry.filters, best.filters);
    const bool is_large = matmul->batch * matmul->m * matmul->n * matmul->k >= SMALLEST_PRODUCT;
    if (!even_if_small && (tiles < (is_convolution ? 1 : 3) * matmul->gpu->multiprocessors / 2 ||
                           !(is_convolution || is_large)))
        return false;
    launch(matmul, &best);
    return true;
}
