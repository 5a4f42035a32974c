/* Checking, printing and slowly evaluating a graph. */
#ifndef BALUN_IR_INSPECT_H
#define BALUN_IR_INSPECT_H

#include "base/text.h"
#include "ir/graph.h"

/* Fails as an internal error if a live node breaks a rule in graph.h. */
void graph_verify(const Graph *graph);

/* One line for each live node, then the outputs and updates. */
void graph_print(const Graph *graph, Text *text);

/* The reference: evaluates in double, node by node, on host buffers laid out as the graph says. */
void graph_interpret(const Graph *graph, void *const *inputs, void *const *outputs);

#endif
