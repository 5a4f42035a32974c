/* Activations, and their gradients. A gradient's first argument is that of its result. */
#include "lower/formula.h"

#include <math.h>
#include <string.h>

static Node *relu(const Call *call, Node *const *x) {
    return maximum(call->graph, x[0], like(call->graph, x[0], 0));
}

static Node *threshold(const Call *call, Node *const *x) {
    return where(call->graph, at_most(call->graph, x[0], x[1]), x[2], x[0]);
}

static Node *threshold_gradient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return where(g, at_most(g, x[1], x[2]), like(g, x[0], 0), x[0]);
}

static Node *leaky_relu(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return where(g, is_positive(g, x[0]), x[0], mul(g, x[0], x[1]));
}

static Node *leaky_relu_gradient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return where(g, is_positive(g, x[1]), x[0], mul(g, x[0], x[2]));
}

static Node *hardtanh(const Call *call, Node *const *x) {
    return minimum(call->graph, maximum(call->graph, x[0], x[1]), x[2]);
}

static Node *hardtanh_gradient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *saturated = ir_binary(g, OP_OR, at_most(g, x[1], x[2]), at_most(g, x[3], x[1]));
    return where(g, saturated, like(g, x[0], 0), x[0]);
}

/* x + 3, held between 0 and 6. */
static Node *ramp(Graph *g, Node *x) {
    return minimum(g, maximum(g, plus(g, x, 3), like(g, x, 0)), like(g, x, 6));
}

static Node *hardsigmoid(const Call *call, Node *const *x) {
    return over(call->graph, ramp(call->graph, x[0]), 6);
}

static Node *hardswish(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return over(g, mul(g, x[0], ramp(g, x[0])), 6);
}

static Node *hardshrink(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return where(g, at_most(g, ir_unary(g, OP_ABS, x[0]), x[1]), like(g, x[0], 0), x[0]);
}

static Node *softshrink(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return sub(g, x[0], hardtanh(call, (Node *[]){x[0], like(g, x[0], -call->arg[1].real), x[1]}));
}

static Node *exponential_linear(Graph *g, Node *x, double alpha, double scale, double input_scale) {
    Node *below = times(g, ir_unary(g, OP_EXPM1, times(g, x, input_scale)), alpha * scale);
    return where(g, is_positive(g, x), times(g, x, scale), below);
}

static Node *elu(const Call *call, Node *const *x) {
    return exponential_linear(call->graph, x[0], call->arg[1].real, call->arg[2].real,
                              call->arg[3].real);
}

static Node *celu(const Call *call, Node *const *x) {
    DEMAND(call->arg[1].real != 0, "alpha cannot be 0");
    return exponential_linear(call->graph, x[0], call->arg[1].real, 1, 1 / call->arg[1].real);
}

static Node *softplus(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *steep = scaled(g, x[0], x[1]);
    Node *smooth = over(g, ir_unary(g, OP_LOG1P, ir_unary(g, OP_EXP, steep)), call->arg[1].real);
    return where(g, less(g, x[2], steep), x[0], smooth);
}

static Node *log_sigmoid(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *decay = ir_unary(g, OP_EXP, ir_unary(g, OP_NEG, ir_unary(g, OP_ABS, x[0])));
    return sub(g, minimum(g, x[0], like(g, x[0], 0)), ir_unary(g, OP_LOG1P, decay));
}

/* The second result is what PyTorch's gradient kernel expects: exp(-|x|), or nothing on CUDA. */
static Value lower_log_sigmoid_forward(const Call *call) {
    Graph *g = call->graph;
    Node *result = lower_pointwise(call).tensor, *x = widened(g, call->arg[0].tensor);
    Node *decay = ir_unary(g, OP_EXP, ir_unary(g, OP_NEG, ir_unary(g, OP_ABS, x)));
    Node *results[] = {result, call->options->device == BALUN_CUDA
                                   ? ir_full(g, result->dtype, SHAPE(0), 0)
                                   : ir_cast(g, decay, result->dtype)};
    return tensors_value(g, results, COUNT_OF(results));
}

static Node *silu(const Call *call, Node *const *x) {
    return mul(call->graph, x[0], ir_unary(call->graph, OP_SIGMOID, x[0]));
}

static Node *silu_gradient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *gate = ir_unary(g, OP_SIGMOID, x[1]);
    return mul(g, mul(g, x[0], gate), plus(g, mul(g, x[1], one_minus(g, gate)), 1));
}

static Node *sigmoid_gradient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return mul(g, mul(g, x[0], one_minus(g, x[1])), x[1]);
}

static Node *tanh_gradient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return mul(g, x[0], one_minus(g, square(g, x[1])));
}

/* GELU is x * (1 + s(x)) / 2, where s is erf(x / sqrt 2) or tanh(SLOPE * (x + CUBIC * x^3)). */
static const double GELU_SLOPE = M_SQRT2 * M_2_SQRTPI / 2, GELU_CUBIC = 0.044715;

