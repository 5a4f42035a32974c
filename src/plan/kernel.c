/* Making kernels, and questions about one. */
#include "plan/planner.h"

#include "ir/view.h"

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

Node *copy_of(Graph *graph, Node *x) {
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

Kernel *new_kernel(Plan *plan, Node *root) {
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

Kernel *repair_kernel(Plan *plan, const Kernel *contraction) {
    Node **args = contraction->root->args;
    Kernel *repair = NEW(plan->arena, Kernel);
    *repair = sum_of_products(plan, contraction, args[CONTRACT_DIRECT_A], args[CONTRACT_DIRECT_B]);
    repair->condition = args[CONTRACT_UNSAFE];
    return repair;
}
