/* A contraction as a matrix product whose axes have been put in order, for the templates that
 * include kernels/pack.h. */
#ifndef BALUN_CPU_MATMUL_H
#define BALUN_CPU_MATMUL_H

#include "cpu/schedule.h"
#include "plan/contraction.h"

/* How an operand's hook is addressed: see kernels/pack.h. */
typedef struct Reading {
    Node *node;
    bool along_k;
    Axes groups, taps;
    Runs runs;
} Reading;

typedef struct Matmul {
    Axes batch, k_axes;
    Reading a, b;
    Axes c_lines;
    Runs c;
    bool c_along_m; /* Otherwise the store's lanes run along n. */
    int64_t batches, m, n, k;
} Matmul;

/* As in lane_fit, a null `node` stands for the store. */
double runs_cost(const Scheduler *s, Node *node, Runs runs);

Matmul matmul_of(const Scheduler *s, Product product, bool c_along_m);

void emit_operand(const Scheduler *s, const char *name, const Matmul *p, Reading reading);

/* enabled, load_a and store. Templates differ in where they get b. */
void emit_hooks_but_b(const Scheduler *s, const Matmul *p);

/* Roughly, in cycles of one core. */
double packed_cost(const Scheduler *s, const Matmul *p);

void cpu_schedule_packed(Scheduler *s, const Matmul *p);

/* False, with nothing emitted, if a reduce would do as well. */
bool cpu_schedule_doubles(Scheduler *s);

#endif
