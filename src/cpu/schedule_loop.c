#include "cpu/schedule.h"

enum {
    CELL_COST = 40,
    BARRIER_OPERATIONS = 4096, /* A thread's share of a stage must be worth waiting for the rest. */
};

void cpu_schedule_loop(Scheduler *s) {
    const Node *loop = s->kernel->work;
    const Cell *cell = loop->cell;
    const int64_t steps = loop->shape.dim[0], batch = loop->shape.dim[1],
                  width = loop->shape.dim[2];
    const int64_t vectors = ceil_div(width, s->lanes);
    const int64_t step_operations = batch * vectors * (cell->gates * width + CELL_COST);
    choose_threads(s, (double)steps * (double)step_operations);

    const int64_t column_threads = min_of(s->threads, step_operations / BARRIER_OPERATIONS);
    const bool weights_fit = 4 * width * width * cell->gates <= s->target->l2_bytes * 3 / 4;
    const bool by_columns = column_threads > 1 && (!weights_fit || batch < 2 * column_threads);
    s->threads = (int)(by_columns ? column_threads : min_of(s->threads, batch));
    const Tile tile = by_columns ? best_tile(s, batch, ceil_div(width, s->threads), false)
                                 : best_tile(s, ceil_div(batch, s->threads), width, false);

    Node *weight = cell->gates ? loop->args[cell->states + cell->feeds] : NULL;
    const bool along_k = weight && lane_fit(s->emitter, weight, AXES(0)).cost <
                                       lane_fit(s->emitter, weight, AXES(1)).cost;
    CONSTANTS(s, {"STEPS", steps}, {"BATCH", batch}, {"WIDTH", width}, {"MR", tile.rows},
              {"NR_VECTORS", tile.vectors}, {"BY_COLUMNS", by_columns},
              {"WEIGHTS_ALONG_K", along_k});
    const int64_t columns = round_up(vectors, tile.vectors) * s->lanes;
    const int64_t plane = round_up(batch, tile.rows) * (columns + s->lanes);
    add_scratch(
        s, 4 * ((2 + cell->states + cell->gates) * plane + cell->gates * (width + 1) * columns), 1);
    emit_loop_hooks(s->emitter, s->lanes, s->lanes, along_k);
    add_launch(s, by_columns ? "loop, by columns" : "loop, by rows", "loop.c", 0);
}
