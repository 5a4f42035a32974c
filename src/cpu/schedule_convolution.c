/* Direct convolutions: kernels/convolution.h explains the patch, and its users the tiles. */
#include "cpu/schedule.h"

#include "ir/view.h"
#include "plan/stencil.h"

#include <math.h>

enum {
    MOST_TAPS = 4096,        /* Of all phases. Each has an entry in a table. */
    MOST_INTERLEAVED = 8,    /* Phases along x. The shuffles are their square. */
    WIDEST_BLOCK = 384,      /* Positions. */
    MOST_POSITIONS = 2048,   /* In a block. */
    ENOUGH_POSITIONS = 192,  /* To pay for reading the filters again. */
    BLOCKED_POSITIONS = 256, /* Whose sums can wait between blocks of taps. */
    LONGEST_STRIDE = 4,      /* Past it, windows that do not overlap are better read as a matrix. */
    LIGHT_STORE_COST = 8,
    OUTPUT_LEAD = 96,    /* How many elements ahead of the stores their lines are fetched. */
    IN_PLACE_LEAD = 384, /* The same where nothing is staged, and for pixels too. */
};

typedef struct Direct {
    Stencil c;
    int64_t planes[SIDES], halo[SIDES];
    Node *patch;
    bool along_channels, channels_inside, depthwise;
    bool pairs; /* Then c.channels counts pairs of bfloat16. */
    /* A depthwise convolution along channels has one group, whose filters are the groups. */
    Axes group_axes, filter_axes, channel_axes;
    int64_t groups, filters;
    Tile tile;
    int64_t stack; /* Rows in a tile of convolution_stacks.c, or 1 for the others. */
    int64_t panel, panels, task_panels, block_taps;
    int64_t height, width, block_height, block_width;
} Direct;

static double waste(int64_t extent, int64_t multiple) {
    return (double)round_up(extent, multiple) / (double)extent;
}

/* Taps share a plane unless they lie so far apart that its halo would dwarf a block. */
static void choose_planes(const Scheduler *s, Direct *d) {
    enum { TALLEST_HALO = 16, WIDEST_HALO = 64 };
    for (int i = 0; i < SIDES; i++) {
        const Side *side = &d->c.side[i];
        const int64_t halo = (side->taps - 1) / side->stride * side->dilation;
        const int64_t most = i == SIDE_X ? WIDEST_HALO : TALLEST_HALO;
        const bool shares = i != SIDE_Z && (side->dilation == 1 || halo <= most);
        d->planes[i] = shares ? min_of(side->taps, side->stride) : side->taps;
        d->halo[i] = shares ? halo : 0;
    }
    d->patch = stencil_planes(s->graph, &d->c, d->planes, d->halo);
}

static Axes output_row(const Direct *d) {
    return axes_joined(d->c.side[SIDE_X].position, d->c.side[SIDE_X].phase);
}

/* Cycles for each element, of a hook whose lanes run along `axes`. */
static double hook_cycles(const Scheduler *s, Node *node, Axes axes) {
    const double penalty = gathering(s, node, axes);
    const int64_t length = axes_extent(axes, node ? &node->shape : &s->kernel->root->shape);
    const int cost = node ? load_cost(s, node) : store_cost(s);
    const bool misses = penalty > 2 && comes_from_memory(s, node);
    return ((misses ? 30 : 4) * penalty + 0.5 * cost) * waste(length, s->lanes) / s->lanes;
}

/* On average. */
static double taps_in_a_phase(const Stencil *c) {
    double taps = 1;
    for (const Side *side = c->side; side < c->side + SIDES; side++) {
        int live = 0;
        for (int bit = 0; bit < side->phases * side->taps; bit++)
            live += (int)(side->live_taps >> bit % 64 & 1);
        taps *= live / (double)side->phases;
    }
    return taps;
}

