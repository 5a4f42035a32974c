#include "rewrite/steps.h"

#include "ir/view.h"

#include <math.h>
#include <string.h>

bool nodes_alike(const Node *a, const Node *b) {
    if (a->kind != b->kind || a->dtype != b->dtype || !shape_equal(&a->shape, &b->shape) ||
        a->index != b->index || a->axis != b->axis || a->op != b->op || a->reducer != b->reducer ||
        a->padded != b->padded || a->tf32 != b->tf32 || a->value.integer != b->value.integer ||
        a->cell != b->cell || a->formula != b->formula || a->factors != b->factors ||
        a->arg_count != b->arg_count)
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

static double real_value(const Node *constant) {
    return scalar_cast(constant->value, constant->dtype, F64).real;
}

/* The constants as a vector, if they count in exact integers, as `t` and `2 * t + 1` do. */
static Node *counting(Graph *graph, Node *const *constants, int count) {
    const DType dtype = constants[0]->dtype;
    const double start = real_value(constants[0]), stride = real_value(constants[1]) - start;
    if (!(fabs(start) + fabs(stride) * count < 0x1p24) || start != trunc(start) ||
        stride != trunc(stride))
        return NULL;
    for (int step = 0; step < count; step++) {
        const Scalar expected = {.integer = (int64_t)(start + stride * step)};
        if (scalar_cast(expected, I64, dtype).integer != constants[step]->value.integer)
            return NULL;
    }
    Node *counts =
        ir_binary(graph, OP_MUL, ir_iota(graph, count), ir_full(graph, I64, SHAPE(count), stride));
    return ir_cast(
        graph, ir_binary(graph, OP_ADD, counts, ir_full(graph, I64, SHAPE(count), start)), dtype);
}

/* Any constants as a vector: a chain of choices, with a link wherever the value changes. */
static Node *tabulated(Graph *graph, Node *const *constants, int count) {
    Node *position = ir_cast(graph, ir_iota(graph, count), F32), *table = NULL;
    for (int step = 0; step < count; step++) {
        if (step && constants[step] == constants[step - 1])
            continue;
        Node *value = ir_const(graph, constants[step]->dtype, SHAPE(count), constants[step]->value);
        Node *reached = ir_binary(graph, OP_LE, ir_full(graph, F32, SHAPE(count), step), position);
        table = table ? ir_ternary(graph, OP_WHERE, reached, value, table) : value;
    }
    return table;
}

Node *stack_constants(Graph *graph, Node *const *constants, int count) {
    Node *vector = constants[1] == constants[0] ? NULL : counting(graph, constants, count);
    vector = vector ? vector : tabulated(graph, constants, count);
    return ir_spread(graph, vector, stacked_shape(constants[0]->shape, count), AXES(0));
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
