/* Reverse-mode differentiation of a Cell. The forward loop runs again, with a further state for
 * each value that a derivative needs, and those histories are the backward loop's feeds. That loop
 * carries the states' gradients, multiplies by the transposed weights, and has a further state for
 * each distinct gradient of a feed or gate. */
#include "lower/loop_gradient.h"

#include "lower/formula.h"

#include <string.h>

enum { MAX_PARAMS = MAX_STATES + MAX_FEEDS + MAX_GATES };

typedef struct Reverse {
    Graph *graph;
    const Cell *forward;
    int first_feed, first_gate; /* Among the backward cell's params. */
    int taped_count;
    Node *taped[MAX_FEEDS];     /* Forward values. Feed 0 is the history's gradient, then these. */
    Node *gradient[MAX_PARAMS]; /* Of each forward param, as a backward expression. */
    Cell backward;
} Reverse;

Node *last_step(Graph *g, Node *history) {
    const int64_t *dim = history->shape.dim;
    return ir_reshape(g, ir_slice(g, history, 0, dim[0] - 1, 1, 1), SHAPE(dim[1], dim[2]));
}

Node *steps_reversed(Graph *g, Node *history) {
    return ir_slice(g, history, 0, history->shape.dim[0] - 1, history->shape.dim[0], -1);
}

/* Where `node` is in the list, which gains it if need be. */
static int position_in(Node **list, int *count, int capacity, Node *node) {
    for (int i = 0; i < *count; i++)
        if (list[i] == node)
            return i;
    REQUIRE(*count < capacity);
    list[*count] = node;
    return (*count)++;
}

static int state_for(Cell *cell, Node *next) {
    return position_in(cell->next, &cell->states, MAX_STATES, next);
}

static Node *taped(Reverse *r, Node *value) {
    const int slot = position_in(r->taped, &r->taped_count, MAX_FEEDS - 1, value);
    return ir_param(r->graph, r->first_feed + 1 + slot);
}

static void propagate(Reverse *r, Node *node, Node *slope) {
    Graph *g = r->graph;
    if (node->kind == NODE_PARAM) {
        Node **sum = &r->gradient[node->index];
        *sum = *sum ? add(g, *sum, slope) : slope;
        return;
    }
    Node *first = node->args[0], *last = node->args[node->arg_count - 1];
    if (node->op == OP_ADD || node->op == OP_SUB) {
        propagate(r, first, slope);
        propagate(r, last, node->op == OP_SUB ? ir_unary(g, OP_NEG, slope) : slope);
    } else if (node->op == OP_MUL) {
        propagate(r, first, mul(g, slope, taped(r, last)));
        propagate(r, last, mul(g, slope, taped(r, first)));
    } else if (node->op == OP_SIGMOID) {
        Node *y = taped(r, node);
        propagate(r, first, mul(g, mul(g, slope, one_minus(g, y)), y));
    } else if (node->op == OP_TANH) {
        propagate(r, first, mul(g, slope, one_minus(g, square(g, taped(r, node)))));
    } else {
        REQUIRE(node->op == OP_MAX && last->kind == NODE_CONST);
        propagate(r, first, where(g, at_most(g, taped(r, node), last), last, slope));
    }
}

/* The backward cell, with its params numbered as if it had so many states and taped values. */
static Reverse reverse_cell(Graph *g, const Cell *cell, int states, int taped_count) {
    Reverse r = {g, cell, states, states + 1 + taped_count};
    for (int state = 0; state < cell->states; state++) {
        Node *carried = ir_param(g, state);
        propagate(&r, cell->next[state],
                  state ? carried : add(g, carried, ir_param(g, r.first_feed)));
    }
    const int first_gate = cell->states + cell->feeds;
    for (int i = 0; i < cell->gates; i++) {
        const int gate = cell->gates - 1 - i;
        r.backward.operand[i] = r.gradient[first_gate + gate];
        propagate(&r, cell->operand[gate], ir_param(g, r.first_gate + i));
    }
    for (; r.backward.states < cell->states; r.backward.states++)
        r.backward.next[r.backward.states] = r.gradient[r.backward.states];
    for (int param = cell->states; param < first_gate + cell->gates; param++)
        state_for(&r.backward, r.gradient[param]);
    r.backward.feeds = 1 + r.taped_count;
    r.backward.gates = cell->gates;
    return r;
}

