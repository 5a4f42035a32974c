#include "cpu/schedule.h"

#include "plan/contraction.h"

enum {
    /* With fewer of any of these, the transforms cost more than the products that they save. */
    FEWEST_CHANNELS = 8,
    FEWEST_FILTERS = 16,
    FEWEST_PATCHES = 48,
    LARGEST_FILTER_BYTES = 32 << 20,
    UNROLLED_COST = 8,
    PLANE_BYTES = 16 * 4, /* One float in each of the planes. */
    SHARING_ROWS = 48,    /* Enough to pay for a pass over an operand that has outgrown L2. */
};

typedef struct Winograd {
    Convolution c;
    bool channels_last;
    int64_t images, channels, filters, patches_across, patches;
    Tile tile;
    int64_t mc, tasks, filter_bytes, scratch_bytes;
} Winograd;

static bool is_3x3_with_unit_steps(const Convolution *c) {
    for (int side = 0; side < 2; side++)
        if (c->filter->shape.dim[2 + side] != 3 || c->stride[side] != 1 || c->dilation[side] != 1)
            return false;
    return true;
}

static double cost_along(const Scheduler *s, const Convolution *c, int image_axis, Axes result) {
    return runs_in_order(s, c->image, AXES(image_axis)).cost + runs_in_order(s, NULL, result).cost;
}

static void size_along_rows(const Scheduler *s, Winograd *w) {
    w->tile = best_tile(s, w->filters, w->patches, false);
    const int64_t nr = (int64_t)w->tile.vectors * s->lanes;
    const int64_t v_bytes = PLANE_BYTES * (w->channels * nr + s->lanes);
    w->mc =
        even_block(w->filters, v_bytes <= s->target->l2_bytes / 2 ? 1 : SHARING_ROWS, w->tile.rows);
    w->tasks = ceil_div(w->patches, nr);
    w->filter_bytes =
        PLANE_BYTES * round_up(w->filters, w->tile.rows) * round_up(w->channels, s->lanes);
    w->scratch_bytes = v_bytes + PLANE_BYTES * (w->mc * nr + s->lanes);
}

static void size_along_channels(const Scheduler *s, Winograd *w) {
    w->tile = best_tile(s, w->patches, w->filters, true);
    const int64_t nr = (int64_t)w->tile.vectors * s->lanes;
    w->filter_bytes = PLANE_BYTES * ceil_div(w->filters, nr) * (w->channels * nr + s->lanes);
    const int64_t rows = w->filter_bytes <= s->target->l2_bytes / 2 ? 1 : SHARING_ROWS;
    w->mc = even_block(ceil_div(w->patches, s->threads), rows, w->tile.rows);
    w->tasks = ceil_div(w->patches, w->mc);
    w->scratch_bytes =
        PLANE_BYTES * (w->mc * (round_up(w->channels, s->lanes) + nr) + 2LL * s->lanes);
}

static void emit_hooks(const Scheduler *s, const Winograd *w) {
    const Convolution *c = &w->c;
    const int along = w->channels_last ? 1 : 3;
    const Frame filter = {{{"filter", AXES(0)}, {"channel", AXES(1)}, {"tap", AXES(2, 3)}},
                          !w->channels_last,
                          s->lanes,
                          true};
    const Frame image = {{{"image", AXES(0)}, {"channel", AXES(1)}, {"y", AXES(2)}, {"x", AXES(3)}},
                         along,
                         s->lanes,
                         true};
    const Frame result = {
        {{"image", c->i}, {"filter", c->o}, {"y", c->y}, {"x", c->x}}, along, s->lanes, true};
    emit_condition_hook(s->emitter, s->lanes);
    emit_load_hook(s->emitter, "load_filter", c->filter, &filter);
    emit_load_hook(s->emitter, "load_image", c->image, &image);
    emit_store_hook(s->emitter, "store", &result);
}

bool cpu_schedule_winograd(Scheduler *s) {
    Winograd w = {0};
    const Convolution *c = &w.c;
    if (s->kernel->work->tf32 || !contraction_as_convolution(s->graph, s->kernel->work, &w.c) ||
        !is_3x3_with_unit_steps(c))
        return false;
    const int64_t height = c->output[0], width = c->output[1];
    w.images = c->image->shape.dim[0];
    w.filters = c->filter->shape.dim[0];
    w.channels = c->filter->shape.dim[1];
    if (w.channels < FEWEST_CHANNELS || w.filters < FEWEST_FILTERS || height < 2 || width < 4)
        return false;
    w.channels_last = cost_along(s, c, 1, c->o) < cost_along(s, c, 3, c->x);

    /* Rows of whole vectors are worth a few dead patches. */
    w.patches_across = ceil_div(width, 2);
    if (!w.channels_last && round_up(w.patches_across, s->lanes) <= w.patches_across * 25 / 24)
        w.patches_across = round_up(w.patches_across, s->lanes);
    w.patches = w.images * ceil_div(height, 2) * w.patches_across;
    (w.channels_last ? size_along_channels : size_along_rows)(s, &w);
    const bool filters_fit = w.filter_bytes <= s->target->l2_bytes;
    if (w.patches < (filters_fit ? FEWEST_PATCHES : 3 * FEWEST_PATCHES) ||
        w.filter_bytes > LARGEST_FILTER_BYTES)
        return false;

    CONSTANTS(s, {"IMAGES", w.images}, {"CHANNELS", w.channels}, {"FILTERS", w.filters},
              {"HEIGHT", height}, {"WIDTH", width}, {"PATCHES_ACROSS", w.patches_across},
              {"CHANNELS_LAST", w.channels_last}, {"MR", w.tile.rows},
              {"NR_VECTORS", w.tile.vectors}, {"MC", w.mc},
              {"TASKS_PER_CLAIM", tasks_per_claim(s, w.tasks)},
              {"PREFETCH", comes_from_memory(s, c->image) || comes_from_memory(s, NULL)},
              {"LIGHT_HOOK", load_cost(s, c->image) <= UNROLLED_COST});
    add_scratch(s, w.scratch_bytes, s->threads);
    emit_scratch(s->emitter, "FILTER_PANELS",
                 plan_add_buffer(s->emitter->schedule->plan, w.filter_bytes));
    emit_hooks(s, &w);
    if (w.channels_last)
        add_launch(s, "contract, Winograd along channels", "winograd_channels.c",
                   (w.filters | (int64_t)w.tile.vectors * s->lanes) % LINE_FLOATS ? 0 : w.filters);
    else
        add_launch(s, "contract, Winograd along rows", "winograd_rows.c", 0);
    return true;
}
