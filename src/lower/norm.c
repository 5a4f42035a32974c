/* Normalisations, as (x - centre) * scale + shift. Factors are computed at their own small shape.
 */
#include "lower/formula.h"

/* An optional weight, bias or running statistic, in the type of the computation. */
static Node *parameter(const Call *call, int position, const char *what, Shape shape) {
    Node *x = call->arg[position].tensor;
    if (!x)
        return NULL;
    demand_float(x);
    demand_shape(call->graph, what, x, shape);
    return ir_cast(call->graph, x, compute_dtype(call->arg[0].tensor->dtype));
}

static Node *inverse_deviation(Graph *g, Node *variance, double epsilon, DType dtype) {
    return ir_cast(g, ir_unary(g, OP_RSQRT, plus(g, variance, epsilon)), dtype);
}

/* x * scale + shift, where either may be missing and both lie along the axes `placed`. */
static Node *scale_and_shift(Graph *g, Node *x, Node *scale, Node *shift, Axes placed) {
    scale = scale ? ir_spread(g, scale, x->shape, placed) : NULL;
    shift = shift ? ir_spread(g, shift, x->shape, placed) : NULL;
    if (scale && shift)
        return ir_ternary(g, OP_FMA, x, scale, shift);
    if (scale)
        return mul(g, x, scale);
    return shift ? add(g, x, shift) : x;
}

/* All lie along the axes `placed`. The mean is the centre less the rest, which may be missing. */
typedef struct Factors {
    Node *centre, *rest, *inverse_deviation, *weight, *bias;
} Factors;

/* A large mean is the centre, since it would cancel in the shift. One within two deviations of zero
 * goes into the shift: elements of like size would all round away the same low bits of it, which
 * biases their sum, and the largest would overflow. */
static Factors factors_from(Graph *g, Moments moments, double epsilon) {
    Node *mean = moments.mean, *zero = like(g, mean, 0);
    Node *small = less(g, square(g, ir_cast(g, mean, F64)), times(g, moments.variance, 4));
    return (Factors){where(g, small, zero, mean), where(g, small, ir_unary(g, OP_NEG, mean), zero),
                     inverse_deviation(g, moments.variance, epsilon, mean->dtype)};
}

static Node *normalised(Graph *g, Node *input, Factors factors, Axes placed) {
    Node *centred = sub(g, widened(g, input), ir_spread(g, factors.centre, input->shape, placed));
    Node *scale = factors.inverse_deviation, *shift = factors.bias;
    scale = factors.weight ? mul(g, scale, factors.weight) : scale;
    if (factors.rest)
        shift =
            shift ? ir_ternary(g, OP_FMA, factors.rest, scale, shift) : mul(g, factors.rest, scale);
    return ir_cast(g, scale_and_shift(g, centred, scale, shift, placed), input->dtype);
}

/* The type that ATen saves a mean and a deviation in, for the gradient. */
static Node *saved(const Call *call, Node *statistic) {
    const bool narrow = call->options->device != BALUN_CUDA;
    return narrow ? ir_cast(call->graph, statistic, call->arg[0].tensor->dtype) : statistic;
}

static Node *with_channels(const Call *call) {
    Node *x = call->arg[0].tensor;
    demand_float(x);
    DEMAND(x->shape.rank >= 2, "the input must have a batch axis and a channel axis");
    return x;
}

static Node *blended(Graph *g, Node *running, Node *batch, double momentum) {
    return add(g, ir_cast(g, times(g, batch, momentum), running->dtype),
               times(g, running, 1 - momentum));
}

enum { TRACKS = 1, CAN_TRAIN = 2, RETURNS_RUNNING = 4 };

/* The results are the output, the saved mean and inverse deviation, and in one row the new running
 * statistics. Every row ends (momentum, eps), after `training` if it has that. */
