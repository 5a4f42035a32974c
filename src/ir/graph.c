#include "ir/graph.h"

#include "base/failure.h"
#include "base/integers.h"
#include "ir/view.h"

#include <math.h>
#include <string.h>

static size_t view_bytes(const Node *node) {
    return node->kind == NODE_VIEW ? (size_t)node->args[0]->shape.rank * sizeof(Affine) : 0;
}

static size_t args_bytes(const Node *node) {
    return (size_t)node->arg_count * sizeof(Node *);
}

static uint64_t mixed(uint64_t hash, int64_t word) {
    hash = (hash ^ (uint64_t)word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static uint64_t hash_node(const Node *node) {
    uint64_t hash = mixed(HASH_SEED, node->value.integer);
    hash = mixed(hash, (int64_t)node->index * (1 << 24) +
                           (node->kind << 16 | node->dtype << 8 | node->op));
    for (int axis = 0; axis < node->shape.rank; axis++)
        hash = mixed(hash, node->shape.dim[axis]);
    for (int i = 0; i < node->arg_count; i++)
        hash = mixed(hash, node->args[i]->id);
    for (int row = 0; node->kind == NODE_VIEW && row < node->args[0]->shape.rank; row++) {
        hash = mixed(hash, node->view[row].offset);
        for (int axis = 0; axis < node->shape.rank; axis++)
            hash = mixed(hash, node->view[row].step[axis]);
    }
    return hash;
}

static bool cells_equal(const Cell *a, const Cell *b) {
    return a->states == b->states && a->feeds == b->feeds && a->gates == b->gates &&
           !memcmp(a->operand, b->operand, (size_t)a->gates * sizeof(Node *)) &&
           !memcmp(a->next, b->next, (size_t)a->states * sizeof(Node *));
}

static bool args_equal(const Node *a, const Node *b) {
    bool equal = a->arg_count == b->arg_count;
    for (int i = 0; equal && i < a->arg_count; i++)
        equal = a->args[i] == b->args[i];
    return equal;
}

static bool nodes_equal(const Node *a, const Node *b) {
    return a->kind == b->kind && a->dtype == b->dtype && shape_equal(&a->shape, &b->shape) &&
           a->index == b->index && a->axis == b->axis && a->axes == b->axes && a->op == b->op &&
           a->reducer == b->reducer && a->padded == b->padded && a->tf32 == b->tf32 &&
           a->value.integer == b->value.integer && a->formula == b->formula &&
           a->factors == b->factors && args_equal(a, b) &&
           (!view_bytes(a) || !memcmp(a->view, b->view, view_bytes(a))) &&
           (!a->cell || cells_equal(a->cell, b->cell));
}

static Node **find_slot(const Graph *graph, const Node *node) {
    const uint64_t mask = (uint64_t)graph->table_size - 1;
    uint64_t at = hash_node(node) & mask;
    while (graph->table[at] && !nodes_equal(graph->table[at], node))
        at = (at + 1) & mask;
    return &graph->table[at];
}

static void inherit_frozen(Node *node) {
    node->frozen = node->varies = false;
    for (int i = 0; i < node->arg_count; i++) {
        node->frozen |= node->args[i]->frozen;
        node->varies |= node->args[i]->varies;
    }
    node->frozen &= !node->varies;
}

Node *ir_intern(Graph *graph, const Node *prototype) {
    if (2 * (graph->nodes.count - graph->first_shared) >= graph->table_size) {
        graph->table_size = graph->table_size ? 4 * graph->table_size : 256;
        graph->table = NEW_ARRAY(graph->arena, Node *, graph->table_size);
        for (int id = graph->first_shared; id < graph->nodes.count; id++)
            *find_slot(graph, graph->nodes.items[id]) = graph->nodes.items[id];
    }
    Node **slot = find_slot(graph, prototype);
    if (*slot)
        return *slot;
    Node *node = arena_copy(graph->arena, prototype, sizeof *node);
    node->id = graph->nodes.count;
    node->stored = false;
    node->args = arena_copy(graph->arena, prototype->args, args_bytes(node));
    if (node->kind == NODE_VIEW)
        node->view = arena_copy(graph->arena, prototype->view, view_bytes(node));
    if (node->cell)
        node->cell = arena_copy(graph->arena, prototype->cell, sizeof(Cell));
    if (node->kind != NODE_INPUT)
        inherit_frozen(node);
    PUSH(graph->arena, graph->nodes, node);
    return *slot = node;
}

void graph_stop_sharing(Graph *graph) {
    graph->first_shared = graph->nodes.count;
    graph->table_size = 0;
}

/* Interns a computed node; one with no elements needs no computing. */
static Node *computed(Graph *graph, Node prototype, Node *const *args, int count) {
    if (node_elements(&prototype) == 0 && !node_is_tuple(&prototype))
        return ir_full(graph, prototype.dtype, prototype.shape, 0);
    prototype.args = (Node **)args;
    prototype.arg_count = count;
    return ir_intern(graph, &prototype);
}

Node *ir_input(Graph *graph, DType dtype, Shape shape, Layout layout) {
    Node *node = ir_intern(graph, &(Node){.kind = NODE_INPUT,
                                          .dtype = dtype,
                                          .shape = shape,
                                          .index = graph->inputs.count,
                                          .frozen = layout.frozen,
                                          .varies = !layout.frozen});
    PUSH(graph->arena, graph->inputs, (Input){node, layout});
    return node;
}

Node *ir_const(Graph *graph, DType dtype, Shape shape, Scalar value) {
    return ir_intern(graph, &(Node){.kind = NODE_CONST,
                                    .dtype = dtype,
                                    .shape = shape,
                                    .value = scalar_cast(value, dtype, dtype)});
}

Node *ir_full(Graph *graph, DType dtype, Shape shape, double value) {
    return ir_const(graph, dtype, shape, scalar_cast((Scalar){.real = value}, F64, dtype));
}

Node *ir_iota(Graph *graph, int64_t length) {
    return computed(graph, (Node){.kind = NODE_IOTA, .dtype = I64, .shape = SHAPE(length)}, NULL,
                    0);
}

Node *ir_cast(Graph *graph, Node *x, DType dtype) {
    if (x->dtype == dtype)
        return x;
    if (x->kind == NODE_CONST)
        return ir_const(graph, dtype, x->shape, scalar_cast(x->value, x->dtype, dtype));
    const Node cast = {.kind = NODE_MAP, .op = OP_CAST, .dtype = dtype, .shape = x->shape};
    return computed(graph, cast, &x, 1);
}

static Node *map(Graph *graph, Op op, Node *const *args, int count) {
    const Node *last = args[count - 1];
    REQUIRE(op != OP_CAST && op_info(op)->arity == count && op_accepts(op, last->dtype));
    for (int i = 0; i < count; i++) {
        REQUIRE(shape_equal(&args[i]->shape, &last->shape));
        REQUIRE(args[i]->dtype == (op == OP_WHERE && i == 0 ? BOOL : last->dtype));
    }
    const DType dtype = op_info(op)->compares ? BOOL : last->dtype;
    return computed(graph, (Node){.kind = NODE_MAP, .op = op, .dtype = dtype, .shape = last->shape},
                    args, count);
}

Node *ir_unary(Graph *graph, Op op, Node *x) {
    return map(graph, op, &x, 1);
}

Node *ir_binary(Graph *graph, Op op, Node *a, Node *b) {
    return map(graph, op, (Node *[]){a, b}, 2);
}

Node *ir_ternary(Graph *graph, Op op, Node *a, Node *b, Node *c) {
    return map(graph, op, (Node *[]){a, b, c}, 3);
}

Node *ir_concat(Graph *graph, Node *const *parts, int count, int axis) {
    Node concat = {
        .kind = NODE_CONCAT, .dtype = parts[0]->dtype, .shape = parts[0]->shape, .axis = axis};
    int kept = 0;
    concat.shape.dim[axis] = 0;
    for (int i = 0; i < count; i++) {
        concat.shape.dim[axis] += parts[i]->shape.dim[axis];
        kept += parts[i]->shape.dim[axis] != 0;
    }
    Node **filled = kept < count ? NEW_ARRAY(graph->arena, Node *, kept) : (Node **)parts;
    for (int i = 0, at = 0; kept < count && i < count; i++)
        if (parts[i]->shape.dim[axis])
            filled[at++] = parts[i];
    return kept == 1 ? filled[0] : computed(graph, concat, filled, kept);
}

Node *ir_gather(Graph *graph, Node *x, Node *const *indices, int axes) {
    REQUIRE(axes > 0 && axes <= x->shape.rank);
    const Node gather = {
        .kind = NODE_GATHER, .dtype = x->dtype, .shape = indices[0]->shape, .axes = axes};
    if (x->kind == NODE_CONST)
        return ir_const(graph, x->dtype, gather.shape, x->value);
    Node *args[1 + MAX_RANK] = {x};
    memcpy(args + 1, indices, (size_t)axes * sizeof(Node *));
    return computed(graph, gather, args, 1 + axes);
}

static bool accumulates(DType dtype) {
    return dtype == dtype_in_registers(dtype);
}

Scalar scatter_start(Reducer reducer, DType dtype) {
    return scalar_cast((Scalar){.real = reducer == REDUCE_SUM ? -0.0 : -1}, F64, dtype);
}

Node *ir_scatter(Graph *graph, Reducer reducer, Node *values, Node *places, int axes,
                 int64_t extent) {
    REQUIRE(axes <= values->shape.rank && accumulates(values->dtype));
    Node scatter = {.kind = NODE_SCATTER,
                    .dtype = values->dtype,
                    .shape = values->shape,
                    .axes = axes,
                    .reducer = reducer};
    scatter.shape.rank -= axes;
    shape_append(&scatter.shape, extent);
    if (node_elements(values) == 0)
        return ir_const(graph, values->dtype, scatter.shape, scatter_start(reducer, values->dtype));
    return computed(graph, scatter, (Node *[]){values, places}, 2);
}

Node *ir_reduce(Graph *graph, Reducer reducer, Node *x, int axes) {
    REQUIRE(axes >= 0 && axes <= x->shape.rank && accumulates(x->dtype));
    Node reduce = {.kind = NODE_REDUCE,
                   .dtype = x->dtype,
                   .shape = x->shape,
                   .axes = axes,
                   .reducer = reducer};
    reduce.shape.rank -= axes;
    if (node_elements(&reduce) > 0 && node_elements(x) == 0) {
        REQUIRE(reducer == REDUCE_SUM || reducer == REDUCE_PRODUCT ||
                (x->dtype == BOOL && !node_is_tuple(&reduce)));
        return ir_full(graph, x->dtype, reduce.shape,
                       reducer == REDUCE_PRODUCT || reducer == REDUCE_MIN);
    }
    return computed(graph, reduce, &x, 1);
}

Node *ir_scan(Graph *graph, Reducer reducer, Node *x, int axis) {
    REQUIRE(axis < x->shape.rank && reducer_results(reducer) == 1 && accumulates(x->dtype));
    const Node scan = {
        .kind = NODE_SCAN, .dtype = x->dtype, .shape = x->shape, .axis = axis, .reducer = reducer};
    return computed(graph, scan, &x, 1);
}

Node *ir_contract(Graph *graph, Node *a, Node *b, int axes, bool tf32) {
    REQUIRE(shape_equal(&a->shape, &b->shape) && axes <= a->shape.rank);
    REQUIRE(a->dtype == b->dtype && accumulates(a->dtype) && (!tf32 || a->dtype == F32));
    Node contract = {
        .kind = NODE_CONTRACT, .dtype = a->dtype, .shape = a->shape, .axes = axes, .tf32 = tf32};
    contract.shape.rank -= axes;
    if (node_elements(a) == 0)
        return ir_full(graph, a->dtype, contract.shape, 0);
    return computed(graph, contract, (Node *[]){a, b}, 2);
}

Node *ir_guard_contract(Graph *graph, Node *contraction, Node *direct_a, Node *direct_b,
                        Node *unsafe) {
    REQUIRE(contraction->kind == NODE_CONTRACT && contraction->arg_count == 2);
    REQUIRE(unsafe->dtype == BOOL && unsafe->shape.rank == 0);
    Node *args[] = {contraction->args[0], contraction->args[1], direct_a, direct_b, unsafe};
    return computed(graph, *contraction, args, COUNT_OF(args));
}

Node *ir_any_non_finite(Graph *graph, Node *x) {
    Node *finite = ir_binary(graph, OP_LT, ir_unary(graph, OP_ABS, x),
                             ir_full(graph, x->dtype, x->shape, INFINITY));
    return ir_reduce(graph, REDUCE_MAX, ir_unary(graph, OP_NOT, finite), x->shape.rank);
}

Node *ir_either(Graph *graph, Node *a, Node *b) {
    return !a ? b : !b || a == b ? a : ir_binary(graph, OP_OR, a, b);
}

Node *ir_param(Graph *graph, int index) {
    return ir_intern(graph, &(Node){.kind = NODE_PARAM, .dtype = F32, .index = index});
}

Node *ir_loop(Graph *graph, Shape shape, const Cell *cell, Node *const *args) {
    REQUIRE(shape.rank == 3);
    return computed(graph, (Node){.kind = NODE_LOOP, .dtype = F32, .shape = shape, .cell = cell},
                    args, cell->states + cell->feeds + cell->gates);
}

static DType dtype_of_result(const Node *tuple, int index) {
    if (tuple->kind != NODE_REDUCE || !index || tuple->reducer == REDUCE_EXP_SUM)
        return tuple->dtype;
    return tuple->reducer == REDUCE_MOMENTS ? F64 : I64;
}

Node *ir_result(Graph *graph, Node *tuple, int index) {
    REQUIRE(node_is_tuple(tuple) && index < node_results(tuple));
    const Node result = {.kind = NODE_RESULT,
                         .dtype = dtype_of_result(tuple, index),
                         .shape = tuple->shape,
                         .index = index};
    return computed(graph, result, &tuple, 1);
}

Node *ir_with_args(Graph *graph, const Node *node, Node *const *args) {
    if (node->kind == NODE_VIEW)
        return ir_padded_view(graph, args[0], node->shape, node->view, node->value);
    if (node->kind == NODE_RESHAPE)
        return ir_reshape(graph, args[0], node->shape);
    Node copy = *node;
    copy.args = (Node **)args;
    return ir_intern(graph, &copy);
}

bool *graph_live_nodes(const Graph *graph, Arena *arena) {
    bool *live = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int i = 0; i < graph->outputs.count; i++)
        live[graph->outputs.items[i].node->id] = true;
    for (int i = 0; i < graph->updates.count; i++)
        live[graph->updates.items[i].node->id] = true;
    for (int i = 0; i < graph->checks.count; i++)
        live[graph->checks.items[i].node->id] = true;
    for (int id = graph->nodes.count - 1; id >= 0; id--)
        for (int i = 0; live[id] && i < graph->nodes.items[id]->arg_count; i++)
            live[graph->nodes.items[id]->args[i]->id] = true;
    return live;
}

void graph_note(Graph *graph, const char *note) {
    enum { MOST_NOTES = 200 };
    for (int i = 0; i < graph->notes.count; i++)
        if (!strcmp(graph->notes.items[i], note))
            return;
    if (graph->notes.count < MOST_NOTES)
        PUSH(graph->arena, graph->notes, note);
}
