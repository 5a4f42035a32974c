/* The largest temporary is placed first, and each takes the lowest gap among those that it meets.
 * In order of time, small ones would cut up the space that a large one needs later. */
#include "runtime/workspace.h"

#include "base/integers.h"

#include <stdlib.h>

/* Tenants are listed for each span of this many moments, so that each looks only at those near. */
enum { SPAN = 16 };

/* The search for a gap is quadratic. Past these many it ends, and a tenant goes above the rest. */
enum { MOST_IN_SPAN = 512, MOST_MET = 4096 };

typedef LIST(Tenant *) Tenants;

typedef struct Span {
    Tenants starting, staying; /* Those whose first moment is in it, and before it. */
    int64_t top;               /* The end of the highest, listed or not. */
} Span;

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

static bool is_crowded(const Span *span) {
    return span->starting.count + span->staying.count >= MOST_IN_SPAN;
}

static void add_met(Arena *arena, Tenants *met, const Tenants *others, const Tenant *tenant) {
    for (int i = 0; i < others->count; i++)
        if (others->items[i]->first <= tenant->last && tenant->first <= others->items[i]->last)
            PUSH(arena, *met, others->items[i]);
}

static int64_t lowest_gap(Tenants *met, int64_t bytes) {
    if (met->count)
        qsort((void *)met->items, (size_t)met->count, sizeof(Tenant *), by_offset);
    int64_t offset = 0;
    for (int i = 0; i < met->count && met->items[i]->offset < offset + bytes; i++)
        offset = max_of(offset, end_of(met->items[i]));
    return offset;
}

static void move_in(Arena *arena, Span *spans, Tenants *met, Tenant *tenant) {
    Span *first = &spans[tenant->first / SPAN], *last = &spans[tenant->last / SPAN];
    int64_t top = 0;
    bool searches = true;
    for (const Span *span = first; span <= last; span++) {
        top = max_of(top, span->top);
        searches &= !is_crowded(span);
    }
    met->count = 0;
    if (searches)
        add_met(arena, met, &first->staying, tenant);
    for (const Span *span = first; searches && span <= last; span++) {
        add_met(arena, met, &span->starting, tenant);
        searches = met->count <= MOST_MET;
    }
    tenant->offset = searches ? lowest_gap(met, tenant->bytes) : top;
    const int64_t end = end_of(tenant);
    for (Span *span = first; span <= last; span++) {
        span->top = max_of(span->top, end);
        Tenants *list = span == first ? &span->starting : &span->staying;
        if (!is_crowded(span))
            PUSH(arena, *list, tenant);
    }
}

int64_t place_tenants(Arena *arena, Tenant *tenants, int count) {
    Tenant **order = NEW_ARRAY(arena, Tenant *, count);
    int64_t last = 0, total = 0;
    for (int i = 0; i < count; i++) {
        order[i] = &tenants[i];
        last = max_of(last, tenants[i].last);
    }
    qsort((void *)order, (size_t)count, sizeof(Tenant *), by_size);
    Span *spans = NEW_ARRAY(arena, Span, last / SPAN + 1);
    Tenants met = {0};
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
