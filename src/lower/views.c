/* Operators that select and rearrange one tensor's elements, copy it, or ask for its size. */
#include "lower/slicing.h"

#include <math.h>

static Value lower_identity(const Call *call) {
    return tensor_value(call->arg[0].tensor);
}

static Value lower_cast(const Call *call) {
    Node *x = call->arg[0].tensor;
    return tensor_value(ir_cast(call->graph, x, dtype_or(&call->arg[1], x->dtype)));
}

static Value lower_copy(const Call *call) {
    const Node *x = call->arg[0].tensor;
    return tensor_value(operand_as(call->graph, &call->arg[1], x->dtype, x->shape));
}

static Value lower_size(const Call *call) {
    const Shape *shape = &call->arg[0].tensor->shape;
    DEMAND(shape->rank, "a scalar has no axes");
    return integer_value(shape->dim[axis_from(call->arg[1].integer, shape->rank)]);
}

static Value lower_numel(const Call *call) {
    return integer_value(node_elements(call->arg[0].tensor));
}

static Value lower_extreme_size(const Call *call) {
    const int64_t a = call->arg[0].integer, b = call->arg[1].integer;
    return integer_value(call->row->variant == OP_MAX ? max_of(a, b) : min_of(a, b));
}

static Value lower_quotient(const Call *call) {
    DEMAND(call->arg[1].real != 0, "the divisor cannot be 0");
    return real_value(call->arg[0].real / call->arg[1].real);
}

static Value lower_root(const Call *call) {
    return real_value(sqrt(call->arg[0].real));
}

/* As in Python, a whole power of an integer is an integer. */
static Value lower_size_power(const Call *call) {
    const Value *base = &call->arg[0], *exponent = &call->arg[1];
    const double power = pow(base->real, exponent->real);
    if (base->kind != VALUE_INTEGER || exponent->kind != VALUE_INTEGER || exponent->integer < 0)
        return real_value(power);
    DEMAND(fabs(power) < 0x1p53, "the power is too large");
    return integer_value(llround(power));
}

static Value lower_reshape(const Call *call) {
    Node *x = call->arg[0].tensor;
    const Value *sizes = &call->arg[1];
    Shape shape = {0};
    int inferred = -1;
    for (int axis = 0; axis < sizes->count; axis++) {
        if (sizes->items[axis].integer == -1) {
            DEMAND(inferred < 0, "only one size can be -1");
            inferred = axis;
        }
        shape_append(&shape, axis == inferred ? 1 : sizes->items[axis].integer);
    }
    check_shape(&shape);
    if (inferred >= 0) {
        DEMAND(shape_elements(&shape), "the size -1 is ambiguous beside a size of 0");
        shape.dim[inferred] = node_elements(x) / shape_elements(&shape);
    }
    DEMAND(shape_elements(&shape) == node_elements(x), "the new shape must hold %lld elements",
           (long long)node_elements(x));
    return tensor_value(ir_reshape(call->graph, x, shape));
}

static Value lower_expand(const Call *call) {
    const Node *x = call->arg[0].tensor;
    const Value *sizes = &call->arg[1];
    Shape shape = {0};
    for (int axis = 0; axis < sizes->count; axis++) {
        const int source = axis - (sizes->count - x->shape.rank);
        const int64_t size = sizes->items[axis].integer;
        shape_append(&shape, size == -1 && source >= 0 ? x->shape.dim[source] : size);
    }
    check_shape(&shape);
    return tensor_value(operand_as(call->graph, &call->arg[0], x->dtype, shape));
}

static Value lower_permute(const Call *call) {
    Node *x = call->arg[0].tensor;
    DEMAND(call->arg[1].count == x->shape.rank, "each of the %d axes must be named once",
           x->shape.rank);
    return tensor_value(ir_permute(call->graph, x, axes_from(&call->arg[1], x->shape.rank)));
}

static Value transposed(Graph *graph, Node *x, int64_t first, int64_t second) {
    const int a = axis_from(first, x->shape.rank), b = axis_from(second, x->shape.rank);
    Axes order = axes_range(0, x->shape.rank);
    order.axis[a] = b;
    order.axis[b] = a;
    return tensor_value(ir_permute(graph, x, order));
}

static Value lower_transpose(const Call *call) {
    return transposed(call->graph, call->arg[0].tensor, call->arg[1].integer, call->arg[2].integer);
}

static Value lower_t(const Call *call) {
    DEMAND(call->arg[0].tensor->shape.rank <= 2, "the input can have at most 2 axes");
    return transposed(call->graph, call->arg[0].tensor, 0, -1);
}

static Value lower_unsqueeze(const Call *call) {
    Node *x = call->arg[0].tensor;
    return tensor_value(
        with_axis(call->graph, x, axis_from(call->arg[1].integer, x->shape.rank + 1)));
}

