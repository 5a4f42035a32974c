#include "cpu/schedule.h"

#include "ir/view.h"

enum {
    WIDEST_STRIP = 1024,
    LANE_COST = 4, /* Of one write that is made alone, in operations on vectors. */
};

void cpu_schedule_scatter(Scheduler *s) {
    const Node *scatter = s->kernel->work;
    Node *values = scatter->args[SCATTER_VALUES], *index = scatter->args[SCATTER_PLACES];
    const int last = scatter->shape.rank - 1;
    const Axes others = axes_range(0, last), all_writes = axes_range(last, values->shape.rank);
    const int64_t places = scatter->shape.dim[last];

    Runs across = best_runs(s, values, true, others);
    Runs writes = runs_in_order(s, values, all_writes);
    bool shared = true;
    for (int i = 0; i < across.inner.count; i++)
        shared &= !node_varies_along(index, across.inner.axis[i]);
    const double singly = (double)node_elements(values) * (LANE_COST + load_cost(s, index));
    const double cost_across =
        across.cost + runs_in_order(s, NULL, across.inner).cost + (shared ? 0 : singly);
    const bool along =
        !last || writes.cost + runs_in_order(s, NULL, AXES(last)).cost + singly < cost_across;
    if (along) {
        across = (Runs){others, .length = 1};
        writes = runs_in_order(s, index, writes.inner);
        writes.outer = axes_without(all_writes, writes.inner);
        shared = false;
    }
    const int64_t rows = axes_extent(across.outer, &scatter->shape);
    choose_threads(s, (double)node_elements(values) * (shared ? 1.0 / s->lanes : LANE_COST) +
                          (double)node_elements(scatter) / s->lanes * store_cost(s));

    /* Each block of places goes through all the writes, which is cheap only for a whole strip. */
    const int64_t cached = s->target->l2_bytes / 4 / dtype_size(scatter->dtype);
    const int64_t write_count = axes_extent(all_writes, &values->shape);
    const int64_t widest = shared ? WIDEST_STRIP : min_of(WIDEST_STRIP, cached / places);
    const int64_t strip = along ? 1 : even_block(across.length, widest, s->lanes);
    int64_t block = places;
    if (shared)
        block = even_block(
            places,
            min_of(max_of(cached, 16 * write_count) / strip, ceil_div(places * rows, s->threads)),
            1);

    SIZES(s, {"ROWS", rows}, {"COLUMNS", across.length}, {"PLACES", places},
          {"RUNS", write_count / writes.length}, {"RUN", writes.length}, {"BLOCK", block},
          {"STRIP", strip});
    CONSTANTS(s, {"ALONG_WRITES", along}, {"COLUMNS_SHARE_PLACES", shared});
    s->threads =
        (int)min_of(s->threads, rows * ceil_div(across.length, strip) * ceil_div(places, block));
    add_sized_scratch(s, (block * strip + s->lanes) * dtype_size(scatter->dtype), s->threads);
    emit_reducer(s->emitter, scatter);
    const Frame read = {{{"row", across.outer},
                         {"column", across.inner},
                         {"run", writes.outer},
                         {"at", writes.inner}},
                        along ? 3 : 1,
                        s->lanes};
    emit_load_hook(s->emitter, "load_value", values, &read);
    emit_load_hook(s->emitter, "load_place", index, &read);
    const Frame stored = {{{"row", across.outer}, {"column", across.inner}, {"place", AXES(last)}},
                          along ? 2 : 1,
                          s->lanes};
    emit_store_hook(s->emitter, "store", &stored);
    add_launch(s, along ? "scatter, along writes" : "scatter, across columns", "scatter.c",
               along || across.length % LINE_FLOATS ? 0 : across.length);
}
