/* Runs once, at compile time, the launches that read nothing but frozen inputs. */
#ifndef BALUN_RUNTIME_FROZEN_H
#define BALUN_RUNTIME_FROZEN_H

#include "runtime/session.h"

typedef struct Prepared {
    bool *done;  /* By launch: whether calls are to leave it out. */
    char **kept; /* By buffer: where its contents are, if those launches made them. Else null. */
} Prepared;

/* `steps` are the schedule's launches, and `frozen` has each input's address, or null. Equal work
 * that the session has done for other sizes is not repeated. What is kept lasts as long as `user`.
 */
Prepared prepare_frozen(Session *session, Arena *user, Backend *backend, const Schedule *schedule,
                        const Step *steps, const void *const *frozen);

#endif