static Node *squeezed(Graph *graph, Node *x, Axes axes) {
    Shape shape = {0};
    Affine index[MAX_RANK] = {0};
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (x->shape.dim[axis] != 1 || !axes_contain(axes, axis)) {
            index[axis].step[shape.rank] = 1;
            shape_append(&shape, x->shape.dim[axis]);
        }
    }
    return ir_view(graph, x, shape, index);
}

static Value lower_squeeze(const Call *call) {
    Node *x = call->arg[0].tensor;
    const Axes axes = call->arg[1].kind == VALUE_NONE ? axes_range(0, x->shape.rank)
                                                      : axes_from(&call->arg[1], x->shape.rank);
    return tensor_value(squeezed(call->graph, x, axes));
}

static int sliced_axis(const Shape *shape, int64_t axis) {
    DEMAND(shape->rank, "a scalar has no axes");
    return axis_from(axis, shape->rank);
}

static int64_t clamped_bound(const Value *bound, int64_t extent, int64_t otherwise) {
    if (bound->kind == VALUE_NONE)
        return otherwise;
    return bound->integer < 0 ? max_of(bound->integer + extent, 0) : min_of(bound->integer, extent);
}

Slice slice_from(const Shape *shape, const Value *arguments) {
    Slice slice = {sliced_axis(shape, arguments[0].integer)};
    DEMAND(arguments[3].integer > 0, "the step must be positive");
    const int64_t extent = shape->dim[slice.axis];
    const int64_t end = clamped_bound(&arguments[2], extent, extent);
    slice.start = clamped_bound(&arguments[1], extent, 0);
    slice.step = min_of(arguments[3].integer, extent + 1);
    slice.length = ceil_div(max_of(end - slice.start, 0), slice.step);
    return slice;
}

Slice selection_from(const Shape *shape, const Value *arguments) {
    const int axis = sliced_axis(shape, arguments[0].integer);
    const int64_t index = arguments[1].integer, extent = shape->dim[axis];
    DEMAND(index >= -extent && index < extent, "the index %lld is outside an axis of size %lld",
           (long long)index, (long long)extent);
    return (Slice){axis, floor_mod(index, extent), 1, 1};
}

static Node *sliced(Graph *graph, Node *x, Slice slice) {
    return ir_slice(graph, x, slice.axis, slice.start, slice.length, slice.step);
}

static Node *selected(Graph *graph, Node *x, Slice slice) {
    return squeezed(graph, sliced(graph, x, slice), AXES(slice.axis));
}

static Value lower_slice(const Call *call) {
    Node *x = call->arg[0].tensor;
    return tensor_value(sliced(call->graph, x, slice_from(&x->shape, &call->arg[1])));
}

static Value lower_select(const Call *call) {
    Node *x = call->arg[0].tensor;
    return tensor_value(selected(call->graph, x, selection_from(&x->shape, &call->arg[1])));
}

static Node **new_pieces(Graph *graph, int64_t count) {
    enum { MAX_PIECES = 1 << 16 };
    if (count > MAX_PIECES)
        fail(BALUN_UNSUPPORTED, "a tensor can be cut into at most %d pieces", MAX_PIECES);
    return NEW_ARRAY(graph->arena, Node *, count);
}

static Value lower_unbind(const Call *call) {
    Node *x = call->arg[0].tensor;
    const int axis = sliced_axis(&x->shape, call->arg[1].integer);
    Node **pieces = new_pieces(call->graph, x->shape.dim[axis]);
    for (int i = 0; i < x->shape.dim[axis]; i++)
        pieces[i] = selected(call->graph, x, (Slice){axis, i, 1, 1});
    return tensors_value(call->graph, pieces, (int)x->shape.dim[axis]);
}

static Value lower_split(const Call *call) {
    Node *x = call->arg[0].tensor;
    const int axis = sliced_axis(&x->shape, call->arg[2].integer);
    const int64_t extent = x->shape.dim[axis], size = min_of(call->arg[1].integer, extent);
    DEMAND(size > 0 || (size == 0 && extent == 0), "the pieces' size must be positive");
    const int64_t count = extent ? ceil_div(extent, size) : 1;
    Node **pieces = new_pieces(call->graph, count);
    for (int i = 0; i < count; i++)
        pieces[i] = ir_slice(call->graph, x, axis, i * size, min_of(size, extent - i * size), 1);
    return tensors_value(call->graph, pieces, (int)count);
}

static Value lower_split_with_sizes(const Call *call) {
    Node *x = call->arg[0].tensor;
    const Value *sizes = &call->arg[1];
    const int axis = sliced_axis(&x->shape, call->arg[2].integer);
    const int64_t extent = x->shape.dim[axis];
    Node **pieces = new_pieces(call->graph, sizes->count);
    int64_t start = 0;
    int count = 0;
    for (; count < sizes->count; count++) {
        const int64_t size = sizes->items[count].integer;
        if (size < 0 || size > extent - start)
            break;
        pieces[count] = ir_slice(call->graph, x, axis, start, size, 1);
        start += size;
    }
    DEMAND(count == sizes->count && start == extent,
           "the sizes must not be negative, and must add up to %lld", (long long)extent);
    return tensors_value(call->graph, pieces, count);
}

