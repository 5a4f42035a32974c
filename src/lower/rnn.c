/* nn.LSTM, nn.GRU and nn.RNN over [steps, batch, features], with PyTorch's weights in PyTorch's
 * order. Each direction of each layer is one product for the inputs of all steps, and one loop.
 *
 * A projection is one more gate of the loop, whose states all have one width: the narrower output
 * and its weights are padded with zeros. The gradient runs the layers again and so saves nothing.
 */
#include "lower/formula.h"
#include "lower/loop_gradient.h"

#include <string.h>

enum { KIND, INPUT, STATES, WEIGHTS, HAS_BIASES, LAYERS, BIDIRECTIONAL, GRADIENTS };

/* Larger weights do not stay on chip, and cuDNN is then faster. */
enum { MOST_WEIGHTS_ON_CUDA = 3 << 18 };

typedef enum Kind { LSTM, GRU, RNN_TANH, RNN_RELU, KIND_COUNT } Kind;

static const struct {
    const char *name;
    int gates, states;
} kinds[KIND_COUNT] = {{"lstm", 4, 2}, {"gru", 3, 1}, {"rnn_tanh", 1, 1}, {"rnn_relu", 1, 1}};

enum { WRITE, KEEP, CANDIDATE, READ, PROJECTED }; /* An LSTM's gates. A GRU's first is its reset. */

/* One direction of one layer. */
typedef struct Pass {
    Node *input, *input_weight, *loop;
    bool reversed;
} Pass;

typedef struct Network {
    const Call *call;
    Graph *graph;
    Kind kind;
    int gates, states, directions, passes, weights_per_pass;
    bool biased, projected;
    int64_t width, state_width[2];
    Pass *pass;
    Node *output;
} Network;

/* A GRU resets its candidate's bias along with the product, so that bias is a feed of its own. */
static bool feeds_a_bias(const Network *net) {
    return net->kind == GRU && net->biased;
}

static Cell cell_of(const Network *net) {
    Graph *g = net->graph;
    Cell cell = {net->states, net->gates + feeds_a_bias(net), net->gates + net->projected};
    const int first_feed = cell.states, first_gate = cell.states + cell.feeds;
    Node *state = ir_param(g, 0), *sum[PROJECTED] = {0};
    for (int gate = 0; gate < net->gates; gate++) {
        cell.operand[gate] = state;
        sum[gate] = add(g, ir_param(g, first_feed + gate), ir_param(g, first_gate + gate));
    }
    if (net->kind == LSTM) {
        Node *kept = mul(g, ir_unary(g, OP_SIGMOID, sum[KEEP]), ir_param(g, 1));
        Node *written =
            mul(g, ir_unary(g, OP_SIGMOID, sum[WRITE]), ir_unary(g, OP_TANH, sum[CANDIDATE]));
        cell.next[1] = add(g, kept, written);
        cell.next[0] =
            mul(g, ir_unary(g, OP_SIGMOID, sum[READ]), ir_unary(g, OP_TANH, cell.next[1]));
    } else if (net->kind == GRU) {
        Node *recalled = ir_param(g, first_gate + CANDIDATE);
        if (feeds_a_bias(net))
            recalled = add(g, recalled, ir_param(g, first_feed + net->gates));
        recalled = mul(g, ir_unary(g, OP_SIGMOID, sum[0]), recalled);
        Node *fresh = ir_unary(g, OP_TANH, add(g, ir_param(g, first_feed + CANDIDATE), recalled));
        cell.next[0] =
            add(g, fresh, mul(g, ir_unary(g, OP_SIGMOID, sum[KEEP]), sub(g, state, fresh)));
    } else {
        cell.next[0] = net->kind == RNN_TANH ? ir_unary(g, OP_TANH, sum[0])
                                             : maximum(g, sum[0], like(g, state, 0));
    }
    if (net->projected) {
        cell.operand[PROJECTED] = cell.next[0];
        cell.next[0] = ir_param(g, first_gate + PROJECTED);
    }
    return cell;
}

