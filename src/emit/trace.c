#include "emit/trace.h"

#include "base/integers.h"
#include "ir/view.h"

#include <string.h>

typedef struct Evaluated {
    const Node *node;
    const Bound *bound;
    Point point;
    const Value *value;
} Evaluated;

static const Value *evaluate(Trace *trace, const Node *node, const Point *point,
                             const Bound *bound);

static bool moves_with_lanes(const Index *index) {
    return !index_is_regular(index) || index_lane_step(index);
}

static bool differs_by_lane(const Value *value) {
    bool differs = value->kind == VALUE_ARGUMENT || value->kind == VALUE_PARAM ||
                   (value->access && moves_with_lanes(value->access->index));
    for (const Bound *bound = value->bound; bound; bound = bound->within)
        differs |= moves_with_lanes(bound->index);
    for (int i = 0; i < COUNT_OF(value->args) && value->args[i]; i++)
        differs |= value->args[i]->differs_by_lane;
    return differs;
}

static const Value *add_value(Trace *trace, Value value) {
    value.differs_by_lane = differs_by_lane(&value);
    value.number = trace->values.count;
    Value *copy = arena_copy(trace->indexer.arena, &value, sizeof value);
    PUSH(trace->indexer.arena, trace->values, copy);
    return copy;
}

static const Value *constant(Trace *trace, DType dtype, Scalar scalar) {
    return add_value(trace, (Value){.kind = VALUE_CONSTANT, .dtype = dtype, .constant = scalar});
}

static const Value *known_value(Trace *trace, DType dtype, int position) {
    return add_value(trace, (Value){.kind = VALUE_KNOWN, .dtype = dtype, .position = position});
}

static const Value *operation(Trace *trace, Op op, DType dtype, const Value *const *args) {
    Value value = {.kind = VALUE_OP, .dtype = dtype, .op = op};
    for (int i = 0; i < op_info(op)->arity; i++)
        value.args[i] = args[i];
    return add_value(trace, value);
}

static const Value *choose(Trace *trace, const Bound *bound, const Value *inside,
                           const Value *outside) {
    const Value *in_bound =
        add_value(trace, (Value){.kind = VALUE_IN_BOUND, .dtype = BOOL, .bound = bound});
    return operation(trace, OP_WHERE, inside->dtype, (const Value *[]){in_bound, inside, outside});
}

static const Access *add_access(Trace *trace, Access access) {
    access.number = trace->accesses.count;
    access.stage = trace->picks.count;
    const Access *copy = arena_copy(trace->indexer.arena, &access, sizeof access);
    PUSH(trace->indexer.arena, trace->accesses, copy);
    return copy;
}

static const Value *load(Trace *trace, const Node *node, const Place *place, const Index *index,
                         const Bound *bound) {
    const Access *access =
        add_access(trace, (Access){.node = node, .place = place, .index = index, .bound = bound});
    return add_value(trace, (Value){.kind = VALUE_LOADED, .dtype = node->dtype, .access = access});
}

static const Bound *add_bound(Trace *trace, const Bound *within, const Index *index,
                              int64_t extent) {
    for (int i = 0; i < trace->bounds.count; i++) {
        const Bound *known = trace->bounds.items[i];
        if (known->within == within && known->index == index && known->extent == extent)
            return known;
    }
    const Bound bound = {trace->bounds.count, within, index, extent, trace->picks.count};
    const Bound *copy = arena_copy(trace->indexer.arena, &bound, sizeof bound);
    PUSH(trace->indexer.arena, trace->bounds, copy);
    return copy;
}

/* Narrows *bound to 0 <= index < extent. False if no lane can be left. */
static bool narrow(Trace *trace, const Bound **bound, const Index *index, int64_t extent) {
    const Interval range = index_range(index);
    if (range.high < 0 || range.low >= extent)
        return false;
    if (range.low < 0 || range.high >= extent)
        *bound = add_bound(trace, *bound, index, extent);
    return true;
}

static Point origin(Trace *trace, const Shape *shape) {
    Point point = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        point.at[axis] = index_constant(&trace->indexer, 0);
    return point;
}

static Point reshaped(Trace *trace, const Point *point, const Shape *from, const Shape *to) {
    Point result = origin(trace, to);
    Axes from_run, to_run;
    int from_axis = 0, to_axis = 0;
    while (next_reshape_run(from, &from_axis, &from_run, to, &to_axis, &to_run))
        index_split(&trace->indexer, index_joined(&trace->indexer, point, from, from_run), to,
                    to_run, &result);
    return result;
}

