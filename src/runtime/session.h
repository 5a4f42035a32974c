/* What the compiles of one program, for many sizes, share: loaded kernels and prepared weights. */
#ifndef BALUN_RUNTIME_SESSION_H
#define BALUN_RUNTIME_SESSION_H

#include "base/lock.h"
#include "runtime/cache.h"

#include <stdatomic.h>

/* The start of something that a session holds. It lives in its own arena. */
typedef struct Shared {
    struct Shared *next;
    Arena arena;
    atomic_int users; /* Executables. */
} Shared;

/* A kernel that serves every launch that its source does. */
typedef struct Routine {
    Shared shared;
    Source source;
    Bytes binary;   /* Empty until one is needed. */
    void *function; /* Null until it is loaded. */
    int64_t last_compile;
} Routine;

struct balun_session {
    atomic_int references;
    Lock lock;        /* Of all that follows. */
    Shared *routines; /* The oldest, and so least general, first. */
    Shared *preparations;
    int64_t compiles;
    char target[32]; /* The back end's, from the first compile on. */
    int device_index;
    int64_t routines_added;
    /* Null, or what to compile for in place of the device. It outlasts every compile. */
    const Processor *imitated;
};

typedef struct balun_session Session;

Session *session_create(void);
void session_release(Session *session);

/* A new one, which is released with `arena`. */
Session *session_in(Arena *arena);

/* Whether each of the schedule's sources has a routine that serves it, or else one that has been
 * widened before and so has only to be widened further. */
bool session_knows(Session *session, const Schedule *schedule);

/* Runs body(context) with the session locked, having checked that the back end is the session's.
 * The session then lasts at least as long as `arena`. All that follows needs the lock. */
void session_enter(Session *session, Arena *arena, const Backend *backend, void (*body)(void *),
                   void *context);

int shared_count(const Shared *list);

/* A zeroed struct of `bytes` that starts with a Shared, at the end of a list. */
void *shared_add(Shared **list, size_t bytes);

/* Keeps it until `user` is released. */
void shared_use(Shared *shared, Arena *user);

/* A routine for a source, with no binary yet. */
Routine *session_add_routine(Session *session, const Source *source);

/* For each of the schedule's sources, a routine that serves it. Where none does and sizes vary, the
 * nearest from an earlier compile is widened. Nothing is compiled. */
Routine **session_match(Session *session, const Schedule *schedule);

/* The routine keeps a copy. */
void routine_set_binary(Routine *routine, Bytes binary);

/* Gives a binary to each that has none, from the cache or the compiler. */
Provision routines_build(Arena *passing, Backend *backend, Routine *const *routines, int count);

#endif
