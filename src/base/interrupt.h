/* Ends long work early, when the thread's balun_set_interrupt function asks for that. */
#ifndef BALUN_BASE_INTERRUPT_H
#define BALUN_BASE_INTERRUPT_H

/* May fail with BALUN_INTERRUPTED, and lets a waiting fork happen. Arenas call it as they grow, so
 * only a loop that waits or allocates nothing has to. */
void check_interrupt(void);

/* On a clock that only goes forward. */
double seconds_now(void);

#endif
