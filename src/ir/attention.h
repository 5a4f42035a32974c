/* An attention: two products with a pointwise function, and usually a softmax, between them.
 *
 *     dot  [b, m, n] = sum over d of query[b, m, d] * key[b, n, d]
 *     score[b, m, n] = formula(dot[b, m, n], feed[b, m, n]...)
 *     mixed[b, m, e] = sum over n of weight[b, m, n] * value[b, n, e]
 *
 * `formula` is a float32 rank-0 expression of maps, constants and params. Param 0 is the dot, and
 * the rest are the feeds, each of its own type: masks, biases and scales.
 *
 * With REDUCE_SUM the weights are the scores, and the node is `mixed`. With REDUCE_EXP_SUM they are
 * the softmax of the scores along n, or zeros where all of those are -inf, and the node has two
 * results: `mixed`, and the logarithm of the sum of exp(score), repeated along e.
 *
 * If `factors` is a half type, the queries, keys and values were widened from it, and a kernel may
 * round the weights to it. */
#ifndef BALUN_IR_ATTENTION_H
#define BALUN_IR_ATTENTION_H

#include "ir/graph.h"

enum { ATTENTION_QUERY, ATTENTION_KEY, ATTENTION_VALUE, ATTENTION_FEEDS, ATTENTION_MOST_ARGS = 16 };

enum { CUDA_WIDEST_ATTENTION = 128 }; /* The sums of wider heads would not fit in registers. */

/* An attention in the making. The first three arguments are float32. */
typedef struct Attention {
    Node *args[ATTENTION_MOST_ARGS];
    int feeds;
    Node *formula;
    Reducer reducer;
    DType factors;
} Attention;

/* The param that stands for `feed`, which has the scores' elements in their order. NULL if there is
 * no room for it. */
Node *attention_feed(Graph *graph, Attention *attention, Node *feed);

Node *ir_attention(Graph *graph, const Attention *attention);

/* The node's formula over whole tensors, with `dots` for param 0. */
Node *attention_scores(Graph *graph, const Node *attention, Node *dots);

/* Whether the scores for the least and the greatest dot enclose those for every dot between. */
bool attention_is_monotonic(const Node *attention);

/* Whether the formula chooses between values, and so might hide a key whatever its dot is. */
bool attention_can_ignore_dot(const Node *attention);

/* Whether the graph's device has a kernel for heads of these sizes. */
static inline bool attention_fits(const Graph *graph, int64_t features, int64_t width) {
    return !graph->widest_attention ||
           (features <= graph->widest_attention && width <= graph->widest_attention);
}

static inline Shape attention_scores_shape(Node *const *args) {
    const int64_t *query = args[ATTENTION_QUERY]->shape.dim;
    return SHAPE(query[0], query[1], args[ATTENTION_KEY]->shape.dim[1]);
}

#endif
