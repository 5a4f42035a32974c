/* Runs compilers in parallel, one on each processor. */
#ifndef BALUN_RUNTIME_JOBS_H
#define BALUN_RUNTIME_JOBS_H

#include "base/arena.h"

/* Calls run(context, i) for each i below `count`. The first failure interrupts the others, and is
 * passed on once they have ended. */
void jobs_run(Arena *arena, int count, void (*run)(void *context, int job), void *context);

#endif
