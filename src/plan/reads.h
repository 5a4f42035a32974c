/* Which buffers a kernel reads. */
#ifndef BALUN_PLAN_READS_H
#define BALUN_PLAN_READS_H

#include "plan/plan.h"

/* Start one as `Reads reads = {plan}`, and use it for kernel after kernel. */
typedef struct Reads {
    const Plan *plan;
    LIST(int) buffers; /* One for each node that the latest kernel loads. */
    LIST(int) seen_by; /* By node id: the latest walk to reach the node. */
    int walk;
} Reads;

/* For a kernel that is not yet one of several passes. */
void find_reads(Reads *reads, const Kernel *kernel);

#endif