/* By the cycles that an output takes either way. */
static void choose_lanes(const Scheduler *s, Direct *d) {
    const Stencil *c = &d->c;
    const bool depthwise = c->groups > 1 && c->channels == 1 && c->filters == 1;
    const Axes filters = depthwise ? c->group_axes : c->filter_axes;
    const Axes channels = depthwise ? c->group_axes : c->channel_axes;
    const double products = taps_in_a_phase(c) * (double)c->channels / 2 / s->lanes;
    const double staged = (double)(d->planes[SIDE_Z] * d->planes[SIDE_Y] * d->planes[SIDE_X]) *
                          (double)c->channels / (double)(c->filters * c->phases);
    const double by_rows = staged * hook_cycles(s, d->patch, c->side[SIDE_X].position);
    const double by_channels = staged * hook_cycles(s, d->patch, channels);

    const int64_t area = d->height * (d->width + d->halo[SIDE_X]) - d->halo[SIDE_X];
    const double rows =
        products * (double)round_up(area, 2LL * s->lanes) / (double)(d->height * d->width) +
        by_rows + hook_cycles(s, NULL, output_row(d));
    const int64_t count = depthwise ? c->groups : c->filters;
    /* With one vector of filters, every product needs a load of its own. */
    const double across =
        products * waste(count, s->lanes) * (count <= s->lanes && !depthwise ? 1.25 : 1) +
        (depthwise ? by_channels : fmin(by_rows, by_channels)) + hook_cycles(s, NULL, filters);

    d->along_channels = across < rows || c->side[SIDE_X].phases > MOST_INTERLEAVED;
    d->depthwise = d->along_channels && depthwise;
    d->channels_inside = d->depthwise || (d->along_channels && by_channels < by_rows);
    d->group_axes = d->depthwise ? (Axes){0} : c->group_axes;
    d->filter_axes = d->depthwise ? filters : c->filter_axes;
    d->channel_axes = d->depthwise ? channels : c->channel_axes;
    d->groups = d->depthwise ? 1 : c->groups;
    d->filters = d->depthwise ? c->groups : c->filters;
}

/* A panel's width depends on the filters alone, so frozen ones are packed once for all shapes. */
static void choose_panel(const Scheduler *s, Direct *d) {
    const int registers = s->target->isa->registers;
    if (d->along_channels) {
        const int64_t vectors = ceil_div(d->filters, s->lanes), usual = registers / 8;
        d->tile.vectors = (int)(vectors == usual + 1 ? vectors : even_block(vectors, usual, 1));
        d->tile.rows = (int)min_of((registers - 1) / d->tile.vectors - 1, 10);
        d->panel = (int64_t)d->tile.vectors * s->lanes;
    } else {
        d->panel = even_block(d->filters, registers / 4, 1);
        d->tile.rows = (int)d->panel;
        d->tile.vectors = (int)min_of((registers - 1) / (d->panel + 1), 8);
    }
    d->panels = ceil_div(d->filters, d->panel);
    d->task_panels = d->depthwise ? 1 : d->panels;
    const int64_t tap_bytes = 4 * d->c.channels * d->panel;
    d->block_taps = even_block(d->c.taps, s->target->l2_bytes / 8 / tap_bytes, 1);
}

/* Few filters leave registers for several rows. */
static void choose_stack(const Scheduler *s, Direct *d) {
    enum { MOST_FILTERS = 3, FEW_PRODUCTS = 24, TALLEST_STACK = 14, MOST_PRODUCTS = 200 };
    const Side *y = &d->c.side[SIDE_Y];
    const int64_t splats = ceil_div(y->taps, d->planes[SIDE_Y]) * d->filters;
    const int64_t most = min_of((s->target->isa->registers - 1 - splats) / d->filters,
                                min_of(MOST_PRODUCTS / (y->taps * d->filters), TALLEST_STACK));
    const bool suits = !d->along_channels && !d->pairs && d->filters <= MOST_FILTERS &&
                       taps_in_a_phase(&d->c) == (double)d->c.taps && d->c.phases == 1 &&
                       y->taps > d->planes[SIDE_Y] && y->dilation <= 2 && most >= 4;
    /* With little to do, what counts is that memory takes whole rows better than stacks. */
    const bool waits = !s->graph->sizes_vary && comes_from_memory(s, NULL) &&
                       d->c.taps * d->c.channels <= FEW_PRODUCTS;
    d->stack = !suits || waits ? 1 : s->graph->sizes_vary ? most : even_block(d->height, most, 1);
}

