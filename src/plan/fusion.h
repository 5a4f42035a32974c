/* Which nodes are roots of kernels, and which belong to a root's epilogue. */
#ifndef BALUN_PLAN_FUSION_H
#define BALUN_PLAN_FUSION_H

#include "plan/plan.h"

typedef struct Fusion {
    Node *root; /* The root whose kernel produces this node, or NULL if its readers compute it. */
    Node *arrangement;  /* With `root`: stands for where the root's elements lie in this node. */
    bool piecewise;     /* A concat whose parts are written to it separately. Its own root. */
    bool shared_out;    /* A concat whose epilogue runs in the kernel of each part. Its own root. */
    bool is_pool;       /* A reduce that the back end would not have spelled out. Its own root. */
    bool wanted;        /* By the caller. */
    Node *awaited;      /* The last root that it depends on, itself apart. */
    bool oversized;     /* Whether only its size kept it out of that root's epilogue. */
    const char *reason; /* Why it is a root, if it need not have been. */
} Fusion;

/* By node id. Every output and update gets a root, so none may be an input itself. */
Fusion *fuse_graph(Graph *graph, const bool *live, const Judge *judge);

/* Why `reader` is not in the kernel that produces its argument `arg`. */
const char *why_apart(const Fusion *fusion, const Node *reader, const Node *arg);

/* A root in a word or two, with its shape. */
const char *describe_root(Arena *arena, const Node *root);

/* Whether a reduce is short enough to be spelled out as a pointwise expression. */
bool reduce_unrolls(const Graph *graph, const Node *node);

#endif
