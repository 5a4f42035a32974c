/* What a contraction is, seen as a matrix product whose operand may have windows. Axes here are
 * those of its operands: the result's axes, then the summed ones. Those of extent 1 are left out.
 */
#ifndef BALUN_PLAN_CONTRACTION_H
#define BALUN_PLAN_CONTRACTION_H

#include "ir/graph.h"

/* result[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n] */
typedef struct Product {
    Node *a, *b;
    Axes batch, m, n, k;
} Product;

Product contraction_as_product(const Node *contraction);

/* The same product with a and b, and so m and n, exchanged. */
Product product_transposed(Product product);

/* An axis of m along which windows of `a` slide, and the axis of k that runs through a window. */
typedef struct Sliding {
    Axes position, tap; /* One axis each, or none if nothing slides. */
    int64_t stride, dilation;
} Sliding;

/* A tap serves one position. In a reshaped vector all axes slide along each other, so a caller that
 * asks about several positions must leave out of `free_taps` those that it has been given. */
Sliding sliding_along(const Node *a, int position, Axes free_taps);

/* `a` with each element once: the taps' axis has extent 1, and the positions' axis covers
 * position * stride + tap * dilation. */
Node *without_windows(Graph *graph, Node *a, Sliding sliding);

#endif
