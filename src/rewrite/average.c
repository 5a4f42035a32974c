/* Averaging ahead of a contraction: pool(conv(x, w) + bias) becomes conv(pool(x), w) + bias, and
 * (x @ w).sum(1) becomes x @ w.sum(1).
 *
 * Legal where a float sum reaches contractions through linear steps alone: unpadded views,
 * reshapes, concats, other sums, additions, factors that are the same throughout a window, and the
 * rounding of a contraction of half-precision operands to their type. It is done where that saves
 * work and nothing else needs the values on the way. presum.c has the rule for the contraction
 * itself.
 *
 * A factor that is infinite makes a window of mixed signs NaN, but not its sum. So constant factors
 * must be finite, and other factors are checked at each call: if one is not, the sum is taken as it
 * was written. */
#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"
#include "rewrite/pass.h"
#include "rewrite/presum.h"
#include "rewrite/steps.h"

#include <math.h>

enum { MOST_TERMS = 16, LONGEST_PATH = 32 };

/* Tensor cores make a TF32 filter this much cheaper than one at full precision. */
static const double TF32_ADVANTAGE = 8, LEAST_SAVING = 1.5;

/* How a node comes from contractions by steps that may be linear. */
typedef struct Path {
    int length;  /* 0 if it does not. */
    bool shared; /* Whether something else needs a value on every such path. */
} Path;

typedef struct Averager {
    Pass pass;
    Path *paths; /* By id. */
} Averager;

/* One sum on its way down. Each function that follows returns windows' sums over `divisor`. */
typedef struct Descent {
    const Averager *averager;
    Graph *graph;
    const Node *sum;
    double divisor;
    const Node *rounding; /* The cast to a half type that it has passed, if any. */
    const Node *replaced[MOST_TERMS];
    int terms;
    double products; /* Of the contractions that it replaces. */
    Effort effort;
    bool tf32, padded, has_factors, may_flip_zero;
    Node *unsafe;   /* Whether any contraction or factor is. */
    Node *fallback; /* If set, the condition under which `carrier` holds the sum as written. */
    Node *carrier;
} Descent;

static bool is_float_sum(const Node *node) {
    return node->kind == NODE_REDUCE && node->reducer == REDUCE_SUM && dtype_is_float(node->dtype);
}

static int linear_arguments(const Node *node) {
    if (!dtype_is_float(node->dtype))
        return 0;
    if (node->kind != NODE_MAP) {
        const bool linear = node->kind == NODE_VIEW || node->kind == NODE_RESHAPE ||
                            node->kind == NODE_CONCAT || is_float_sum(node);
        return linear ? node->arg_count : 0;
    }
    switch (node->op) {
    case OP_ADD:
    case OP_SUB:
    case OP_MUL:
    case OP_FMA: return node->arg_count;
    case OP_NEG:
    case OP_CAST:
    case OP_DIV: return 1;
    default: return 0;
    }
}

static Path path_of(const Averager *averager, const Node *node) {
    Path path = {node->kind == NODE_CONTRACT && dtype_is_float(node->dtype),
                 node->kind != NODE_CONTRACT};
    for (int i = 0; i < linear_arguments(node); i++) {
        const Path arg = averager->paths[node->args[i]->id];
        if (arg.length && arg.length < LONGEST_PATH)
            path = (Path){(int)max_of(path.length, arg.length + 1), path.shared && arg.shared};
    }
    path.shared |= averager->pass.uses[node->id] > 1;
    return path;
}

static bool leads_on(const Descent *descent, const Node *node) {
    const Path path = descent->averager->paths[node->id];
    return path.length && path.length < LONGEST_PATH && !path.shared;
}

static Node *version_of(const Descent *descent, const Node *node) {
    return descent->averager->pass.version[node->id];
}

static Node *descend(Descent *descent, const Node *node, const Windows *windows);

static Node *combined(const Descent *descent, Op op, Node *a, Node *b) {
    return a && b ? ir_binary(descent->graph, op, a, b) : NULL;
}

