/* Writing through tensors of indices. Where writes collide the last one wins, or they add up in a
 * fixed order. Many writes are a scatter. A few are turned around, so that they fuse like a map:
 * each element of the result searches the writes for those that hit it. */
#include "lower/formula.h"
#include "lower/indexing.h"

enum {
    SEARCH_PER_ELEMENT = 4, /* The comparisons that a search may take. */
    MOST_WRITES_ON_CUDA = 1 << 15,
};

enum { REPLACE, ACCUMULATE };

/* Both tensors end in an axis of writes. Before it, `values` broadcasts to the base's shape and
 * `hits` has the base's axes `placed`. */
typedef struct Writes {
    Node *hits, *values;
    Axes placed;
} Writes;

static void demand_summable(const Node *base, int mode) {
    if (mode == ACCUMULATE && base->dtype == BOOL)
        fail(BALUN_UNSUPPORTED, "bools are not accumulated");
}

static bool search_is_cheap(const Node *base, double places, int64_t writes) {
    return places * (double)writes <= SEARCH_PER_ELEMENT * (double)node_elements(base);
}

Node *numbered_from(Graph *g, Shape shape, int first) {
    Shape inner = {0};
    for (int axis = first; axis < shape.rank; axis++)
        shape_append(&inner, shape.dim[axis]);
    return ir_reshape(g, ir_iota(g, shape_elements(&inner)), inner);
}

static Node *scattered(const Call *call, Reducer reducer, Node *values, Node *places, Shape shape,
                       int outer) {
    const Axes writes = axes_range(outer, values->shape.rank);
    if (call->options->device == BALUN_CUDA &&
        axes_extent(writes, &values->shape) > MOST_WRITES_ON_CUDA)
        fail(BALUN_UNSUPPORTED,
             "each thread would go through over %d writes, and PyTorch's atomics are faster",
             MOST_WRITES_ON_CUDA);
    Node *flat = ir_scatter(call->graph, reducer, values, places, writes.count,
                            axes_extent(axes_range(outer, shape.rank), &shape));
    return ir_reshape(call->graph, flat, shape);
}

Node *sums_by_place(const Call *call, Node *values, Node *places, Shape shape, int outer) {
    return plus(call->graph, scattered(call, REDUCE_SUM, values, places, shape, outer), 0);
}

/* `base` after writes to its `indexed` axes, whose elements `places` numbers. `values` has the
 * other axes first, and then the axes of the writes. `places` broadcasts to it. */
static Node *after_scatter(const Call *call, Node *base, Axes indexed, Node *values, Node *places,
                           int mode) {
    Graph *g = call->graph;
    const Axes others = axes_without(axes_range(0, base->shape.rank), indexed);
    const Axes order = axes_joined(others, indexed);
    const Shape shape = ir_permute(g, base, order)->shape;
    if (mode == ACCUMULATE) {
        Node *sums = scattered(call, REDUCE_SUM, widened(g, values),
                               ir_broadcast(g, places, values->shape), shape, others.count);
        return ir_cast(g, add(g, widened(g, base), ir_spread(g, sums, base->shape, order)),
                       base->dtype);
    }
    /* Places that the other axes share are searched for their last write just once. */
    const int shared = values->shape.rank - places->shape.rank;
    Node *numbers = numbered_from(g, values->shape, others.count);
    Shape searched = {0}, flat = values->shape;
    for (int axis = shared; axis < shape.rank; axis++)
        shape_append(&searched, shape.dim[axis]);
    Node *last = scattered(call, REDUCE_MAX, ir_broadcast(g, numbers, places->shape), places,
                           searched, others.count - shared);
    last = ir_spread(g, ir_broadcast(g, last, shape), base->shape, order);
    flat.rank = others.count;
    shape_append(&flat, node_elements(numbers));
    return where(g, is_negative(g, last), base,
                 gathered(g, ir_reshape(g, values, flat), AXES(others.count), &last, others));
}

