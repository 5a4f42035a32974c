#include "base/lock.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A taken lock holds the generation, which is even and grows in each child, and may add this. */
enum { AWAITED = 1 };
static unsigned generation = 2;

enum { NAP_MICROSECONDS = 100 };

static atomic_int holders, forks;
static _Thread_local int holds;

void step_back(int held) {
    holds = held;
    if (!held)
        return;
    for (holders++; forks; holders++) {
        holders--;
        while (forks)
            usleep(NAP_MICROSECONDS);
    }
}

int step_aside(void) {
    const int held = holds;
    holds = 0;
    if (held)
        holders--;
    return held;
}

void forks_hold(void) {
    if (!holds++)
        step_back(1);
}

void forks_allow(void) {
    if (!--holds)
        holders--;
}

void lock_take(Lock *lock) {
    forks_hold();
    unsigned unheld = 0;
    if (atomic_compare_exchange_strong(&lock->word, &unheld, generation))
        return;
    const int held = step_aside();
    const unsigned awaited = generation | AWAITED;
    while ((atomic_exchange(&lock->word, awaited) | AWAITED) == awaited)
        syscall(SYS_futex, &lock->word, FUTEX_WAIT_PRIVATE, awaited, NULL);
    step_back(held);
}

void lock_give(Lock *lock) {
    if (atomic_exchange(&lock->word, 0) & AWAITED)
        syscall(SYS_futex, &lock->word, FUTEX_WAKE_PRIVATE, 1);
    forks_allow();
}

static void before_fork(void) {
    forks++;
    while (holders > (holds > 0))
        usleep(NAP_MICROSECONDS);
}

static void in_parent(void) {
    forks--;
}

static void in_child(void) {
    forks = 0;
    holders = holds > 0;
    generation += 2;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}