static Shape kept_shape(const Windows *windows) {
    Shape shape = windows->shape;
    shape.rank = windows->kept;
    return shape;
}

static Node *divided(const Descent *descent, Presum sum) {
    if (!sum.value)
        return NULL;
    const double ratio = sum.scale / descent->divisor; /* Whole numbers are exact. */
    return ratio == floor(ratio)
               ? scaled_by_number(descent->graph, OP_MUL, sum.value, ratio)
               : scaled_by_number(descent->graph, OP_DIV, sum.value, descent->divisor / sum.scale);
}

/* A node's new version in the sum's type. Casting behind its view keeps broadcasts in sight. */
static Node *as_term(const Descent *descent, const Node *node) {
    Node *term = version_of(descent, node);
    while (term->kind == NODE_MAP && term->op == OP_CAST && dtype_is_float(term->args[0]->dtype) &&
           dtype_size(term->args[0]->dtype) < dtype_size(term->dtype))
        term = term->args[0];
    if (term->kind != NODE_VIEW || term->padded)
        return ir_cast(descent->graph, term, descent->sum->dtype);
    Node *tensor = ir_cast(descent->graph, term->args[0], descent->sum->dtype);
    return ir_with_args(descent->graph, term, &tensor);
}

/* Makes `contraction` hold the whole sum as it was written, under the fallback's condition. */
static Node *carrying(Descent *descent, Node *contraction) {
    Graph *graph = descent->graph;
    Node *terms = version_of(descent, descent->sum->args[0]);
    Shape shape = contraction->shape;
    if (shape.rank + descent->sum->axes > MAX_RANK)
        return NULL;
    for (int axis = descent->sum->shape.rank; axis < terms->shape.rank; axis++)
        shape_append(&shape, terms->shape.dim[axis]);
    return descent->carrier = ir_guard_contract(
               graph, contraction, ir_reshape(graph, terms, shape),
               ir_full(graph, terms->dtype, shape, 1 / descent->divisor), descent->fallback);
}

static bool has_operands_of(const Node *contraction, DType dtype) {
    for (int i = 0; i < 2; i++) {
        const Node *tensor = viewed(contraction->args[i]);
        if (tensor->kind != NODE_MAP || tensor->op != OP_CAST || tensor->args[0]->dtype != dtype)
            return false;
    }
    return true;
}

static Node *at_contraction(Descent *descent, const Node *node, const Windows *windows) {
    if (descent->terms == MOST_TERMS || node->dtype != descent->sum->dtype ||
        (descent->rounding && !has_operands_of(node, descent->rounding->dtype)))
        return NULL;
    bool is_new = true;
    for (int i = 0; i < descent->terms; i++)
        is_new &= descent->replaced[i] != node;
    descent->replaced[descent->terms++] = node;
    descent->products += is_new ? (double)node_elements(node->args[0]) : 0;
    descent->tf32 |= node->tf32;
    Presum sum =
        presum_of_contraction(descent->graph, version_of(descent, node), windows, &descent->effort);
    if (!sum.value)
        return NULL;
    Node *const *args = sum.value->args;
    if (sum.value->arg_count > CONTRACT_UNSAFE)
        descent->unsafe = ir_either(descent->graph, descent->unsafe, args[CONTRACT_UNSAFE]);
    if (descent->fallback) {
        sum.value = ir_contract(descent->graph, args[0], args[1], node->axes, false);
        sum.value = descent->carrier ? sum.value : carrying(descent, sum.value);
    }
    return divided(descent, sum);
}

