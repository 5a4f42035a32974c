#include "cpu/schedule.h"

enum { STRIP_ELEMENTS = 4096, TRANSPOSED_ROWS = 64, LONG_ROWS_TOGETHER = 8, MOST_SEARCHED = 64 };

/* Whether `node` is, or is a map of, an operand that lanes along `columns` would stride through.
 * The first such becomes the root of `turned`, and the maps on the way back its epilogue. */
static bool add_turned(const Scheduler *s, Kernel *turned, Node *node, Axes columns, int *budget) {
    const bool is_root = node == s->kernel->root;
    const bool is_computed = is_root || !plan_place(s->emitter->schedule->plan, node);
    if (kernel_makes(turned, node) || --*budget < 0)
        return kernel_makes(turned, node);
    bool leads_there = false;
    if (node->kind == NODE_MAP && is_computed) {
        for (int i = 0; i < node->arg_count; i++)
            leads_there |= add_turned(s, turned, node->args[i], columns, budget);
    } else if (!turned->root && dtype_in_registers(node->dtype) == F32) {
        /* The root itself has a place, which a load hook would read. */
        Node *operand = is_root ? ir_with_args(s->graph, node, node->args) : node;
        leads_there = lane_fit(s->emitter, operand, columns).contiguous_axis >= 0;
        turned->root = leads_there ? node : NULL;
        turned->work = operand;
    }
    if (leads_there)
        PUSH(s->graph->arena, turned->epilogue, node);
    return leads_there;
}

static bool schedule_squares(Scheduler *s, Runs columns) {
    /* As for a reduce, the template hands the root's value to the store hook. */
    Kernel turned = {FAMILY_REDUCE, .stores = s->kernel->stores, .bands = s->kernel->bands};
    if (!add_turned(s, &turned, s->kernel->root, columns.inner, &(int){MOST_SEARCHED}))
        return false;
    for (int i = 1; i < s->kernel->epilogue.count; i++)
        PUSH(s->graph->arena, turned.epilogue, s->kernel->epilogue.items[i]);
    const Runs lines = best_runs(s, turned.work, false, columns.outer);
    if (lines.length < s->lanes / 2)
        return false;
    const Shape *shape = &s->kernel->root->shape;
    const bool prefetches = comes_from_memory(s, turned.work);
    choose_threads(s, (double)shape_elements(shape) / s->lanes * (store_cost(s) + 4));
    s->emitter->kernel = &turned;
    SIZES(s, {"PLANES", axes_extent(lines.outer, shape)}, {"LINES", lines.length},
          {"COLUMNS", columns.length});
    ARGUMENTS(s, {"PREFETCH", prefetches});
    Frame frame = {
        {{"plane", lines.outer}, {"line", lines.inner}, {"column", columns.inner}}, 1, s->lanes};
    emit_load_hook(s->emitter, "load", turned.work, &frame);
    frame.along = 2;
    emit_store_hook(s->emitter, "store", &frame);
    s->emitter->kernel = s->kernel;
    add_launch(s, "map, in squares", "map_squares.c",
               columns.length % LINE_FLOATS ? 0 : columns.length);
    return true;
}

/* `axes`, with the one that the first store takes the longest steps along first. */
static Axes in_stored_order(const Scheduler *s, Axes axes) {
    const Store *store = s->kernel->stores.items;
    if (!shape_equal(&store->node->shape, &s->kernel->root->shape))
        return axes;
    const int64_t *step = store->place.layout.step;
    Axes sorted = {0};
    for (int i = 0; i < axes.count; i++) {
        int at = sorted.count++;
        for (; at && step[sorted.axis[at - 1]] < step[axes.axis[i]]; at--)
            sorted.axis[at] = sorted.axis[at - 1];
        sorted.axis[at] = axes.axis[i];
    }
    return sorted;
}

void cpu_schedule_map(Scheduler *s) {
    const Shape *shape = &s->kernel->root->shape;
    const Runs columns = best_runs(s, NULL, true, axes_range(0, shape->rank));
    const int64_t row_count = axes_extent(columns.outer, shape);

    /* An access that strides along the columns may be dense down the rows. */
    const LaneFit fit = lane_fit(s->emitter, NULL, columns.inner);
    const int dense_axis = fit.contiguous_axis;
    const bool transposes = dense_axis >= 0;
    if (transposes && schedule_squares(s, columns))
        return;
    const Axes rows =
        transposes    ? axes_joined(axes_without(columns.outer, AXES(dense_axis)), AXES(dense_axis))
        : fit.gathers ? in_stored_order(s, columns.outer)
                      : runs_axes(best_runs(s, NULL, true, columns.outer));
    const int64_t tile_columns =
        even_block(columns.length, transposes ? LINE_FLOATS : STRIP_ELEMENTS, s->lanes);
    SIZES(s, {"ROWS", row_count}, {"COLUMNS", columns.length}, {"TILE_COLUMNS", tile_columns});
    /* Long rows take each strip together, so that what they share, a weight, comes in only once. */
    const int64_t together =
        !s->graph->sizes_vary && 4 * columns.length > s->target->l2_bytes ? LONG_ROWS_TOGETHER : 1;
    CONSTANTS(s, {"TILE_ROWS", transposes ? TRANSPOSED_ROWS : together});
    add_prefetch(s, !transposes && comes_from_memory(s, NULL), columns.length, 1);
    const Frame frame = {{{"row", rows}, {"column", columns.inner}}, 1, s->lanes};
    emit_store_hook(s->emitter, "store", &frame);
    choose_threads(s, (double)(row_count * ceil_div(columns.length, s->lanes)) * store_cost(s));
    add_launch(s, transposes ? "map, in tiles" : "map", "map.c",
               row_count > 1 && columns.length % LINE_FLOATS ? 0 : columns.length);
}
