/* The threads that CPU kernels run on: Balun's own, so that the library needs no OpenMP runtime,
 * or those of the runtime that its host already uses. */
#ifndef BALUN_CPU_THREADS_H
#define BALUN_CPU_THREADS_H

#include "cpu/kernels/team.h"

#include <stdint.h>

#include <stdbool.h>

enum { MOST_THREADS = 1024 };

typedef void KernelEntry(const uint64_t *args, const Team *team);

/* How many processors this process may run on. */
int processor_count(void);

/* The size of the largest team, as of now. */
int threads_available(void);

/* 0 restores the default: OMP_NUM_THREADS, or else one for each processor. */
void threads_set_count(int count);

/* From now on uses the threads and thread count of the OpenMP runtime that the process has loaded,
 * if it has one. Two sets of waiting threads would take the processors from each other. */
void threads_share_openmp(void);

/* Has up to `useful` threads, the caller among them, enter the kernel, and waits for them. */
void threads_run(KernelEntry *entry, const uint64_t *args, int useful);

#endif
