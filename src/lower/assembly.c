/* Operators that put a tensor together from pieces: joins, pads, scatters and repeats. */
#include "lower/formula.h"
#include "lower/slicing.h"

typedef LIST(Node *) Pieces;

static Value joined(Graph *g, const Value *tensors, int64_t dim, bool stacked) {
    DEMAND(tensors->count, "there must be at least one tensor");
    const DType dtype = result_dtype(tensors->items, tensors->count);
    Pieces pieces = {0};
    for (int i = 0; i < tensors->count; i++) {
        Node *x = ir_cast(g, tensors->items[i].tensor, dtype);
        /* PyTorch lets the shape [0] join any other. */
        if (stacked)
            PUSH(g->arena, pieces, with_axis(g, x, axis_from(dim, x->shape.rank + 1)));
        else if (!shape_equal(&x->shape, &SHAPE(0)))
            PUSH(g->arena, pieces, x);
    }
    if (!pieces.count)
        return tensor_value(ir_full(g, dtype, SHAPE(0), 0));

    Shape whole = pieces.items[0]->shape;
    DEMAND(whole.rank, "scalars cannot be concatenated");
    const int axis = axis_from(dim, whole.rank);
    whole.dim[axis] = 0;
    for (int i = 0; i < pieces.count; i++) {
        Shape expected = whole;
        expected.dim[axis] = pieces.items[i]->shape.dim[axis];
        demand_shape(g, "each piece", pieces.items[i], expected);
        whole.dim[axis] += expected.dim[axis];
    }
    check_shape(&whole);
    return tensor_value(ir_concat(g, pieces.items, pieces.count, axis));
}

static Value lower_cat(const Call *call) {
    return joined(call->graph, &call->arg[0], call->arg[1].integer, false);
}

static Value lower_stack(const Call *call) {
    return joined(call->graph, &call->arg[0], call->arg[1].integer, true);
}

/* Each write lists all the pieces again, so past this many they are bundled. */
enum { MOST_OPEN_PIECES = 512 };

/* Appends elements start..end of x. A concat gives up its own pieces, so that a tensor which is
 * filled row by row stays one flat concat. */
static void take_range(Graph *g, Arena *arena, Pieces *pieces, Node *x, int axis, int64_t start,
                       int64_t end) {
    const bool opens = x->kind == NODE_CONCAT && x->axis == axis;
    const int before = pieces->count;
    for (int i = 0; i < (opens ? x->arg_count : 1); i++) {
        Node *piece = opens ? x->args[i] : x;
        const int64_t extent = piece->shape.dim[axis];
        const int64_t first = max_of(start, 0), length = min_of(end, extent) - first;
        if (length > 0)
            PUSH(arena, *pieces,
                 length == extent ? piece : ir_slice(g, piece, axis, first, length, 1));
        start -= extent;
        end -= extent;
    }
    if (pieces->count - before > MOST_OPEN_PIECES) {
        pieces->items[before] = ir_concat(g, pieces->items + before, pieces->count - before, axis);
        pieces->count = before + 1;
    }
}

/* A stepped slice: each element of the source is repeated up to the next, and a mask picks. */
static Node *interleaved(Graph *g, Node *base, Node *source, Slice slice) {
    const Shape shape = base->shape;
    Affine index[MAX_RANK];
    identity_index(index, shape.rank);
    index[slice.axis].offset = -slice.start;
    Node *repeated = repeat_each(g, source, slice.axis, slice.step);
    Node *spread = ir_padded_view(g, repeated, shape, index, (Scalar){0});

    Node *offset = plus(g, ir_iota(g, shape.dim[slice.axis]), (double)-slice.start);
    Node *inside = both(g, at_most(g, like(g, offset, 0), offset),
                        less(g, offset, like(g, offset, (double)(slice.length * slice.step))));
    Node *on_step = equals(g, ir_binary(g, OP_REM, offset, like(g, offset, (double)slice.step)), 0);
    return where(g, ir_spread(g, both(g, inside, on_step), shape, AXES(slice.axis)), spread, base);
}

