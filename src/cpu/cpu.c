/* The CPU back end: compiles kernels as shared libraries and runs them on teams of threads. */
#include "cpu/cpu.h"

#include "cpu/compiler.h"
#include "cpu/library.h"
#include "cpu/schedule.h"
#include "cpu/threads.h"
#include "cpu/turns.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct CpuBackend {
    Backend backend;
    Target target;
    Compiler compiler;
} CpuBackend;

static void schedule_kernel(Backend *backend, Schedule *schedule, const Kernel *kernel) {
    Scheduler scheduler = scheduler_start(&((CpuBackend *)backend)->target, schedule, kernel);
    switch (kernel->family) {
    case FAMILY_MAP: cpu_schedule_map(&scheduler); break;
    case FAMILY_REDUCE: cpu_schedule_reduce(&scheduler); break;
    case FAMILY_PASSES: cpu_schedule_passes(&scheduler); break;
    case FAMILY_SCATTER: cpu_schedule_scatter(&scheduler); break;
    case FAMILY_SCAN: cpu_schedule_scan(&scheduler); break;
    case FAMILY_CONTRACT: cpu_schedule_contract(&scheduler); break;
    case FAMILY_ATTENTION: cpu_schedule_attention(&scheduler); break;
    case FAMILY_LOOP: cpu_schedule_loop(&scheduler); break;
    }
}

static const char *open_toolchain(Backend *backend, Arena *arena) {
    CpuBackend *cpu = (CpuBackend *)backend;
    cpu->compiler = compiler_find(arena, cpu->target.isa->name);
    return cpu->compiler.identity;
}

static Bytes compile(const Backend *backend, Arena *arena, const char *source) {
    return compiler_build(&((const CpuBackend *)backend)->compiler, arena, source);
}

static void *load(Backend *backend, Arena *arena, const Launch *launch, Bytes binary) {
    (void)backend, (void)launch;
    return library_load(arena, binary);
}

static void run(Backend *backend, const Step *steps, int count, char *const *buffers,
                void *stream) {
    (void)backend, (void)stream;
    cpu_run_steps(steps, count, buffers);
}

static void *allocate(Backend *backend, Arena *arena, int64_t bytes) {
    (void)backend;
    enum { HUGE_PAGE = 2 << 20 };
    void *memory = NULL;
    if (posix_memalign(&memory, bytes < HUGE_PAGE ? TEMPORARY_ALIGNMENT : HUGE_PAGE, (size_t)bytes))
        fail(BALUN_NO_MEMORY, "out of memory: could not allocate %lld bytes", (long long)bytes);
    arena_defer(arena, free, memory);
    if (bytes >= HUGE_PAGE)
        madvise(memory, (size_t)(bytes - bytes % HUGE_PAGE), MADV_HUGEPAGE);
    return memory;
}

static void copy(Backend *backend, void *to, const void *from, size_t bytes, void *stream) {
    (void)backend, (void)stream;
    memcpy(to, from, bytes);
}

/* The widest instructions, then the fewest threads that are enough, or else the most. */
static int rate(const Backend *backend, const Processor *processor) {
    const int narrowing = steps_below(((const CpuBackend *)backend)->target.isa, processor->target);
    const int cores = processor->cores < threads_available() ? processor->cores
                                                             : 3 * MOST_THREADS - processor->cores;
    return narrowing < 0 ? 0 : INT_MAX - 3 * MOST_THREADS * (narrowing + 1) + cores;
}

static Caches caches_of(const Target *target) {
    return (Caches){target->threads, target->l2_bytes, target->l3_bytes};
}

static void imitate(Backend *backend, const Processor *processor) {
    const InstructionSet *isa = instruction_set_named(processor->target);
    Target *target = &((CpuBackend *)backend)->target;
    *target = (Target){.isa = isa,
                       .l2_bytes = processor->near_bytes,
                       .l3_bytes = processor->far_bytes,
                       .threads = processor->cores};
    backend->judge.caches = caches_of(target);
    backend->target = isa->name;
}

Backend *cpu_backend(Arena *arena) {
    CpuBackend *cpu = NEW(arena, CpuBackend);
    cpu->target = host_target();
    cpu->backend = (Backend){.target = cpu->target.isa->name,
                             .synchronous = true,
                             .judge = {cpu_objection, &cpu->target, caches_of(&cpu->target),
                                       .likes_channels_last = true, .pools_apart = cpu_pools_apart},
                             .schedule = schedule_kernel,
                             .open_toolchain = open_toolchain,
                             .compile = compile,
                             .load = load,
                             .run = run,
                             .allocate = allocate,
                             .copy = copy,
                             .rate = rate,
                             .imitate = imitate};
    return &cpu->backend;
}
