/* Tiles for kernels/contract_patch.cu. There are many ways to cut a convolution, so this tries them
 * all against a rough count of one multiprocessor's cycles. */
#include "base/integers.h"
#include "cuda/matmul.h"

enum {
    MOST_TAPS = 49,             /* They are unrolled. */
    MOST_IN_FLIGHT = 64,        /* Registers of a thread's share of a patch. */
    LONGEST_CHAIN = 128,        /* Truncating additions that a float32 sum can bear. */
    SMALLEST_PRODUCT = 1 << 29, /* Multiplications. Below this, one launch is better than two. */
};

/* The contraction with `a` as the pixels, and some choice of the windows that a patch serves. */
typedef struct Geometry {
    Product product;
    Sliding sliding[2]; /* Along y and x. */
    Axes images, y, x, k;
    int64_t image_count, extent[2], taps[2], k_length, filters;
    bool along_k, paired;
} Geometry;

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

static double larger(double a, double b) {
    return a > b ? a : b;
}

/* Fills in what follows from a tiling's sizes. False if it does not fit. */
static bool assess(const Matmul *matmul, Tiling *tiling) {
    const Gpu *gpu = matmul->gpu;
    const Geometry *geometry = &tiling->geometry;
    const int groups = 2 * tiling->steps, products = matmul->tf32 ? 1 : 6;
    const int64_t taps = geometry->taps[0] * geometry->taps[1];
    const int64_t slabs = ceil_div(geometry->k_length, (int64_t)groups * group_k(matmul));
    const int64_t rows = tiling->images * patch_extent(tiling, 0);
    const int64_t pixels = rows * patch_extent(tiling, 1);
    const int64_t in_flight =
        group_k(matmul) * (geometry->along_k ? ceil_div(pixels * groups, WARPGROUP)
                                             : ceil_div(pixels, WARPGROUP) * groups);
    const int64_t turns = taps * tiling->steps;
    tiling->restarts = !matmul->tf32 && slabs * turns * products > LONGEST_CHAIN;
    const int64_t registers = tiling->fragments * (tiling->filters / 2 * (1 + tiling->restarts) +
                                                   group_bytes(matmul) / 2 + 2) +
                              in_flight * 3 / 2 + 64;
    if (in_flight > MOST_IN_FLIGHT || registers > 255 || turns > MOST_TAPS)
        return false;

    const int64_t period = geometry->sliding[1].stride * (geometry->paired ? 2 : 1);
    const int64_t slots = rows * round_up(patch_extent(tiling, 1), period) | 1;
    const int64_t patch_bytes = 2 * slots * groups * group_bytes(matmul);
    const int64_t slab_bytes = taps * groups * tiling->filters * group_bytes(matmul);
    const int64_t by_registers = min_of(512 / round_up(registers, 8), 4);
    const int64_t share = (gpu->shared_bytes + 1024) / by_registers - 1024;
    tiling->keeps_filters = slabs <= 2 || patch_bytes + slabs * slab_bytes <= share;
    tiling->shared_bytes = patch_bytes + (tiling->keeps_filters ? slabs : 2) * slab_bytes;
    tiling->resident =
        (int)min_of(by_registers, (gpu->shared_bytes + 1024) / (tiling->shared_bytes + 1024));
    if (tiling->resident == 0)
        return false;

    /* For one slab. The tensor cores and shared memory work side by side with the fetching, and the
     * more blocks there are, the less one of them waits for itself. */
    const double per_mma = tiling->filters / (gpu->hopper ? 2.0 : 1.25);
    const double reading = group_bytes(matmul) + products * tiling->filters / 4.0;
    const double multiplying =
        (double)(turns * tiling->fragments) * larger(products * per_mma, reading);
    const double segment = geometry->along_k ? 1 : 1 + 8.0 / (double)patch_extent(tiling, 1);
    const double fetching = (double)in_flight * (matmul->tf32 ? 10 : 20) * segment +
                            (tiling->keeps_filters ? 0 : (double)slab_bytes / 56);
    const double storing = tiling->fragments * tiling->filters * 8.0 * (1 + 8.0 / tiling->box[1]);
    const double busy = larger((double)slabs * multiplying, (double)slabs * fetching + storing);
    const double alone = (double)slabs * larger(multiplying + fetching + 200, 900) + storing;
    tiling->boxes = ceil_div(geometry->image_count, tiling->images) *
                    ceil_div(geometry->extent[0], tiling->box[0]) *
                    ceil_div(geometry->extent[1], tiling->box[1]);
    const int64_t tiles =
        matmul->batch * tiling->boxes * ceil_div(geometry->filters, tiling->filters);
    const int64_t each = ceil_div(tiles, gpu->multiprocessors);
    tiling->cycles =
        (double)each * (0.6 * busy + 0.8 * alone / (double)min_of(tiling->resident, each));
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

static Axes last_of(Axes axes) {
    return axes.count ? AXES(axes.axis[axes.count - 1]) : axes;
}

/* With the windows of the last `sides` position axes served from the patch. */
static bool find_geometry(const Matmul *matmul, Product product, bool along_k, int sides,
                          Geometry *geometry) {
    const Emitter *probe = emitter_start(matmul->schedule, matmul->kernel);
    const Shape *shape = &product.a->shape;
    const Sliding none = {.stride = 1, .dilation = 1};
    *geometry = (Geometry){product, {none, none}, .along_k = along_k};
    geometry->x = sides ? last_of(product.m) : best_lane_axes(probe, NULL, true, product.m);
    geometry->y = last_of(axes_without(product.m, geometry->x));
    geometry->images = axes_without(product.m, axes_joined(geometry->y, geometry->x));
    const Axes position[2] = {geometry->y, geometry->x};
    for (int side = 2 - sides; side < 2; side++)
        if (position[side].count)
            geometry->sliding[side] = product_sliding(&product, position[side].axis[0]);
    if (sides && !geometry->sliding[2 - sides].tap.count)
        return false;

    geometry->k =
        axes_without(product.k, axes_joined(geometry->sliding[0].tap, geometry->sliding[1].tap));
    for (int side = 0; side < 2; side++) {
        geometry->extent[side] = axes_extent(position[side], shape);
        geometry->taps[side] = axes_extent(geometry->sliding[side].tap, shape);
    }
    geometry->image_count = axes_extent(geometry->images, shape);
    geometry->k_length = axes_extent(geometry->k, shape);
    geometry->filters = axes_extent(product.n, shape);
    const LaneFit along_x = lane_fit(probe, NULL, geometry->x);
    geometry->paired =
        along_x.width > 1 && along_x.cost <= lane_fit(probe, NULL, last_of(product.n)).cost;
    return true;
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
    reserve_index(emitter, tiling->boxes + workers);
    const struct {
        const char *name;
        int64_t value;
    } constants[] = {
        {"TF32", matmul->tf32},
        {"IMAGES", geometry->image_count},
        {"HEIGHT", geometry->extent[0]},
        {"WIDTH", geometry->extent[1]},
        {"FILTERS", geometry->filters},
        {"K", geometry->k_length},
        {"TAPS_Y", geometry->taps[0]},
        {"TAPS_X", geometry->taps[1]},
        {"STRIDE_Y", geometry->sliding[0].stride},
        {"STRIDE_X", geometry->sliding[1].stride},
        {"DILATION_Y", geometry->sliding[0].dilation},
        {"DILATION_X", geometry->sliding[1].dilation},
        {"TILE_IMAGES", tiling->images},
        {"TILE_Y", tiling->box[0]},
        {"TILE_X", tiling->box[1]},
        {"TILE_FILTERS", tiling->filters},
        {"FRAGMENTS", tiling->fragments},
        {"STEPS", tiling->steps},
        {"PAIRED", geometry->paired},
        {"ALONG_K", geometry->along_k},
        {"KEEPS_FILTERS", tiling->keeps_filters},
        {"RESTARTS", tiling->restarts},
        {"WORKERS", workers},
        {"RESIDENT_BLOCKS", tiling->resident},
    };
    for (int i = 0; i < COUNT_OF(constants); i++)
        emit_constant(emitter, constants[i].name, constants[i].value);
    emit_scratch(emitter, "PACKED", packed);

    Graph *graph = matmul->schedule->plan->graph;
    Node *pixels = without_windows(graph, product->a, geometry->sliding[0]);
    pixels = without_windows(graph, pixels, geometry->sliding[1]);
    Frame frame = {{{"batch", product->batch},
                    {"image", geometry->images},
                    {"y", geometry->y},
                    {"x", geometry->x},
                    {"k", geometry->k}},
                   .along = 4,
                   .lanes = 4};
    emit_load_hook(emitter, "load_pixels", pixels, &frame);
    frame.coordinate[4] = (Coordinate){"filter", product->n};
    frame.along = geometry->paired ? 3 : 4;
    frame.lanes = 2;
    emit_store_hook(emitter, "store", &frame);
    const char *variant = formatted(
        matmul->schedule->plan->arena,
        "contract by patches, %s on %s: %d filters, %dx%dx%d positions, %dx%d taps of %d k, %d "
        "resident",
        matmul->tf32 ? "TF32" : "bf16x6", gpu->hopper ? "wgmma" : "mma.sync", tiling->filters,
        tiling->images, tiling->box[0], tiling->box[1], (int)geometry->taps[0],
        (int)geometry->taps[1], 2 * tiling->steps * group_k(matmul), tiling->resident);
    finish_launch(gpu, emitter, variant, "contract_patch.cu",
                  (Grid){kinds * workers, WARPGROUP, tiling->shared_bytes});
}

static bool has_windows(const Product *product) {
    for (int i = 0; i < product->m.count; i++)
        if (product_sliding(product, product->m.axis[i]).tap.count)
            return true;
    return false;
}

bool schedule_patches(const Matmul *matmul, bool even_if_small) {
    /* The pixels are the operand with windows, or else the larger: the other is packed. */
    const Product transposed = product_transposed(matmul->product);
    const bool is_convolution = has_windows(&matmul->product) || has_windows(&transposed);
    const bool swap = is_convolution ? has_windows(&transposed) : matmul->n > matmul->m;
    if (is_convolution && has_windows(swap ? &matmul->product : &transposed))
        return false;
    Tiling best = {0};
    for (int sides = 2; sides >= 0; sides--) {
        Geometry geometry;
        if (allowed(matmul->gpu, "patch_sides", sides + 1) &&
            find_geometry(matmul, swap ? transposed : matmul->product,
                          swap ? matmul->b_along_k : matmul->a_along_k, sides, &geometry))
            try_tilings(matmul, &geometry, &best);
    }
    if (!best.resident)
        return false;
    const int64_t tiles =
        matmul->batch * best.boxes * ceil_div(best.geometry.filters, best.filters);
    const bool is_large = matmul->batch * matmul->m * matmul->n * matmul->k >= SMALLEST_PRODUCT;
    if (!even_if_small &&
        (tiles < matmul->gpu->multiprocessors / 2 || !(is_convolution || is_large)))
        return false;
    launch(matmul, &best);
    return true;
}