static int64_t plane_count(const Direct *d) {
    return d->planes[SIDE_Z] * d->planes[SIDE_Y] * d->planes[SIDE_X];
}

static int64_t patch_channels(const Direct *d) {
    return d->depthwise ? d->panel : d->c.channels;
}

/* Room for one channel of a plane. An odd number of lines spreads the channels over the cache. */
static int64_t patch_area(const Direct *d) {
    const int64_t area = (round_up(d->block_height, d->stack) + d->halo[SIDE_Y]) *
                         (d->block_width + d->halo[SIDE_X]);
    return d->channels_inside ? area : (ceil_div(area, LINE_FLOATS) | 1) * LINE_FLOATS;
}

static int64_t patch_bytes(const Direct *d) {
    return 4 * plane_count(d) * patch_channels(d) * patch_area(d);
}

static int64_t task_count(const Direct *d) {
    return d->c.images * d->groups * ceil_div(d->height, d->block_height) *
           ceil_div(d->width, d->block_width) * ceil_div(d->panels, d->task_panels);
}

static int64_t filter_bytes(const Direct *d) {
    return 4 * d->groups * d->c.phases * d->panels * d->c.taps * d->c.channels * d->panel;
}

static bool blocks_taps(const Direct *d) {
    return d->along_channels && d->block_taps < d->c.taps;
}

/* Keeps rows whole for as long as the block is taller than its halo. */
static bool cut_block(const Scheduler *s, Direct *d) {
    const int64_t unit = 3LL * s->lanes;
    const int64_t rows = even_block(d->height, d->block_height * 7 / 8, d->stack);
    const int64_t columns = even_block(d->width, d->block_width * 7 / 8, unit);
    const bool narrows = columns < d->block_width;
    if (rows < d->block_height && (!narrows || d->block_height > 2 * d->halo[SIDE_Y]))
        d->block_height = rows;
    else if (narrows)
        d->block_width = columns;
    else
        return false;
    return true;
}

static void choose_blocks(const Scheduler *s, Direct *d) {
    const int64_t l2_bytes = s->target->l2_bytes;
    const int64_t most = blocks_taps(d) ? BLOCKED_POSITIONS : MOST_POSITIONS;
    /* A depthwise convolution reads its patch for a single product, so that had better be in L1. */
    const int64_t room = d->c.channels * d->c.filters == 1 ? l2_bytes / 32 : l2_bytes / 4;
    d->block_height = d->height;
    d->block_width = min_of(d->width, even_block(d->width, WIDEST_BLOCK, 3LL * s->lanes));
    for (bool too_large = true; too_large;) {
        const int64_t positions = d->block_height * d->block_width;
        const bool is_small = positions <= ENOUGH_POSITIONS || d->block_height <= d->halo[SIDE_Y];
        too_large =
            (positions > most || patch_bytes(d) > (is_small ? 4 * room : room)) && cut_block(s, d);
    }
    /* Many tasks balance by themselves; a few must divide among the threads. */
    while (task_count(d) < tasks_wanted(s) && task_count(d) % s->threads) {
        const bool filters_weigh =
            filter_bytes(d) / d->groups * d->task_panels / d->panels > patch_bytes(d);
        if ((filters_weigh && d->task_panels > 1) || !cut_block(s, d)) {
            if (d->task_panels == 1)
                break;
            d->task_panels = even_block(d->panels, d->task_panels - 1, 1);
        }
    }
}

