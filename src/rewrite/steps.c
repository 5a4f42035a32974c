#include "rewrite/steps.h"

#include "ir/view.h"

#include <string.h>

bool nodes_alike(const Node *a, const Node *b) {
    if (a->kind != b->kind || a->dtype != b->dtype || !shape_equal(&a->shape, &b->shape) ||
        a->index != b->index || a->axis != b->axis || a->op != b->op || a->reducer != b->reducer ||
        a->padded != b->padded || a->tf32 != b->tf32 || a->value.integer != b->value.integer ||
        a->cell != b->cell || a->arg_count != b->arg_count)
        return false;
    for (int i = 0; i < a->arg_count; i++)
        if (a->args[i]->dtype != b->args[i]->dtype ||
            !shape_equal(&a->args[i]->shape, &b->args[i]->shape))
            return false;
    for (int row = 0; a->kind == NODE_VIEW && row < a->args[0]->shape.rank; row++)
        if (memcmp(a->view[row].step, b->view[row].step, sizeof a->view[row].step) != 0)
            return false;
    return true;
}

Shape stacked_shape(Shape shape, int64_t steps) {
    Shape stacked = SHAPE(steps);
    for (int axis = 0; axis < shape.rank; axis++)
        shape_append(&stacked, shape.dim[axis]);
    return stacked;
}

Node *stack_repeated(Graph *graph, Node *node, int64_t steps) {
    return ir_broadcast(graph, node, stacked_shape(node->shape, steps));
}

Node *stack_nodes(Graph *graph, Node *const *nodes, int count) {
    bool varies = false;
    for (int step = 1; step < count; step++)
        varies |= nodes[step] != nodes[0];
    if (!varies)
        return stack_repeated(graph, nodes[0], count);
    Node **parts = NEW_ARRAY(graph->arena, Node *, count);
    for (int step = 0; step < count; step++)
        parts[step] = stack_repeated(graph, nodes[step], 1);
    return ir_concat(graph, parts, count, 0);
}

Node *stack_step(Graph *graph, Node *stack, int64_t step) {
    Shape shape = {0};
    Affine index[MAX_RANK] = {{.offset = step}};
    for (int axis = 1; axis < stack->shape.rank; axis++) {
        index[axis].step[shape.rank] = 1;
        shape_append(&shape, stack->shape.dim[axis]);
    }
    return ir_view(graph, stack, shape, index);
}

Affine stacked_index(const Affine *index, int64_t drift) {
    Affine stacked = {index->offset, {drift}};
    for (int axis = 1; axis < MAX_RANK; axis++)
        stacked.step[axis] = index->step[axis - 1];
    return stacked;
}

Node *stack_view(Graph *graph, Node *stack, Shape shape, const Affine *index) {
    Affine rows[MAX_RANK] = {{0, {1}}};
    for (int row = 1; row < stack->shape.rank; row++)
        rows[row] = stacked_index(&index[row - 1], 0);
    return ir_view(graph, stack, stacked_shape(shape, stack->shape.dim[0]), rows);
}
