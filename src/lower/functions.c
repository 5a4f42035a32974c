/* Elementary functions: those that the IR has, and those that it spells with them. */
#include "lower/formula.h"

#include <math.h>

static Node *tangent(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return divide(g, ir_unary(g, OP_SIN, x[0]), ir_unary(g, OP_COS, x[0]));
}

static Node *power_of_two(const Call *call, Node *const *x) {
    return ir_binary(call->graph, OP_POW, like(call->graph, x[0], 2), x[0]);
}

/* In double, so that the logarithm of a power of the base rounds to a whole number. */
static Node *logarithm_in_base(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    if (x[0]->dtype == F64)
        fail(BALUN_UNSUPPORTED, "in f64 it would not be exact at powers of the base");
    return over(g, ir_unary(g, OP_LOG, ir_cast(g, x[0], F64)), log(call->row->variant));
}

/* 2 sinh(x/2) cosh(x/2), which neither cancels near 0 nor overflows early. */
static Node *hyperbolic_sine(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *half = times(g, x[0], 0.5);
    Node *difference =
        sub(g, ir_unary(g, OP_EXPM1, half), ir_unary(g, OP_EXPM1, times(g, half, -1)));
    Node *grown = ir_unary(g, OP_EXP, half);
    Node *tiny =
        less(g, ir_unary(g, OP_ABS, x[0]), like(g, half, 0x1p-100)); /* Halves inexactly. */
    return where(g, tiny, x[0],
                 mul(g, times(g, difference, 0.5), add(g, grown, reciprocal(g, grown))));
}

static Node *hyperbolic_cosine(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *root = ir_unary(g, OP_EXP, times(g, ir_unary(g, OP_ABS, x[0]), 0.5));
    Node *half = mul(g, times(g, root, 0.5), root);
    return add(g, half, divide(g, like(g, half, 0.25), half));
}

static Node *inverse_hyperbolic_tangent(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *below = ir_unary(g, OP_LOG1P, ir_unary(g, OP_NEG, x[0]));
    return times(g, sub(g, ir_unary(g, OP_LOG1P, x[0]), below), 0.5);
}

/* Past this, x + sqrt(x^2 +- 1) is 2x in any type; up to it, x^2 cannot overflow. */
static const double HUGE_ARGUMENT = 0x1p60;

/* log(1 + `usual`), or log(2 `size`) where that is huge. */
static Node *logarithm_of_sum(Graph *g, Node *size, Node *usual) {
    Node *huge = less(g, like(g, size, HUGE_ARGUMENT), size);
    return add(g, ir_unary(g, OP_LOG1P, where(g, huge, size, usual)),
               where(g, huge, like(g, size, M_LN2), like(g, size, 0)));
}

static Node *inverse_hyperbolic_sine(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *size = ir_unary(g, OP_ABS, x[0]), *squared = square(g, size);
    Node *excess = divide(g, squared, plus(g, ir_unary(g, OP_SQRT, plus(g, squared, 1)), 1));
    Node *y = logarithm_of_sum(g, size, add(g, size, excess));
    return where(g, is_positive(g, x[0]), y,
                 where(g, is_negative(g, x[0]), ir_unary(g, OP_NEG, y), x[0]));
}

static Node *inverse_hyperbolic_cosine(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *above = plus(g, x[0], -1);
    Node *root = mul(g, ir_unary(g, OP_SQRT, above), ir_unary(g, OP_SQRT, plus(g, x[0], 1)));
    return logarithm_of_sum(g, x[0], add(g, above, root));
}

static Node *arcsine(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *cosine = ir_unary(g, OP_SQRT, mul(g, one_minus(g, x[0]), plus(g, x[0], 1)));
    return ir_unary(g, OP_ATAN, divide(g, x[0], cosine));
}

static Node *arccosine(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *ratio = divide(g, one_minus(g, x[0]), plus(g, x[0], 1));
    return times(g, ir_unary(g, OP_ATAN, ir_unary(g, OP_SQRT, ratio)), 2);
}

/* a / b of two sizes, with 0 / 0 as 0 and Inf / Inf as 1. */
static Node *ratio_of_sizes(Graph *g, Node *a, Node *b) {
    return where(g, ir_binary(g, OP_EQ, a, b), ir_cast(g, is_positive(g, a), a->dtype),
                 divide(g, a, b));
}