/* `x` with one axis cut or padded with zeros to `extent`. */
static Node *resized(Graph *g, Node *x, int axis, int64_t extent) {
    Shape shape = x->shape;
    shape.dim[axis] = extent;
    Affine index[MAX_RANK];
    identity_index(index, shape.rank);
    return ir_padded_view(g, x, shape, index, (Scalar){0});
}

static Node *block(Graph *g, Node *x, int axis, int number, int64_t width) {
    return ir_slice(g, x, axis, number * width, width, 1);
}

/* [steps, batch, k] times [n, k]. */
static Node *linear(Graph *g, Node *x, Node *weight) {
    Shape shape = SHAPE(x->shape.dim[0], x->shape.dim[1], weight->shape.dim[0]);
    check_shape(&shape);
    shape_append(&shape, x->shape.dim[2]);
    return ir_contract(g, ir_spread(g, x, shape, AXES(0, 1, 3)),
                       ir_spread(g, weight, shape, AXES(2, 3)), 1, false);
}

/* The gradient of the weight in `linear`. */
static Node *outer_products(Graph *g, Node *slope, Node *x) {
    const Shape shape =
        SHAPE(slope->shape.dim[2], x->shape.dim[2], x->shape.dim[0], x->shape.dim[1]);
    return ir_contract(g, ir_spread(g, slope, shape, AXES(2, 3, 0)),
                       ir_spread(g, x, shape, AXES(2, 3, 1)), 2, false);
}

/* From the order of time to that in which a pass takes its steps, or back. */
static Node *oriented(Graph *g, const Pass *pass, Node *history) {
    return pass->reversed ? steps_reversed(g, history) : history;
}

static Node *checked(const Network *net, const char *what, const Value *value, Shape shape) {
    demand_same_dtype(net->call->arg[INPUT].tensor, value->tensor);
    demand_shape(net->graph, what, value->tensor, shape);
    return widened(net->graph, value->tensor);
}

/* One pass's part of a state, or of its gradient, at the loop's width. */
static Node *state_of(const Network *net, const Value *states, int state, int number) {
    Graph *g = net->graph;
    const int64_t batch = net->call->arg[INPUT].tensor->shape.dim[1];
    const int64_t width = net->state_width[state];
    Node *all = checked(net, "a state", &states[state], SHAPE(net->passes, batch, width));
    return resized(g, ir_reshape(g, block(g, all, 0, number, 1), SHAPE(batch, width)), 1,
                   net->width);
}

static Pass lower_pass(const Network *net, int number, Node *x) {
    Graph *g = net->graph;
    const Value *weights = &net->call->arg[WEIGHTS].items[(int64_t)number * net->weights_per_pass];
    const int64_t width = net->width, rows = net->gates * width, outputs = net->state_width[0];
    Pass pass = {x, checked(net, "an input weight", &weights[0], SHAPE(rows, x->shape.dim[2])),
                 .reversed = number % net->directions};
    Node *hidden_weight = checked(net, "a hidden weight", &weights[1], SHAPE(rows, outputs));
    Node *sums = linear(g, x, pass.input_weight), *hidden_bias = NULL;
    if (net->biased) {
        hidden_bias = checked(net, "a bias", &weights[3], SHAPE(rows));
        Node *early = resized(g, hidden_bias, 0, feeds_a_bias(net) ? CANDIDATE * width : rows);
        Node *bias =
            add(g, checked(net, "a bias", &weights[2], SHAPE(rows)), resized(g, early, 0, rows));
        sums = add(g, sums, ir_broadcast(g, bias, sums->shape));
    }

    const Shape shape = SHAPE(x->shape.dim[0], x->shape.dim[1], width);
    Node *args[MAX_STATES + MAX_FEEDS + MAX_GATES], **arg = args;
    for (int state = 0; state < net->states; state++)
        *arg++ = state_of(net, net->call->arg[STATES].items, state, number);
    for (int gate = 0; gate < net->gates; gate++)
        *arg++ = oriented(g, &pass, block(g, sums, 2, gate, width));
    if (feeds_a_bias(net))
        *arg++ = ir_broadcast(g, block(g, hidden_bias, 0, CANDIDATE, width), shape);
    for (int gate = 0; gate < net->gates; gate++)
        *arg++ = resized(g, ir_permute(g, block(g, hidden_weight, 0, gate, width), AXES(1, 0)), 0,
                         width);
    if (net->projected) {
        Node *projection = checked(net, "a projection", &weights[net->weights_per_pass - 1],
                                   SHAPE(outputs, width));
        *arg = resized(g, ir_permute(g, projection, AXES(1, 0)), 1, width);
    }
    const Cell cell = cell_of(net);
    pass.loop = ir_loop(g, shape, &cell, args);
    return pass;
}

