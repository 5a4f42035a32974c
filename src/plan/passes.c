/* A chain starts at a float32 reduce. A later reduce or map joins it if it has as many elements and
 * each of them needs the chain's results for one row only, its own; a map ends the chain. A reduce
 * of the same rows of the same tensor joins too, though it needs no result. Other kernels in
 * between run first, provided that they need nothing of the chain. A map that has just made what
 * the first reduce reads becomes its prologue.
 *
 * No kernel that updates an input takes part, so the passes may run row by row in any order. */
#include "plan/passes.h"

#include "base/integers.h"
#include "ir/view.h"
#include "plan/fusion.h"
#include "plan/reads.h"
#include "plan/row_map.h"

#include <string.h>

enum { MOST_KERNELS_BETWEEN = 8 };

typedef struct Merger {
    Plan *plan;
    int walk;
    int *seen_by;     /* By node id: the latest walk, or chain, to reach the node. */
    RowMap **maps;    /* By node id, for the nodes that the chain has reached. */
    int *last_reader; /* By buffer: the position of the last kernel to read it. */
    LIST(RowPass) chain;
    int64_t rows, elements;
} Merger;

static void find_last_readers(Merger *merger) {
    Reads reads = {merger->plan};
    for (int position = 0; position < merger->plan->kernels.count; position++) {
        find_reads(&reads, merger->plan->kernels.items[position]);
        for (int i = 0; i < reads.buffers.count; i++) {
            const int read = reads.buffers.items[i];
            const Buffer *buffer = &merger->plan->buffers.items[read];
            merger->last_reader[buffer->slides ? buffer->slides_over : read] = position;
        }
    }
}

static const RowMap *set_map(Merger *merger, const Node *node, RowMap map) {
    if (!merger->maps[node->id])
        merger->maps[node->id] = NEW(merger->plan->arena, RowMap);
    merger->seen_by[node->id] = merger->walk;
    *merger->maps[node->id] = map;
    return merger->maps[node->id];
}

static const RowMap *map_of(Merger *merger, const Node *node);

static RowMap map_from_arguments(Merger *merger, const Node *node) {
    RowMap args = {ON_NO_ROW};
    for (int i = 0; i < node->arg_count; i++)
        args = row_map_joined(&args, map_of(merger, node->args[i]));
    return row_map_through(node, &args);
}

/* The chain's own nodes are given their maps as they join. */
static const RowMap *map_of(Merger *merger, const Node *node) {
    if (merger->seen_by[node->id] == merger->walk)
        return merger->maps[node->id];
    const Place *place = plan_place(merger->plan, node);
    if (!place)
        return set_map(merger, node, map_from_arguments(merger, node));
    bool has_part_written = false; /* As a concat may. */
    for (int i = 0; i < merger->chain.count; i++)
        has_part_written |= kernel_writes(merger->chain.items[i].kernel, place->buffer);
    return set_map(merger, node, (RowMap){has_part_written ? ON_ANY_ROWS : ON_NO_ROW});
}

static bool needs_chain(Merger *merger, const Kernel *kernel) {
    for (int i = 0; i < kernel->epilogue.count; i++)
        if (map_from_arguments(merger, kernel->epilogue.items[i]).dependence != ON_NO_ROW)
            return true;
    return false;
}

static bool can_be_pass(const Plan *plan, const Kernel *kernel) {
    const Node *root = kernel->root;
    if (kernel->condition || kernel_updates_input(plan, kernel))
        return false;
    if (root->kind != NODE_REDUCE)
        return kernel->family == FAMILY_MAP;
    return root->dtype == F32 && root->reducer != REDUCE_PRODUCT &&
           !reducer_finds_position(root->reducer);
}

static bool reads_tensor(const Plan *plan, const Node *node, const Node *tensor) {
    for (int i = 0; !plan_place(plan, node) && i < node->arg_count; i++)
        if (reads_tensor(plan, node->args[i], tensor))
            return true;
    return node == tensor;
}

/* Whether `x` and `y` both read some tensor in memory that has at least `elements`. */
static bool share_tensor(const Plan *plan, const Node *x, const Node *y, int64_t elements) {
    if (plan_place(plan, x))
        return node_elements(x) >= elements && reads_tensor(plan, y, x);
    for (int i = 0; i < x->arg_count; i++)
        if (share_tensor(plan, x->args[i], y, elements))
            return true;
    return false;
}

