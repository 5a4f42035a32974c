/* Chooses each kernel's template and its constants. One file for each family. */
#ifndef BALUN_CPU_SCHEDULE_H
#define BALUN_CPU_SCHEDULE_H

#include "base/integers.h"
#include "cpu/target.h"
#include "emit/emit.h"

/* Launch.geometry[GEOMETRY_THREADS] is the most threads that the launch can use. */
enum { GEOMETRY_THREADS };

enum { LINE_FLOATS = 16 }; /* In a cache line. */

/* A launch in the making. */
typedef struct Scheduler {
    const Target *target;
    int lanes;
    const Kernel *kernel;
    Graph *graph;
    Emitter *emitter;
    int threads;
} Scheduler;

Scheduler scheduler_start(const Target *target, Schedule *schedule, const Kernel *kernel);

/* Another launch for the same kernel, ahead of it, that prepares its weights. */
static inline Scheduler preparation_start(const Scheduler *s) {
    Scheduler ahead = scheduler_start(s->target, s->emitter->schedule, s->kernel);
    ahead.threads = s->threads;
    return ahead;
}

void cpu_schedule_map(Scheduler *s);
void cpu_schedule_reduce(Scheduler *s);
void cpu_schedule_passes(Scheduler *s);
void cpu_schedule_scatter(Scheduler *s);
void cpu_schedule_scan(Scheduler *s);
void cpu_schedule_contract(Scheduler *s);
void cpu_schedule_loop(Scheduler *s);
void cpu_schedule_attention(Scheduler *s);

/* False, with nothing emitted, unless the reduce is a pool that its templates suit. */
bool cpu_schedule_pool(Scheduler *s);

/* For a Judge. */
bool cpu_pools_apart(const Node *reduce);

/* A Judge's objection, whose context is a Target. */
const char *cpu_objection(const void *target, Plan *plan, const Kernel *kernel);

/* False, with nothing emitted, if the contraction does not suit that kernel. */
bool cpu_schedule_winograd(Scheduler *s);
bool cpu_schedule_filter_gradient(Scheduler *s);
bool cpu_schedule_convolution(Scheduler *s); /* The same for a direct convolution. */

/* Whether the contraction's operands are bfloat16, which the target multiplies two at a time. */
bool may_multiply_pairs(const Scheduler *s);

static inline bool convolves_in_pairs(const Scheduler *s, int64_t channels) {
    return channels > 2 && channels % 2 == 0 && may_multiply_pairs(s);
}

#define CONSTANTS(s, ...) EMIT_EACH(emit_constant, (s)->emitter, __VA_ARGS__)
#define SIZES(s, ...) EMIT_EACH(emit_size, (s)->emitter, __VA_ARGS__)
#define ARGUMENTS(s, ...) EMIT_EACH(emit_argument, (s)->emitter, __VA_ARGS__)

/* Sets s->threads to as many as `operations` on vectors are worth waking. */
void choose_threads(Scheduler *s, double operations);

/* How many tasks keep the threads evenly busy. */
static inline int64_t tasks_wanted(const Scheduler *s) {
    return s->threads > 1 ? 8 * s->threads : 1;
}

/* Claims are contended and wait for streaming stores, so they are few. */
static inline int64_t tasks_per_claim(const Scheduler *s, int64_t tasks) {
    return max_of(1, tasks / (8 * tasks_wanted(s)));
}

/* Whether what a hook touches is too large to be in a cache. Null stands for the store. */
bool comes_from_memory(const Scheduler *s, Node *node);

/* Defines PREFETCH, and how far ahead to fetch: ROWS_AHEAD for short rows, else COLUMNS_AHEAD. */
void add_prefetch(const Scheduler *s, bool wanted, int64_t row_floats, int64_t column_floats);

/* Only aligned vectors stream. Where few are, it is better to prefetch the lines of all. */
static inline int64_t streamed_run(const Scheduler *s, int64_t length) {
    return length % s->lanes ? 0 : length;
}

/* Defines SCRATCH, of `copies` blocks of at least `bytes`, and SCRATCH_BYTES, from one to the next.
 */
void add_scratch(const Scheduler *s, int64_t bytes, int64_t copies);

/* The same with SCRATCH_BYTES as a size, for scratch memory that follows other sizes. */
void add_sized_scratch(const Scheduler *s, int64_t bytes, int64_t copies);

/* `run` is how many elements the template stores side by side. */
void add_launch(const Scheduler *s, const char *variant, const char *template, int64_t run);

/* Whether such a launch's stores bypass the cache. */
bool streams(const Scheduler *s, int64_t run);

/* Roughly, the additions that one element of a load or store hook is worth. */
int load_cost(const Scheduler *s, const Node *node);
int store_cost(const Scheduler *s);

/* How much more a hook costs with lanes along `axes` than if all its accesses were dense. */
double gathering(const Scheduler *s, Node *node, Axes axes);

/* The hook of kernels/weights.h. */
typedef struct FilterAxes {
    Axes groups, phases, filters, channels, taps;
} FilterAxes;

void emit_filter_hook(const Scheduler *s, Node *filter, FilterAxes axes);

/* Axes cut in two, so that lanes along `inner` meet memory at a constant stride. */
typedef struct Runs {
    Axes outer, inner;
    int64_t length; /* Of the inner axes. */
    double cost;    /* Of moving the data, counting the lanes that the end of a run wastes. */
} Runs;

/* Keeps the order of `axes`. As in lane_fit, a null `node` stands for the store. */
Runs runs_in_order(const Scheduler *s, Node *node, Axes axes);

/* Puts the best of `axes` innermost, for `node` and, if `and_store`, for the store as well. */
Runs best_runs(const Scheduler *s, Node *node, bool and_store, Axes axes);

static inline Axes runs_axes(Runs runs) {
    return axes_joined(runs.outer, runs.inner);
}

/* The size of the fewest equal blocks of at most about `limit` that cover `extent`. */
int64_t even_block(int64_t extent, int64_t limit, int64_t multiple);

/* Sums held in registers: `rows` is BLIS's MR, and `vectors` its NR in vectors. */
typedef struct Tile {
    int rows, vectors;
} Tile;

/* The tile that computes [rows, columns] soonest, counting what it wastes at the edges. One
 * whose rows go straight to memory (`is_stored`) had better fill whole cache lines. */
Tile best_tile(const Scheduler *s, int64_t rows, int64_t columns, bool is_stored);

#endif
