/* Batching: a concat of parts that are computed alike becomes one computation with a leading axis
 * of steps. stack(tanh(x[t] @ w) for t) becomes tanh(x @ w). So do small contractions that share
 * their weights and are used one by one, such as the input's products in a loop that stays
 * unrolled.
 *
 * Legal always: each operation treats the steps separately, as before. It is done where a run of
 * parts leads back, through like operations, to shared tensors, constants, or views of one tensor
 * whose offsets move evenly. The steps must not depend on one another, or each would be computed
 * twice, and no stacked value may outgrow both the concat and STACKED_BYTES_LIMIT. */
#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"
#include "rewrite/pass.h"
#include "rewrite/steps.h"

#include <string.h>

enum {
    DEEPEST_STEP = 128, /* Bounds the recursion. */
    NEW_AXIS = -1,
};

/* One node of each step. */
typedef struct Steps {
    Node *const *nodes;
    int count;
    bool owned; /* Whether nothing but the concat needs their users. */
} Steps;

typedef struct Stacked {
    Steps steps;
    Node *stack;
    bool copied; /* Whether some steps are computed alone and then copied into the stack. */
    struct Stacked *next;
} Stacked;

typedef struct Batcher {
    Pass pass;
    int *depth;        /* By id: the longest path from an input. */
    Stacked **stacked; /* By id of the first step. */
    bool *absorbed;    /* By id: a concat that its one user takes the parts of. */
    bool may_copy;     /* Whether a contraction's operands may be copied into a stack. */
    int64_t byte_limit;
    int nesting;
    int usable;       /* After a failure, how many leading steps may yet succeed. */
    int longest_run;  /* In the current concat, */
    bool contraction; /* and whether one was batched. */
} Batcher;

static Node *batched(Batcher *batcher, Steps steps);
static Node *joined(Batcher *batcher, Steps parts, int axis);

static Node *only_first(Batcher *batcher, int64_t usable) {
    batcher->usable = (int)usable;
    return NULL;
}

static Steps arguments(Batcher *batcher, Steps steps, int argument) {
    Node **nodes = NEW_ARRAY(batcher->pass.arena, Node *, steps.count);
    for (int step = 0; step < steps.count; step++) {
        nodes[step] = steps.nodes[step]->args[argument];
        steps.owned &= batcher->pass.uses[steps.nodes[step]->id] == 1;
    }
    return (Steps){nodes, steps.count, steps.owned};
}

static bool invariant(Steps steps) {
    for (int step = 1; step < steps.count; step++)
        if (steps.nodes[step] != steps.nodes[0])
            return false;
    return true;
}

static Node *recalled(const Batcher *batcher, Steps steps, bool copied) {
    for (const Stacked *entry = batcher->stacked[steps.nodes[0]->id]; entry; entry = entry->next)
        if (entry->steps.count == steps.count && entry->copied <= copied &&
            !memcmp(entry->steps.nodes, steps.nodes, (size_t)steps.count * sizeof(Node *)))
            return entry->stack;
    return NULL;
}

static Node *remembered(Batcher *batcher, Steps steps, bool copied, Node *stack) {
    Stacked **first = &batcher->stacked[steps.nodes[0]->id];
    if (stack)
        *first = arena_copy(batcher->pass.arena, &(Stacked){steps, stack, copied, *first},
                            sizeof(Stacked));
    return stack;
}

static bool moves_evenly(Node *const *views, int step) {
    for (int row = 0; views[0]->kind == NODE_VIEW && row < views[0]->args[0]->shape.rank; row++) {
        const int64_t first = views[0]->view[row].offset;
        if (views[step]->view[row].offset != first + step * (views[1]->view[row].offset - first))
            return false;
    }
    return true;
}

static int leading_alike(Steps steps) {
    int count = 1;
    while (count < steps.count && nodes_alike(steps.nodes[count], steps.nodes[0]) &&
           moves_evenly(steps.nodes, count))
        count++;
    return count;
}

/* Two cheap proofs that no step depends on another: nothing else uses it, or depths are equal. */
static int leading_independent(const Batcher *batcher, Steps steps) {
    int unshared = 0, level = 1;
    while (steps.owned && unshared < steps.count &&
           batcher->pass.uses[steps.nodes[unshared]->id] == 1)
        unshared++;
    while (level < steps.count &&
           batcher->depth[steps.nodes[level]->id] == batcher->depth[steps.nodes[0]->id])
        level++;
    return (int)max_of(unshared, level);
}

