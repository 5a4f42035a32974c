/* A cell describes one element [b, j] of each state. It is found by asking for that element of the
 * recurrence's last column, and following the question back through views, concats and maps until
 * it reaches the step before (a state), a contraction (gates) or an outside value (a feed).
 *
 * The frame is the shape that b and j range over, with j last. An Access gives the element of a
 * column that is asked for, as a function of the position in the frame: the third quarter of an
 * LSTM's [batch, 4 * width] product is {b, 2 * width + j}. */
#include "rewrite/cell.h"

#include "base/failure.h"
#include "ir/view.h"
#include "rewrite/steps.h"

#include <string.h>

typedef struct Access {
    Affine row[MAX_RANK];
} Access;

/* An answer that has been worked out. */
typedef struct Term {
    const Access *access;
    Node *expression;
    struct Term *next;
} Term;

typedef struct ColumnFacts {
    Term *terms;
    bool sums_products; /* A contraction, or a view of or float32 sum with one that is. */
    Node *hoisted;      /* The stack of its addends that do not depend on the state, or NULL. */
} ColumnFacts;

typedef struct State {
    int column;
    const Access *access;
    Node *next;
} State;

typedef struct Gate {
    Node *operand, *weight;
} Gate;

/* Params have these numbers until it is known how many there are of each kind. */
enum { FIRST_FEED = MAX_STATES, FIRST_GATE = FIRST_FEED + MAX_FEEDS };
enum { MOST_PARAMS = FIRST_GATE + MAX_GATES, MOST_TERMS = 1024 };

typedef struct Builder {
    Graph *graph;
    Arena *arena;
    const LoopRequest *request;
    const Column *columns;
    ColumnFacts *facts;
    Shape frame;
    int j, term_count;
    LIST(State) states;
    LIST(Node *) feeds;
    LIST(Gate) gates;
} Builder;

static void demand(bool condition, const char *reason) {
    if (!condition)
        fail(BALUN_UNSUPPORTED, "%s", reason);
}

static int64_t width_of(const Builder *builder) {
    return builder->frame.dim[builder->j];
}

static Shape loop_shape(const Builder *builder) {
    const int64_t width = width_of(builder);
    return SHAPE(builder->request->steps, shape_elements(&builder->frame) / width, width);
}

static bool same_access(const Access *a, const Access *b) {
    return !memcmp(a, b, sizeof *a);
}

static bool lies_within(const Builder *builder, const Affine *row, int64_t extent) {
    const Interval range = affine_range(row, &builder->frame);
    return range.low >= 0 && range.high < extent;
}

static Access *access_through_view(Builder *builder, const Node *view, const Access *access) {
    demand(!view->padded, "a step pads or shifts its state");
    Access *inner = NEW(builder->arena, Access);
    for (int row = 0; row < view->args[0]->shape.rank; row++)
        inner->row[row] = affine_compose(&view->view[row], view->shape.rank, access->row);
    return inner;
}

/* Splits the row-major position into digits, which is right if none of them ever carries. */
static Access *access_through_reshape(Builder *builder, const Node *reshape, const Access *access) {
    const Shape *source = &reshape->args[0]->shape;
    const Affine outer = row_major(&reshape->shape), places = row_major(source);
    Affine rest = affine_compose(&outer, reshape->shape.rank, access->row);
    Access *inner = NEW(builder->arena, Access);
    for (int row = 0; row < source->rank; row++) {
        inner->row[row].offset = rest.offset / places.step[row];
        rest.offset %= places.step[row];
        for (int axis = 0; axis < builder->frame.rank; axis++) {
            inner->row[row].step[axis] = rest.step[axis] / places.step[row];
            rest.step[axis] %= places.step[row];
        }
        demand(lies_within(builder, &inner->row[row], source->dim[row]),
               "a step reshapes its state");
    }
    return inner;
}

