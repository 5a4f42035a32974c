/* The whole layers that nn.MultiheadAttention and nn.TransformerEncoderLayer call in inference,
 * spelled out on [batch, positions, features]. A rewrite fuses the attention unless its weights are
 * wanted. */
#include "lower/formula.h"

#include <math.h>

/* What a mask covers. Any value but zero hides a key. */
enum { QUERIES_AND_KEYS, BATCH_AND_KEYS, ALL_SCORES };

typedef struct Heads {
    int64_t features, count;
    const Value *parameters; /* The weight and bias of the input's projection, then the output's. */
    const Value *mask, *mask_type;
} Heads;

static Node *linear(const Call *call, Node *x, Node *weight, Node *bias) {
    Graph *g = call->graph;
    DEMAND(weight->shape.rank == 2, "the weights must have 2 axes");
    Node *y = APPLY(call, "addmm", tensor_value(bias), tensor_value(merge_with_next(g, x, 0)),
                    tensor_value(ir_permute(g, weight, AXES(1, 0))));
    return ir_reshape(g, y, SHAPE(x->shape.dim[0], x->shape.dim[1], y->shape.dim[1]));
}

/* The queries, keys or values, as [batch * heads, positions, features of a head]. */
static Node *projected(const Call *call, const Heads *heads, Node *x, int third) {
    Graph *g = call->graph;
    const int64_t *dim = x->shape.dim, first = third * heads->features;
    Node *y = linear(call, x, ir_slice(g, heads->parameters[0].tensor, 0, first, dim[2], 1),
                     ir_slice(g, heads->parameters[1].tensor, 0, first, dim[2], 1));
    y = ir_reshape(g, y, SHAPE(dim[0], dim[1], heads->count, dim[2] / heads->count));
    return merge_with_next(g, ir_permute(g, y, AXES(0, 2, 1, 3)), 0);
}

static Node *masked(Graph *g, const Heads *heads, Node *scores) {
    Node *mask = heads->mask->tensor;
    if (!mask)
        return scores;
    const int64_t *dim = scores->shape.dim, type = heads->mask_type->integer;
    DEMAND(heads->mask_type->kind != VALUE_NONE && type >= 0 && type <= ALL_SCORES,
           "a mask needs a mask_type of 0, 1 or 2");
    const Axes placed = mask->shape.rank != 2    ? AXES(0, 1, 2, 3)
                        : type == BATCH_AND_KEYS ? AXES(0, 3)
                                                 : AXES(2, 3);
    Shape expected = {0};
    for (int i = 0; i < placed.count; i++)
        shape_append(&expected, dim[placed.axis[i]]);
    demand_shape(g, "the mask", mask, expected);
    return where(g, ir_spread(g, ir_cast(g, mask, BOOL), scores->shape, placed),
                 like(g, scores, -INFINITY), scores);
}

static void check_heads(Graph *g, const Heads *heads, Node *const *inputs) {
    const int64_t features = heads->features;
    demand_float(inputs[0]);
    DEMAND(inputs[0]->shape.rank == 3 && inputs[0]->shape.dim[2] == features,
           "the input must have 3 axes, the last of them embed_dim long");
    if (!node_elements(inputs[0]))
        fail(BALUN_UNSUPPORTED, "its input is empty");
    DEMAND(heads->count > 0 && features % heads->count == 0, "the heads must divide embed_dim");
    demand_shape(g, "the key", inputs[1], inputs[0]->shape);
    demand_shape(g, "the value", inputs[2], inputs[0]->shape);
    demand_shape(g, "qkv_weight", heads->parameters[0].tensor, SHAPE(3 * features, features));
    demand_shape(g, "qkv_bias", heads->parameters[1].tensor, SHAPE(3 * features));
}

/* Leaves the weights, as [batch, heads, queries, keys], in *weights. */
static Node *attended(const Call *call, const Heads *heads, Node *const *inputs, Node **weights) {
    Graph *g = call->graph;
    check_heads(g, heads, inputs);
    const Shape shape = inputs[0]->shape;
    const int64_t batch = shape.dim[0], length = shape.dim[1], width = shape.dim[2] / heads->count;
    Node *query = projected(call, heads, inputs[0], 0), *key = projected(call, heads, inputs[1], 1);
    query = ir_cast(g, times(g, widened(g, query), 1 / sqrt((double)width)), query->dtype);
    Node *dots =
        APPLY(call, "bmm", tensor_value(query), tensor_value(ir_permute(g, key, AXES(0, 2, 1))));
    Node *scores =
        masked(g, heads, ir_reshape(g, dots, SHAPE(batch, heads->count, length, length)));
    *weights = APPLY(call, "_softmax", tensor_value(scores), integer_value(3));
    Node *mixed = APPLY(call, "bmm", tensor_value(merge_with_next(g, *weights, 0)),
                        tensor_value(projected(call, heads, inputs[2], 2)));
    mixed = ir_reshape(g, mixed, SHAPE(batch, heads->count, length, width));
    return linear(call, ir_reshape(g, ir_permute(g, mixed, AXES(0, 2, 1, 3)), shape),
                  heads->parameters[2].tensor, heads->parameters[3].tensor);
}

