/* A graph compiled for one back end. */
#ifndef BALUN_RUNTIME_EXECUTABLE_H
#define BALUN_RUNTIME_EXECUTABLE_H

#include "runtime/session.h"

/* What one kernel of the plan does, for reports. */
typedef struct KernelSummary {
    const char *family;
    const char *fused; /* "prologue: sub, mul, max; epilogue: add, mish x2" */
    int64_t flops;     /* Multiplications and additions of a contraction or loop; else 0. */
    int64_t bytes;     /* Each element that it reads or writes, counted once. */
    bool tf32, conditional;
    int first_step, step_count;
} KernelSummary;

typedef struct Executable {
    Backend *backend;
    int input_count, output_count, check_count, buffer_count;
    const char **check_messages;
    int64_t workspace_bytes;
    const int64_t *workspace_offset; /* By buffer number. */
    char *const *kept;               /* Likewise: what was prepared from frozen inputs, or null. */
    const Step *steps;
    int step_count;
    const KernelSummary *kernels;
    int kernel_count;
    int binaries_compiled, binaries_cached;
    const char *cache_problem; /* Why those compiled could not be kept, or null. */
} Executable;

/* Plans and emits a graph that has been rewritten. */
Schedule *schedule_graph(Graph *graph, Backend *backend);

/* Compiles and loads a schedule. The result and the back end live in `arena`, and outlast the
 * graph's own. `frozen` has the address of each frozen input. It and `session` may be null. */
Executable *executable_create(Arena *arena, Schedule *schedule, Backend *backend, Session *session,
                              const void *const *frozen);

/* Runs `count` steps from `first`. The workspace is aligned to TEMPORARY_ALIGNMENT. Only a graph
 * of thousands of tensors takes anything from the arena. */
void executable_run(Arena *arena, const Executable *executable, int first, int count,
                    void *const *inputs, void *const *outputs, void *workspace, void *stream);

#endif