static bool approximates(const Value *mode) {
    const bool exact = !mode->string || !strcmp(mode->string, "none");
    DEMAND(exact || !strcmp(mode->string, "tanh"), "approximate must be \"none\" or \"tanh\"");
    return !exact;
}

static Node *gelu_step(Graph *g, Node *x, bool approximate) {
    if (!approximate)
        return ir_unary(g, OP_ERF, times(g, x, M_SQRT1_2));
    Node *slope = plus(g, times(g, square(g, x), GELU_SLOPE * GELU_CUBIC), GELU_SLOPE);
    return ir_unary(g, OP_TANH, mul(g, x, slope));
}

static Node *gelu(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return mul(g, times(g, x[0], 0.5), plus(g, gelu_step(g, x[0], approximates(&call->arg[1])), 1));
}

static Node *gelu_gradient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    const bool approximate = approximates(&call->arg[2]);
    Node *step = gelu_step(g, x[1], approximate), *squared = square(g, x[1]);
    Node *rise = approximate ? mul(g, one_minus(g, square(g, step)),
                                   plus(g, times(g, squared, 3 * GELU_CUBIC), 1))
                             : ir_unary(g, OP_EXP, times(g, squared, -0.5));
    Node *twice = add(g, plus(g, step, 1), mul(g, x[1], times(g, rise, GELU_SLOPE)));
    return mul(g, x[0], times(g, twice, 0.5));
}

static Value lower_glu(const Call *call) {
    Graph *g = call->graph;
    Node *x = call->arg[0].tensor;
    demand_float(x);
    const int axis = axis_from(call->arg[1].integer, x->shape.rank);
    DEMAND(x->shape.rank && x->shape.dim[axis] % 2 == 0,
           "the axis to halve must have an even size");
    const int64_t half = x->shape.dim[axis] / 2;
    Node *wide = widened(g, x);
    Node *gate = ir_unary(g, OP_SIGMOID, ir_slice(g, wide, axis, half, half, 1));
    return tensor_value(ir_cast(g, mul(g, ir_slice(g, wide, axis, 0, half, 1), gate), x->dtype));
}

#define ON_FLOAT lower_pointwise, 0, FLOAT_ONLY
#define ON_NUMBER lower_pointwise, 0, NO_BOOL
#define GRADIENT "Tensor grad_output, Tensor self"

const Operator activation_operators[] = {
    {"relu", "Tensor self", ON_NUMBER, relu},
    {"sigmoid", UNARY, OP_SIGMOID, TO_FLOAT},
    {"mish", UNARY, OP_MISH, FLOAT_ONLY},
    {"silu", "Tensor self", ON_FLOAT, silu},
    {"gelu", "Tensor self, *, str? approximate=none", ON_FLOAT, gelu},
    {"glu", "Tensor self, int dim=-1", lower_glu},
    {"threshold", "Tensor self, Number threshold, Number value", ON_NUMBER, threshold},
    {"leaky_relu", "Tensor self, Number negative_slope=0.01", ON_FLOAT, leaky_relu},
    {"_prelu_kernel", "Tensor self, Tensor weight", ON_FLOAT, leaky_relu},
    {"hardtanh", "Tensor self, Number min_val=-1, Number max_val=1", ON_FLOAT, hardtanh},
    {"hardsigmoid", "Tensor self", ON_FLOAT, hardsigmoid},
    {"hardswish", "Tensor self", ON_FLOAT, hardswish},
    {"hardshrink", "Tensor self, Number lambd=0.5", ON_FLOAT, hardshrink},
    {"softshrink", "Tensor self, Number lambd=0.5", ON_FLOAT, softshrink},
    {"elu", "Tensor self, Number alpha=1, Number scale=1, Number input_scale=1", ON_FLOAT, elu},
    {"celu", "Tensor self, Number alpha=1", ON_FLOAT, celu},
    {"softplus", "Tensor self, Number beta=1, Number threshold=20", ON_FLOAT, softplus},
    {"log_sigmoid_forward", "Tensor self", lower_log_sigmoid_forward, 0, FLOAT_ONLY, log_sigmoid},

    {"threshold_backward", GRADIENT ", Number threshold", ON_NUMBER, threshold_gradient},
    {"leaky_relu_backward", GRADIENT ", Number negative_slope, bool self_is_result", ON_FLOAT,
     leaky_relu_gradient},
    {"hardtanh_backward", GRADIENT ", Number min_val, Number max_val", ON_FLOAT, hardtanh_gradient},
    {"silu_backward", GRADIENT, ON_FLOAT, silu_gradient},
    {"gelu_backward", GRADIENT ", *, str? approximate=none", ON_FLOAT, gelu_gradient},
    {"sigmoid_backward", "Tensor grad_output, Tensor output", ON_FLOAT, sigmoid_gradient},
    {"tanh_backward", "Tensor grad_output, Tensor output", ON_FLOAT, tanh_gradient},
    {0},
};
