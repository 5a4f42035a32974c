/* Fusion of attention: a product, pointwise changes, a softmax and a second product become one
 * NODE_ATTENTION, whose kernels keep the scores out of memory.
 *
 * Legal where nothing else reads the scores or the weights. Sums are reordered, and the weights
 * need not be rounded to a half type. Without a softmax it is done only for batches of products
 * whose scores outgrow their operands, since two linear layers have that form too. */
#include "ir/attention.h"

#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"
#include "rewrite/pass.h"

#include <math.h>

enum { LONGEST_FORMULA = 64 }; /* Nodes visited, which also bounds the formula as a tree. */

typedef struct Match {
    Pass *pass;
    Shape scores; /* [batch, queries, keys] */
    Node *dots;
    Attention attention;
    int budget;
} Match;

static bool is_map(const Node *node, Op op) {
    return node->kind == NODE_MAP && node->op == op;
}

static bool is_constant(const Node *node, double value) {
    return node->kind == NODE_CONST && node->value.real == value;
}

/* Whether `node` has the elements of its argument in their row-major order. */
static bool keeps_order(const Node *node) {
    if (node->kind != NODE_VIEW || !node_is_bijective(node))
        return node->kind == NODE_RESHAPE;
    const Affine source = row_major(&node->args[0]->shape), own = row_major(&node->shape);
    const Affine reached = affine_compose(&source, node->args[0]->shape.rank, node->view);
    bool same = true;
    for (int axis = 0; axis < node->shape.rank; axis++)
        same &= node->shape.dim[axis] == 1 || reached.step[axis] == own.step[axis];
    return same;
}

/* Of [batch, m, n, k], with or without the batch, where A ignores n and B ignores m. */
static bool is_matmul(const Node *node) {
    const int rank = node->shape.rank;
    return node->kind == NODE_CONTRACT && node->dtype == F32 && node->arg_count == 2 &&
           node->axes == 1 && (rank == 2 || rank == 3) &&
           !node_varies_along(node->args[CONTRACT_A], rank - 1) &&
           !node_varies_along(node->args[CONTRACT_B], rank - 2);
}

/* A matmul's operand as [batch, m, k] or [batch, n, k]. */
static Node *matrices(Graph *graph, Node *operand, int side) {
    const int rank = operand->shape.rank;
    const int64_t *dim = operand->shape.dim + rank - 3;
    return ir_reshape(graph, ir_slice(graph, operand, rank - 2 - side, 0, 1, 1),
                      SHAPE(rank == 4 ? dim[-1] : 1, dim[side], dim[2]));
}

/* What a view repeats along the last axis of `full`, or NULL. */
static Node *for_each_row(Graph *graph, Node *full) {
    if (full->kind != NODE_VIEW || full->args[0]->shape.rank != full->shape.rank - 1)
        return NULL;
    Node *row = full->args[0];
    for (int axis = 0; axis < row->shape.rank; axis++)
        if (row->shape.dim[axis] != full->shape.dim[axis])
            return NULL;
    return ir_spread(graph, row, full->shape, axes_range(0, row->shape.rank)) == full ? row : NULL;
}

static bool is_result(const Node *node, const Node *tuple, int index) {
    return node && node->kind == NODE_RESULT && node->args[0] == tuple && node->index == index;
}

/* The exp_sum whose softmax along the last axis `y` is, or NULL. */
static Node *softmax_reduce(Graph *graph, const Node *y) {
    if (!is_map(y, OP_MUL) || !is_map(y->args[0], OP_EXP) || !is_map(y->args[0]->args[0], OP_SUB))
        return NULL;
    Node *const *shifted = y->args[0]->args[0]->args;
    const Node *peak = for_each_row(graph, shifted[1]), *scale = for_each_row(graph, y->args[1]);
    if (!peak || peak->kind != NODE_RESULT || !scale || !is_map(scale, OP_DIV))
        return NULL;
    Node *reduce = peak->args[0];
    return reduce->kind == NODE_REDUCE && reduce->reducer == REDUCE_EXP_SUM &&
                   reduce->args[0] == shifted[0] && peak->index == 0 &&
                   is_constant(scale->args[0], 1) && is_result(scale->args[1], reduce, 1)
               ? reduce
               : NULL;
}

