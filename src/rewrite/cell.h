/* Turns steps of a recurrence into a NODE_LOOP. */
#ifndef BALUN_REWRITE_CELL_H
#define BALUN_REWRITE_CELL_H

#include "rewrite/recurrence.h"

typedef struct LoopRequest {
    const Recurrence *recurrence;
    int first, steps;
    int width_axis; /* Of the last column; its other axes are the batch. */
    int64_t width;  /* At least that axis's extent. Narrower values are padded. */
    bool has_product;
    const bool *wanted; /* By column: results to give beside the states, where they fit. */
    Node *previous;     /* The loop over the steps before `first`, or NULL. */
} LoopRequest;

typedef struct RolledLoop {
    Node *loop;
    Node **stacks;         /* By column: its value at each step, or NULL if no result holds it. */
    double useful_weights; /* How many of its weights are not padding. */
} RolledLoop;

/* Fails as BALUN_UNSUPPORTED, with the reason, if the steps do not fit a Cell. */
RolledLoop roll_steps(Graph *graph, Arena *arena, const LoopRequest *request);

#endif