static Value lower_batch_norm(const Call *call) {
    enum { WEIGHT = 1, BIAS, RUNNING_MEAN, RUNNING_VARIANCE };
    Graph *g = call->graph;
    Node *x = with_channels(call);
    const Value *last = &call->arg[call->count - 1];
    const double epsilon = last[0].real, momentum = last[-1].real;
    const bool tracks = call->row->variant & TRACKS && call->arg[RUNNING_MEAN].tensor &&
                        call->arg[RUNNING_VARIANCE].tensor;
    const bool returns_running = call->row->variant & RETURNS_RUNNING;
    const bool training = call->row->variant & CAN_TRAIN && last[-2].integer;
    DEMAND(tracks || training, "without running statistics, training must be true");
    if (tracks && training && !returns_running)
        fail(BALUN_UNSUPPORTED, "it would write to the running statistics in place");

    const Shape channels = SHAPE(x->shape.dim[1]);
    const Axes others = axes_without(axes_range(0, x->shape.rank), AXES(1));
    Moments running = {0};
    if (tracks)
        running = (Moments){parameter(call, RUNNING_MEAN, "the running mean", channels),
                            parameter(call, RUNNING_VARIANCE, "the running variance", channels)};
    const Moments used = training ? moments_over(g, widened(g, x), others) : running;
    Factors factors =
        training ? factors_from(g, used, epsilon)
                 : (Factors){used.mean, NULL,
                             inverse_deviation(g, used.variance, epsilon, used.mean->dtype)};
    factors.weight = parameter(call, WEIGHT, "the weight", channels);
    factors.bias = parameter(call, BIAS, "the bias", channels);
    Node *results[5] = {normalised(g, x, factors, AXES(1)), saved(call, used.mean),
                        saved(call, factors.inverse_deviation)};
    if (!training && call->options->device != BALUN_CUDA)
        results[1] = results[2] = ir_full(g, x->dtype, SHAPE(0), 0);
    if (!returns_running || !tracks)
        return tensors_value(g, results, 3);

    if (training && node_elements(x)) {
        const double count = (double)axes_extent(others, &x->shape);
        Node *unbiased = times(g, used.variance, count / (count - 1));
        running.mean = blended(g, running.mean, used.mean, momentum);
        running.variance = blended(g, running.variance, unbiased, momentum);
    }
    results[3] = running.mean;
    results[4] = running.variance;
    return tensors_value(g, results, COUNT_OF(results));
}

/* The last axes of the input, which must have the sizes that the second argument lists. */
static Axes normalised_axes(const Call *call) {
    const Node *x = call->arg[0].tensor;
    demand_float(x);
    const Shape tail = shape_from(&call->arg[1]);
    const int first = x->shape.rank - tail.rank;
    bool matches = tail.rank > 0 && first >= 0;
    for (int axis = 0; matches && axis < tail.rank; axis++)
        matches = x->shape.dim[first + axis] == tail.dim[axis];
    DEMAND(matches, "the normalised shape must be the end of the input's");
    return axes_range(first, x->shape.rank);
}

static Value lower_layer_norm(const Call *call) {
    Graph *g = call->graph;
    const Axes axes = normalised_axes(call);
    const Shape tail = shape_from(&call->arg[1]);
    Node *input = call->arg[0].tensor, *x = widened(g, input);
    const Moments moments = moments_over(g, x, axes);
    const Factors factors = factors_from(g, moments, call->arg[4].real);
    Node *y = scale_and_shift(g, normalised(g, x, factors, axes_range(0, axes.axis[0])),
                              parameter(call, 2, "the weight", tail),
                              parameter(call, 3, "the bias", tail), axes);
    Node *results[] = {ir_cast(g, y, input->dtype),
                       keep_axes(g, saved(call, moments.mean), x->shape, axes),
                       keep_axes(g, saved(call, factors.inverse_deviation), x->shape, axes)};
    return tensors_value(g, results, COUNT_OF(results));
}

static Value lower_rms_norm(const Call *call) {
    Graph *g = call->graph;
    const Axes axes = normalised_axes(call);
    Node *input = call->arg[0].tensor, *x = widened(g, input);
    const double machine_epsilon = x->dtype == F64 ? 0x1p-52 : 0x1p-23;
    const double epsilon = call->arg[3].kind == VALUE_NONE ? machine_epsilon : call->arg[3].real;
    Node *energy = reduce_axes(g, REDUCE_SUM, square(g, x), axes);
    Node *scale = inverse_deviation(g, over(g, energy, (double)axes_extent(axes, &x->shape)),
                                    epsilon, x->dtype);
    Node *weight = parameter(call, 2, "the weight", shape_from(&call->arg[1]));
    Node *y = scale_and_shift(g, mul(g, x, unreduce(g, scale, x->shape, axes)), weight, NULL, axes);
    Node *results[] = {ir_cast(g, y, input->dtype), keep_axes(g, scale, x->shape, axes)};
    return tensors_value(g, results, COUNT_OF(results));
}

/* Of each group, repeated for its channels. Where those are contiguous a group is many short runs,
 * so each channel is taken on its own, and then merges its group for itself. */
