/* Pointwise work: see kernels/map.cu. */
#include "base/integers.h"
#include "cuda/schedule.h"

/* Hook calls for each thread of a large map. A plain stream was 7% faster on an H100 with 32 bytes
 * to a thread than with 16. Windows and transposes have enough loads in flight as it is. */
static int count_items(const Kernel *kernel, int lanes, bool transposes) {
    enum { ELEMENTS_PER_THREAD = 4 };
    if (lanes < ELEMENTS_PER_THREAD || transposes || kernel->root->kind == NODE_REDUCE)
        return ELEMENTS_PER_THREAD / lanes;
    return kernel->stores.count && dtype_size(kernel->stores.items[0].node->dtype) <= 2 ? 4 : 2;
}

void schedule_map(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    enum { MAP_THREADS = 256, TALL = 32 };
    Emitter *emitter = emitter_start(schedule, kernel);
    const Shape *shape = &kernel->root->shape;
    const Axes all = axes_range(0, shape->rank);
    const Axes columns = best_lane_axes(emitter, NULL, true, all);
    const LaneFit fit = lane_fit(emitter, NULL, columns);
    Axes across = {0};
    if (fit.contiguous_axis >= 0 && shape->dim[fit.contiguous_axis] >= TALL / 2)
        across = AXES(fit.contiguous_axis);
    const Axes rows = axes_without(all, axes_joined(across, columns));
    const int lanes = across.count ? 4 : fit.width;
    const int tall = across.count ? TALL : 1, wide = across.count ? MAP_THREADS / TALL : 1;
    const int64_t runs = axes_extent(rows, shape) * round_up(axes_extent(across, shape), tall) *
                         round_up(ceil_div(axes_extent(columns, shape), lanes), wide);
    const bool fills_gpu = sizes_vary(schedule) || runs > 2048 * (int64_t)gpu->multiprocessors;
    const int items =
        tuned(gpu, "map_items", fills_gpu ? count_items(kernel, lanes, across.count) : 1);

    reserve_index(emitter, runs * lanes);
    emit_size(emitter, "ROWS", axes_extent(rows, shape));
    emit_size(emitter, "ACROSS", axes_extent(across, shape));
    emit_size(emitter, "COLUMNS", axes_extent(columns, shape));
    emit_constant(emitter, "TRANSPOSING", across.count);
    emit_constant(emitter, "LANES", lanes);
    emit_constant(emitter, "ITEMS", items);
    emit_store_hook(emitter, "store",
                    &(Frame){{{"row", rows}, {"across", across}, {"column", columns}},
                             .along = 2,
                             .lanes = lanes});
    finish_launch(gpu, emitter, across.count ? "map, transposing" : "map", "map.cu",
                  (Grid){ceil_div(runs, (int64_t)MAP_THREADS * items), MAP_THREADS});
}
