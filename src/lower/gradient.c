/* The gradients of convolutions, attention, and operators that read some elements several times. */
#include "lower/formula.h"
#include "lower/indexing.h"
#include "lower/window.h"

#include <math.h>
#include <string.h>

/* ---- Convolutions ---- */

enum {
    SLOPE,
    INPUT,
    WEIGHT,
    BIAS_SIZES,
    STRIDE,
    PADDING,
    DILATION,
    TRANSPOSED,
    EXTRA,
    GROUPS,
    WANTED
};

static Window window_along(const Call *call, int axis) {
    const Shape *weight = &call->arg[WEIGHT].tensor->shape;
    const int axes = weight->rank - 2;
    return (Window){.taps = weight->dim[2 + axis],
                    .stride = window_argument(&call->arg[STRIDE], "stride", axis, axes, 1),
                    .padding = window_argument(&call->arg[PADDING], "padding", axis, axes, 0),
                    .dilation = window_argument(&call->arg[DILATION], "dilation", axis, axes, 1)};
}

static Node *convolved(const Call *call, Node *x, bool transposed, Value output_padding) {
    const Value *arg = call->arg;
    return APPLY(call, "convolution", tensor_value(x), arg[WEIGHT], {VALUE_NONE}, arg[STRIDE],
                 arg[PADDING], arg[DILATION], {VALUE_BOOLEAN, .integer = transposed},
                 output_padding, arg[GROUPS]);
}

/* The opposite kind of convolution, padded or cropped at its ends to the input's size. */
static Node *input_gradient(const Call *call) {
    const Shape *input = &call->arg[INPUT].tensor->shape;
    const bool transposed = call->arg[TRANSPOSED].integer;
    Value unreached[MAX_SPATIAL];
    for (int i = 0; i < input->rank - 2; i++) {
        const Window window = window_along(call, i);
        const int64_t room = input->dim[2 + i] + 2 * window.padding - window_span(&window);
        unreached[i] = integer_value(transposed ? 0 : room % window.stride);
    }
    Node *y = convolved(call, call->arg[SLOPE].tensor, !transposed,
                        (Value){VALUE_LIST, .count = input->rank - 2, .items = unreached});
    Affine index[MAX_RANK];
    identity_index(index, input->rank);
    return ir_view(call->graph, y, *input, index);
}

/* One contract over [group, o, c, taps..., n, positions...], where `few` has one element for each
 * position of the window that slides over `many`. */
static Node *weight_gradient(const Call *call) {
    Graph *g = call->graph;
    const bool transposed = call->arg[TRANSPOSED].integer;
    Node *few = widened(g, call->arg[transposed ? INPUT : SLOPE].tensor);
    Node *many = widened(g, call->arg[transposed ? SLOPE : INPUT].tensor);
    const Shape *weight = &call->arg[WEIGHT].tensor->shape;
    const int spatial = weight->rank - 2, batch = 3 + spatial;
    const int64_t groups = call->arg[GROUPS].integer;
    Shape shape = SHAPE(groups, weight->dim[0] / groups, weight->dim[1]);
    shape.rank = batch + 1 + spatial;
    shape.dim[batch] = few->shape.dim[0];
    Affine of_few[MAX_RANK] = {[1] = {0, {shape.dim[1], 1}}};
    Affine of_many[MAX_RANK] = {[1] = {0, {shape.dim[2], 0, 1}}};
    of_few[0].step[batch] = of_many[0].step[batch] = 1;
    for (int i = 0; i < spatial; i++) {
        const Window window = window_along(call, i);
        shape.dim[3 + i] = window.taps;
        shape.dim[batch + 1 + i] = few->shape.dim[2 + i];
        of_few[2 + i].step[batch + 1 + i] = 1;
        of_many[2 + i] = window_index(&window, batch + 1 + i, 3 + i);
    }
    Node *sums =
        ir_contract(g, ir_view(g, few, shape, of_few),
                    ir_padded_view(g, many, shape, of_many, (Scalar){0}), 1 + spatial, false);
    return ir_reshape(g, sums, *weight);
}

