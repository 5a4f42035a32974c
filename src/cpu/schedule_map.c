#include "cpu/schedule.h"

enum { STRIP_ELEMENTS = 4096, TRANSPOSED_ROWS = 64 };

void cpu_schedule_map(Scheduler *s) {
    const Shape *shape = &s->kernel->root->shape;
    const Runs columns = best_runs(s, NULL, true, axes_range(0, shape->rank));
    const int64_t row_count = axes_extent(columns.outer, shape);

    /* An access that strides along the columns may be dense down the rows. */
    const int dense_axis = lane_fit(s->emitter, NULL, columns.inner).contiguous_axis;
    const bool transposes = dense_axis >= 0;
    const Axes rows =
        transposes ? axes_joined(axes_without(columns.outer, AXES(dense_axis)), AXES(dense_axis))
                   : runs_axes(best_runs(s, NULL, true, columns.outer));
    const int64_t tile_columns =
        even_block(columns.length, transposes ? LINE_FLOATS : STRIP_ELEMENTS, s->lanes);
    SIZES(s, {"ROWS", row_count}, {"COLUMNS", columns.length}, {"TILE_COLUMNS", tile_columns});
    CONSTANTS(s, {"TILE_ROWS", transposes ? TRANSPOSED_ROWS : 1});
    const Frame frame = {{{"row", rows}, {"column", columns.inner}}, 1, s->lanes};
    emit_store_hook(s->emitter, "store", &frame);
    choose_threads(s, (double)(row_count * ceil_div(columns.length, s->lanes)) * store_cost(s));
    add_launch(s, transposes ? "map, in tiles" : "map", "map.c",
               transposes && columns.length % LINE_FLOATS ? 0 : columns.length);
}
