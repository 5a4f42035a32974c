/* Simplification of maps.
 *
 * Legal where the result is the same for every value, NaN, Inf and -0 included. So x * 1 and x - 0
 * are x, but x + 0, x * 0 and x - x stay. The one exception is Mish spelled out, which becomes the
 * operation of that name and so changes within its rounding error. */
#include "ir/evaluate.h"
#include "rewrite/pass.h"

#include <math.h>

static bool is_map(const Node *node, Op op) {
    return node->kind == NODE_MAP && node->op == op;
}

/* Compares bits, so that the zeros differ. */
static bool is_constant(const Node *node, double value) {
    return node->kind == NODE_CONST &&
           node->value.integer == scalar_cast((Scalar){.real = value}, F64, node->dtype).integer;
}

static Node *folded(Graph *graph, const Node *map) {
    Scalar values[3] = {0};
    for (int i = 0; i < map->arg_count; i++) {
        if (map->args[i]->kind != NODE_CONST)
            return NULL;
        values[i] = map->args[i]->value;
    }
    return ir_const(graph, map->dtype, map->shape,
                    op_evaluate(map->op, map->args[map->arg_count - 1]->dtype, values));
}

/* Whether every value of `from` is one of `to`, which every further cast treats alike. */
static bool widens(DType from, DType to) {
    if (from == BOOL)
        return true;
    if (to == BOOL || dtype_is_float(from) != dtype_is_float(to))
        return false;
    return dtype_size(to) > dtype_size(from);
}

static Node *simpler_cast(Graph *graph, const Node *cast) {
    Node *x = cast->args[0];
    if (is_map(x, OP_CAST) && widens(x->args[0]->dtype, x->dtype))
        x = x->args[0];
    return ir_cast(graph, x, cast->dtype);
}

/* Whether `node` is tanh(softplus(x)), where softplus may switch to x once tanh has reached 1. */
static bool is_mish_factor(const Node *node, const Node *x) {
    enum { SATURATED = 20 };
    if (!is_map(node, OP_TANH))
        return false;
    const Node *softplus = node->args[0];
    if (is_map(softplus, OP_WHERE)) {
        const Node *large = softplus->args[0];
        if (!is_map(large, OP_LT) || large->args[1] != x || softplus->args[1] != x ||
            large->args[0]->kind != NODE_CONST || !(large->args[0]->value.real >= SATURATED))
            return false;
        softplus = softplus->args[2];
    }
    return is_map(softplus, OP_LOG1P) && is_map(softplus->args[0], OP_EXP) &&
           softplus->args[0]->args[0] == x;
}

static Node *simpler_product(Graph *graph, Node *const *factors) {
    for (int i = 0; i < 2; i++) {
        Node *x = factors[i], *other = factors[1 - i];
        if (is_constant(other, 1))
            return x;
        if (x->dtype == F32 && is_mish_factor(other, x)) {
            graph_note(graph, "computed x * tanh(softplus(x)) as Mish");
            return ir_unary(graph, OP_MISH, x);
        }
    }
    return NULL;
}

static Node *simpler_quotient(Graph *graph, Node *x, const Node *divisor) {
    if (is_constant(divisor, 1))
        return x;
    /* Where sizes vary the divisor may be one, and a few of its values are not worth a kernel. */
    if (divisor->kind != NODE_CONST || !dtype_is_float(x->dtype) || graph->sizes_vary)
        return NULL;
    /* The reciprocal of a power of two is exact, and these are in every float type's range. */
    int exponent;
    if (fabs(frexp(divisor->value.real, &exponent)) != 0.5 || exponent < -12 || exponent > 14)
        return NULL;
    return ir_binary(graph, OP_MUL, x, ir_full(graph, x->dtype, x->shape, 1 / divisor->value.real));
}

static Node *simpler_map(Graph *graph, Node *map) {
    if (map->op == OP_CAST)
        return simpler_cast(graph, map);
    Node *const *args = map->args, *simpler = folded(graph, map);
    if (simpler)
        return simpler;
    switch (map->op) {
    case OP_NEG: return is_map(args[0], OP_NEG) ? args[0]->args[0] : NULL;
    case OP_ADD:
        return is_constant(args[1], -0.0) ? args[0] : is_constant(args[0], -0.0) ? args[1] : NULL;
    case OP_SUB: return is_constant(args[1], 0) ? args[0] : NULL;
    case OP_MUL: return simpler_product(graph, args);
    case OP_DIV: return simpler_quotient(graph, args[0], args[1]);
    case OP_WHERE:
        if (args[0]->kind == NODE_CONST)
            return args[args[0]->value.integer ? 1 : 2];
        return args[1] == args[2] ? args[1] : NULL;
    default: return NULL;
    }
}

static Node *visit(void *context, Node *node) {
    const Pass *pass = context;
    return node->kind == NODE_MAP ? simpler_map(pass->graph, pass_rebuilt(pass, node)) : NULL;
}

void simplify_maps(Graph *graph) {
    Pass pass = pass_start(graph);
    pass_run(&pass, visit, &pass);
}