/* `node` with the params from `first` on moved up by `shift`. */
static Node *renumbered(Graph *g, Node *node, int first, int shift) {
    if (node->kind == NODE_PARAM)
        return node->index < first ? node : ir_param(g, node->index + shift);
    Node *args[3];
    for (int i = 0; i < node->arg_count; i++)
        args[i] = renumbered(g, node->args[i], first, shift);
    return node->arg_count ? ir_with_args(g, node, args) : node;
}

/* The states beyond the first `given` start from zero. */
static Node *loop_of(Graph *g, Shape shape, const Cell *cell, int given, Node *const *initial,
                     Node *const *feeds_and_weights) {
    Node *args[MAX_PARAMS];
    for (int i = 0; i < cell->states; i++)
        args[i] = i < given ? initial[i] : like(g, initial[0], 0);
    for (int i = 0; i < cell->feeds + cell->gates; i++)
        args[cell->states + i] = feeds_and_weights[i];
    return ir_loop(g, shape, cell, args);
}

static bool is_state(const Cell *cell, const Node *value) {
    return value->kind == NODE_PARAM && value->index < cell->states;
}

/* Replaces each of `values`, expressions of the loop's cell, by what it is at every step. */
static void record(Graph *g, const Node *loop, Node **values, int count) {
    const Cell *plain = loop->cell;
    Cell wider = *plain;
    for (int i = 0; i < count; i++)
        if (!is_state(plain, values[i]))
            state_for(&wider, values[i]);
    Cell cell = wider;
    const int shift = cell.states - plain->states;
    for (int state = 0; state < cell.states; state++)
        cell.next[state] = renumbered(g, cell.next[state], plain->states, shift);
    for (int gate = 0; gate < cell.gates; gate++)
        cell.operand[gate] = renumbered(g, cell.operand[gate], plain->states, shift);
    Node *again =
        loop_of(g, loop->shape, &cell, plain->states, loop->args, loop->args + plain->states);
    for (int i = 0; i < count; i++) {
        if (!is_state(plain, values[i])) {
            values[i] = ir_result(g, again, state_for(&wider, values[i]));
            continue;
        }
        const int state = values[i]->index;
        Node *before[] = {with_axis(g, loop->args[state], 0),
                          ir_slice(g, ir_result(g, again, state), 0, 0, loop->shape.dim[0] - 1, 1)};
        values[i] = ir_concat(g, before, COUNT_OF(before), 0);
    }
}

LoopGradient loop_gradient(Graph *g, const Node *loop, Node *of_history, Node *const *of_last) {
    const Cell *cell = loop->cell;
    Reverse r = reverse_cell(g, cell, MAX_STATES, MAX_FEEDS);
    r = reverse_cell(g, cell, r.backward.states, r.taped_count);

    Node *values[MAX_FEEDS + MAX_GATES];
    memcpy(values, r.taped, sizeof r.taped);
    memcpy(values + r.taped_count, cell->operand, sizeof cell->operand);
    record(g, loop, values, r.taped_count + cell->gates);

    Node *args[MAX_FEEDS + MAX_GATES] = {steps_reversed(g, of_history)};
    for (int i = 0; i < r.taped_count; i++)
        args[1 + i] = steps_reversed(g, values[i]);
    for (int i = 0; i < cell->gates; i++)
        args[r.backward.feeds + i] = ir_permute(g, loop->args[loop->arg_count - 1 - i], AXES(1, 0));
    Node *backward = loop_of(g, loop->shape, &r.backward, cell->states, of_last, args);

    LoopGradient result = {0};
    for (int state = 0; state < cell->states; state++)
        result.initial[state] = last_step(g, ir_result(g, backward, state));
    for (int i = 0; i < cell->feeds + cell->gates; i++) {
        const int state = state_for(&r.backward, r.gradient[cell->states + i]);
        *(i < cell->feeds ? &result.feeds[i] : &result.gates[i - cell->feeds]) =
            steps_reversed(g, ir_result(g, backward, state));
    }
    for (int gate = 0; gate < cell->gates; gate++)
        result.operands[gate] = values[r.taped_count + gate];
    return result;
}