/* States and feeds are float32, which holds the narrower types exactly. */
static Node *as_float(Builder *builder, Node *node) {
    demand(node->dtype == F32 || dtype_size(node->dtype) <= 2,
           "its values are too wide for float32");
    return ir_cast(builder->graph, node, F32);
}

static Node *param_as(Builder *builder, int index, DType dtype) {
    return ir_cast(builder->graph, ir_param(builder->graph, index), dtype);
}

static Node *outside_stack(Builder *builder, int column, int argument) {
    const LoopRequest *request = builder->request;
    Node **nodes = NEW_ARRAY(builder->arena, Node *, request->steps);
    for (int step = 0; step < request->steps; step++)
        nodes[step] = request->recurrence->nodes[request->first + step][column]->args[argument];
    return stack_nodes(builder->graph, nodes, request->steps);
}

static Node *feed_term(Builder *builder, Node *stack, const Access *access) {
    Graph *graph = builder->graph;
    if (stack->kind == NODE_CONST)
        return ir_const(graph, stack->dtype, (Shape){0}, stack->value);
    Node *feed = stack_view(graph, as_float(builder, stack), builder->frame, access->row);
    feed = ir_reshape(graph, feed, loop_shape(builder));
    int index = 0;
    while (index < builder->feeds.count && builder->feeds.items[index] != feed)
        index++;
    demand(index < MAX_FEEDS, "a step reads too many outside values");
    if (index == builder->feeds.count)
        PUSH(builder->arena, builder->feeds, feed);
    return param_as(builder, FIRST_FEED + index, stack->dtype);
}

static Node *state_term(Builder *builder, int column, const Access *access) {
    int index = 0;
    while (index < builder->states.count &&
           (builder->states.items[index].column != column ||
            !same_access(builder->states.items[index].access, access)))
        index++;
    demand(index < MAX_STATES, "it has too many states, or a step moves their elements about");
    if (index == builder->states.count)
        PUSH(builder->arena, builder->states, (State){column, access, NULL});
    return param_as(builder, index, builder->columns[column].model->dtype);
}

static Node *sum_of(Graph *graph, Node *a, Node *b) {
    return a && b ? ir_binary(graph, OP_ADD, a, b) : a ? a : b;
}

static Node *state_dependent_term(Builder *builder, int column, const Access *access);

static Node *column_term(Builder *builder, int column, const Access *access) {
    Node *hoisted = builder->facts[column].hoisted;
    Node *term = state_dependent_term(builder, column, access);
    return sum_of(builder->graph, term, hoisted ? feed_term(builder, hoisted, access) : NULL);
}

static Node *argument_term(Builder *builder, int column, int argument, const Access *access) {
    const Source source = builder->columns[column].sources[argument];
    if (source.column == OUTSIDE)
        return feed_term(builder, outside_stack(builder, column, argument), access);
    return (source.carried ? state_term : column_term)(builder, source.column, access);
}

/* An argument of a sum of products, less what the sum has hoisted. NULL if that is all of it. */
static Node *addend_term(Builder *builder, int column, int argument, const Access *access) {
    const Source source = builder->columns[column].sources[argument];
    if (source.column == OUTSIDE)
        return NULL;
    return (source.carried ? state_term : state_dependent_term)(builder, source.column, access);
}

/* A contraction of the state with fixed weights. Where the state's operand is a concat along k,
 * each part is contracted alone, so that the parts from outside can leave the loop. */
typedef struct Product {
    const Node *node;
    Node *weights;
    int operand; /* Which argument. */
    int k;       /* The summed axis. */
    const Node *view;
    int concat; /* The column behind `view`, or OUTSIDE if the operand is not split. */
} Product;

static int same_step_column(const Builder *builder, int column, int argument, NodeKind kind) {
    const Source source = builder->columns[column].sources[argument];
    const bool found = source.column != OUTSIDE && !source.carried &&
                       builder->columns[source.column].model->kind == kind;
    return found ? source.column : OUTSIDE;
}

