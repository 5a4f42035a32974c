#include "cuda/schedule.h"

#include "base/integers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

int tuned(const Gpu *gpu, const char *name, int64_t usual) {
    const size_t length = strlen(name);
    for (const char *entry = gpu->tuning; entry; entry = strchr(entry, ',')) {
        entry += *entry == ',';
        if (strncmp(entry, name, length) != 0 || entry[length] != '=')
            continue;
        char *end;
        const long value = strtol(entry + length + 1, &end, 10);
        if (value < 1 || value > 1 << 20 || (*end && *end != ','))
            fail(BALUN_INVALID, "BALUN_CUDA_TUNE gives %s something other than a positive number",
                 name);
        return (int)value;
    }
    return (int)usual;
}

void emit_constants(Emitter *emitter, const Constant *constants, int count) {
    for (int i = 0; i < count; i++)
        emit_constant(emitter, constants[i].name, constants[i].value);
}

int64_t size_class(int64_t count) {
    int64_t power = 1;
    while (power < count)
        power *= 4;
    return power;
}

enum { NO_PARTIALS = -1 };

int add_partials(Schedule *schedule, int64_t splits, int64_t bytes) {
    if (splits > 1)
        return plan_add_buffer(schedule->plan, splits * bytes);
    return sizes_vary(schedule) ? plan_add_buffer(schedule->plan, 1) : NO_PARTIALS;
}

void emit_partials(Emitter *emitter, int partials) {
    if (partials == NO_PARTIALS)
        emit_constant(emitter, "PARTIALS", 0);
    else
        emit_scratch(emitter, "PARTIALS", partials);
}

void reserve_index(Emitter *emitter, int64_t count) {
    emitter->largest_index = max_of(emitter->largest_index, count);
}

void finish_launch(const Gpu *gpu, Emitter *emitter, const char *variant, const char *file,
                   Grid grid) {
    if (grid.blocks > INT32_MAX)
        fail(BALUN_UNSUPPORTED, "a kernel would need %" PRId64 " blocks", grid.blocks);
    REQUIRE(grid.blocks > 0 && grid.shared_bytes <= gpu->shared_bytes);
    emit_constant(emitter, "HOPPER", gpu->hopper);
    emit_constant(emitter, "THREADS", grid.threads);
    emit_constant(emitter, "SHARED_BYTES", grid.shared_bytes);
    emit_constant(emitter, "CLUSTER", max_of(grid.cluster, 1));
    Launch *launch =
        emitter_finish(emitter, variant, "cuda/kernels/prelude.cuh",
                       formatted(emitter->schedule->plan->arena, "cuda/kernels/%s", file));
    launch->geometry[BLOCKS] = grid.blocks;
    launch->geometry[THREADS] = grid.threads;
    launch->geometry[SHARED_BYTES] = grid.shared_bytes;
}

/* Hook calls for each thread of a large map. A plain stream was 7% faster on an H100 with 32 bytes
 * to a thread than with 16. Windows and transposes have enough loads in flight as it is. */
static int count_items(const Kernel *kernel, int lanes, bool transposes) {
    enum { ELEMENTS_PER_THREAD = 4 };
    if (lanes < ELEMENTS_PER_THREAD || transposes || kernel->root->kind == NODE_REDUCE)
        return ELEMENTS_PER_THREAD / lanes;
    return kernel->stores.count && dtype_size(kernel->stores.items[0].node->dtype) <= 2 ? 4 : 2;
}

static void schedule_map(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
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

void cuda_schedule(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    switch (kernel->family) {
    case FAMILY_MAP: schedule_map(gpu, schedule, kernel); break;
    case FAMILY_REDUCE: schedule_reduce(gpu, schedule, kernel); break;
    case FAMILY_PASSES: schedule_passes(gpu, schedule, kernel); break;
    case FAMILY_SCATTER: schedule_scatter(gpu, schedule, kernel); break;
    case FAMILY_SCAN: schedule_scan(gpu, schedule, kernel); break;
    case FAMILY_CONTRACT: schedule_contract(gpu, schedule, kernel); break;
    case FAMILY_ATTENTION: schedule_attention(gpu, schedule, kernel); break;
    case FAMILY_LOOP: schedule_loop(gpu, schedule, kernel); break;
    }
}
