/* Tensors of indices, as the operators that read and write through them take them. */
#ifndef BALUN_LOWER_INDEXING_H
#define BALUN_LOWER_INDEXING_H

#include "lower/operator.h"

enum {
    WRAPS = 1,   /* Negative indices count from the end. */
    TRUSTED = 2, /* ATen does not check them either. */
};

/* `index` as I64 and from 0, with a check that it lies in an axis of size `extent`. */
Node *checked_index(const Call *call, Node *index, int64_t extent, int flags);

/* Reads `x`, whose `indexed` axes are given by `indices`, each of the result's shape. Its other
 * axes become the axes `placed` of the result. */
Node *gathered(Graph *graph, Node *x, Axes indexed, Node *const *indices, Axes placed);

/* What x[a, :, b] selects, by NumPy's rules: the indices broadcast together, and their axes take
 * the place of the indexed ones if those are neighbours, or else come first. */
typedef struct Selection {
    Axes indexed;            /* Of x. */
    Node *indices[MAX_RANK]; /* Checked, and of one shape. */
    Shape shape;
    Axes of_indices, of_others; /* The axes of `shape`. */
} Selection;

Selection selection_by(const Call *call, const Node *x, const Value *indices, int flags);

/* The selection by one vector or scalar of indices along `dim`. */
Selection selection_along(const Call *call, const Node *x, int64_t dim, Node *index, int flags);

/* The axes of `shape` from `first` on, filled with 0, 1, 2... in row-major order. */
Node *numbered_from(Graph *graph, Shape shape, int first);

/* A tensor of `shape` whose every element is the sum of the `values` that name it. They have its
 * `outer` leading axes, and `places` has their shape and numbers the elements past those axes. */
Node *sums_by_place(const Call *call, Node *values, Node *places, Shape shape, int outer);

#endif
