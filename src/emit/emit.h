/* Turns a kernel into launches. A launch's source is a generated header followed by a template.
 *
 * The header holds constants and hooks. A template owns loops, tiles and threads; it never touches
 * a tensor but through a hook, which handles strides, views, padding, types and fused operations:
 *
 *     HOOK void load (const Args *args, idx COORDINATE..., lanes_t live, T *result);
 *     HOOK void store(const Args *args, idx COORDINATE..., lanes_t live, const T *value...);
 *
 * One call covers `lanes` consecutive values of one coordinate, those whose bit is set in `live`.
 * Dead lanes touch no memory, may have any coordinates, and load unspecified values. T is the
 * node's type in registers: float, double, i64, or mask (zero for false). A store hook takes one
 * array for each result of the root, and none in a map kernel.
 *
 * kernels/README.md lists what a back end's prelude defines for the hooks. */
#ifndef BALUN_EMIT_EMIT_H
#define BALUN_EMIT_EMIT_H

#include "emit/source.h"
#include "plan/plan.h"

/* One pointer in a launch's Args. */
typedef struct Operand {
    int buffer;
    int64_t offset; /* Bytes. */
    bool written;
    int64_t advance[BAND_LEVELS], worker_stride; /* Further bytes, in a launch that repeats. */
} Operand;

/* A launch's part in a stretch of kernels that run in bands. All zero outside one. */
typedef struct Turn {
    int stretch; /* The same for all its launches. */
    Bands bands;
    bool repeats; /* If not, it runs once, ahead of those that do. */
} Turn;

typedef struct Launch {
    const char *variant; /* For people: "scan, a block per row". */
    const Source *source;
    const Operand *operands;
    int operand_count;
    const int64_t
        *sizes; /* What follows the pointers in Args, one for each of the source's slots. */
    int kernel; /* Its position in the plan. */
    int64_t geometry[4]; /* The back end's own. */
    Turn turn;
    int source_number; /* Its position among the schedule's. */
} Launch;

typedef struct Schedule {
    Plan *plan;
    LIST(Launch) launches;
    LIST(const Source *) sources; /* Each distinct one, once. */
    int *table, table_size;       /* By hash: the position of each among them, from 1. */
} Schedule;

/* A hook's parameter: a row-major position within some axes. With no axes it is ignored. */
typedef struct Coordinate {
    const char *name;
    Axes axes;
} Coordinate;

/* How a template addresses a hook. The index along an axis that no coordinate holds is 0. */
typedef struct Frame {
    Coordinate coordinate[MAX_RANK + 1]; /* Up to the first with no name. */
    int along;                           /* The coordinate that lanes run along. */
    int lanes;                           /* A power of two, at most 32. */
    bool unaligned; /* Whether that coordinate may be other than a multiple of `lanes`. */
    /* Whether the prelude loads zeros in dead lanes. Zero padding then needs no arithmetic, which
     * would make a thread wait for loads that it means to leave in flight. */
    bool loads_zeros;
} Frame;

typedef struct Emitter {
    Schedule *schedule;
    const Kernel *kernel;
    Text constants, hooks;
    LIST(Operand) operands;
    int64_t largest_index; /* Decides whether idx can have 32 bits. */
    bool has_vectors;      /* Whether the prelude's values are whole vectors, as a CPU's are. */
} Emitter;

/* Starts one launch. */
Emitter *emitter_start(Schedule *schedule, const Kernel *kernel);

/* #define NAME value */
void emit_constant(Emitter *emitter, const char *name, int64_t value);

/* The same for a number that follows the batch, the sequence or the image. Where sizes vary it may
 * become an argument, so a template needs `args` in scope to use it, and never as a constant. */
void emit_size(Emitter *emitter, const char *name, int64_t value);

/* A size that is an argument from the start wherever sizes vary. It is for choices that change only
 * now and then, such as a block's width, each of which would cost a compile when it first did. */
void emit_argument(Emitter *emitter, const char *name, int64_t value);

typedef struct Constant {
    const char *name;
    int64_t value;
} Constant;

/* One of those three for each {"NAME", value}. */
#define EMIT_EACH(emit, emitter, ...)                                                              \
    emit_each(emit, emitter, (Constant[]){__VA_ARGS__}, COUNT_OF(((Constant[]){__VA_ARGS__})))
void emit_each(void (*emit)(Emitter *, const char *, int64_t), Emitter *emitter,
               const Constant *constants, int count);

/* Defines `name` as a void pointer expression, in terms of `args`, to a temporary buffer. */
void emit_scratch(Emitter *emitter, const char *name, int buffer);

/* The same for one that the launch only reads, such as an operand that another has packed. Only so
 * can that other launch, if the operand is frozen, run once and for all. */
