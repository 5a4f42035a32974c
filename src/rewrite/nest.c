/* Concats that grow: cat(a, b, c) becomes cat(cat(a, b), c) where cat(a, b) is needed anyway. The
 * planner then keeps the inner one inside the outer, and each part is written once.
 *
 * A reduce that keeps the axis of such a concat apart, as a batch norm does with channels, takes
 * the inner one's results from a reduce that has made them already.
 *
 * Always legal: each element comes from the same values by the same operations. */
#include "ir/view.h"
#include "rewrite/pass.h"

#include <string.h>

/* Of the graph as the pass found it. */
static bool is_live(const Pass *pass, const Node *node) {
    return node->id < pass->known && pass->uses[node->id];
}

static Node *nested(void *context, Node *node) {
    const Pass *pass = context;
    const int count = node->arg_count;
    for (int first = 0; node->kind == NODE_CONCAT && count > 2 && first < 2; first++) {
        const Node *inner = ir_concat(pass->graph, node->args + first, count - 1, node->axis);
        if (!is_live(pass, inner) || inner->id > node->id)
            continue;
        Node *parts[2];
        parts[first] = pass->version[inner->id];
        parts[1 - first] = pass->version[node->args[first ? 0 : count - 1]->id];
        return ir_concat(pass->graph, parts, 2, node->axis);
    }
    return NULL;
}

/* The axis of `view` that is all of the concat's and nothing else, or -1. */
static int axis_of_concat(const Node *view) {
    const Node *concat = view->args[0];
    const Affine *index = &view->view[concat->axis];
    for (int axis = 0; axis < view->shape.rank; axis++) {
        Affine alone = {0};
        alone.step[axis] = 1;
        int rows = 0;
        for (int row = 0; row < concat->shape.rank; row++)
            rows += view->view[row].step[axis] != 0;
        if (rows == 1 && view->shape.dim[axis] == concat->shape.dim[concat->axis] &&
            !memcmp(index, &alone, sizeof alone))
            return axis;
    }
    return -1;
}

static Node *reduce_of_part(Graph *graph, const Node *reduce, Node *part, int axis) {
    const Node *view = reduce->args[0];
    Shape shape = view->shape;
    shape.dim[axis] = part->shape.dim[view->args[0]->axis];
    return ir_reduce(graph, reduce->reducer, ir_view(graph, part, shape, view->view), reduce->axes);
}

static Node *reduced_by_parts(void *context, Node *node) {
    const Pass *pass = context;
    const Node *reduce = node->kind == NODE_RESULT ? node->args[0] : node;
    if (reduce->kind != NODE_REDUCE || node_is_tuple(node))
        return NULL;
    const Node *view = reduce->args[0];
    if (view->kind != NODE_VIEW || view->padded || view->args[0]->kind != NODE_CONCAT ||
        view->args[0]->arg_count != 2)
        return NULL;
    const int axis = axis_of_concat(view);
    if (axis < 0 || axis >= reduce->shape.rank)
        return NULL;
    Node *parts[2];
    bool reuses = false;
    for (int i = 0; i < 2; i++) {
        Node *part = view->args[0]->args[i];
        Node *known = reduce_of_part(pass->graph, reduce, part, axis);
        known = node == reduce ? known : ir_result(pass->graph, known, node->index);
        if (is_live(pass, known) && known->id < node->id) {
            parts[i] = pass->version[known->id];
            reuses = true;
            continue;
        }
        parts[i] = reduce_of_part(pass->graph, reduce, pass->version[part->id], axis);
        parts[i] = node == reduce ? parts[i] : ir_result(pass->graph, parts[i], node->index);
    }
    if (reuses)
        graph_note(pass->graph, "reduced only the new part of a growing concat");
    return reuses ? ir_concat(pass->graph, parts, 2, axis) : NULL;
}

void nest_concats(Graph *graph) {
    Pass pass = pass_start(graph);
    pass_run(&pass, nested, &pass);
    pass = pass_start(graph);
    pass_run(&pass, reduced_by_parts, &pass);
}