static Value lower_flip(const Call *call) {
    Node *x = call->arg[0].tensor;
    const Axes axes = axes_from(&call->arg[1], x->shape.rank);
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (axes_contain(axes, axis))
            x = ir_slice(call->graph, x, axis, x->shape.dim[axis] - 1, x->shape.dim[axis], -1);
    return tensor_value(x);
}

static Value lower_unfold(const Call *call) {
    Node *x = call->arg[0].tensor;
    const int axis = sliced_axis(&x->shape, call->arg[1].integer);
    const int64_t size = call->arg[2].integer, step = call->arg[3].integer;
    DEMAND(size >= 0 && size <= x->shape.dim[axis] && step > 0,
           "the window must fit in the axis, and the step must be positive");
    Shape shape = x->shape;
    shape.dim[axis] = (shape.dim[axis] - size) / step + 1;
    shape_append(&shape, size);
    check_shape(&shape);
    Affine index[MAX_RANK];
    identity_index(index, x->shape.rank);
    index[axis].step[axis] = step;
    index[axis].step[x->shape.rank] = 1;
    return tensor_value(ir_view(call->graph, x, shape, index));
}

static Value lower_diagonal(const Call *call) {
    Node *x = call->arg[0].tensor;
    const int rows = sliced_axis(&x->shape, call->arg[2].integer);
    const int columns = sliced_axis(&x->shape, call->arg[3].integer);
    DEMAND(rows != columns, "the two axes must differ");
    const int64_t offset = max_of(call->arg[1].integer, -MAX_ELEMENTS);
    Shape shape = {0};
    Affine index[MAX_RANK] = {0};
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (axis != rows && axis != columns) {
            index[axis].step[shape.rank] = 1;
            shape_append(&shape, x->shape.dim[axis]);
        }
    }
    index[rows].offset = max_of(-offset, 0);
    index[columns].offset = max_of(offset, 0);
    index[rows].step[shape.rank] = index[columns].step[shape.rank] = 1;
    shape_append(&shape, max_of(0, min_of(x->shape.dim[rows] - index[rows].offset,
                                          x->shape.dim[columns] - index[columns].offset)));
    return tensor_value(ir_view(call->graph, x, shape, index));
}

const Operator view_operators[] = {
    {"t", "Tensor self", lower_t},
    {"transpose", "Tensor self, int dim0, int dim1", lower_transpose},
    {"permute", "Tensor self, int[] dims", lower_permute},
    {"view", "Tensor self, int[] size", lower_reshape},
    {"_unsafe_view", "Tensor self, int[] size", lower_reshape},
    {"reshape", "Tensor self, int[] shape", lower_reshape},
    {"expand", "Tensor self, int[] size, *, bool implicit=false", lower_expand},
    {"unsqueeze", "Tensor self, int dim", lower_unsqueeze},
    {"squeeze", "Tensor self, int[]? dim=none", lower_squeeze},
    {"select", "Tensor self, int dim, int index", lower_select},
    {"slice", "Tensor self, " SLICE_PARAMETERS, lower_slice},
    {"unbind", "Tensor self, int dim=0", lower_unbind},
    {"split", "Tensor self, int split_size, int dim=0", lower_split},
    {"unsafe_split", "Tensor self, int split_size, int dim=0", lower_split},
    {"split_with_sizes", "Tensor self, int[] split_sizes, int dim=0", lower_split_with_sizes},
    {"flip", "Tensor self, int[] dims", lower_flip},
    {"unfold", "Tensor self, int dimension, int size, int step", lower_unfold},
    {"diagonal", "Tensor self, int offset=0, int dim1=0, int dim2=1", lower_diagonal},

    {"alias", "Tensor self", lower_identity},
    {"detach", "Tensor self", lower_identity},
    {"clone", "Tensor self", lower_identity},
    {"lift_fresh_copy", "Tensor self", lower_identity},
    {"_to_copy", "Tensor self, *, str? dtype=none", lower_cast},
    {"convert_element_type", "Tensor a, str dtype", lower_cast},
    {"copy", "Tensor self, Tensor src, bool non_blocking=false", lower_copy},
    {"fill", "Tensor self, Operand value", lower_copy},

    {"sym_size", "Tensor self, int dim", lower_size},
    {"sym_numel", "Tensor self", lower_numel},
    {"sym_max", "int a, int b", lower_extreme_size, OP_MAX},
    {"sym_truediv", "Number a, Number b", lower_quotient},
    {"sym_pow", "Number a, Number b", lower_size_power},
    {"sym_sqrt", "Number a", lower_root},
    {"sym_min", "int a, int b", lower_extreme_size, OP_MIN},
    {0},
};
