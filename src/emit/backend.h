/* What the runtime asks of a back end. */
#ifndef BALUN_EMIT_BACKEND_H
#define BALUN_EMIT_BACKEND_H

#include "emit/emit.h"

typedef struct Backend Backend;

/* A launch, ready to run. */
typedef struct Step {
    Launch launch;
    void *function;
} Step;

/* One per executable, in its arena. A back end embeds this as the first member of its own state. */
struct Backend {
    /* Everything beside the source that decides the binary: compiler, version, flags, target. */
    const char *toolchain;

    /* The most recurrent weights that its loop kernel is good for, or 0 for no limit. */
    int64_t loop_weight_bytes;

    /* Whether kernels raise an alarm by writing to the host's memory before `run` returns. If not,
     * the device reports it later. */
    bool synchronous;

    Judge judge;

    /* Appends the kernel's launches. */
    void (*schedule)(Backend *backend, Schedule *schedule, const Kernel *kernel);

    /* Writes the binary to `path`. Runs on several threads at once, each with its own arena. */
    void (*compile)(const Backend *backend, Arena *arena, const char *source, const char *path);

    /* The entry point in a binary, which has other bytes after it. `arena` owns the handles. */
    void *(*load)(Backend *backend, Arena *arena, const Launch *launch, const char *path);

    /* Runs or enqueues steps. An operand is at buffers[buffer] + offset. Re-entrant. */
    void (*run)(Backend *backend, const Step *steps, int count, char *const *buffers, void *stream);
};

#endif
