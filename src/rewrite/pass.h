/* What the rewrites share. Nodes are immutable, so a pass builds a new version of each live node,
 * in order of id, and then points the graph's outputs and updates at the new versions. */
#ifndef BALUN_REWRITE_PASS_H
#define BALUN_REWRITE_PASS_H

#include "ir/graph.h"

typedef struct Pass {
    Graph *graph;
    Arena *arena;       /* Lasts until the next pass starts. */
    LIST(Node *) order; /* The live nodes. */
    int known;          /* The arrays below are by id, for nodes older than the pass. */
    int *uses;          /* By live nodes, outputs, updates and checks. */
    Node **version;
} Pass;

Pass pass_start(Graph *graph);

/* `visit` returns a node's new version, or NULL to keep it as pass_rebuilt gives it. */
void pass_run(Pass *pass, Node *(*visit)(void *context, Node *node), void *context);

/* `node` over the new versions of its arguments. */
Node *pass_rebuilt(const Pass *pass, Node *node);

/* The operand of a contraction that has more uses: in a loop, the weights. */
Node *pass_shared_operand(const Pass *pass, const Node *contraction);

/* The rewrites, in the order that rewrite.c runs them. docs/rewrites.md names their files. */
void fuse_attention(Graph *graph);
void split_contractions(Graph *graph);
void reroll_loops(Graph *graph, int64_t weight_bytes);
void batch_concats(Graph *graph);
void batch_contractions(Graph *graph);
void average_before_contracting(Graph *graph);
void extremes_with_positions(Graph *graph);
void simplify_maps(Graph *graph);
void nest_concats(Graph *graph);
void drop_idle_checks(Graph *graph);

#endif
