/* The part of an axis that slice and select read, and that their scatters write. */
#ifndef BALUN_LOWER_SLICING_H
#define BALUN_LOWER_SLICING_H

#include "lower/operator.h"

typedef struct Slice {
    int axis;
    int64_t start, length, step;
} Slice;

#define SLICE_PARAMETERS "int dim=0, int? start=none, int? end=none, int step=1"

Slice slice_from(const Shape *shape, const Value *arguments);     /* SLICE_PARAMETERS */
Slice selection_from(const Shape *shape, const Value *arguments); /* dim, index */

#endif
