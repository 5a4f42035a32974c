/* Kernels of several passes, which take their rows one at a time so that they stay in the cache. */
#include "cpu/schedule.h"

enum {
    FOLD_VECTORS = 6, /* What merging a row's lanes and finishing it costs, in vectors read. */
    HOLDING_COST = 8, /* Of a value that is better stored and loaded than made again. */
    STRIP_VECTORS = 64,
    FETCHED_STEP = 4, /* Memory serves few streams well. */
    CACHED_STEP = 32,
    GROUP_ELEMENTS = 2048,
};

typedef struct Passes {
    Axes kept, reduced;
    Runs along, across;
    bool down_columns;
    int64_t rows, length, strip;
    int64_t tasks, task_bytes;
} Passes;

static int passes_cost(const Scheduler *s) {
    Scheduler alone = *s;
    alone.kernel = s->kernel->lead;
    int cost = alone.kernel ? store_cost(&alone) : 0;
    for (int i = 0; i < s->kernel->passes.count; i++) {
        alone.kernel = s->kernel->passes.items[i].kernel;
        const Node *root = alone.kernel->root;
        cost += root->kind == NODE_REDUCE ? node_results(root) * (load_cost(s, root->args[0]) + 2)
                                          : store_cost(&alone);
    }
    return cost;
}

static Passes arrange_passes(Scheduler *s) {
    const Shape *shape = &s->kernel->root->shape;
    Passes p = {.kept = axes_range(0, s->kernel->work->shape.rank)};
    p.reduced = axes_range(p.kept.count, shape->rank);
    p.along = best_runs(s, NULL, true, p.reduced);
    p.across = best_runs(s, NULL, true, p.kept);
    p.rows = p.tasks = axes_extent(p.kept, shape);
    p.length = axes_extent(p.reduced, shape);
    p.task_bytes = 4 * p.length;
    choose_threads(s, (double)shape_elements(shape) / s->lanes * passes_cost(s));

    const double vectors = (double)p.length / s->lanes;
    p.down_columns = p.across.cost <= p.along.cost * (1 + FOLD_VECTORS / (vectors + 1));
    if (p.down_columns) {
        const int64_t rows = p.rows / p.across.length, width = ceil_div(p.across.length, s->lanes);
        const int64_t cached = s->target->l2_bytes / 8 / (p.task_bytes * s->lanes);
        const int64_t shared_out = ceil_div(width, ceil_div(s->threads, rows));
        p.strip =
            even_block(width, min_of(min_of(max_of(cached, 4), shared_out), STRIP_VECTORS), 1);
        p.tasks = rows * ceil_div(width, p.strip);
        p.task_bytes *= p.strip * s->lanes;
    }
    return p;
}

const char *cpu_objection(const void *target, Plan *plan, const Kernel *kernel) {
    Scheduler s = scheduler_start(target, &(Schedule){plan}, kernel);
    const Passes p = arrange_passes(&s);
    /* Twice the second level is about a core's share of the third. */
    if (p.task_bytes > 2 * s.target->l2_bytes)
        return "the rows are too long to stay in the cache";
    if (2 * round_up(p.tasks, s.threads) > 3 * p.tasks && p.task_bytes > s.target->l2_bytes / 8)
        return "the rows are too few to keep the threads busy";
    return NULL;
}

/* Plain sums and extremes each read their own operands, and so keep memory busy throughout. */
static bool only_reads(const Kernel *kernel) {
    for (int i = 0; i < kernel->passes.count; i++) {
        const Node *root = kernel->passes.items[i].kernel->root;
        if (root->kind != NODE_REDUCE || node_is_tuple(root))
            return false;
    }
    return true;
}

static void pass_along_rows(Scheduler *s, const Passes *p) {
    const int64_t segments = p->length / p->along.length;
    const int64_t group = min_of(ceil_div(GROUP_ELEMENTS, p->length), 2LL * s->lanes);
    /* A long row gets only as far as L3, which pays if exponentials leave memory idle meanwhile. */
    const bool prefetches =
        comes_from_memory(s, NULL) && !only_reads(s->kernel) &&
        (p->task_bytes <= s->target->l2_bytes / 4 || s->kernel->work->reducer == REDUCE_EXP_SUM);
    SIZES(s, {"ROWS", p->rows}, {"SEGMENTS", segments}, {"LENGTH", p->along.length},
          {"GROUP", group}, {"PREFETCH", prefetches});
    const Frame frame = {
        {{"row", p->kept}, {"column"}, {"segment", p->along.outer}, {"position", p->along.inner}},
        3,
        s->lanes};
    const int held = emit_sweep_hooks(s->emitter, &frame, (Holding){2, HOLDING_COST});
    add_sized_scratch(s,
                      max_of(4 * group * segments * round_up(p->along.length, s->lanes) * held, 1),
                      s->threads);
    add_launch(s, "passes, along rows", "passes_rows.c", streamed_run(s, p->along.length));
}

/* Even a plain load is held: columns are often a power of two apart, and evict each other. */
static void pass_down_columns(Scheduler *s, const Passes *p) {
    const bool prefetches = comes_from_memory(s, NULL);
    const int64_t step = even_block(p->length, prefetches ? FETCHED_STEP : CACHED_STEP, 1);
    SIZES(s, {"ROWS", p->rows / p->across.length}, {"COLUMNS", p->across.length}, {"SEGMENTS", 1},
          {"LENGTH", p->length}, {"STRIP", p->strip}, {"STEP", step}, {"PREFETCH", prefetches});
    const Frame frame = {{{"row", p->across.outer},
                          {"column", p->across.inner},
                          {"segment"},
                          {"position", runs_axes(p->along)}},
                         1,
                         s->lanes};
    const int held = emit_sweep_hooks(s->emitter, &frame, (Holding){2, 1});
    add_sized_scratch(s, max_of(4 * round_up(p->length, step) * p->strip * s->lanes * held, 1),
                      s->threads);
    add_launch(s, "passes, down columns", "passes_columns.c", streamed_run(s, p->across.length));
}

void cpu_schedule_passes(Scheduler *s) {
    const Passes p = arrange_passes(s);
    s->threads = (int)min_of(s->threads, p.tasks);
    if (p.down_columns)
        pass_down_columns(s, &p);
    else
        pass_along_rows(s, &p);
}
