/* Scaled dot-product attention on [batch, heads, positions, features]. The query heads that share
 * a head of keys and values become one run of queries, so that those are read once for them all. */
#include "ir/attention.h"

#include "lower/formula.h"

#include <math.h>
#include <string.h>

/* The forms differ in how they return the logsumexp, and in where a causal mask's diagonal lies. */
enum { FOR_CPU, FLASH, EFFICIENT, CUDNN };

/* The forms list the same parameters in different places. */
static const Value *argument(const Call *call, const char *name) {
    static const Value none = {VALUE_NONE};
    const char *list = call->row->parameters, *found = strstr(list, name);
    int position = 0;
    for (const char *at = list; found && at < found; at++)
        position += (*at == ',') - (*at == '*');
    return found ? &call->arg[position] : &none;
}

static void check_operands(const Call *call) {
    const Node *query = call->arg[0].tensor;
    demand_float(query);
    for (int i = 0; i < ATTENTION_FEEDS; i++) {
        demand_same_dtype(call->arg[i].tensor, query);
        DEMAND(call->arg[i].tensor->shape.rank == 4 && node_elements(call->arg[i].tensor),
               "the queries, keys and values must have 4 axes, none of them empty");
    }
    const int64_t *q = query->shape.dim, *k = call->arg[1].tensor->shape.dim;
    const int64_t *v = call->arg[2].tensor->shape.dim;
    DEMAND(k[0] == q[0] && v[0] == q[0] && k[1] == v[1] && q[1] % k[1] == 0,
           "the keys and values must have the batch of the queries, and heads that divide theirs");
    DEMAND(q[3] == k[3] && k[2] == v[2], "the queries, keys and values have sizes that differ");
    if (argument(call, "dropout_p")->real != 0)
        fail(BALUN_UNSUPPORTED, "its dropout draws random numbers");
}

/* True where a key comes after its query. As padding, this costs a kernel two instructions. */
static Node *causal_mask(const Call *call, Shape scores) {
    const int64_t queries = scores.dim[2], keys = scores.dim[3];
    const Affine lag = {call->row->variant == FLASH ? keys - queries : 0, {0, 0, 1, -1}};
    return ir_padded_view(call->graph, ir_full(call->graph, BOOL, SHAPE(queries + keys), false),
                          scores, &lag, (Scalar){.integer = true});
}

/* `bias` and `later` may be null. */
static Node *scored(const Call *call, Node *dots, Node *bias, Node *later) {
    Graph *g = call->graph;
    const Value *scale = argument(call, "scale");
    const double usual = 1 / sqrt((double)call->arg[0].tensor->shape.dim[3]);
    Node *scores = times(g, dots, scale->kind == VALUE_NONE ? usual : scale->real);
    scores = bias ? add(g, scores, bias) : scores;
    return later ? where(g, later, like(g, scores, -INFINITY), scores) : scores;
}

/* As the two results of a NODE_ATTENTION, but for the last axis of the second. */
typedef struct Attended {
    Node *mixed, *log_sum;
} Attended;

static Attended fused(const Call *call, Attention *attention, Node *bias, Node *later) {
    Graph *g = call->graph;
    bias = bias ? attention_feed(g, attention, bias) : NULL;
    later = later ? attention_feed(g, attention, later) : NULL;
    attention->formula = scored(call, ir_param(g, 0), bias, later);
    Node *both = ir_attention(g, attention);
    return (Attended){ir_result(g, both, 0), ir_slice(g, ir_result(g, both, 1), 2, 0, 1, 1)};
}

static void demand_small_scores(const Shape *scores, Node *const *operands) {
    enum { CACHED_SCORES = 1 << 18 };
    const int64_t features =
        operands[ATTENTION_KEY]->shape.dim[2] + operands[ATTENTION_VALUE]->shape.dim[2];
    const int64_t queries = scores->dim[1], keys = scores->dim[2];
    if (2 * queries * keys / features > queries + keys && shape_elements(scores) > CACHED_SCORES)
        fail(BALUN_UNSUPPORTED, "with this type or size of head its scores would be stored, and "
                                "they are large beside the operands");
}

