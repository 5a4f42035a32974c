#include "builders.h"

#include "base/integers.h"

#include <math.h>

/* The position in an image along `side` (0 for height) of output `at` and tap `tap`. */
static Affine window_index(const WindowOptions *options, int side, int at, int tap) {
    Affine index = {.offset = -options->padding[side]};
    index.step[at] = max_of(options->stride[side], 1);
    index.step[tap] = max_of(options->dilation[side], 1);
    return index;
}

static int64_t window_count(const WindowOptions *options, int side, const Node *image,
                            int64_t taps) {
    const int64_t reach = (taps - 1) * max_of(options->dilation[side], 1) + 1;
    const int64_t room = image->shape.dim[2 + side] + 2 * options->padding[side] - reach;
    return room / max_of(options->stride[side], 1) + 1;
}

Node *build_convolution(Graph *graph, Node *image, Node *filter, WindowOptions options) {
    const int64_t groups = max_of(options.groups, 1), *taps = &filter->shape.dim[2];
    const int64_t outputs = filter->shape.dim[0] / groups, channels = filter->shape.dim[1];
    const Shape result =
        SHAPE(image->shape.dim[0], groups * outputs, window_count(&options, 0, image, taps[0]),
              window_count(&options, 1, image, taps[1]));
    Shape shape = SHAPE(result.dim[0]);
    if (groups > 1)
        shape_append(&shape, groups);
    const int o = shape.rank, y = o + 1, x = o + 2, c = o + 3, r = o + 4, s = o + 5;
    const int64_t rest[] = {outputs, result.dim[2], result.dim[3], channels, taps[0], taps[1]};
    for (int i = 0; i < COUNT_OF(rest); i++)
        shape_append(&shape, rest[i]);

    Affine pixel[4] = {{0}, {0}, window_index(&options, 0, y, r), window_index(&options, 1, x, s)};
    Affine tap[4] = {0};
    pixel[0].step[0] = pixel[1].step[c] = 1;
    tap[0].step[o] = tap[1].step[c] = tap[2].step[r] = tap[3].step[s] = 1;
    if (groups > 1) {
        pixel[1].step[1] = channels;
        tap[0].step[1] = outputs;
    }
    Node *windows = ir_padded_view(graph, image, shape, pixel, (Scalar){0});
    Node *sum = ir_contract(graph, windows, ir_view(graph, filter, shape, tap), 3, options.tf32);
    return ir_reshape(graph, sum, result);
}

Node *build_matmul(Graph *graph, Node *a, Node *b, bool tf32) {
    const int n = a->shape.rank - 1, k = n + 1;
    Shape shape = a->shape;
    shape.dim[n] = b->shape.dim[b->shape.rank - 1];
    shape_append(&shape, a->shape.dim[n]);
    Node *left = ir_spread(graph, a, shape, axes_joined(axes_range(0, n), AXES(k)));
    Node *right =
        ir_spread(graph, b, shape, axes_joined(axes_range(0, b->shape.rank - 2), AXES(k, n)));
    return ir_contract(graph, left, right, 1, tf32);
}

Node *build_linear(Graph *graph, Node *x, Node *weight, Node *bias) {
    Node *product = build_matmul(graph, x, ir_permute(graph, weight, AXES(1, 0)), false);
    return bias ? build_along(graph, OP_ADD, product, bias, product->shape.rank - 1) : product;
}

Node *build_along(Graph *graph, Op op, Node *x, Node *vector, int axis) {
    return ir_binary(graph, op, x, ir_spread(graph, vector, x->shape, AXES(axis)));
}

Node *build_with_number(Graph *graph, Op op, Node *x, double number) {
    return ir_binary(graph, op, x, ir_full(graph, x->dtype, x->shape, number));
}

