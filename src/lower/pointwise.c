/* Arithmetic, comparisons and logic, and how any pointwise operator broadcasts and promotes. */
#include "lower/formula.h"

#include <float.h>
#include <math.h>
#include <string.h>

static Node *apply(Graph *g, Op op, Node *a, Node *b) {
    if (a->dtype == BOOL && (op == OP_ADD || op == OP_MAX))
        op = OP_OR;
    if (a->dtype == BOOL && (op == OP_MUL || op == OP_MIN))
        op = OP_AND;
    if (a->dtype == BOOL && op_info(op)->compares)
        return ir_binary(g, op, ir_cast(g, a, I64), ir_cast(g, b, I64));
    DEMAND(op_accepts(op, a->dtype), "it is not defined on %s", dtype_name(a->dtype));
    return op_info(op)->arity == 1 ? ir_unary(g, op, a) : ir_binary(g, op, a, b);
}

static Node *primitive(const Call *call, Node *const *x) {
    return apply(call->graph, (Op)call->row->variant, x[0], x[1]);
}

static DType pointwise_dtype(const Call *call, const Value *operands, int count) {
    const int flags = call->row->flags;
    const DType dtype = result_dtype(operands, count);
    if (flags & TO_BOOL)
        return BOOL;
    if (dtype_is_float(dtype))
        return dtype;
    DEMAND(!(flags & FLOAT_ONLY) && !(flags & NO_BOOL && dtype == BOOL), "it is not defined on %s",
           dtype_name(dtype));
    return flags & TO_FLOAT ? F32 : dtype;
}

Value lower_pointwise(const Call *call) {
    Graph *g = call->graph;
    Value operands[MAX_PARAMETERS];
    int count = 0;
    Shape shape = {0};
    for (int i = 0; i < call->count; i++) {
        if (call->operand[i])
            operands[count++] = call->arg[i];
        if (call->arg[i].tensor)
            shape = broadcast_shapes(g, shape, call->arg[i].tensor->shape);
    }
    const DType dtype = pointwise_dtype(call, operands, count);
    const DType working = call->row->flags & EXACT ? dtype : compute_dtype(dtype);
    Node *x[MAX_PARAMETERS] = {0};
    for (int i = 0; i < call->count; i++)
        if (call->arg[i].kind != VALUE_NONE && call->arg[i].kind != VALUE_STRING)
            x[i] = operand_as(g, &call->arg[i], working, shape);
    REQUIRE(x[0]);
    Node *result = (call->row->formula ? call->row->formula : primitive)(call, x);
    return tensor_value(result->dtype == BOOL ? result : ir_cast(g, result, dtype));
}

/* ---- Arithmetic ---- */

static Node *swapped(const Call *call, Node *const *x) {
    return primitive(call, (Node *[]){x[1], x[0]});
}

static Node *with_alpha(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    if (x[2] == like(g, x[1], 1))
        return primitive(call, x);
    if (!dtype_is_float(x[0]->dtype))
        return primitive(call, (Node *[]){x[0], apply(g, OP_MUL, x[1], x[2])});
    /* Fused, as in eager: the product alone might overflow. */
    Node *factor = call->row->variant == OP_SUB ? ir_unary(g, OP_NEG, x[2]) : x[2];
    return ir_ternary(g, OP_FMA, x[1], factor, x[0]);
}

static Node *reversed_with_alpha(const Call *call, Node *const *x) {
    return with_alpha(call, (Node *[]){x[1], x[0], x[2]});
}

/* self + value * (tensor1 OP tensor2) */
static Node *accumulate(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return add(g, x[0], primitive(call, (Node *[]){scaled(g, x[1], x[3]), x[2]}));
}

/* Whether a truncated remainder has the wrong sign for a floored division by `divisor`. */
static Node *truncation_rounded_up(Graph *g, Node *rest, Node *divisor) {
    Node *signs_differ = ir_binary(g, OP_XOR, is_negative(g, rest), is_negative(g, divisor));
    return both(g, ir_binary(g, OP_NE, rest, like(g, rest, 0)), signs_differ);
}

