/* What the runtime asks of a back end. */
#ifndef BALUN_EMIT_BACKEND_H
#define BALUN_EMIT_BACKEND_H

#include "base/files.h"
#include "emit/emit.h"

typedef struct Backend Backend;

/* A launch, ready to run. */
typedef struct Step {
    Launch launch;
    void *function;
} Step;

/* All that schedules and binaries depend on, so that they can be made on another machine. */
typedef struct Processor {
    const char *target;
    int cores;          /* Threads, or multiprocessors. */
    int64_t near_bytes; /* A core's L2 cache, or a block's shared memory. */
    int64_t far_bytes;  /* The cache that a CPU's cores share. */
} Processor;

/* One per executable, in its arena. A back end embeds this as the first member of its own state. */
struct Backend {
    const char *target; /* What its binaries run on: "x86-64-v3", "sm_90a". */
    int device_index;

    /* The most recurrent weights that its loop kernel is good for, or 0 for no limit. */
    int64_t loop_weight_bytes;

    /* Whether kernels raise an alarm by writing to the host's memory before `run` returns. If not,
     * the device reports it later. */
    bool synchronous;

    Judge judge;

    /* Appends the kernel's launches. */
    void (*schedule)(Backend *backend, Schedule *schedule, const Kernel *kernel);

    /* Finds the compiler, which is needed only when a binary is. Returns everything beside the
     * source that decides the binary: compiler, version, flags, target. */
    const char *(*open_toolchain)(Backend *backend, Arena *arena);

    /* Runs on several threads at once, each with its own arena. */
    Bytes (*compile)(const Backend *backend, Arena *arena, const char *source);

    /* The entry point in a binary, which need not outlast the call. `arena` owns the handles. */
    void *(*load)(Backend *backend, Arena *arena, const Launch *launch, Bytes binary);

    /* Runs or enqueues steps. An operand is at buffers[buffer] + offset. Re-entrant.
     * Steps that take turns on bands come in one call. */
    void (*run)(Backend *backend, const Step *steps, int count, char *const *buffers, void *stream);

    /* The device's memory, aligned as a temporary is, which `arena` owns. */
    void *(*allocate)(Backend *backend, Arena *arena, int64_t bytes);

    /* Waits for all work on the device. Null for a synchronous one. */
    void (*finish)(Backend *backend);

    /* To, from or within its memory, after the stream's work. It waits. */
    void (*copy)(Backend *backend, void *to, const void *from, size_t bytes, void *stream);

    /* How well code made for a processor suits this one. 0 means that it cannot run. */
    int (*rate)(const Backend *backend, const Processor *processor);

    /* From now on schedules and compiles as for that processor. */
    void (*imitate)(Backend *backend, const Processor *processor);
};

/* A launch's Args has a word for each pointer, or one if there is none, then the sizes. */
static inline int launch_words(const Launch *launch) {
    return (launch->operand_count ? launch->operand_count : 1) + launch->source->slot_count;
}

static inline void launch_arguments(const Launch *launch, char *const *buffers, uint64_t *words) {
    *words = 0;
    for (int i = 0; i < launch->operand_count; i++)
        words[i] = (uintptr_t)(buffers[launch->operands[i].buffer] + launch->operands[i].offset);
    words += launch_words(launch) - launch->source->slot_count;
    for (int i = 0; i < launch->source->slot_count; i++)
        words[i] = (uint64_t)launch->sizes[i];
}

#endif