/* The stack of any nodes of one shape, copied together where they cannot be batched. */
static Node *gathered(Batcher *batcher, Steps steps) {
    const int64_t fitting = batcher->byte_limit / node_bytes(steps.nodes[0]);
    if (fitting < steps.count)
        return only_first(batcher, fitting);
    Node *stack = recalled(batcher, steps, true);
    return stack ? stack : remembered(batcher, steps, true, joined(batcher, steps, NEW_AXIS));
}

static Node *batched_view(Batcher *batcher, Steps steps, bool may_copy) {
    const Node *first = steps.nodes[0], *second = steps.nodes[1];
    const Steps sources = arguments(batcher, steps, 0);
    const int shared = invariant(sources);
    Node *source = shared     ? batcher->pass.version[first->args[0]->id]
                   : may_copy ? gathered(batcher, sources)
                              : batched(batcher, sources);
    if (!source)
        return NULL;
    Affine rows[MAX_RANK + 1] = {{0, {1}}};
    for (int row = 0; row < first->args[0]->shape.rank; row++)
        rows[row + 1] =
            stacked_index(&first->view[row], second->view[row].offset - first->view[row].offset);
    return ir_padded_view(batcher->pass.graph, source, stacked_shape(first->shape, steps.count),
                          rows + shared, first->value);
}

/* Reading the weights once for all steps pays for copying a smaller operand together. */
static Node *batched_operand(Batcher *batcher, Steps contractions, int argument) {
    const Steps operand = arguments(batcher, contractions, argument);
    const Steps other = arguments(batcher, contractions, 1 - argument);
    Node *first = operand.nodes[0];
    const bool copy_pays = batcher->may_copy && invariant(other) && !invariant(operand) &&
                           first->kind == NODE_VIEW &&
                           node_bytes(first->args[0]) <= node_bytes(viewed(other.nodes[0]));
    if (copy_pays && leading_alike(operand) == operand.count)
        return batched_view(batcher, operand, true);
    return batched(batcher, operand);
}

/* A convolution's tuned kernels take one axis of images, so it is better left as it is. */
static bool can_batch(const Node *node) {
    if (node->kind == NODE_CONTRACT)
        return node->axes == 1 && node->arg_count == 2 && node->args[0]->shape.rank < MAX_RANK;
    return node->arg_count > 0 && node->kind != NODE_LOOP && node->kind != NODE_ATTENTION;
}

static Node *batched_operation(Batcher *batcher, Steps steps) {
    Node model = *steps.nodes[0];
    const bool rearranges = model.kind == NODE_RESHAPE || model.kind == NODE_CONCAT;
    int64_t usable = leading_independent(batcher, steps);
    if (!rearranges)
        usable = min_of(usable, batcher->byte_limit / node_bytes(&model));
    if (usable < steps.count)
        return only_first(batcher, usable);
    Node **args = NEW_ARRAY(batcher->pass.arena, Node *, model.arg_count);
    for (int i = 0; i < model.arg_count; i++) {
        args[i] = model.kind == NODE_CONTRACT ? batched_operand(batcher, steps, i)
                                              : batched(batcher, arguments(batcher, steps, i));
        if (!args[i])
            return NULL;
    }
    batcher->contraction |= model.kind == NODE_CONTRACT;
    model.shape = stacked_shape(model.shape, steps.count);
    model.axis += model.kind == NODE_CONCAT || model.kind == NODE_SCAN;
    return ir_with_args(batcher->pass.graph, &model, args);
}

static Node *batched_constants(Batcher *batcher, Steps steps) {
    const Node *first = steps.nodes[0];
    for (int step = 1; step < steps.count; step++)
        if (steps.nodes[step]->kind != NODE_CONST ||
            !shape_equal(&steps.nodes[step]->shape, &first->shape))
            return only_first(batcher, step);
    return stack_constants(batcher->pass.graph, steps.nodes, steps.count);
}