static Node *after_writes(Graph *g, Node *base, Writes writes, int mode) {
    const int rank = base->shape.rank, searched = writes.placed.count;
    Shape all = base->shape;
    shape_append(&all, writes.hits->shape.dim[searched]);
    if (mode == ACCUMULATE) {
        Node *terms = ir_broadcast(g, widened(g, writes.values), all);
        Node *hits = ir_spread(g, writes.hits, all, axes_joined(writes.placed, AXES(rank)));
        Node *sum = ir_reduce(g, REDUCE_SUM, where(g, hits, terms, like(g, terms, 0)), 1);
        /* An element that nothing hits keeps the sign of its zero. */
        Node *hit = ir_reduce(g, REDUCE_MAX, writes.hits, 1);
        return where(g, ir_spread(g, hit, base->shape, writes.placed),
                     ir_cast(g, add(g, widened(g, base), sum), base->dtype), base);
    }
    Node *number = positions(g, writes.hits->shape, searched);
    Node *last = ir_reduce(g, REDUCE_MAX, where(g, writes.hits, number, like(g, number, -1)), 1);
    last = ir_spread(g, last, base->shape, writes.placed);
    return where(g, is_negative(g, last), base,
                 ir_gather(g, ir_broadcast(g, writes.values, all), &last, 1));
}

/* base[selection] = values, or +=. */
static Node *put(const Call *call, Node *base, const Selection *s, Node *values, int mode) {
    Graph *g = call->graph;
    if (!node_elements(base) || !shape_elements(&s->shape))
        return base;
    const int64_t count = node_elements(s->indices[0]);
    const Axes all = axes_range(0, base->shape.rank);
    demand_summable(base, mode);
    values = ir_permute(g, values, axes_joined(s->of_others, s->of_indices));
    const int64_t places = axes_extent(mode == ACCUMULATE ? all : s->indexed, &base->shape);
    if (!search_is_cheap(base, (double)places, count)) {
        Node *place = s->indices[0];
        for (int i = 1; i < s->indexed.count; i++)
            place =
                add(g, times(g, place, (double)base->shape.dim[s->indexed.axis[i]]), s->indices[i]);
        return after_scatter(call, base, s->indexed, values, place, mode);
    }

    Shape searched = {0}, arranged = base->shape;
    for (int i = 0; i < s->indexed.count; i++) {
        shape_append(&searched, base->shape.dim[s->indexed.axis[i]]);
        arranged.dim[s->indexed.axis[i]] = 1;
    }
    shape_append(&searched, count);
    shape_append(&arranged, count);
    Node *hits = ir_full(g, BOOL, searched, true);
    for (int i = 0; i < s->indexed.count; i++) {
        Node *index = ir_broadcast(g, ir_reshape(g, s->indices[i], SHAPE(count)), searched);
        Node *here = ir_binary(g, OP_EQ, index, positions(g, searched, i));
        hits = i ? both(g, hits, here) : here;
    }
    return after_writes(g, base, (Writes){hits, ir_reshape(g, values, arranged), s->indexed}, mode);
}

/* x[:, mask] = value */
static Node *filled_by_mask(const Call *call, int first) {
    Graph *g = call->graph;
    Node *base = call->arg[0].tensor, *mask = call->arg[1].items[first].tensor;
    Node *value = call->arg[2].tensor;
    if (first + 1 < call->arg[1].count || node_elements(value) != 1 || call->arg[3].integer)
        fail(BALUN_UNSUPPORTED,
             "a mask can only be filled with one value, and with no other index");
    DEMAND(first + mask->shape.rank <= base->shape.rank, "the mask has too many axes");
    for (int axis = 0; axis < mask->shape.rank; axis++)
        DEMAND(mask->shape.dim[axis] == base->shape.dim[first + axis],
               "the mask must have the sizes of the axes that it indexes");
    mask = ir_spread(g, mask, base->shape, axes_range(first, first + mask->shape.rank));
    return where(g, mask, ir_broadcast(g, ir_reshape(g, value, (Shape){0}), base->shape), base);
}

static Value lower_index_put(const Call *call) {
    Graph *g = call->graph;
    Node *base = call->arg[0].tensor, *values = call->arg[2].tensor;
    const Value *indices = &call->arg[1];
    demand_same_dtype(base, values);
    int first = 0;
    while (first < indices->count && !indices->items[first].tensor)
        first++;
    if (first < indices->count && indices->items[first].tensor->dtype == BOOL)
        return tensor_value(filled_by_mask(call, first));
    const Selection s = selection_by(call, base, indices, call->row->flags);
    values = operand_as(g, &call->arg[2], base->dtype, s.shape);
    return tensor_value(put(call, base, &s, values, call->arg[3].integer ? ACCUMULATE : REPLACE));
}

