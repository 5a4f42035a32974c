/* Pools whose windows slide along the last axis, which is contiguous or else the channels are. */
#include "cpu/schedule.h"

#include "ir/view.h"

#include <math.h>

enum {
    LINES_FLOATS = 4096, /* The templates keep them on the stack, and in L1. */
    MOST_TAPS = 128,     /* Either way. The sums are not blocked. */
    WIDEST_STRIDE = 16,
    WIDEST_SPAN = 1024,
    MOST_INLINED_TAPS = 4,
    GROUP_FLOATS = 512,
    WIDEST_BLOCK = 128,
    UNROLLED_COST = 160,
};

/* Along the last axis of what a view of windows reads. */
typedef struct Slide {
    int position, tap; /* Axes of the view. */
    int64_t start, stride, taps, dilation, depth;
} Slide;

static bool pads_with_nothing(const Node *reduce) {
    const Node *windows = reduce->args[0];
    const double neutral = reduce->reducer == REDUCE_SUM   ? 0
                           : reduce->reducer == REDUCE_MAX ? -INFINITY
                                                           : INFINITY;
    return !windows->padded || windows->value.real == neutral;
}

static bool find_slide(const Node *reduce, Slide *slide) {
    const Node *windows = reduce->args[0];
    const Reducer reducer = reduce->reducer;
    if (!view_is_open(windows) || reduce->dtype != F32 || !windows->args[0]->shape.rank ||
        (reducer != REDUCE_SUM && reducer != REDUCE_MAX && reducer != REDUCE_MIN) ||
        !pads_with_nothing(reduce))
        return false;
    const int last = windows->args[0]->shape.rank - 1;
    const Affine *index = &windows->view[last];
    *slide = (Slide){-1, -1, index->offset};
    for (int axis = 0; axis < windows->shape.rank; axis++) {
        int *role = axis < reduce->shape.rank ? &slide->position : &slide->tap;
        if (!index->step[axis])
            continue;
        for (int row = 0; row < last; row++)
            if (windows->view[row].step[axis])
                return false;
        if (*role >= 0 || index->step[axis] < 0)
            return false;
        *role = axis;
    }
    if (slide->position < 0 || slide->tap < 0)
        return false;
    slide->stride = index->step[slide->position];
    slide->dilation = index->step[slide->tap];
    slide->taps = windows->shape.dim[slide->tap];
    slide->depth = node_elements(windows) / node_elements(reduce) / slide->taps;
    return slide->taps <= MOST_TAPS && slide->depth <= MOST_TAPS &&
           slide->stride <= WIDEST_STRIDE && slide->taps * slide->dilation <= WIDEST_SPAN &&
           slide->start >= -WIDEST_SPAN;
}

bool cpu_pools_apart(const Node *reduce) {
    Slide slide;
    return find_slide(reduce, &slide) &&
           (slide.taps * slide.depth > MOST_INLINED_TAPS || slide.stride > 2);
}

/* The windows' rows, each with all the elements of the input's. */
static Node *whole_rows(Graph *graph, const Node *windows, const Slide *slide) {
    Node *source = windows->args[0];
    const int last = source->shape.rank - 1;
    Affine index[MAX_RANK] = {0};
    for (int row = 0; row < last; row++)
        index[row] = windows->view[row];
    index[last].step[slide->position] = 1;
    Shape shape = windows->shape;
    shape.dim[slide->position] = source->shape.dim[last];
    shape.dim[slide->tap] = 1;
    return ir_padded_view(graph, source, shape, index, windows->value);
}

/* With no `channels`, lanes run along the rows. */
static void add_pool(Scheduler *s, Node *x, const Slide *slide, Axes channels) {
    const Node *reduce = s->kernel->work;
    const Axes position = AXES(slide->position);
    const Axes kept =
        axes_without(axes_range(0, reduce->shape.rank), axes_joined(position, channels));
    const int64_t columns = reduce->shape.dim[slide->position], rows = axes_extent(kept, &x->shape);
    const int64_t width = x->shape.dim[slide->position], span = slide->taps * slide->dilation;
    const int64_t channel_count = axes_extent(channels, &x->shape);
    const int cost = (int)slide->depth * (load_cost(s, x) + 1);
    choose_threads(s, (double)node_elements(reduce) / s->lanes *
                          (double)(slide->stride * (cost + slide->taps) + store_cost(s)));
    if (channels.count) {
        const int64_t block =
            even_block(channel_count, min_of(WIDEST_BLOCK, LINES_FLOATS / 4 / span), s->lanes);
        SIZES(s, {"CHANNELS", channel_count}, {"BLOCK", block});
        ARGUMENTS(
            s, {"TILE", even_block(columns, (LINES_FLOATS / block - span) / slide->stride + 1, 1)});
    } else {
        /* A line starts and ends on whole vectors, and so do the taps that are loaded from it. */
        const int64_t margin = round_up(span, s->lanes) + 2LL * s->lanes;
        const int64_t tile = even_block(columns, GROUP_FLOATS / slide->stride, s->lanes);
        const int64_t line = tile * slide->stride + margin;
        ARGUMENTS(s, {"TILE", tile}, {"LINE", line}, {"GROUP", ceil_div(GROUP_FLOATS, line)});
    }
    CONSTANTS(s, {"LINES_FLOATS", LINES_FLOATS}, {"DEPTH", slide->depth}, {"TAPS", slide->taps},
              {"STRIDE", slide->stride}, {"DILATION", slide->dilation}, {"START", slide->start},
              {"LIGHT_HOOK", cost <= UNROLLED_COST});
    SIZES(s, {"ROWS", rows}, {"COLUMNS", columns}, {"WIDTH", width});
    add_prefetch(s, comes_from_memory(s, x), width * channel_count, slide->stride * channel_count);
    emit_reducer(s->emitter, reduce);
    emit_condition_hook(s->emitter, s->lanes);
    const Axes depth = axes_range(reduce->shape.rank, x->shape.rank);
    const Frame load = {{{"row", kept}, {"depth", depth}, {"at", position}, {"channel", channels}},
                        2 + channels.count,
                        s->lanes,
                        .loads_zeros = true};
    emit_load_hook(s->emitter, "load", x, &load);
    const Frame store = {
        {{"row", kept}, {"column", position}, {"channel", channels}}, 1 + channels.count, s->lanes};
    emit_store_hook(s->emitter, "store", &store);
    if (channels.count)
        add_launch(s, "pool, along channels", "pool_channels.c", streamed_run(s, channel_count));
    else
        add_launch(s, "pool, along rows", "pool_rows.c", streamed_run(s, columns));
}

bool cpu_schedule_pool(Scheduler *s) {
    const Node *reduce = s->kernel->work, *windows = reduce->args[0];
    Slide slide;
    if (!find_slide(reduce, &slide))
        return false;
    Node *x = whole_rows(s->graph, windows, &slide);
    const LaneFit along = lane_fit(s->emitter, x, AXES(slide.position));
    const int channel = along.contiguous_axis;
    if (along.cost <= 2 * lane_fit(s->emitter, x, (Axes){0}).cost)
        add_pool(s, x, &slide, (Axes){0});
    else if (channel >= 0 && channel < reduce->shape.rank &&
             slide.taps * slide.dilation * s->lanes <= LINES_FLOATS / 4)
        add_pool(s, x, &slide, AXES(channel));
    else
        return false;
    return true;
}
