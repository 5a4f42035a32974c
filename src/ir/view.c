#include "ir/view.h"

#include "base/failure.h"
#include "base/integers.h"

static bool is_identity(const Node *x, const Shape *shape, const Affine *index) {
    if (!shape_equal(&x->shape, shape))
        return false;
    for (int row = 0; row < shape->rank; row++)
        for (int axis = 0; axis < shape->rank; axis++)
            if (index[row].offset || index[row].step[axis] != (row == axis && shape->dim[row] > 1))
                return false;
    return true;
}

Node *ir_padded_view(Graph *graph, Node *x, Shape shape, const Affine *index, Scalar fill) {
    if (shape_elements(&shape) == 0)
        return ir_full(graph, x->dtype, shape, 0);

    /* Steps along axes of extent 1 are zeroed, so that equal views compare equal. */
    Affine rows[MAX_RANK] = {0};
    bool padded = false;
    for (int row = 0; row < x->shape.rank; row++) {
        rows[row].offset = index[row].offset;
        for (int axis = 0; axis < shape.rank; axis++)
            rows[row].step[axis] = shape.dim[axis] > 1 ? index[row].step[axis] : 0;
        const Interval range = affine_range(&rows[row], &shape);
        if (range.high < 0 || range.low >= x->shape.dim[row] || x->shape.dim[row] == 0)
            return ir_const(graph, x->dtype, shape, fill);
        padded |= range.low < 0 || range.high >= x->shape.dim[row];
    }

    if (!padded && x->kind == NODE_CONST)
        return ir_const(graph, x->dtype, shape, x->value);
    if (is_identity(x, &shape, rows))
        return x;
    /* Padding is judged against the argument's extents, which composing would lose. */
    if (!padded && view_is_open(x)) {
        Affine composed[MAX_RANK];
        for (int row = 0; row < x->args[0]->shape.rank; row++)
            composed[row] = affine_compose(&x->view[row], x->shape.rank, rows);
        return ir_padded_view(graph, x->args[0], shape, composed, x->value);
    }
    return ir_intern(
        graph, &(Node){.kind = NODE_VIEW,
                       .dtype = x->dtype,
                       .shape = shape,
                       .arg_count = 1,
                       .args = &x,
                       .view = rows,
                       .padded = padded,
                       .value = padded ? scalar_cast(fill, x->dtype, x->dtype) : (Scalar){0}});
}

Node *ir_view(Graph *graph, Node *x, Shape shape, const Affine *index) {
    for (int row = 0; shape_elements(&shape) > 0 && row < x->shape.rank; row++) {
        const Interval range = affine_range(&index[row], &shape);
        REQUIRE(range.low >= 0 && range.high < x->shape.dim[row]);
    }
    return ir_padded_view(graph, x, shape, index, (Scalar){0});
}

static bool take_axis(const Shape *shape, int *axis, Axes *run) {
    while (*axis < shape->rank && shape->dim[*axis] == 1)
        ++*axis;
    if (*axis == shape->rank)
        return false;
    run->axis[run->count++] = (*axis)++;
    return true;
}

bool next_reshape_run(const Shape *from, int *from_axis, Axes *from_run, const Shape *to,
                      int *to_axis, Axes *to_run) {
    *from_run = *to_run = (Axes){0};
    if (!take_axis(from, from_axis, from_run))
        return false;
    while (axes_extent(*from_run, from) != axes_extent(*to_run, to)) {
        const bool from_is_short = axes_extent(*from_run, from) < axes_extent(*to_run, to);
        REQUIRE(from_is_short ? take_axis(from, from_axis, from_run)
                              : take_axis(to, to_axis, to_run));
    }
    return true;
}

Node *ir_reshape(Graph *graph, Node *x, Shape shape) {
    REQUIRE(shape_elements(&shape) == node_elements(x));
    if (node_elements(x) == 0)
        return ir_full(graph, x->dtype, shape, 0);
    if (x->kind == NODE_CONST)
        return ir_const(graph, x->dtype, shape, x->value);
    if (x->kind == NODE_RESHAPE && !x->stored)
        x = x->args[0];

    Affine index[MAX_RANK] = {0};
    Axes from, to;
    int from_axis = 0, to_axis = 0;
    while (next_reshape_run(&x->shape, &from_axis, &from, &shape, &to_axis, &to)) {
        if (from.count > 1)
            return ir_intern(graph, &(Node){.kind = NODE_RESHAPE,
                                            .dtype = x->dtype,
                                            .shape = shape,
                                            .arg_count = 1,
                                            .args = &x});
        int64_t step = 1;
        for (int i = to.count - 1; i >= 0; i--) {
            index[from.axis[0]].step[to.axis[i]] = step;
            step *= shape.dim[to.axis[i]];
        }
    }
    return ir_view(graph, x, shape, index);
}

