/* Values that a loop has once per step, and their stacks, which have a leading axis of steps. */
#ifndef BALUN_REWRITE_STEPS_H
#define BALUN_REWRITE_STEPS_H

#include "ir/graph.h"

/* Fewer repeats than this are no loop. */
enum { FEWEST_STEPS = 3 };

/* How much a rewrite may store at once of values that eager would hold one step at a time. */
enum { STACKED_BYTES_LIMIT = 32 << 20 };

/* Whether two nodes do the same to their arguments, the offsets of views aside. */
bool nodes_alike(const Node *a, const Node *b);

Shape stacked_shape(Shape shape, int64_t steps);
Node *stack_repeated(Graph *graph, Node *node, int64_t steps);
Node *stack_nodes(Graph *graph, Node *const *nodes, int count);
Node *stack_constants(Graph *graph, Node *const *constants, int count);
Node *stack_step(Graph *graph, Node *stack, int64_t step);

/* An index of one step, as an index of the stack that moves by `drift` with each step. */
Affine stacked_index(const Affine *index, int64_t drift);

/* The stack of one unpadded view, given as for ir_view, of each step of `stack`. */
Node *stack_view(Graph *graph, Node *stack, Shape shape, const Affine *index);

static inline int64_t node_bytes(const Node *node) {
    return node_elements(node) * dtype_size(node->dtype);
}

/* The tensor behind a view. */
static inline Node *viewed(Node *node) {
    return node->kind == NODE_VIEW ? node->args[0] : node;
}

#endif