static Value scattered(Graph *g, Node *base, Node *source, Slice slice) {
    Shape expected = base->shape;
    expected.dim[slice.axis] = slice.length;
    demand_shape(g, "the source", source, expected);
    source = ir_cast(g, source, base->dtype);
    if (node_elements(source) == 0)
        return tensor_value(base);
    if (slice.step > 1 && slice.length > 1)
        return tensor_value(interleaved(g, base, source, slice));
    Pieces pieces = {0};
    Arena *passing = arena_scratch(g->arena);
    take_range(g, passing, &pieces, base, slice.axis, 0, slice.start);
    PUSH(passing, pieces, source);
    take_range(g, passing, &pieces, base, slice.axis, slice.start + slice.length,
               base->shape.dim[slice.axis]);
    return tensor_value(ir_concat(g, pieces.items, pieces.count, slice.axis));
}

enum { SCATTER, GRADIENT };

/* The scatters take (base, source, ...), and the gradients (source, sizes of a zero base, ...). */
static Node *scatter_source(const Call *call) {
    return call->arg[call->row->variant == GRADIENT ? 0 : 1].tensor;
}

static Node *scatter_base(const Call *call) {
    Node *first = call->arg[0].tensor;
    if (call->row->variant == SCATTER)
        return first;
    return ir_full(call->graph, first->dtype, shape_from(&call->arg[1]), 0);
}

static Value lower_slice_scatter(const Call *call) {
    Node *base = scatter_base(call);
    return scattered(call->graph, base, scatter_source(call),
                     slice_from(&base->shape, &call->arg[2]));
}

static Value lower_select_scatter(const Call *call) {
    Node *base = scatter_base(call), *source = scatter_source(call);
    const Slice slice = selection_from(&base->shape, &call->arg[2]);
    DEMAND(source->shape.rank == base->shape.rank - 1, "the source must have %d axes",
           base->shape.rank - 1);
    return scattered(call->graph, base, with_axis(call->graph, source, slice.axis), slice);
}

static Node *rolled(Graph *g, Node *x, int axis, int64_t shift) {
    if (node_elements(x) <= 1)
        return x;
    const int64_t extent = x->shape.dim[axis], tail = floor_mod(shift, extent);
    Node *pieces[] = {ir_slice(g, x, axis, extent - tail, tail, 1),
                      ir_slice(g, x, axis, 0, extent - tail, 1)};
    return ir_concat(g, pieces, 2, axis);
}

static Value lower_roll(const Call *call) {
    Graph *g = call->graph;
    Node *x = call->arg[0].tensor;
    const Value *shifts = &call->arg[1], *dims = &call->arg[2];
    DEMAND(shifts->count == (dims->count ? dims->count : 1), "each axis needs one shift");
    if (!dims->count) {
        Node *flat = ir_reshape(g, x, SHAPE(node_elements(x)));
        return tensor_value(ir_reshape(g, rolled(g, flat, 0, shifts->items[0].integer), x->shape));
    }
    for (int i = 0; i < dims->count; i++)
        x = rolled(g, x, axis_from(dims->items[i].integer, x->shape.rank),
                   shifts->items[i].integer);
    return tensor_value(x);
}

static Value lower_repeat(const Call *call) {
    Graph *g = call->graph;
    Node *x = call->arg[0].tensor;
    const Shape repeats = shape_from(&call->arg[1]);
    DEMAND(repeats.rank >= x->shape.rank, "each axis needs a count");
    while (x->shape.rank < repeats.rank)
        x = with_axis(g, x, 0);
    for (int axis = 0; axis < repeats.rank; axis++)
        if (repeats.dim[axis] != 1)
            x = merge_with_next(g, repeat_each(g, with_axis(g, x, axis), axis, repeats.dim[axis]),
                                axis);
    return tensor_value(x);
}

/* Pads come in pairs, before and after, from the last axis backwards. */
static int padded_axes(const Node *x, const Value *pads) {
    DEMAND(pads->count % 2 == 0 && pads->count / 2 <= x->shape.rank,
           "the padding must be pairs, at most one for each axis");
    for (int i = 0; i < pads->count; i++)
        DEMAND(pads->items[i].integer >= -MAX_ELEMENTS && pads->items[i].integer <= MAX_ELEMENTS,
               "the padding is larger than any tensor");
    return pads->count / 2;
}

