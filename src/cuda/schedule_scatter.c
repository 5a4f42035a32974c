#include "base/integers.h"
#include "cuda/schedule.h"

enum { SCATTER_THREADS = 128, THREADS_PER_MULTIPROCESSOR = 1024 };

void schedule_scatter(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    const Node *scatter = kernel->root;
    Node *values = scatter->args[SCATTER_VALUES];
    const int last = scatter->shape.rank - 1;
    const Axes columns = axes_range(0, last), writes = axes_range(last, values->shape.rank);
    const int64_t width = axes_extent(columns, &scatter->shape), places = scatter->shape.dim[last];
    const int64_t block = ceil_div(
        places, ceil_div((int64_t)gpu->multiprocessors * THREADS_PER_MULTIPROCESSOR, width));

    Emitter *emitter = emitter_start(schedule, kernel);
    reserve_index(emitter, node_elements(values) + 2 * node_elements(scatter) + SCATTER_THREADS);
    emit_size(emitter, "COLUMNS", width);
    emit_size(emitter, "WRITES", axes_extent(writes, &values->shape));
    emit_size(emitter, "PLACES", places);
    emit_argument(emitter, "BLOCK", block);
    emit_reducer(emitter, scatter);
    emit_scratch(
        emitter, "TOTALS",
        plan_add_buffer(schedule->plan, node_elements(scatter) * dtype_size(scatter->dtype)));
    const Frame read = {{{"column", columns}, {"write", writes}}, .lanes = 1};
    emit_load_hook(emitter, "load_value", values, &read);
    emit_load_hook(emitter, "load_place", scatter->args[SCATTER_PLACES], &read);
    emit_store_hook(emitter, "store",
                    &(Frame){{{"column", columns}, {"place", AXES(last)}}, .lanes = 1});
    finish_launch(
        gpu, emitter, "scatter", "scatter.cu",
        (Grid){ceil_div(width * ceil_div(places, block), SCATTER_THREADS), SCATTER_THREADS});
}
