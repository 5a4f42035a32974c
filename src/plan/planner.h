/* What the steps of plan_graph share. A group is a root and its epilogue, on the way to a kernel.
 */
#ifndef BALUN_PLAN_PLANNER_H
#define BALUN_PLAN_PLANNER_H

#include "plan/fusion.h"

typedef struct Group {
    Kernel *kernel;
    LIST(Node *) needs; /* Roots that must run first. */
    int visited_needs;
    int position; /* In the running order, from 1. */
} Group;

typedef struct Planner {
    Plan *plan;
    Graph *graph;
    const bool *live;
    const Fusion *fusion;
    const Affine **layouts; /* By id, where not row-major. */
    Group *groups;          /* By the root's id. */
    Node **needed_if; /* By id: the guard without which nothing reads the node, if there is one. */
    int *seen_by;     /* By id: the latest walk to reach the node. */
    int *last_reader; /* By input: the position of the last group to read it. */
    int walk;
    LIST(Node *) order;
} Planner;

/* The kernel that has `node`'s elements in registers, if one does. */
static inline Kernel *producer(const Planner *planner, const Node *node) {
    const Node *root = planner->fusion[node->id].root;
    return root && !planner->fusion[root->id].piecewise ? planner->groups[root->id].kernel : NULL;
}

static inline bool is_shared_out(const Planner *planner, const Node *root) {
    return root && planner->fusion[root->id].shared_out;
}

/* ---- kernel.c ---- */

Kernel *new_kernel(Plan *plan, Node *root);

/* A node that only copies x, which ir_view would have simplified away. */
Node *copy_of(Graph *graph, Node *x);

/* The kernel that writes a guarded contraction's results again, the direct way, when needed. */
Kernel *repair_kernel(Plan *plan, const Kernel *contraction);

/* ---- places.c ---- */

/* Places the caller's tensors, the parts of concats, and what passes from kernel to kernel. */
void place_nodes(Planner *planner);

/* Lets other kernels read `node`. */
void keep_in_memory(Planner *planner, Node *node, const char *reason);

Place place_of_part(const Plan *plan, const Node *concat, int64_t start);

/* ---- order.c ---- */

/* Fills in `order`, `last_reader` and the groups' positions. */
void order_groups(Planner *planner);

bool updates_in_place(const Planner *planner, const Update *update);

#endif