static Node *floored_remainder(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *rest = ir_binary(g, OP_REM, x[0], x[1]);
    return where(g, truncation_rounded_up(g, rest, x[1]), add(g, rest, x[1]), rest);
}

/* Floats go through the remainder as Python does: floor(1 / 0.1) is 10, but 1 // 0.1 is 9. */
static Node *floored_quotient(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *rest = ir_binary(g, OP_REM, x[0], x[1]);
    Node *excess = ir_cast(g, truncation_rounded_up(g, rest, x[1]), rest->dtype);
    Node *plain = divide(g, x[0], x[1]);
    if (!dtype_is_float(rest->dtype))
        return sub(g, plain, excess);
    Node *whole = ir_unary(g, OP_ROUND, sub(g, divide(g, sub(g, x[0], rest), x[1]), excess));
    Node *signed_zero = times(g, plain, 0);
    return where(g, equals(g, x[1], 0), plain, where(g, equals(g, whole, 0), signed_zero, whole));
}

static Node *rounded_quotient(const Call *call, Node *const *x) {
    const char *mode = call->arg[2].string;
    if (!strcmp(mode, "floor"))
        return floored_quotient(call, x);
    DEMAND(!strcmp(mode, "trunc"), "the rounding mode must be \"floor\" or \"trunc\"");
    Node *quotient = divide(call->graph, x[0], x[1]);
    if (call->arg[1].tensor) /* Eager rounds to a half type first, which can cross an integer. */
        quotient = ir_cast(call->graph, quotient, result_dtype(call->arg, 2));
    return dtype_is_float(quotient->dtype) ? ir_unary(call->graph, OP_TRUNC, quotient) : quotient;
}

static Value lower_div(const Call *call) {
    static const Operator rounding = {.flags = NO_BOOL, .formula = rounded_quotient};
    Call chosen = *call;
    chosen.row = call->arg[2].string ? &rounding : call->row;
    return lower_pointwise(&chosen);
}

static Node *whole_power(Graph *g, Node *x, int64_t exponent) {
    if (exponent <= 1)
        return exponent ? x : like(g, x, 1);
    Node *even = square(g, whole_power(g, x, exponent / 2));
    return exponent % 2 ? mul(g, even, x) : even;
}

Node *power(Graph *g, Node *x, double exponent) {
    if (exponent == 0.5 || exponent == -0.5)
        return ir_unary(g, exponent > 0 ? OP_SQRT : OP_RSQRT, x);
    if (exponent != floor(exponent) || exponent < -2 || exponent > 3)
        return ir_binary(g, OP_POW, x, like(g, x, exponent));
    Node *product = whole_power(g, x, (int64_t)fabs(exponent));
    return exponent < 0 ? reciprocal(g, product) : product;
}

static Node *raise_to_power(const Call *call, Node *const *x) {
    const Value *exponent = &call->arg[1];
    if (dtype_is_float(x[0]->dtype))
        return exponent->tensor ? primitive(call, x) : power(call->graph, x[0], exponent->real);
    if (exponent->tensor)
        fail(BALUN_UNSUPPORTED, "an integer's exponent must be a number");
    DEMAND(exponent->integer >= 0, "an integer cannot be raised to a negative power");
    return whole_power(call->graph, x[0], exponent->integer);
}

static Node *invert(const Call *call, Node *const *x) {
    return reciprocal(call->graph, x[0]);
}

static Node *sign(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    return sub(g, ir_cast(g, is_positive(g, x[0]), x[0]->dtype),
               ir_cast(g, is_negative(g, x[0]), x[0]->dtype));
}

static Node *round_whole(const Call *call, Node *const *x) {
    return dtype_is_float(x[0]->dtype) ? primitive(call, x) : x[0];
}

static Node *fraction(const Call *call, Node *const *x) {
    return sub(call->graph, x[0], ir_unary(call->graph, OP_TRUNC, x[0]));
}

