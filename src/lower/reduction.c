/* Reductions, softmax and scans. */
#include "lower/formula.h"

#include <math.h>

/* What is reduced, and what becomes of its axes. A scalar is taken as one element of a vector. */
typedef struct Reduction {
    Graph *graph;
    Node *x;
    Axes axes;
    bool keeps_axes;
} Reduction;

/* `dim` is an axis, a list of axes, or none. As in ATen, an empty list means all of them. */
static Reduction reduction_of(const Call *call, const Value *dim, const Value *keepdim) {
    Node *input = call->arg[0].tensor, *x = at_least_1d(call->graph, input);
    Axes axes = axes_range(0, x->shape.rank);
    if (dim->kind == VALUE_INTEGER)
        axes = AXES(axis_from(dim->integer, x->shape.rank));
    else if (dim->count)
        axes = axes_from(dim, x->shape.rank);
    return (Reduction){call->graph, x, axes, keepdim->integer && input->shape.rank};
}

/* For the rows that start (self, dim, keepdim). */
static Reduction usual_reduction(const Call *call) {
    return reduction_of(call, &call->arg[1], &call->arg[2]);
}

static Node *reduced(const Reduction *r, Reducer reducer, Node *x) {
    return reduce_axes(r->graph, reducer, x, r->axes);
}

static Node *spread_back(const Reduction *r, Node *x) {
    return unreduce(r->graph, x, r->x->shape, r->axes);
}

static Node *finished(const Reduction *r, Node *result, DType dtype) {
    result = ir_cast(r->graph, result, dtype);
    return r->keeps_axes ? keep_axes(r->graph, result, r->x->shape, r->axes) : result;
}

static double reduced_count(const Reduction *r) {
    return (double)axes_extent(r->axes, &r->x->shape);
}

/* Sums and products of integers are i64 unless a type is named. */
static DType total_dtype(const Node *x, const Value *named) {
    return dtype_or(named, dtype_is_float(x->dtype) ? x->dtype : I64);
}

static Node *as_number(Graph *g, Node *x) {
    return x->dtype == BOOL ? ir_cast(g, x, I64) : widened(g, x);
}

static Value lower_total(const Call *call) {
    const Reduction r = usual_reduction(call);
    const DType dtype = total_dtype(r.x, &call->arg[3]);
    Node *x = as_number(r.graph, ir_cast(r.graph, r.x, dtype));
    return tensor_value(finished(&r, reduced(&r, (Reducer)call->row->variant, x), dtype));
}

static Value lower_mean(const Call *call) {
    const Reduction r = usual_reduction(call);
    Node *x = ir_cast(r.graph, r.x, dtype_or(&call->arg[3], r.x->dtype));
    demand_float(x);
    Node *sum = reduced(&r, REDUCE_SUM, widened(r.graph, x));
    return tensor_value(finished(&r, over(r.graph, sum, reduced_count(&r)), x->dtype));
}

static Node *extreme(const Reduction *r, Reducer reducer) {
    return finished(r, reduced(r, reducer, widened(r->graph, r->x)), r->x->dtype);
}

static Node *extreme_position(const Reduction *r, Reducer reducer) {
    const Reducer finder = reducer == REDUCE_MAX ? REDUCE_ARGMAX : REDUCE_ARGMIN;
    Node *pair = reduced(r, finder, as_number(r->graph, r->x));
    return finished(r, ir_result(r->graph, pair, 1), I64);
}

static Value lower_extreme(const Call *call) {
    const Reduction r = usual_reduction(call);
    return tensor_value(extreme(&r, (Reducer)call->row->variant));
}

static Value lower_extreme_position(const Call *call) {
    const Reduction r = usual_reduction(call);
    return tensor_value(extreme_position(&r, (Reducer)call->row->variant));
}

/* Two reductions, since the position is mostly unused and the value alone is far cheaper. A
 * rewrite joins them otherwise. */
static Value lower_extreme_with_position(const Call *call) {
    const Reduction r = usual_reduction(call);
    const Reducer reducer = (Reducer)call->row->variant;
    return tensors_value(r.graph, (Node *[]){extreme(&r, reducer), extreme_position(&r, reducer)},
                         2);
}

static Value lower_both_extremes(const Call *call) {
    const Reduction r = usual_reduction(call);
    return tensors_value(r.graph, (Node *[]){extreme(&r, REDUCE_MIN), extreme(&r, REDUCE_MAX)}, 2);
}

