/* From fusion's decisions to a list of kernels. plan_graph, at the end, has the steps in order. */
#include "plan/plan.h"

#include "base/text.h"
#include "plan/bands.h"
#include "plan/layout.h"
#include "plan/passes.h"
#include "plan/planner.h"

static void add_copy_kernel(Plan *plan, Node *node, Place place) {
    Kernel *kernel = new_kernel(plan, copy_of(plan->graph, node));
    PUSH(plan->arena, kernel->stores, (Store){kernel->root, place});
    PUSH(plan->arena, plan->kernels, kernel);
}

static bool is_guarded(const Node *root) {
    return root->kind == NODE_CONTRACT && root->arg_count > CONTRACT_UNSAFE;
}

static void note_declined(Plan *plan, const Kernel *kernel) {
    for (int i = 0; i < kernel->passes.count; i++)
        note_declined(plan, kernel->passes.items[i].kernel);
    if (kernel->reason)
        graph_note(plan->graph,
                   formatted(plan->arena, "declined: %s starts a kernel of its own: %s",
                             describe_root(plan->arena, kernel->root), kernel->reason));
    if (kernel->passes.count || kernel->reason)
        return;
    for (int i = 0; i < kernel->stores.count; i++)
        if (kernel->stores.items[i].reason)
            graph_note(plan->graph, formatted(plan->arena, "declined: %s goes through memory: %s",
                                              describe_root(plan->arena, kernel->root),
                                              kernel->stores.items[i].reason));
}

/* A contraction that only a repair reads runs only then, in its general form. */
static void add_kernel(const Planner *planner, Kernel *kernel) {
    Plan *plan = planner->plan;
    if (kernel->family == FAMILY_CONTRACT && planner->needed_if[kernel->root->id]) {
        *kernel = kernel_as_reduce(plan, kernel);
        kernel->condition = planner->needed_if[kernel->root->id];
    }
    PUSH(plan->arena, plan->kernels, kernel);
    if (is_guarded(kernel->root))
        PUSH(plan->arena, plan->kernels, repair_kernel(plan, kernel));
}

static Kernel *kernel_of_part(Plan *plan, const Kernel *concat, int part) {
    Node *root = concat->root->args[part];
    Kernel *kernel = new_kernel(plan, root->kind == NODE_CONST ? copy_of(plan->graph, root) : root);
    for (int i = 0; i < concat->epilogue.count; i++)
        PUSH(plan->arena, kernel->epilogue, concat->epilogue.items[i]);
    kernel->stores = concat->stores;
    kernel->part = part;
    return kernel;
}

static void add_kernels(Planner *planner, Node *root) {
    Plan *plan = planner->plan;
    Kernel *kernel = producer(planner, root);
    if (kernel) {
        for (int i = 0; is_shared_out(planner, root) && i < root->arg_count; i++)
            add_kernel(planner, kernel_of_part(plan, kernel, i));
        if (!is_shared_out(planner, root))
            add_kernel(planner, kernel);
        return;
    }
    note_declined(plan, planner->groups[root->id].kernel);
    int64_t start = 0;
    for (int i = 0; i < root->arg_count; i++) {
        const Place slot = place_of_part(plan, root, start), *own = plan_place(plan, root->args[i]);
        if (!producer(planner, root->args[i]) &&
            !(own && own->buffer == slot.buffer && own->layout.offset == slot.layout.offset))
            add_copy_kernel(plan, root->args[i], slot);
        start += root->args[i]->shape.dim[root->axis];
    }
}

static void list_kernels(Planner *planner) {
    Plan *plan = planner->plan;
    const Graph *graph = planner->graph;
    LIST(Store) late_copies = {0};
    for (int i = 0; i < graph->outputs.count; i++) {
        const Output *output = &graph->outputs.items[i];
        const Place place = {graph->inputs.count + i, output->layout.strides};
        if (planner->fusion[output->node->id].piecewise &&
            plan_place(plan, output->node)->buffer != place.buffer)
            PUSH(plan->arena, late_copies, (Store){output->node, place});
    }
    for (int i = 0; i < graph->updates.count; i++) {
        const Update *update = &graph->updates.items[i];
        const Store store = {update->node,
                             *plan_place(plan, graph->inputs.items[update->input].node)};
        if (!node_elements(update->node))
            continue;
        if (updates_in_place(planner, update)) {
            PUSH(plan->arena, producer(planner, update->node)->stores, store);
        } else {
            keep_in_memory(planner, update->node, "the input that it updates is still being read");
            PUSH(plan->arena, late_copies, store);
        }
    }
    for (int i = 0; i < planner->order.count; i++) {
        Node *root = planner->order.items[i];
        if (planner->groups[root->id].position == i + 1) /* Or it has moved to its concat's. */
            add_kernels(planner, root);
    }
    for (int i = 0; i < late_copies.count; i++)
        add_copy_kernel(plan, late_copies.items[i].node, late_copies.items[i].place);
}

