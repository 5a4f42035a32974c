/* The constants, hooks and launches of a direct convolution, once direct.c has chosen its form. */
#include "cpu/direct.h"

#include "ir/view.h"

enum {
    LIGHT_STORE_COST = 8,
    OUTPUT_LEAD = 96,    /* How many elements ahead of the stores their lines are fetched. */
    IN_PLACE_LEAD = 384, /* The same where nothing is staged, and for pixels too. */
};

void emit_filter_hook(const Scheduler *s, Node *filter, FilterAxes axes) {
    const Axes taps_inside = axes_joined(axes.channels, axes.taps);
    const Axes taps_outside = axes_joined(axes.taps, axes.channels);
    const bool inside = lane_fit(s->emitter, filter, taps_inside).regular;
    const Axes k = inside ? taps_inside : taps_outside;
    const bool along_k = gathering(s, filter, k) < gathering(s, filter, axes.filters);
    CONSTANTS(s, {"TAPS_INSIDE", inside}, {"FILTERS_ALONG_K", along_k});
    const Frame frame = {
        {{"group", axes.groups}, {"phase", axes.phases}, {"filter", axes.filters}, {"k", k}},
        along_k ? 3 : 2,
        s->lanes,
        true};
    emit_load_hook(s->emitter, "load_filter", filter, &frame);
}

static void emit_filters(const Scheduler *s, const Direct *d, int buffer, bool packs) {
    const Stencil *c = &d->c;
    SIZES(s, {"GROUPS", d->groups}, {"FILTERS", d->filters}, {"CHANNELS", c->channels});
    CONSTANTS(s, {"TAPS", c->taps}, {"PHASES", c->phases}, {"PANEL", d->panel},
              {"PACKS_FILTERS", packs}, {"PAIRS", d->pairs});
    (packs ? emit_scratch : emit_prepared)(s->emitter, "PACKED_FILTERS", buffer);
    if (packs)
        emit_filter_hook(s, c->filter,
                         (FilterAxes){d->group_axes, c->phase_axes, d->filter_axes, c->channel_axes,
                                      c->tap_axes});
}

static void add_filters(const Scheduler *s, const Direct *d) {
    const int buffer = plan_add_buffer(s->emitter->schedule->plan, filter_bytes(d));
    const bool frozen = d->c.filter->frozen;
    if (frozen) {
        const Scheduler once = preparation_start(s);
        emit_filters(&once, d, buffer, true);
        add_launch(&once, "contract, packing filters", "convolution_filters.c", 0);
    }
    emit_filters(s, d, buffer, !frozen);
}

static void emit_sides(const Scheduler *s, const Direct *d) {
    for (int i = 0; i < SIDES; i++) {
        const Side *side = &d->c.side[i];
        const Constant constants[] = {{"TAPS", side->taps},
                                      {"PHASES", side->phases},
                                      {"PLANES", d->planes[i]},
                                      {"SHIFT", side->dilation},
                                      {"LIVE_TAPS", (int64_t)side->live_taps}};
        for (int j = 0; j < COUNT_OF(constants); j++)
            emit_constant(s->emitter,
                          formatted(s->graph->arena, "%s_%c", constants[j].name, "ZYX"[i]),
                          constants[j].value);
    }
}

static void emit_hooks(const Scheduler *s, const Direct *d) {
    const Stencil *c = &d->c;
    const Side *y = &c->side[SIDE_Y], *x = &c->side[SIDE_X];
    const Frame image = {{{"image", c->image_axes},
                          {"group", d->group_axes},
                          {"plane", c->tap_axes},
                          {"y", y->position},
                          {"x", x->position},
                          {"channel", d->channel_axes}},
                         d->channels_inside ? 5 : 4,
                         s->lanes,
                         .loads_zeros = true};
    const Frame result = {{{"image", c->image_axes},
                           {"group", d->group_axes},
                           {"filter", d->filter_axes},
                           {"phase", axes_without(c->phase_axes, x->phase)},
                           {"y", y->position},
                           {"x", output_row(d)}},
                          d->along_channels ? 2 : 5,
                          s->lanes};
    emit_condition_hook(s->emitter, s->lanes);
    emit_load_hook(s->emitter, "load_image", d->patch, &image);
    emit_store_hook(s->emitter, "store", &result);
}

/* How many elements are stored side by side from the start of a cache line, or 0. */
static int64_t aligned_run(const Scheduler *s, const Direct *d) {
    const int64_t run = d->along_channels ? d->filters : d->width * d->c.side[SIDE_X].phases;
    bool cropped = false;
    for (int i = 1; i < s->kernel->epilogue.count; i++) {
        const Node *node = s->kernel->epilogue.items[i];
        cropped |= node->kind == NODE_VIEW && !node_is_bijective(node);
    }
    return cropped || run % LINE_FLOATS || (d->along_channels && d->panel % LINE_FLOATS) ? 0 : run;
}

