/* Winograd's convolutions, where they beat direct ones: kernels/winograd.h has the algebra. */
#include "cpu/schedule.h"

#include "plan/stencil.h"

#include <math.h>

enum {
    LARGEST_FILTER_BYTES = 64 << 20,
    MOST_TAPS = 81, /* Those of a vector of channels are on the stack. */
    UNROLLED_COST = 8,
    PLANE_BYTES = 16 * 4, /* One float in each of the planes. */
    SHARING_ROWS = 48,    /* Enough to pay for a pass over an operand that has outgrown L2. */
    MANY_PATCHES = 5040,  /* A number that every tile divides, or nearly. */
    /* Cycles for a vector of patches or filters, on its way into the planes or out of them. */
    PIXEL_CYCLES = 80,
    OUTPUT_CYCLES = 50,
    FILTER_CYCLES = 200,
};

typedef struct Winograd {
    Stencil c;
    const Side *y, *x;
    Node *image;
    Axes channel_axes; /* With the taps along z, as is their count. */
    bool channels_last, frozen;
    /* Along rows, z may be a coordinate of its own, with a layer for each tap. */
    Axes image_axes, slice_axis;
    int64_t images, layers, slices, task_slices;
    int64_t channels, blocks, patches_across, patches;
    Tile tile;
    int64_t panel, panels, task_panels, mc, tasks, filter_bytes, scratch_bytes;
} Winograd;

static bool has_unit_steps(const Side *side) {
    return side->positions > 1 && side->stride == 1 && side->dilation == 1;
}

/* For two outputs along a side: one more than the taps, in each block. */
static int64_t products_along(const Side *side) {
    return side->taps + ceil_div(side->taps, 3);
}

static double cost_along(const Scheduler *s, const Winograd *w, Axes image, Axes result) {
    return runs_in_order(s, w->image, image).cost + runs_in_order(s, NULL, result).cost;
}

/* A panel's width depends on the filters alone, so frozen ones are packed once for all shapes. */
static void size_along_rows(const Scheduler *s, Winograd *w) {
    const int64_t filters = w->c.filters;
    w->tile = best_tile(s, filters, (int64_t)MANY_PATCHES * s->lanes, false);
    const int64_t nr = (int64_t)w->tile.vectors * s->lanes;
    const int64_t v_bytes =
        PLANE_BYTES * (w->channels * nr + w->layers * s->lanes) * (w->layers > 1 ? w->blocks : 1);
    const int64_t rows = v_bytes <= s->target->l2_bytes / 2 ? 1 : SHARING_ROWS;
    w->panel = w->tile.rows;
    w->panels = w->task_panels = ceil_div(filters, w->panel);
    w->mc = w->blocks > 1 ? w->panels * w->panel : even_block(filters, rows, w->panel);
    w->tasks = ceil_div(w->patches, nr);
    w->task_slices = ceil_div(w->slices, ceil_div(tasks_wanted(s), w->tasks));
    w->tasks *= ceil_div(w->slices, w->task_slices);
    w->filter_bytes = PLANE_BYTES * w->blocks * w->panels * (w->channels * w->panel + s->lanes);
    w->scratch_bytes = v_bytes + PLANE_BYTES * (w->mc * nr + s->lanes);
}

static void size_along_channels(const Scheduler *s, Winograd *w) {
    w->tile = best_tile(s, MANY_PATCHES, w->c.filters, true);
    w->panel = (int64_t)w->tile.vectors * s->lanes;
    w->panels = w->task_panels = ceil_div(w->c.filters, w->panel);
    w->filter_bytes = PLANE_BYTES * w->blocks * w->panels * (w->channels * w->panel + s->lanes);
    const bool filters_fit = w->filter_bytes <= s->target->l2_bytes / 2;
    if (s->graph->sizes_vary) {
        w->mc = even_block(SHARING_ROWS, filters_fit ? 1 : SHARING_ROWS, w->tile.rows);
    } else {
        Tile *tile = &w->tile;
        if (tile->rows > 4 &&
            round_up(w->patches, tile->rows - 1) * 21 < round_up(w->patches, tile->rows) * 20)
            tile->rows--;
        /* Threads that share out few patches would each read all the filters. */
        const int64_t share = filters_fit || w->patches > 2LL * SHARING_ROWS || w->panels < 2
                                  ? ceil_div(w->patches, s->threads)
                                  : w->patches;
        w->mc = even_block(share, filters_fit ? 1 : SHARING_ROWS * 5 / 4, tile->rows);
    }
    const int64_t strips = ceil_div(w->patches, w->mc);
    if (strips < s->threads)
        w->task_panels = ceil_div(w->panels, s->threads / strips);
    w->tasks = strips * ceil_div(w->panels, w->task_panels);
    const int64_t row_floats = w->blocks * round_up(w->channels, s->lanes) + w->panel;
    w->scratch_bytes = PLANE_BYTES * (w->mc * row_floats + (w->blocks + 1) * s->lanes);
}

