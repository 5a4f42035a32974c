/* Rewrites: changes to a graph that keep its meaning and make it cheaper. */
#ifndef BALUN_REWRITE_REWRITE_H
#define BALUN_REWRITE_REWRITE_H

#include "ir/graph.h"

/* Points the graph's outputs and updates at rewritten nodes, and notes what was done.
 * Steps whose recurrent weights exceed `loop_weight_bytes` stay unrolled; 0 sets no limit. */
void rewrite_graph(Graph *graph, int64_t loop_weight_bytes);

#endif