/* What is not wanted is none. */
static Value lower_convolution_gradient(const Call *call) {
    Graph *g = call->graph;
    Node *slope = call->arg[SLOPE].tensor, *x = call->arg[INPUT].tensor;
    demand_float(x);
    demand_same_dtype(x, slope);
    const Node *y = convolved(call, x, call->arg[TRANSPOSED].integer, call->arg[EXTRA]);
    demand_shape(g, "the gradient", slope, y->shape);
    DEMAND(call->arg[WANTED].count == 3, "the mask must have 3 values");
    const Value *wanted = call->arg[WANTED].items;
    Value *results = NEW_ARRAY(g->arena, Value, 3);
    if (wanted[0].integer)
        results[0] = tensor_value(input_gradient(call));
    if (wanted[1].integer)
        results[1] = tensor_value(ir_cast(g, weight_gradient(call), x->dtype));
    if (wanted[2].integer) {
        const Axes others = axes_without(axes_range(0, x->shape.rank), AXES(1));
        results[2] = tensor_value(
            ir_cast(g, reduce_axes(g, REDUCE_SUM, widened(g, slope), others), x->dtype));
    }
    return (Value){VALUE_LIST, .count = 3, .items = results};
}

/* ---- Attention ---- */

/* Two tensors of scores are stored, which PyTorch's kernel does without. */
enum { MOST_SCORES = 1 << 26 };

/* The axes of all its products. Several heads of queries may share one of keys. */
enum { BATCH, HEAD, SHARER, QUERY, KEY, FEATURE, ATTENTION_AXES };

typedef struct Factor {
    Node *node;
    Axes axes;
} Factor;

static Factor product(Graph *g, Factor a, Factor b, Axes kept) {
    const Axes either = axes_joined(a.axes, axes_without(b.axes, a.axes));
    const Axes order = axes_joined(kept, axes_without(either, kept));
    int position[ATTENTION_AXES] = {0};
    for (int i = 0; i < order.count; i++)
        position[order.axis[i]] = i;
    Shape shape = {.rank = order.count};
    Factor *factors[] = {&a, &b};
    for (int side = 0; side < 2; side++) {
        Axes *axes = &factors[side]->axes;
        for (int i = 0; i < axes->count; i++) {
            axes->axis[i] = position[axes->axis[i]];
            shape.dim[axes->axis[i]] = factors[side]->node->shape.dim[i];
        }
    }
    return (Factor){ir_contract(g, ir_spread(g, a.node, shape, a.axes),
                                ir_spread(g, b.node, shape, b.axes), order.count - kept.count,
                                false),
                    kept};
}

/* [batch, heads, ...] as [batch, heads of keys, sharers, ...]. */
static Node *by_sharers(Graph *g, Node *x, int64_t key_heads) {
    Shape shape = SHAPE(x->shape.dim[0], key_heads, x->shape.dim[1] / key_heads);
    for (int axis = 2; axis < x->shape.rank; axis++)
        shape_append(&shape, x->shape.dim[axis]);
    return ir_reshape(g, widened(g, x), shape);
}

enum { OF_OUTPUT, QUERIES, KEYS, VALUES, OUTPUT, LOGSUMEXP, DROPOUT, IS_CAUSAL, MASK, SCALE };

/* The shape of the scores. */
static Shape check_attention(const Call *call) {
    Graph *g = call->graph;
    const Node *query = call->arg[QUERIES].tensor;
    demand_float(query);
    for (int i = OF_OUTPUT; i <= OUTPUT; i++) {
        demand_same_dtype(query, call->arg[i].tensor);
        DEMAND(call->arg[i].tensor->shape.rank == 4 && node_elements(call->arg[i].tensor),
               "the operands must have 4 axes, none of them empty");
    }
    const int64_t *q = query->shape.dim, *v = call->arg[VALUES].tensor->shape.dim;
    DEMAND(q[0] == v[0] && q[1] % v[1] == 0,
           "the values must have the batch of the queries, and heads that divide theirs");
    demand_shape(g, "the keys", call->arg[KEYS].tensor, SHAPE(q[0], v[1], v[2], q[3]));
    demand_shape(g, "the output", call->arg[OUTPUT].tensor, SHAPE(q[0], q[1], q[2], v[3]));
    demand_shape(g, "the gradient", call->arg[OF_OUTPUT].tensor, SHAPE(q[0], q[1], q[2], v[3]));
    demand_shape(g, "the logsumexp", call->arg[LOGSUMEXP].tensor, SHAPE(q[0], q[1], q[2]));
    if (call->arg[DROPOUT].real != 0)
        fail(BALUN_UNSUPPORTED, "its dropout draws random numbers");
    if (v[2] > MOST_SCORES / (q[0] * q[1] * q[2]))
        fail(BALUN_UNSUPPORTED,
             "it would store over 2^26 scores, and PyTorch's kernel stores none");
    return SHAPE(q[0], q[1], q[2], v[2]);
}

