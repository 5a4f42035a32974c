#include "cpu/direct.h"

#include <math.h>

enum {
    MOST_TAPS = 4096,       /* Of all phases. Each has an entry in a table. */
    MOST_INTERLEAVED = 8,   /* Phases along x. The shuffles are their square. */
    WIDEST_BLOCK = 384,     /* Positions. */
    MOST_POSITIONS = 2048,  /* In a block. */
    ENOUGH_POSITIONS = 192, /* To pay for reading the filters again. */
    LONGEST_STRIDE = 4,     /* Past it, windows that do not overlap are better read as a matrix. */
};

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
        const int64_t bits = side->phases * side->taps;
        const int64_t live = bits / 64 * __builtin_popcountll(side->live_taps) +
                             __builtin_popcountll(side->live_taps & ~(UINT64_MAX << bits % 64));
        taps *= (double)live / (double)side->phases;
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

int64_t tiles_in_block(const Scheduler *s, const Direct *d, Tile tile) {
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

/* Where each pixel serves few taps, staging it costs more than testing for padding at each. */
static bool reads_in_place(const Scheduler *s, const Direct *d) {
    const Stencil *c = &d->c;
    const int most_taps = c->side[SIDE_X].stride > 1 ? 25 : 9;
    return d->depthwise && c->phases == 1 && c->taps <= most_taps &&
           taps_in_a_phase(c) == (double)c->taps && load_cost(s, c->image) == 1 &&
           gathering(s, d->patch, d->channel_axes) == 1;
}

/* A small depthwise filter on a plain image is faster as a reduce, which reads it in place. */
static bool needs_no_staging(const Scheduler *s, const Direct *d) {
    const Stencil *c = &d->c;
    return c->channels * c->filters * c->phases == 1 && c->taps <= 9 && !c->image->padded &&
           c->side[SIDE_X].stride == 1 && load_cost(s, c->image) == 1;
}

static void choose_no_patch(const Scheduler *s, Direct *d) {
    for (int i = 0; i < SIDES; i++) {
        d->planes[i] = d->c.side[i].taps;
        d->halo[i] = 0;
    }
    d->patch = stencil_planes(s->graph, &d->c, d->planes, d->halo);
    d->panel = s->lanes;
    d->panels = ceil_div(d->filters, d->panel);
}

bool choose_direct(const Scheduler *s, Direct *d) {
    *d = (Direct){0};
    const Stencil *c = &d->c;
    if (s->kernel->work->tf32 || !contraction_as_stencil(s->kernel->work, &d->c) ||
        c->taps * c->phases > MOST_TAPS)
        return false;
    d->height = c->side[SIDE_Y].positions;
    d->width = c->side[SIDE_X].positions;
    choose_planes(s, d);
    if (plane_count(d) == c->taps && c->side[SIDE_X].stride > LONGEST_STRIDE)
        return false;
    d->pairs = convolves_in_pairs(s, c->channels);
    d->c.channels /= 1 + d->pairs;
    choose_lanes(s, d);
    if (!d->along_channels && needs_no_staging(s, d))
        return false;
    d->in_place = reads_in_place(s, d);
    if (d->in_place) {
        choose_no_patch(s, d);
        return true;
    }
    choose_panel(s, d);
    choose_stack(s, d);
    choose_blocks(s, d);
    if (patch_bytes(d) > INT32_MAX || filter_bytes(d) > INT32_MAX)
        return false;
    if (!s->graph->sizes_vary)
        trim_tile(s, d);
    return true;
}
