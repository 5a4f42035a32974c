#include "cpu/schedule.h"

enum {
    ACCUMULATOR_BYTES_PER_LANE = 32, /* kernels/accumulator.h checks it. */
    PART_VECTORS = 1024,             /* Less than this is not worth a part of its own. */
    SHALLOW_DEPTH = 49,
    STEP_DEPTH = 8,
    STRIP_VECTORS = 64,
    UNROLLED_COST = 160,
    PREFETCH_ELEMENTS = 1024,
    FOLD_VECTORS = 3, /* What merging an output's lanes costs, in vectors read. */
};

/* How many parts to cut `vectors` of work into, when there are only `tasks` such. */
static int64_t parts_wanted(const Scheduler *s, int64_t tasks, int64_t vectors) {
    return max_of(1, min_of(ceil_div(tasks_wanted(s), tasks), vectors / PART_VECTORS));
}

static void reduce_rows(Scheduler *s, Node *x, Axes kept, Runs reduced) {
    const int64_t outputs = axes_extent(kept, &x->shape);
    const int64_t runs = axes_extent(reduced.outer, &x->shape);
    const int64_t parts = parts_wanted(s, outputs, runs * ceil_div(reduced.length, s->lanes));
    const bool split =
        s->graph->sizes_vary ? parts > 1 : ceil_div(outputs, s->lanes) < tasks_wanted(s);
    const bool prefetches = reduced.length >= 8LL * PREFETCH_ELEMENTS && comes_from_memory(s, x);
    SIZES(s, {"OUTPUTS", outputs}, {"RUNS", runs}, {"RUN_LENGTH", reduced.length}, {"PARTS", parts},
          {"PREFETCH", prefetches ? PREFETCH_ELEMENTS : 0});
    CONSTANTS(s, {"SPLIT", split});
    if (split)
        add_sized_scratch(s, outputs * parts * s->lanes * ACCUMULATOR_BYTES_PER_LANE, 1);
    const Frame load = {
        {{"output", kept}, {"run", reduced.outer}, {"at", reduced.inner}}, 2, s->lanes};
    emit_load_hook(s->emitter, "load", x, &load);
    emit_store_hook(s->emitter, "store", &(Frame){{{"row"}, {"output", kept}}, 1, s->lanes});
    add_launch(s, split ? "reduce, along rows, split" : "reduce, along rows", "reduce_rows.c", 0);
}

static void reduce_columns(Scheduler *s, Node *x, Runs kept, Axes reduced) {
    const int64_t rows = axes_extent(kept.outer, &x->shape),
                  depth = axes_extent(reduced, &x->shape);
    /* A single axis may be one whose size varies, where a window's axes are not. */
    const bool shallow = depth <= SHALLOW_DEPTH && (reduced.count > 1 || !s->graph->sizes_vary);
    const int64_t step = shallow ? depth : STEP_DEPTH;
    const int64_t strip = even_block(ceil_div(kept.length, s->lanes), STRIP_VECTORS, 1);
    const int64_t strips = rows * ceil_div(kept.length, strip * s->lanes);
    const int64_t parts = min_of(parts_wanted(s, strips, strip * depth), ceil_div(depth, step));
    SIZES(s, {"ROWS", rows}, {"COLUMNS", kept.length}, {"DEPTH", depth}, {"STRIP", strip},
          {"PREFETCH", step < depth && comes_from_memory(s, x) ? step * ceil_div(16, strip) : 0},
          {"PARTS", parts});
    CONSTANTS(s, {"STEP", step}, {"SPLIT", parts > 1},
              {"LIGHT_HOOK", step * load_cost(s, x) <= UNROLLED_COST});
    if (parts > 1)
        add_sized_scratch(s, strips * parts * strip * s->lanes * ACCUMULATOR_BYTES_PER_LANE, 1);
    Frame frame = {{{"row", kept.outer}, {"column", kept.inner}}, 1, s->lanes};
    emit_store_hook(s->emitter, "store", &frame);
    frame.coordinate[2] = (Coordinate){"depth", reduced};
    emit_load_hook(s->emitter, "load", x, &frame);
    add_launch(s, parts > 1 ? "reduce, down columns, split" : "reduce, down columns",
               "reduce_columns.c", kept.length);
}

void cpu_schedule_reduce(Scheduler *s) {
    if (cpu_schedule_pool(s))
        return;
    const Node *reduce = s->kernel->work;
    Node *x = reduce->args[0];
    const Axes kept = axes_range(0, reduce->shape.rank);
    const Axes reduced = axes_range(reduce->shape.rank, x->shape.rank);
    const bool finds_position = reducer_finds_position(reduce->reducer);
    const Runs along =
        finds_position ? runs_in_order(s, x, reduced) : best_runs(s, x, false, reduced);
    const Runs across = best_runs(s, x, true, kept);
    const double vectors = (double)axes_extent(reduced, &x->shape) / s->lanes;

    choose_threads(s, (double)node_elements(x) / s->lanes * (load_cost(s, x) + 1) +
                          (double)node_elements(reduce) / s->lanes * store_cost(s));
    SIZES(s, {"ELEMENTS_EACH", axes_extent(reduced, &x->shape)});
    CONSTANTS(s, {"FEW_ELEMENTS", axes_extent(reduced, &x->shape) < 1 << 30});
    emit_reducer(s->emitter, reduce);
    emit_condition_hook(s->emitter, s->lanes);
    if (along.cost * (1 + FOLD_VECTORS / (vectors + 1)) < across.cost)
        reduce_rows(s, x, kept, along);
    else
        reduce_columns(s, x, across, runs_axes(along));
}
