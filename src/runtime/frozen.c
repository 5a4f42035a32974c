/* Such launches fall into groups that share no temporary. A group is the unit that is kept, and is
 * known by a key that spells out all that it does. */
#include "runtime/frozen.h"

#include "base/integers.h"

#include <inttypes.h>
#include <string.h>

/* Work that swells its weights more than this, as a broadcast over the batch does, is not kept. */
enum { MOST_GROWTH = 8, SMALL_BYTES = 1 << 20 };

typedef struct Preparation {
    Shared shared;
    const char *key; /* Null until the work is done. */
    char **kept;     /* In the order of the group's temporaries. */
} Preparation;

typedef struct Group {
    LIST(int) launches, temporaries;
    int64_t frozen_bytes;
} Group;

typedef struct Freezer {
    Session *session;
    Backend *backend;
    const Schedule *schedule;
    const Step *steps;
    Arena *arena;
    int first_temporary;
    bool *early;    /* By launch: whether it could be run ahead. */
    bool *wanted;   /* By buffer: whether another kind of launch reads it. */
    char **address; /* By buffer. */
} Freezer;

/* A buffer changes from call to call if the caller has it, or a launch that reads such writes it.
 */
static void find_early_launches(Freezer *f) {
    const int launches = f->schedule->launches.count, buffers = f->schedule->plan->buffers.count;
    bool *changes = NEW_ARRAY(f->arena, bool, buffers);
    for (int buffer = 0; buffer < f->first_temporary; buffer++)
        changes[buffer] = !f->address[buffer];
    memset(f->early, true, (size_t)launches);
    for (bool again = true; again;) {
        again = false;
        for (int i = 0; i < launches; i++) {
            const Launch *launch = &f->steps[i].launch;
            bool late = f->early[i] && launch->turn.repeats;
            for (int slot = 0; f->early[i] && slot < launch->operand_count; slot++)
                late |= changes[launch->operands[slot].buffer];
            for (int slot = 0; late && slot < launch->operand_count; slot++) {
                changes[launch->operands[slot].buffer] |= launch->operands[slot].written;
                f->wanted[launch->operands[slot].buffer] = true;
            }
            f->early[i] &= !late;
            again |= late;
        }
    }
}

static int leader_of(int *leaders, int launch) {
    while (leaders[launch] != launch)
        launch = leaders[launch] = leaders[leaders[launch]];
    return launch;
}

/* By launch. Most are empty. */
static Group *find_groups(const Freezer *f) {
    const Plan *plan = f->schedule->plan;
    const int launches = f->schedule->launches.count;
    int *leaders = NEW_ARRAY(f->arena, int, launches);
    int *after_first_use = NEW_ARRAY(f->arena, int, plan->buffers.count);
    for (int i = 0; i < launches; i++) {
        leaders[i] = i;
        for (int slot = 0; f->early[i] && slot < f->steps[i].launch.operand_count; slot++) {
            const int buffer = f->steps[i].launch.operands[slot].buffer;
            if (buffer >= f->first_temporary && after_first_use[buffer])
                leaders[leader_of(leaders, after_first_use[buffer] - 1)] = i;
            else
                after_first_use[buffer] = i + 1;
        }
    }
    Group *groups = NEW_ARRAY(f->arena, Group, launches);
    for (int i = 0; i < launches; i++) {
        if (!f->early[i])
            continue;
        Group *group = &groups[leader_of(leaders, i)];
        PUSH(f->arena, group->launches, i);
        for (int slot = 0; slot < f->steps[i].launch.operand_count; slot++) {
            const int buffer = f->steps[i].launch.operands[slot].buffer;
            if (buffer < f->first_temporary)
                group->frozen_bytes += plan->buffers.items[buffer].bytes;
            else if (after_first_use[buffer] == i + 1)
                PUSH(f->arena, group->temporaries, buffer);
        }
    }
    return groups;
}

static bool worth_keeping(const Freezer *f, const Group *group) {
    int64_t bytes = 0;
    for (int i = 0; i < group->temporaries.count; i++)
        if (f->wanted[group->temporaries.items[i]])
            bytes += f->schedule->plan->buffers.items[group->temporaries.items[i]].bytes;
    return group->frozen_bytes && bytes <= MOST_GROWTH * group->frozen_bytes + SMALL_BYTES;
}

