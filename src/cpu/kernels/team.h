/* What passes between the library and a CPU kernel. The library owns the threads, so that
 * kernels link no runtime whichever compiler builds them. Each thread of a team calls
 *
 *     void balun_kernel(const Args *args, const Team *team); */
#ifndef BALUN_CPU_KERNELS_TEAM_H
#define BALUN_CPU_KERNELS_TEAM_H

typedef struct Team {
    int rank, size;
    void (*barrier)(void); /* Only for a team of more than one. */
    long long *claimed;    /* A counter that the team shares, from 0. */
} Team;

#endif