static Network network_of(const Call *call) {
    const Node *x = call->arg[INPUT].tensor;
    const Value *states = &call->arg[STATES];
    Network net = {call, call->graph, .biased = call->arg[HAS_BIASES].integer,
                   .directions = call->arg[BIDIRECTIONAL].integer ? 2 : 1};
    while (net.kind < KIND_COUNT && strcmp(kinds[net.kind].name, call->arg[KIND].string) != 0)
        net.kind++;
    DEMAND(net.kind < KIND_COUNT, "the cell must be lstm, gru, rnn_tanh or rnn_relu");
    net.gates = kinds[net.kind].gates;
    net.states = kinds[net.kind].states;
    demand_float(x);
    DEMAND(x->shape.rank == 3 && x->shape.dim[0], "the input must have 3 axes, and some steps");
    DEMAND(states->count == net.states, "this cell has %d states", net.states);
    for (int i = 0; i < net.states; i++) {
        DEMAND(states->items[i].tensor->shape.rank == 3, "a state must have 3 axes");
        net.width = net.state_width[i] = states->items[i].tensor->shape.dim[2];
    }
    DEMAND(net.state_width[0] > 0 && net.state_width[0] <= net.width,
           "the hidden state must not be empty, or wider than the cell state");
    net.projected = net.state_width[0] < net.width;
    net.weights_per_pass = 2 + 2 * net.biased + net.projected;
    const int per_layer = net.directions * net.weights_per_pass, count = call->arg[WEIGHTS].count;
    DEMAND(count && count % per_layer == 0 && count / per_layer == call->arg[LAYERS].integer,
           "there must be a layer or more, with %d weights each", per_layer);
    net.passes = count / net.weights_per_pass;
    if (x->dtype == F64 || !node_elements(x))
        fail(BALUN_UNSUPPORTED, "loops compute in float32, on inputs that are not empty");
    if (call->options->device == BALUN_CUDA &&
        net.width > MOST_WEIGHTS_ON_CUDA / net.gates / net.width)
        fail(BALUN_UNSUPPORTED, "a layer's hidden weights would not stay on chip");
    return net;
}

static Node *narrowed(const Network *net, Node *x) {
    return ir_cast(net->graph, x, net->call->arg[INPUT].tensor->dtype);
}

static Network lower_network(const Call *call) {
    Graph *g = call->graph;
    Network net = network_of(call);
    net.pass = NEW_ARRAY(g->arena, Pass, net.passes);
    net.output = call->arg[INPUT].tensor;
    for (int first = 0; first < net.passes; first += net.directions) {
        Node *halves[2];
        for (int i = 0; i < net.directions; i++) {
            Pass *pass = &net.pass[first + i];
            *pass = lower_pass(&net, first + i, widened(g, net.output));
            Node *history = narrowed(&net, ir_result(g, pass->loop, 0));
            halves[i] = oriented(g, pass, resized(g, history, 2, net.state_width[0]));
        }
        net.output = ir_concat(g, halves, net.directions, 2);
    }
    return net;
}

/* The reverse of state_of, for one pass. */
static Node *part_of_state(const Network *net, int state, Node *x) {
    Graph *g = net->graph;
    return with_axis(g, resized(g, x, 1, net->state_width[state]), 0);
}