static bool is_zero_outside(const Trace *trace, const Value *value, const Bound *bound) {
    if (!trace->loads_zeros || value->kind != VALUE_LOADED || value->access->bound != bound)
        return false;
    /* A load with stride 0 fills all lanes if any is live. */
    for (; bound && index_lane_step(value->access->index) == 0; bound = bound->within)
        if (!index_is_regular(bound->index) || index_lane_step(bound->index))
            return false;
    return true;
}

static const Value *compute_view(Trace *trace, const Node *view, const Point *point,
                                 const Bound *bound) {
    const Node *source = view->args[0];
    const Bound *inside = bound;
    Point inner = {0};
    for (int row = 0; row < source->shape.rank; row++) {
        const int64_t extent = source->shape.dim[row];
        const Interval reach = affine_range(&view->view[row], &view->shape);
        inner.at[row] = index_affine(&trace->indexer, &view->view[row], point, view->shape.rank);
        if ((reach.low < 0 || reach.high >= extent) &&
            !narrow(trace, &inside, inner.at[row], extent))
            return constant(trace, view->dtype, view->value);
    }
    const Value *value = evaluate(trace, source, &inner, inside);
    if (inside == bound || (view->value.integer == 0 && is_zero_outside(trace, value, inside)))
        return value;
    return choose(trace, inside, value, constant(trace, view->dtype, view->value));
}

static const Value *compute_concat(Trace *trace, const Node *concat, const Point *point,
                                   const Bound *bound) {
    const Value *value = NULL;
    int64_t start = 0;
    for (int i = 0; i < concat->arg_count; i++) {
        const int64_t length = concat->args[i]->shape.dim[concat->axis];
        const Bound *inside = bound;
        Point inner = *point;
        inner.at[concat->axis] = index_scaled(&trace->indexer, point->at[concat->axis], 1, -start);
        if (narrow(trace, &inside, inner.at[concat->axis], length)) {
            const Value *part = evaluate(trace, concat->args[i], &inner, inside);
            value = value && inside != bound ? choose(trace, inside, part, value) : part;
        }
        start += length;
    }
    return value ? value : constant(trace, concat->dtype, (Scalar){0});
}

static const Index *picked(Trace *trace, const Value *value, const Bound *bound, int64_t extent) {
    for (int i = 0; i < trace->picks.count; i++) {
        const Pick *known = &trace->picks.items[i];
        if (known->value == value && known->bound == bound && known->extent == extent)
            return known->index;
    }
    const Index *index = index_pick(&trace->indexer, extent, value->differs_by_lane);
    PUSH(trace->indexer.arena, trace->picks, (Pick){value, bound, extent, index});
    return index;
}

static const Value *compute_gather(Trace *trace, const Node *gather, const Point *point,
                                   const Bound *bound) {
    Point inner = *point;
    for (int i = 0, axis = gather->shape.rank; i < gather->axes; i++, axis++)
        inner.at[axis] = picked(trace, evaluate(trace, gather->args[1 + i], point, bound), bound,
                                gather->args[0]->shape.dim[axis]);
    return evaluate(trace, gather->args[0], &inner, bound);
}

static const Value *compute_short_reduce(Trace *trace, const Node *reduce, const Point *point,
                                         const Bound *bound) {
    static const Op on_numbers[] = {[REDUCE_SUM] = OP_ADD,
                                    [REDUCE_PRODUCT] = OP_MUL,
                                    [REDUCE_MAX] = OP_MAX,
                                    [REDUCE_MIN] = OP_MIN};
    REQUIRE(!node_is_tuple(reduce));
    const Op on_bool = reduce->reducer == REDUCE_MAX ? OP_OR : OP_AND;
    const Op op = reduce->dtype == BOOL ? on_bool : on_numbers[reduce->reducer];
    const Shape *shape = &reduce->args[0]->shape;
    const Axes reduced = axes_range(reduce->shape.rank, shape->rank);
    /* A sum starts from +0, so that one of negative zeros is positive, as eager's is. */
    const Value *total =
        reduce->reducer == REDUCE_SUM ? constant(trace, reduce->dtype, (Scalar){0}) : NULL;
    for (int64_t i = 0; i < axes_extent(reduced, shape); i++) {
        Point inner = *point;
        index_split(&trace->indexer, index_constant(&trace->indexer, i), shape, reduced, &inner);
        const Value *term = evaluate(trace, reduce->args[0], &inner, bound);
        total = total ? operation(trace, op, reduce->dtype, (const Value *[]){total, term}) : term;
    }
    return total;
}

