/* A pool is a reduce over one view with the axes [outer..., windows..., taps...]. In every row,
 * `variant` is the number of spatial axes. */
#include "lower/pool.h"

#include "lower/formula.h"

#include <math.h>

static Pool pool_of(const Call *call) {
    Node *x = call->arg[0].tensor;
    const int spatial = call->row->variant, outer = x->shape.rank - spatial;
    if (!dtype_is_float(x->dtype))
        fail(BALUN_UNSUPPORTED, "only floating-point tensors are pooled");
    DEMAND(outer == 1 || outer == 2, "the input must have %d or %d axes", spatial + 1, spatial + 2);
    DEMAND(axes_extent(axes_range(outer, x->shape.rank), &x->shape), "a pooled axis is empty");
    return (Pool){call->graph, widened(call->graph, x), spatial, outer, .result = x->shape};
}

static int64_t extent_of(const Pool *pool, int axis) {
    return pool->x->shape.dim[pool->outer + axis];
}

Pool sliding_pool(const Call *call, const Value *dilation, bool overhang) {
    Graph *g = call->graph;
    Pool pool = pool_of(call);
    const Value *stride = call->arg[2].count ? &call->arg[2] : &call->arg[1];
    for (int i = 0; i < pool.spatial; i++) {
        Window *window = &pool.window[i];
        window->taps = window_argument(&call->arg[1], "kernel size", i, pool.spatial, 1);
        window->stride = window_argument(stride, "stride", i, pool.spatial, 1);
        window->padding = window_argument(&call->arg[3], "padding", i, pool.spatial, 0);
        window->dilation = dilation ? window_argument(dilation, "dilation", i, pool.spatial, 1) : 1;
        DEMAND(window->padding <= window->taps / 2,
               "the padding can be at most half the kernel size");
        window->count = window_count(window, extent_of(&pool, i), overhang);
        pool.result.dim[pool.outer + i] = window->count;
        Node *steps = times(g, ir_iota(g, window->count), (double)window->stride);
        pool.start[i] = plus(g, steps, (double)-window->padding);
        pool.end[i] = plus(g, pool.start[i], (double)window_span(window));
    }
    return pool;
}

/* Window i covers floor(i * extent / count) up to ceil((i + 1) * extent / count). Where that is
 * not affine, it is masked out of a wider window that is: 7 into 3 has the windows 0..3, 2..5 and
 * 4..7, at a stride of 2. */
Pool adaptive_pool(const Call *call) {
    Graph *g = call->graph;
    Pool pool = pool_of(call);
    for (int i = 0; i < pool.spatial; i++) {
        const int64_t extent = extent_of(&pool, i);
        const int64_t count = window_argument(&call->arg[1], "output size", i, pool.spatial, 1);
        pool.window[i] = (Window){count, extent / count + extent % count, extent / count, 0, 1};
        pool.masked[i] = extent % count != 0;
        pool.result.dim[pool.outer + i] = count;
        Node *scaled_start = times(g, ir_iota(g, count), (double)extent);
        pool.start[i] = over(g, scaled_start, (double)count);
        pool.end[i] = over(g, plus(g, scaled_start, (double)(extent + count - 1)), (double)count);
    }
    return pool;
}

static Node *windows_of(const Pool *pool, double fill) {
    Graph *g = pool->graph;
    Shape shape = pool->result;
    check_shape(&shape);
    Affine index[MAX_RANK];
    identity_index(index, pool->outer);
    for (int i = 0; i < pool->spatial; i++) {
        index[pool->outer + i] = window_index(&pool->window[i], pool->outer + i, shape.rank);
        shape_append(&shape, pool->window[i].taps);
    }
    Node *windows = ir_padded_view(g, pool->x, shape, index, (Scalar){.real = fill});
    for (int i = 0; i < pool->spatial; i++) {
        if (!pool->masked[i])
            continue;
        const Window *window = &pool->window[i];
        const Shape taps = SHAPE(window->count, window->taps);
        const Affine tap = window_index(window, 0, 1);
        Node *element = ir_view(g, ir_iota(g, extent_of(pool, i)), taps, &tap);
        Node *inside = both(g, at_most(g, ir_spread(g, pool->start[i], taps, AXES(0)), element),
                            less(g, element, ir_spread(g, pool->end[i], taps, AXES(0))));
        inside = ir_spread(g, inside, shape, AXES(pool->outer + i, pool->result.rank + i));
        windows = where(g, inside, windows, like(g, windows, fill));
    }
    return windows;
}