/* For the rows (self, dim, index, source or value, alpha if any). */
static Value lower_put_along(const Call *call) {
    Graph *g = call->graph;
    Node *base = at_least_1d(g, call->arg[0].tensor);
    const Selection s =
        selection_along(call, base, call->arg[1].integer, call->arg[2].tensor, call->row->flags);
    Node *values = operand_as(g, &call->arg[3], base->dtype, s.shape);
    if (call->row->variant == ACCUMULATE && base->dtype != BOOL) {
        values = widened(g, values);
        values = scaled(g, values, operand_as(g, &call->arg[4], values->dtype, s.shape));
    }
    return tensor_value(
        ir_reshape(g, put(call, base, &s, values, call->row->variant), call->arg[0].tensor->shape));
}

/* `x` with the axis of writes moved to the end, and an axis of 1 in its place. Where it is shorter
 * than the base, it reads as `fill`. */
static Node *writes_last(Graph *g, Node *x, const Node *base, int axis, Scalar fill) {
    Shape shape = base->shape;
    shape.dim[axis] = 1;
    shape_append(&shape, x->shape.dim[axis]);
    Affine index[MAX_RANK];
    identity_index(index, x->shape.rank);
    index[axis].step[x->shape.rank] = 1;
    return ir_padded_view(g, x, shape, index, fill);
}

static Value lower_scatter(const Call *call) {
    Graph *g = call->graph;
    Node *base = at_least_1d(g, call->arg[0].tensor), *index = at_least_1d(g, call->arg[2].tensor);
    const int rank = base->shape.rank, axis = axis_from(call->arg[1].integer, rank);
    if (!node_elements(index))
        return call->arg[0];
    Node *values = call->arg[3].tensor ? at_least_1d(g, call->arg[3].tensor)
                                       : operand_as(g, &call->arg[3], base->dtype, index->shape);
    demand_same_dtype(base, values);
    DEMAND(index->shape.rank == rank && values->shape.rank == rank,
           "the indices and the source must have as many axes as the input");
    for (int i = 0; i < rank; i++) {
        const int64_t length = index->shape.dim[i];
        DEMAND(length <= values->shape.dim[i] && (i == axis || length <= base->shape.dim[i]),
               "the indices are longer than the input or the source on axis %d", i);
        values = ir_slice(g, values, i, 0, length, 1);
    }
    demand_summable(base, call->row->variant);
    index = checked_index(call, index, base->shape.dim[axis], 0);
    if (!node_elements(base))
        return call->arg[0];

    const int64_t count = index->shape.dim[axis];
    index = writes_last(g, index, base, axis, (Scalar){.integer = -1});
    values = writes_last(g, values, base, axis, (Scalar){0});
    if (!search_is_cheap(base, (double)node_elements(base), count)) {
        Shape shape = {0};
        for (int i = 0; i <= rank; i++)
            if (i != axis)
                shape_append(&shape, index->shape.dim[i]);
        return tensor_value(
            ir_reshape(g,
                       after_scatter(call, base, AXES(axis), ir_reshape(g, values, shape),
                                     ir_reshape(g, index, shape), call->row->variant),
                       call->arg[0].tensor->shape));
    }
    Shape all = base->shape;
    shape_append(&all, count);
    const Writes writes = {
        ir_binary(g, OP_EQ, ir_broadcast(g, index, all), positions(g, all, axis)), values,
        axes_range(0, rank)};
    return tensor_value(ir_reshape(g, after_writes(g, base, writes, call->row->variant),
                                   call->arg[0].tensor->shape));
}

#define PUT "Tensor self, Tensor?[] indices, Tensor values, bool accumulate=false", lower_index_put
#define ALONG "Tensor self, int dim, Tensor index, "

const Operator scatter_operators[] = {
    {"index_put", PUT, 0, WRAPS},
    {"_unsafe_index_put", PUT, 0, WRAPS | TRUSTED},
    {"index_fill", ALONG "Operand value", lower_put_along, REPLACE, WRAPS},
    {"index_copy", ALONG "Tensor source", lower_put_along, REPLACE},
    {"index_add", ALONG "Tensor source, *, Number alpha=1", lower_put_along, ACCUMULATE},
    {"scatter", ALONG "Operand src", lower_scatter, REPLACE},
    {"scatter_add", ALONG "Tensor src", lower_scatter, ACCUMULATE},
    {0},
};
