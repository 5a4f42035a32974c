/* Splitting a contraction over a concat: cat(x, h) @ w becomes x @ w[:n] + h @ w[n:].
 *
 * Legal where the concat runs along the summed axis, as it only regroups the sum. It is done where
 * the weights serve the steps of a loop, so that the parts which do not depend on the state can
 * leave it. */
#include "ir/view.h"
#include "rewrite/pass.h"
#include "rewrite/steps.h"

enum { MOST_PARTS = 4 };

/* The concat that `operand` views, with its axis as the last and no other. Else NULL. */
static const Node *summed_concat(const Node *operand) {
    if (operand->kind != NODE_VIEW || operand->padded)
        return NULL;
    const Node *concat = operand->args[0];
    if (concat->kind == NODE_MAP && concat->op == OP_CAST) /* Half types are widened. */
        concat = concat->args[0];
    if (concat->kind != NODE_CONCAT || concat->arg_count > MOST_PARTS)
        return NULL;
    const int k = operand->shape.rank - 1;
    bool lines_up = operand->shape.dim[k] == concat->shape.dim[concat->axis];
    for (int row = 0; row < concat->shape.rank; row++)
        lines_up &= operand->view[row].step[k] == (row == concat->axis);
    return lines_up ? concat : NULL;
}

static Node *split(const Pass *pass, const Node *contraction, int argument) {
    Graph *graph = pass->graph;
    const Node *operand = contraction->args[argument], *concat = summed_concat(operand);
    const int weights = contraction->args[1 - argument]->id;
    if (!concat || pass->uses[weights] < FEWEST_STEPS)
        return NULL;
    Node *sum = NULL;
    int64_t start = 0;
    for (int i = 0; i < concat->arg_count; i++) {
        Node *part = ir_cast(graph, pass->version[concat->args[i]->id], operand->dtype), *pair[2];
        const int64_t length = part->shape.dim[concat->axis];
        pair[1 - argument] =
            ir_slice(graph, pass->version[weights], contraction->shape.rank, start, length, 1);
        pair[argument] = ir_view(graph, part, pair[1 - argument]->shape, operand->view);
        Node *product = ir_contract(graph, pair[0], pair[1], 1, contraction->tf32);
        sum = sum ? ir_binary(graph, OP_ADD, sum, product) : product;
        start += length;
    }
    return sum;
}

static Node *visit(void *context, Node *node) {
    if (node->kind != NODE_CONTRACT || node->axes != 1 || node->arg_count != 2)
        return NULL;
    Node *sum = split(context, node, CONTRACT_A);
    return sum ? sum : split(context, node, CONTRACT_B);
}

void split_contractions(Graph *graph) {
    Pass pass = pass_start(graph);
    pass_run(&pass, visit, &pass);
}
