/* One hook as straight-line code: the memory accesses and arithmetic for one element of a node,
 * with views and concats dissolved into addresses and bounds.
 *
 * A gather ends a stage: its index, a pick, is computed from what has been loaded so far, and the
 * bounds and addresses of later stages may use it. */
#ifndef BALUN_EMIT_TRACE_H
#define BALUN_EMIT_TRACE_H

#include "emit/emit.h"
#include "emit/index.h"

/* The lanes of `within` in which 0 <= index < extent. Null stands for the hook's own live lanes. */
typedef struct Bound {
    int number;
    const struct Bound *within;
    const Index *index;
    int64_t extent;
    int stage;
} Bound;

typedef struct Access {
    int number;
    const Node *node;
    const Place *place; /* Null for an iota, whose value is `index` itself. */
    const Index *index; /* In elements from the start of the buffer. */
    const Bound *bound;
    const struct Value *stored; /* Null for a load. */
    int stage;
} Access;

typedef enum ValueKind {
    VALUE_ARGUMENT, /* Result `position` of the root. */
    VALUE_PARAM,    /* Scalar `position` of a cell. */
    VALUE_CONSTANT,
    VALUE_LOADED,
    VALUE_IN_BOUND,
    VALUE_OP,
    VALUE_KNOWN,         /* Entry `position` of the kernel's known nodes, CENTRE or ZOOM. */
    VALUE_IN_ARRAY,      /* Each lane's own element of `array`. */
    VALUE_IN_FIRST_LANE, /* The first element of `array`. */
} ValueKind;

enum { CENTRE = -1, ZOOM = -2 };

typedef struct Value {
    int number;
    ValueKind kind;
    DType dtype;
    int position;
    Scalar constant;
    const Access *access;
    const Bound *bound;
    const char *array;
    Op op;
    const struct Value *args[3];
    bool differs_by_lane;
} Value;

typedef struct Pick {
    const Value *value;
    const Bound *bound;
    int64_t extent;
    const Index *index;
} Pick;

/* A value that a hook leaves in one of the template's arrays. */
typedef struct Return {
    const char *array;
    const Value *value;
    int known; /* From trace_finish, in place of the array. */
} Return;

typedef struct Trace {
    const Plan *plan;
    const Kernel *passes; /* If the hook belongs to a kernel of several. */
    bool stores_lead;
    Point point; /* The frame's. */
    Indexer indexer;
    int64_t lane_extent;
    bool loads_zeros;
    bool constants_vary; /* Whether they may become arguments. */
    LIST(const Bound *) bounds;
    LIST(const Access *) accesses;
    LIST(Value *) values;
    LIST(Pick) picks; /* By the stage that each ends. */
    LIST(struct Evaluated *) evaluated;
    const Value *result; /* Of a load hook. */
    LIST(Return) returns;
    const char *stores_if; /* A condition on all stores, if any. */
} Trace;

Trace *trace_load(Arena *arena, const Plan *plan, const Node *node, const Frame *frame);
Trace *trace_store(Arena *arena, const Plan *plan, const Kernel *kernel, const Frame *frame);

/* One element of a pass, less the centre if `centred`, as kernels/sweeps.h wants it. Indices are
 * shared with the trace `before`, where there is one and it allows. */
Trace *trace_sweep(Arena *arena, const Plan *plan, const Kernel *kernel, const RowPass *pass,
                   const Frame *frame, const Trace *before, bool centred);

/* The epilogue of a pass that reduces. */
Trace *trace_finish(Arena *arena, const Plan *plan, const Kernel *kernel, const RowPass *pass,
                    const Frame *frame);

/* Adds another rank-0 node to a trace of one. */
const Value *trace_scalar(Trace *trace, const Node *node);

#endif
