/* Which row of a reduce each element of a later node depends on.
 *
 * A node's row-major position is written in mixed-radix digits, and the row is the sum of each
 * digit times its step. A softmax over the channels of [2, 5, 7] has 14 rows, and its result has
 * the digits 2, 5, 7 with the steps 7, 0, 1. Digits ignore the node's axes, so a reshape keeps
 * them. */
#ifndef BALUN_PLAN_ROW_MAP_H
#define BALUN_PLAN_ROW_MAP_H

#include "ir/graph.h"

typedef enum Dependence {
    ON_NO_ROW,
    ON_ONE_ROW,
    ON_ANY_ROWS, /* On several, or on one that digits cannot name. */
} Dependence;

/* Neighbouring digits that could be one are one, so equal functions have equal maps. */
typedef struct RowMap {
    Dependence dependence;
    Shape digits;
    int64_t step[MAX_RANK];
} RowMap;

/* Of a tensor that holds `rows` rows of `length` elements, one after another. */
RowMap rows_in_order(int64_t rows, int64_t length);

/* Of what depends on two tensors of one shape, element by element. */
RowMap row_map_joined(const RowMap *a, const RowMap *b);

/* Of `node`, from the joined maps of its arguments. */
RowMap row_map_through(const Node *node, const RowMap *args);

/* Cuts `shape` into digits and orders them: the row's number first, then the place within the row.
 * False unless the tensor is made of `rows` equal rows. */
bool row_map_arrange(const RowMap *map, const Shape *shape, int64_t rows, Shape *digits,
                     Axes *order);

#endif