static Node **find_conditions(const Planner *planner) {
    const Graph *graph = planner->graph;
    const int count = planner->plan->planned_nodes;
    Node **needed_if = NEW_ARRAY(graph->arena, Node *, count);
    bool *reached = NEW_ARRAY(graph->arena, bool, count);
    for (int id = count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        if (planner->fusion[id].wanted)
            needed_if[id] = NULL;
        for (int i = 0; planner->live[id] && i < node->arg_count; i++) {
            Node *guard = is_direct_operand(node, i) ? node->args[CONTRACT_UNSAFE] : needed_if[id];
            const int arg = node->args[i]->id;
            needed_if[arg] = !reached[arg] || needed_if[arg] == guard ? guard : NULL;
            reached[arg] = true;
        }
    }
    return needed_if;
}

static void form_groups(Planner *planner) {
    Plan *plan = planner->plan;
    for (int id = 0; id < plan->planned_nodes; id++) {
        Node *node = planner->graph->nodes.items[id];
        const Node *root = planner->fusion[id].root;
        if (root == node) {
            planner->groups[id].kernel = new_kernel(plan, node);
            if (planner->fusion[id].is_pool)
                planner->groups[id].kernel->family = FAMILY_REDUCE;
            planner->groups[id].kernel->reason = planner->fusion[id].reason;
        } else if (root) {
            PUSH(plan->arena, planner->groups[root->id].kernel->epilogue, node);
        }
    }
}

/* Roots draw their readers into their own kernels, which an input or a constant should not. */
static void copy_if_leaf(Graph *graph, Node **wanted) {
    if ((*wanted)->kind == NODE_INPUT || (*wanted)->kind == NODE_CONST)
        *wanted = copy_of(graph, *wanted);
}

Plan *plan_graph(Graph *graph, Judge judge) {
    for (int i = 0; i < graph->outputs.count; i++)
        copy_if_leaf(graph, &graph->outputs.items[i].node);
    for (int i = 0; i < graph->updates.count; i++)
        copy_if_leaf(graph, &graph->updates.items[i].node);
    for (int i = 0; i < graph->checks.count; i++)
        copy_if_leaf(graph, &graph->checks.items[i].node);

    Arena *arena = graph->arena;
    const int count = graph->nodes.count;
    Plan *plan = NEW(arena, Plan);
    *plan = (Plan){.graph = graph,
                   .arena = arena,
                   .planned_nodes = count,
                   .places = NEW_ARRAY(arena, const Place *, count)};
    Planner planner = {.plan = plan,
                       .graph = graph,
                       .live = graph_live_nodes(graph, arena),
                       .groups = NEW_ARRAY(arena, Group, count),
                       .seen_by = NEW_ARRAY(arena, int, count),
                       .last_reader = NEW_ARRAY(arena, int, graph->inputs.count)};
    planner.fusion = fuse_graph(graph, planner.live, &judge);
    planner.layouts =
        choose_layouts(graph, planner.live, planner.fusion, count, judge.likes_channels_last);

    /* A kernel's own views and products of its operands must not turn out to be planned nodes,
     * which it would load from places that a later kernel fills. */
    graph_stop_sharing(graph);

    planner.needed_if = find_conditions(&planner);
    form_groups(&planner);
    place_nodes(&planner);
    order_groups(&planner);
    list_kernels(&planner);
    run_in_bands(plan, &judge.caches);
    merge_passes(plan, judge);
    for (int i = 0; i < plan->kernels.count; i++)
        note_declined(plan, plan->kernels.items[i]);
    return plan;
}
