#include "runtime/summary.h"

#include "base/integers.h"
#include "ir/attention.h"

enum { WINDOWS = OP_COUNT, GATHERS }; /* Counted after the operations. */

typedef struct Census {
    const Plan *plan;
    int *counted_by; /* By node id: the latest kernel, from 1, to count the node. */
    int kernel;
    int ops[OP_COUNT + 2];
    int64_t bytes;
} Census;

/* Counts what computing `elements` of a node reads and does. */
static void count_node(Census *census, const Node *node, int64_t elements, bool is_produced) {
    if (node->id < census->plan->planned_nodes) {
        if (census->counted_by[node->id] == census->kernel && !is_produced)
            return;
        census->counted_by[node->id] = census->kernel;
    }
    elements = min_of(elements, node_elements(node));
    if (!is_produced && plan_place(census->plan, node)) {
        census->bytes += elements * dtype_size(node->dtype);
        return;
    }
    census->ops[node->op] += node->kind == NODE_MAP;
    census->ops[WINDOWS] += node->kind == NODE_REDUCE;
    census->ops[GATHERS] += node->kind == NODE_GATHER;
    for (int i = 0; i < node->arg_count; i++)
        count_node(census, node->args[i], node->kind == NODE_REDUCE ? INT64_MAX : elements, false);
}

/* Lists the operations counted so far, and starts afresh. */
static void list_ops(Census *census, Text *text, const char *label) {
    const char *separator = formatted(text->arena, "%s%s: ", text->length ? "; " : "", label);
    for (int op = 0; op <= GATHERS; op++) {
        int *count = &census->ops[op];
        if (!*count)
            continue;
        text_add(text, "%s%s", separator,
                 op == WINDOWS   ? "window"
                 : op == GATHERS ? "gather"
                                 : op_info((Op)op)->name);
        if (*count > 1)
            text_add(text, " x%d", *count);
        separator = ", ";
        *count = 0;
    }
}

static int64_t count_flops(const Kernel *kernel) {
    const Node *root = kernel->root;
    if (kernel->family == FAMILY_ATTENTION)
        return 2 * (node_elements(root) + node_elements(root->args[ATTENTION_QUERY])) *
               root->args[ATTENTION_KEY]->shape.dim[1];
    if (kernel->family == FAMILY_LOOP)
        return 2 * node_elements(root) * root->shape.dim[2] * root->cell->gates;
    return kernel->family == FAMILY_CONTRACT ? 2 * node_elements(root->args[CONTRACT_A]) : 0;
}

static void count_kernel(Census *census, Text *fused, const Kernel *kernel) {
    const Node *work = kernel->work;
    if (kernel->family != FAMILY_MAP) {
        for (int i = 0; i < (work->kind == NODE_CONTRACT ? 2 : work->arg_count); i++)
            count_node(census, work->args[i], INT64_MAX, false);
        list_ops(census, fused, "prologue");
        census->counted_by[kernel->root->id] = census->kernel;
    }
    for (int i = kernel->family != FAMILY_MAP; i < kernel->epilogue.count; i++)
        count_node(census, kernel->epilogue.items[i], INT64_MAX, true);
    list_ops(census, fused, kernel->family == FAMILY_MAP ? "body" : "epilogue");
}

static KernelSummary summarise(Arena *arena, Census *census, const Kernel *kernel) {
    static const char *const families[] = {"map",  "reduce", "scan",      "contract",
                                           "loop", "reduce", "attention", "scatter"};
    Text fused = {.arena = arena};
    census->bytes = 0;
    if (kernel->lead)
        count_kernel(census, &fused, kernel->lead);
    if (kernel->family != FAMILY_PASSES)
        count_kernel(census, &fused, kernel);
    for (int i = 0; i < kernel->passes.count; i++)
        count_kernel(census, &fused, kernel->passes.items[i].kernel);
    for (int i = 0; i < kernel->stores.count; i++) {
        const Node *stored = kernel->stores.items[i].node;
        if (!plan_is_alarm(census->plan, kernel->stores.items[i].place.buffer))
            census->bytes += node_elements(stored) * dtype_size(stored->dtype);
    }
    if (kernel->bands)
        text_add(&fused, "%sin %lld bands", fused.length ? "; " : "",
                 (long long)bands_total(kernel->bands));
    return (KernelSummary){.family = families[kernel->family],
                           .fused = text_string(&fused),
                           .flops = count_flops(kernel) * bands_total(kernel->bands),
                           .bytes = census->bytes * bands_total(kernel->bands),
                           .tf32 = kernel->root->tf32,
                           .conditional = kernel->condition};
}

KernelSummary *summarise_kernels(Arena *arena, const Plan *plan) {
    KernelSummary *summaries = NEW_ARRAY(arena, KernelSummary, plan->kernels.count);
    Census census = {.plan = plan, .counted_by = NEW_ARRAY(plan->arena, int, plan->planned_nodes)};
    for (int i = 0; i < plan->kernels.count; i++) {
        census.kernel = i + 1;
        summaries[i] = summarise(arena, &census, plan->kernels.items[i]);
    }
    return summaries;
}
