/* Two kinds of convolution with kernels of their own: those whose filters fit in shared memory
 * (convolve_wgmma.cu), and those with very few filters (contract_stencil.cu). */
#include "base/integers.h"
#include "cuda/geometry.h"

enum { STRIP = 64, STRIPS = 2, MOST_CHANNELS = 72, WIDEST_FILTER = 5 };

static Frame four_coordinates(const char *const names[4], const Axes axes[4], int lanes) {
    Frame frame = {.along = 3, .lanes = lanes, .loads_zeros = true};
    for (int i = 0; i < 4; i++)
        frame.coordinate[i] = (Coordinate){names[i], axes[i]};
    return frame;
}

static void emit_hooks(Emitter *emitter, const Convolution *convolution, bool paired) {
    static const char *const pixel[] = {"image", "channel", "y", "x"};
    static const char *const weight[] = {"filter", "channel", "r", "s"};
    const Axes own[] = {AXES(0), AXES(1), AXES(2), AXES(3)};
    const Axes result[] = {convolution->i, convolution->o, convolution->y, convolution->x};
    Frame frame = four_coordinates(pixel, own, 1);
    emit_load_hook(emitter, "load_image", convolution->image, &frame);
    frame = four_coordinates(weight, own, 1);
    emit_load_hook(emitter, "load_filter", convolution->filter, &frame);
    frame = four_coordinates(pixel, result, paired ? 2 : 4);
    frame.along = paired ? 3 : 1;
    emit_store_hook(emitter, "store", &frame);
}

static bool suits(const Convolution *convolution) {
    const int64_t *filter = convolution->filter->shape.dim;
    for (int side = 0; side < 2; side++)
        if (convolution->stride[side] != 1 || convolution->dilation[side] != 1)
            return false;
    return filter[1] <= MOST_CHANNELS && filter[2] == 3 && filter[3] <= WIDEST_FILTER;
}

static int64_t shared_bytes_for(const int64_t *filter, int outputs) {
    const int64_t channels = round_up(filter[1], 8);
    const int64_t stage = channels * (STRIP + filter[3] - 1) * 4 + turntable_bytes(32);
    return STRIPS * (stage + 16) + outputs * channels * 3 * filter[3] * 4;
}

bool schedule_convolution(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    Convolution convolution;
    if (!gpu->hopper || !kernel->root->tf32 ||
        !contraction_as_convolution(schedule->plan->graph, kernel->root, &convolution) ||
        !suits(&convolution))
        return false;
    const int64_t *image = convolution.image->shape.dim, *filter = convolution.filter->shape.dim;
    const int outputs =
        filter[0] > 32 && shared_bytes_for(filter, 64) <= gpu->shared_bytes ? 64 : 32;
    const int64_t groups = ceil_div(filter[0], outputs),
                  shared_bytes = shared_bytes_for(filter, outputs);
    Emitter *emitter = emitter_start(schedule, kernel);
    const LaneFit along_x = lane_fit(emitter, NULL, convolution.x);
    const bool paired = along_x.width > 1;
    if (shared_bytes > gpu->shared_bytes || groups > gpu->multiprocessors ||
        along_x.cost > lane_fit(emitter, NULL, convolution.o).cost)
        return false;

    /* The widest band that wastes little: neither multiprocessors, nor the last band's strips. */
    const int64_t span = round_up(image[3], 2), workers = gpu->multiprocessors / groups;
    const int64_t blocks_across = ceil_div(image[0] * span, (int64_t)STRIP * STRIPS);
    int64_t band = min_of(6, workers);
    while (32 * (workers % band) > workers ||
           32 * (round_up(blocks_across, band) - blocks_across) > blocks_across)
        band--;
    band = min_of(tuned(gpu, "convolve_band", band), workers);
    const int64_t rows = ceil_div(blocks_across, band) * image[2];
    const int64_t gangs = min_of(workers / band, ceil_div(rows - 2, 2));

    reserve_index(emitter, max_of(image[0] * span, rows));
    emit_size(emitter, "IMAGES", image[0]);
    emit_constant(emitter, "K", image[1]);
    emit_constant(emitter, "FORMAT", FORMAT_TF32);
    emit_argument(emitter, "GANGS", gangs);
    emit_constant(emitter, "PAIRED", paired);
    emit_size(emitter, "HEIGHT", image[2]);
    emit_size(emitter, "WIDTH", image[3]);
    emit_constant(emitter, "FILTERS", filter[0]);
    emit_constant(emitter, "TAPS", filter[3]);
    emit_constant(emitter, "TILE_FILTERS", outputs);
    emit_constant(emitter, "STAGES", STRIPS);
    emit_argument(emitter, "BAND", band);
    emit_hooks(emitter, &convolution, paired);
    finish_launch(gpu, emitter, "convolve, TF32 on wgmma", "convolve_wgmma.cu",
                  (Grid){gangs * band * groups, (1 + STRIPS) * WARPGROUP, shared_bytes});
    return true;
}

bool schedule_stencil(const Matmul *matmul) {
    enum { MOST_FILTERS = 3, MOST_TAPS = 128, LONGEST_K = 256, STENCIL_THREADS = 256 };
    Geometry geometry;
    if (min_of(matmul->m, matmul->n) > MOST_FILTERS || !has_windows(matmul) ||
        !(find_geometry(matmul, 2, &geometry) || find_geometry(matmul, 1, &geometry)) ||
        geometry.taps[0] * geometry.taps[1] > MOST_TAPS || geometry.k_length > LONGEST_K ||
        max_of(geometry.sliding[0].stride, geometry.sliding[0].dilation) > 8)
        return false;
    const Product *product = &geometry.product;
    const int64_t height = geometry.extent[0];
    const int most_rows = tuned(matmul->gpu, "stencil_rows",
                                geometry.taps[0] * geometry.sliding[0].stride <= 3 ? 16 : 8);
    const int64_t rows = sizes_vary(matmul->schedule)
                             ? min_of(size_class(height), most_rows)
                             : ceil_div(height, ceil_div(height, most_rows));
    const int64_t threads = matmul->batch * geometry.image_count * geometry.filters *
                            ceil_div(height, rows) * geometry.extent[1];

    Emitter *emitter = emitter_start(matmul->schedule, matmul->kernel);
    reserve_index(emitter, threads);
    emit_constant(emitter, "TF32", matmul->kernel->root->tf32);
    emit_size(emitter, "BATCH", matmul->batch);
    emit_constant(emitter, "ROWS", rows);
    emit_constant(emitter, "BATCH_INNERMOST",
                  matmul->batch > 1 && lane_fit(emitter, NULL, product->batch).cost <
                                           lane_fit(emitter, NULL, geometry.x).cost);
    emit_geometry(emitter, &geometry, 1, 1);
    const Axes taps = axes_joined(geometry.sliding[0].tap, geometry.sliding[1].tap);
    emit_load_hook(
        emitter, "load_filter", product->b,
        &(Frame){
            {{"batch", product->batch}, {"filter", product->n}, {"tap", taps}, {"k", geometry.k}},
            .lanes = 1});
    finish_launch(matmul->gpu, emitter, "contract, as a stencil", "contract_stencil.cu",
                  (Grid){ceil_div(threads, STENCIL_THREADS), STENCIL_THREADS});
    return true;
}
