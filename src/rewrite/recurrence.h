/* A recurrence in an unrolled graph: the nodes on a cycle through the state, as a table with a row
 * for each step and a column for each operation of a step. */
#ifndef BALUN_REWRITE_RECURRENCE_H
#define BALUN_REWRITE_RECURRENCE_H

#include "rewrite/pass.h"

enum { OUTSIDE = -1, LONGEST_LAG = 3 };

/* Where an argument comes from: an earlier column of the same step, any column of the step that is
 * `lag` before, or OUTSIDE the table, where it may be any node at each step. */
typedef struct Source {
    int column, lag;
} Source;

typedef struct Column {
    Node *model; /* Its node in the last step. */
    Source *sources;
    Node
        *initial[LONGEST_LAG]; /* Its values 1, 2... steps before the first, where they are used. */
} Column;

/* Every node does just what its column's model does, to arguments from the same sources. A
 * contraction's OUTSIDE operand is the same at each step. */
typedef struct Recurrence {
    Column *columns; /* The last is the state that led to the search. */
    int column_count, steps;
    Node ***nodes; /* By step and column. NULL where a constructor simplified the node away. */
    Arena *arena;  /* Holds it, and is emptied before the next is looked for. */
} Recurrence;

/* `first` is false when the same nodes have been offered before, cut into shorter steps. */
typedef bool Taker(const void *context, Pass *pass, const Recurrence *recurrence, bool first);

/* Calls `take` with one recurrence after another, latest first, until it returns true. The search
 * gives up when it has visited *budget nodes, which it counts down. */
bool find_recurrences(Pass *pass, int64_t *budget, Taker *take, const void *context);

#endif