static Product product_of(const Builder *builder, int column) {
    const Column *contraction = &builder->columns[column];
    const Node *node = contraction->model;
    const int operand = contraction->sources[CONTRACT_A].column == OUTSIDE;
    demand(node->arg_count == 2 && contraction->sources[1 - operand].column == OUTSIDE,
           "both factors of a product depend on the state");
    demand(node->axes == 1, "a step convolves its state");
    demand(node->dtype == F32, "its products are not float32");
    Product product = {node, node->args[1 - operand], operand, node->shape.rank, NULL, OUTSIDE};

    const int view = same_step_column(builder, column, operand, NODE_VIEW);
    if (view == OUTSIDE || builder->columns[view].model->padded)
        return product;
    product.view = builder->columns[view].model;
    /* Half types are widened between the concat and the view. */
    const int cast = same_step_column(builder, view, 0, NODE_MAP);
    const bool widens = cast != OUTSIDE && builder->columns[cast].model->op == OP_CAST;
    const int concat = same_step_column(builder, widens ? cast : view, 0, NODE_CONCAT);
    if (concat == OUTSIDE)
        return product;
    const Node *joined = builder->columns[concat].model;
    Affine along_k = {0};
    along_k.step[product.k] = 1;
    bool splits = product.view->shape.dim[product.k] == joined->shape.dim[joined->axis];
    for (int row = 0; row < joined->shape.rank; row++)
        splits &= row == joined->axis ? !memcmp(&product.view->view[row], &along_k, sizeof along_k)
                                      : !product.view->view[row].step[product.k];
    product.concat = splits ? concat : OUTSIDE;
    return product;
}

static Node *hoisted_products(Builder *builder, int column) {
    Graph *graph = builder->graph;
    const Product product = product_of(builder, column);
    if (product.concat == OUTSIDE)
        return NULL;
    const Column *concat = &builder->columns[product.concat];
    Node *sum = NULL;
    int64_t start = 0;
    for (int part = 0; part < concat->model->arg_count; part++) {
        const int64_t length = concat->model->args[part]->shape.dim[concat->model->axis];
        if (concat->sources[part].column == OUTSIDE) {
            Node *weights = ir_slice(graph, product.weights, product.k, start, length, 1);
            Node *stack = ir_cast(graph, outside_stack(builder, product.concat, part), F32);
            Node *operands[2];
            operands[product.operand] =
                stack_view(graph, stack, weights->shape, product.view->view);
            operands[1 - product.operand] = stack_repeated(graph, weights, builder->request->steps);
            sum = sum_of(graph, sum,
                         ir_contract(graph, operands[0], operands[1], 1, product.node->tf32));
        }
        start += length;
    }
    return sum;
}

static Node *gate_term(Builder *builder, Gate gate) {
    int index = 0;
    while (index < builder->gates.count &&
           memcmp(&builder->gates.items[index], &gate, sizeof gate) != 0)
        index++;
    demand(index < MAX_GATES, "a step has too many products");
    if (index == builder->gates.count)
        PUSH(builder->arena, builder->gates, gate);
    return ir_param(builder->graph, FIRST_GATE + index);
}

/* The part of a contraction's sum over `width` values of k from `start`. */
static Node *block_term(Builder *builder, int column, const Product *product, const Access *access,
                        int64_t start) {
    Graph *graph = builder->graph;
    const int j = builder->j;
    const int64_t width = width_of(builder);
    Access *operand = NEW(builder->arena, Access);
    Affine weight[MAX_RANK] = {0};
    for (int axis = 0; axis < product->k; axis++) {
        const Affine *row = &access->row[axis];
        bool along_batch = false;
        for (int b = 0; b < j; b++)
            along_batch |= row->step[b] != 0;
        demand(!along_batch || !node_varies_along(product->weights, axis),
               "its weights differ across the batch");
        demand(!row->step[j] || !node_varies_along(product->node->args[product->operand], axis),
               "a product mixes the rows of the batch");
        operand->row[axis] = *row;
        operand->row[axis].step[j] = 0;
        weight[axis] = (Affine){row->offset, {0, row->step[j]}};
    }
    operand->row[product->k].offset = start;
    operand->row[product->k].step[j] = width > 1;
    weight[product->k] = (Affine){start, {1}};

    Gate gate = {argument_term(builder, column, product->operand, operand),
                 ir_view(graph, product->weights, SHAPE(width, width), weight)};
    if (product->node->tf32)
        gate = (Gate){ir_unary(graph, OP_ROUND_TF32, gate.operand),
                      ir_unary(graph, OP_ROUND_TF32, gate.weight)};
    return gate_term(builder, gate);
}

