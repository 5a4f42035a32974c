/* The fused cells that nn.LSTMCell and nn.GRUCell become on CUDA, after their two products. The
 * last result of each is what eager's backward operator expects to find. */
#include "ir/view.h"
#include "lower/formula.h"

enum { INPUT_GATES, HIDDEN_GATES, STATE, INPUT_BIAS, HIDDEN_BIAS };

/* The input's or the state's share of all `count` gates, with its bias. */
static Node *biased_gates(const Call *call, int which, int count) {
    Graph *g = call->graph;
    Node *state = call->arg[STATE].tensor, *gates = call->arg[which].tensor;
    Node *bias = call->arg[INPUT_BIAS + which].tensor;
    DEMAND(state->shape.rank == 2 && dtype_is_float(state->dtype),
           "the state must be a matrix of floats");
    demand_same_dtype(state, gates);
    demand_shape(g, "the gates", gates, SHAPE(state->shape.dim[0], count * state->shape.dim[1]));
    if (!bias)
        return widened(g, gates);
    demand_same_dtype(state, bias);
    demand_shape(g, "a bias", bias, SHAPE(gates->shape.dim[1]));
    return add(g, widened(g, gates), ir_broadcast(g, widened(g, bias), gates->shape));
}

static Node *gate(const Call *call, Node *gates, int number) {
    const int64_t width = call->arg[STATE].tensor->shape.dim[1];
    return ir_slice(call->graph, gates, 1, number * width, width, 1);
}

static Value narrowed(const Call *call, Node **results, int count) {
    for (int i = 0; i < count; i++)
        results[i] = ir_cast(call->graph, results[i], call->arg[STATE].tensor->dtype);
    return tensors_value(call->graph, results, count);
}

static Value lower_lstm_cell(const Call *call) {
    enum { WRITE, KEEP, CANDIDATE, READ, GATES };
    Graph *g = call->graph;
    Node *input = biased_gates(call, INPUT_GATES, GATES);
    Node *sums = add(g, input, biased_gates(call, HIDDEN_GATES, GATES)), *gates[GATES];
    for (int i = 0; i < GATES; i++)
        gates[i] = ir_unary(g, i == CANDIDATE ? OP_TANH : OP_SIGMOID, gate(call, sums, i));
    Node *cell = add(g, mul(g, gates[KEEP], widened(g, call->arg[STATE].tensor)),
                     mul(g, gates[WRITE], gates[CANDIDATE]));
    Node *results[] = {mul(g, gates[READ], ir_unary(g, OP_TANH, cell)), cell,
                       ir_concat(g, gates, GATES, 1)};
    return narrowed(call, results, COUNT_OF(results));
}

static Value lower_gru_cell(const Call *call) {
    enum { RESET, KEEP, CANDIDATE, GATES };
    Graph *g = call->graph;
    Node *input = biased_gates(call, INPUT_GATES, GATES),
         *hidden = biased_gates(call, HIDDEN_GATES, GATES);
    Node *reset =
        ir_unary(g, OP_SIGMOID, add(g, gate(call, input, RESET), gate(call, hidden, RESET)));
    Node *keep = ir_unary(g, OP_SIGMOID, add(g, gate(call, input, KEEP), gate(call, hidden, KEEP)));
    Node *recalled = gate(call, hidden, CANDIDATE), *state = widened(g, call->arg[STATE].tensor);
    Node *candidate =
        ir_unary(g, OP_TANH, add(g, gate(call, input, CANDIDATE), mul(g, reset, recalled)));
    Node *saved[] = {reset, keep, candidate, state, recalled};
    Node *results[] = {add(g, candidate, mul(g, keep, sub(g, state, candidate))),
                       ir_concat(g, saved, COUNT_OF(saved), 1)};
    return narrowed(call, results, COUNT_OF(results));
}

#define CELL(state)                                                                                \
    "Tensor input_gates, Tensor hidden_gates, Tensor " state                                       \
    ", Tensor? input_bias=none, Tensor? hidden_bias=none"

const Operator recurrent_operators[] = {
    {"_thnn_fused_lstm_cell", CELL("cx"), lower_lstm_cell},
    {"_thnn_fused_gru_cell", CELL("hx"), lower_gru_cell},
    {0},
};
