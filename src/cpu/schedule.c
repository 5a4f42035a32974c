#include "cpu/schedule.h"

#include <math.h>

enum {
    /* Waking a thread takes about as long as a few thousand operations. */
    OPERATIONS_PER_THREAD = 8192,
    /* Output that is this large would leave the cache before anything read it. */
    STREAMING_BYTES = 16 << 20,
    /* Streaming stores are slow where they fill only part of a cache line. */
    STREAMING_RUN = 256,
    CACHED_ELEMENTS = 2 << 20,
    AHEAD_FLOATS = 1024,
    PAGE_BYTES = 4096,
    COST_LIMIT = 1000,
};

Scheduler scheduler_start(const Target *target, Schedule *schedule, const Kernel *kernel) {
    Emitter *emitter = emitter_start(schedule, kernel);
    emitter->largest_index = INT64_MAX; /* Narrower indices gain nothing here. */
    emitter->has_vectors = true;
    if (kernel->bands && kernel->bands->workers > 1) {
        Target *one_core = arena_copy(schedule->plan->arena, target, sizeof *target);
        one_core->threads = 1;
        target = one_core;
    }
    return (Scheduler){target, target->isa->lanes, kernel, schedule->plan->graph, emitter, 1};
}

void choose_threads(Scheduler *s, double operations) {
    s->threads = (int)fmax(1, fmin(s->target->threads, operations / OPERATIONS_PER_THREAD));
}

static int64_t reserve_scratch(const Scheduler *s, int64_t bytes, int64_t copies) {
    bytes = round_up(bytes, copies > 1 || s->graph->sizes_vary ? PAGE_BYTES : 1);
    emit_scratch(s->emitter, "SCRATCH",
                 plan_add_buffer(s->emitter->schedule->plan, bytes * copies));
    return bytes;
}

void add_scratch(const Scheduler *s, int64_t bytes, int64_t copies) {
    emit_constant(s->emitter, "SCRATCH_BYTES", reserve_scratch(s, bytes, copies));
}

void add_sized_scratch(const Scheduler *s, int64_t bytes, int64_t copies) {
    emit_argument(s->emitter, "SCRATCH_BYTES", reserve_scratch(s, bytes, copies));
}

bool comes_from_memory(const Scheduler *s, Node *node) {
    const LaneFit fit = lane_fit(s->emitter, node, (Axes){0});
    return fit.uncached > CACHED_ELEMENTS &&
           (!s->kernel->bands ||
            4 * fit.uncached > fit.cost * (double)bands_total(s->kernel->bands));
}

void add_prefetch(const Scheduler *s, bool wanted, int64_t row_floats, int64_t column_floats) {
    const bool is_long = row_floats > 8LL * AHEAD_FLOATS;
    ARGUMENTS(
        s, {"PREFETCH", wanted}, {"ROWS_AHEAD", is_long ? 0 : ceil_div(AHEAD_FLOATS, row_floats)},
        {"COLUMNS_AHEAD", is_long ? round_up(ceil_div(AHEAD_FLOATS, column_floats), s->lanes) : 0});
}

/* An input that is updated has just been read, so its lines are in the cache already. */
static bool worth_streaming(const Scheduler *s) {
    int64_t bytes = 0;
    for (int i = 0; i < s->kernel->stores.count; i++) {
        const Store *store = &s->kernel->stores.items[i];
        const Buffer *buffer = &s->emitter->schedule->plan->buffers.items[store->place.buffer];
        if (store->place.buffer < s->graph->inputs.count ||
            (buffer->is_private && buffer->bytes < STREAMING_BYTES))
            return false;
        bytes += node_elements(store->node) * dtype_size(store->node->dtype) *
                 (buffer->slides ? bands_total(s->kernel->bands) : 1);
    }
    return bytes >= STREAMING_BYTES;
}

/* Where sizes vary, it is not worth a second binary. */
bool streams(const Scheduler *s, int64_t run) {
    return !s->graph->sizes_vary && (run >= STREAMING_RUN || (run && run % LINE_FLOATS == 0)) &&
           worth_streaming(s);
}

