/* Products in float64, which have one plain blocked template. */
#include "cpu/matmul.h"

enum { TILE_ROWS = 6, MOST_ROWS = 32 * TILE_ROWS, BLOCK_COLUMNS = 192, BLOCK_DEPTH = 128 };

bool cpu_schedule_doubles(Scheduler *s) {
    Product p = contraction_as_product(s->kernel->work);
    if (best_runs(s, NULL, true, p.m).cost < best_runs(s, NULL, true, p.n).cost)
        p = product_transposed(p);
    const Shape *shape = &p.a->shape;
    const int64_t batches = axes_extent(p.batch, shape), m = axes_extent(p.m, shape),
                  n = axes_extent(p.n, shape);
    if (m < TILE_ROWS / 2 || n < s->lanes / 4)
        return false; /* Little that is packed would be used twice. */
    const Axes n_axes = runs_axes(best_runs(s, NULL, true, p.n));
    const Axes k_axes = runs_axes(best_runs(s, p.a, false, p.k));
    const int64_t row_blocks = ceil_div(s->threads, batches * ceil_div(n, BLOCK_COLUMNS));

    CONSTANTS(s, {"MR", TILE_ROWS}, {"MC", MOST_ROWS}, {"NC", BLOCK_COLUMNS}, {"KC", BLOCK_DEPTH});
    SIZES(s, {"BATCH", batches}, {"M", m}, {"N", n}, {"K", axes_extent(p.k, shape)},
          {"TASK_ROWS", even_block(m, min_of(MOST_ROWS, ceil_div(m, row_blocks)), TILE_ROWS)});
    add_scratch(s,
                (int64_t)sizeof(double) * (MOST_ROWS * (BLOCK_DEPTH + s->lanes + BLOCK_COLUMNS) +
                                           BLOCK_DEPTH * BLOCK_COLUMNS),
                s->threads);
    const Coordinate batch = {"batch", p.batch}, row = {"row", p.m}, k = {"k", k_axes},
                     column = {"column", n_axes};
    emit_condition_hook(s->emitter, s->lanes);
    emit_load_hook(s->emitter, "load_a", p.a, &(Frame){{batch, row, k}, 2, s->lanes});
    emit_load_hook(s->emitter, "load_b", p.b, &(Frame){{batch, k, column}, 2, s->lanes});
    emit_store_hook(s->emitter, "store", &(Frame){{batch, row, column}, 2, s->lanes});
    add_launch(s, "contract, float64", "contract_doubles.c", 0);
    return true;
}