/* The stack of the steps, computed at once; or NULL, with `usable` set. */
static Node *batched(Batcher *batcher, Steps steps) {
    const Node *first = steps.nodes[0];
    if (first->shape.rank == MAX_RANK || batcher->nesting >= DEEPEST_STEP)
        return only_first(batcher, 0);
    if (first->kind == NODE_CONST)
        return batched_constants(batcher, steps);
    if (steps.nodes[1] == first) {
        int equal = 2;
        while (equal < steps.count && steps.nodes[equal] == first)
            equal++;
        if (equal < steps.count || node_is_tuple(first))
            return only_first(batcher, equal < steps.count ? equal : 0);
        return stack_repeated(batcher->pass.graph, batcher->pass.version[first->id], steps.count);
    }

    Node *stack = recalled(batcher, steps, false);
    if (stack)
        return stack;
    const int alike = can_batch(first) ? leading_alike(steps) : 0;
    if (alike < steps.count)
        return only_first(batcher, alike);
    batcher->nesting++;
    stack = first->kind == NODE_VIEW ? batched_view(batcher, steps, false)
                                     : batched_operation(batcher, steps);
    batcher->nesting--;
    return remembered(batcher, steps, false, stack);
}

/* The stack of as many leading steps as can be batched, if those are enough. */
static Node *longest_run(Batcher *batcher, Steps steps) {
    /* Trying the fewest first keeps the cost of a long irregular list linear. */
    if (steps.count < FEWEST_STEPS ||
        !batched(batcher, (Steps){steps.nodes, FEWEST_STEPS, steps.owned}))
        return NULL;
    for (; steps.count >= FEWEST_STEPS; steps.count = batcher->usable) {
        Node *stack = batched(batcher, steps);
        if (stack)
            return stack;
    }
    return NULL;
}

/* The steps of a stack end to end along their own `axis`. */
static Node *laid_along(Graph *graph, Node *stack, int axis) {
    const int rank = stack->shape.rank;
    const Axes order =
        axes_joined(axes_joined(axes_range(1, axis + 1), AXES(0)), axes_range(axis + 1, rank));
    Shape shape = {0};
    for (int i = 1; i < rank; i++)
        shape_append(&shape, stack->shape.dim[i] * (i == axis + 1 ? stack->shape.dim[0] : 1));
    return ir_reshape(graph, ir_permute(graph, stack, order), shape);
}

/* Has later users of a batched part, as in `return stack(ys), ys[-1]`, take it from the stack. */
static void share_steps(Batcher *batcher, Node *const *parts, Node *stack) {
    Pass *pass = &batcher->pass;
    for (int step = 0; step < stack->shape.dim[0]; step++) {
        Node *part = parts[step], *value = viewed(part);
        if (pass->uses[value->id] == 1 || node_elements(value) != node_elements(part) ||
            (value->kind != NODE_MAP && value->kind != NODE_CONTRACT) ||
            part != ir_reshape(pass->graph, value, part->shape))
            continue;
        pass->version[value->id] =
            ir_reshape(pass->graph, stack_step(pass->graph, stack, step), value->shape);
    }
}

/* The parts along `axis` or a NEW_AXIS, with each run batched. */
static Node *joined(Batcher *batcher, Steps parts, int axis) {
    Graph *graph = batcher->pass.graph;
    LIST(Node *) pieces = {0};
    for (int at = 0; at < parts.count;) {
        Node *stack =
            longest_run(batcher, (Steps){parts.nodes + at, parts.count - at, parts.owned});
        if (!stack) {
            Node *part = batcher->pass.version[parts.nodes[at++]->id];
            PUSH(batcher->pass.arena, pieces,
                 axis == NEW_AXIS ? stack_repeated(graph, part, 1) : part);
            continue;
        }
        if (axis != NEW_AXIS) {
            share_steps(batcher, parts.nodes + at, stack);
            batcher->longest_run = (int)max_of(batcher->longest_run, stack->shape.dim[0]);
        }
        PUSH(batcher->pass.arena, pieces,
             axis == NEW_AXIS ? stack : laid_along(graph, stack, axis));
        at += (int)stack->shape.dim[0];
    }
    return ir_concat(graph, pieces.items, pieces.count, axis == NEW_AXIS ? 0 : axis);
}

/* Whether `part` is an earlier state of a concat that grows, as in out = cat([out, y]). */
static bool is_absorbed(const Pass *pass, const Node *part, const Node *user) {
    return user->kind == NODE_CONCAT && part->kind == NODE_CONCAT && part->axis == user->axis &&
           pass->uses[part->id] == 1;
}

