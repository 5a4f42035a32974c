/* Locks that a child of fork can go on using, though their holders did not come along.
 *
 * A fork waits until each holder has stepped aside, which it does only where it could also fail and
 * so has left what the lock guards in order. In the child, every lock is free. */
#ifndef BALUN_BASE_LOCK_H
#define BALUN_BASE_LOCK_H

#include <stdatomic.h>

/* A zeroed one is free. */
typedef struct Lock {
    atomic_uint word;
} Lock;

void lock_take(Lock *lock);
void lock_give(Lock *lock);

/* Keeps forks waiting between the two, as holding a lock does. They nest. */
void forks_hold(void);
void forks_allow(void);

/* Lets forks happen between the two, whatever this thread holds. */
int step_aside(void);
void step_back(int held);

#endif