static Node *multiply_and_add(const Call *call, Node *const *x) {
    return ir_ternary(call->graph, OP_FMA, x[0], x[1], x[2]);
}

/* From the nearer end, so that weights of 0 and 1 give the ends exactly. */
static Node *interpolate(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    Node *near_start = less(g, ir_unary(g, OP_ABS, x[2]), like(g, x[2], 0.5));
    return ir_ternary(g, OP_FMA, where(g, near_start, x[2], plus(g, x[2], -1)), sub(g, x[1], x[0]),
                      where(g, near_start, x[0], x[1]));
}

/* ---- Choices ---- */

static Node *clamp(const Call *call, Node *const *x) {
    DEMAND(x[1] || x[2], "at least one bound must be given");
    Node *raised = x[1] ? apply(call->graph, OP_MAX, x[0], x[1]) : x[0];
    return x[2] ? apply(call->graph, OP_MIN, raised, x[2]) : raised;
}

static Node *ignoring_nan(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    if (!dtype_is_float(x[0]->dtype))
        return primitive(call, x);
    return where(g, is_nan(g, x[0]), x[1], where(g, is_nan(g, x[1]), x[0], primitive(call, x)));
}

static Value choose(Graph *g, const Value *condition, const Value *choices, DType dtype) {
    DEMAND(condition->tensor->dtype == BOOL, "the condition must be bool, not %s",
           dtype_name(condition->tensor->dtype));
    Shape shape = condition->tensor->shape;
    for (int i = 0; i < 2; i++)
        if (choices[i].tensor)
            shape = broadcast_shapes(g, shape, choices[i].tensor->shape);
    return tensor_value(where(g, operand_as(g, condition, BOOL, shape),
                              operand_as(g, &choices[0], dtype, shape),
                              operand_as(g, &choices[1], dtype, shape)));
}

static Value lower_where(const Call *call) {
    return choose(call->graph, &call->arg[0], &call->arg[1], result_dtype(&call->arg[1], 2));
}

static Value lower_masked_fill(const Call *call) {
    return choose(call->graph, &call->arg[1], (Value[]){call->arg[2], call->arg[0]},
                  call->arg[0].tensor->dtype);
}

/* ---- Special values ---- */

static Node *test_nan(const Call *call, Node *const *x) {
    return apply(call->graph, OP_NE, x[0], x[0]);
}

/* `variant` is the sign of the infinity, or 0 for either. */
static Node *test_infinite(const Call *call, Node *const *x) {
    Graph *g = call->graph;
    const int side = call->row->variant;
    return equals(g, side ? x[0] : ir_unary(g, OP_ABS, x[0]), side < 0 ? -INFINITY : INFINITY);
}

static Node *replace_nonfinite(const Call *call, Node *const *x) {
    static const double largest[DTYPE_COUNT] = {
        [F16] = 65504, [BF16] = 0x1.fep127, [F32] = FLT_MAX, [F64] = DBL_MAX};
    Graph *g = call->graph;
    Node *y = x[0];
    if (!dtype_is_float(y->dtype))
        return y;
    const double limit = largest[y->dtype];
    y = where(g, is_nan(g, x[0]), x[1] ? x[1] : like(g, y, 0), y);
    y = where(g, equals(g, x[0], INFINITY), x[2] ? x[2] : like(g, y, limit), y);
    return where(g, equals(g, x[0], -INFINITY), x[3] ? x[3] : like(g, y, -limit), y);
}

#define WITH_ALPHA "Operand self, Operand other, Number alpha=1", lower_pointwise
#define WITH_VALUE "Tensor self, Tensor tensor1, Tensor tensor2, *, Number value=1", lower_pointwise

