#include "plan/cut.h"

#include "base/integers.h"
#include "ir/view.h"

static const Cut no_cut = {.shortfall = UNCUTTABLE};

/* A move of `distance` along an axis whose neighbouring elements are `spacing` apart. */
static Cut cut_along(int axis, int64_t distance, int64_t spacing) {
    if (distance % spacing)
        return (Cut){.shortfall = spacing / greatest_common_divisor(spacing, distance)};
    return (Cut){axis, distance / spacing};
}

/* Only the outermost axis of a run leaves bands that are boxes in the other shape too. */
static Cut reshaped(Cut cut, const Shape *from, const Shape *to) {
    Axes from_run, to_run;
    int from_axis = 0, to_axis = 0;
    while (next_reshape_run(from, &from_axis, &from_run, to, &to_axis, &to_run)) {
        if (from_run.axis[0] != cut.axis)
            continue;
        const int64_t elements = axes_extent(from_run, from);
        return cut_along(to_run.axis[0], cut.step * (elements / from->dim[cut.axis]),
                         elements / to->dim[to_run.axis[0]]);
    }
    return no_cut;
}

/* Padding along the cut would lie elsewhere in each band. */
static Cut behind_view(const Node *view, Cut cut) {
    const Shape *source = &view->args[0]->shape;
    Cut behind = {0};
    for (int row = 0; row < source->rank; row++) {
        const int64_t step = view->view[row].step[cut.axis];
        if (!step)
            continue;
        const Interval range = affine_range(&view->view[row], &view->shape);
        if (behind.step || step < 0 || range.low < 0 || range.high >= source->dim[row])
            return no_cut;
        behind = (Cut){row, cut.step * step};
    }
    return behind;
}

/* Of the axes that move along the cut one, such as a window's position and its taps, the cut
 * follows the one that goes furthest. */
static Cut ahead_of_view(const Node *view, Cut cut) {
    const int64_t *step = view->view[cut.axis].step;
    int furthest = -1;
    int64_t reach = 0;
    for (int axis = 0; axis < view->shape.rank; axis++)
        if (step[axis] * (view->shape.dim[axis] - 1) > reach)
            furthest = axis, reach = step[axis] * (view->shape.dim[axis] - 1);
    return furthest < 0 ? no_cut : cut_along(furthest, cut.step, step[furthest]);
}

bool cut_suits(const Node *node, Cut cut) {
    if (cut.shortfall || cut.axis >= node->shape.rank)
        return false;
    switch (node->kind) {
    case NODE_CONST:
    case NODE_MAP:
    case NODE_VIEW:
    case NODE_RESHAPE:
    case NODE_GATHER:
    case NODE_REDUCE:
    case NODE_CONTRACT:
    case NODE_RESULT: return true;
    case NODE_CONCAT:
    case NODE_SCAN: return cut.axis != node->axis;
    default: return false;
    }
}

Cut cut_of_argument(const Node *node, int i, Cut cut) {
    if (node->kind == NODE_VIEW)
        return behind_view(node, cut);
    if (node->kind == NODE_RESHAPE)
        return reshaped(cut, &node->shape, &node->args[0]->shape);
    return node->kind == NODE_CONTRACT && i == CONTRACT_UNSAFE ? (Cut){0} : cut;
}

Cut cut_of_reader(const Node *node, int i, Cut of_argument) {
    if (of_argument.shortfall)
        return of_argument;
    if (node->kind == NODE_VIEW)
        return ahead_of_view(node, of_argument);
    if (node->kind == NODE_RESHAPE)
        return reshaped(of_argument, &node->args[i]->shape, &node->shape);
    return cut_suits(node, of_argument) ? of_argument : no_cut;
}

Node *band_of(Graph *graph, const Node *node, Cut cut, int64_t dropped, Node **args) {
    Node band = *node;
    band.args = args;
    band.shape.dim[cut.axis] -= dropped * cut.step;
    Affine rows[MAX_RANK];
    if (node->kind == NODE_VIEW && band.shape.dim[cut.axis] == 1) {
        for (int row = 0; row < args[0]->shape.rank; row++) {
            rows[row] = node->view[row];
            rows[row].step[cut.axis] = 0; /* As in any view. */
        }
        band.view = rows;
    }
    return ir_intern(graph, &band);
}