/* Windows that need masks are reduced an axis at a time, so that the first has whole rows. */
static Node *reduced(const Pool *pool, Reducer reducer, double fill) {
    bool masked = false;
    for (int i = 0; i < pool->spatial; i++)
        masked |= pool->masked[i];
    if (!masked)
        return ir_reduce(pool->graph, reducer, windows_of(pool, fill), pool->spatial);
    Node *x = pool->x;
    for (int i = 0; i < pool->spatial; i++) {
        Pool along = *pool;
        along.x = x, along.result = x->shape;
        along.result.dim[pool->outer + i] = pool->window[i].count;
        for (int other = 0; other < pool->spatial; other++) {
            along.masked[other] &= other == i;
            if (other != i)
                along.window[other] = (Window){extent_of(&along, other), 1, 1, 0, 1};
        }
        x = ir_reduce(pool->graph, reducer, windows_of(&along, fill), pool->spatial);
    }
    return x;
}

Node *divisor_of(const Pool *pool, bool counts_padding) {
    Graph *g = pool->graph;
    Shape plane = {0};
    for (int i = 0; i < pool->spatial; i++)
        shape_append(&plane, pool->window[i].count);
    double uniform = 1;
    Node *varying = NULL;
    for (int i = 0; i < pool->spatial; i++) {
        const Window *window = &pool->window[i];
        const int64_t margin = counts_padding ? window->padding : 0,
                      limit = extent_of(pool, i) + margin;
        const int64_t reach = (window->count - 1) * window->stride - window->padding + window->taps;
        if (!pool->masked[i] && margin == window->padding && reach <= limit) {
            uniform *= (double)window->taps;
            continue;
        }
        Node *covered = sub(g, minimum(g, pool->end[i], like(g, pool->end[i], (double)limit)),
                            maximum(g, pool->start[i], like(g, pool->start[i], (double)-margin)));
        covered = ir_spread(g, ir_cast(g, covered, pool->x->dtype), plane, AXES(i));
        varying = varying ? mul(g, varying, covered) : covered;
    }
    Node *divisor =
        varying ? times(g, varying, uniform) : ir_full(g, pool->x->dtype, plane, uniform);
    return ir_broadcast(g, divisor, pool->result);
}

static Value averaged(const Call *call, const Pool *pool, Node *divisor) {
    Graph *g = call->graph;
    Node *sum = reduced(pool, REDUCE_SUM, 0);
    return tensor_value(ir_cast(g, divide(g, sum, divisor), call->arg[0].tensor->dtype));
}

static Value lower_average_pool(const Call *call) {
    const Pool pool = sliding_pool(call, NULL, call->arg[4].integer);
    const Value *override = &call->arg[6];
    if (override->kind == VALUE_NONE)
        return averaged(call, &pool, divisor_of(&pool, call->arg[5].integer));
    DEMAND(override->integer != 0, "the divisor cannot be 0");
    return averaged(call, &pool, operand_as(call->graph, override, pool.x->dtype, pool.result));
}

static Value lower_adaptive_average_pool(const Call *call) {
    const Pool pool = adaptive_pool(call);
    return averaged(call, &pool, divisor_of(&pool, false));
}

/* Of each window, the first tap that holds its peak; but eager takes the last NaN. Taps are ranked
 * by those rules, from 0 for ties and from the number of taps for NaNs. */
static Node *peak_tap(const Pool *pool, Node *windows, Node *peak) {
    Graph *g = pool->graph;
    const Axes axes = axes_range(pool->result.rank, windows->shape.rank);
    const int64_t taps = axes_extent(axes, &windows->shape);
    const int64_t plane = axes_extent(axes_range(pool->outer, pool->result.rank), &pool->x->shape);
    const DType exact = max_of(taps, plane) < 1 << 21 ? F32 : F64; /* The quickest in kernels. */
    Affine row_major_tap = row_major(&windows->shape);
    for (int axis = 0; axis < pool->result.rank; axis++)
        row_major_tap.step[axis] = 0;
    Node *tap = ir_view(g, ir_cast(g, ir_iota(g, taps), exact), windows->shape, &row_major_tap);
    Node *ties = ir_binary(g, OP_EQ, windows, unreduce(g, peak, windows->shape, axes));
    Node *rank = where(g, ties, sub(g, like(g, tap, (double)taps - 1), tap), like(g, tap, -1));
    rank = where(g, is_nan(g, windows), plus(g, tap, (double)taps), rank);
    Node *best = plus(g, ir_reduce(g, REDUCE_MAX, rank, axes.count), (double)-taps);
    return maximum(g, best, sub(g, like(g, best, -1), best));
}

