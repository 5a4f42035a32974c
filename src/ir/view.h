/* Nodes that only rearrange elements. */
#ifndef BALUN_IR_VIEW_H
#define BALUN_IR_VIEW_H

#include "ir/graph.h"

/* `index` has one affine function of the new index for each axis of `x`. For example a reversed
 * x[n] is {offset n - 1, step {-1}}, and its windows of 3 with stride 2 are {0, {2, 1}}. */
Node *ir_view(Graph *graph, Node *x, Shape shape, const Affine *index);

/* As ir_view, but reads `fill` wherever an index falls outside `x`. */
Node *ir_padded_view(Graph *graph, Node *x, Shape shape, const Affine *index, Scalar fill);

Node *ir_reshape(Graph *graph, Node *x, Shape shape);

/* Axis i of the result is axis order.axis[i] of x. */
Node *ir_permute(Graph *graph, Node *x, Axes order);

/* Elements start, start + step... along one axis. A negative step flips. */
Node *ir_slice(Graph *graph, Node *x, int axis, int64_t start, int64_t length, int64_t step);

/* Axis i of x becomes axis placed.axis[i] of `shape`. Other axes, and those of extent 1, repeat. */
Node *ir_spread(Graph *graph, Node *x, Shape shape, Axes placed);

/* ir_spread with the last axes lined up, as in NumPy. */
Node *ir_broadcast(Graph *graph, Node *x, Shape shape);

/* Whether the axes that `row` uses count through 0..extent-1 like the digits of a number. */
bool counts_in_digits(const Affine *row, const Shape *shape, int64_t extent);

/* Whether `node` is a view that may be read through its argument. Once it is stored, that is gone.
 */
static inline bool view_is_open(const Node *node) {
    return node->kind == NODE_VIEW && !node->stored;
}

/* Whether `node` is a view or reshape that reads each element of its argument exactly once. */
bool node_is_bijective(const Node *node);

/* Whether `node` is a view that reads each element in a box of its argument exactly once. */
bool node_is_crop(const Node *node);

/* Whether `node`'s value can change along an axis. Looks through one view. */
bool node_varies_along(const Node *node, int axis);

/* Whether `node` is a reshape, or a view that pads with nothing but zeros. */
bool only_rearranges(const Node *node);

/* The type that an operand was widened from, or else its own. */
DType original_dtype(const Node *operand);

/* The next run of axes that holds equally many elements in two shapes of one size, from
 * *from_axis and *to_axis, which move past it. [6, 4, 5] and [2, 3, 20] have the runs
 * [6] ~ [2, 3] and [4, 5] ~ [20]. Axes of extent 1 are left out. False when none is left. */
bool next_reshape_run(const Shape *from, int *from_axis, Axes *from_run, const Shape *to,
                      int *to_axis, Axes *to_run);

#endif