static Node *through_factor(Descent *descent, Op op, const Node *x, const Node *factor,
                            const Windows *windows) {
    Graph *graph = descent->graph;
    Node *value = same_throughout(graph, as_term(descent, factor), windows);
    if (!value)
        return NULL;
    if (value->kind == NODE_CONST) {
        if (!isfinite((float)(op == OP_DIV ? 1 / value->value.real : value->value.real)))
            return NULL;
    } else {
        Node *tensor = value->padded ? value : viewed(value);
        if (op == OP_DIV)
            tensor = ir_binary(graph, op, ir_full(graph, tensor->dtype, tensor->shape, 1), tensor);
        descent->unsafe = ir_either(graph, descent->unsafe, ir_any_non_finite(graph, tensor));
        descent->has_factors = true;
    }
    descent->may_flip_zero = true;
    return combined(descent, op, descend(descent, x, windows), value);
}

static Node *through_product(Descent *descent, const Node *product, const Windows *windows) {
    Node *const *args = product->args;
    const int factor = same_throughout(descent->graph, as_term(descent, args[1]), windows) != NULL;
    return through_factor(descent, OP_MUL, args[1 - factor], args[factor], windows);
}

static Node *through_cast(Descent *descent, const Node *cast, const Windows *windows) {
    const Node *before = descent->rounding;
    if (dtype_size(cast->dtype) < dtype_size(cast->args[0]->dtype)) {
        if (before && before->dtype != cast->dtype)
            return NULL;
        descent->rounding = cast;
    } else if (dtype_size(cast->dtype) == dtype_size(cast->args[0]->dtype)) {
        return NULL;
    }
    Node *sum = descend(descent, cast->args[0], windows);
    descent->rounding = before;
    return sum;
}

static Node *through_map(Descent *descent, const Node *map, const Windows *windows) {
    Node *const *args = map->args, *first;
    switch (map->op) {
    case OP_CAST: return through_cast(descent, map, windows);
    case OP_MUL: return through_product(descent, map, windows);
    case OP_DIV: return through_factor(descent, OP_DIV, args[0], args[1], windows);
    case OP_NEG:
        descent->may_flip_zero = true;
        first = descend(descent, args[0], windows);
        return first ? scaled_by_number(descent->graph, OP_MUL, first, -1) : NULL;
    case OP_FMA:
        first = through_product(descent, map, windows);
        return first ? combined(descent, OP_ADD, first, descend(descent, args[2], windows)) : NULL;
    default:
        first = descend(descent, args[0], windows);
        return first ? combined(descent, map->op, first, descend(descent, args[1], windows)) : NULL;
    }
}

/* Sums every `period`th position of a summed axis, from each start in turn. */
static Node *by_residues(Descent *descent, const Node *node, const Windows *windows, int axis,
                         int64_t period) {
    const int64_t extent = windows->shape.dim[axis], starts = min_of(period, extent);
    if (axis < windows->kept || starts > MOST_TERMS)
        return NULL;
    Node *total = NULL;
    for (int64_t start = 0; start < starts; start++) {
        Windows part = *windows;
        part.shape.dim[axis] = ceil_div(extent - start, period);
        for (int row = 0; row < node->shape.rank; row++) {
            part.index[row].offset += start * part.index[row].step[axis];
            part.index[row].step[axis] *= period;
        }
        Node *sum = descend(descent, node, &part);
        if (!sum)
            return NULL;
        total = total ? ir_binary(descent->graph, OP_ADD, total, sum) : sum;
    }
    return total;
}

/* Tries again with `axis` as two axes, the inner of extent `period`. */
static Node *with_split_axis(Descent *descent, const Node *node, const Windows *windows, int axis,
                             int64_t period) {
    const int64_t extent = windows->shape.dim[axis];
    if (extent == period || extent % period || windows->shape.rank == MAX_RANK)
        return by_residues(descent, node, windows, axis, period);
    Windows split = {.kept = windows->kept + (axis < windows->kept)};
    Affine old[MAX_RANK] = {0};
    for (int i = 0; i < windows->shape.rank; i++) {
        if (i == axis) {
            old[i].step[split.shape.rank] = period;
            shape_append(&split.shape, extent / period);
        }
        old[i].step[split.shape.rank] = 1;
        shape_append(&split.shape, i == axis ? period : windows->shape.dim[i]);
    }
    for (int row = 0; row < node->shape.rank; row++)
        split.index[row] = affine_compose(&windows->index[row], windows->shape.rank, old);
    Node *sum = descend(descent, node, &split);
    return sum ? ir_reshape(descent->graph, sum, kept_shape(windows)) : NULL;
}