static Node *product_term(Builder *builder, int column, const Access *access) {
    const Product product = product_of(builder, column);
    const Column *concat = product.concat == OUTSIDE ? NULL : &builder->columns[product.concat];
    Node *sum = NULL;
    int64_t start = 0;
    for (int part = 0; part < (concat ? concat->model->arg_count : 1); part++) {
        const int64_t length = concat ? concat->model->args[part]->shape.dim[concat->model->axis]
                                      : product.weights->shape.dim[product.k];
        if (!concat || concat->sources[part].column != OUTSIDE) {
            demand(length % width_of(builder) == 0, "its layers differ in width");
            for (int64_t block = start; block < start + length; block += width_of(builder))
                sum = sum_of(builder->graph, sum,
                             block_term(builder, column, &product, access, block));
        }
        start += length;
    }
    return sum;
}

static Node *concat_term(Builder *builder, int column, const Access *access) {
    const Node *concat = builder->columns[column].model;
    Access *inner = arena_copy(builder->arena, access, sizeof *access);
    for (int part = 0; part < concat->arg_count; part++) {
        const int64_t extent = concat->args[part]->shape.dim[concat->axis];
        if (lies_within(builder, &inner->row[concat->axis], extent))
            return argument_term(builder, column, part, inner);
        inner->row[concat->axis].offset -= extent;
    }
    fail(BALUN_UNSUPPORTED, "a step joins its state from pieces");
}

static Node *map_term(Builder *builder, int column, const Access *access) {
    Node *args[3];
    Node scalar = *builder->columns[column].model;
    const bool hoists = builder->facts[column].sums_products;
    for (int i = 0; i < scalar.arg_count; i++)
        args[i] = (hoists ? addend_term : argument_term)(builder, column, i, access);
    if (hoists)
        return sum_of(builder->graph, args[0], args[1]);
    demand(scalar.dtype != F64, "its values are too wide for float32");
    scalar.shape = (Shape){0};
    return ir_with_args(builder->graph, &scalar, args);
}

/* A column's element, less what it has hoisted. */
static Node *state_dependent_term(Builder *builder, int column, const Access *access) {
    ColumnFacts *facts = &builder->facts[column];
    for (const Term *term = facts->terms; term; term = term->next)
        if (same_access(term->access, access))
            return term->expression;
    demand(++builder->term_count <= MOST_TERMS, "a step is too long");
    const Node *model = builder->columns[column].model;
    Node *expression;
    switch (model->kind) {
    case NODE_MAP: expression = map_term(builder, column, access); break;
    case NODE_CONTRACT: expression = product_term(builder, column, access); break;
    case NODE_CONCAT: expression = concat_term(builder, column, access); break;
    case NODE_VIEW:
        expression = addend_term(builder, column, 0, access_through_view(builder, model, access));
        break;
    case NODE_RESHAPE:
        expression =
            addend_term(builder, column, 0, access_through_reshape(builder, model, access));
        break;
    default: fail(BALUN_UNSUPPORTED, "a step reduces or scans its state");
    }
    facts->terms =
        arena_copy(builder->arena, &(Term){access, expression, facts->terms}, sizeof(Term));
    return expression;
}

/* Gathers what is added to the products of the state, such as biases and the input's products, so
 * that it is summed before the loop. Sums with no product in them keep their order. */
