/* Reading through tensors of indices. */
#include "lower/formula.h"
#include "lower/indexing.h"

static void add_check(const Call *call, Node *failed, int64_t extent) {
    Graph *g = call->graph;
    for (int i = 0; i < g->checks.count; i++)
        if (g->checks.items[i].node == failed)
            return;
    PUSH(
        g->arena, g->checks,
        (Check){failed, formatted(g->arena, "%s: an index is out of range for an axis of size %lld",
                                  call->row->name, (long long)extent)});
}

Node *checked_index(const Call *call, Node *index, int64_t extent, int flags) {
    Graph *g = call->graph;
    if (index->dtype == BOOL || index->dtype == U8)
        fail(BALUN_UNSUPPORTED, "how many elements a mask selects depends on the data");
    DEMAND(index->dtype == I32 || index->dtype == I64, "indices must be i32 or i64, not %s",
           dtype_name(index->dtype));
    index = ir_cast(g, index, I64);
    Node *end = like(g, index, (double)extent);
    if (flags & WRAPS)
        index = where(g, is_negative(g, index), add(g, index, end), index);
    if (!(flags & TRUSTED) && node_elements(index))
        add_check(call, ir_binary(g, OP_OR, is_negative(g, index), at_most(g, end, index)), extent);
    return index;
}

Node *gathered(Graph *g, Node *x, Axes indexed, Node *const *indices, Axes placed) {
    Shape choices = indices[0]->shape;
    check_shape(&choices);
    if (max_of(axes_extent(indexed, &x->shape), 1) >
        INT64_MAX / 2 / max_of(shape_elements(&choices), 1))
        fail(BALUN_UNSUPPORTED, "the result and the indexed axes are together too large");
    for (int i = 0; i < indexed.count; i++)
        shape_append(&choices, x->shape.dim[indexed.axis[i]]);
    Axes target = {x->shape.rank};
    for (int i = 0; i < indexed.count; i++)
        target.axis[indexed.axis[i]] = indices[0]->shape.rank + i;
    const Axes others = axes_without(axes_range(0, x->shape.rank), indexed);
    for (int i = 0; i < others.count; i++)
        target.axis[others.axis[i]] = placed.axis[i];
    return ir_gather(g, ir_spread(g, x, choices, target), indices, indexed.count);
}

Selection selection_by(const Call *call, const Node *x, const Value *indices, int flags) {
    Graph *g = call->graph;
    DEMAND(indices->count <= x->shape.rank, "there are more indices than axes");
    Selection s = {0};
    Shape joint = {0};
    for (int axis = 0; axis < indices->count; axis++) {
        Node *index = indices->items[axis].tensor;
        if (!index)
            continue;
        s.indices[s.indexed.count] = checked_index(call, index, x->shape.dim[axis], flags);
        s.indexed.axis[s.indexed.count++] = axis;
        joint = broadcast_shapes(g, joint, index->shape);
    }
    DEMAND(s.indexed.count, "there must be at least one index");
    if (!shape_elements(&joint) && s.indexed.count > 1)
        fail(BALUN_UNSUPPORTED, "several indices select nothing");
    for (int i = 0; i < s.indexed.count; i++)
        s.indices[i] = ir_broadcast(g, s.indices[i], joint);

    const bool neighbours =
        s.indexed.axis[s.indexed.count - 1] - s.indexed.axis[0] == s.indexed.count - 1;
    const int first = neighbours ? s.indexed.axis[0] : 0;
    const Axes others = axes_without(axes_range(0, x->shape.rank), s.indexed);
    for (int i = 0; i < first; i++)
        shape_append(&s.shape, x->shape.dim[i]);
    for (int i = 0; i < joint.rank; i++)
        shape_append(&s.shape, joint.dim[i]);
    for (int i = first; i < others.count; i++)
        shape_append(&s.shape, x->shape.dim[others.axis[i]]);
    check_shape(&s.shape);
    s.of_indices = axes_range(first, first + joint.rank);
    s.of_others = axes_without(axes_range(0, s.shape.rank), s.of_indices);
    return s;
}