static Value lower_constant_pad(const Call *call) {
    Node *x = call->arg[0].tensor;
    const Value *pad = call->arg[1].items;
    Shape shape = x->shape;
    Affine index[MAX_RANK];
    identity_index(index, shape.rank);
    const int first = shape.rank - padded_axes(x, &call->arg[1]);
    for (int axis = shape.rank - 1; axis >= first; axis--, pad += 2) {
        index[axis].offset = -pad[0].integer;
        shape.dim[axis] += pad[0].integer + pad[1].integer;
    }
    check_shape(&shape);
    const Scalar fill = operand_as(call->graph, &call->arg[2], x->dtype, (Shape){0})->value;
    return tensor_value(ir_padded_view(call->graph, x, shape, index, fill));
}

enum { REPLICATE, REFLECT };

static Value lower_edge_pad(const Call *call) {
    Graph *g = call->graph;
    Node *x = call->arg[0].tensor;
    const Value *pad = call->arg[1].items;
    const int64_t mirror = call->row->variant == REFLECT;
    const int first = x->shape.rank - padded_axes(x, &call->arg[1]);
    for (int axis = x->shape.rank - 1; axis >= first; axis--, pad += 2) {
        const int64_t before = pad[0].integer, after = pad[1].integer, extent = x->shape.dim[axis];
        if (before < 0 || after < 0)
            fail(BALUN_UNSUPPORTED, "only constant padding can be negative");
        DEMAND(extent > mirror * max_of(before, after), "an axis of size %lld is too short to pad",
               (long long)extent);
        Shape padded = x->shape;
        padded.dim[axis] += before + after;
        check_shape(&padded);
        Node *pieces[] = {ir_slice(g, x, axis, mirror * before, before, -mirror), x,
                          ir_slice(g, x, axis, extent - 1 - mirror, after, -mirror)};
        x = ir_concat(g, pieces, COUNT_OF(pieces), axis);
    }
    return tensor_value(x);
}

enum { LOWER, UPPER };

static Value lower_triangle(const Call *call) {
    Graph *g = call->graph;
    Node *x = call->arg[0].tensor;
    const int rank = x->shape.rank;
    DEMAND(rank >= 2, "the input must have at least 2 axes");
    Node *diagonal = sub(g, positions(g, x->shape, rank - 1), positions(g, x->shape, rank - 2));
    Node *limit = operand_as(g, &call->arg[1], I64, x->shape);
    Node *kept =
        call->row->variant == LOWER ? at_most(g, diagonal, limit) : at_most(g, limit, diagonal);
    return tensor_value(where(g, kept, x, like(g, x, 0)));
}

#define EDGE_PAD "Tensor self, int[] padding", lower_edge_pad

const Operator assembly_operators[] = {
    {"cat", "Tensor[] tensors, int dim=0", lower_cat},
    {"stack", "Tensor[] tensors, int dim=0", lower_stack},
    {"roll", "Tensor self, int[] shifts, int[] dims=[]", lower_roll},
    {"repeat", "Tensor self, int[] repeats", lower_repeat},
    {"slice_scatter", "Tensor self, Tensor src, " SLICE_PARAMETERS, lower_slice_scatter, SCATTER},
    {"select_scatter", "Tensor self, Tensor src, int dim, int index", lower_select_scatter,
     SCATTER},
    {"slice_backward", "Tensor grad_output, int[] input_sizes, " SLICE_PARAMETERS,
     lower_slice_scatter, GRADIENT},
    {"select_backward", "Tensor grad_output, int[] input_sizes, int dim, int index",
     lower_select_scatter, GRADIENT},
    {"constant_pad_nd", "Tensor self, int[] pad, Number value=0", lower_constant_pad},
    {"reflection_pad1d", EDGE_PAD, REFLECT},
    {"reflection_pad2d", EDGE_PAD, REFLECT},
    {"reflection_pad3d", EDGE_PAD, REFLECT},
    {"replication_pad1d", EDGE_PAD, REPLICATE},
    {"replication_pad2d", EDGE_PAD, REPLICATE},
    {"replication_pad3d", EDGE_PAD, REPLICATE},
    {"tril", "Tensor self, int diagonal=0", lower_triangle, LOWER},
    {"triu", "Tensor self, int diagonal=0", lower_triangle, UPPER},
    {0},
};
