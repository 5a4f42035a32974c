/* Rewrites: changes to a graph that keep its meaning and make it cheaper. */
#ifndef BALUN_REWRITE_REWRITE_H
#define BALUN_REWRITE_REWRITE_H

#include "ir/graph.h"

/* Points the graph's outputs and updates at rewritten nodes, and notes what was done. */
void rewrite_graph(Graph *graph);

#endif