static void hoist_addends(Builder *builder, int column) {
    Graph *graph = builder->graph;
    const Node *model = builder->columns[column].model;
    const Source *sources = builder->columns[column].sources;
    ColumnFacts *facts = &builder->facts[column];
    if (model->kind == NODE_CONTRACT) {
        *facts = (ColumnFacts){.sums_products = true, .hoisted = hoisted_products(builder, column)};
        return;
    }
    const bool adds = model->kind == NODE_MAP && model->op == OP_ADD;
    if (!adds && model->kind != NODE_VIEW && model->kind != NODE_RESHAPE)
        return;
    for (int i = 0; i < model->arg_count; i++)
        if (sources[i].column != OUTSIDE && !sources[i].carried)
            facts->sums_products |= builder->facts[sources[i].column].sums_products;
    for (int i = 0; facts->sums_products && i < model->arg_count; i++) {
        Node *addend = sources[i].column == OUTSIDE ? outside_stack(builder, column, i)
                       : sources[i].carried         ? NULL
                                                    : builder->facts[sources[i].column].hoisted;
        facts->hoisted = sum_of(graph, facts->hoisted, addend);
    }
    if (facts->hoisted && model->kind == NODE_VIEW) {
        demand(!model->padded, "a step pads or shifts its state");
        facts->hoisted = stack_view(graph, facts->hoisted, model->shape, model->view);
    } else if (facts->hoisted && model->kind == NODE_RESHAPE) {
        facts->hoisted =
            ir_reshape(graph, facts->hoisted, stacked_shape(model->shape, builder->request->steps));
    }
}

/* If `access` only reorders the axes of `node`, the index of the frame for each of its elements. */
static bool invert_access(const Builder *builder, const Node *node, const Access *access,
                          Access *inverse) {
    *inverse = (Access){0};
    int64_t covered = 1;
    for (int row = 0; row < node->shape.rank; row++) {
        for (int axis = 0; axis < builder->frame.rank; axis++) {
            if (!access->row[row].step[axis])
                continue;
            if (access->row[row].step[axis] != 1 ||
                builder->frame.dim[axis] != node->shape.dim[row])
                return false;
            for (int other = 0; other < row; other++)
                if (access->row[other].step[axis])
                    return false;
            inverse->row[axis].step[row] = 1;
            covered *= node->shape.dim[row];
        }
    }
    return covered == node_elements(node) && covered == shape_elements(&builder->frame);
}

/* Makes a state of a wanted column that is none, if it has a state's shape and there is room. */
static void keep_column(Builder *builder, int column) {
    Access inverse;
    for (const Term *term = builder->facts[column].terms; term; term = term->next) {
        if (builder->states.count == MAX_STATES ||
            !invert_access(builder, builder->columns[column].model, term->access, &inverse))
            continue;
        state_term(builder, column, term->access);
        return;
    }
}

static void define_new_states(Builder *builder) {
    for (int index = 0; index < builder->states.count; index++) {
        const State state = builder->states.items[index];
        if (state.next)
            continue;
        Node *next = as_float(builder, column_term(builder, state.column, state.access));
        builder->states.items[index].next = next;
    }
}

static Node *initial_state(Builder *builder, int index) {
    Graph *graph = builder->graph;
    const State *state = &builder->states.items[index];
    const Shape whole = loop_shape(builder), shape = SHAPE(whole.dim[1], whole.dim[2]);
    Node *previous = builder->request->previous, *initial = builder->columns[state->column].initial;
    if (!initial)
        return ir_full(graph, F32, shape, 0);
    if (previous)
        initial =
            ir_slice(graph, ir_result(graph, previous, index), 0, previous->shape.dim[0] - 1, 1, 1);
    else
        initial = ir_view(graph, as_float(builder, initial), builder->frame, state->access->row);
    return ir_reshape(graph, initial, shape);
}