/* A node's value from its arguments, whether or not it has a place. */
static const Value *compute(Trace *trace, const Node *node, const Point *point,
                            const Bound *bound) {
    switch (node->kind) {
    case NODE_CONST: return constant(trace, node->dtype, node->value);
    case NODE_IOTA: return load(trace, node, NULL, point->at[0], bound);
    case NODE_VIEW: return compute_view(trace, node, point, bound);
    case NODE_CONCAT: return compute_concat(trace, node, point, bound);
    case NODE_GATHER: return compute_gather(trace, node, point, bound);
    case NODE_REDUCE: return compute_short_reduce(trace, node, point, bound);
    case NODE_PARAM:
        return add_value(trace,
                         (Value){.kind = VALUE_PARAM, .dtype = F32, .position = node->index});
    case NODE_RESHAPE: {
        const Point inner = reshaped(trace, point, &node->shape, &node->args[0]->shape);
        return evaluate(trace, node->args[0], &inner, bound);
    }
    default: break;
    }
    REQUIRE(node->kind == NODE_MAP);
    const Value *args[3] = {0};
    for (int i = 0; i < node->arg_count; i++)
        args[i] = evaluate(trace, node->args[i], point, bound);
    return operation(trace, node->op, node->dtype, args);
}

static const Value *remember(Trace *trace, Evaluated evaluated) {
    PUSH(trace->indexer.arena, trace->evaluated,
         arena_copy(trace->indexer.arena, &evaluated, sizeof evaluated));
    return evaluated.value;
}

static const Index *address(Trace *trace, const Node *node, const Place *place,
                            const Point *point) {
    Affine layout = place->layout;
    for (int axis = 0; axis < node->shape.rank; axis++)
        if (node->shape.dim[axis] == 1)
            layout.step[axis] = 0;
    return index_affine(&trace->indexer, &layout, point, node->shape.rank);
}

static void add_store(Trace *trace, const Store *store, const Evaluated *element) {
    add_access(trace, (Access){.node = store->node,
                               .place = &store->place,
                               .index = address(trace, store->node, &store->place, &element->point),
                               .bound = element->bound,
                               .stored = element->value});
}

static const Value *evaluate(Trace *trace, const Node *node, const Point *point,
                             const Bound *bound) {
    for (int i = trace->evaluated.count - 1; i >= 0; i--) {
        const Evaluated *known = trace->evaluated.items[i];
        if (known->node == node && known->bound == bound &&
            !memcmp(&known->point, point, (size_t)node->shape.rank * sizeof(Index *)))
            return known->value;
    }
    for (int i = 0; trace->passes && i < trace->passes->known.count; i++)
        if (trace->passes->known.items[i] == node)
            return known_value(trace, node->dtype, i);
    const Kernel *lead = trace->passes ? trace->passes->lead : NULL;
    const bool leads = lead && node == lead->stores.items[0].node;
    const Place *place = leads ? NULL : plan_place(trace->plan, node);
    const Value *value = place ? load(trace, node, place, address(trace, node, place, point), bound)
                               : compute(trace, node, point, bound);
    if (leads && trace->stores_lead)
        add_store(trace, lead->stores.items, &(Evaluated){node, NULL, *point, value});
    return remember(trace, (Evaluated){node, bound, *point, value});
}

static Trace *start_trace(Arena *arena, const Plan *plan, const Shape *shape, const Frame *frame) {
    Trace *trace = NEW(arena, Trace);
    Point *point = &trace->point;
    trace->plan = plan;
    trace->indexer = (Indexer){.arena = arena, .lanes = frame->lanes, .aligned = !frame->unaligned};
    trace->lane_extent = axes_extent(frame->coordinate[frame->along].axes, shape);
    trace->loads_zeros = frame->loads_zeros;
    trace->constants_vary = plan->graph && plan->graph->sizes_vary; /* A cell has no graph. */
    *point = origin(trace, shape);
    for (int i = 0; i <= MAX_RANK && frame->coordinate[i].name; i++) {
        const Coordinate *coordinate = &frame->coordinate[i];
        const Index *position =
            index_coordinate(&trace->indexer, coordinate->name, i,
                             axes_extent(coordinate->axes, shape), i == frame->along);
        index_split(&trace->indexer, position, shape, coordinate->axes, point);
    }
    return trace;
}

