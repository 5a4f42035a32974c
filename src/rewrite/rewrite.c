#include "rewrite/rewrite.h"

#include "ir/inspect.h"

void rewrite_graph(Graph *graph) {
    graph_verify(graph);
}
