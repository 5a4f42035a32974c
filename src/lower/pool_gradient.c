/* The gradients of pools. Each element adds up what comes back from the windows that cover it.
 * A maximum's gradient goes to one element only, which on a CPU is quicker as a scatter. */
#include "lower/formula.h"
#include "lower/indexing.h"
#include "lower/pool.h"

/* The call of the pool itself: all the arguments but the first, which is the gradient. */
static Call without_gradient(const Call *call) {
    Call forward = *call;
    for (int i = 1; i < call->count; i++)
        forward.arg[i - 1] = call->arg[i];
    return forward;
}

static Node *gradient_for(const Call *call, const Pool *pool) {
    demand_same_dtype(call->arg[0].tensor, call->arg[1].tensor);
    demand_shape(call->graph, "the gradient", call->arg[0].tensor, pool->result);
    return widened(call->graph, call->arg[0].tensor);
}

static Value as_input(const Call *call, Node *gradient) {
    return tensor_value(ir_cast(call->graph, gradient, call->arg[1].tensor->dtype));
}

/* From one value for each window to [the input's axes..., candidates...]. With a stride of 2 and
 * no padding, element i has the candidates i / 2, i / 2 - 1... as far as a window spans. */
static Node *covering(const Pool *pool, Node *by_window) {
    Shape shape = pool->x->shape;
    Affine index[MAX_RANK];
    identity_index(index, shape.rank);
    for (int i = 0; i < pool->spatial; i++) {
        const Window *window = &pool->window[i];
        by_window = repeat_each(pool->graph, by_window, pool->outer + i, window->stride);
        index[pool->outer + i].offset = window->padding;
        index[pool->outer + i].step[shape.rank] = -window->stride;
        shape_append(&shape, ceil_div(window_span(window), window->stride));
    }
    return ir_padded_view(pool->graph, by_window, shape, index, (Scalar){0});
}

static Node *shared_among_taps(const Pool *pool, Node *shares) {
    Graph *g = pool->graph;
    Node *terms = covering(pool, shares);
    for (int i = 0; i < pool->spatial; i++) {
        const Window *window = &pool->window[i];
        if (window->taps % window->stride == 0)
            continue;
        const Axes placed = AXES(pool->outer + i, pool->x->shape.rank + i);
        const Shape plane =
            SHAPE(terms->shape.dim[placed.axis[0]], terms->shape.dim[placed.axis[1]]);
        Node *padded = plus(g, positions(g, plane, 0), (double)window->padding);
        Node *tap = add(g, ir_binary(g, OP_REM, padded, like(g, padded, (double)window->stride)),
                        times(g, positions(g, plane, 1), (double)window->stride));
        Node *covers =
            ir_spread(g, less(g, tap, like(g, tap, (double)window->taps)), terms->shape, placed);
        terms = where(g, covers, terms, like(g, terms, 0));
    }
    return ir_reduce(g, REDUCE_SUM, terms, pool->spatial);
}

static Value lower_average_gradient(const Call *call) {
    Graph *g = call->graph;
    const Call forward = without_gradient(call);
    const Pool pool = sliding_pool(&forward, NULL, forward.arg[4].integer);
    const Value *override = &forward.arg[6];
    Node *divisor = override->kind == VALUE_NONE
                        ? divisor_of(&pool, forward.arg[5].integer)
                        : operand_as(g, override, pool.x->dtype, pool.result);
    return as_input(call, shared_among_taps(&pool, divide(g, gradient_for(call, &pool), divisor)));
}

/* Element i lies in the windows from floor(i * count / extent) to ceil((i + 1) * count / extent).
 */
static Node *shared_adaptively(Graph *g, Node *shares, int axis, int64_t extent) {
    const int64_t count = shares->shape.dim[axis];
    if (extent % count == 0)
        return repeat_each(g, shares, axis, extent / count);
    const Shape plane = SHAPE(extent, ceil_div(count, extent) + 1);
    Node *scaled_start = times(g, positions(g, plane, 0), (double)count);
    Node *window = add(g, over(g, scaled_start, (double)extent), positions(g, plane, 1));
    Node *covers = less(g, times(g, window, (double)extent), plus(g, scaled_start, (double)count));
    Shape shape = shares->shape;
    shape.dim[axis] = extent;
    shape_append(&shape, plane.dim[1]);
    const Axes placed = AXES(axis, shape.rank - 1);
    window = ir_spread(g, window, shape, placed);
    Node *terms =
        gathered(g, shares, AXES(axis), &window, axes_without(axes_range(0, shape.rank), placed));
    return ir_reduce(g, REDUCE_SUM,
                     where(g, ir_spread(g, covers, shape, placed), terms, like(g, terms, 0)), 1);
}