static Selection selection_on(const Call *call, const Node *x, int axis, Node *index, int flags) {
    Value items[MAX_RANK] = {0};
    items[axis] = tensor_value(index);
    return selection_by(call, x, &(Value){VALUE_LIST, .count = axis + 1, .items = items}, flags);
}

Selection selection_along(const Call *call, const Node *x, int64_t dim, Node *index, int flags) {
    DEMAND(index->shape.rank <= 1, "the indices must be a vector");
    return selection_on(call, x, axis_from(dim, x->shape.rank), at_least_1d(call->graph, index),
                        flags);
}

static Node *selected(Graph *g, Node *x, Selection s) {
    for (int i = 0; i < s.indexed.count; i++)
        s.indices[i] = ir_spread(g, s.indices[i], s.shape, s.of_indices);
    return gathered(g, x, s.indexed, s.indices, s.of_others);
}

static Value lower_index(const Call *call) {
    Node *x = call->arg[0].tensor;
    return tensor_value(
        selected(call->graph, x, selection_by(call, x, &call->arg[1], call->row->flags)));
}

static Value lower_index_select(const Call *call) {
    Graph *g = call->graph;
    Node *input = call->arg[0].tensor, *x = at_least_1d(g, input);
    Node *y =
        selected(g, x, selection_along(call, x, call->arg[1].integer, call->arg[2].tensor, 0));
    DEMAND(input->shape.rank || node_elements(y) == 1, "a scalar takes one index");
    return tensor_value(input->shape.rank ? y : ir_reshape(g, y, input->shape));
}

static Value lower_embedding(const Call *call) {
    Node *table = call->arg[0].tensor;
    DEMAND(table->shape.rank == 2, "the weight must have 2 axes");
    return tensor_value(
        selected(call->graph, table, selection_on(call, table, 0, call->arg[1].tensor, 0)));
}

static Value lower_take(const Call *call) {
    Graph *g = call->graph;
    Node *flat = ir_reshape(g, call->arg[0].tensor, SHAPE(node_elements(call->arg[0].tensor)));
    return tensor_value(selected(g, flat, selection_on(call, flat, 0, call->arg[1].tensor, WRAPS)));
}

static Value lower_gather(const Call *call) {
    Graph *g = call->graph;
    const Shape result = call->arg[2].tensor->shape;
    Node *x = at_least_1d(g, call->arg[0].tensor), *index = at_least_1d(g, call->arg[2].tensor);
    const int axis = axis_from(call->arg[1].integer, x->shape.rank);
    if (!node_elements(index))
        return tensor_value(ir_full(g, x->dtype, result, 0));
    DEMAND(index->shape.rank == x->shape.rank, "the indices must have as many axes as the input");
    const Axes others = axes_without(axes_range(0, x->shape.rank), AXES(axis));
    for (int i = 0; i < others.count; i++) {
        const int other = others.axis[i];
        DEMAND(index->shape.dim[other] <= x->shape.dim[other],
               "the indices are longer than the input on axis %d", other);
        x = ir_slice(g, x, other, 0, index->shape.dim[other], 1);
    }
    index = checked_index(call, index, x->shape.dim[axis], 0);
    return tensor_value(ir_reshape(g, gathered(g, x, AXES(axis), &index, others), result));
}

const Operator index_operators[] = {
    {"index", "Tensor self, Tensor?[] indices", lower_index, 0, WRAPS},
    {"_unsafe_index", "Tensor self, Tensor?[] indices", lower_index, 0, WRAPS | TRUSTED},
    {"index_select", "Tensor self, int dim, Tensor index", lower_index_select},
    {"gather", "Tensor self, int dim, Tensor index, *, bool sparse_grad=false", lower_gather},
    {"take", "Tensor self, Tensor index", lower_take},
    {"embedding",
     "Tensor weight, Tensor indices, int padding_idx=-1, bool scale_grad_by_freq=false, "
     "bool sparse=false",
     lower_embedding},
    {0},
};