static Value lower_truth(const Call *call) {
    Graph *g = call->graph;
    const Reduction r = usual_reduction(call);
    const DType dtype = r.x->dtype == U8 ? U8 : BOOL;
    if (call->arg[1].kind == VALUE_LIST && !call->arg[1].count) /* Here it means no axes. */
        return tensor_value(ir_cast(g, ir_cast(g, call->arg[0].tensor, BOOL), dtype));
    Node *truth = reduced(&r, (Reducer)call->row->variant, ir_cast(g, r.x, BOOL));
    return tensor_value(finished(&r, truth, dtype));
}

enum { ROOT = 1, WITH_MEAN = 2 };

static Value lower_variance(const Call *call) {
    Graph *g = call->graph;
    const Reduction r = reduction_of(call, &call->arg[1], &call->arg[3]);
    demand_float(r.x);
    const double count = reduced_count(&r);
    const double correction = call->arg[2].kind == VALUE_NONE ? 1 : call->arg[2].real;
    const Moments moments = moments_over(g, widened(g, r.x), r.axes);
    Node *spread = times(g, moments.variance, count / fmax(count - correction, 0));
    spread = call->row->variant & ROOT ? ir_unary(g, OP_SQRT, spread) : spread;
    Node *results[] = {finished(&r, spread, r.x->dtype), finished(&r, moments.mean, r.x->dtype)};
    return call->row->variant & WITH_MEAN ? tensors_value(g, results, 2) : tensor_value(results[0]);
}

static Node *vector_norm(const Reduction *r, Node *x, double order) {
    Graph *g = r->graph;
    if (order != 0 && reduced_count(r) == 1) /* As in eager, which so avoids overflow. */
        order = 1;
    Node *size = order == 2 ? x : ir_unary(g, OP_ABS, x);
    if (isinf(order))
        return reduced(r, order > 0 ? REDUCE_MAX : REDUCE_MIN, size);
    if (order == 0)
        return reduced(r, REDUCE_SUM, ir_cast(g, ir_cast(g, x, BOOL), x->dtype));
    return power(g, reduced(r, REDUCE_SUM, power(g, size, order)), 1 / order);
}

static Value lower_norm(const Call *call) {
    const Reduction r = reduction_of(call, &call->arg[2], &call->arg[3]);
    Node *x = ir_cast(r.graph, r.x, dtype_or(&call->arg[4], r.x->dtype));
    demand_float(x);
    const double order = call->arg[1].kind == VALUE_NONE ? 2 : call->arg[1].real;
    return tensor_value(finished(&r, vector_norm(&r, widened(r.graph, x), order), x->dtype));
}

static Value lower_logsumexp(const Call *call) {
    Graph *g = call->graph;
    const Reduction r = usual_reduction(call);
    const DType dtype = dtype_is_float(r.x->dtype) ? r.x->dtype : F32;
    Node *x = ir_cast(g, r.x, compute_dtype(dtype));
    if (node_elements(x) == 0)
        return tensor_value(finished(&r, like(g, reduced(&r, REDUCE_SUM, x), -INFINITY), dtype));
    Node *pair = reduced(&r, REDUCE_EXP_SUM, x), *peak = ir_result(g, pair, 0);
    Node *total = add(g, ir_unary(g, OP_LOG, ir_result(g, pair, 1)), peak);
    Node *infinite = equals(g, ir_unary(g, OP_ABS, peak), INFINITY);
    return tensor_value(finished(&r, where(g, infinite, peak, total), dtype));
}

/* For operators whose result has the shape of their first argument. */
static Reduction along(const Call *call, const Value *dim) {
    return reduction_of(call, dim, &(Value){0});
}

static Value shaped_as_input(const Call *call, Node *result, DType dtype) {
    Graph *g = call->graph;
    return tensor_value(ir_reshape(g, ir_cast(g, result, dtype), call->arg[0].tensor->shape));
}

enum { SOFTMAX, LOG_SOFTMAX, SAFE_SOFTMAX /* A row of -inf gives zeros, not NaN. */ };

static Value lower_softmax(const Call *call) {
    Graph *g = call->graph;
    const Reduction r = along(call, &call->arg[1]);
    const DType dtype = call->arg[2].integer ? F32 : dtype_or(&call->arg[2], r.x->dtype);
    Node *x = widened(g, ir_cast(g, r.x, dtype));
    demand_float(x);
    if (node_elements(x) == 0)
        return shaped_as_input(call, x, dtype);
    Node *pair = reduced(&r, REDUCE_EXP_SUM, x);
    Node *peak = ir_result(g, pair, 0), *sum = ir_result(g, pair, 1);
    Node *shifted = sub(g, x, spread_back(&r, peak));
    Node *weight = ir_unary(g, OP_EXP, shifted);
    Node *y = call->row->variant == LOG_SOFTMAX
                  ? sub(g, shifted, spread_back(&r, ir_unary(g, OP_LOG, sum)))
                  : mul(g, weight, spread_back(&r, reciprocal(g, sum)));
    if (call->row->variant == SAFE_SOFTMAX)
        y = where(g, spread_back(&r, equals(g, peak, -INFINITY)), like(g, y, 0), y);
    return shaped_as_input(call, y, dtype);
}

