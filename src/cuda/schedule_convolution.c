/* Convolutions whose filters fit in shared memory: see kernels/convolve_wgmma.cu. */
#include "base/integers.h"
#include "cuda/matmul.h"

enum { STRIP = 128, PITCH = STRIP + 8, LARGEST_CHUNK = 64, STAGES = 2, WIDEST_FILTER = 5 };

static Frame four_coordinates(const char *const names[4], const Axes axes[4], int lanes) {
    Frame frame = {.along = 3, .lanes = lanes};
    for (int i = 0; i < 4; i++)
        frame.coordinate[i] = (Coordinate){names[i], axes[i]};
    return frame;
}

static void emit_hooks(Emitter *emitter, const Convolution *convolution) {
    static const char *const pixel[] = {"image", "channel", "y", "x"};
    static const char *const weight[] = {"filter", "channel", "r", "s"};
    const Axes own[] = {AXES(0), AXES(1), AXES(2), AXES(3)};
    const Axes result[] = {convolution->i, convolution->o, convolution->y, convolution->x};
    Frame frame = four_coordinates(pixel, own, 1);
    emit_load_hook(emitter, "load_image", convolution->image, &frame);
    frame = four_coordinates(weight, own, 1);
    emit_load_hook(emitter, "load_filter", convolution->filter, &frame);
    frame = four_coordinates(pixel, result, 2);
    emit_store_hook(emitter, "store", &frame);
}

static bool suits(const Convolution *convolution) {
    const int64_t *filter = convolution->filter->shape.dim;
    for (int side = 0; side < 2; side++)
        if (convolution->stride[side] != 1 || convolution->dilation[side] != 1)
            return false;
    /* The consumers take turns for a whole row, so the ring must hold one. */
    return filter[1] <= (int64_t)STAGES * LARGEST_CHUNK && filter[2] == 3 &&
           filter[3] <= WIDEST_FILTER;
}

bool schedule_convolution(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    Convolution convolution;
    if (!gpu->hopper || !kernel->root->tf32 ||
        !contraction_as_convolution(schedule->plan->graph, kernel->root, &convolution) ||
        !suits(&convolution))
        return false;
    const int64_t *image = convolution.image->shape.dim, *filter = convolution.filter->shape.dim;
    const int64_t chunks = ceil_div(filter[1], LARGEST_CHUNK);
    const int64_t chunk = round_up(ceil_div(filter[1], chunks), 8);
    const int64_t ring_bytes = STAGES * (chunk * PITCH * 4 + 16);
    const int64_t bytes_per_filter = chunks * chunk * 3 * filter[3] * 4;
    const bool takes_64 = filter[0] > 32 && ring_bytes + 64 * bytes_per_filter <= gpu->shared_bytes;
    const int outputs = takes_64 ? 64 : 32;
    const int64_t groups = ceil_div(filter[0], outputs);
    const int64_t shared_bytes = ring_bytes + outputs * bytes_per_filter;
    if (shared_bytes > gpu->shared_bytes || groups > gpu->multiprocessors)
        return false;

    /* As many strips to a gang as one image has, if that leaves few multiprocessors over. */
    const int64_t span = round_up(image[3], 2), workers = gpu->multiprocessors / groups;
    int64_t band = min_of(ceil_div(span, STRIP), workers);
    while (workers % band > workers / 32)
        band--;
    band = min_of(tuned(gpu, "convolve_band", band), workers);
    const int64_t rows = ceil_div(image[0] * span, STRIP * band) * image[2];
    const int64_t gangs = min_of(workers / band, ceil_div(rows - 2, 2));

    Emitter *emitter = emitter_start(schedule, kernel);
    reserve_index(emitter, max_of(image[0] * span, rows * chunks));
    emit_constant(emitter, "IMAGES", image[0]);
    emit_constant(emitter, "CHANNELS", image[1]);
    emit_constant(emitter, "HEIGHT", image[2]);
    emit_constant(emitter, "WIDTH", image[3]);
    emit_constant(emitter, "FILTERS", filter[0]);
    emit_constant(emitter, "TAPS", filter[3]);
    emit_constant(emitter, "OUTPUTS", outputs);
    emit_constant(emitter, "CHUNK", chunk);
    emit_constant(emitter, "STAGES", STAGES);
    emit_constant(emitter, "BAND", band);
    emit_hooks(emitter, &convolution);
    finish_launch(gpu, emitter, "convolve, TF32 on wgmma", "convolve_wgmma.cu",
                  (Grid){gangs * band * groups, 3 * WARPGROUP, shared_bytes});
    return true;
}
