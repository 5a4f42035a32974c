/* The threads that CPU kernels run on: Balun's own, so that the library needs no OpenMP runtime,
 * or those of the runtime that its host already uses. */
#ifndef BALUN_CPU_THREADS_H
#define BALUN_CPU_THREADS_H

#include "cpu/kernels/team.h"

#include <stdbool.h>

enum { MOST_THREADS = 1024 };

/* Kernels to run one after another. Up to `useful` threads enter each. */
typedef struct Sequence {
    const void *context;
    int count;
    int (*useful)(const void *context, int kernel);
    void (*enter)(const void *context, int kernel, const Team *team);
} Sequence;

/* How many processors this process may run on. */
int processor_count(void);

/* The size of the largest team, as of now. */
int threads_available(void);

/* 0 restores the default: OMP_NUM_THREADS, or else one for each processor. */
void threads_set_count(int count);

/* From now on uses the threads and thread count of the OpenMP runtime that the process has loaded,
 * if it has one. Two sets of waiting threads would take the processors from each other. */
void threads_share_openmp(void);

/* The caller is one of the threads. They are gathered once, since many of a model's kernels take
 * only microseconds. */
void threads_run(const Sequence *sequence);

#endif
