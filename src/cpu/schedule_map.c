#include "cpu/schedule.h"

enum { STRIP_ELEMENTS = 4096, SQUARE_SIDE = 64 };

void cpu_schedule_map(Scheduler *s) {
    const Shape *shape = &s->kernel->root->shape;
    const Runs columns = best_runs(s, NULL, true, axes_range(0, shape->rank));
    const Runs rows = best_runs(s, NULL, true, columns.outer);
    const int64_t row_count = axes_extent(columns.outer, shape);

    /* An access that is strided along the columns may be dense down the rows. */
    const double dense_cost = lane_fit(s->emitter, NULL, (Axes){0}).cost;
    const bool transposes = row_count > 1 &&
                            lane_fit(s->emitter, NULL, columns.inner).cost > 1.7 * dense_cost &&
                            lane_fit(s->emitter, NULL, rows.inner).cost < 7.5 * dense_cost;
    const int64_t tile_columns =
        even_block(columns.length, transposes ? 16 : STRIP_ELEMENTS, s->lanes);
    CONSTANTS(s, {"ROWS", row_count}, {"COLUMNS", columns.length}, {"TILE_COLUMNS", tile_columns},
              {"TILE_ROWS", transposes ? 64 : 1});
    const Frame frame = {{{"row", runs_axes(rows)}, {"column", columns.inner}}, 1, s->lanes};
    emit_store_hook(s->emitter, "store", &frame);
    choose_threads(s, (double)(row_count * ceil_div(columns.length, s->lanes)) * store_cost(s));
    add_launch(s, transposes ? "map, in squares" : "map", "map.c",
               transposes && columns.length % 16 ? 0 : columns.length);
}