static Value lower_multi_head_attention(const Call *call) {
    enum { FEATURES = 3, HEADS, PARAMETERS, MASK = 9, NEEDS_WEIGHTS, AVERAGES, MASK_TYPE };
    const Value *arg = call->arg;
    const Heads heads = {arg[FEATURES].integer, arg[HEADS].integer, &arg[PARAMETERS], &arg[MASK],
                         &arg[MASK_TYPE]};
    Node *results[2];
    results[0] = attended(call, &heads, (Node *[]){arg[0].tensor, arg[1].tensor, arg[2].tensor},
                          &results[1]);
    if (!arg[NEEDS_WEIGHTS].integer)
        results[1] = ir_full(call->graph, results[0]->dtype, SHAPE(0), 0);
    else if (arg[AVERAGES].integer)
        results[1] = APPLY(call, "mean", tensor_value(results[1]), integer_value(1));
    return tensors_value(call->graph, results, COUNT_OF(results));
}

enum {
    LAYER_FEATURES = 1,
    LAYER_HEADS,
    LAYER_ATTENTION,
    USES_GELU = 7,
    NORMS_FIRST,
    EPSILON,
    FIRST_NORM,
    SECOND_NORM = 12,
    FEED_FORWARD = 14,
    LAYER_MASK = 18,
};

static Node *normalised(const Call *call, Node *x, int parameters) {
    const Value arguments[] = {tensor_value(x), call->arg[LAYER_FEATURES], call->arg[parameters],
                               call->arg[parameters + 1], call->arg[EPSILON]};
    return apply_operator(call, "native_layer_norm", arguments, COUNT_OF(arguments))
        .items[0]
        .tensor;
}

static Node *self_attention(const Call *call, Node *x) {
    const Value *arg = call->arg;
    const Heads heads = {arg[LAYER_FEATURES].integer, arg[LAYER_HEADS].integer,
                         &arg[LAYER_ATTENTION], &arg[LAYER_MASK], &arg[LAYER_MASK + 1]};
    return attended(call, &heads, (Node *[]){x, x, x}, &(Node *){0});
}

static Node *feed_forward(const Call *call, Node *x) {
    const Value *parameters = &call->arg[FEED_FORWARD];
    x = linear(call, x, parameters[0].tensor, parameters[1].tensor);
    x = APPLY(call, call->arg[USES_GELU].integer ? "gelu" : "relu", tensor_value(x));
    return linear(call, x, parameters[2].tensor, parameters[3].tensor);
}

static Node *residual(const Call *call, Node *(*block)(const Call *, Node *), Node *x, int norm) {
    const bool norms_first = call->arg[NORMS_FIRST].integer;
    Node *change = block(call, norms_first ? normalised(call, x, norm) : x);
    x = APPLY(call, "add", tensor_value(change), tensor_value(x));
    return norms_first ? x : normalised(call, x, norm);
}

static Value lower_encoder_layer(const Call *call) {
    Node *x = residual(call, self_attention, call->arg[0].tensor, FIRST_NORM);
    return tensor_value(residual(call, feed_forward, x, SECOND_NORM));
}

#define PROJECTIONS "Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, "

const Operator transformer_operators[] = {
    {"_native_multi_head_attention",
     "Tensor query, Tensor key, Tensor value, int embed_dim, int num_head, " PROJECTIONS
     "Tensor? mask=none, bool need_weights=true, bool average_attn_weights=true, "
     "int? mask_type=none",
     lower_multi_head_attention},
    {"_transformer_encoder_layer_fwd",
     "Tensor src, int embed_dim, int num_heads, " PROJECTIONS
     "bool use_gelu, bool norm_first, Number eps, Tensor norm_weight_1, Tensor norm_bias_1, "
     "Tensor norm_weight_2, Tensor norm_bias_2, Tensor ffn_weight_1, Tensor ffn_bias_1, "
     "Tensor ffn_weight_2, Tensor ffn_bias_2, Tensor? mask=none, int? mask_type=none",
     lower_encoder_layer},
    {0},
};
