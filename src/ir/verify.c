/* The rules of graph.h, checked node by node. */
#include "ir/inspect.h"

#include "ir/attention.h"

#include <string.h>

#define RULE(condition)                                                                            \
    ((condition) ? (void)0                                                                         \
                 : fail(BALUN_INTERNAL, "internal error: node %%%d breaks %s; please report it",   \
                        node->id, #condition))

static bool same_type(const Node *a, const Node *b) {
    return a->dtype == b->dtype && shape_equal(&a->shape, &b->shape);
}

static bool starts_with(const Shape *shape, const Shape *prefix) {
    return shape->rank >= prefix->rank &&
           !memcmp(shape->dim, prefix->dim, (size_t)prefix->rank * sizeof shape->dim[0]);
}

static void verify_map(const Node *node) {
    const OpInfo *info = op_info(node->op);
    RULE(node->arg_count == info->arity);
    const DType operands = node->args[node->arg_count - 1]->dtype;
    RULE(op_accepts(node->op, operands));
    RULE(node->op == OP_CAST || node->dtype == (info->compares ? BOOL : operands));
    for (int i = 0; i < node->arg_count; i++) {
        RULE(shape_equal(&node->args[i]->shape, &node->shape));
        RULE(node->args[i]->dtype == (node->op == OP_WHERE && i == 0 ? BOOL : operands));
    }
}

static void verify_view(const Node *node) {
    RULE(node->arg_count == 1 && node->args[0]->dtype == node->dtype);
    bool leaves_argument = false;
    for (int row = 0; row < node->args[0]->shape.rank; row++) {
        const Interval range = affine_range(&node->view[row], &node->shape);
        leaves_argument |= range.low < 0 || range.high >= node->args[0]->shape.dim[row];
    }
    RULE(node->padded == leaves_argument);
}

static void verify_concat(const Node *node) {
    RULE(node->axis >= 0 && node->axis < node->shape.rank);
    int64_t extent = 0;
    for (int i = 0; i < node->arg_count; i++) {
        Node part = *node->args[i];
        extent += part.shape.dim[node->axis];
        part.shape.dim[node->axis] = node->shape.dim[node->axis];
        RULE(same_type(&part, node));
    }
    RULE(extent == node->shape.dim[node->axis]);
}

static void verify_scatter(const Node *node) {
    RULE(node->arg_count == 2 && (node->reducer == REDUCE_SUM || node->reducer == REDUCE_MAX));
    const Node *values = node->args[SCATTER_VALUES], *places = node->args[SCATTER_PLACES];
    RULE(values->dtype == node->dtype && node->dtype != BOOL);
    RULE(places->dtype == I64 && shape_equal(&places->shape, &values->shape));
    Shape others = node->shape;
    others.rank--;
    RULE(values->shape.rank == others.rank + node->axes && starts_with(&values->shape, &others));
}

static void verify_gather(const Node *node) {
    RULE(node->axes > 0 && node->arg_count == 1 + node->axes);
    const Node *source = node->args[0];
    RULE(source->dtype == node->dtype && source->shape.rank == node->shape.rank + node->axes);
    RULE(starts_with(&source->shape, &node->shape) && node_elements(source) > 0);
    for (int i = 1; i < node->arg_count; i++)
        RULE(node->args[i]->dtype == I64 && shape_equal(&node->args[i]->shape, &node->shape));
}

/* An argument that `node` folds its last axes of. */
static void verify_folded(const Node *node, const Node *argument) {
    RULE(argument->dtype == node->dtype && node->dtype == dtype_in_registers(node->dtype));
    RULE(starts_with(&argument->shape, &node->shape) && node_elements(argument) > 0);
}

static void verify_contract(const Node *node) {
    RULE(node->arg_count == 2 || node->arg_count == CONTRACT_UNSAFE + 1);
    RULE(node->dtype != BOOL && (!node->tf32 || node->dtype == F32));
    RULE(node->args[CONTRACT_A]->shape.rank == node->shape.rank + node->axes);
    RULE(same_type(node->args[CONTRACT_A], node->args[CONTRACT_B]));
    verify_folded(node, node->args[CONTRACT_A]);
    if (node->arg_count > 2) {
        const Node *unsafe = node->args[CONTRACT_UNSAFE];
        RULE(unsafe->dtype == BOOL && unsafe->shape.rank == 0);
        RULE(same_type(node->args[CONTRACT_DIRECT_A], node->args[CONTRACT_DIRECT_B]));
        verify_folded(node, node->args[CONTRACT_DIRECT_A]);
    }
}

/* Part of a cell, which may use the first `params` params. */
/* `seen` has, by id, the last loop or attention in whose expressions each node was found. */
static void verify_expression(const Node *node, int params, const Node *owner, const Node **seen) {
    if (seen[node->id] == owner)
        return;
    seen[node->id] = owner;
    RULE(node->shape.rank == 0);
    RULE(node->kind == NODE_MAP || node->kind == NODE_CONST || node->kind == NODE_PARAM);
    RULE(node->kind != NODE_PARAM || node->index < params);
    if (node->kind == NODE_MAP)
        verify_map(node);
    for (int i = 0; i < node->arg_count; i++)
        verify_expression(node->args[i], params, owner, seen);
}

static void verify_loop(const Node *node, const Node **seen) {
    const Cell *cell = node->cell;
    RULE(node->dtype == F32 && node->shape.rank == 3);
    RULE(cell->states >= 1 && cell->states <= MAX_STATES);
    RULE(cell->feeds <= MAX_FEEDS && cell->gates <= MAX_GATES);
    const int first_gate = cell->states + cell->feeds;
    RULE(node->arg_count == first_gate + cell->gates);
    const int64_t batch = node->shape.dim[1], width = node->shape.dim[2];
    for (int i = 0; i < node->arg_count; i++) {
        const Shape expected = i < cell->states ? SHAPE(batch, width)
                               : i < first_gate ? node->shape
                                                : SHAPE(width, width);
        RULE(node->args[i]->dtype == F32 && shape_equal(&node->args[i]->shape, &expected));
    }
    for (int gate = 0; gate < cell->gates; gate++) {
        RULE(cell->operand[gate]->dtype == F32);
        verify_expression(cell->operand[gate], first_gate + gate, node, seen);
        for (int earlier = 0; earlier < gate; earlier++)
            RULE(cell->operand[earlier] != cell->operand[gate] ||
                 cell->operand[gate - 1] == cell->operand[gate]);
    }
    for (int state = 0; state < cell->states; state++) {
        RULE(cell->next[state]->dtype == F32);
        verify_expression(cell->next[state], node->arg_count, node, seen);
    }
}

static void verify_attention(const Node *node, const Node **seen) {
    RULE(node->arg_count >= ATTENTION_FEEDS && node->dtype == F32 && node->formula->dtype == F32);
    RULE(node->reducer == REDUCE_SUM || node->reducer == REDUCE_EXP_SUM);
    const Shape scores = attention_scores_shape(node->args);
    const int64_t *dim = scores.dim, features = node->args[ATTENTION_QUERY]->shape.dim[2];
    const Shape expected[] = {SHAPE(dim[0], dim[1], features), SHAPE(dim[0], dim[2], features),
                              SHAPE(dim[0], dim[2], node->shape.dim[2])};
    RULE(shape_equal(&node->shape, &SHAPE(dim[0], dim[1], node->shape.dim[2])));
    for (int i = 0; i < node->arg_count; i++) {
        RULE(shape_equal(&node->args[i]->shape, i < ATTENTION_FEEDS ? &expected[i] : &scores));
        RULE(i >= ATTENTION_FEEDS || node->args[i]->dtype == F32);
    }
    verify_expression(node->formula, 1 + node->arg_count - ATTENTION_FEEDS, node, seen);
}

static void verify_node(const Graph *graph, const Node *node, const Node **seen) {
    RULE(node_elements(node) > 0 || node->kind == NODE_CONST || node->kind == NODE_INPUT);
    for (int i = 0; i < node->arg_count; i++) {
        RULE(node->args[i]->id < node->id);
        RULE(node_is_tuple(node->args[i]) == (node->kind == NODE_RESULT));
    }
    switch (node->kind) {
    case NODE_INPUT:
        RULE(node->index < graph->inputs.count && graph->inputs.items[node->index].node == node);
        break;
    case NODE_CONST: RULE(node->arg_count == 0); break;
    case NODE_IOTA: RULE(node->dtype == I64 && node->shape.rank == 1); break;
    case NODE_MAP: verify_map(node); break;
    case NODE_VIEW: verify_view(node); break;
    case NODE_RESHAPE:
        RULE(node->arg_count == 1 && node->args[0]->dtype == node->dtype);
        RULE(node_elements(node->args[0]) == node_elements(node));
        break;
    case NODE_CONCAT: verify_concat(node); break;
    case NODE_SCATTER: verify_scatter(node); break;
    case NODE_GATHER: verify_gather(node); break;
    case NODE_REDUCE:
        RULE(node->arg_count == 1 && node->args[0]->shape.rank == node->shape.rank + node->axes);
        RULE(node->dtype != BOOL || node->reducer == REDUCE_MAX || node->reducer == REDUCE_MIN);
        RULE((node->reducer != REDUCE_MOMENTS && node->reducer != REDUCE_EXP_SUM) ||
             dtype_is_float(node->dtype));
        verify_folded(node, node->args[0]);
        break;
    case NODE_SCAN:
        RULE(node->arg_count == 1 && same_type(node->args[0], node));
        RULE(node->axis >= 0 && node->axis < node->shape.rank);
        RULE(reducer_results(node->reducer) == 1);
        verify_folded(node, node->args[0]);
        break;
    case NODE_CONTRACT: verify_contract(node); break;
    case NODE_ATTENTION: verify_attention(node, seen); break;
    case NODE_LOOP: verify_loop(node, seen); break;
    case NODE_RESULT:
        RULE(node->arg_count == 1 && node->index < node_results(node->args[0]));
        RULE(shape_equal(&node->shape, &node->args[0]->shape));
        break;
    case NODE_PARAM: RULE(node->kind != NODE_PARAM); break;
    }
}

void graph_verify(const Graph *graph) {
    Arena *arena = arena_scratch(graph->arena);
    const bool *live = graph_live_nodes(graph, arena);
    const Node **seen = NEW_ARRAY(arena, const Node *, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++)
        if (live[id])
            verify_node(graph, graph->nodes.items[id], seen);
    for (int i = 0; i < graph->outputs.count; i++) {
        const Node *node = graph->outputs.items[i].node;
        RULE(!node_is_tuple(node));
    }
    for (int i = 0; i < graph->checks.count; i++) {
        const Node *node = graph->checks.items[i].node;
        RULE(node->dtype == BOOL && node_elements(node) > 0);
    }
    for (int i = 0; i < graph->updates.count; i++) {
        const Update *update = &graph->updates.items[i];
        const Node *node = update->node;
        RULE(update->input >= 0 && update->input < graph->inputs.count && !node_is_tuple(node));
        RULE(same_type(node, graph->inputs.items[update->input].node));
    }
}