/* For what no attention kernel takes. The scores go through memory. */
static Attended spelled_out(const Call *call, Node *const *operands, Node *bias, Node *later) {
    Graph *g = call->graph;
    const Shape shape = attention_scores_shape(operands);
    demand_small_scores(&shape, operands);
    Node *query = operands[ATTENTION_QUERY], *value = operands[ATTENTION_VALUE];
    const Shape first = SHAPE(shape.dim[0], shape.dim[1], shape.dim[2], query->shape.dim[2]);
    const Shape second = SHAPE(shape.dim[0], shape.dim[1], value->shape.dim[2], shape.dim[2]);
    Node *dots = ir_contract(g, ir_spread(g, query, first, AXES(0, 1, 3)),
                             ir_spread(g, operands[ATTENTION_KEY], first, AXES(0, 2, 3)), 1, false);
    Node *scores = scored(call, dots, bias ? ir_reshape(g, bias, shape) : NULL,
                          later ? ir_reshape(g, later, shape) : NULL);
    Node *pair = ir_reduce(g, REDUCE_EXP_SUM, scores, 1), *peak = ir_result(g, pair, 0);
    Node *blind = equals(g, peak, -INFINITY);
    Node *log_sum = add(g, peak, ir_unary(g, OP_LOG, ir_result(g, pair, 1)));
    Node *base = unreduce(g, where(g, blind, like(g, peak, 0), log_sum), shape, AXES(2));
    Node *weights = ir_spread(g, ir_unary(g, OP_EXP, sub(g, scores, base)), second, AXES(0, 1, 3));
    return (Attended){ir_contract(g, weights, ir_spread(g, value, second, AXES(0, 3, 2)), 1, false),
                      where(g, blind, peak, log_sum)};
}

/* From [batch, heads, queries]. */
static Node *log_sum_as_returned(const Call *call, Node *log_sum) {
    enum { EFFICIENT_ROWS = 32 };
    Graph *g = call->graph;
    log_sum = where(g, equals(g, log_sum, -INFINITY), like(g, log_sum, 0), log_sum);
    if (call->row->variant != EFFICIENT)
        return call->row->variant == CUDNN ? with_axis(g, log_sum, 3) : log_sum;
    Shape padded = log_sum->shape;
    padded.dim[2] =
        argument(call, "compute_log_sumexp")->integer ? round_up(padded.dim[2], EFFICIENT_ROWS) : 0;
    Affine index[MAX_RANK];
    identity_index(index, padded.rank);
    return ir_padded_view(g, log_sum, padded, index, (Scalar){.real = INFINITY});
}

static Value lower_attention(const Call *call) {
    Graph *g = call->graph;
    check_operands(call);
    const Node *query = call->arg[0].tensor;
    const int64_t *dim = query->shape.dim, *keys = call->arg[1].tensor->shape.dim;
    const Shape scores = SHAPE(dim[0], dim[1], dim[2], keys[2]);
    check_shape(&scores);

    Attention attention = {.reducer = REDUCE_EXP_SUM, .factors = query->dtype};
    for (int i = 0; i < ATTENTION_FEEDS; i++) {
        Node *x = call->arg[i].tensor;
        const int64_t rows = x->shape.dim[1] / keys[1] * x->shape.dim[2];
        attention.args[i] =
            ir_reshape(g, widened(g, x), SHAPE(dim[0] * keys[1], rows, x->shape.dim[3]));
    }
    const DType dtype = compute_dtype(query->dtype);
    const Value *given_bias = argument(call, "attn_");
    if (given_bias->tensor)
        demand_float(given_bias->tensor);
    Node *bias = given_bias->tensor ? operand_as(g, given_bias, dtype, scores) : NULL;
    Node *later = argument(call, "is_causal")->integer ? causal_mask(call, scores) : NULL;
    const bool fits = attention_fits(g, dim[3], attention.args[ATTENTION_VALUE]->shape.dim[2]);
    const Attended y = dtype == F32 && fits ? fused(call, &attention, bias, later)
                                            : spelled_out(call, attention.args, bias, later);

    const Shape shape = SHAPE(dim[0], dim[1], dim[2], y.mixed->shape.dim[2]);
    Node *results[] = {
        ir_reshape(g, ir_cast(g, y.mixed, query->dtype), shape),
        log_sum_as_returned(call, ir_reshape(g, y.log_sum, SHAPE(dim[0], dim[1], dim[2])))};
    return tensors_value(g, results, COUNT_OF(results));
}

#define OPERANDS "Tensor query, Tensor key, Tensor value, "
#define BIAS "Tensor? attn_bias, bool compute_log_sumexp, "
#define SWITCHES "Number dropout_p=0, bool is_causal=false, "
#define DEBUG_MASK "bool return_debug_mask=false, "
#define SCALE "Number? scale=none", lower_attention

const Operator attention_operators[] = {
    {"_scaled_dot_product_flash_attention_for_cpu",
     OPERANDS SWITCHES "*, Tensor? attn_mask=none, " SCALE, FOR_CPU},
    {"_scaled_dot_product_flash_attention", OPERANDS SWITCHES DEBUG_MASK "*, " SCALE, FLASH},
    {"_scaled_dot_product_efficient_attention", OPERANDS BIAS SWITCHES "*, " SCALE, EFFICIENT},
    {"_scaled_dot_product_cudnn_attention", OPERANDS BIAS SWITCHES DEBUG_MASK "*, " SCALE, CUDNN},
    {0},
};
