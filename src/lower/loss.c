/* The negative log-likelihood and its gradient. PyTorch spells the other losses with arithmetic. */
#include "lower/formula.h"
#include "lower/indexing.h"

enum { UNREDUCED, MEAN, SUM }; /* ATen's numbers. */

typedef struct Targets {
    int class_axis; /* Of the input. */
    Node *classes;  /* 0 where it is ignored. */
    Node *ignored;  /* All three have the shape of the input without its class axis. */
    Node *weights;  /* In the type of the computation. */
    int64_t reduction;
} Targets;

/* From the arguments (self, target, weight, reduction, ignore_index). */
static Targets targets_from(const Call *call, const Value *arg) {
    Graph *g = call->graph;
    const Node *x = arg[0].tensor;
    demand_float(x);
    DEMAND(x->shape.rank, "the input must have an axis of classes");
    DEMAND(arg[3].integer >= UNREDUCED && arg[3].integer <= SUM, "the reduction must be 0, 1 or 2");
    Targets t = {.class_axis = x->shape.rank > 1, .reduction = arg[3].integer};
    const int64_t count = x->shape.dim[t.class_axis];
    Shape samples = {0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (axis != t.class_axis)
            shape_append(&samples, x->shape.dim[axis]);
    Node *target = arg[1].tensor;
    demand_shape(g, "the target", target, samples);
    DEMAND(target->dtype == I64 || target->dtype == U8, "the target must be i64 or u8");
    target = ir_cast(g, target, I64);
    t.ignored = ir_binary(g, OP_EQ, target, operand_as(g, &arg[4], I64, samples));
    t.classes = checked_index(call, where(g, t.ignored, like(g, target, 0), target), count, 0);
    t.weights = ir_full(g, compute_dtype(x->dtype), samples, 1);
    if (arg[2].tensor) {
        demand_same_dtype(x, arg[2].tensor);
        demand_shape(g, "the weight", arg[2].tensor, SHAPE(count));
        t.weights = widened(g, gathered(g, arg[2].tensor, AXES(0), &t.classes, (Axes){0}));
    }
    return t;
}

static Node *unless_ignored(Graph *g, const Targets *t, Node *x) {
    return where(g, t->ignored, like(g, x, 0), x);
}

static Value lower_likelihood(const Call *call) {
    Graph *g = call->graph;
    Node *x = call->arg[0].tensor;
    const Targets t = targets_from(call, call->arg);
    const int rank = t.classes->shape.rank;
    Node *chosen = widened(g, gathered(g, x, AXES(t.class_axis), &t.classes, axes_range(0, rank)));
    Node *loss = unless_ignored(g, &t, ir_unary(g, OP_NEG, scaled(g, chosen, t.weights)));
    Node *total_weight = ir_full(g, loss->dtype, (Shape){0}, 0);
    if (t.reduction != UNREDUCED || !rank) {
        total_weight = ir_reduce(g, REDUCE_SUM, unless_ignored(g, &t, t.weights), rank);
        loss = ir_reduce(g, REDUCE_SUM, loss, rank);
    }
    loss = t.reduction == MEAN ? divide(g, loss, total_weight) : loss;
    Node *results[] = {ir_cast(g, loss, x->dtype), ir_cast(g, total_weight, x->dtype)};
    return tensors_value(g, results, COUNT_OF(results));
}

static Value lower_likelihood_gradient(const Call *call) {
    Graph *g = call->graph;
    const Node *x = call->arg[1].tensor;
    const Targets t = targets_from(call, &call->arg[1]);
    const Axes classes = AXES(t.class_axis);
    Node *slope = operand_as(g, &call->arg[0], t.weights->dtype, t.weights->shape);
    if (t.reduction == MEAN)
        slope = divide(g, slope, operand_as(g, &call->arg[6], slope->dtype, slope->shape));
    slope = unless_ignored(g, &t, ir_unary(g, OP_NEG, scaled(g, slope, t.weights)));
    slope = unreduce(g, ir_cast(g, slope, x->dtype), x->shape, classes);
    Node *is_target = ir_binary(g, OP_EQ, positions(g, x->shape, t.class_axis),
                                unreduce(g, t.classes, x->shape, classes));
    return tensor_value(where(g, is_target, slope, like(g, slope, 0)));
}

#define TARGETS "Tensor self, Tensor target, Tensor? weight, int reduction, int ignore_index"
#define GRADIENT "Tensor grad_output, " TARGETS ", Tensor total_weight", lower_likelihood_gradient

const Operator loss_operators[] = {
    {"nll_loss_forward", TARGETS, lower_likelihood},
    {"nll_loss2d_forward", TARGETS, lower_likelihood},
    {"nll_loss_backward", GRADIENT},
    {"nll_loss2d_backward", GRADIENT},
    {0},
};