/* For one panel and phase of a whole block. */
static int64_t tiles_in_block(const Scheduler *s, const Direct *d, Tile tile) {
    if (d->along_channels)
        return ceil_div(d->block_height * d->block_width, tile.rows);
    if (d->stack > 1)
        return ceil_div(d->block_height, d->stack) * ceil_div(d->block_width, s->lanes);
    const int64_t nr = (int64_t)tile.vectors * s->lanes, pitch = d->block_width + d->halo[SIDE_X];
    return min_of(d->block_height * ceil_div(d->block_width, nr),
                  ceil_div(d->block_height * pitch - d->halo[SIDE_X], nr));
}

/* A tile with fewer positions may waste fewer at the end of a block. */
static void trim_tile(const Scheduler *s, Direct *d) {
    enum { FEWEST_SUMS = 8, OVERHEAD = 1 };
    double least = INFINITY;
    for (Tile tile = d->tile; tile.rows && tile.vectors;
         d->along_channels ? tile.rows-- : tile.vectors--) {
        const int64_t sums = max_of((int64_t)tile.rows * tile.vectors, FEWEST_SUMS);
        const double cycles = (double)(tiles_in_block(s, d, tile) * (sums + OVERHEAD));
        if (cycles < least)
            d->tile = tile, least = cycles;
    }
}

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

/* Where each pixel serves few taps, staging it costs more than testing for padding at each. */
static bool reads_in_place(const Scheduler *s, const Direct *d) {
    const Stencil *c = &d->c;
    const int most_taps = c->side[SIDE_X].stride > 1 ? 25 : 9;
    return d->depthwise && c->phases == 1 && c->taps <= most_taps &&
           taps_in_a_phase(c) == (double)c->taps && load_cost(s, c->image) == 1 &&
           gathering(s, d->patch, d->channel_axes) == 1;
}

static void emit_in_place(const Scheduler *s, Direct *d) {
    for (int i = 0; i < SIDES; i++) {
        d->planes[i] = d->c.side[i].taps;
        d->halo[i] = 0;
    }
    d->patch = stencil_planes(s->graph, &d->c, d->planes, d->halo);
    d->panel = s->lanes;
    d->panels = ceil_div(d->filters, d->panel);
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

/* A small depthwise filter on a plain image is faster as a reduce, which reads it in place. */
static bool needs_no_staging(const Scheduler *s, const Direct *d) {
    const Stencil *c = &d->c;
    return c->channels * c->filters * c->phases == 1 && c->taps <= 9 && !c->image->padded &&
           c->side[SIDE_X].stride == 1 && load_cost(s, c->image) == 1;
}

bool cpu_schedule_convolution(Scheduler *s) {
    Direct d = {0};
    const Stencil *c = &d.c;
    if (s->kernel->work->tf32 || !contraction_as_stencil(s->kernel->work, &d.c) ||
        c->taps * c->phases > MOST_TAPS)
        return false;
    d.height = c->side[SIDE_Y].positions;
    d.width = c->side[SIDE_X].positions;
    choose_planes(s, &d);
    if (plane_count(&d) == c->taps && c->side[SIDE_X].stride > LONGEST_STRIDE)
        return false;
    d.pairs = convolves_in_pairs(s, c->channels);
    d.c.channels /= 1 + d.pairs;
    choose_lanes(s, &d);
    if (!d.along_channels && needs_no_staging(s, &d))
        return false;
    if (reads_in_place(s, &d)) {
        emit_in_place(s, &d);
        return true;
    }
    choose_panel(s, &d);
    choose_stack(s, &d);
    choose_blocks(s, &d);
    if (patch_bytes(&d) > INT32_MAX || filter_bytes(&d) > INT32_MAX)
        return false;
    if (!s->graph->sizes_vary)
        trim_tile(s, &d);
    emit_direct(s, &d);
    return true;
}