static Value lower_rnn(const Call *call) {
    Graph *g = call->graph;
    const Network net = lower_network(call);
    Node *results[3] = {net.output}, **parts = NEW_ARRAY(g->arena, Node *, net.passes);
    for (int state = 0; state < net.states; state++) {
        for (int i = 0; i < net.passes; i++)
            parts[i] =
                part_of_state(&net, state, last_step(g, ir_result(g, net.pass[i].loop, state)));
        results[1 + state] = narrowed(&net, ir_concat(g, parts, net.passes, 0));
    }
    return tensors_value(g, results, 1 + net.states);
}

/* Fills in the gradients of a pass's weights, and returns that of its input. */
static Node *pass_gradient(const Network *net, const Pass *pass, const LoopGradient *loop,
                           Node **weights) {
    Graph *g = net->graph;
    Node *of_sums = ir_concat(g, loop->feeds, net->gates, 2);
    Node *of_gates = ir_concat(g, loop->gates, net->gates, 2);
    const int64_t outputs = net->state_width[0];
    *weights++ = outer_products(g, oriented(g, pass, of_sums), pass->input);
    *weights++ = outer_products(g, of_gates, resized(g, loop->operands[0], 2, outputs));
    if (net->biased) {
        *weights++ = reduce_axes(g, REDUCE_SUM, of_sums, AXES(0, 1));
        *weights++ = reduce_axes(g, REDUCE_SUM, of_gates, AXES(0, 1));
    }
    if (net->projected)
        *weights = outer_products(g, resized(g, loop->gates[PROJECTED], 2, outputs),
                                  loop->operands[PROJECTED]);
    return linear(g, oriented(g, pass, of_sums), ir_permute(g, pass->input_weight, AXES(1, 0)));
}

/* From the gradients of rnn's results to those of its input, states and weights, in one list. */
static Value lower_rnn_gradient(const Call *call) {
    Graph *g = call->graph;
    const Network net = lower_network(call);
    REQUIRE(net.states <= 2);
    const Value *given = call->arg[GRADIENTS].items;
    DEMAND(call->arg[GRADIENTS].count == 1 + net.states, "each result must have a gradient");
    const int count = 1 + net.states + call->arg[WEIGHTS].count;
    Node **results = NEW_ARRAY(g->arena, Node *, count), **weights = results + 1 + net.states;
    Node **initial[] = {NEW_ARRAY(g->arena, Node *, net.passes),
                        NEW_ARRAY(g->arena, Node *, net.passes)};
    results[0] = checked(&net, "the output's gradient", given, net.output->shape);
    for (int first = net.passes - net.directions; first >= 0; first -= net.directions) {
        Node *of_output = results[0];
        for (int number = first; number < first + net.directions; number++) {
            const Pass *pass = &net.pass[number];
            Node *own = block(g, of_output, 2, number - first, net.state_width[0]), *of_last[2];
            for (int state = 0; state < net.states; state++)
                of_last[state] = state_of(&net, given + 1, state, number);
            const LoopGradient loop = loop_gradient(
                g, pass->loop, resized(g, oriented(g, pass, own), 2, net.width), of_last);
            for (int state = 0; state < net.states; state++)
                initial[state][number] = part_of_state(&net, state, loop.initial[state]);
            Node *of_input =
                pass_gradient(&net, pass, &loop, weights + (int64_t)number * net.weights_per_pass);
            results[0] = number == first ? of_input : add(g, results[0], of_input);
        }
    }
    for (int state = 0; state < net.states; state++)
        results[1 + state] = ir_concat(g, initial[state], net.passes, 0);
    for (int i = 0; i < count; i++)
        results[i] = narrowed(&net, results[i]);
    return tensors_value(g, results, count);
}

#define NETWORK                                                                                    \
    "str cell, Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers, "      \
    "bool bidirectional"

const Operator rnn_operators[] = {
    {"rnn", NETWORK, lower_rnn},
    {"rnn_backward", NETWORK ", Tensor[] gradients", lower_rnn_gradient},
    {0},
};
