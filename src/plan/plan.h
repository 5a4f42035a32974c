/* A plan: the graph cut into kernels, with a place in memory for each node that needs one.
 *
 * A kernel is built around one root. Nodes that rearrange or map the root's value element by
 * element are its epilogue, and are computed as each element is produced. Every other node without
 * a place is computed afresh inside whichever kernel reads it, as part of a prologue. */
#ifndef BALUN_PLAN_PLAN_H
#define BALUN_PLAN_PLAN_H

#include "ir/graph.h"

/* Of `units`, such as images, a band has `units_each`. The last one ends with them, and so may
 * overlap the one before. */
typedef struct BandLevel {
    int64_t units, units_each;
} BandLevel;

enum { BAND_LEVELS = 2 };

/* Neighbouring kernels that all do one band of their work, and then all the next (bands.c). */
typedef struct Bands {
    BandLevel level[BAND_LEVELS]; /* The second cuts each band of the first. */
    int workers; /* If several, each is one thread with bands and private buffers of its own. */
} Bands;

static inline int64_t band_count(BandLevel level) {
    return (level.units + level.units_each - 1) / level.units_each;
}

static inline bool band_overlaps(BandLevel level) {
    return level.units % level.units_each != 0;
}

static inline int64_t bands_total(const Bands *bands) {
    return bands ? band_count(bands->level[0]) * band_count(bands->level[1]) : 1;
}

/* Buffers are numbered: the graph's inputs, its outputs, an alarm for each of its checks, then
 * temporaries in the workspace. To store a true value to an alarm is to raise it. */
typedef struct Buffer {
    int64_t bytes;
    int alignment;
    bool is_private; /* A temporary that holds one band. */
    bool slides;     /* Whether it is only the current band's part of the buffer `slides_over`. */
    int slides_over;
    int64_t advance[BAND_LEVELS]; /* Bytes for each unit. */
} Buffer;

enum { TEMPORARY_ALIGNMENT = 256 };

typedef struct Place {
    int buffer;
    Affine layout; /* In elements. */
} Place;

typedef struct Store {
    Node *node;
    Place place;
    const char *reason; /* For a temporary: why its first reader is in another kernel. */
} Store;

typedef enum Family {
    FAMILY_MAP,
    FAMILY_REDUCE,
    FAMILY_SCAN,
    FAMILY_CONTRACT,
    FAMILY_LOOP,
    FAMILY_PASSES,
    FAMILY_ATTENTION,
    FAMILY_SCATTER,
} Family;

enum { MOST_PASSES = 6 };

/* A reduce or map kernel as one of several passes over the same rows. What it goes over, reshaped
 * to `digits` and permuted by `order`, is those rows one after another. */
typedef struct RowPass {
    struct Kernel *kernel;
    Shape digits;
    Axes order;
} RowPass;

typedef struct Kernel {
    Family family;
    Node *root;
    /* What the template computes and passes to the store hook as the root's value. It is the root
     * itself, but for a contraction that runs as a reduce. A map has only the store hook. */
    Node *work;
    Node *condition;       /* If set, the kernel does nothing unless this BOOL scalar is true. */
    LIST(Node *) epilogue; /* The root first, in order of id. */
    LIST(Store) stores;
    int part; /* If a concat follows the root in the epilogue, which of its parts the root is. */
    /* A kernel of passes has no epilogue. Its work is the first reduce, its root is what that
     * reduces, and its stores are those of all the passes. Only the last pass may be a map. */
    LIST(RowPass) passes;
    LIST(Node *) known; /* What later passes get from earlier ones: one element for each row. */
    const struct Kernel *lead; /* A map whose one stored node the passes compute, not load. */
    bool stores_lead;          /* Whether the first pass stores that node too. */
    const char *reason;        /* For a map that the caller did not ask for: why it is a kernel. */
    const Bands *bands;        /* If set, the kernel describes the first band of its work. */
} Kernel;

static inline const Node *pass_domain(const Kernel *kernel) {
    return kernel->root->kind == NODE_REDUCE ? kernel->root->args[0] : kernel->root;
}

bool kernel_writes(const Kernel *kernel, int buffer);
bool kernel_makes(const Kernel *kernel, const Node *node); /* In its epilogue. */

typedef struct Plan {
    Graph *graph;
    Arena *arena;
    LIST(Buffer) buffers;
    LIST(Kernel *) kernels; /* In running order. */
    const Place **places;   /* By node id. */
    int planned_nodes;
} Plan;

typedef struct Caches {
    int cores;                        /* 0 if no kernels are to run in bands. */
    int64_t core_bytes, shared_bytes; /* What stays in one core's own cache, and in that of all. */
    const char *objection;            /* Why not, for the notes. */
} Caches;

/* A back end's say. On a kernel of several passes: why it would rather run them apart, or NULL. */
typedef struct Judge {
    const char *(*objection)(const void *context, Plan *plan, const Kernel *kernel);
    const void *context;
    Caches caches;
    bool likes_channels_last; /* Whether networks should be so, whatever their inputs are. */
    /* If set, whether a short reduce is quicker in a kernel of its own than spelled out. */
    bool (*pools_apart)(const Node *reduce);
} Judge;

Plan *plan_graph(Graph *graph, Judge judge);

/* Where kernels read `node` from, or NULL if they compute it. */
static inline const Place *plan_place(const Plan *plan, const Node *node) {
    return node->id < plan->planned_nodes ? plan->places[node->id] : NULL;
}

static inline int plan_first_temporary(const Plan *plan) {
    return plan->graph->inputs.count + plan->graph->outputs.count + plan->graph->checks.count;
}

static inline bool plan_is_alarm(const Plan *plan, int buffer) {
    const int check = buffer - plan->graph->inputs.count - plan->graph->outputs.count;
    return check >= 0 && check < plan->graph->checks.count;
}

bool kernel_updates_input(const Plan *plan, const Kernel *kernel);

/* A new temporary, alive from the first launch that names it to the last. */
int plan_add_buffer(Plan *plan, int64_t bytes);

/* A contraction's kernel as a reduce over the products: its general form. */
Kernel kernel_as_reduce(Plan *plan, const Kernel *contraction);

#endif
