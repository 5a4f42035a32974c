/* Which nodes go to memory, and where. */
#include "plan/planner.h"

#include "ir/view.h"

enum { CHEAP_COST = 4 }; /* In the units of OpInfo.cost. */

int plan_add_buffer(Plan *plan, int64_t bytes) {
    PUSH(plan->arena, plan->buffers, (Buffer){bytes, TEMPORARY_ALIGNMENT});
    return plan->buffers.count - 1;
}

static void place_node(Planner *planner, Node *node, Place place, const char *reason) {
    Plan *plan = planner->plan;
    Kernel *kernel = producer(planner, node);
    if (kernel)
        PUSH(plan->arena, kernel->stores, (Store){node, place, reason});
    node->stored = true;
    if (!plan->places[node->id])
        plan->places[node->id] = arena_copy(plan->arena, &place, sizeof place);
}

/* Whether `node` lays the heads of an attention side by side, as the next product wants them. */
static bool joins_heads(const Node *root, const Node *node) {
    return root && root->kind == NODE_ATTENTION && node->kind == NODE_RESHAPE &&
           node->shape.dim[node->shape.rank - 1] % root->shape.dim[2] == 0;
}

static bool widens_half(const Node *node) {
    return node->kind == NODE_MAP && node->op == OP_CAST &&
           (node->args[0]->dtype == F16 || node->args[0]->dtype == BF16) && node->dtype == F32;
}

/* A view or a widening costs its readers nothing, so its argument is stored. But parts that are
 * interleaved are cheaper to scatter once than to gather. */
static Node *node_to_store(const Planner *planner, Node *node) {
    const Node *root = planner->fusion[node->id].root;
    if (is_shared_out(planner, root))
        return node;
    while (!plan_place(planner->plan, node) && root != node && !joins_heads(root, node) &&
           (node->kind == NODE_VIEW || node->kind == NODE_RESHAPE || widens_half(node)))
        node = node->args[0];
    return node;
}

void keep_in_memory(Planner *planner, Node *node, const char *reason) {
    Plan *plan = planner->plan;
    node = node_to_store(planner, node);
    if (plan_place(plan, node))
        return;
    const int buffer = plan_add_buffer(plan, node_elements(node) * dtype_size(node->dtype));
    const Affine *layout = planner->layouts[node->id];
    place_node(planner, node, (Place){buffer, layout ? *layout : row_major(&node->shape)}, reason);
}

/* Whether a few additions make `node` from constants and what the kernel of `root` stores. */
static bool follows_cheaply(const Planner *planner, const Node *root, const Node *node, int *cost) {
    if (node->kind == NODE_CONST)
        return true;
    if (plan_place(planner->plan, node))
        return planner->fusion[node->id].root == root;
    if (node->kind != NODE_MAP || node == root || (*cost += op_info(node->op)->cost) > CHEAP_COST)
        return false;
    for (int i = 0; i < node->arg_count; i++)
        if (!follows_cheaply(planner, root, node->args[i], cost))
            return false;
    return true;
}

/* Stores what one kernel makes and another reads, unless the reader can cheaply make it again. */
static void place_shared_nodes(Planner *planner) {
    const Plan *plan = planner->plan;
    const char **reasons = NEW_ARRAY(plan->arena, const char *, plan->planned_nodes);
    for (int id = plan->planned_nodes - 1; id >= 0; id--) {
        const Node *reader = planner->graph->nodes.items[id];
        if (!planner->live[id] || is_shared_out(planner, reader))
            continue;
        for (int i = 0; i < reader->arg_count; i++) {
            Node *arg = reader->args[i];
            const Node *root = planner->fusion[arg->id].root;
            if (root && root != planner->fusion[id].root)
                reasons[node_to_store(planner, arg)->id] = why_apart(planner->fusion, reader, arg);
        }
    }
    for (int id = 0; id < plan->planned_nodes; id++) {
        Node *node = planner->graph->nodes.items[id];
        if (reasons[id] && !follows_cheaply(planner, planner->fusion[id].root, node, &(int){0}))
            keep_in_memory(planner, node, reasons[id]);
    }
}

static Place callers_place(Plan *plan, const Node *node, const Layout *layout) {
    const int64_t span = affine_range(&layout->strides, &node->shape).high + 1;
    PUSH(plan->arena, plan->buffers, (Buffer){span * dtype_size(node->dtype), layout->alignment});
    return (Place){plan->buffers.count - 1, layout->strides};
}

Place place_of_part(const Plan *plan, const Node *concat, int64_t start) {
    Place place = *plan_place(plan, concat);
    place.layout.offset += start * place.layout.step[concat->axis];
    return place;
}

static void place_parts(Planner *planner, Node *concat) {
    keep_in_memory(planner, concat, NULL);
    int64_t start = 0;
    for (int i = 0; i < concat->arg_count; i++) {
        Node *part = concat->args[i];
        if (producer(planner, part) || planner->fusion[part->id].piecewise)
            place_node(planner, part, place_of_part(planner->plan, concat, start), NULL);
        start += part->shape.dim[concat->axis];
    }
}

void place_nodes(Planner *planner) {
    Plan *plan = planner->plan;
    const Graph *graph = planner->graph;
    for (int i = 0; i < graph->inputs.count; i++) {
        const Input *input = &graph->inputs.items[i];
        place_node(planner, input->node, callers_place(plan, input->node, &input->layout), NULL);
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        const Output *output = &graph->outputs.items[i];
        const Place place = callers_place(plan, output->node, &output->layout);
        if (node_elements(output->node))
            place_node(planner, output->node, place, NULL);
    }
    for (int i = 0; i < graph->checks.count; i++) {
        Node *failed = graph->checks.items[i].node;
        Kernel *kernel = producer(planner, failed);
        REQUIRE(kernel);
        PUSH(plan->arena, kernel->stores, (Store){failed, {plan_add_buffer(plan, 1)}});
    }
    for (int id = plan->planned_nodes - 1; id >= 0; id--) /* A concat may lie in a later one. */
        if (planner->fusion[id].piecewise)
            place_parts(planner, graph->nodes.items[id]);
    place_shared_nodes(planner);
}
