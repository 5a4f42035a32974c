#include "plan/reads.h"

static void add_reads(Reads *reads, const Node *node) {
    if (reads->seen_by.items[node->id] == reads->walk)
        return;
    reads->seen_by.items[node->id] = reads->walk;
    const Place *place = plan_place(reads->plan, node);
    if (place)
        PUSH(reads->plan->arena, reads->buffers, place->buffer);
    for (int i = 0; !place && i < node->arg_count; i++)
        add_reads(reads, node->args[i]);
}

void find_reads(Reads *reads, const Kernel *kernel) {
    const Plan *plan = reads->plan;
    EXTEND(plan->arena, reads->seen_by, plan->graph->nodes.count);
    reads->buffers.count = 0;
    reads->walk++;
    for (int member = 0; member < kernel->epilogue.count; member++) {
        const Node *node = kernel->epilogue.items[member];
        for (int i = 0; i < node->arg_count; i++)
            add_reads(reads, node->args[i]);
        reads->seen_by.items[node->id] = reads->walk;
    }
    if (kernel->condition)
        add_reads(reads, kernel->condition);
}
