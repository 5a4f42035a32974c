/* From fusion's decisions to kernels: what each stores and where, and their order. */
#include "plan/plan.h"

#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"
#include "plan/bands.h"
#include "plan/fusion.h"
#include "plan/layout.h"
#include "plan/passes.h"

enum { CHEAP_COST = 4 }; /* In the units of OpInfo.cost. */

typedef struct Group {
    Kernel *kernel;
    LIST(Node *) needs; /* Roots that must run first. */
    int visited_needs;
    int position; /* In the running order, from 1. */
} Group;

typedef struct Planner {
    Plan *plan;
    Graph *graph;
    const bool *live;
    const Fusion *fusion;
    const Affine **layouts; /* By id, where not row-major. */
    Group *groups;          /* By the root's id. */
    Node **needed_if; /* By id: the guard without which nothing reads the node, if there is one. */
    int *seen_by;     /* By id: the latest walk to reach the node. */
    int *last_reader; /* By input: the position of the last group to read it. */
    int walk;
    LIST(Node *) order;
} Planner;

int plan_add_buffer(Plan *plan, int64_t bytes) {
    PUSH(plan->arena, plan->buffers, (Buffer){bytes, TEMPORARY_ALIGNMENT});
    return plan->buffers.count - 1;
}

bool kernel_writes(const Kernel *kernel, int buffer) {
    for (int i = 0; i < kernel->stores.count; i++)
        if (kernel->stores.items[i].place.buffer == buffer)
            return true;
    return false;
}

bool kernel_makes(const Kernel *kernel, const Node *node) {
    for (int i = 0; i < kernel->epilogue.count; i++)
        if (kernel->epilogue.items[i] == node)
            return true;
    return false;
}

bool kernel_updates_input(const Plan *plan, const Kernel *kernel) {
    for (int i = 0; i < kernel->stores.count; i++)
        if (kernel->stores.items[i].place.buffer < plan->graph->inputs.count)
            return true;
    return false;
}

/* A node that only copies x, which ir_view would have simplified away. */
static Node *copy_of(Graph *graph, Node *x) {
    Affine index[MAX_RANK] = {0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        index[axis].step[axis] = x->shape.dim[axis] > 1;
    /* The index keeps it distinct from any planned node, which might have a place. */
    return ir_intern(graph, &(Node){.kind = NODE_VIEW,
                                    .dtype = x->dtype,
                                    .shape = x->shape,
                                    .arg_count = 1,
                                    .args = &x,
                                    .view = index,
                                    .index = graph->nodes.count});
}

static Kernel *new_kernel(Plan *plan, Node *root) {
    Kernel *kernel = NEW(plan->arena, Kernel);
    kernel->root = kernel->work = root;
    switch (root->kind) {
    case NODE_REDUCE:
        kernel->family = reduce_unrolls(plan->graph, root) ? FAMILY_MAP : FAMILY_REDUCE;
        break;
    case NODE_SCATTER: kernel->family = FAMILY_SCATTER; break;
    case NODE_SCAN: kernel->family = FAMILY_SCAN; break;
    case NODE_CONTRACT: kernel->family = FAMILY_CONTRACT; break;
    case NODE_ATTENTION: kernel->family = FAMILY_ATTENTION; break;
    case NODE_LOOP: kernel->family = FAMILY_LOOP; break;
    default: kernel->family = FAMILY_MAP;
    }
    PUSH(plan->arena, kernel->epilogue, root);
    return kernel;
}

static void add_copy_kernel(Plan *plan, Node *node, Place place) {
    Kernel *kernel = new_kernel(plan, copy_of(plan->graph, node));
    PUSH(plan->arena, kernel->stores, (Store){kernel->root, place});
    PUSH(plan->arena, plan->kernels, kernel);
}

static Kernel sum_of_products(Plan *plan, const Kernel *contraction, Node *a, Node *b) {
    Graph *graph = plan->graph;
    if (contraction->root->tf32) {
        a = ir_unary(graph, OP_ROUND_TF32, a);
        b = ir_unary(graph, OP_ROUND_TF32, b);
    }
    Kernel kernel = *contraction;
    kernel.family = FAMILY_REDUCE;
    kernel.work = ir_reduce(graph, REDUCE_SUM, ir_binary(graph, OP_MUL, a, b),
                            a->shape.rank - contraction->root->shape.rank);
    return kernel;
}

Kernel kernel_as_reduce(Plan *plan, const Kernel *contraction) {
    Node **args = contraction->root->args;
    return sum_of_products(plan, contraction, args[CONTRACT_A], args[CONTRACT_B]);
}

static bool is_guarded(const Node *root) {
    return root->kind == NODE_CONTRACT && root->arg_count > CONTRACT_UNSAFE;
}

/* The kernel that writes a guarded contraction's results again, the direct way, when needed. */
static Kernel *repair_kernel(Plan *plan, const Kernel *contraction) {
    Node **args = contraction->root->args;
    Kernel *repair = NEW(plan->arena, Kernel);
    *repair = sum_of_products(plan, contraction, args[CONTRACT_DIRECT_A], args[CONTRACT_DIRECT_B]);
    repair->condition = args[CONTRACT_UNSAFE];
    return repair;
}

/* The kernel that has `node`'s elements in registers, if one does. */
static Kernel *producer(const Planner *planner, const Node *node) {
    const Node *root = planner->fusion[node->id].root;
    return root && !planner->fusion[root->id].piecewise ? planner->groups[root->id].kernel : NULL;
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

static bool is_shared_out(const Planner *planner, const Node *root) {
    return root && planner->fusion[root->id].shared_out;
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

/* Lets other kernels read `node`. */
static void keep_in_memory(Planner *planner, Node *node, const char *reason) {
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

static Place place_of_part(const Plan *plan, const Node *concat, int64_t start) {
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

static void place_nodes(Planner *planner) {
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

static bool updates_in_place(const Planner *planner, const Update *update) {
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
    for (int id = 0; id < plan->planned_nodes; id++)
        if (planner->groups[id].kernel)
            visit_reads(planner, &planner->groups[id], add_need);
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
    for (int i = 0; i < graph->checks.count; i++) /* First, so that a failure updates nothing. */
        order_groups_for(&planner, graph->checks.items[i].node);
    order_groups_for_outputs(&planner);
    for (int i = 0; i < graph->updates.count; i++)
        order_groups_for(&planner, graph->updates.items[i].node);
    list_kernels(&planner);
    run_in_bands(plan, &judge.caches);
    merge_passes(plan, judge);
    for (int i = 0; i < plan->kernels.count; i++)
        note_declined(plan, plan->kernels.items[i]);
    return plan;
}
