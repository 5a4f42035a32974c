#include "cpu/schedule.h"

enum {
    CARRY_BYTES_PER_LANE = 32, /* kernels/carry.h checks it. */
    SCAN_COST = 8,
    GROUP_VECTORS = 8,
    GROUPED_COST = 64, /* Heavier hooks would take too long to compile a group at a time. */
    STRIP_VECTORS = 128,
};

static void scan_rows(Scheduler *s, Node *x, Axes others, int axis) {
    const int64_t rows = axes_extent(others, &x->shape), length = x->shape.dim[axis];
    const int64_t chunk = power_of_two_at_least(s->target->l2_bytes) / 16;
    const bool split = 2 * rows <= s->threads && length >= 4 * chunk;
    const bool mirrored = length > 1 && lane_fit(s->emitter, x, AXES(axis)).backward &&
                          lane_fit(s->emitter, NULL, AXES(axis)).backward;
    SIZES(s, {"ROWS", rows}, {"LENGTH", length});
    CONSTANTS(s, {"SPLIT", split}, {"CHUNK", chunk}, {"MIRRORED", mirrored});
    if (split)
        add_sized_scratch(s, 2LL * s->threads * s->lanes * CARRY_BYTES_PER_LANE, 1);
    else
        s->threads = (int)min_of(s->threads, rows);
    const Frame frame = {{{"row", others}, {"at", AXES(axis)}}, 1, s->lanes};
    emit_load_hook(s->emitter, "load", x, &frame);
    emit_store_hook(s->emitter, "store", &frame);
    add_launch(s, split ? "scan, along rows, split" : "scan, along rows", "scan_rows.c", length);
}

static void scan_columns(Scheduler *s, Node *x, Runs others, int axis) {
    const int64_t rows = axes_extent(others.outer, &x->shape);
    const int64_t vectors = ceil_div(others.length, s->lanes);
    /* A few strips must divide evenly among the threads. */
    int64_t strips = ceil_div(vectors, STRIP_VECTORS);
    while (rows * strips < tasks_wanted(s) && rows * strips % s->threads)
        strips++;
    const int64_t strip = round_up(ceil_div(vectors, strips), LINE_FLOATS / s->lanes);
    SIZES(s, {"ROWS", rows}, {"LENGTH", x->shape.dim[axis]}, {"COLUMNS", others.length},
          {"STRIP", strip});
    const Frame frame = {
        {{"row", others.outer}, {"at", AXES(axis)}, {"column", others.inner}}, 2, s->lanes};
    emit_load_hook(s->emitter, "load", x, &frame);
    emit_store_hook(s->emitter, "store", &frame);
    add_launch(s, "scan, down columns", "scan_columns.c",
               others.length % LINE_FLOATS ? 0 : others.length);
}

void cpu_schedule_scan(Scheduler *s) {
    const Node *scan = s->kernel->work;
    Node *x = scan->args[0];
    const Axes others = axes_without(axes_range(0, x->shape.rank), AXES(scan->axis));
    const Runs across = best_runs(s, x, true, others);
    const double cost_across = across.cost + runs_in_order(s, NULL, across.inner).cost;
    const double cost_along =
        runs_in_order(s, x, AXES(scan->axis)).cost + runs_in_order(s, NULL, AXES(scan->axis)).cost;

    const int hook_cost = load_cost(s, x) + store_cost(s);
    choose_threads(s, (double)node_elements(x) / s->lanes * (hook_cost + SCAN_COST));
    CONSTANTS(s, {"GROUP", x->dtype == F32 && hook_cost <= GROUPED_COST ? GROUP_VECTORS : 1});
    SIZES(s, {"PREFETCH", comes_from_memory(s, x)});
    emit_reducer(s->emitter, scan);
    if (cost_along < cost_across)
        scan_rows(s, x, others, scan->axis);
    else
        scan_columns(s, x, across, scan->axis);
}