void add_launch(const Scheduler *s, const char *variant, const char *template, int64_t run) {
    const bool streaming = streams(s, run);
    CONSTANTS(s, {"LANES", s->lanes}, {"STREAMING", streaming});
    if (streaming)
        variant = formatted(s->graph->arena, "%s, streaming", variant);
    Launch *launch = emitter_finish(s->emitter, variant, "cpu/kernels/prelude.h",
                                    formatted(s->graph->arena, "cpu/kernels/%s", template));
    launch->geometry[GEOMETRY_THREADS] = s->threads;
}

/* Shared nodes count once for each use, which the limit keeps from taking long. */
static void add_load_cost(const Plan *plan, const Node *node, int *cost) {
    if (plan_place(plan, node)) {
        *cost += 1;
        return;
    }
    if (node->kind == NODE_MAP)
        *cost += op_info(node->op)->cost;
    for (int i = 0; i < node->arg_count && *cost < COST_LIMIT; i++)
        add_load_cost(plan, node->args[i], cost);
}

int load_cost(const Scheduler *s, const Node *node) {
    int cost = 0;
    add_load_cost(s->emitter->schedule->plan, node, &cost);
    return cost;
}

int store_cost(const Scheduler *s) {
    const Kernel *kernel = s->kernel;
    int cost = kernel->stores.count;
    for (int i = kernel->family != FAMILY_MAP; i < kernel->epilogue.count; i++) {
        const Node *node = kernel->epilogue.items[i];
        cost += node->kind == NODE_MAP ? op_info(node->op)->cost : 0;
        for (int arg = 0; node->kind != NODE_CONCAT && arg < node->arg_count; arg++)
            if (!kernel_makes(kernel, node->args[arg]))
                cost += load_cost(s, node->args[arg]);
    }
    return cost;
}

double gathering(const Scheduler *s, Node *node, Axes axes) {
    const double dense = lane_fit(s->emitter, node, (Axes){0}).cost;
    return lane_fit(s->emitter, node, axes).cost / fmax(1, dense);
}

static Runs runs_along(const Scheduler *s, Node *node, Axes axes, Axes inner) {
    const int64_t length = axes_extent(inner, node ? &node->shape : &s->kernel->root->shape);
    const double waste = (double)round_up(length, s->lanes) / (double)length;
    return (Runs){axes_without(axes, inner), inner, length,
                  lane_fit(s->emitter, node, inner).cost * waste};
}

Runs runs_in_order(const Scheduler *s, Node *node, Axes axes) {
    Axes inner = axes;
    while (inner.count > 1 && !lane_fit(s->emitter, node, inner).regular)
        inner = axes_without(inner, AXES(inner.axis[0]));
    return runs_along(s, node, axes, inner);
}

Runs best_runs(const Scheduler *s, Node *node, bool and_store, Axes axes) {
    return runs_along(s, node, axes, best_lane_axes(s->emitter, node, and_store, axes));
}

int64_t even_block(int64_t extent, int64_t limit, int64_t multiple) {
    limit = max_of(limit / multiple, 1) * multiple;
    return round_up(ceil_div(extent, ceil_div(extent, limit)), multiple);
}

/* A core starts two multiply-adds and two loads in a cycle, and needs eight sums in flight. The
 * small terms prefer the tile that loads less, above all from L2, and that writes whole lines. */
static double tile_cycles(Tile tile, bool splits_lines) {
    const int sums = tile.rows * tile.vectors, loads = tile.rows + tile.vectors;
    return (double)max_of(max_of(sums, loads), 8) / 2 +
           0.1 * (loads + tile.vectors + 2 * splits_lines);
}

Tile best_tile(const Scheduler *s, int64_t rows, int64_t columns, bool is_stored) {
    enum { MOST_ROWS = 10, MOST_VECTORS = 8 };
    Tile best = {1, 1};
    double least = INFINITY;
    for (Tile tile = {1, 1}; tile.rows <= MOST_ROWS; tile.rows++) {
        for (tile.vectors = 1; tile.vectors <= MOST_VECTORS; tile.vectors++) {
            /* Beside the sums, a row of b and one value of a. */
            if ((tile.rows + 1) * tile.vectors + 1 > s->target->isa->registers)
                break;
            const double cycles =
                (double)ceil_div(rows, tile.rows) *
                tile_cycles(tile, is_stored && tile.vectors * s->lanes % LINE_FLOATS) *
                (double)ceil_div(columns, (int64_t)tile.vectors * s->lanes);
            if (cycles < least)
                best = tile, least = cycles;
        }
    }
    return best;
}
