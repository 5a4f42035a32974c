/* Sums over windows, taken on the tensors behind views. */
#ifndef BALUN_REWRITE_PRESUM_H
#define BALUN_REWRITE_PRESUM_H

#include "ir/graph.h"

/* A node's elements at `index`, to be summed over the axes of `shape` from `kept` on. */
typedef struct Windows {
    Shape shape;
    int kept;
    Affine index[MAX_RANK];
} Windows;

static inline Axes summed_axes(const Windows *windows) {
    return axes_range(windows->kept, windows->shape.rank);
}

/* What the sums made so far cost, in additions. */
typedef struct Effort {
    double operations;
    bool rereads; /* Whether some windows overlap. */
} Effort;

/* Scaled by a power of two, so that it is no larger than its largest term. */
typedef struct Presum {
    Node *value;  /* Null if it cannot be formed. */
    double scale; /* The sum is value * scale. */
} Presum;

Presum presum_of_tensor(Graph *graph, Node *tensor, const Windows *windows, Effort *effort);

/* A guarded contraction of summed operands. No axis may move both of them. */
Presum presum_of_contraction(Graph *graph, const Node *contraction, const Windows *windows,
                             Effort *effort);

/* x * number or x / number. */
Node *scaled_by_number(Graph *graph, Op op, Node *x, double number);

/* The value of `node` in the first window, or NULL if it differs within windows. */
Node *same_throughout(Graph *graph, Node *node, const Windows *windows);

#endif
