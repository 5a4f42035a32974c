#ifndef BALUN_RUNTIME_SUMMARY_H
#define BALUN_RUNTIME_SUMMARY_H

#include "runtime/executable.h"

/* Describes each kernel of a plan, in `arena`. The steps are left for the caller to fill in. */
KernelSummary *summarise_kernels(Arena *arena, const Plan *plan);

#endif