/* Divides `number` by `base`, leaving the quotient in it. If the remainder is not affine, returns
 * the axis that moves it furthest, and otherwise -1. */
static int take_digit(Affine *number, int64_t base, const Shape *shape, Affine *digit) {
    int furthest = -1;
    int64_t reach = 0;
    *digit = (Affine){number->offset};
    for (int axis = 0; axis < shape->rank; axis++) {
        const int64_t step = shape->dim[axis] > 1 ? number->step[axis] : 0;
        digit->step[axis] = step % base ? step : 0;
        number->step[axis] = step % base ? 0 : step / base;
        if (magnitude(digit->step[axis]) * (shape->dim[axis] - 1) > reach)
            furthest = axis, reach = magnitude(step) * (shape->dim[axis] - 1);
    }
    number->offset = floor_div(affine_range(digit, shape).low, base);
    digit->offset -= number->offset * base;
    return affine_range(digit, shape).high < base ? -1 : furthest;
}

static Node *through_reshape(Descent *descent, const Node *node, const Windows *windows) {
    const Shape *source = &node->args[0]->shape;
    Windows inner = {windows->shape, windows->kept};
    Axes from, to;
    int from_axis = 0, to_axis = 0;
    while (next_reshape_run(source, &from_axis, &from, &node->shape, &to_axis, &to)) {
        Affine joined = {0};
        int64_t step = 1;
        for (int i = to.count - 1; i >= 0; step *= node->shape.dim[to.axis[i--]])
            joined.step[to.axis[i]] = step;
        Affine number = affine_compose(&joined, node->shape.rank, windows->index);
        for (int i = from.count - 1; i > 0; i--) {
            const int64_t base = source->dim[from.axis[i]];
            Affine *digit = &inner.index[from.axis[i]];
            const int axis = take_digit(&number, base, &windows->shape, digit);
            if (axis >= 0)
                return with_split_axis(
                    descent, node, windows, axis,
                    base / greatest_common_divisor(base, magnitude(digit->step[axis])));
        }
        inner.index[from.axis[0]] = number;
    }
    return descend(descent, node->args[0], &inner);
}

static Node *through_concat(Descent *descent, const Node *concat, const Windows *windows) {
    Windows inner = *windows;
    Affine *along = &inner.index[concat->axis];
    for (int i = 0; i < concat->arg_count; i++) {
        const Interval range = affine_range(along, &inner.shape);
        const int64_t length = concat->args[i]->shape.dim[concat->axis];
        if (range.low >= 0 && range.high < length)
            return descend(descent, concat->args[i], &inner);
        along->offset -= length;
    }
    for (int axis = inner.kept; axis < inner.shape.rank; axis++)
        if (along->step[axis] && inner.shape.dim[axis] > 1)
            return by_residues(descent, concat, windows, axis, inner.shape.dim[axis]);
    return NULL;
}

static Node *through_view(Descent *descent, const Node *view, const Windows *windows) {
    descent->padded |= view->padded;
    Windows inner = {windows->shape, windows->kept};
    for (int row = 0; row < view->args[0]->shape.rank; row++)
        inner.index[row] = affine_compose(&view->view[row], view->shape.rank, windows->index);
    return view->padded ? NULL : descend(descent, view->args[0], &inner);
}

static Node *through_sum(Descent *descent, const Node *sum, const Windows *windows) {
    if (windows->shape.rank + sum->axes > MAX_RANK)
        return NULL;
    Windows inner = *windows;
    for (int row = sum->shape.rank; row < sum->args[0]->shape.rank; row++) {
        inner.index[row] = (Affine){0};
        inner.index[row].step[inner.shape.rank] = 1;
        shape_append(&inner.shape, sum->args[0]->shape.dim[row]);
    }
    return descend(descent, sum->args[0], &inner);
}

