/* A maximum or minimum is taken from the reduce that finds its position, where there is one.
 *
 * Legal always: both give NaN if there is one, and may differ only in which of two zeros wins,
 * which is unspecified. Lowering keeps them apart because the value alone is far cheaper. */
#include "rewrite/pass.h"

static Node *visit(void *context, Node *node) {
    const Pass *pass = context;
    if (node->kind != NODE_REDUCE || (node->reducer != REDUCE_MAX && node->reducer != REDUCE_MIN))
        return NULL;
    Node *pair = ir_reduce(pass->graph, node->reducer == REDUCE_MAX ? REDUCE_ARGMAX : REDUCE_ARGMIN,
                           node->args[0], node->axes);
    if (pair->id >= pass->known || !pass->uses[pair->id])
        return NULL;
    graph_note(pass->graph, "found an extreme and its position in one pass");
    return ir_result(pass->graph, pass_rebuilt(pass, pair), 0);
}

void extremes_with_positions(Graph *graph) {
    Pass pass = pass_start(graph);
    pass_run(&pass, visit, &pass);
}