/* The weights are made again from the scores and the logsumexp that the forward kernel saved. */
static Value lower_attention_gradient(const Call *call) {
    Graph *g = call->graph;
    const Value *arg = call->arg;
    const Shape all_scores = check_attention(call);
    const int64_t heads = arg[KEYS].tensor->shape.dim[1];
    const Axes by_query = AXES(BATCH, HEAD, SHARER, QUERY, FEATURE),
               by_key = AXES(BATCH, HEAD, KEY, FEATURE), by_pair = axes_range(BATCH, FEATURE);
    const Factor slope = {by_sharers(g, arg[OF_OUTPUT].tensor, heads), by_query},
                 query = {by_sharers(g, arg[QUERIES].tensor, heads), by_query},
                 key = {widened(g, arg[KEYS].tensor), by_key},
                 value = {widened(g, arg[VALUES].tensor), by_key};
    const double scale =
        arg[SCALE].kind == VALUE_NONE ? 1 / sqrt((double)key.node->shape.dim[3]) : arg[SCALE].real;

    Node *scores = times(g, product(g, query, key, by_pair).node, scale);
    const Shape shape = scores->shape;
    if (arg[MASK].tensor)
        scores = add(g, scores,
                     by_sharers(g, operand_as(g, &arg[MASK], scores->dtype, all_scores), heads));
    if (arg[IS_CAUSAL].integer) {
        const Shape plane = SHAPE(shape.dim[QUERY], shape.dim[KEY]);
        Node *later = less(g, positions(g, plane, 0), positions(g, plane, 1));
        scores = where(g, ir_broadcast(g, later, shape), like(g, scores, -INFINITY), scores);
    }
    Node *logsumexp = ir_cast(g, by_sharers(g, arg[LOGSUMEXP].tensor, heads), scores->dtype);
    const Factor weights = {
        ir_unary(g, OP_EXP, sub(g, scores, unreduce(g, logsumexp, shape, AXES(KEY)))), by_pair};
    Node *mean =
        ir_reduce(g, REDUCE_SUM, mul(g, slope.node, by_sharers(g, arg[OUTPUT].tensor, heads)), 1);
    Node *excess =
        sub(g, product(g, slope, value, by_pair).node, unreduce(g, mean, shape, AXES(KEY)));
    const Factor of_scores = {mul(g, weights.node, excess), by_pair};

    Node *results[] = {times(g, product(g, of_scores, key, by_query).node, scale),
                       times(g, product(g, of_scores, query, by_key).node, scale),
                       product(g, weights, slope, by_key).node};
    for (int i = 0; i < COUNT_OF(results); i++) {
        const Node *operand = arg[QUERIES + i].tensor;
        results[i] = ir_cast(g, ir_reshape(g, results[i], operand->shape), operand->dtype);
    }
    return tensors_value(g, results, COUNT_OF(results));
}

/* ---- Operators that only read: each gradient goes back to where its element came from. ---- */

static Value lower_embedding_gradient(const Call *call) {
    Graph *g = call->graph;
    Node *slope = call->arg[0].tensor, *indices = call->arg[1].tensor;
    const int rank = indices->shape.rank;
    const int64_t rows = call->arg[2].integer;
    demand_float(slope);
    DEMAND(slope->shape.rank == rank + 1, "the gradient must have one more axis than the indices");
    Shape looked_up = indices->shape;
    shape_append(&looked_up, slope->shape.dim[rank]);
    demand_shape(g, "the gradient", slope, looked_up);
    const Shape turned = SHAPE(slope->shape.dim[rank], rows);
    check_shape(&turned);

    indices = checked_index(call, indices, rows, 0);
    Node *is_padding =
        ir_binary(g, OP_EQ, indices, operand_as(g, &call->arg[3], I64, indices->shape));
    indices = where(g, is_padding, like(g, indices, -1), indices);
    Node *terms = ir_permute(g, widened(g, slope), axes_joined(AXES(rank), axes_range(0, rank)));
    Node *sums = sums_by_place(call, terms, ir_broadcast(g, indices, terms->shape), turned, 1);
    if (call->arg[4].integer) {
        Node *uses = sums_by_place(call, ir_full(g, sums->dtype, indices->shape, 1), indices,
                                   SHAPE(rows), 0);
        sums = divide(g, sums, ir_broadcast(g, maximum(g, uses, like(g, uses, 1)), turned));
    }
    return tensor_value(ir_cast(g, ir_permute(g, sums, AXES(1, 0)), slope->dtype));
}

