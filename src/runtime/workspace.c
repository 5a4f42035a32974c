/* The largest temporary is placed first, and each takes the lowest gap among those that it meets.
 * In order of time, small ones would cut up the space that a large one needs later. */
#include "runtime/workspace.h"

#include "base/integers.h"

#include <stdlib.h>

/* Tenants are listed for each span of this many moments, so that each looks only at those near. */
enum { SPAN = 16 };

typedef LIST(Tenant *) Tenants;

static int by_size(const void *a, const void *b) {
    const Tenant *x = *(Tenant *const *)a, *y = *(Tenant *const *)b;
    return x->bytes != y->bytes ? (x->bytes < y->bytes) - (x->bytes > y->bytes) : (x > y) - (x < y);
}

static int by_offset(const void *a, const void *b) {
    const Tenant *x = *(Tenant *const *)a, *y = *(Tenant *const *)b;
    return (x->offset > y->offset) - (x->offset < y->offset);
}

static int64_t end_of(const Tenant *tenant) {
    return round_up(tenant->offset + tenant->bytes, TEMPORARY_ALIGNMENT);
}

static void move_in(Arena *arena, Tenants *spans, Tenants *met, Tenant *tenant) {
    met->count = 0;
    for (int span = tenant->first / SPAN; span <= tenant->last / SPAN; span++) {
        for (int i = 0; i < spans[span].count; i++) {
            Tenant *other = spans[span].items[i];
            const int64_t start = max_of(other->first, tenant->first);
            if (start <= min_of(other->last, tenant->last) && start / SPAN == span)
                PUSH(arena, *met, other);
        }
        PUSH(arena, spans[span], tenant);
    }
    if (met->count)
        qsort((void *)met->items, (size_t)met->count, sizeof(Tenant *), by_offset);
    tenant->offset = 0;
    for (int i = 0; i < met->count && met->items[i]->offset < tenant->offset + tenant->bytes; i++)
        tenant->offset = max_of(tenant->offset, end_of(met->items[i]));
}

int64_t place_tenants(Arena *arena, Tenant *tenants, int count) {
    Tenant **order = NEW_ARRAY(arena, Tenant *, count);
    int64_t last = 0, total = 0;
    for (int i = 0; i < count; i++) {
        order[i] = &tenants[i];
        last = max_of(last, tenants[i].last);
    }
    qsort((void *)order, (size_t)count, sizeof(Tenant *), by_size);
    Tenants *spans = NEW_ARRAY(arena, Tenants, last / SPAN + 1), met = {0};
    for (int i = 0; i < count && order[i]->bytes; i++) {
        move_in(arena, spans, &met, order[i]);
        total = max_of(total, end_of(order[i]));
    }
    return total;
}

/* The launches of one stretch of bands take turns, and so share a moment. */
int64_t lay_out_workspace(const Schedule *schedule, int first_temporary, int64_t *offsets) {
    const Plan *plan = schedule->plan;
    const Launch *launches = schedule->launches.items;
    Tenant *tenants = NEW_ARRAY(plan->arena, Tenant, plan->buffers.count);
    for (int at = 0, moment = 0; at < schedule->launches.count; at++) {
        const int stretch = launches[at].turn.stretch;
        moment += !at || !stretch || stretch != launches[at - 1].turn.stretch;
        for (int i = 0; i < launches[at].operand_count; i++) {
            const int buffer = launches[at].operands[i].buffer;
            Tenant *tenant = &tenants[buffer];
            if (buffer >= first_temporary)
                *tenant = (Tenant){plan->buffers.items[buffer].bytes,
                                   tenant->first ? tenant->first : moment, moment};
        }
    }
    const int64_t total = place_tenants(plan->arena, tenants, plan->buffers.count);
    for (int buffer = 0; buffer < plan->buffers.count; buffer++)
        offsets[buffer] = tenants[buffer].offset;
    return total;
}