/* Null if the sum cannot be moved. */
static Node *descend(Descent *descent, const Node *node, const Windows *windows) {
    if (!leads_on(descent, node))
        return divided(descent, presum_of_tensor(descent->graph, as_term(descent, node), windows,
                                                 &descent->effort));
    switch (node->kind) {
    case NODE_CONTRACT: return at_contraction(descent, node, windows);
    case NODE_VIEW: return through_view(descent, node, windows);
    case NODE_RESHAPE: return through_reshape(descent, node, windows);
    case NODE_CONCAT: return through_concat(descent, node, windows);
    case NODE_REDUCE: return through_sum(descent, node, windows);
    default: return through_map(descent, node, windows);
    }
}

static Node *kept(Graph *graph, const char *reason) {
    graph_note(graph, formatted(graph->arena, "kept a sum after its contraction: %s", reason));
    return NULL;
}

/* The new form of sum / divisor, or NULL. */
static Node *averaged_first(const Averager *averager, const Node *sum, double divisor) {
    Graph *graph = averager->pass.graph;
    const Node *terms = sum->args[0];
    const int64_t window = node_elements(terms) / node_elements(sum);
    if (!averager->paths[terms->id].length || window == 1)
        return NULL;
    if (averager->paths[terms->id].shared)
        return kept(graph, "the full result is needed too");
    Windows windows = {terms->shape, sum->shape.rank};
    for (int axis = 0; axis < terms->shape.rank; axis++)
        windows.index[axis].step[axis] = 1;

    Descent descent = {averager, graph, sum, divisor};
    Node *result = descend(&descent, terms, &windows);
    if (!result || !descent.terms)
        return descent.padded ? kept(graph, "its windows are padded") : NULL;
    /* With one tap the contraction is bound by memory, where tensor cores do not help. */
    const double advantage = descent.tf32 && descent.effort.rereads ? TF32_ADVANTAGE : LEAST_SAVING;
    if (descent.products < descent.effort.operations * advantage)
        return kept(graph, "summing first saves too little");
    if (descent.has_factors) {
        Node *unsafe = descent.unsafe;
        descent = (Descent){averager, graph, sum, divisor, .fallback = unsafe};
        result = descend(&descent, terms, &windows);
        if (!result)
            return NULL;
        result = ir_ternary(graph, OP_WHERE, ir_broadcast(graph, unsafe, sum->shape),
                            ir_reshape(graph, descent.carrier, sum->shape), result);
    }
    if (descent.may_flip_zero) /* A sum starts from +0, so it is never -0. */
        result = ir_binary(graph, OP_ADD, result, ir_full(graph, sum->dtype, sum->shape, 0));
    graph_note(graph, formatted(graph->arena, "summed windows of %lld ahead of their contraction",
                                (long long)window));
    return result;
}

/* Whether `node` is the one user of a sum, and divides it by a count. */
static bool is_average(const Pass *pass, const Node *node) {
    if (node->kind != NODE_MAP || node->op != OP_DIV || !is_float_sum(node->args[0]) ||
        node->args[1]->kind != NODE_CONST || pass->uses[node->args[0]->id] > 1)
        return false;
    return node->args[1]->value.real >= 1 && node->args[1]->value.real <= 0x1p60;
}

static Node *visit(void *context, Node *node) {
    const Averager *averager = context;
    averager->paths[node->id] = path_of(averager, node);
    if (is_average(&averager->pass, node))
        return averaged_first(averager, node->args[0], node->args[1]->value.real);
    return is_float_sum(node) ? averaged_first(averager, node, 1) : NULL;
}

void average_before_contracting(Graph *graph) {
    Averager averager = {pass_start(graph)};
    averager.paths = NEW_ARRAY(averager.pass.arena, Path, averager.pass.known);
    pass_run(&averager.pass, visit, &averager);
}
