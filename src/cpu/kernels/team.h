/* What passes between the library and a CPU kernel. The library owns the threads, so that
 * kernels link no runtime whichever compiler builds them. Each thread of a team calls
 *
 *     void balun_kernel(const Args *args, const Team *team); */
#ifndef BALUN_CPU_KERNELS_TEAM_H
#define BALUN_CPU_KERNELS_TEAM_H

/* It starts from 0 in each kernel, and has a cache line to itself. */
typedef struct Counter {
    _Alignas(64) long long value;
} Counter;

typedef struct Team {
    int rank, size;
    void (*barrier)(void); /* Only for a team of more than one. */
    Counter *claimed;      /* For each rank, how much of its share of the tasks has been taken. */
} Team;

#endif
