#include "cpu/schedule.h"

enum {
    CELL_COST = 40,
    BARRIER_OPERATIONS = 4096, /* A thread's share of a stage must be worth waiting for the rest. */
    FEW_ROWS = 4,
    MANY_ROWS = 12,   /* For one thread: enough to hide fetching its weights from beyond L2. */
    WIDEST_PANEL = 6, /* Vectors. Wider ones stream from L2 more slowly. */
};

/* How the weights are packed, and where: see kernels/loop_weights.h. */
typedef struct Packing {
    Tile tile;
    bool along_k;
    int buffer;
} Packing;

static void emit_packing(const Scheduler *s, const Packing *packing, bool packs) {
    const Node *loop = s->kernel->work;
    CONSTANTS(s, {"WIDTH", loop->shape.dim[2]}, {"GATES", loop->cell->gates},
              {"MR", packing->tile.rows}, {"NR_VECTORS", packing->tile.vectors},
              {"PACKS_WEIGHTS", packs}, {"WEIGHTS_ALONG_K", packing->along_k});
    (packs ? emit_scratch : emit_prepared)(s->emitter, "WEIGHTS", packing->buffer);
    if (packs)
        emit_loop_weight_hook(s->emitter, s->lanes, packing->along_k);
}

/* Where the batch varies, there are just two choices. */
static Tile tile_for(const Scheduler *s, int64_t rows, int64_t columns) {
    Tile tile = best_tile(s, s->graph->sizes_vary && rows > 1 ? FEW_ROWS : rows, columns, false);
    tile.vectors = (int)even_block(tile.vectors, WIDEST_PANEL, 1);
    return tile;
}

void cpu_schedule_loop(Scheduler *s) {
    const Node *loop = s->kernel->work;
    const Cell *cell = loop->cell;
    const int64_t steps = loop->shape.dim[0], batch = loop->shape.dim[1],
                  width = loop->shape.dim[2];
    const int64_t vectors = ceil_div(width, s->lanes);
    const int64_t step_operations = batch * vectors * (cell->gates * width + CELL_COST);
    choose_threads(s, (double)steps * (double)step_operations);

    const int64_t column_threads = min_of(s->threads, step_operations / BARRIER_OPERATIONS);
    const int64_t l2_quarters = batch >= (int64_t)MANY_ROWS * s->threads ? 8 : 3;
    const bool weights_fit =
        4 * width * width * cell->gates <= s->target->l2_bytes * l2_quarters / 4;
    const bool by_columns = column_threads > 1 && (!weights_fit || batch < 2 * column_threads);
    s->threads = (int)(by_columns ? column_threads : min_of(s->threads, batch));
    const Tile tile = by_columns ? tile_for(s, batch, ceil_div(width, s->threads))
                                 : tile_for(s, ceil_div(batch, s->threads), width);
    const int64_t columns = round_up(vectors, tile.vectors) * s->lanes;

    Schedule *schedule = s->emitter->schedule;
    Node *const *weights = loop->args + cell->states + cell->feeds;
    const Packing packing = {
        tile,
        cell->gates && lane_fit(s->emitter, *weights, AXES(0)).cost <
                           lane_fit(s->emitter, *weights, AXES(1)).cost,
        plan_add_buffer(schedule->plan, 4 * (cell->gates * (width + 1) * columns + s->lanes))};
    bool frozen = cell->gates > 0;
    for (int gate = 0; gate < cell->gates; gate++)
        frozen &= weights[gate]->frozen;
    if (frozen) {
        const Scheduler packer = preparation_start(s);
        emit_packing(&packer, &packing, true);
        add_launch(&packer, "loop, packing weights", "loop_packing.c", 0);
    }

    SIZES(s, {"STEPS", steps}, {"BATCH", batch});
    const bool outgrows_cache = 4 * node_elements(loop) * (cell->feeds + 1) > s->target->l2_bytes;
    CONSTANTS(s, {"BY_COLUMNS", by_columns}, {"PREFETCH", outgrows_cache || s->graph->sizes_vary});
    const int64_t row_floats = (2 + cell->states + cell->gates) * columns + LINE_FLOATS;
    emit_scratch(s->emitter, "SCRATCH",
                 plan_add_buffer(schedule->plan, 4 * round_up(batch, tile.rows) * row_floats));
    emit_packing(s, &packing, !frozen);
    emit_loop_hooks(s->emitter, s->lanes);
    add_launch(s, by_columns ? "loop, by columns" : "loop, by rows", "loop.c", 0);
}