/* True of -0 too. */
static Node *has_minus_sign(Graph *g, Node *x) {
    return ir_binary(g, OP_OR, is_negative(g, x), is_negative(g, reciprocal(g, x)));
}

static Node *angle_of_point(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *slope = ratio_of_sizes(g, ir_unary(g, OP_ABS, x[0]), ir_unary(g, OP_ABS, x[1]));
    Node *angle = ir_unary(g, OP_ATAN, slope);
    angle = where(g, has_minus_sign(g, x[1]), sub(g, like(g, angle, M_PI), angle), angle);
    return where(g, has_minus_sign(g, x[0]), ir_unary(g, OP_NEG, angle), angle);
}

/* Scaled so that no square overflows. An infinite side outweighs even a NaN. */
static Node *hypotenuse(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *a = ir_unary(g, OP_ABS, x[0]), *b = ir_unary(g, OP_ABS, x[1]), *longer = maximum(g, a, b);
    Node *ratio = ratio_of_sizes(g, minimum(g, a, b), longer);
    return where(g, ir_binary(g, OP_OR, equals(g, a, INFINITY), equals(g, b, INFINITY)),
                 like(g, a, INFINITY),
                 mul(g, longer, ir_unary(g, OP_SQRT, plus(g, square(g, ratio), 1))));
}

static Node *log_add_exp(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *high = maximum(g, x[0], x[1]), *low = minimum(g, x[0], x[1]);
    /* Equal infinities are no distance apart. */
    Node *gap = where(g, ir_binary(g, OP_EQ, low, high), like(g, low, 0), sub(g, low, high));
    return add(g, high, ir_unary(g, OP_LOG1P, ir_unary(g, OP_EXP, gap)));
}

static Node *x_log_y(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *vanishes = both(g, equals(g, x[0], 0), ir_binary(g, OP_EQ, x[1], x[1]));
    return where(g, vanishes, like(g, x[0], 0), mul(g, x[0], ir_unary(g, OP_LOG, x[1])));
}

const Operator function_operators[] = {
    {"sqrt", UNARY, OP_SQRT, TO_FLOAT},
    {"rsqrt", UNARY, OP_RSQRT, TO_FLOAT},
    {"exp", UNARY, OP_EXP, TO_FLOAT},
    {"expm1", UNARY, OP_EXPM1, TO_FLOAT},
    {"exp2", UNARY, 0, TO_FLOAT, power_of_two},
    {"log", UNARY, OP_LOG, TO_FLOAT},
    {"log1p", UNARY, OP_LOG1P, TO_FLOAT},
    {"log2", UNARY, 2, TO_FLOAT, logarithm_in_base},
    {"log10", UNARY, 10, TO_FLOAT, logarithm_in_base},
    {"logaddexp", BINARY, 0, FLOAT_ONLY, log_add_exp},
    {"xlogy", BINARY, 0, TO_FLOAT, x_log_y},
    {"sin", UNARY, OP_SIN, TO_FLOAT},
    {"cos", UNARY, OP_COS, TO_FLOAT},
    {"tan", UNARY, 0, TO_FLOAT, tangent},
    {"asin", UNARY, 0, TO_FLOAT, arcsine},
    {"acos", UNARY, 0, TO_FLOAT, arccosine},
    {"atan", UNARY, OP_ATAN, TO_FLOAT},
    {"atan2", BINARY, 0, TO_FLOAT, angle_of_point},
    {"hypot", BINARY, 0, FLOAT_ONLY, hypotenuse},
    {"sinh", UNARY, 0, TO_FLOAT, hyperbolic_sine},
    {"cosh", UNARY, 0, TO_FLOAT, hyperbolic_cosine},
    {"tanh", UNARY, OP_TANH, TO_FLOAT},
    {"asinh", UNARY, 0, TO_FLOAT, inverse_hyperbolic_sine},
    {"acosh", UNARY, 0, TO_FLOAT, inverse_hyperbolic_cosine},
    {"atanh", UNARY, 0, TO_FLOAT, inverse_hyperbolic_tangent},
    {"erf", UNARY, OP_ERF, TO_FLOAT},
    {0},
};
