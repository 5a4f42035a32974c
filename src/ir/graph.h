/* The IR: immutable, hash-consed tensor nodes with concrete sizes.
 *
 * Equal nodes are the same pointer, and a node's arguments have lower ids than it. Nothing
 * broadcasts or promotes implicitly: a view does the first and a cast the second. A pool is a
 * reduce over a view whose windows are extra axes, and a convolution is a contract over one.
 *
 * The constructors simplify (views compose, constants absorb views, empty tensors become
 * constants), so the node that comes back may be of another kind than the one asked for. */
#ifndef BALUN_IR_GRAPH_H
#define BALUN_IR_GRAPH_H

#include "base/arena.h"
#include "ir/op.h"
#include "ir/shape.h"

typedef enum NodeKind {
    NODE_INPUT,   /* The caller's tensor number `index`. */
    NODE_CONST,   /* `value` everywhere. */
    NODE_IOTA,    /* 0, 1, 2... along its one axis, as I64. */
    NODE_MAP,     /* `op` of arguments of its own shape. */
    NODE_VIEW,    /* args[0] at `view[axis](index)`; `value` outside it, if `padded`. */
    NODE_RESHAPE, /* args[0] in row-major order, where that merges axes and so is no view. */
    NODE_CONCAT,  /* Its arguments end to end along `axis`. */
    NODE_GATHER,  /* args[0] at the places on its last `axes` axes that the other arguments give. */
    NODE_SCATTER, /* `reducer` over the writes to each place of its last axis: see ir_scatter. */
    NODE_REDUCE,  /* `reducer` over the last `axes` axes of args[0]. */
    NODE_SCAN,    /* Inclusive `reducer` along `axis`. */
    NODE_CONTRACT,  /* The sum of args[0] * args[1], of one shape, over their last `axes` axes. */
    NODE_LOOP,      /* A recurrence: see Cell. */
    NODE_ATTENTION, /* See attention.h. */
    NODE_RESULT,    /* Result `index` of a node that has several, its only kind of user. */
    NODE_PARAM,     /* Scalar `index` of a Cell or a `formula`. */
} NodeKind;

typedef struct Node Node;

/* The arguments of a contract. One that algebra has changed carries the last three as well: where
 * the BOOL scalar UNSAFE is true, its value is that of the contraction of the DIRECT pair, which
 * sums over all their axes past the node's own. */
enum { CONTRACT_A, CONTRACT_B, CONTRACT_DIRECT_A, CONTRACT_DIRECT_B, CONTRACT_UNSAFE };

enum { SCATTER_VALUES, SCATTER_PLACES };

enum { MAX_STATES = 8, MAX_GATES = 8, MAX_FEEDS = 16 };

/* The body of a float32 loop over [steps, batch, width], in which batch rows are independent.
 * For each step t and row b, with j and k running over the width:
 *
 *     for each gate g in turn:  gate[g][j] = sum over k of operand[g][k] * weight[g][k, j]
 *     for all states s at once: state[s][j] = next[s][j]
 *
 * `operand` and `next` are rank-0 expressions of maps, constants and params. Params number the
 * states, then the feeds (read at [t, b, j]), then the gates. An operand uses only earlier gates,
 * and gates that share an operand are neighbours.
 *
 * The loop's arguments are the initial states [batch, width], then the feeds [steps, batch, width],
 * then the weights [width, width]. Result s is state s after each step. */
typedef struct Cell {
    int states, feeds, gates;
    Node *operand[MAX_GATES];
    Node *next[MAX_STATES];
} Cell;

struct Node {
    int id;
    NodeKind kind;
    DType dtype;
    Shape shape;
    int arg_count;
    Node **args;
    /* Attributes: zero unless the kind names them. */
    int index, axis, axes;
    Op op;
    Reducer reducer;
    bool padded;
    bool stored; /* Set by the planner. A view of it stops there: what it views may be gone. */
    bool frozen; /* Whether it depends on frozen inputs, and on no others. */
    bool varies; /* Whether it depends on an input that is not frozen. */
    bool tf32;   /* A contract rounds both operands as OP_ROUND_TF32 does. */
    Scalar value;
    const Affine *view;
    const Cell *cell;
    const Node *formula;
    DType factors;
};

/* How a caller's tensor lies in memory. */
typedef struct Layout {
    Affine strides; /* In elements; the offset is 0. */
    int alignment;  /* Bytes, a power of two, that every call's pointer is a multiple of. */
    bool frozen;    /* Of an input: whether its contents are the same in every call. */
} Layout;

typedef struct Input {
    Node *node;
    Layout layout;
} Input;

typedef struct Output {
    Node *node;
    Layout layout;
} Output;

/* An input's contents after the call. Every node reads the contents before it. */
typedef struct Update {
    int input;
    Node *node;
} Update;

