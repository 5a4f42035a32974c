/* Pieces of IR that several families of operators are built from. */
#include "lower/operator.h"

#include <math.h>

Node *operand_as(Graph *graph, const Value *operand, DType dtype, Shape shape) {
    if (operand->kind == VALUE_REAL)
        return ir_full(graph, dtype, shape, operand->real);
    if (!operand->tensor)
        return ir_const(graph, dtype, shape,
                        scalar_cast((Scalar){.integer = operand->integer}, I64, dtype));
    const Shape joint = broadcast_shapes(graph, shape, operand->tensor->shape);
    DEMAND(shape_equal(&joint, &shape), "the shape %s does not broadcast to %s",
           shape_text(graph, &operand->tensor->shape), shape_text(graph, &shape));
    return ir_broadcast(graph, ir_cast(graph, operand->tensor, dtype), shape);
}

static Shape inserted(Shape shape, int axis, int64_t extent) {
    shape_append(&shape, 0);
    for (int moved = shape.rank - 1; moved > axis; moved--)
        shape.dim[moved] = shape.dim[moved - 1];
    shape.dim[axis] = extent;
    return shape;
}

Node *with_axis(Graph *graph, Node *x, int axis) {
    return unreduce(graph, x, inserted(x->shape, axis, 1), AXES(axis));
}

Node *at_least_1d(Graph *graph, Node *x) {
    return x->shape.rank ? x : with_axis(graph, x, 0);
}

Node *merge_with_next(Graph *graph, Node *x, int axis) {
    Shape shape = x->shape;
    shape.dim[axis] *= shape.dim[axis + 1];
    shape.rank--;
    for (int moved = axis + 1; moved < shape.rank; moved++)
        shape.dim[moved] = shape.dim[moved + 1];
    return ir_reshape(graph, x, shape);
}

Node *repeat_each(Graph *graph, Node *x, int axis, int64_t times) {
    const Shape shape = inserted(x->shape, axis + 1, times);
    check_shape(&shape);
    return merge_with_next(graph, unreduce(graph, x, shape, AXES(axis + 1)), axis);
}

Node *positions(Graph *graph, Shape shape, int axis) {
    return ir_spread(graph, ir_iota(graph, shape.dim[axis]), shape, AXES(axis));
}

void identity_index(Affine *index, int rank) {
    for (int axis = 0; axis < rank; axis++) {
        index[axis] = (Affine){0};
        index[axis].step[axis] = 1;
    }
}

Node *reduce_axes(Graph *graph, Reducer reducer, Node *x, Axes axes) {
    const Axes all = axes_range(0, x->shape.rank);
    const Axes kept = axes_without(all, axes);
    const bool has_identity =
        reducer == REDUCE_SUM || reducer == REDUCE_PRODUCT || x->dtype == BOOL;
    DEMAND(has_identity || axes_extent(axes, &x->shape) > 0 || axes_extent(kept, &x->shape) == 0,
           "there is no %s of no elements", reducer_name(reducer));
    Node *moved = ir_permute(graph, x, axes_joined(kept, axes_without(all, kept)));
    return ir_reduce(graph, reducer, moved, axes.count);
}

Moments moments_over(Graph *graph, Node *x, Axes axes) {
    if (node_elements(x) == 0) {
        Node *undefined =
            ir_full(graph, x->dtype, reduce_axes(graph, REDUCE_SUM, x, axes)->shape, NAN);
        return (Moments){undefined, ir_cast(graph, undefined, F64)};
    }
    Node *pair = reduce_axes(graph, REDUCE_MOMENTS, x, axes);
    return (Moments){ir_result(graph, pair, 0), ir_result(graph, pair, 1)};
}

Node *unreduce(Graph *graph, Node *reduced, Shape shape, Axes axes) {
    return ir_spread(graph, reduced, shape, axes_without(axes_range(0, shape.rank), axes));
}

Node *keep_axes(Graph *graph, Node *reduced, Shape shape, Axes axes) {
    for (int i = 0; i < axes.count; i++)
        shape.dim[axes.axis[i]] = 1;
    return unreduce(graph, reduced, shape, axes);
}
