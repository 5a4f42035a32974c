/* Graphs of common operators, in the form that lowering gives them. */
#ifndef BALUN_TESTS_BUILDERS_H
#define BALUN_TESTS_BUILDERS_H

#include "harness.h"

/* Along height and width. A stride or dilation of 0 means 1. */
typedef struct WindowOptions {
    int64_t stride[2], padding[2], dilation[2];
    int64_t groups;
    bool tf32;
} WindowOptions;

/* image [n, c, h, w] and filter [o, c / groups, r, s] give [n, o, y, x]. */
Node *build_convolution(Graph *graph, Node *image, Node *filter, WindowOptions options);

/* [batch..., m, k] times [batch..., k, n], where b's batch axes may be missing. */
Node *build_matmul(Graph *graph, Node *a, Node *b, bool tf32);

/* x times the transpose of weight [n, k], plus bias [n] unless that is NULL. */
Node *build_linear(Graph *graph, Node *x, Node *weight, Node *bias);

/* `op` of x and a vector that runs along its `axis`: a bias or a scale. */
Node *build_along(Graph *graph, Op op, Node *x, Node *vector, int axis);

/* `op` of x and a number. */
Node *build_with_number(Graph *graph, Op op, Node *x, double number);

/* An average for REDUCE_SUM, which counts padding; else that reducer of each window. */
Node *build_pool(Graph *graph, Reducer reducer, Node *image, int64_t height, int64_t width,
                 WindowOptions options);

/* Reduces any axes, which leave the shape. */
Node *build_reduce(Graph *graph, Reducer reducer, Node *x, Axes axes);

/* The result of reducing `axes` of `shape`, repeated along them. */
Node *build_spread_back(Graph *graph, Node *reduced, Shape shape, Axes axes);

Node *build_softmax(Graph *graph, Node *x, Axes axes);

/* A node, or one of its results. A variance is rounded to the precision that it was found in. */
Node *build_result(Graph *graph, Node *node, int index);

/* x less its mean, over its standard deviation. */
Node *build_standardised(Graph *graph, Node *x, Axes axes);

Node *build_scan(Graph *graph, Reducer reducer, Node *x, int axis, bool reverse);

/* Position `at` along an axis, which leaves the shape; and the opposite. */
Node *build_select(Graph *graph, Node *x, int axis, int64_t at);
Node *build_stack(Graph *graph, Node *const *parts, int count, int axis);

typedef enum CellKind {
    CELL_GATELESS,   /* One state, two feeds. */
    CELL_VANILLA,    /* One state, one feed, one gate. */
    CELL_LSTM,       /* Two states, four feeds, four gates in one stage. */
    CELL_GRU,        /* One state, four feeds, three gates in one stage. */
    CELL_STAGED_GRU, /* One state, three feeds, three gates in two stages. */
    CELL_KIND_COUNT
} CellKind;

/* A loop over [steps, batch, width] and new inputs, whose weights keep it stable. They are stored
 * as Linear stores them, [gates * width, width], unless `k_major`. Take its ir_result. */
Node *build_loop(Case *c, CellKind kind, Shape shape, bool k_major);

#endif