const Operator pointwise_operators[] = {
    {"add", WITH_ALPHA, OP_ADD, 0, with_alpha},
    {"sub", WITH_ALPHA, OP_SUB, 0, with_alpha},
    {"rsub", WITH_ALPHA, OP_SUB, 0, reversed_with_alpha},
    {"mul", BINARY, OP_MUL},
    {"div", "Operand self, Operand other, *, str? rounding_mode=none", lower_div, OP_DIV, TO_FLOAT},
    {"true_divide", BINARY, OP_DIV, TO_FLOAT},
    {"floor_divide", BINARY, 0, NO_BOOL, floored_quotient},
    {"remainder", BINARY, 0, NO_BOOL, floored_remainder},
    {"fmod", BINARY, OP_REM},
    {"addcmul", WITH_VALUE, OP_MUL, NO_BOOL, accumulate},
    {"fma", "Operand a, Operand b, Operand c", lower_pointwise, 0, FLOAT_ONLY, multiply_and_add},
    {"addcdiv", WITH_VALUE, OP_DIV, FLOAT_ONLY, accumulate},
    {"lerp", "Tensor self, Tensor end, Operand weight", lower_pointwise, 0, FLOAT_ONLY,
     interpolate},
    {"pow", "Operand self, Operand exponent", lower_pointwise, OP_POW, NO_BOOL, raise_to_power},
    {"neg", UNARY, OP_NEG},
    {"abs", UNARY, OP_ABS},
    {"sign", UNARY, 0, NO_BOOL, sign},
    {"sgn", UNARY, 0, NO_BOOL, sign},
    {"reciprocal", UNARY, 0, TO_FLOAT, invert},
    {"floor", UNARY, OP_FLOOR, NO_BOOL, round_whole},
    {"ceil", UNARY, OP_CEIL, NO_BOOL, round_whole},
    {"trunc", UNARY, OP_TRUNC, NO_BOOL, round_whole},
    {"round", UNARY, OP_ROUND, NO_BOOL, round_whole},
    {"frac", UNARY, 0, FLOAT_ONLY, fraction},

    {"maximum", BINARY, OP_MAX},
    {"minimum", BINARY, OP_MIN},
    {"fmax", BINARY, OP_MAX, 0, ignoring_nan},
    {"fmin", BINARY, OP_MIN, 0, ignoring_nan},
    {"clamp", "Tensor self, Operand? min=none, Operand? max=none", lower_pointwise, 0, 0, clamp},
    {"clamp_min", "Tensor self, Operand min", lower_pointwise, OP_MAX},
    {"clamp_max", "Tensor self, Operand max", lower_pointwise, OP_MIN},
    {"where", "Tensor condition, Operand self, Operand other", lower_where},
    {"masked_fill", "Tensor self, Tensor mask, Operand value", lower_masked_fill},

    {"eq", BINARY, OP_EQ, EXACT},
    {"ne", BINARY, OP_NE, EXACT},
    {"lt", BINARY, OP_LT, EXACT},
    {"le", BINARY, OP_LE, EXACT},
    {"gt", BINARY, OP_LT, EXACT, swapped},
    {"ge", BINARY, OP_LE, EXACT, swapped},
    {"isnan", UNARY, 0, 0, test_nan},
    {"isinf", UNARY, 0, TO_FLOAT, test_infinite},
    {"isposinf", UNARY, 1, TO_FLOAT, test_infinite},
    {"isneginf", UNARY, -1, TO_FLOAT, test_infinite},
    {"nan_to_num", "Tensor self, Number? nan=none, Number? posinf=none, Number? neginf=none",
     lower_pointwise, 0, EXACT, replace_nonfinite},

    {"logical_not", UNARY, OP_NOT, TO_BOOL},
    {"logical_and", BINARY, OP_AND, TO_BOOL},
    {"logical_or", BINARY, OP_OR, TO_BOOL},
    {"logical_xor", BINARY, OP_XOR, TO_BOOL},
    {"bitwise_not", UNARY, OP_NOT},
    {"bitwise_and", BINARY, OP_AND},
    {"bitwise_or", BINARY, OP_OR},
    {"bitwise_xor", BINARY, OP_XOR},
    {"bitwise_left_shift", BINARY, OP_SHL},
    {"bitwise_right_shift", BINARY, OP_SHR},
    {"__lshift__", BINARY, OP_SHL},
    {"__rshift__", BINARY, OP_SHR},
    {0},
};
