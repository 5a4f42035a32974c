/* Chooses each kernel's CUDA variant and tiles. This needs no GPU, only a description of one. */
#ifndef BALUN_CUDA_SCHEDULE_H
#define BALUN_CUDA_SCHEDULE_H

#include "base/integers.h"
#include "emit/emit.h"

typedef struct Gpu {
    int multiprocessors;
    int shared_bytes;   /* The most that one block may have. */
    bool hopper;        /* Whether the sm_90a variants may be used. */
    const char *tuning; /* "name=value,...": overrides of the choices that tuned() is asked for. */
} Gpu;

/* Launch.geometry */
enum { BLOCKS, THREADS, SHARED_BYTES };

enum { WARP = 32, WARPGROUP = 128 };

void cuda_schedule(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);

/* The bytes of weights that a loop kernel keeps on chip. */
int64_t cuda_loop_capacity(const Gpu *gpu);

/* A Judge's objection, whose context is a Gpu. */
const char *cuda_objection(const void *context, Plan *plan, const Kernel *kernel);

/* The rest is shared by the files that schedule each family. */

void schedule_map(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);
void schedule_reduce(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);
void schedule_passes(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);
void schedule_scatter(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);
void schedule_scan(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);
void schedule_contract(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);
void schedule_attention(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);
void schedule_loop(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);

/* `usual`, unless the tuning names another value. */
int tuned(const Gpu *gpu, const char *name, int64_t usual);

static inline bool sizes_vary(const Schedule *schedule) {
    return schedule->plan->graph->sizes_vary;
}

/* The power of four at or above `count`. Where sizes vary, the choices that a kernel is compiled
 * for go by this and not by the size itself, so that there are few of them. */
int64_t size_class(int64_t count);

typedef struct Grid {
    int64_t blocks;
    int threads;
    int64_t shared_bytes;
    int cluster; /* 0 for none. */
} Grid;

/* Adds the launch of kernels/`file`. */
void finish_launch(const Gpu *gpu, Emitter *emitter, const char *variant, const char *file,
                   Grid grid);

/* Room for `bytes` of partial results from each of `splits` blocks, and its name, PARTIALS. One
 * kernel serves split and unsplit sizes. */
int add_partials(Schedule *schedule, int64_t splits, int64_t bytes);
void emit_partials(Emitter *emitter, int partials);

/* SQUAD, of kernels/squads.cuh. */
static inline int64_t squad_size(int threads, int team, bool along) {
    return max_of(1, min_of(along ? WARP : WARP / (threads / team), team));
}

/* Makes idx wide enough for a count that only the template forms. */
void reserve_index(Emitter *emitter, int64_t count);

#endif
