#include "base/interrupt.h"

#include "base/failure.h"
#include "base/lock.h"

#include <time.h>

/* Asking may be dear: Python's function waits for the GIL. */
#define SECONDS_BETWEEN_QUESTIONS 0.05

typedef struct Interrupter {
    bool (*is_wanted)(void *context);
    void *context;
    double last_asked;
} Interrupter;

static _Thread_local Interrupter interrupter;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void balun_set_interrupt(bool (*is_wanted)(void *context), void *context) {
    interrupter = (Interrupter){is_wanted, context, is_wanted ? seconds_now() : 0};
}

void check_interrupt(void) {
    const int held = step_aside();
    const Interrupter asked = interrupter;
    bool wanted = false;
    if (asked.is_wanted && seconds_now() - asked.last_asked >= SECONDS_BETWEEN_QUESTIONS) {
        balun_set_interrupt(NULL, NULL); /* It may call the library. */
        wanted = asked.is_wanted(asked.context);
        balun_set_interrupt(asked.is_wanted, asked.context);
    }
    step_back(held);
    if (wanted)
        fail(BALUN_INTERRUPTED, "the call was interrupted");
}