/* Where each window's maximum lies in its row-major plane of the input. */
static Node *maximum_position(const Pool *pool, Node *tap) {
    Graph *g = pool->graph;
    Node *position = like(g, tap, 0);
    double place = 1;
    for (int i = pool->spatial - 1; i >= 0; i--) {
        const Window *window = &pool->window[i];
        REQUIRE(window->dilation > 0);
        Node *outer_taps = i ? ir_unary(g, OP_FLOOR, over(g, tap, (double)window->taps)) : NULL;
        Node *own_tap = i ? sub(g, tap, times(g, outer_taps, (double)window->taps)) : tap;
        Node *start = ir_cast(g, pool->start[i], tap->dtype);
        const Axes placed = AXES(pool->outer + i);
        Node *origin = plus(g, times(g, ir_iota(g, window->count), (double)window->stride),
                            (double)-window->padding);
        Node *element = add(g, ir_spread(g, ir_cast(g, origin, tap->dtype), pool->result, placed),
                            times(g, own_tap, (double)window->dilation));
        /* A window of -inf ties with its padding, and then the first real element is meant. */
        Node *shifted =
            plus(g, pool->start[i], (double)round_up(window->padding, window->dilation));
        Node *wrapped =
            window->dilation == 1
                ? like(g, start, 0)
                : ir_binary(g, OP_REM, shifted, like(g, shifted, (double)window->dilation));
        Node *first = maximum(g, start, ir_cast(g, wrapped, tap->dtype));
        element = maximum(g, element, ir_spread(g, first, pool->result, placed));
        position = add(g, position, times(g, element, place));
        place *= (double)extent_of(pool, i);
        tap = outer_taps;
    }
    return ir_cast(g, position, I64);
}

static Value maxima(const Call *call, const Pool *pool) {
    Graph *g = call->graph;
    Node *windows = windows_of(pool, -INFINITY);
    Node *peak = reduced(pool, REDUCE_MAX, -INFINITY);
    Node *results[] = {ir_cast(g, peak, call->arg[0].tensor->dtype),
                       maximum_position(pool, peak_tap(pool, windows, peak))};
    return tensors_value(g, results, COUNT_OF(results));
}

static Value lower_max_pool(const Call *call) {
    const Pool pool = sliding_pool(call, &call->arg[4], call->arg[5].integer);
    return maxima(call, &pool);
}

static Value lower_adaptive_max_pool(const Call *call) {
    const Pool pool = adaptive_pool(call);
    return maxima(call, &pool);
}

#define SLIDING "Tensor self, int[] kernel_size, int[] stride=[], int[] padding=0, "
#define AVERAGE                                                                                    \
    SLIDING "bool ceil_mode=false, bool count_include_pad=true, int? divisor_override=none",       \
        lower_average_pool
#define MAXIMUM SLIDING "int[] dilation=1, bool ceil_mode=false", lower_max_pool
#define ADAPTIVE "Tensor self, int[] output_size"

const Operator pool_operators[] = {
    {"avg_pool2d", AVERAGE, 2},
    {"avg_pool3d", AVERAGE, 3},
    {"max_pool2d_with_indices", MAXIMUM, 2},
    {"max_pool3d_with_indices", MAXIMUM, 3},
    {"_adaptive_avg_pool2d", ADAPTIVE, lower_adaptive_average_pool, 2},
    {"_adaptive_avg_pool3d", ADAPTIVE, lower_adaptive_average_pool, 3},
    {"adaptive_max_pool2d", ADAPTIVE, lower_adaptive_max_pool, 2},
    {"adaptive_max_pool3d", ADAPTIVE, lower_adaptive_max_pool, 3},
    {0},
};
