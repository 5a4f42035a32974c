/* The order in which kernels run, and so which updates can be written in place. */
#include "plan/planner.h"

/* Calls visit on each node in memory that a group reads, itself or through computed nodes. */
typedef void Visit(Planner *planner, Group *group, Node *in_memory);

static void walk_reads(Planner *planner, Group *group, Node *node, Visit *visit) {
    const Node *root = planner->fusion[node->id].root;
    if (planner->seen_by[node->id] == planner->walk || root == group->kernel->root)
        return;
    planner->seen_by[node->id] = planner->walk;
    if (root || node->kind == NODE_INPUT)
        visit(planner, group, node);
    else
        for (int i = 0; i < node->arg_count; i++)
            walk_reads(planner, group, node->args[i], visit);
}

static void visit_reads(Planner *planner, Group *group, Visit *visit) {
    planner->walk++;
    for (int member = 0; member < group->kernel->epilogue.count; member++) {
        const Node *node = group->kernel->epilogue.items[member];
        for (int i = 0; i < node->arg_count; i++)
            walk_reads(planner, group, node->args[i], visit);
    }
    const Node *root = group->kernel->root;
    if (root->kind == NODE_CONTRACT && planner->needed_if[root->id])
        walk_reads(planner, group, planner->needed_if[root->id], visit);
}

static void add_need(Planner *planner, Group *group, Node *in_memory) {
    if (in_memory->kind != NODE_INPUT)
        PUSH(planner->plan->arena, group->needs, planner->fusion[in_memory->id].root);
}

static void mark_reader(Planner *planner, Group *group, Node *in_memory) {
    if (in_memory->kind == NODE_INPUT)
        planner->last_reader[in_memory->index] = group->position;
}

static void take_position(Planner *planner, Node *root, int position) {
    planner->groups[root->id].position = position;
    visit_reads(planner, &planner->groups[root->id], mark_reader);
    for (int i = 0; is_shared_out(planner, root) && i < root->arg_count; i++)
        if (producer(planner, root->args[i]))
            take_position(planner, root->args[i], position);
}

/* Depth first, which keeps temporaries short-lived. The stack is explicit as chains can be long. */
static void order_groups_for(Planner *planner, const Node *wanted) {
    if (!node_elements(wanted))
        return;
    Arena *arena = planner->plan->arena;
    LIST(Node *) stack = {0};
    PUSH(arena, stack, planner->fusion[wanted->id].root);
    while (stack.count) {
        Node *root = stack.items[stack.count - 1];
        Group *group = &planner->groups[root->id];
        if (!group->position && group->visited_needs < group->needs.count) {
            PUSH(arena, stack, group->needs.items[group->visited_needs++]);
            continue;
        }
        stack.count--;
        if (!group->position) {
            PUSH(arena, planner->order, root);
            take_position(planner, root, planner->order.count);
        }
    }
}

/* In the order that the program made them. A backward graph lists the first layer's gradient first,
 * and to start with that would keep every other layer's temporaries waiting. */
static void order_groups_for_outputs(Planner *planner) {
    const Graph *graph = planner->graph;
    bool *is_output = NEW_ARRAY(graph->arena, bool, planner->plan->planned_nodes);
    for (int i = 0; i < graph->outputs.count; i++)
        is_output[graph->outputs.items[i].node->id] = true;
    for (int id = 0; id < planner->plan->planned_nodes; id++)
        if (is_output[id])
            order_groups_for(planner, graph->nodes.items[id]);
}

void order_groups(Planner *planner) {
    const Graph *graph = planner->graph;
    for (int id = 0; id < planner->plan->planned_nodes; id++)
        if (planner->groups[id].kernel)
            visit_reads(planner, &planner->groups[id], add_need);
    for (int i = 0; i < graph->checks.count; i++) /* First, so that a failure updates nothing. */
        order_groups_for(planner, graph->checks.items[i].node);
    order_groups_for_outputs(planner);
    for (int i = 0; i < graph->updates.count; i++)
        order_groups_for(planner, graph->updates.items[i].node);
}

/* Whether computing an element of `node` reads `input` anywhere but at the element being written,
 * given whether `node`'s own index is that element's. */
static bool reads_elsewhere(const Planner *planner, const Node *node, const Node *input,
                            bool same_element) {
    for (int i = 0; i < node->arg_count; i++) {
        const Node *arg = node->args[i];
        const bool still_same = same_element && node->kind == NODE_MAP;
        if (arg == input ? !still_same
                         : !planner->fusion[arg->id].root &&
                               reads_elsewhere(planner, arg, input, still_same))
            return true;
    }
    return false;
}

bool updates_in_place(const Planner *planner, const Update *update) {
    const Kernel *kernel = producer(planner, update->node);
    if (!kernel)
        return false;
    const int lead =
        planner->groups[kernel->root->id].position - planner->last_reader[update->input];
    if (lead != 0)
        return lead > 0;
    /* Other families may run an element's store hook twice. */
    if ((kernel->family != FAMILY_MAP && kernel->family != FAMILY_REDUCE) ||
        is_shared_out(planner, kernel->root))
        return false;
    const Node *arrangement = planner->fusion[update->node->id].arrangement;
    for (int member = 0; member < kernel->epilogue.count; member++) {
        const Node *node = kernel->epilogue.items[member];
        if (reads_elsewhere(planner, node, planner->graph->inputs.items[update->input].node,
                            planner->fusion[node->id].arrangement == arrangement))
            return false;
    }
    return true;
}
