#include "runtime/workspace.h"

#include "base/integers.h"

#include <string.h>

typedef struct Tenant {
    int64_t start, end;
    int last_launch;
} Tenant;

typedef LIST(Tenant) Tenants; /* By start. */

static void evict_before(Tenants *tenants, int launch) {
    int kept = 0;
    for (int i = 0; i < tenants->count; i++)
        if (tenants->items[i].last_launch >= launch)
            tenants->items[kept++] = tenants->items[i];
    tenants->count = kept;
}

/* Takes the first gap that fits. */
static Tenant move_in(Arena *arena, Tenants *tenants, int64_t bytes, int last_launch) {
    int64_t start = 0;
    int at = 0;
    for (; at < tenants->count && tenants->items[at].start - start < bytes; at++)
        start = tenants->items[at].end;
    const Tenant tenant = {start, start + bytes, last_launch};
    PUSH(arena, *tenants, tenant);
    memmove(tenants->items + at + 1, tenants->items + at,
            (size_t)(tenants->count - 1 - at) * sizeof tenant);
    return tenants->items[at] = tenant;
}

int64_t lay_out_workspace(const Schedule *schedule, int first_temporary, int64_t *offsets) {
    const Plan *plan = schedule->plan;
    const Launch *launches = schedule->launches.items;
    int *last_launch = NEW_ARRAY(plan->arena, int, plan->buffers.count);
    bool *placed = NEW_ARRAY(plan->arena, bool, plan->buffers.count);
    for (int launch = 0; launch < schedule->launches.count; launch++)
        for (int i = 0; i < launches[launch].operand_count; i++)
            last_launch[launches[launch].operands[i].buffer] = launch;

    Tenants tenants = {0};
    int64_t total = 0;
    for (int launch = 0; launch < schedule->launches.count; launch++) {
        evict_before(&tenants, launch);
        for (int i = 0; i < launches[launch].operand_count; i++) {
            const int buffer = launches[launch].operands[i].buffer;
            if (buffer < first_temporary || placed[buffer])
                continue;
            const int64_t bytes = round_up(plan->buffers.items[buffer].bytes, TEMPORARY_ALIGNMENT);
            const Tenant tenant = move_in(plan->arena, &tenants, bytes, last_launch[buffer]);
            offsets[buffer] = tenant.start;
            placed[buffer] = true;
            total = max_of(total, tenant.end);
        }
    }
    return total;
}