static Moments merged_channels(Graph *g, Node *groups) {
    const Moments own = moments_over(g, groups, axes_range(3, groups->shape.rank));
    Shape pairs = own.mean->shape;
    shape_append(&pairs, pairs.dim[2]);
    const Moments means = moments_over(g, ir_spread(g, own.mean, pairs, AXES(0, 1, 3)), AXES(3));
    Node *within = ir_reduce(g, REDUCE_SUM, ir_spread(g, own.variance, pairs, AXES(0, 1, 3)), 1);
    return (Moments){means.mean, add(g, over(g, within, (double)pairs.dim[3]), means.variance)};
}

static bool has_contiguous_channels(const Graph *g, const Node *x) {
    return x->kind == NODE_INPUT && g->inputs.items[x->index].layout.strides.step[1] == 1 &&
           axes_extent(axes_range(2, x->shape.rank), &x->shape) > x->shape.dim[1];
}

/* These two take a statistic of each group, or one that is repeated for the group's channels. */
static Node *by_channel(Graph *g, Node *statistic, Shape grouped) {
    if (statistic->shape.rank == 2)
        return repeat_each(g, statistic, 1, grouped.dim[2]);
    return ir_reshape(g, statistic, SHAPE(grouped.dim[0], grouped.dim[1] * grouped.dim[2]));
}

static Node *by_group(Graph *g, Node *statistic, DType dtype) {
    const Shape shape = SHAPE(statistic->shape.dim[0], statistic->shape.dim[1]);
    if (statistic->shape.rank > 2)
        statistic = ir_reshape(g, ir_slice(g, statistic, 2, 0, 1, 1), shape);
    return ir_cast(g, statistic, dtype);
}

static Value lower_group_norm(const Call *call) {
    Graph *g = call->graph;
    Node *x = with_channels(call);
    const int64_t batch = x->shape.dim[0], channels = x->shape.dim[1],
                  groups = call->arg[6].integer;
    DEMAND(call->arg[3].integer == batch && call->arg[4].integer == channels &&
               call->arg[5].integer == axes_extent(axes_range(2, x->shape.rank), &x->shape),
           "N, C and HxW must be the input's sizes");
    DEMAND(groups > 0 && groups <= channels && channels % groups == 0,
           "the groups must divide the %lld channels", (long long)channels);
    Shape grouped = SHAPE(batch, groups, channels / groups);
    for (int axis = 2; axis < x->shape.rank; axis++)
        shape_append(&grouped, x->shape.dim[axis]);
    Node *in_groups = ir_reshape(g, widened(g, x), grouped);
    const Moments moments = has_contiguous_channels(g, x)
                                ? merged_channels(g, in_groups)
                                : moments_over(g, in_groups, axes_range(2, grouped.rank));
    const Factors of_group = factors_from(g, moments, call->arg[7].real);
    Node *scale = of_group.inverse_deviation;

    Node *weight = parameter(call, 1, "the weight", SHAPE(channels));
    Node *bias = parameter(call, 2, "the bias", SHAPE(channels));
    const Factors factors = {by_channel(g, of_group.centre, grouped),
                             by_channel(g, of_group.rest, grouped), by_channel(g, scale, grouped),
                             weight ? ir_broadcast(g, weight, SHAPE(batch, channels)) : NULL,
                             bias ? ir_broadcast(g, bias, SHAPE(batch, channels)) : NULL};
    Node *results[] = {normalised(g, x, factors, AXES(0, 1)), by_group(g, moments.mean, x->dtype),
                       by_group(g, scale, x->dtype)};
    return tensors_value(g, results, COUNT_OF(results));
}

#define AFFINE "Tensor input, Tensor? weight, Tensor? bias, "
#define RUNNING "Tensor running_mean, Tensor running_var, "
#define MOMENTUM "Number momentum, Number eps", lower_batch_norm

const Operator norm_operators[] = {
    {"_native_batch_norm_legit_functional", AFFINE RUNNING "bool training, " MOMENTUM,
     TRACKS | CAN_TRAIN | RETURNS_RUNNING},
    {"native_batch_norm",
     AFFINE "Tensor? running_mean, Tensor? running_var, bool training, " MOMENTUM,
     TRACKS | CAN_TRAIN},
    {"_native_batch_norm_legit_no_training", AFFINE RUNNING MOMENTUM, TRACKS},
    {"_native_batch_norm_legit", AFFINE "bool training, " MOMENTUM, CAN_TRAIN},
    {"native_layer_norm",
     "Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, Number eps",
     lower_layer_norm},
    {"_fused_rms_norm", "Tensor input, int[] normalized_shape, Tensor? weight, Number? eps",
     lower_rms_norm},
    {"native_group_norm", AFFINE "int N, int C, int HxW, int group, Number eps", lower_group_norm},
    {0},
};