static bool are_viewed_alike(const Node *a, const Node *b) {
    if (a->kind != NODE_VIEW || b->kind != NODE_VIEW)
        return a->kind != NODE_VIEW && b->kind != NODE_VIEW;
    const Shape *source = &a->args[0]->shape;
    return shape_equal(source, &b->args[0]->shape) &&
           !memcmp(a->view, b->view, (size_t)source->rank * sizeof(Affine));
}

static bool reduces_same_rows(const Merger *merger, const Node *root) {
    const Node *first = merger->chain.items[0].kernel->root;
    if (root->kind != NODE_REDUCE || root->axes != first->axes)
        return false;
    const Node *x = root->args[0], *y = first->args[0];
    return shape_equal(&x->shape, &y->shape) && are_viewed_alike(x, y) &&
           share_tensor(merger->plan, x, y, merger->elements);
}

/* `elements` is the map of what the pass goes over. */
static bool join_chain(Merger *merger, Kernel *kernel, RowMap elements) {
    const Node *root = kernel->root, *domain = pass_domain(kernel);
    RowPass pass = {kernel};
    if (merger->chain.count && merger->chain.items[0].kernel->root->frozen && !root->frozen)
        return false;
    if (node_elements(domain) != merger->elements ||
        (domain != root && node_elements(root) != merger->rows) ||
        !row_map_arrange(&elements, &domain->shape, merger->rows, &pass.digits, &pass.order))
        return false;
    for (int i = 0; i < kernel->epilogue.count; i++) {
        const Node *node = kernel->epilogue.items[i];
        const RowMap map = i                ? map_from_arguments(merger, node)
                           : domain == root ? elements
                                            : row_map_through(root, &elements);
        if (set_map(merger, node, map)->dependence != ON_ONE_ROW)
            return false;
    }
    PUSH(merger->plan->arena, merger->chain, pass);
    return true;
}

/* Returns the position of the chain's last kernel. */
static int grow_chain(Merger *merger, int first) {
    const Plan *plan = merger->plan;
    Kernel *kernel = plan->kernels.items[first];
    merger->chain = (__typeof__(merger->chain)){0};
    if (kernel->root->kind != NODE_REDUCE || !can_be_pass(plan, kernel))
        return first;
    merger->walk++;
    merger->rows = node_elements(kernel->root);
    merger->elements = node_elements(kernel->root->args[0]);
    const RowMap in_order = rows_in_order(merger->rows, merger->elements / merger->rows);
    if (!join_chain(merger, kernel, in_order))
        return first;

    int last = first;
    for (int next = first + 1; next < plan->kernels.count && next - last <= MOST_KERNELS_BETWEEN &&
                               merger->chain.count < MOST_PASSES;
         next++) {
        kernel = plan->kernels.items[next];
        if (kernel->bands != plan->kernels.items[first]->bands)
            break;
        const Node *root = kernel->root;
        const bool suits = can_be_pass(plan, kernel);
        if (!needs_chain(merger, kernel) && !kernel_updates_input(plan, kernel) &&
            !(suits && reduces_same_rows(merger, root)))
            continue;
        if (!suits)
            break;
        RowMap elements = root->kind == NODE_REDUCE ? *map_of(merger, root->args[0])
                                                    : map_from_arguments(merger, root);
        if (elements.dependence == ON_NO_ROW && reduces_same_rows(merger, root))
            elements = in_order;
        if (!join_chain(merger, kernel, elements))
            break;
        last = next;
        if (root->kind != NODE_REDUCE)
            break;
    }
    return last;
}

/* Whether each element of `node` reads one element of `tensor`, its own, and no other. */
static bool covers(const Plan *plan, const Node *node, const Node *tensor) {
    if (plan_place(plan, node) || (node->kind != NODE_MAP && !node_is_bijective(node)))
        return node == tensor;
    const Node *path = NULL;
    for (int i = 0; i < node->arg_count; i++) {
        if (!reads_tensor(plan, node->args[i], tensor))
            continue;
        if (path && path != node->args[i])
            return false;
        path = node->args[i];
    }
    return path && covers(plan, path, tensor);
}

