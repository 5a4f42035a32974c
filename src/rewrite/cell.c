/* A cell describes one element [b, j] of each state. It is found by asking for that element of the
 * recurrence's last column, and following the question back through views, concats and maps until
 * it reaches an earlier step (a state), a contraction (gates) or an outside value (a feed).
 *
 * The frame is the shape that b and j range over, with j last. An Access gives the element of a
 * column that is asked for, as a function of the position in the frame: the third quarter of an
 * LSTM's [batch, 4 * width] product is {b, 2 * width + j}. A value that is narrower than the
 * frame takes its first columns, and the rest are zeroed on their way into a product. */
#include "rewrite/cell.h"

#include "base/failure.h"
#include "base/integers.h"
#include "ir/view.h"
#include "rewrite/steps.h"

#include <string.h>

typedef struct Access {
    Affine row[MAX_RANK];
    int64_t width; /* How many values of j it is asked for. */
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

/* An element of a column as it was `lag` steps ago. */
typedef struct State {
    int column, lag;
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
    double useful_weights;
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

/* With no product every element is independent, so rows too short for vectors become one row. */
static Shape loop_shape(const Builder *builder) {
    enum { SHORT_ROW = 32 };
    const int64_t elements = shape_elements(&builder->frame);
    const bool merges = !builder->request->has_product && width_of(builder) < SHORT_ROW;
    const int64_t width = merges ? elements : width_of(builder);
    return SHAPE(builder->request->steps, elements / width, width);
}

static Shape frame_of(const Builder *builder, const Access *access) {
    Shape frame = builder->frame;
    frame.dim[builder->j] = access->width;
    return frame;
}

static Access *new_access(Builder *builder, int64_t width) {
    Access *access = NEW(builder->arena, Access);
    access->width = width;
    return access;
}

static Node *padded_to(Graph *graph, Node *node, Shape shape) {
    const Affine index[] = {{0, {1}}, {0, {0, 1}}, {0, {0, 0, 1}}};
    return ir_padded_view(graph, node, shape, index, (Scalar){0});
}

/* `node` as a `shape` that ends in the loop's width, where its own last axis may be shorter. */
static Node *fitted(Builder *builder, Node *node, Shape shape) {
    Shape narrow = shape;
    narrow.dim[shape.rank - 1] =
        node_elements(node) / axes_extent(axes_range(0, shape.rank - 1), &shape);
    return padded_to(builder->graph, ir_reshape(builder->graph, node, narrow), shape);
}

static bool same_access(const Access *a, const Access *b) {
    return !memcmp(a, b, sizeof *a);
}

static bool lies_within(const Builder *builder, const Access *access, int row, int64_t extent) {
    const Shape frame = frame_of(builder, access);
    const Interval range = affine_range(&access->row[row], &frame);
    return range.low >= 0 && range.high < extent;
}

static Access *access_through_view(Builder *builder, const Node *view, const Access *access) {
    demand(!view->padded, "a step pads or shifts its state");
    Access *inner = new_access(builder, access->width);
    for (int row = 0; row < view->args[0]->shape.rank; row++)
        inner->row[row] = affine_compose(&view->view[row], view->shape.rank, access->row);
    return inner;
}

/* Splits the row-major position into digits, which is right if none of them ever carries. */
static Access *access_through_reshape(Builder *builder, const Node *reshape, const Access *access) {
    const Shape *source = &reshape->args[0]->shape;
    const Affine outer = row_major(&reshape->shape), places = row_major(source);
    Affine rest = affine_compose(&outer, reshape->shape.rank, access->row);
    Access *inner = new_access(builder, access->width);
    for (int row = 0; row < source->rank; row++) {
        inner->row[row].offset = rest.offset / places.step[row];
        rest.offset %= places.step[row];
        for (int axis = 0; axis < builder->frame.rank; axis++) {
            inner->row[row].step[axis] = rest.step[axis] / places.step[row];
            rest.step[axis] %= places.step[row];
        }
        demand(lies_within(builder, inner, row, source->dim[row]), "a step reshapes its state");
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

static Node *feed_param(Builder *builder, Node *values, DType dtype) {
    Node *feed = fitted(builder, values, loop_shape(builder));
    int index = 0;
    while (index < builder->feeds.count && builder->feeds.items[index] != feed)
        index++;
    demand(index < MAX_FEEDS, "a step reads too many outside values");
    if (index == builder->feeds.count)
        PUSH(builder->arena, builder->feeds, feed);
    return param_as(builder, FIRST_FEED + index, dtype);
}

static Node *feed_term(Builder *builder, Node *stack, const Access *access) {
    Graph *graph = builder->graph;
    if (stack->kind == NODE_CONST)
        return ir_const(graph, stack->dtype, (Shape){0}, stack->value);
    Node *values =
        stack_view(graph, as_float(builder, stack), frame_of(builder, access), access->row);
    return feed_param(builder, values, stack->dtype);
}

/* `term` in its first `length` columns and then 0, even where the padding has made it NaN. */
static Node *zeroed_past(Builder *builder, Node *term, int64_t length) {
    Graph *graph = builder->graph;
    Shape shape = loop_shape(builder);
    if (length == shape.dim[2])
        return term;
    shape.dim[2] = length;
    Node *inside = feed_param(builder, ir_full(graph, F32, shape, 1), BOOL);
    return ir_ternary(graph, OP_WHERE, inside, term, ir_full(graph, F32, (Shape){0}, 0));
}

static Node *state_term(Builder *builder, int column, int lag, const Access *access) {
    int index = 0;
    for (const State *state = builder->states.items; index < builder->states.count;
         index++, state++)
        if (state->column == column && state->lag == lag && same_access(state->access, access))
            break;
    demand(index < MAX_STATES, "it has too many states, or a step moves their elements about");
    if (index == builder->states.count)
        PUSH(builder->arena, builder->states, (State){column, lag, access, NULL});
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
    return source.lag ? state_term(builder, source.column, source.lag, access)
                      : column_term(builder, source.column, access);
}

/* An argument of a sum of products, less what the sum has hoisted. NULL if that is all of it. */
static Node *addend_term(Builder *builder, int column, int argument, const Access *access) {
    const Source source = builder->columns[column].sources[argument];
    if (source.column == OUTSIDE)
        return NULL;
    return source.lag ? state_term(builder, source.column, source.lag, access)
                      : state_dependent_term(builder, source.column, access);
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

/* The part of a contraction's sum that one gate holds, from k = `start`. Argument `moving` depends
 * on the state. */
static Node *block_term(Builder *builder, int column, int moving, const Access *access,
                        int64_t start) {
    Graph *graph = builder->graph;
    const Node *model = builder->columns[column].model;
    Node *weights = model->args[1 - moving];
    const int j = builder->j, k = model->shape.rank;
    const int64_t width = width_of(builder), length = min_of(weights->shape.dim[k] - start, width);
    Access *operand = new_access(builder, length);
    Affine weight[MAX_RANK] = {0};
    for (int axis = 0; axis < k; axis++) {
        const Affine *row = &access->row[axis];
        bool along_batch = false;
        for (int b = 0; b < j; b++)
            along_batch |= row->step[b] != 0;
        demand(!along_batch || !node_varies_along(weights, axis),
               "its weights differ across the batch");
        demand(!row->step[j] || !node_varies_along(model->args[moving], axis),
               "a product mixes the rows of the batch");
        operand->row[axis] = *row;
        operand->row[axis].step[j] = 0;
        weight[axis] = (Affine){row->offset, {0, row->step[j]}};
    }
    operand->row[k].offset = start;
    operand->row[k].step[j] = length > 1;
    weight[k] = (Affine){start, {1}};

    Node *term = argument_term(builder, column, moving, operand);
    Node *block = ir_view(graph, weights, SHAPE(length, access->width), weight);
    builder->useful_weights += (double)node_elements(block);
    Gate gate = {zeroed_past(builder, term, length), padded_to(graph, block, SHAPE(width, width))};
    if (model->tf32)
        gate = (Gate){ir_unary(graph, OP_ROUND_TF32, gate.operand),
                      ir_unary(graph, OP_ROUND_TF32, gate.weight)};
    return gate_term(builder, gate);
}

static Node *product_term(Builder *builder, int column, const Access *access) {
    const Column *contraction = &builder->columns[column];
    const Node *model = contraction->model;
    const int moving = contraction->sources[CONTRACT_A].column == OUTSIDE;
    demand(model->arg_count == 2 && contraction->sources[1 - moving].column == OUTSIDE,
           "both factors of a product depend on the state");
    demand(model->axes == 1, "a step convolves its state");
    demand(model->dtype == F32, "its products are not float32");
    const int64_t length = model->args[moving]->shape.dim[model->shape.rank];
    Node *sum = NULL;
    for (int64_t start = 0; start < length; start += width_of(builder))
        sum = sum_of(builder->graph, sum, block_term(builder, column, moving, access, start));
    return sum;
}

static Node *concat_term(Builder *builder, int column, const Access *access) {
    const Node *concat = builder->columns[column].model;
    Access *inner = arena_copy(builder->arena, access, sizeof *access);
    for (int part = 0; part < concat->arg_count; part++) {
        const int64_t extent = concat->args[part]->shape.dim[concat->axis];
        if (lies_within(builder, inner, concat->axis, extent))
            return argument_term(builder, column, part, inner);
        inner->row[concat->axis].offset -= extent;
    }
    fail(BALUN_UNSUPPORTED, "a step joins its state from pieces");
}

static Node *map_term(Builder *builder, int column, const Access *access) {
    Node *args[3] = {0};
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
    default: fail(BALUN_UNSUPPORTED, "a step reduces, scans or gathers its state");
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
    facts->sums_products = model->kind == NODE_CONTRACT;
    const bool adds = model->kind == NODE_MAP && model->op == OP_ADD;
    if (!adds && model->kind != NODE_VIEW && model->kind != NODE_RESHAPE)
        return;
    for (int i = 0; i < model->arg_count; i++)
        if (sources[i].column != OUTSIDE && !sources[i].lag)
            facts->sums_products |= builder->facts[sources[i].column].sums_products;
    for (int i = 0; facts->sums_products && i < model->arg_count; i++) {
        Node *addend = sources[i].column == OUTSIDE ? outside_stack(builder, column, i)
                       : sources[i].lag             ? NULL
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
    const Shape frame = frame_of(builder, access);
    *inverse = (Access){0};
    int64_t covered = 1;
    for (int row = 0; row < node->shape.rank; row++) {
        for (int axis = 0; axis < builder->frame.rank; axis++) {
            if (!access->row[row].step[axis])
                continue;
            if (access->row[row].step[axis] != 1 || frame.dim[axis] != node->shape.dim[row])
                return false;
            for (int other = 0; other < row; other++)
                if (access->row[other].step[axis])
                    return false;
            inverse->row[axis].step[row] = 1;
            covered *= node->shape.dim[row];
        }
    }
    return covered == node_elements(node) && covered == shape_elements(&frame);
}

/* Makes a state of a wanted column that is none, if it has a state's shape and there is room. */
static void keep_column(Builder *builder, int column) {
    Access inverse;
    for (const Term *term = builder->facts[column].terms; term; term = term->next) {
        if (builder->states.count == MAX_STATES ||
            !invert_access(builder, builder->columns[column].model, term->access, &inverse))
            continue;
        state_term(builder, column, 1, term->access);
        return;
    }
}

static void define_new_states(Builder *builder) {
    for (int index = 0; index < builder->states.count; index++) {
        const State state = builder->states.items[index];
        if (state.next)
            continue;
        Node *next = state.lag > 1 ? state_term(builder, state.column, state.lag - 1, state.access)
                                   : column_term(builder, state.column, state.access);
        builder->states.items[index].next = as_float(builder, next);
    }
}

static Node *initial_state(Builder *builder, int index) {
    Graph *graph = builder->graph;
    const State *state = &builder->states.items[index];
    const Shape whole = loop_shape(builder), shape = SHAPE(whole.dim[1], whole.dim[2]);
    Node *previous = builder->request->previous;
    Node *initial = builder->columns[state->column].initial[state->lag - 1];
    if (!initial)
        return ir_full(graph, F32, shape, 0);
    if (previous)
        initial =
            ir_slice(graph, ir_result(graph, previous, index), 0, previous->shape.dim[0] - 1, 1, 1);
    else
        initial = ir_view(graph, as_float(builder, initial), frame_of(builder, state->access),
                          state->access->row);
    return fitted(builder, initial, shape);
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
    Access *access = new_access(builder, state->shape.rank ? state->shape.dim[width_axis] : 1);
    for (int axis = 0; axis < state->shape.rank; axis++) {
        if (axis == width_axis || state->shape.dim[axis] == 1)
            continue;
        access->row[axis].step[builder->frame.rank] = 1;
        shape_append(&builder->frame, state->shape.dim[axis]);
    }
    builder->j = builder->frame.rank;
    shape_append(&builder->frame, builder->request->width);
    access->row[width_axis].step[builder->j] = access->width > 1;
    return access;
}

RolledLoop roll_steps(Graph *graph, Arena *arena, const LoopRequest *request) {
    const int count = request->recurrence->column_count;
    Builder *builder = &(Builder){graph, arena, request, request->recurrence->columns,
                                  NEW_ARRAY(arena, ColumnFacts, count)};
    const Access *whole = choose_frame(builder, builder->columns[count - 1].model);
    for (int column = 0; column < count; column++)
        hoist_addends(builder, column);
    state_term(builder, count - 1, 1, whole);
    define_new_states(builder);
    for (int column = count - 1; column >= 0; column--)
        if (request->wanted[column])
            keep_column(builder, column);
    define_new_states(builder);

    RolledLoop rolled = {assemble_loop(builder), NEW_ARRAY(arena, Node *, count),
                         builder->useful_weights};
    for (int index = 0; index < builder->states.count; index++) {
        const State *state = &builder->states.items[index];
        const Node *model = builder->columns[state->column].model;
        Access inverse;
        if (state->lag > 1 || !invert_access(builder, model, state->access, &inverse))
            continue;
        Node *result = ir_cast(graph, ir_result(graph, rolled.loop, index), model->dtype);
        result = ir_reshape(graph, result, stacked_shape(builder->frame, request->steps));
        rolled.stacks[state->column] = stack_view(graph, result, model->shape, inverse.row);
    }
    return rolled;
}