/* Likewise for a softmax that gives zeros for a row of -inf. */
static Node *safe_softmax_reduce(Graph *graph, const Node *y) {
    if (!is_map(y, OP_WHERE) || !is_constant(y->args[1], 0))
        return NULL;
    Node *reduce = softmax_reduce(graph, y->args[2]);
    const Node *blind = for_each_row(graph, y->args[0]);
    return reduce && blind && is_map(blind, OP_EQ) && is_result(blind->args[0], reduce, 0) &&
                   is_constant(blind->args[1], -INFINITY)
               ? reduce
               : NULL;
}

/* Whether `node` is a pointwise function of the dots, which are the first product that fits. */
static bool follows_dots(Match *match, Node *node, int *budget) {
    if (node == match->dots || --*budget < 0)
        return node == match->dots;
    if (!match->dots && is_matmul(node)) {
        const int64_t *dim = node->shape.dim + node->shape.rank - 2;
        if (dim[0] == match->scores.dim[1] && dim[1] == match->scores.dim[2])
            match->dots = node;
        return match->dots == node;
    }
    for (int i = 0; (node->kind == NODE_MAP || keeps_order(node)) && i < node->arg_count; i++)
        if (follows_dots(match, node->args[i], budget))
            return true;
    return false;
}

/* One element of `node`, or NULL if that takes too many nodes or feeds. */
static Node *formula_of(Match *match, Node *node) {
    Graph *graph = match->pass->graph;
    if (--match->budget < 0)
        return NULL;
    if (node->kind == NODE_CONST)
        return ir_const(graph, node->dtype, (Shape){0}, node->value);
    if (!follows_dots(match, node, &(int){LONGEST_FORMULA}))
        return attention_feed(graph, &match->attention, node);
    if (node == match->dots)
        return ir_param(graph, 0);
    if (node->kind != NODE_MAP)
        return formula_of(match, node->args[0]);
    Node *args[3] = {0}, scalar = *node;
    for (int i = 0; i < node->arg_count; i++)
        if (!(args[i] = formula_of(match, node->args[i])))
            return NULL;
    scalar.shape = (Shape){0};
    return ir_with_args(graph, &scalar, args);
}

/* Whether all that depends on the dots does so through the weights of `product`, and no feed does.
 */
static bool alone_reads_dots(Match *match, const Node *product) {
    const Pass *pass = match->pass;
    const int first = match->dots->id, count = product->id - first;
    int *uses = NEW_ARRAY(pass->arena, int, count + 1);
    bool *depends = NEW_ARRAY(pass->arena, bool, count + 1);
    Node *const *nodes = pass->graph->nodes.items + first;
    depends[0] = true;
    for (int at = 1; at < count; at++)
        for (int i = 0; i < nodes[at]->arg_count; i++)
            depends[at] |=
                nodes[at]->args[i]->id >= first && depends[nodes[at]->args[i]->id - first];
    for (int at = count; at >= 0; at--) {
        if (at < count && !(depends[at] && uses[at]))
            continue;
        if (at < count && uses[at] != pass->uses[first + at])
            return false;
        for (int i = 0; i < (at < count ? nodes[at]->arg_count : 1); i++)
            if (nodes[at]->args[i]->id >= first)
                uses[nodes[at]->args[i]->id - first]++;
    }
    for (int i = 0; i < match->attention.feeds; i++) {
        const int at = match->attention.args[ATTENTION_FEEDS + i]->id - first;
        if (at >= 0 && depends[at])
            return false;
    }
    return true;
}