/* A routine's address names it: the executables that keep a preparation keep its routines too. */
static const char *key_of(const Freezer *f, const Group *group) {
    Text key = {.arena = f->arena};
    for (int i = 0; i < group->launches.count; i++) {
        const Launch *launch = &f->steps[group->launches.items[i]].launch;
        text_add(&key, "\n%p", (const void *)launch->source);
        for (int slot = 0; slot < launch->source->slot_count; slot++)
            text_add(&key, " %" PRId64, launch->sizes[slot]);
        for (int slot = 0; slot < launch->operand_count; slot++) {
            const Operand *operand = &launch->operands[slot];
            int temporary = 0;
            while (temporary < group->temporaries.count &&
                   group->temporaries.items[temporary] != operand->buffer)
                temporary++;
            text_add(&key, " %p/%d/%d%+" PRId64, (void *)f->address[operand->buffer], temporary,
                     operand->buffer >= f->first_temporary && f->wanted[operand->buffer],
                     operand->offset);
        }
    }
    return key.chars;
}

static Preparation *run_group(const Freezer *f, const Group *group, const char *key) {
    Preparation *made = shared_add(&f->session->preparations, sizeof(Preparation));
    Arena *lasting = &made->shared.arena, *passing = arena_scratch(f->arena);
    made->kept = NEW_ARRAY(lasting, char *, group->temporaries.count);
    for (int i = 0; i < group->temporaries.count; i++) {
        const int buffer = group->temporaries.items[i];
        const int64_t bytes = f->schedule->plan->buffers.items[buffer].bytes;
        made->kept[i] = f->address[buffer] =
            f->backend->allocate(f->backend, f->wanted[buffer] ? lasting : passing,
                                 round_up(max_of(bytes, 1), TEMPORARY_ALIGNMENT));
    }
    /* The weights may have been written on any stream, and will be read on any. */
    if (f->backend->finish)
        f->backend->finish(f->backend);
    for (int i = 0; i < group->launches.count; i++)
        f->backend->run(f->backend, &f->steps[group->launches.items[i]], 1, f->address, NULL);
    if (f->backend->finish)
        f->backend->finish(f->backend);
    made->key = formatted(lasting, "%s", key);
    return made;
}

static Preparation *prepare_group(const Freezer *f, const Group *group) {
    const char *key = key_of(f, group);
    for (Shared *shared = f->session->preparations; shared; shared = shared->next) {
        Preparation *known = (Preparation *)shared;
        if (shared->users && !strcmp(known->key, key))
            return known;
    }
    return run_group(f, group, key);
}

Prepared prepare_frozen(Session *session, Arena *user, Backend *backend, const Schedule *schedule,
                        const Step *steps, const void *const *frozen) {
    const Plan *plan = schedule->plan;
    const int launches = schedule->launches.count, buffers = plan->buffers.count;
    const Prepared prepared = {NEW_ARRAY(plan->arena, bool, launches),
                               NEW_ARRAY(user, char *, buffers)};
    if (!frozen)
        return prepared;
    Freezer f = {session,
                 backend,
                 schedule,
                 steps,
                 plan->arena,
                 plan_first_temporary(plan),
                 NEW_ARRAY(plan->arena, bool, launches),
                 NEW_ARRAY(plan->arena, bool, buffers),
                 NEW_ARRAY(plan->arena, char *, buffers)};
    for (int i = 0; i < plan->graph->inputs.count; i++)
        f.address[i] = (char *)frozen[i];
    find_early_launches(&f);
    const Group *groups = find_groups(&f);
    for (const Group *group = groups; group < groups + launches; group++) {
        if (!worth_keeping(&f, group))
            continue;
        Preparation *preparation = prepare_group(&f, group);
        shared_use(&preparation->shared, user);
        for (int i = 0; i < group->launches.count; i++)
            prepared.done[group->launches.items[i]] = true;
        for (int i = 0; i < group->temporaries.count; i++)
            if (f.wanted[group->temporaries.items[i]])
                prepared.kept[group->temporaries.items[i]] = preparation->kept[i];
    }
    return prepared;
}
