#include "rewrite/pass.h"

Pass pass_start(Graph *graph) {
    Pass pass = {.graph = graph, .arena = arena_scratch(graph->arena), .known = graph->nodes.count};
    pass.uses = NEW_ARRAY(pass.arena, int, pass.known);
    pass.version = NEW_ARRAY(pass.arena, Node *, pass.known);
    const bool *live = graph_live_nodes(graph, pass.arena);
    for (int id = 0; id < pass.known; id++) {
        Node *node = graph->nodes.items[id];
        if (!live[id])
            continue;
        PUSH(pass.arena, pass.order, node);
        for (int i = 0; i < node->arg_count; i++)
            pass.uses[node->args[i]->id]++;
    }
    for (int i = 0; i < graph->outputs.count; i++)
        pass.uses[graph->outputs.items[i].node->id]++;
    for (int i = 0; i < graph->updates.count; i++)
        pass.uses[graph->updates.items[i].node->id]++;
    for (int i = 0; i < graph->checks.count; i++)
        pass.uses[graph->checks.items[i].node->id]++;
    return pass;
}

Node *pass_rebuilt(const Pass *pass, Node *node) {
    bool changed = false;
    for (int i = 0; i < node->arg_count; i++)
        changed |= pass->version[node->args[i]->id] != node->args[i];
    if (!changed)
        return node;
    Node **args = NEW_ARRAY(pass->arena, Node *, node->arg_count);
    for (int i = 0; i < node->arg_count; i++)
        args[i] = pass->version[node->args[i]->id];
    return ir_with_args(pass->graph, node, args);
}

void pass_run(Pass *pass, Node *(*visit)(void *context, Node *node), void *context) {
    for (int i = 0; i < pass->order.count; i++) {
        Node *node = pass->order.items[i], *version = visit(context, node);
        pass->version[node->id] = version ? version : pass_rebuilt(pass, node);
    }
    Graph *graph = pass->graph;
    for (int i = 0; i < graph->outputs.count; i++)
        graph->outputs.items[i].node = pass->version[graph->outputs.items[i].node->id];
    for (int i = 0; i < graph->updates.count; i++)
        graph->updates.items[i].node = pass->version[graph->updates.items[i].node->id];
    for (int i = 0; i < graph->checks.count; i++)
        graph->checks.items[i].node = pass->version[graph->checks.items[i].node->id];
}

Node *pass_shared_operand(const Pass *pass, const Node *contraction) {
    Node *a = contraction->args[CONTRACT_A], *b = contraction->args[CONTRACT_B];
    return pass->uses[a->id] > pass->uses[b->id] ? a : b;
}