static bool outgrows_l2(const Scheduler *s, Node *node) {
    return 4 * lane_fit(s->emitter, node, (Axes){0}).cost >
           (double)(s->threads * s->target->l2_bytes);
}

static void emit_prefetching(const Scheduler *s, const Direct *d) {
    const Side *x = &d->c.side[SIDE_X];
    const int64_t lines = plane_count(d) * (d->block_height + d->halo[SIDE_Y]) *
                          (d->channels_inside ? d->block_width + d->halo[SIDE_X] : d->c.channels) /
                          (d->channels_inside ? 1 : d->planes[SIDE_X]);
    const int64_t tiles = tiles_in_block(s, d, d->tile) * d->task_panels * d->c.phases / x->phases;
    const bool next_row = d->block_height > 1 && (d->block_width < d->width || d->c.phases > 1);
    SIZES(s, {"PREFETCH_FILTERS", filter_bytes(d) > s->target->l2_bytes / 2});
    ARGUMENTS(s, {"PREFETCHED_LINES", outgrows_l2(s, d->patch) ? ceil_div(lines, tiles) : 0},
              {"PREFETCH_OUTPUT", outgrows_l2(s, NULL)},
              {"ROWS_AHEAD", next_row ? ceil_div(OUTPUT_LEAD, d->block_width * x->phases) : 0},
              {"COLUMNS_AHEAD", next_row ? 0 : OUTPUT_LEAD});
}

static void emit_direct(const Scheduler *s, const Direct *d) {
    const Stencil *c = &d->c;
    const int64_t nr = (int64_t)d->tile.vectors * s->lanes;
    const int64_t sums = !d->along_channels
                             ? c->side[SIDE_X].phases * d->tile.rows * (nr + s->lanes) + s->lanes
                             : (d->tile.rows + (blocks_taps(d) ? BLOCKED_POSITIONS : 0)) * nr;
    const int64_t patch_offset = round_up(4 * sums + c->phases * (4 + 8 * c->taps), 64);
    CONSTANTS(s, {"MR", d->tile.rows}, {"NR_VECTORS", d->tile.vectors}, {"SUMS_FLOATS", sums},
              {"PATCH_OFFSET", patch_offset}, {"BLOCKS_TAPS", blocks_taps(d)}, {"STACK", d->stack},
              {"DEPTHWISE", d->depthwise}, {"CHANNELS_INSIDE", d->channels_inside},
              {"LIGHT_HOOK", store_cost(s) <= LIGHT_STORE_COST});
    ARGUMENTS(s, {"IMAGES", c->images}, {"HEIGHT", d->height}, {"WIDTH", d->width},
              {"BLOCK_HEIGHT", d->block_height}, {"BLOCK_WIDTH", d->block_width},
              {"PATCH_AREA", patch_area(d)}, {"TASK_PANELS", d->task_panels},
              {"TASKS_PER_CLAIM", tasks_per_claim(s, task_count(d))});
    SIZES(s, {"TAPS_PER_BLOCK", d->block_taps});
    emit_sides(s, d);
    emit_prefetching(s, d);
    add_sized_scratch(s, patch_offset + patch_bytes(d) + 4 * (nr + s->lanes), s->threads);
    add_filters(s, d);
    emit_hooks(s, d);
    add_launch(s,
               d->depthwise        ? "contract, depthwise along channels"
               : d->along_channels ? "contract, direct along channels"
               : d->stack > 1      ? "contract, direct in stacks"
                                   : "contract, direct along rows",
               d->along_channels ? "convolution_channels.c"
               : d->stack > 1    ? "convolution_stacks.c"
                                 : "convolution_rows.c",
               aligned_run(s, d));
}

static void emit_in_place(const Scheduler *s, const Direct *d) {
    ARGUMENTS(s, {"IMAGES", d->c.images}, {"HEIGHT", d->height}, {"WIDTH", d->width},
              {"PREFETCH", outgrows_l2(s, NULL)},
              {"COLUMNS_AHEAD", ceil_div(IN_PLACE_LEAD, d->filters)});
    const Side *y = &d->c.side[SIDE_Y], *x = &d->c.side[SIDE_X];
    CONSTANTS(s, {"TAPS_Y", y->taps}, {"TAPS_X", x->taps}, {"STRIDE_Y", y->stride},
              {"STRIDE_X", x->stride});
    add_filters(s, d);
    emit_hooks(s, d);
    add_launch(s, "contract, depthwise in place", "convolution_depthwise.c", aligned_run(s, d));
}

bool cpu_schedule_convolution(Scheduler *s) {
    Direct d;
    if (!choose_direct(s, &d))
        return false;
    (d.in_place ? emit_in_place : emit_direct)(s, &d);
    return true;
}
