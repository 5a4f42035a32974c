/* A contraction whose windows slide along summed axes: see kernels/filter_gradient.c. */
#include "cpu/schedule.h"

#include "ir/view.h"
#include "plan/contraction.h"

enum {
    AREA_PIXELS = 256, /* The depth of one product. */
    WIDEST_AREA = 128,
    MOST_CHANNELS = 64, /* In a task, so that a walk through the patch uses all of the cache. */
    MOST_PATCH_BYTES = 16 << 20,
};

enum { Y, X };

typedef struct FilterGradient {
    Node *slopes, *pixels; /* The second without its windows along y and x. */
    Sliding side[2];
    Axes images, groups, filters, channels;
    bool depthwise;
} FilterGradient;

static int64_t extent(const Scheduler *s, Axes axes) {
    return axes_extent(axes, &s->kernel->work->args[CONTRACT_A]->shape);
}

static bool match(const Scheduler *s, Product product, FilterGradient *f) {
    const Sliding none = {.stride = 1, .dilation = 1};
    *f = (FilterGradient){product.a, product.b, {none, none}};
    Axes taps = {0}, positions = {0};
    for (int side = X, last = product.k.count - 1; side >= Y && last >= 0; side--, last--) {
        const Sliding sliding =
            sliding_along(product.b, product.k.axis[last], axes_without(product.n, taps));
        if (!sliding.tap.count && side == Y && !taps.count)
            return false;
        f->side[side] = sliding;
        f->side[side].position = AXES(product.k.axis[last]);
        f->pixels = without_windows(s->graph, f->pixels, sliding);
        taps = axes_joined(taps, sliding.tap);
        positions = axes_joined(positions, sliding.position);
    }
    if (extent(s, positions) <= extent(s, taps) || f->pixels->kind == NODE_CONST)
        return false;
    f->images = axes_without(product.k, axes_joined(f->side[Y].position, f->side[X].position));
    f->filters = product.m;
    f->channels = axes_without(product.n, taps);
    f->groups = product.batch;
    if (f->channels.count > 1) { /* The rest are taps along a third side. */
        f->groups = axes_joined(f->groups, axes_without(f->channels, AXES(f->channels.axis[0])));
        f->channels.count = 1;
    }
    f->depthwise = product.batch.count && !f->filters.count;
    if (f->depthwise) {
        f->groups = axes_without(product.n, taps);
        f->filters = f->channels = product.batch;
    }
    return extent(s, f->filters) > 1;
}

/* Returns whether its lanes run along the channels. */
static bool emit_image(const Scheduler *s, const FilterGradient *f, const char *name, Node *node,
                       Axes channels) {
    const Axes x = f->side[X].position;
    const bool along_channels =
        runs_in_order(s, node, channels).cost <= runs_in_order(s, node, x).cost && channels.count;
    const Frame frame = {{{"image", f->images},
                          {"group", f->groups},
                          {"y", f->side[Y].position},
                          {"x", x},
                          {"channel", channels}},
                         along_channels ? 4 : 3,
                         s->lanes,
                         true,
                         .loads_zeros = true};
    emit_load_hook(s->emitter, name, node, &frame);
    return along_channels;
}

static int64_t reach(const Scheduler *s, Sliding side, int64_t positions) {
    return (positions - 1) * side.stride + (extent(s, side.tap) - 1) * side.dilation + 1;
}

bool cpu_schedule_filter_gradient(Scheduler *s) {
    FilterGradient f;
    if (s->kernel->work->tf32 || !match(s, contraction_as_product(s->kernel->work), &f))
        return false;
    const Sliding y = f.side[Y], x = f.side[X];
    const int64_t filters = extent(s, f.filters), channels = extent(s, f.channels);
    const int64_t taps = extent(s, y.tap) * extent(s, x.tap);
    int64_t task_channels = min_of(channels, even_block(channels, MOST_CHANNELS, s->lanes));
    const int64_t run_taps = x.dilation == 1 && !f.depthwise ? extent(s, x.tap) : 1;
    const int64_t run = f.depthwise ? 1 : run_taps * task_channels;
    const Tile tile = f.depthwise ? (Tile){1, (int)ceil_div(task_channels, s->lanes)}
                                  : best_tile(s, run, filters, false);
    const int64_t nr = (int64_t)tile.vectors * s->lanes;
    task_channels = f.depthwise ? nr : task_channels;
    const int64_t panel_bytes = 4 * taps / run_taps * round_up(run, tile.rows) * nr;
    const int64_t panels = ceil_div(filters, nr);
    const int64_t task_panels =
        f.depthwise ? 1 : even_block(panels, s->target->l2_bytes / 3 / panel_bytes, 1);

    const int64_t height = extent(s, y.position), width = extent(s, x.position);
    const int64_t block_width = even_block(width, WIDEST_AREA, 1);
    const int64_t block_height = even_block(height, AREA_PIXELS / block_width, 1);
    const double patch_floats = (double)reach(s, y, block_height) *
                                (double)reach(s, x, block_width) * (double)task_channels;
    if (4 * patch_floats > MOST_PATCH_BYTES)
        return false;
    const int64_t blocks = extent(s, f.groups) * ceil_div(panels, task_panels) *
                           (f.depthwise ? 1 : ceil_div(channels, task_channels));
    /* Each split has its own copy of the sums, so there are no more than keep the threads busy. */
    const int64_t splits = min_of(s->threads / greatest_common_divisor(blocks, s->threads),
                                  ceil_div(tasks_wanted(s), blocks));

    CONSTANTS(s, {"GROUPS", extent(s, f.groups)}, {"FILTERS", filters}, {"CHANNELS", channels},
              {"TAPS_Y", extent(s, y.tap)}, {"STRIDE_Y", y.stride}, {"DILATION_Y", y.dilation},
              {"TAPS_X", extent(s, x.tap)}, {"STRIDE_X", x.stride}, {"DILATION_X", x.dilation},
              {"DEPTHWISE", f.depthwise}, {"MR", tile.rows}, {"NR_VECTORS", tile.vectors},
              {"TASK_PANELS", task_panels}, {"TASK_CHANNELS", task_channels});
    ARGUMENTS(s, {"IMAGES", extent(s, f.images)}, {"HEIGHT", height}, {"WIDTH", width},
              {"BLOCK_HEIGHT", block_height}, {"BLOCK_WIDTH", block_width}, {"SPLITS", splits});
    add_sized_scratch(
        s, 4 * (block_height * block_width * nr + (int64_t)patch_floats + s->lanes + tile.rows),
        s->threads);
    emit_scratch(
        s->emitter, "SUMS",
        plan_add_buffer(s->emitter->schedule->plan, blocks * splits * task_panels * panel_bytes));
    emit_constant(s->emitter, "SLOPES_ALONG_CHANNELS",
                  emit_image(s, &f, "load_slope", f.slopes, f.filters));
    emit_constant(s->emitter, "PIXELS_ALONG_CHANNELS",
                  emit_image(s, &f, "load_pixel", f.pixels, f.channels));
    const Frame result = {{{"group", f.groups},
                           {"filter", f.filters},
                           {"channel", f.depthwise ? (Axes){0} : f.channels},
                           {"tap", axes_joined(y.tap, x.tap)}},
                          1,
                          s->lanes};
    emit_store_hook(s->emitter, "store", &result);
    add_launch(
        s, f.depthwise ? "contract, depthwise filters' gradient" : "contract, filters' gradient",
        "filter_gradient.c", 0);
    return true;
}
