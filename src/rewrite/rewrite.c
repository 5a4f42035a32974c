#include "rewrite/rewrite.h"

#include "ir/inspect.h"
#include "rewrite/pass.h"

void rewrite_graph(Graph *graph, int64_t loop_weight_bytes) {
    graph_verify(graph);
    fuse_attention(graph);
    /* Loops come early: folding a constant initial state would make their first steps differ. */
    split_contractions(graph);
    reroll_loops(graph, loop_weight_bytes);
    batch_concats(graph);
    batch_contractions(graph);
    average_before_contracting(graph);
    extremes_with_positions(graph);
    simplify_maps(graph);
    nest_concats(graph);
    drop_idle_checks(graph);
    graph_verify(graph);
}
