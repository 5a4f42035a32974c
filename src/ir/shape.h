/* Extents, strides, lists of axes and affine functions of an index. */
#ifndef BALUN_IR_SHAPE_H
#define BALUN_IR_SHAPE_H

#include "base/text.h"

#include <stdbool.h>
#include <stdint.h>

/* A grouped 3-D convolution iterates over ten axes. */
enum { MAX_RANK = 12 };

typedef struct Shape {
    int rank;
    int64_t dim[MAX_RANK];
} Shape;

#define SHAPE(...)                                                                                 \
    ((Shape){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})

/* Some axes of a shape, outermost first. */
typedef struct Axes {
    int count;
    int axis[MAX_RANK];
} Axes;

#define AXES(...) ((Axes){(int)(sizeof((int[]){__VA_ARGS__}) / sizeof(int)), {__VA_ARGS__}})

/* offset + sum of step[axis] * index[axis] */
typedef struct Affine {
    int64_t offset;
    int64_t step[MAX_RANK];
} Affine;

typedef struct Interval {
    int64_t low, high; /* Both included. */
} Interval;

int64_t shape_elements(const Shape *shape);
bool shape_equal(const Shape *a, const Shape *b);
void shape_append(Shape *shape, int64_t extent); /* Fails as unsupported past MAX_RANK. */
void shape_print(const Shape *shape, Text *text);

Axes axes_range(int first, int end);
Axes axes_without(Axes axes, Axes removed);
Axes axes_joined(Axes outer, Axes inner);
bool axes_contain(Axes axes, int axis);
int64_t axes_extent(Axes axes, const Shape *shape);

Affine row_major(const Shape *shape);
Interval affine_range(const Affine *affine, const Shape *shape);

/* `inner`, with its index replaced by the functions in `outer`. */
Affine affine_compose(const Affine *inner, int inner_rank, const Affine *outer);

#endif