/* `expression` with each param's final number. `done` is by id. */
static Node *renumbered(Graph *graph, Node *expression, const int *numbers, Node **done) {
    if (expression->kind == NODE_PARAM)
        return ir_param(graph, numbers[expression->index]);
    if (!done[expression->id]) {
        Node *args[3];
        for (int i = 0; i < expression->arg_count; i++)
            args[i] = renumbered(graph, expression->args[i], numbers, done);
        done[expression->id] = ir_with_args(graph, expression, args);
    }
    return done[expression->id];
}

static Node *assemble_loop(Builder *builder) {
    Graph *graph = builder->graph;
    Cell cell = {.states = builder->states.count, .feeds = builder->feeds.count};
    Node *args[MOST_PARAMS];
    int numbers[MOST_PARAMS] = {0};
    for (int i = 0; i < cell.states; i++)
        args[numbers[i] = i] = initial_state(builder, i);
    for (int i = 0; i < cell.feeds; i++)
        args[numbers[FIRST_FEED + i] = cell.states + i] = builder->feeds.items[i];
    /* A gate moves up beside the first with its operand, which needs only gates before that one. */
    const Gate *gates = builder->gates.items;
    for (int first = 0; first < builder->gates.count; first++) {
        for (int i = first; i < builder->gates.count; i++) {
            if (numbers[FIRST_GATE + i] || gates[i].operand != gates[first].operand)
                continue;
            args[numbers[FIRST_GATE + i] = cell.states + cell.feeds + cell.gates] = gates[i].weight;
            cell.operand[cell.gates++] = gates[i].operand;
        }
    }
    Node **done = NEW_ARRAY(builder->arena, Node *, graph->nodes.count);
    for (int i = 0; i < cell.gates; i++)
        cell.operand[i] = renumbered(graph, cell.operand[i], numbers, done);
    for (int i = 0; i < cell.states; i++)
        cell.next[i] = renumbered(graph, builder->states.items[i].next, numbers, done);
    return ir_loop(graph, loop_shape(builder), &cell, args);
}

/* Sets the frame from the last column, and returns the access to that. */
static Access *choose_frame(Builder *builder, const Node *state) {
    const int width_axis = builder->request->width_axis;
    Access *access = NEW(builder->arena, Access);
    for (int axis = 0; axis < state->shape.rank; axis++) {
        if (axis == width_axis || state->shape.dim[axis] == 1)
            continue;
        access->row[axis].step[builder->frame.rank] = 1;
        shape_append(&builder->frame, state->shape.dim[axis]);
    }
    builder->j = builder->frame.rank;
    shape_append(&builder->frame, state->shape.rank ? state->shape.dim[width_axis] : 1);
    access->row[width_axis].step[builder->j] = width_of(builder) > 1;
    return access;
}

RolledLoop roll_steps(Graph *graph, Arena *arena, const LoopRequest *request) {
    const int count = request->recurrence->column_count;
    Builder *builder = &(Builder){graph, arena, request, request->recurrence->columns,
                                  NEW_ARRAY(arena, ColumnFacts, count)};
    const Access *whole = choose_frame(builder, builder->columns[count - 1].model);
    for (int column = 0; column < count; column++)
        hoist_addends(builder, column);
    state_term(builder, count - 1, whole);
    define_new_states(builder);
    for (int column = count - 1; column >= 0; column--)
        if (request->wanted[column])
            keep_column(builder, column);
    define_new_states(builder);

    RolledLoop rolled = {assemble_loop(builder), NEW_ARRAY(arena, Node *, count)};
    for (int index = 0; index < builder->states.count; index++) {
        const State *state = &builder->states.items[index];
        const Node *model = builder->columns[state->column].model;
        Access inverse;
        if (!invert_access(builder, model, state->access, &inverse))
            continue;
        Node *result = ir_cast(graph, ir_result(graph, rolled.loop, index), model->dtype);
        result = ir_reshape(graph, result, stacked_shape(builder->frame, request->steps));
        rolled.stacks[state->column] = stack_view(graph, result, model->shape, inverse.row);
    }
    return rolled;
}