Node *build_pool(Graph *graph, Reducer reducer, Node *image, int64_t height, int64_t width,
                 WindowOptions options) {
    const Shape shape =
        SHAPE(image->shape.dim[0], image->shape.dim[1], window_count(&options, 0, image, height),
              window_count(&options, 1, image, width), height, width);
    const Affine index[] = {
        {0, {1}}, {0, {0, 1}}, window_index(&options, 0, 2, 4), window_index(&options, 1, 3, 5)};
    const Scalar fill = {.real = reducer == REDUCE_SUM ? 0 : -INFINITY};
    Node *pooled = ir_reduce(graph, reducer, ir_padded_view(graph, image, shape, index, fill), 2);
    if (reducer != REDUCE_SUM)
        return pooled;
    return build_with_number(graph, OP_DIV, pooled, (double)(height * width));
}

Node *build_reduce(Graph *graph, Reducer reducer, Node *x, Axes axes) {
    const Axes order = axes_joined(axes_without(axes_range(0, x->shape.rank), axes), axes);
    return ir_reduce(graph, reducer, ir_permute(graph, x, order), axes.count);
}

Node *build_spread_back(Graph *graph, Node *reduced, Shape shape, Axes axes) {
    return ir_spread(graph, reduced, shape, axes_without(axes_range(0, shape.rank), axes));
}

Node *build_softmax(Graph *graph, Node *x, Axes axes) {
    Node *pair = build_reduce(graph, REDUCE_EXP_SUM, x, axes), *sum = ir_result(graph, pair, 1);
    Node *peak = build_spread_back(graph, ir_result(graph, pair, 0), x->shape, axes);
    Node *share = ir_binary(graph, OP_DIV, ir_full(graph, x->dtype, sum->shape, 1), sum);
    return ir_binary(graph, OP_MUL, ir_unary(graph, OP_EXP, ir_binary(graph, OP_SUB, x, peak)),
                     build_spread_back(graph, share, x->shape, axes));
}

Node *build_result(Graph *graph, Node *node, int index) {
    Node *result = node_is_tuple(node) ? ir_result(graph, node, index) : node;
    return result->dtype == F64 ? ir_cast(graph, result, node->dtype) : result;
}

Node *build_standardised(Graph *graph, Node *x, Axes axes) {
    Node *pair = build_reduce(graph, REDUCE_MOMENTS, x, axes);
    Node *mean = build_spread_back(graph, ir_result(graph, pair, 0), x->shape, axes);
    Node *variance = build_with_number(graph, OP_ADD, ir_result(graph, pair, 1), 1e-5);
    Node *scale = ir_cast(graph, ir_unary(graph, OP_RSQRT, variance), x->dtype);
    return ir_binary(graph, OP_MUL, ir_binary(graph, OP_SUB, x, mean),
                     build_spread_back(graph, scale, x->shape, axes));
}

Node *build_scan(Graph *graph, Reducer reducer, Node *x, int axis, bool reverse) {
    const int64_t length = x->shape.dim[axis], start = reverse ? length - 1 : 0;
    Node *ordered = ir_slice(graph, x, axis, start, length, reverse ? -1 : 1);
    return ir_slice(graph, ir_scan(graph, reducer, ordered, axis), axis, start, length,
                    reverse ? -1 : 1);
}

Node *build_select(Graph *graph, Node *x, int axis, int64_t at) {
    Shape shape = {0};
    for (int i = 0; i < x->shape.rank; i++)
        if (i != axis)
            shape_append(&shape, x->shape.dim[i]);
    return ir_reshape(graph, ir_slice(graph, x, axis, at, 1, 1), shape);
}

Node *build_stack(Graph *graph, Node *const *parts, int count, int axis) {
    Shape shape = {0};
    for (int i = 0; i <= parts[0]->shape.rank; i++)
        shape_append(&shape, i == axis ? 1 : parts[0]->shape.dim[i - (i > axis)]);
    Node **widened = NEW_ARRAY(graph->arena, Node *, count);
    for (int i = 0; i < count; i++)
        widened[i] = ir_reshape(graph, parts[i], shape);
    return ir_concat(graph, widened, count, axis);
}