/* How many vectors the transforms take for each patch and channel. */
static double vectors_per_patch(const Scheduler *s, const Winograd *w) {
    if (w->channels_last)
        return (double)ceil_div(w->channels, s->lanes) / (double)w->channels;
    const int64_t nr = (int64_t)w->tile.vectors * s->lanes;
    const bool tasks_split_spans = w->patches_across % s->lanes && nr % w->patches_across;
    return (double)ceil_div(w->patches_across, s->lanes) / (double)w->patches_across +
           (tasks_split_spans ? 1 / (double)nr : 0);
}

/* Where sizes vary, small ones are not worth a binary of their own, and are judged as large. */
static bool weights_count(const Scheduler *s, const Winograd *w) {
    return !w->frozen && !s->graph->sizes_vary;
}

/* Sizes the convolution for rows of so many patches. Returns its cycles, at two products of vectors
 * in each. */
static double size_for(const Scheduler *s, Winograd *w, int64_t patches_across) {
    const Stencil *c = &w->c;
    w->patches_across = patches_across;
    w->patches = w->images * ceil_div(w->y->positions, 2) * patches_across;
    (w->channels_last ? size_along_channels : size_along_rows)(s, w);

    const double channels = (double)w->channels, filters = (double)(w->panels * w->panel);
    const double planes = (double)(products_along(w->y) * products_along(w->x));
    const double in = gathering(s, w->image, w->channels_last ? c->channel_axes : w->x->position);
    const double out = gathering(s, NULL, w->channels_last ? c->filter_axes : w->x->position);
    const double pixels =
        planes / 16 * (PIXEL_CYCLES * fmax(1, in / 2) + 4 * load_cost(s, w->image));
    const double slices =
        (double)(w->task_slices + w->layers - 1) / (double)(w->task_slices * w->layers);
    const double transforms =
        channels * slices * pixels + filters * OUTPUT_CYCLES * fmax(1, out / 2);
    /* A short product spends its time loading and storing the sums of earlier blocks. */
    const double products = planes * (channels + (w->blocks > 1 ? 4 : 0)) * filters / 2 / s->lanes;
    const int64_t tile = s->graph->sizes_vary ? 1
                         : w->channels_last   ? w->tile.rows
                                              : w->tile.vectors * s->lanes;
    const double weights = weights_count(s, w) ? (double)w->blocks * channels * filters : 0;
    return (double)(round_up(w->patches, tile) * w->slices) *
               (products + transforms * vectors_per_patch(s, w)) +
           weights * FILTER_CYCLES / s->lanes;
}

static double direct_cycles(const Scheduler *s, const Winograd *w) {
    enum { STORE_CYCLES = 6, PACKING_CYCLES = 12 };
    const Stencil *c = &w->c;
    const double depth = (double)(c->taps * c->channels);
    const int64_t unit = s->graph->sizes_vary ? 2 : 1;
    const double positions =
        (double)(c->images * round_up(w->y->positions, unit) * round_up(w->x->positions, unit));
    return (positions * (depth * 0.53 + STORE_CYCLES) +
            (weights_count(s, w) ? depth * PACKING_CYCLES : 0)) *
           (double)c->filters / s->lanes;
}

static void emit_filters(const Scheduler *s, const Winograd *w, int buffer, bool packs) {
    SIZES(s, {"CHANNELS", w->channels}, {"FILTERS", w->c.filters});
    CONSTANTS(s, {"TAPS_Y", w->y->taps}, {"TAPS_X", w->x->taps}, {"TAPS", w->y->taps * w->x->taps},
              {"PANEL", w->panel}, {"PACKS_FILTERS", packs});
    (packs ? emit_scratch : emit_prepared)(s->emitter, "PACKED_FILTERS", buffer);
    emit_filter_hook(s, w->c.filter,
                     (FilterAxes){.filters = w->c.filter_axes,
                                  .channels = w->channel_axes,
                                  .taps = axes_joined(w->y->tap, w->x->tap)});
}

static void emit_hooks(const Scheduler *s, const Winograd *w) {
    Frame frame = {{{"image", w->image_axes},
                    {"channel", w->layers > 1 ? w->c.channel_axes : w->channel_axes},
                    {"z", w->slice_axis},
                    {"y", w->y->position},
                    {"x", w->x->position}},
                   w->channels_last ? 1 : 4,
                   s->lanes,
                   .unaligned = !w->channels_last,
                   .loads_zeros = true};
    emit_condition_hook(s->emitter, s->lanes);
    emit_load_hook(s->emitter, "load_image", w->image, &frame);
    frame.coordinate[1] = (Coordinate){"filter", w->c.filter_axes};
    emit_store_hook(s->emitter, "store", &frame);
}

