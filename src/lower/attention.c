/* Attention on [batch, heads, positions, features], as two contractions with the scores in memory
 * between them. PyTorch's kernels never store the scores, so large ones are left to those. */
#include "lower/formula.h"

#include <math.h>
#include <string.h>

enum { CACHED_SCORES = 1 << 18 };

enum {
    WITH_LOGSUMEXP = 1, /* On CUDA the results that serve the gradient have layouts of their own. */
    DIAGONAL_ENDS_AT_LAST = 2, /* A causal mask lines up the last query and key, not the first. */
};

/* The forms list the same parameters in different places. */
static const Value *argument(const Call *call, const char *name) {
    static const Value none = {VALUE_NONE};
    const char *list = call->row->parameters, *found = strstr(list, name);
    int position = 0;
    for (const char *at = list; found && at < found; at++)
        position += (*at == ',') - (*at == '*');
    return found ? &call->arg[position] : &none;
}

/* With grouped queries, several heads share one of keys or values. */
static Node *for_each_head(Graph *g, Node *x, const Node *query) {
    const int64_t heads = query->shape.dim[1];
    demand_same_dtype(x, query);
    DEMAND(x->shape.dim[0] == query->shape.dim[0] && heads % x->shape.dim[1] == 0,
           "the keys and values must have the batch of the queries, and heads that divide theirs");
    x = widened(g, x);
    return heads == x->shape.dim[1] ? x : repeat_each(g, x, 1, heads / x->shape.dim[1]);
}

static void demand_small_scores(const Node *query, const Node *key, const Node *value) {
    const double queries = (double)query->shape.dim[2], keys = (double)key->shape.dim[2];
    const double features = (double)(query->shape.dim[3] + value->shape.dim[3]);
    const double score_bytes = queries * keys * dtype_size(compute_dtype(query->dtype));
    const double operand_bytes = (queries + keys) * features * dtype_size(query->dtype);
    const double heads = (double)(query->shape.dim[0] * query->shape.dim[1]);
    if (2 * score_bytes > operand_bytes && heads * queries * keys > CACHED_SCORES)
        fail(BALUN_UNSUPPORTED,
             "the scores would be large beside the operands, and PyTorch's fused "
             "kernel does not store them");
}

static Node *masked(const Call *call, Node *scores) {
    Graph *g = call->graph;
    const Shape shape = scores->shape;
    const Value *bias = argument(call, "attn_");
    if (bias->tensor) {
        demand_float(bias->tensor);
        scores = add(g, scores, operand_as(g, bias, scores->dtype, shape));
    }
    if (!argument(call, "is_causal")->integer)
        return scores;
    if (call->row->variant & DIAGONAL_ENDS_AT_LAST && shape.dim[2] != shape.dim[3])
        fail(BALUN_UNSUPPORTED, "this form's causal mask needs as many queries as keys");
    const Shape plane = SHAPE(shape.dim[2], shape.dim[3]);
    Node *later = less(g, positions(g, plane, 0), positions(g, plane, 1));
    return where(g, ir_broadcast(g, later, shape), like(g, scores, -INFINITY), scores);
}

/* Sums the axis 3 of `a` against the axis `summed` of `b`. */
static Node *product_by_head(Graph *g, Node *a, Node *b, int summed) {
    const int64_t *dim = a->shape.dim;
    DEMAND(dim[3] == b->shape.dim[summed], "the queries, keys and values have sizes that differ");
    const Shape shape = SHAPE(dim[0], dim[1], dim[2], b->shape.dim[summed == 2 ? 3 : 2], dim[3]);
    check_shape(&SHAPE(dim[0], dim[1], dim[2], shape.dim[3]));
    return ir_contract(g, ir_spread(g, a, shape, AXES(0, 1, 2, 4)),
                       ir_spread(g, b, shape, summed == 2 ? AXES(0, 1, 4, 3) : AXES(0, 1, 3, 4)), 1,
                       false);
}

static Value lower_attention(const Call *call) {
    Graph *g = call->graph;
    Node *query = call->arg[0].tensor, *key = call->arg[1].tensor, *value = call->arg[2].tensor;
    demand_float(query);
    for (int i = 0; i < 3; i++)
        DEMAND(call->arg[i].tensor->shape.rank == 4 && node_elements(call->arg[i].tensor),
               "the queries, keys and values must have 4 axes, none of them empty");
    if (argument(call, "dropout_p")->real != 0)
        fail(BALUN_UNSUPPORTED, "its dropout draws random numbers");
    demand_small_scores(query, key, value);

    const Value *scale = argument(call, "scale");
    Node *scores = product_by_head(g, widened(g, query), for_each_head(g, key, query), 3);
    scores = masked(call, times(g, scores,
                                scale->kind == VALUE_NONE ? 1 / sqrt((double)query->shape.dim[3])
                                                          : scale->real));
    /* A query that every key is masked from gives zeros. */
    Node *peak = ir_reduce(g, REDUCE_MAX, scores, 1);
    Node *blind = equals(g, peak, -INFINITY);
    peak = where(g, blind, like(g, peak, 0), peak);
    Node *weights = ir_unary(g, OP_EXP, sub(g, scores, unreduce(g, peak, scores->shape, AXES(3))));
    Node *sum = where(g, blind, like(g, peak, 1), ir_reduce(g, REDUCE_SUM, weights, 1));
    /* Eager too rounds the weights to a half type. */
    Node *mixed = product_by_head(g, widened(g, ir_cast(g, weights, query->dtype)),
                                  for_each_head(g, value, query), 2);
    mixed = mul(g, mixed, unreduce(g, reciprocal(g, sum), mixed->shape, AXES(3)));
    Node *results[] = {ir_cast(g, mixed, query->dtype), add(g, peak, ir_unary(g, OP_LOG, sum))};
    return tensors_value(g, results, call->row->variant & WITH_LOGSUMEXP ? 2 : 1);
}

#define OPERANDS "Tensor query, Tensor key, Tensor value, "
#define BIAS "Tensor? attn_bias, bool compute_log_sumexp, "
#define SWITCHES "Number dropout_p=0, bool is_causal=false, "
#define DEBUG_MASK "bool return_debug_mask=false, "
#define SCALE "Number? scale=none", lower_attention

const Operator attention_operators[] = {
    {"_scaled_dot_product_flash_attention_for_cpu",
     OPERANDS SWITCHES "*, Tensor? attn_mask=none, " SCALE, WITH_LOGSUMEXP},
    {"_scaled_dot_product_flash_attention", OPERANDS SWITCHES DEBUG_MASK "*, " SCALE,
     DIAGONAL_ENDS_AT_LAST},
    {"_scaled_dot_product_efficient_attention", OPERANDS BIAS SWITCHES "*, " SCALE},
    {"_scaled_dot_product_cudnn_attention", OPERANDS BIAS SWITCHES DEBUG_MASK "*, " SCALE},
    {0},
};