static Steps flattened_parts(const Pass *pass, Node *concat) {
    LIST(Node *) parts = {0}, pending = {0};
    PUSH(pass->arena, pending, concat);
    while (pending.count) {
        Node *node = pending.items[--pending.count];
        if (node != concat && !is_absorbed(pass, node, concat)) {
            PUSH(pass->arena, parts, node);
            continue;
        }
        for (int i = node->arg_count - 1; i >= 0; i--)
            PUSH(pass->arena, pending, node->args[i]);
    }
    return (Steps){parts.items, parts.count, true};
}

static void note_products(Graph *graph, int64_t steps) {
    graph_note(graph,
               formatted(graph->arena, "batched the products of %lld steps", (long long)steps));
}

static Batcher batcher_start(Graph *graph) {
    Batcher batcher = {.pass = pass_start(graph), .byte_limit = STACKED_BYTES_LIMIT};
    const Pass *pass = &batcher.pass;
    int *depth = batcher.depth = NEW_ARRAY(pass->arena, int, pass->known);
    batcher.stacked = NEW_ARRAY(pass->arena, Stacked *, pass->known);
    batcher.absorbed = NEW_ARRAY(pass->arena, bool, pass->known);
    for (int at = 0; at < pass->order.count; at++) {
        const Node *node = pass->order.items[at];
        for (int i = 0; i < node->arg_count; i++) {
            depth[node->id] = (int)max_of(depth[node->id], depth[node->args[i]->id] + 1);
            batcher.absorbed[node->args[i]->id] = is_absorbed(pass, node->args[i], node);
        }
    }
    return batcher;
}

static Node *visit_concat(void *context, Node *node) {
    Batcher *batcher = context;
    if (node->kind != NODE_CONCAT || batcher->absorbed[node->id])
        return NULL;
    batcher->byte_limit = max_of(STACKED_BYTES_LIMIT, node_bytes(node));
    batcher->longest_run = 0;
    batcher->contraction = false;
    Node *result = joined(batcher, flattened_parts(&batcher->pass, node), node->axis);
    if (batcher->longest_run && batcher->contraction)
        note_products(batcher->pass.graph, batcher->longest_run);
    return result;
}

void batch_concats(Graph *graph) {
    Batcher batcher = batcher_start(graph);
    batcher.may_copy = true;
    pass_run(&batcher.pass, visit_concat, &batcher);
}

typedef struct Sharers {
    LIST(Node *) contractions;
    int visited;
} Sharers;

typedef struct Hoister {
    Batcher batcher;
    Sharers *sharers; /* By id of their weights. */
} Hoister;

/* The contractions that share the weights of this one, if reading those is most of its cost. */
static Sharers *sharers_of(const Hoister *hoister, const Node *node) {
    if (node->kind != NODE_CONTRACT)
        return NULL;
    Node *weights = pass_shared_operand(&hoister->batcher.pass, node);
    return node_bytes(node) <= node_bytes(viewed(weights)) ? &hoister->sharers[weights->id] : NULL;
}

/* Without copying, a stack needs only what its first step needs, so it can be built this early. */
static Node *visit_contraction(void *context, Node *node) {
    Hoister *hoister = context;
    Pass *pass = &hoister->batcher.pass;
    Sharers *sharers = sharers_of(hoister, node);
    if (!sharers)
        return NULL;
    const int first = sharers->visited++;
    const Steps rest = {sharers->contractions.items + first, sharers->contractions.count - first,
                        false};
    Node *stack = pass->version[node->id] ? NULL : longest_run(&hoister->batcher, rest);
    for (int step = 0; stack && step < stack->shape.dim[0]; step++)
        pass->version[rest.nodes[step]->id] = stack_step(pass->graph, stack, step);
    if (stack)
        note_products(pass->graph, stack->shape.dim[0]);
    return pass->version[node->id];
}

void batch_contractions(Graph *graph) {
    Hoister hoister = {batcher_start(graph), NULL};
    Pass *pass = &hoister.batcher.pass;
    hoister.sharers = NEW_ARRAY(pass->arena, Sharers, pass->known);
    for (int at = 0; at < pass->order.count; at++) {
        Sharers *sharers = sharers_of(&hoister, pass->order.items[at]);
        if (sharers)
            PUSH(pass->arena, sharers->contractions, pass->order.items[at]);
    }
    pass_run(pass, visit_contraction, &hoister);
}
