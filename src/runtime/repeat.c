#include "runtime/repeat.h"

#include "base/integers.h"
#include "runtime/workspace.h"

#include <string.h>

enum { PAGE_BYTES = 4096 };

typedef struct Repeater {
    Plan *plan;
    int *tenant_of;  /* By buffer, from 1, if it does not slide and a repeating launch writes it. */
    Tenant *tenants; /* Of the current stretch. */
    int tenant_count;
} Repeater;

/* One that has nothing to do with any band, as packing the weights has not, runs once. */
static bool starts_to_repeat(Repeater *r, Launch *launch) {
    const Buffer *buffers = r->plan->buffers.items;
    if (launch->turn.repeats)
        return false;
    for (int i = 0; i < launch->operand_count; i++) {
        const int buffer = launch->operands[i].buffer;
        launch->turn.repeats |=
            buffers[buffer].slides || buffers[buffer].is_private || r->tenant_of[buffer];
    }
    for (int i = 0; launch->turn.repeats && i < launch->operand_count; i++) {
        const int buffer = launch->operands[i].buffer;
        if (launch->operands[i].written && !buffers[buffer].slides && !r->tenant_of[buffer]) {
            REQUIRE(buffer >= plan_first_temporary(r->plan));
            r->tenants[r->tenant_count++] = (Tenant){buffers[buffer].bytes};
            r->tenant_of[buffer] = r->tenant_count;
        }
    }
    return launch->turn.repeats;
}

/* Returns the bytes that each worker needs. */
static int64_t place_private_buffers(Repeater *r, Launch *launches, int count) {
    r->tenant_count = 0;
    for (bool again = true; again;) {
        again = false;
        for (int at = 0; at < count; at++)
            again |= starts_to_repeat(r, &launches[at]);
    }
    for (int at = 0; at < count; at++) {
        for (int i = 0; i < launches[at].operand_count; i++) {
            const int number = r->tenant_of[launches[at].operands[i].buffer];
            if (!number)
                continue;
            Tenant *tenant = &r->tenants[number - 1];
            *tenant = (Tenant){tenant->bytes, tenant->first ? tenant->first : at + 1, at + 1};
        }
    }
    return round_up(place_tenants(r->plan->arena, r->tenants, r->tenant_count), PAGE_BYTES);
}

static void repeat_stretch(Repeater *r, Launch *launches, int count) {
    Plan *plan = r->plan;
    const int64_t bytes = place_private_buffers(r, launches, count);
    const int block = plan_add_buffer(plan, bytes * launches->turn.bands.workers);
    for (Launch *launch = launches; launch < launches + count; launch++) {
        Operand *operands = arena_copy(plan->arena, launch->operands,
                                       (size_t)launch->operand_count * sizeof(Operand));
        for (Operand *operand = operands; operand < operands + launch->operand_count; operand++) {
            const Buffer *buffer = &plan->buffers.items[operand->buffer];
            const int tenant = r->tenant_of[operand->buffer];
            memcpy(operand->advance, buffer->advance, sizeof operand->advance);
            if (buffer->slides)
                operand->buffer = buffer->slides_over;
            if (tenant) {
                operand->buffer = block;
                operand->offset += r->tenants[tenant - 1].offset;
                operand->worker_stride = bytes;
            }
        }
        launch->operands = operands;
    }
}

void repeat_launches(Schedule *schedule) {
    Plan *plan = schedule->plan;
    Launch *launches = schedule->launches.items;
    Repeater repeater = {plan, NEW_ARRAY(plan->arena, int, plan->buffers.count),
                         NEW_ARRAY(plan->arena, Tenant, plan->buffers.count)};
    for (int first = 0, end; first < schedule->launches.count; first = end) {
        const Bands *bands = plan->kernels.items[launches[first].kernel]->bands;
        for (end = first; end < schedule->launches.count &&
                          plan->kernels.items[launches[end].kernel]->bands == bands;
             end++)
            launches[end].turn = bands ? (Turn){first + 1, *bands} : (Turn){0};
        if (bands)
            repeat_stretch(&repeater, &launches[first], end - first);
    }
}