static Node *activated_sum(Graph *graph, Op activation, Node *a, Node *b) {
    return ir_unary(graph, activation, ir_binary(graph, OP_ADD, a, b));
}

/* from + (to - from) * share */
static Node *blend(Graph *graph, Node *from, Node *to, Node *share) {
    return ir_ternary(graph, OP_FMA, ir_binary(graph, OP_SUB, to, from), share, from);
}

static Cell cell_of_kind(Graph *graph, CellKind kind) {
    static const Cell sizes[] = {[CELL_GATELESS] = {1, 2, 0},
                                 [CELL_VANILLA] = {1, 1, 1},
                                 [CELL_LSTM] = {2, 4, 4},
                                 [CELL_GRU] = {1, 4, 3},
                                 [CELL_STAGED_GRU] = {1, 3, 3}};
    Cell cell = sizes[kind];
    Node *h = ir_param(graph, 0), *feed[4], *gate[4];
    for (int i = 0; i < 4; i++) {
        feed[i] = ir_param(graph, cell.states + i);
        gate[i] = ir_param(graph, cell.states + cell.feeds + i);
    }
    for (int i = 0; i < cell.gates; i++)
        cell.operand[i] = h;
    Node *first = activated_sum(graph, OP_SIGMOID, feed[0], gate[0]);
    Node *second = activated_sum(graph, OP_SIGMOID, feed[1], gate[1]);
    if (kind == CELL_GATELESS) {
        cell.next[0] = blend(graph, h, feed[0], ir_unary(graph, OP_SIGMOID, feed[1]));
    } else if (kind == CELL_VANILLA) {
        cell.next[0] = activated_sum(graph, OP_TANH, feed[0], gate[0]);
    } else if (kind == CELL_LSTM) {
        Node *written =
            ir_binary(graph, OP_MUL, first, activated_sum(graph, OP_TANH, feed[2], gate[2]));
        cell.next[1] = ir_ternary(graph, OP_FMA, second, ir_param(graph, 1), written);
        cell.next[0] = ir_binary(graph, OP_MUL, activated_sum(graph, OP_SIGMOID, feed[3], gate[3]),
                                 ir_unary(graph, OP_TANH, cell.next[1]));
    } else {
        Node *recalled = gate[2];
        if (kind == CELL_GRU)
            recalled = ir_binary(graph, OP_MUL, first, ir_binary(graph, OP_ADD, gate[2], feed[3]));
        else
            cell.operand[2] = ir_binary(graph, OP_MUL, first, h);
        cell.next[0] = blend(graph, activated_sum(graph, OP_TANH, feed[2], recalled), h, second);
    }
    return cell;
}

Node *build_loop(Case *c, CellKind kind, Shape shape, bool k_major) {
    const Cell cell = cell_of_kind(c->graph, kind);
    const int64_t steps = shape.dim[0], batch = shape.dim[1], width = shape.dim[2];
    Node *args[MAX_STATES + MAX_FEEDS + MAX_GATES], **next = args;
    for (int state = 0; state < cell.states; state++)
        *next++ = random_input(c, F32, SHAPE(batch, width));
    Node *feeds = random_input(c, F32, SHAPE(steps, batch, cell.feeds * width));
    for (int feed = 0; feed < cell.feeds; feed++)
        *next++ = ir_slice(c->graph, feeds, 2, feed * width, width, 1);
    if (cell.gates) {
        const Shape stored = SHAPE(width, cell.gates * width);
        Node *weights = strided_input(c, F32, stored,
                                      permuted_layout(stored, k_major ? AXES(0, 1) : AXES(1, 0)));
        fill_uniform(c, weights, -1 / sqrt((double)width), 1 / sqrt((double)width));
        for (int gate = 0; gate < cell.gates; gate++)
            *next++ = ir_slice(c->graph, weights, 1, gate * width, width, 1);
    }
    return ir_loop(c->graph, shape, &cell, args);
}