/* A BOOL node that ends the call with `message` if any of its elements is true. */
typedef struct Check {
    Node *node;
    const char *message;
} Check;

/* Start one as `Graph graph = {.arena = arena}`. */
typedef struct Graph {
    Arena *arena;
    LIST(Node *) nodes; /* By id, dead ones too. */
    LIST(Input) inputs;
    LIST(Output) outputs;
    LIST(Update) updates;
    LIST(Check) checks;
    LIST(const char *) notes; /* Rewrites made, and rewrites and fusions declined with reasons. */
    bool sizes_vary;          /* Whether the program will be compiled for other sizes too. */
    int64_t widest_attention; /* The most features in a head of a NODE_ATTENTION, or 0 for any. */
    Node **table;
    int table_size;
    int first_shared; /* The table leaves out nodes with lower ids. */
} Graph;

Node *ir_input(Graph *graph, DType dtype, Shape shape, Layout layout);
Node *ir_const(Graph *graph, DType dtype, Shape shape, Scalar value);
Node *ir_full(Graph *graph, DType dtype, Shape shape, double value); /* Converted to dtype. */
Node *ir_iota(Graph *graph, int64_t length);

Node *ir_cast(Graph *graph, Node *x, DType dtype);
Node *ir_unary(Graph *graph, Op op, Node *x);
Node *ir_binary(Graph *graph, Op op, Node *a, Node *b);
Node *ir_ternary(Graph *graph, Op op, Node *a, Node *b, Node *c);

Node *ir_concat(Graph *graph, Node *const *parts, int count, int axis);

/* x[i..., indices[0][i...], indices[1][i...]...], where each index is I64 and has the shape of x's
 * leading axes. One outside its axis is taken as 0, so refusing it is left to a Check. */
Node *ir_gather(Graph *graph, Node *x, Node *const *indices, int axes);

/* result[i..., p] is the sum or the maximum, in row-major order of w, of the values[i..., w...]
 * whose places[i..., w...] is p. There are `axes` axes of w. Sums start from -0, and maxima from
 * -1. A write outside 0 to extent - 1 is dropped. */
Node *ir_scatter(Graph *graph, Reducer reducer, Node *values, Node *places, int axes,
                 int64_t extent);

/* What such a scatter leaves where nothing is written. */
Scalar scatter_start(Reducer reducer, DType dtype);

/* These three take BOOL (max and min only), I64, F32 or F64: the type that they accumulate in. */
Node *ir_reduce(Graph *graph, Reducer reducer, Node *x, int axes);
Node *ir_scan(Graph *graph, Reducer reducer, Node *x, int axis);
Node *ir_contract(Graph *graph, Node *a, Node *b, int axes, bool tf32);

/* `contraction`, but that of `direct_a` and `direct_b` whenever `unsafe` is true. */
Node *ir_guard_contract(Graph *graph, Node *contraction, Node *direct_a, Node *direct_b,
                        Node *unsafe);

/* A BOOL scalar, for such a guard: whether any element is Inf or NaN. */
Node *ir_any_non_finite(Graph *graph, Node *x);

/* A guard that trips when either does. A NULL one never trips. */
Node *ir_either(Graph *graph, Node *a, Node *b);

Node *ir_param(Graph *graph, int index);
Node *ir_loop(Graph *graph, Shape shape, const Cell *cell, Node *const *args);
Node *ir_result(Graph *graph, Node *tuple, int index);

/* `node` again with other arguments of the same shapes and types. */
Node *ir_with_args(Graph *graph, const Node *node, Node *const *args);

/* The one node equal to `prototype`, without simplification. For the constructors. */
Node *ir_intern(Graph *graph, const Node *prototype);

/* Nodes made from now on are new, even if equal to an older one. */
void graph_stop_sharing(Graph *graph);

/* By id, whether an output, update or check depends on each node. */
bool *graph_live_nodes(const Graph *graph, Arena *arena);

/* Adds a line to the notes, unless it is there already. */
void graph_note(Graph *graph, const char *note);

static inline int64_t node_elements(const Node *node) {
    return shape_elements(&node->shape);
}

static inline bool is_direct_operand(const Node *node, int argument) {
    return node->kind == NODE_CONTRACT &&
           (argument == CONTRACT_DIRECT_A || argument == CONTRACT_DIRECT_B);
}

static inline int node_results(const Node *node) {
    if (node->kind == NODE_LOOP)
        return node->cell->states;
    const bool reduces = node->kind == NODE_REDUCE || node->kind == NODE_ATTENTION;
    return reduces ? reducer_results(node->reducer) : 1;
}

static inline bool node_is_tuple(const Node *node) {
    return node->kind == NODE_LOOP || node_results(node) > 1;
}

#endif
