/* A pool's windows, for the pools and their gradients. */
#ifndef BALUN_LOWER_POOL_H
#define BALUN_LOWER_POOL_H

#include "lower/window.h"

typedef struct Pool {
    Graph *graph;
    Node *x;
    int spatial, outer;
    Window window[MAX_SPATIAL];
    /* By window along each axis: the first element that it covers, and the one past its last. */
    Node *start[MAX_SPATIAL], *end[MAX_SPATIAL];
    bool masked[MAX_SPATIAL]; /* Whether some taps lie in the input but outside those bounds. */
    Shape result;
} Pool;

/* For the rows that start (self, kernel_size, stride, padding). */
Pool sliding_pool(const Call *call, const Value *dilation, bool overhang);

/* For the rows (self, output_size). */
Pool adaptive_pool(const Call *call);

/* How many elements each window covers; a constant unless that differs among them. */
Node *divisor_of(const Pool *pool, bool counts_padding);

#endif