/* Whether a map can be the prologue of the chain that comes right after it. */
static bool can_lead(const Merger *merger, const Kernel *map) {
    const Plan *plan = merger->plan;
    if (map->family != FAMILY_MAP || map->stores.count != 1 ||
        map->bands != merger->chain.items[0].kernel->bands || kernel_updates_input(plan, map))
        return false;
    const Store *store = map->stores.items;
    const bool fills_buffer = plan->buffers.items[store->place.buffer].bytes ==
                              node_elements(store->node) * dtype_size(store->node->dtype);
    return fills_buffer && covers(plan, merger->chain.items[0].kernel->root->args[0], store->node);
}

static bool is_needed_after(const Merger *merger, const Store *store, int last) {
    const int buffer = store->place.buffer;
    return buffer < plan_first_temporary(merger->plan) ||
           merger->plan->buffers.items[buffer].slides || merger->last_reader[buffer] > last;
}

/* Results that only the chain reads stay out of memory. */
static Kernel *merged_kernel(const Merger *merger, const Kernel *lead, int last) {
    const Plan *plan = merger->plan;
    Kernel *merged = NEW(plan->arena, Kernel);
    merged->family = FAMILY_PASSES;
    merged->work = merger->chain.items[0].kernel->root;
    merged->root = merged->work->args[0];
    merged->lead = lead;
    merged->bands = merger->chain.items[0].kernel->bands;
    merged->stores_lead = lead && is_needed_after(merger, lead->stores.items, last);
    if (merged->stores_lead)
        PUSH(plan->arena, merged->stores, lead->stores.items[0]);
    for (int i = 0; i < merger->chain.count; i++) {
        RowPass pass = merger->chain.items[i];
        const Kernel *alone = pass.kernel;
        pass.kernel = NEW(plan->arena, Kernel);
        *pass.kernel = (Kernel){alone->family, alone->root, alone->work, NULL, alone->epilogue};
        for (int at = 0; at < alone->stores.count; at++) {
            const Store *store = &alone->stores.items[at];
            if (alone->root->kind == NODE_REDUCE)
                PUSH(plan->arena, merged->known, store->node);
            if (is_needed_after(merger, store, last)) {
                PUSH(plan->arena, pass.kernel->stores, *store);
                PUSH(plan->arena, merged->stores, *store);
            }
        }
        PUSH(plan->arena, merged->passes, pass);
    }
    return merged;
}

static bool in_chain(const Merger *merger, const Kernel *kernel) {
    for (int i = 0; i < merger->chain.count; i++)
        if (merger->chain.items[i].kernel == kernel)
            return true;
    return false;
}

void merge_passes(Plan *plan, Judge judge) {
    const int nodes = plan->graph->nodes.count;
    Merger merger = {.plan = plan,
                     .seen_by = NEW_ARRAY(plan->arena, int, nodes),
                     .maps = NEW_ARRAY(plan->arena, RowMap *, nodes),
                     .last_reader = NEW_ARRAY(plan->arena, int, plan->buffers.count)};
    find_last_readers(&merger);
    Kernel **kernels = plan->kernels.items;
    int kept = 0;
    for (int first = 0; first < plan->kernels.count; first++) {
        const int last = grow_chain(&merger, first);
        /* Alone, an exp_sum may still be quicker as two sweeps than as one that rescales. */
        const bool offered =
            last > first || (merger.chain.count && kernels[first]->root->reducer == REDUCE_EXP_SUM);
        /* A kernel in between might read what the map stores. */
        const bool led = offered && kept && last - first < merger.chain.count &&
                         can_lead(&merger, kernels[kept - 1]);
        Kernel *merged =
            offered ? merged_kernel(&merger, led ? kernels[kept - 1] : NULL, last) : NULL;
        const char *objection = merged ? judge.objection(judge.context, plan, merged) : NULL;
        if (objection && last > first)
            graph_note(plan->graph,
                       formatted(plan->arena,
                                 "declined: %s and the next pass over its rows stay apart: %s",
                                 describe_root(plan->arena, merged->work), objection));
        if (!merged || objection) {
            kernels[kept++] = kernels[first];
            continue;
        }
        kept -= led;
        for (int between = first; between < last; between++)
            if (!in_chain(&merger, kernels[between]))
                kernels[kept++] = kernels[between];
        kernels[kept++] = merged;
        first = last;
    }
    plan->kernels.count = kept;
}