/* The adaptive pool that would have given a result like the gradient. */
static Pool adaptive_pool_for(const Call *call) {
    const Shape *result = &call->arg[0].tensor->shape;
    const int spatial = call->row->variant;
    DEMAND(result->rank > spatial, "the gradient has too few axes");
    Value sizes[MAX_SPATIAL];
    for (int i = 0; i < spatial; i++)
        sizes[i] = integer_value(result->dim[result->rank - spatial + i]);
    Call forward = without_gradient(call);
    forward.arg[1] = (Value){VALUE_LIST, .count = spatial, .items = sizes};
    return adaptive_pool(&forward);
}

static Value lower_adaptive_average_gradient(const Call *call) {
    const Pool pool = adaptive_pool_for(call);
    Node *shares = divide(call->graph, gradient_for(call, &pool), divisor_of(&pool, false));
    for (int axis = pool.outer; axis < pool.result.rank; axis++)
        shares = shared_adaptively(call->graph, shares, axis, pool.x->shape.dim[axis]);
    return as_input(call, shares);
}

static Node *peaks_for(const Call *call, const Pool *pool) {
    Node *peaks = call->arg[call->count - 1].tensor;
    DEMAND(peaks->dtype == I64, "the indices must be i64");
    demand_shape(call->graph, "the indices", peaks, pool->result);
    return peaks;
}

static Value scattered_to_peaks(const Call *call, const Pool *pool) {
    return as_input(call, sums_by_place(call, gradient_for(call, pool), peaks_for(call, pool),
                                        pool->x->shape, pool->outer));
}

static Value lower_max_gradient(const Call *call) {
    Graph *g = call->graph;
    const Call forward = without_gradient(call);
    const Pool pool = sliding_pool(&forward, &forward.arg[4], forward.arg[5].integer);
    if (call->options->device != BALUN_CUDA)
        return scattered_to_peaks(call, &pool);
    Node *terms = covering(&pool, gradient_for(call, &pool));
    Node *place = ir_spread(g, numbered_from(g, pool.x->shape, pool.outer), terms->shape,
                            axes_range(pool.outer, pool.result.rank));
    Node *is_peak = ir_binary(g, OP_EQ, covering(&pool, peaks_for(call, &pool)), place);
    return as_input(
        call, ir_reduce(g, REDUCE_SUM, where(g, is_peak, terms, like(g, terms, 0)), pool.spatial));
}

static Value lower_adaptive_max_gradient(const Call *call) {
    const Pool pool = adaptive_pool_for(call);
    return scattered_to_peaks(call, &pool);
}

#define GRADIENT "Tensor grad_output, Tensor self"
#define SLIDING GRADIENT ", int[] kernel_size, int[] stride, int[] padding, "
#define AVERAGE                                                                                    \
    SLIDING "bool ceil_mode, bool count_include_pad, int? divisor_override", lower_average_gradient
#define MAXIMUM SLIDING "int[] dilation, bool ceil_mode, Tensor indices", lower_max_gradient

const Operator pool_gradient_operators[] = {
    {"avg_pool2d_backward", AVERAGE, 2},
    {"avg_pool3d_backward", AVERAGE, 3},
    {"max_pool2d_with_indices_backward", MAXIMUM, 2},
    {"max_pool3d_with_indices_backward", MAXIMUM, 3},
    {"_adaptive_avg_pool2d_backward", GRADIENT, lower_adaptive_average_gradient, 2},
    {"_adaptive_avg_pool3d_backward", GRADIENT, lower_adaptive_average_gradient, 3},
    {"adaptive_max_pool2d_backward", GRADIENT ", Tensor indices", lower_adaptive_max_gradient, 2},
    {"adaptive_max_pool3d_backward", GRADIENT ", Tensor indices", lower_adaptive_max_gradient, 3},
    {0},
};
