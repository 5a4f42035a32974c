/* The gradient of a loop is another loop, which runs from the last step to the first. */
#ifndef BALUN_LOWER_LOOP_GRADIENT_H
#define BALUN_LOWER_LOOP_GRADIENT_H

#include "ir/graph.h"

typedef struct LoopGradient {
    Node *initial[MAX_STATES];
    Node *feeds[MAX_FEEDS], *gates[MAX_GATES]; /* By step. */
    Node *operands[MAX_GATES];                 /* No gradients: what each gate multiplied. */
} LoopGradient;

/* From the gradients of the first state at every step, and of every state after the last. The cell
 * may add, subtract and multiply, and take sigmoids, tanhs and maxima with zero. */
LoopGradient loop_gradient(Graph *graph, const Node *loop, Node *of_history, Node *const *of_last);

/* [batch, width] from [steps, batch, width]. */
Node *last_step(Graph *graph, Node *history);
Node *steps_reversed(Graph *graph, Node *history);

#endif