static Value lower_softmax_gradient(const Call *call) {
    Graph *g = call->graph;
    const Reduction r = along(call, &call->arg[2]);
    demand_float(r.x);
    demand_shape(g, "the output", call->arg[1].tensor, call->arg[0].tensor->shape);
    Node *incoming = widened(g, r.x);
    Node *y = operand_as(g, &call->arg[1], incoming->dtype, incoming->shape);
    const bool logarithmic = call->row->variant == LOG_SOFTMAX;
    Node *sum =
        spread_back(&r, reduced(&r, REDUCE_SUM, logarithmic ? incoming : mul(g, incoming, y)));
    Node *gradient = logarithmic ? sub(g, incoming, mul(g, ir_unary(g, OP_EXP, y), sum))
                                 : mul(g, y, sub(g, incoming, sum));
    return shaped_as_input(call, gradient, dtype_named(call->arg[3].string));
}

static Value lower_scan(const Call *call) {
    Graph *g = call->graph;
    const Reduction r = along(call, &call->arg[1]);
    const DType dtype = total_dtype(r.x, &call->arg[2]);
    Node *x = as_number(g, ir_cast(g, r.x, dtype));
    return shaped_as_input(call, ir_scan(g, (Reducer)call->row->variant, x, r.axes.axis[0]), dtype);
}

#define OVER_AXES "Tensor self, int[]? dim=none, bool keepdim=false"
#define OVER_AXIS "Tensor self, int? dim=none, bool keepdim=false"
#define DTYPE ", *, str? dtype=none"
#define VARIANCE                                                                                   \
    "Tensor self, int[]? dim=none, *, Number? correction=none, bool keepdim=false", lower_variance
#define SOFTMAX_GRADIENT                                                                           \
    "Tensor grad_output, Tensor output, int dim, str input_dtype", lower_softmax_gradient

const Operator reduction_operators[] = {
    {"sum", OVER_AXES DTYPE, lower_total, REDUCE_SUM},
    {"prod", OVER_AXIS DTYPE, lower_total, REDUCE_PRODUCT},
    {"mean", OVER_AXES DTYPE, lower_mean},
    {"amax", OVER_AXES, lower_extreme, REDUCE_MAX},
    {"amin", OVER_AXES, lower_extreme, REDUCE_MIN},
    {"aminmax", OVER_AXIS, lower_both_extremes},
    {"max", "Tensor self", lower_extreme, REDUCE_MAX},
    {"min", "Tensor self", lower_extreme, REDUCE_MIN},
    {"max", "Tensor self, int dim, bool keepdim=false", lower_extreme_with_position, REDUCE_MAX},
    {"min", "Tensor self, int dim, bool keepdim=false", lower_extreme_with_position, REDUCE_MIN},
    {"argmax", OVER_AXIS, lower_extreme_position, REDUCE_MAX},
    {"argmin", OVER_AXIS, lower_extreme_position, REDUCE_MIN},
    {"any", OVER_AXES, lower_truth, REDUCE_MAX},
    {"all", OVER_AXES, lower_truth, REDUCE_MIN},
    {"var", VARIANCE},
    {"std", VARIANCE, ROOT},
    {"var_mean", VARIANCE, WITH_MEAN},
    {"std_mean", VARIANCE, ROOT | WITH_MEAN},
    {"linalg_vector_norm", "Tensor self, Number ord=2, int[]? dim=none, bool keepdim=false" DTYPE,
     lower_norm},
    {"norm", "Tensor self, Number? p=2, int[]? dim=none, bool keepdim=false" DTYPE, lower_norm},
    {"logsumexp", "Tensor self, int[] dim, bool keepdim=false", lower_logsumexp},

    {"_softmax", "Tensor self, int dim, bool half_to_float=false", lower_softmax, SOFTMAX},
    {"_log_softmax", "Tensor self, int dim, bool half_to_float=false", lower_softmax, LOG_SOFTMAX},
    {"_safe_softmax", "Tensor self, int dim, str? dtype=none", lower_softmax, SAFE_SOFTMAX},
    {"_softmax_backward_data", SOFTMAX_GRADIENT, SOFTMAX},
    {"_log_softmax_backward_data", SOFTMAX_GRADIENT, LOG_SOFTMAX},

    {"cumsum", "Tensor self, int dim" DTYPE, lower_scan, REDUCE_SUM},
    {"cumprod", "Tensor self, int dim" DTYPE, lower_scan, REDUCE_PRODUCT},
    {0},
};
