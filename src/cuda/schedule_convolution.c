/* Convolutions whose filters fit in shared memory: see kernels/convolve_wgmma.cu. */
#include "base/integers.h"
#include "cuda/geometry.h"

enum { STRIP = 64, STRIPS = 2, MOST_CHANNELS = 72, WIDEST_FILTER = 5 };

static Frame four_coordinates(const char *const names[4], const Axes axes[4], int lanes) {
    Frame frame = {.along = 3, .lanes = lanes, .loads_zeros = true};
    for (int i = 0; i < 4; i++)
        frame.coordinate[i] = (Coordinate){names[i], axes[i]};
    return frame;
}

static void emit_hooks(Emitter *emitter, const Geometry *geometry, bool paired) {
    static const char *const pixel[] = {"image", "channel", "y", "x"};
    static const char *const weight[] = {"filter", "channel", "r", "s"};
    const Axes filters = geometry->product.n;
    Frame frame = four_coordinates(
        pixel, (Axes[]){geometry->images, geometry->k, geometry->y, geometry->x}, 1);
    emit_load_hook(emitter, "load_image", pixels_of(emitter->schedule->plan->graph, geometry),
                   &frame);
    frame = four_coordinates(
        weight, (Axes[]){filters, geometry->k, geometry->sliding[0].tap, geometry->sliding[1].tap},
        1);
    emit_load_hook(emitter, "load_filter", geometry->product.b, &frame);
    frame = four_coordinates(pixel, (Axes[]){geometry->images, filters, geometry->y, geometry->x},
                             paired ? 2 : 4);
    frame.along = paired ? 3 : 1;
    emit_store_hook(emitter, "store", &frame);
}

/* A plain convolution along two sides: no groups, phases or third side. */
static bool suits(const Geometry *geometry) {
    for (int side = 0; side < 2; side++)
        if (geometry->sliding[side].stride != 1 || geometry->sliding[side].dilation != 1)
            return false;
    return !geometry->product.batch.count && geometry->product.n.count <= 1 &&
           geometry->images.count <= 1 && geometry->k.count <= 1 &&
           geometry->k_length <= MOST_CHANNELS && geometry->taps[0] == 3 &&
           geometry->taps[1] <= WIDEST_FILTER;
}

static int64_t shared_bytes_for(const Geometry *geometry, int outputs) {
    const int64_t channels = round_up(geometry->k_length, 8), taps = geometry->taps[1];
    const int64_t stage = channels * (STRIP + taps - 1) * 4 + turntable_bytes(32);
    return STRIPS * (stage + 16) + outputs * channels * 3 * taps * 4;
}

bool schedule_convolution(const Matmul *matmul) {
    const Gpu *gpu = matmul->gpu;
    Geometry geometry;
    if (!gpu->hopper || !matmul->kernel->root->tf32 || !find_geometry(matmul, 2, &geometry) ||
        !suits(&geometry))
        return false;
    const int64_t height = geometry.extent[0] + 2,
                  width = geometry.extent[1] + geometry.taps[1] - 1;
    const int outputs =
        geometry.filters > 32 && shared_bytes_for(&geometry, 64) <= gpu->shared_bytes ? 64 : 32;
    const int64_t groups = ceil_div(geometry.filters, outputs),
                  shared_bytes = shared_bytes_for(&geometry, outputs);
    Emitter *emitter = emitter_start(matmul->schedule, matmul->kernel);
    const LaneFit along_x = lane_fit(emitter, NULL, geometry.x);
    const bool paired = along_x.width > 1;
    if (shared_bytes > gpu->shared_bytes || groups > gpu->multiprocessors ||
        along_x.cost > lane_fit(emitter, NULL, geometry.product.n).cost)
        return false;

    /* The widest band that wastes little: neither multiprocessors, nor the last band's strips. */
    const int64_t span = round_up(width, 2), workers = gpu->multiprocessors / groups;
    const int64_t blocks_across = ceil_div(geometry.image_count * span, (int64_t)STRIP * STRIPS);
    int64_t band = min_of(6, workers);
    while (32 * (workers % band) > workers ||
           32 * (round_up(blocks_across, band) - blocks_across) > blocks_across)
        band--;
    band = min_of(tuned(gpu, "convolve_band", band), workers);
    const int64_t rows = ceil_div(blocks_across, band) * height;
    const int64_t gangs = min_of(workers / band, ceil_div(rows - 2, 2));

    reserve_index(emitter, max_of(geometry.image_count * span, rows));
    emit_size(emitter, "IMAGES", geometry.image_count);
    emit_constant(emitter, "K", geometry.k_length);
    emit_constant(emitter, "FORMAT", FORMAT_TF32);
    emit_argument(emitter, "GANGS", gangs);
    emit_constant(emitter, "PAIRED", paired);
    emit_size(emitter, "HEIGHT", height);
    emit_size(emitter, "WIDTH", width);
    emit_constant(emitter, "FILTERS", geometry.filters);
    emit_constant(emitter, "TAPS", geometry.taps[1]);
    emit_constant(emitter, "TILE_FILTERS", outputs);
    emit_constant(emitter, "STAGES", STRIPS);
    emit_argument(emitter, "BAND", band);
    emit_hooks(emitter, &geometry, paired);
    finish_launch(gpu, emitter, "convolve, TF32 on wgmma", "convolve_wgmma.cu",
                  (Grid){gangs * band * groups, (1 + STRIPS) * WARPGROUP, shared_bytes});
    return true;
}