Node *ir_permute(Graph *graph, Node *x, Axes order) {
    REQUIRE(order.count == x->shape.rank);
    Shape shape = {.rank = order.count};
    Affine index[MAX_RANK] = {0};
    for (int axis = 0; axis < order.count; axis++) {
        shape.dim[axis] = x->shape.dim[order.axis[axis]];
        index[order.axis[axis]].step[axis] = 1;
    }
    return ir_view(graph, x, shape, index);
}

Node *ir_slice(Graph *graph, Node *x, int axis, int64_t start, int64_t length, int64_t step) {
    Shape shape = x->shape;
    Affine index[MAX_RANK] = {0};
    for (int row = 0; row < shape.rank; row++)
        index[row].step[row] = 1;
    shape.dim[axis] = length;
    index[axis].offset = start;
    index[axis].step[axis] = step;
    return ir_view(graph, x, shape, index);
}

Node *ir_spread(Graph *graph, Node *x, Shape shape, Axes placed) {
    REQUIRE(placed.count == x->shape.rank);
    Affine index[MAX_RANK] = {0};
    for (int row = 0; row < placed.count; row++) {
        REQUIRE(x->shape.dim[row] == 1 || x->shape.dim[row] == shape.dim[placed.axis[row]]);
        index[row].step[placed.axis[row]] = x->shape.dim[row] != 1;
    }
    return ir_view(graph, x, shape, index);
}

Node *ir_broadcast(Graph *graph, Node *x, Shape shape) {
    REQUIRE(shape.rank >= x->shape.rank);
    return ir_spread(graph, x, shape, axes_range(shape.rank - x->shape.rank, shape.rank));
}

bool counts_in_digits(const Affine *row, const Shape *shape, int64_t extent) {
    int64_t place = 1;
    for (int axis = 0; axis < shape->rank && place < extent; axis++) {
        if (magnitude(row->step[axis]) == place) {
            place *= shape->dim[axis];
            axis = -1;
        }
    }
    return place == extent;
}

bool node_is_crop(const Node *node) {
    if (node->kind != NODE_VIEW || node->padded)
        return false;
    const int rank = node->args[0]->shape.rank;
    for (int axis = 0; axis < node->shape.rank; axis++) {
        int rows = 0;
        for (int row = 0; row < rank; row++)
            rows += node->view[row].step[axis] != 0;
        if (rows != (node->shape.dim[axis] > 1))
            return false;
    }
    int64_t box = 1;
    for (int row = 0; row < rank; row++) {
        const Interval range = affine_range(&node->view[row], &node->shape);
        if (!counts_in_digits(&node->view[row], &node->shape, range.high - range.low + 1))
            return false;
        box *= range.high - range.low + 1;
    }
    return box == node_elements(node);
}

bool node_is_bijective(const Node *node) {
    return node->kind == NODE_RESHAPE ||
           (node_is_crop(node) && node_elements(node) == node_elements(node->args[0]));
}

bool node_varies_along(const Node *node, int axis) {
    if (node->shape.dim[axis] == 1 || node->kind == NODE_CONST)
        return false;
    if (node->kind != NODE_VIEW)
        return true;
    for (int row = 0; row < node->args[0]->shape.rank; row++)
        if (node->view[row].step[axis])
            return true;
    return false;
}

bool only_rearranges(const Node *node) {
    return node->kind == NODE_RESHAPE || (node->kind == NODE_VIEW && node->value.integer == 0);
}

DType original_dtype(const Node *operand) {
    while (only_rearranges(operand))
        operand = operand->args[0];
    return operand->kind == NODE_MAP && operand->op == OP_CAST ? operand->args[0]->dtype
                                                               : operand->dtype;
}
