/* A plan: the graph cut into kernels, with a place in memory for each node that needs one.
 *
 * A kernel is built around one root. Nodes that rearrange or map the root's value element by
 * element are its epilogue, and are computed as each element is produced. Every other node without
 * a place is computed afresh inside whichever kernel reads it, as part of a prologue. */
#ifndef BALUN_PLAN_PLAN_H
#define BALUN_PLAN_PLAN_H

#include "ir/graph.h"

/* Buffers are numbered: the graph's inputs, its outputs, an alarm for each of its checks, then
 * temporaries in the workspace. To store a true value to an alarm is to raise it. */
typedef struct Buffer {
    int64_t bytes;
    int alignment;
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
} Family;

typedef struct Kernel {
    Family family;
    Node *root;
    /* What the template computes and passes to the store hook as the root's value. It is the root
     * itself, but for a contraction that runs as a reduce. A map has only the store hook. */
    Node *work;
    Node *condition;       /* If set, the kernel does nothing unless this BOOL scalar is true. */
    LIST(Node *) epilogue; /* The root first, in order of id. */
    LIST(Store) stores;
} Kernel;

typedef struct Plan {
    Graph *graph;
    Arena *arena;
    LIST(Buffer) buffers;
    LIST(Kernel *) kernels; /* In running order. */
    const Place **places;   /* By node id. */
    int planned_nodes;
} Plan;

Plan *plan_graph(Graph *graph);

/* Where kernels read `node` from, or NULL if they compute it. */
static inline const Place *plan_place(const Plan *plan, const Node *node) {
    return node->id < plan->planned_nodes ? plan->places[node->id] : NULL;
}

static inline bool plan_is_alarm(const Plan *plan, int buffer) {
    const int check = buffer - plan->graph->inputs.count - plan->graph->outputs.count;
    return check >= 0 && check < plan->graph->checks.count;
}

/* A new temporary, alive from the first launch that names it to the last. */
int plan_add_buffer(Plan *plan, int64_t bytes);

/* A contraction's kernel as a reduce over the products: its general form. */
Kernel kernel_as_reduce(Plan *plan, const Kernel *contraction);

#endif