Trace *trace_load(Arena *arena, const Plan *plan, const Node *node, const Frame *frame) {
    Trace *trace = start_trace(arena, plan, &node->shape, frame);
    trace->result = evaluate(trace, node, &trace->point, NULL);
    return trace;
}

const Value *trace_scalar(Trace *trace, const Node *node) {
    return evaluate(trace, node, &(Point){0}, NULL);
}

/* Where a crop has the element that its argument has at `inner`, narrowing *bound to where it has
 * it at all. Each of the argument's indices is a number whose digits are the view's, from the
 * largest step down. */
static Point inverted(Trace *trace, const Node *view, const Point *inner, const Bound **bound) {
    Point point = origin(trace, &view->shape);
    for (int row = 0; row < view->args[0]->shape.rank; row++) {
        const int64_t *step = view->view[row].step;
        Axes digits = {0};
        for (int axis = 0; axis < view->shape.rank; axis++) {
            if (!step[axis])
                continue;
            int at = digits.count++;
            for (; at && magnitude(step[digits.axis[at - 1]]) < magnitude(step[axis]); at--)
                digits.axis[at] = digits.axis[at - 1];
            digits.axis[at] = axis;
        }
        const Interval kept = affine_range(&view->view[row], &view->shape);
        const int64_t extent = kept.high - kept.low + 1;
        const Index *number = index_scaled(&trace->indexer, inner->at[row], 1, -kept.low);
        if (extent < view->args[0]->shape.dim[row] && !narrow(trace, bound, number, extent))
            *bound = add_bound(trace, *bound, number, extent); /* It leaves no lane. */
        index_split(&trace->indexer, number, &view->shape, digits, &point);
        for (int axis = 0; axis < view->shape.rank; axis++)
            if (step[axis] < 0)
                point.at[axis] =
                    index_scaled(&trace->indexer, point.at[axis], -1, view->shape.dim[axis] - 1);
    }
    return point;
}

static const Evaluated *find_member(const Evaluated *members, int count, const Node *node) {
    for (int i = count - 1; i >= 0; i--)
        if (members[i].node == node)
            return &members[i];
    return NULL;
}

static const Value *argument(Trace *trace, DType dtype, int position) {
    return add_value(trace, (Value){.kind = VALUE_ARGUMENT, .dtype = dtype, .position = position});
}

static Evaluated placed_in(Trace *trace, const Node *concat, int part, Evaluated member) {
    const Index **at = &member.point.at[concat->axis];
    for (int i = 0; i < part; i++)
        *at = index_scaled(&trace->indexer, *at, 1, concat->args[i]->shape.dim[concat->axis]);
    member.node = concat;
    return member;
}

/* Follows the root's element one node further into the epilogue. */
static Evaluated follow(Trace *trace, const Evaluated *members, int count, const Node *node) {
    const Evaluated *from = NULL;
    for (int i = 0; !from && i < node->arg_count; i++)
        from = find_member(members, count, node->args[i]);
    REQUIRE(from);
    Evaluated next = {node, from->bound, from->point, from->value};
    if (node->kind == NODE_RESULT) {
        next.value = argument(trace, node->dtype, node->index);
    } else if (node->kind == NODE_VIEW) {
        next.point = inverted(trace, node, &from->point, &next.bound);
    } else if (node->kind == NODE_RESHAPE) {
        next.point = reshaped(trace, &from->point, &from->node->shape, &node->shape);
    } else {
        const Value *args[3] = {0};
        for (int i = 0; i < node->arg_count; i++) {
            const Evaluated *member = find_member(members, count, node->args[i]);
            args[i] =
                member ? member->value : evaluate(trace, node->args[i], &next.point, next.bound);
        }
        next.value = operation(trace, node->op, node->dtype, args);
    }
    return next;
}