/* `read` is the operator's result on the numbers of the input's places past the `outer` axes. */
static Value sent_back(const Call *call, Node *read, Shape input, int outer) {
    Graph *g = call->graph;
    Node *slope = call->arg[0].tensor;
    demand_float(slope);
    Shape result = input;
    result.rank = outer;
    for (int axis = outer; axis < read->shape.rank; axis++)
        shape_append(&result, read->shape.dim[axis]);
    demand_shape(g, "the gradient", slope, result);
    Node *sums =
        sums_by_place(call, widened(g, slope), ir_broadcast(g, read, result), input, outer);
    return tensor_value(ir_cast(g, sums, slope->dtype));
}

static Value numbered_places(Graph *g, Shape input, int outer) {
    Node *numbers = numbered_from(g, input, outer);
    for (int axis = 0; axis < outer; axis++)
        input.dim[axis] = 1;
    return tensor_value(ir_broadcast(g, numbers, input));
}

/* The name of the operator whose gradient the row is. */
static const char *forward_name(const Call *call) {
    const char *name = call->row->name;
    return formatted(call->graph->arena, "%.*s", (int)(strrchr(name, '_') - name), name);
}

static Value lower_pad_gradient(const Call *call) {
    const Shape input = call->arg[1].tensor->shape;
    const int outer = input.rank - call->row->variant;
    DEMAND(outer >= 0, "the input has too few axes");
    return sent_back(
        call,
        APPLY(call, forward_name(call), numbered_places(call->graph, input, outer), call->arg[2]),
        input, outer);
}

static Value lower_unfold_gradient(const Call *call) {
    const Value *arg = call->arg;
    const Shape input = shape_from(&arg[1]);
    const int outer = axis_from(arg[2].integer, input.rank);
    return sent_back(
        call,
        APPLY(call, "unfold", numbered_places(call->graph, input, outer), arg[2], arg[3], arg[4]),
        input, outer);
}

static Value lower_diagonal_gradient(const Call *call) {
    const Value *arg = call->arg;
    const Shape input = shape_from(&arg[1]);
    const int outer =
        (int)min_of(axis_from(arg[3].integer, input.rank), axis_from(arg[4].integer, input.rank));
    return sent_back(
        call,
        APPLY(call, "diagonal", numbered_places(call->graph, input, outer), arg[2], arg[3], arg[4]),
        input, outer);
}

#define PAD "Tensor grad_output, Tensor self, int[] padding", lower_pad_gradient

const Operator gradient_operators[] = {
    {"convolution_backward",
     "Tensor grad_output, Tensor input, Tensor weight, int[]? bias_sizes, int[] stride, "
     "int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, "
     "bool[] output_mask",
     lower_convolution_gradient},
    {"_scaled_dot_product_flash_attention_for_cpu_backward",
     "Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
     "Number dropout_p, bool is_causal, *, Tensor? attn_mask=none, Number? scale=none",
     lower_attention_gradient},
    {"embedding_dense_backward",
     "Tensor grad_output, Tensor indices, int num_weights, int padding_idx, "
     "bool scale_grad_by_freq",
     lower_embedding_gradient},
    {"reflection_pad1d_backward", PAD, 1},
    {"reflection_pad2d_backward", PAD, 2},
    {"reflection_pad3d_backward", PAD, 3},
    {"replication_pad1d_backward", PAD, 1},
    {"replication_pad2d_backward", PAD, 2},
    {"replication_pad3d_backward", PAD, 3},
    {"unfold_backward", "Tensor grad_in, int[] input_sizes, int dim, int size, int step",
     lower_unfold_gradient},
    {"diagonal_backward", "Tensor grad_output, int[] input_sizes, int offset, int dim1, int dim2",
     lower_diagonal_gradient},
    {0},
};