/* Looks through reshapes and, if `casts`, changes of float type. */
static Node *underlying(Node *node, bool casts) {
    while (keeps_order(node) ||
           (casts && is_map(node, OP_CAST) && dtype_is_float(node->args[0]->dtype)))
        node = node->args[0];
    return node;
}

static bool pays(const Match *match, const Node *product, bool has_softmax) {
    const Node *keys = match->dots->args[CONTRACT_B];
    const int64_t *dim = match->scores.dim, features = keys->shape.dim[keys->shape.rank - 1];
    const int64_t width = product->shape.dim[product->shape.rank - 1];
    const bool batched = dim[0] > 1 && node_varies_along(keys, 0);
    return attention_fits(match->pass->graph, features, width) &&
           (has_softmax || (batched && min_of(dim[1], dim[2]) >= max_of(features, width)));
}

static Node *visit(void *context, Node *product) {
    if (!is_matmul(product))
        return NULL;
    Pass *pass = context;
    Graph *graph = pass->graph;
    Node *weights = matrices(graph, product->args[CONTRACT_A], CONTRACT_A);
    Match match = {.pass = pass, .scores = weights->shape, .budget = LONGEST_FORMULA};
    const Node *y = underlying(weights, true), *safe = safe_softmax_reduce(graph, y);
    const Node *reduce = safe ? safe : softmax_reduce(graph, y);
    if (reduce && y->shape.dim[y->shape.rank - 1] != match.scores.dim[2])
        return NULL;
    Node *scores = reduce ? reduce->args[0] : underlying(weights, false);
    if (scores->id >= pass->known || scores->dtype != F32 ||
        !follows_dots(&match, scores, &(int){LONGEST_FORMULA}) || !match.dots ||
        !pays(&match, product, reduce))
        return NULL;

    Attention *attention = &match.attention;
    attention->reducer = reduce ? REDUCE_EXP_SUM : REDUCE_SUM;
    attention->formula = formula_of(&match, scores);
    if (!attention->formula || !alone_reads_dots(&match, product)) {
        graph_note(graph, attention->formula
                              ? "declined: an attention's scores or weights have other readers"
                              : "declined: an attention's scores take too many operations");
        return NULL;
    }
    for (int i = ATTENTION_FEEDS; i < ATTENTION_FEEDS + attention->feeds; i++)
        attention->args[i] = pass->version[attention->args[i]->id];
    Node *const *operands = pass_rebuilt(pass, match.dots)->args;
    Node *values = matrices(graph, pass->version[product->args[CONTRACT_B]->id], CONTRACT_B);
    attention->args[ATTENTION_QUERY] = matrices(graph, operands[CONTRACT_A], CONTRACT_A);
    attention->args[ATTENTION_KEY] = matrices(graph, operands[CONTRACT_B], CONTRACT_B);
    attention->args[ATTENTION_VALUE] = ir_permute(graph, values, AXES(0, 2, 1));
    attention->factors = original_dtype(weights);
    for (int i = 0; i < ATTENTION_FEEDS; i++)
        if (original_dtype(attention->args[i]) != attention->factors)
            attention->factors = F32;
    Node *fused = ir_attention(graph, attention);
    Node *mixed = reduce ? ir_result(graph, fused, 0) : fused;
    if (reduce && !safe) {
        Node *blind = ir_binary(graph, OP_EQ, ir_result(graph, fused, 1),
                                ir_full(graph, F32, mixed->shape, -INFINITY));
        mixed = ir_ternary(graph, OP_WHERE, blind, ir_full(graph, F32, mixed->shape, NAN), mixed);
    }
    graph_note(graph, reduce ? "fused a product, a softmax and a product as an attention"
                             : "fused two products as an attention with no softmax");
    return ir_reshape(graph, mixed, product->shape);
}

void fuse_attention(Graph *graph) {
    Pass pass = pass_start(graph);
    pass_run(&pass, visit, &pass);
}