/* Adds the epilogue and stores for the root's element at `point`. Returns the epilogue's values. */
static const Evaluated *add_epilogue(Trace *trace, const Kernel *kernel, Point point,
                                     bool computes_root) {
    const Node *root = kernel->root;
    const int count = kernel->epilogue.count;
    Evaluated *members = NEW_ARRAY(trace->indexer.arena, Evaluated, count);
    members[0] = (Evaluated){.node = root, .point = point};
    if (computes_root)
        members[0].value = compute(trace, root, &point, NULL);
    else if (!node_is_tuple(root))
        members[0].value = argument(trace, root->dtype, 0);
    for (int i = 1; i < count; i++) {
        const Node *node = kernel->epilogue.items[i];
        members[i] = node->kind == NODE_CONCAT ? placed_in(trace, node, kernel->part, members[0])
                                               : follow(trace, members, i, node);
    }

    for (int i = 0; i < kernel->stores.count; i++) {
        const Store *store = &kernel->stores.items[i];
        const Evaluated *member = find_member(members, count, store->node);
        REQUIRE(member && member->value);
        add_store(trace, store, member);
    }
    return members;
}

/* Where the frame's element lies in what a pass goes over. */
static Point point_in_pass(Trace *trace, const RowPass *pass) {
    Shape ordered = {0};
    for (int i = 0; i < pass->order.count; i++)
        shape_append(&ordered, pass->digits.dim[pass->order.axis[i]]);
    const Point in_order = reshaped(trace, &trace->point, &trace->passes->root->shape, &ordered);
    Point digits = {0};
    for (int i = 0; i < pass->order.count; i++)
        digits.at[pass->order.axis[i]] = in_order.at[i];
    return reshaped(trace, &digits, &pass->digits, &pass_domain(pass->kernel)->shape);
}

static void add_pass(Trace *trace, const RowPass *pass) {
    const Point point = point_in_pass(trace, pass);
    if (pass->kernel->root->kind == NODE_REDUCE)
        trace->result = evaluate(trace, pass_domain(pass->kernel), &point, NULL);
    else
        add_epilogue(trace, pass->kernel, point, true);
}

/* For a kernel of passes, this is all that they do with one element. */
Trace *trace_store(Arena *arena, const Plan *plan, const Kernel *kernel, const Frame *frame) {
    Trace *trace = start_trace(arena, plan, &kernel->root->shape, frame);
    trace->stores_lead = kernel->stores_lead;
    if (kernel->family == FAMILY_PASSES)
        trace->passes = kernel;
    else
        add_epilogue(trace, kernel, trace->point, kernel->family == FAMILY_MAP);
    for (int i = 0; i < kernel->passes.count; i++)
        add_pass(trace, &kernel->passes.items[i]);
    return trace;
}

Trace *trace_sweep(Arena *arena, const Plan *plan, const Kernel *kernel, const RowPass *pass,
                   const Frame *frame, const Trace *before, bool centred) {
    Trace *trace = start_trace(arena, plan, &kernel->root->shape, frame);
    trace->passes = kernel;
    if (before && !before->picks.count) { /* Variables belong to stages, which picks end. */
        trace->indexer = before->indexer;
        trace->point = before->point;
    }
    trace->stores_lead = kernel->stores_lead && !before;
    add_pass(trace, pass);
    if (!centred)
        return trace;
    const Value *x = trace->result, *centre = known_value(trace, F32, CENTRE);
    if (pass->kernel->root->reducer == REDUCE_MOMENTS) {
        const Value *args[] = {x, known_value(trace, F32, ZOOM), centre};
        trace->result = operation(trace, OP_FMA, F32, args);
    } else {
        const Value *shifted = operation(trace, OP_SUB, F32, (const Value *[]){x, centre});
        trace->result = operation(trace, OP_EXP, F32, &shifted);
    }
    return trace;
}

Trace *trace_finish(Arena *arena, const Plan *plan, const Kernel *kernel, const RowPass *pass,
                    const Frame *frame) {
    Trace *trace = start_trace(arena, plan, &kernel->root->shape, frame);
    trace->passes = kernel;
    const Evaluated *members = add_epilogue(trace, pass->kernel, point_in_pass(trace, pass), false);
    for (int i = 0; i < kernel->known.count; i++) {
        const Evaluated *member =
            find_member(members, pass->kernel->epilogue.count, kernel->known.items[i]);
        if (member)
            PUSH(arena, trace->returns, (Return){.value = member->value, .known = i});
    }
    return trace;
}