void emit_prepared(Emitter *emitter, const char *name, int buffer);

/* The frame's axes are those of `node`, which may be a new view or map of the kernel's operands. */
void emit_load_hook(Emitter *emitter, const char *name, Node *node, const Frame *frame);

/* Whether the lanes of `node` are always one aligned vector in memory, or else zeros. */
bool lies_in_vectors(const Plan *plan, Node *node, const Frame *frame);

/* For such a node, a hook that loads nothing. After `live` it takes `const void **address` and
 * `lanes_t *present`, which it leaves 0 for zeros. */
void emit_address_hook(Emitter *emitter, const char *name, Node *node, const Frame *frame);

/* The frame's axes are those of the kernel's root. */
void emit_store_hook(Emitter *emitter, const char *name, const Frame *frame);

/* Defines REDUCER (as REDUCE_SUM...) and ELEMENT (as ELEMENT_F32...) for kernels/reducers.h. */
void emit_reducer(Emitter *emitter, const Node *reduce_or_scan);

/* HOOK bool enabled(const Args *args): the kernel's condition, or true. */
void emit_condition_hook(Emitter *emitter, int lanes);

/* A loop's constants STATES, FEEDS, STAGES (runs of gates with one operand) and
 * STAGE_START(stage), the first gate of a stage or their number after the last, and its hooks:
 *
 *     load_initial(args, state, row, column, live, result)
 *     load_feed   (args, feed, step, row, column, live, result)
 *     store       (args, step, row, column, live, states)      float states[STATES][lanes]
 *     vf   cell_operand(int stage, const vf *params)
 *     void cell_next(const vf *params, vf *next)
 *
 * Lanes run along `column`. */
void emit_loop_hooks(Emitter *emitter, int lanes);

/* load_weight(args, gate, k, column, live, result), with lanes along `k` or else `column`. */
void emit_loop_weight_hook(Emitter *emitter, int lanes, bool along_k);

/* An attention's constant SOFTMAX and two of its hooks, whose lanes run along `key` and `feature`:
 *
 *     score(args, batch, query, key, live, dots, result)
 *     store(args, batch, query, feature, live, mixed, log_sum) */
void emit_attention_hooks(Emitter *emitter, int lanes);

/* Which values a sweep leaves for later ones: up to `most` (1 or 2) for each element, and only
 * those that would cost `least_cost` to make again, where a plain load costs 1. */
typedef struct Holding {
    int most, least_cost;
} Holding;

/* The hooks of a kernel of passes. Each pass is one or two sweeps over a row (kernels/sweeps.h),
 * and the frame has the coordinates row and column, which name the row, then segment and position:
 *
 *     sweepN (args, row, column, segment, position, live, known, held, result)
 *     finishN(args, row, column, live, writes, value0, value1, variance, known)
 *
 * A finish is a reduce's store hook, which stores only if `writes`, and adds to the row's `Known`.
 * The second result of moments, a double, comes as `variance`. Where the sweeps' vectors run along
 * a row, a finish's run across rows, and take_known(one, all, lane) picks out a row for a sweep.
 * The template gives every sweep over an element the same float held[HELD][lanes].
 * EACH_SWEEP(DO) calls DO(N, kind, slots read, slots written) SWEEPS times. Returns HELD. */
int emit_sweep_hooks(Emitter *emitter, const Frame *frame, Holding holding);

/* Adds the launch. Its source is the constants and Args, `prelude`, the hooks, then `body`: names
 * of embedded files, whose #include "..." lines are expanded once each. */
Launch *emitter_finish(Emitter *emitter, const char *variant, const char *prelude,
                       const char *body);

/* Questions that choose a frame. `node` is what a load hook would load, or NULL for the store. */
typedef struct LaneFit {
    double cost;     /* Elements moved, each weighted by how far apart its lanes lie. */
    double uncached; /* Elements, over all bands, that are not in a band's own temporaries. */
    bool regular;    /* Whether every access has a constant stride from lane to lane. */
    int width;       /* The widest aligned vector, up to 4, that suits the accesses that matter. */
    int contiguous_axis; /* Of a large tensor that the lanes stride through, or -1. */
    bool gathers;        /* Whether some address comes from the data, or has no constant stride. */
    bool backward;       /* Whether lanes matter only to loads and stores with a stride of -1. */
} LaneFit;

LaneFit lane_fit(const Emitter *emitter, Node *node, Axes along);

/* The cheapest of `candidates` to run lanes along, behind as many others as merge with it into one
 * regular coordinate. With `and_store`, the store hook must suit them too. */
Axes best_lane_axes(const Emitter *emitter, Node *node, bool and_store, Axes candidates);

#endif
