#include "runtime/session.h"

#include "base/integers.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Routines that no executable uses are kept for sizes to come, unless this many compiles in a row
 * have had no need of them and there are many. */
enum { FEW_ROUTINES = 512, IDLE_COMPILES = 256 };

enum { MANY_SOURCES = 24 };

Session *session_create(void) {
    Session *session = calloc(1, sizeof *session);
    if (!session)
        fail(BALUN_NO_MEMORY, "out of memory");
    session->references = 1;
    return session;
}

static void drop(Shared **link) {
    Shared *shared = *link;
    *link = shared->next;
    arena_release(&shared->arena);
    free(shared);
}

void session_release(Session *session) {
    if (!session || --session->references)
        return;
    while (session->preparations)
        drop(&session->preparations);
    while (session->routines)
        drop(&session->routines);
    free(session);
}

static void release_reference(void *session) {
    session_release(session);
}

Session *session_in(Arena *arena) {
    Session *session = session_create();
    arena_defer(arena, release_reference, session);
    return session;
}

int shared_count(const Shared *list) {
    int count = 0;
    for (; list; list = list->next)
        count++;
    return count;
}

void *shared_add(Shared **list, size_t bytes) {
    while (*list)
        list = &(*list)->next;
    *list = calloc(1, bytes);
    if (!*list)
        fail(BALUN_NO_MEMORY, "out of memory");
    return *list;
}

static void stop_using(void *shared) {
    ((Shared *)shared)->users--;
}

void shared_use(Shared *shared, Arena *user) {
    shared->users++;
    arena_defer(user, stop_using, shared);
}

static void drop_unused(Session *session) {
    for (Shared **link = &session->preparations; *link;) {
        if ((*link)->users)
            link = &(*link)->next;
        else
            drop(link);
    }
    int count = shared_count(session->routines);
    for (Shared **link = &session->routines; *link;) {
        const Routine *routine = (Routine *)*link;
        const bool idle = session->compiles - routine->last_compile > IDLE_COMPILES;
        if (routine->source.pattern &&
            (routine->shared.users || !routine->function || !idle || count <= FEW_ROUTINES)) {
            link = &(*link)->next;
            continue;
        }
        drop(link);
        count--;
    }
}

void session_enter(Session *session, Arena *arena, const Backend *backend, void (*body)(void *),
                   void *context) {
    session->references++;
    arena_defer(arena, release_reference, session);
    lock_take(&session->lock);
    if (!*session->target) {
        snprintf(session->target, sizeof session->target, "%s", backend->target);
        session->device_index = backend->device_index;
    }
    const bool same =
        !strcmp(session->target, backend->target) && session->device_index == backend->device_index;
    const balun_status status = same ? attempt(body, context) : BALUN_OK;
    drop_unused(session);
    lock_give(&session->lock);
    if (!same)
        fail(BALUN_INVALID, "the session is for %s, device %d, and cannot serve %s, device %d",
             session->target, session->device_index, backend->target, backend->device_index);
    pass_on(status);
}

Routine *session_add_routine(Session *session, const Source *source) {
    Routine *routine = shared_add(&session->routines, sizeof(Routine));
    session->routines_added++;
    routine->source = source_copy(&routine->shared.arena, source);
    return routine;
}

/* The first that serves, preferring one with a binary. Failing that, the nearest that this compile
 * has not used: the same kernel of the program, as it was for other sizes. */
static Routine *nearest(const Session *session, const Source *wanted, int64_t *sizes,
                        int *misfits) {
    Routine *best = NULL;
    *misfits = INT_MAX;
    for (Shared *shared = session->routines; shared; shared = shared->next) {
        Routine *routine = (Routine *)shared;
        if (!routine->source.pattern || !source_same_pattern(&routine->source, wanted))
            continue;
        const int count = source_misfits(&routine->source, wanted, sizes);
        const bool better =
            count < *misfits || (!count && !best->binary.data && routine->binary.data);
        if (better && (!count || routine->last_compile < session->compiles))
            best = routine, *misfits = count;
    }
    return best;
}

bool session_knows(Session *session, const Schedule *schedule) {
    int most = 0;
    for (int i = 0; i < schedule->sources.count; i++)
        most = (int)max_of(most, schedule->sources.items[i]->count);
    int64_t *sizes = NEW_ARRAY(schedule->plan->arena, int64_t, most);
    bool known = true;
    lock_take(&session->lock);
    session->compiles++;
    for (int i = 0, misfits; known && i < schedule->sources.count; i++) {
        const Routine *near = nearest(session, schedule->sources.items[i], sizes, &misfits);
        known = near && (!misfits || near->source.slot_count);
    }
    lock_give(&session->lock);
    return known;
}

/* A deep network repeats a few kernels at many sizes. Its compile would take long, so the repeats
 * share a binary, as they would if the sizes varied between calls. */
static const Source *with_its_repeats(const Schedule *schedule, const Source *wanted) {
    if (schedule->sources.count < MANY_SOURCES)
        return wanted;
    Source *general = arena_copy(schedule->plan->arena, wanted, sizeof *wanted);
    for (int i = 0; i < schedule->sources.count; i++)
        if (source_same_pattern(wanted, schedule->sources.items[i]))
            *general = source_widened(schedule->plan->arena, general, schedule->sources.items[i]);
    return general;
}

Routine **session_match(Session *session, const Schedule *schedule) {
    Arena *arena = schedule->plan->arena;
    Routine **routines = NEW_ARRAY(arena, Routine *, schedule->sources.count);
    session->compiles++;
    /* Those that fit go first, so that none is taken for an earlier form of another. */
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < schedule->sources.count; i++) {
            if (routines[i])
                continue;
            const Source *wanted = schedule->sources.items[i];
            int misfits;
            Routine *near =
                nearest(session, wanted, NEW_ARRAY(arena, int64_t, wanted->count), &misfits);
            if (!misfits) {
                routines[i] = near;
            } else if (round == 0) {
                continue;
            } else if (!near || !schedule->plan->graph->sizes_vary) {
                routines[i] = session_add_routine(session, with_its_repeats(schedule, wanted));
            } else {
                const Source wider = source_widened(arena, &near->source, wanted);
                routines[i] = session_add_routine(session, &wider);
                near->last_compile = session->compiles;
                if (!near->binary.data)
                    near->source.pattern = NULL; /* It was only ever an example. */
            }
            routines[i]->last_compile = session->compiles;
        }
    }
    return routines;
}

void routine_set_binary(Routine *routine, Bytes binary) {
    routine->binary =
        (Bytes){arena_copy(&routine->shared.arena, binary.data, binary.length), binary.length};
}

Provision routines_build(Arena *passing, Backend *backend, Routine *const *routines, int count) {
    LIST(Routine *) missing = {0};
    Binary *binaries = NEW_ARRAY(passing, Binary, count);
    for (int i = 0; i < count; i++) {
        bool known = routines[i]->binary.data;
        for (int j = 0; !known && j < missing.count; j++)
            known = missing.items[j] == routines[i];
        if (known)
            continue;
        binaries[missing.count].source = source_text(passing, &routines[i]->source);
        PUSH(passing, missing, routines[i]);
    }
    const Provision provision = cache_provide(passing, backend, binaries, missing.count);
    for (int i = 0; i < missing.count; i++)
        routine_set_binary(missing.items[i], binaries[i].bytes);
    return provision;
}
