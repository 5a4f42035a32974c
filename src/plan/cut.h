/* How a node is cut into bands, and what that means for its neighbours.
 *
 * Some work is counted in N units, such as images or rows of a pooled image. The band of the units
 * u up to u + k starts at u * step along one axis of a node, and is shorter than that axis by
 * (N - k) * step. So 7 rows under N = 3 windows of 3 with stride 2 have bands of 2k + 1 rows. */
#ifndef BALUN_PLAN_CUT_H
#define BALUN_PLAN_CUT_H

#include "ir/graph.h"

enum { UNCUTTABLE = 1 };

/* All zero if every band needs the whole node. */
typedef struct Cut {
    int axis;
    int64_t step;
    /* If there is no such cut: how many times larger units would have one, or UNCUTTABLE. */
    int64_t shortfall;
} Cut;

static inline bool cut_is_whole(Cut cut) {
    return !cut.step && !cut.shortfall;
}

static inline bool cuts_equal(Cut a, Cut b) {
    return a.axis == b.axis && a.step == b.step && a.shortfall == b.shortfall;
}

/* Whether a band of `node` is the same function of its arguments' bands wherever it starts. */
bool cut_suits(const Node *node, Cut cut);

/* What a band of `node` needs of its argument number `i`. */
Cut cut_of_argument(const Node *node, int i, Cut cut);

/* The one cut of `node` that might need that cut of an argument. cut_of_argument has to confirm it.
 */
Cut cut_of_reader(const Node *node, int i, Cut of_argument);

/* `node` less `dropped` units, over the bands `args` of its arguments. It is not simplified. */
Node *band_of(Graph *graph, const Node *node, Cut cut, int64_t dropped, Node **args);

#endif