static void emit_winograd(const Scheduler *s, const Winograd *w) {
    const bool large = comes_from_memory(s, w->image) || comes_from_memory(s, NULL);
    CONSTANTS(s, {"MR", w->tile.rows}, {"NR_VECTORS", w->tile.vectors},
              {"CHANNELS_LAST", w->channels_last}, {"LAYERS", w->layers},
              {"LIGHT_HOOK", load_cost(s, w->image) <= UNROLLED_COST});
    SIZES(s, {"MC", w->mc}, {"PREFETCH_FILTERS", w->filter_bytes > s->target->l2_bytes / 2});
    ARGUMENTS(s, {"IMAGES", w->images}, {"HEIGHT", w->y->positions}, {"WIDTH", w->x->positions},
              {"PATCHES_ACROSS", w->patches_across}, {"TASK_PANELS", w->task_panels},
              {"TASKS_PER_CLAIM", tasks_per_claim(s, w->tasks)}, {"PREFETCH", large});
    const Interval slices = w->layers > 1 ? w->c.side[SIDE_Z].pixels : (Interval){0};
    emit_each(w->layers > 1 ? emit_argument : emit_constant, s->emitter,
              (Constant[]){{"SLICES", w->slices},
                           {"TASK_SLICES", w->task_slices},
                           {"FIRST_SLICE", slices.low},
                           {"END_SLICE", slices.high + 1}},
              4);
    add_sized_scratch(s, w->scratch_bytes, s->threads);
    const int buffer = plan_add_buffer(s->emitter->schedule->plan, w->filter_bytes);
    if (w->frozen) {
        const Scheduler once = preparation_start(s);
        emit_filters(&once, w, buffer, true);
        add_launch(&once, "contract, transforming filters", "winograd_filters.c", 0);
    }
    emit_filters(s, w, buffer, !w->frozen);
    emit_hooks(s, w);
    if (w->channels_last)
        add_launch(s, "contract, Winograd along channels", "winograd_channels.c",
                   (w->c.filters | w->panel) % LINE_FLOATS ? 0 : w->c.filters);
    else
        add_launch(s, "contract, Winograd along rows", "winograd_rows.c", 0);
}

bool cpu_schedule_winograd(Scheduler *s) {
    Winograd w = {.y = &w.c.side[SIDE_Y], .x = &w.c.side[SIDE_X]};
    const Stencil *c = &w.c;
    if (s->kernel->work->tf32 || !contraction_as_stencil(s->kernel->work, &w.c) || c->groups > 1 ||
        c->phases > 1 || !has_unit_steps(w.y) || !has_unit_steps(w.x) || w.x->taps < 3 ||
        w.y->taps * w.x->taps > MOST_TAPS)
        return false;
    const Side *z = &c->side[SIDE_Z];
    int64_t planes[] = {z->taps, 1, 1};
    int64_t halo[] = {0, round_up(w.y->taps, 3) - 1, round_up(w.x->taps, 3) - 1};
    w.image = stencil_planes(s->graph, c, planes, halo);
    w.frozen = c->filter->frozen;
    w.channels_last = cost_along(s, &w, c->channel_axes, c->filter_axes) <
                      cost_along(s, &w, w.x->position, w.x->position);
    w.channel_axes = w.channels_last ? axes_joined(z->tap, c->channel_axes)
                                     : axes_joined(c->channel_axes, z->tap);
    w.channels = c->channels * z->taps;
    w.layers = w.task_slices = 1;
    if (!w.channels_last && z->taps > 1 && has_unit_steps(z)) {
        w.layers = z->taps;
        w.slice_axis = z->position;
        planes[SIDE_Z] = 1, halo[SIDE_Z] = z->taps - 1;
        w.image = stencil_planes(s->graph, c, planes, halo);
    }
    w.image_axes = axes_without(c->image_axes, w.slice_axis);
    w.slices = axes_extent(w.slice_axis, &c->image->shape);
    w.images = c->images / w.slices;
    w.blocks = ceil_div(w.y->taps, 3) * ceil_div(w.x->taps, 3);

    /* Rows of whole vectors may be worth some dead patches. */
    const int64_t across = ceil_div(w.x->positions, 2), whole = round_up(across, s->lanes);
    const bool rounds = !w.channels_last && size_for(s, &w, whole) < size_for(s, &w, across);
    const double cycles = size_for(s, &w, rounds ? whole : across);
    if (convolves_in_pairs(s, c->channels) || cycles >= direct_cycles(s, &w) ||
        w.filter_bytes > LARGEST_FILTER_BYTES)
        return false;
    emit_winograd(s, &w);
    return true;
}
