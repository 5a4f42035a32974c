/* Shorthand for writing formulas. Operands have one shape and type. */
#ifndef BALUN_LOWER_FORMULA_H
#define BALUN_LOWER_FORMULA_H

#include "lower/operator.h"

static inline Node *like(Graph *g, const Node *x, double value) {
    return ir_full(g, x->dtype, x->shape, value);
}

static inline Node *add(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_ADD, a, b);
}
static inline Node *sub(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_SUB, a, b);
}
static inline Node *mul(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_MUL, a, b);
}
static inline Node *divide(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_DIV, a, b);
}
static inline Node *maximum(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_MAX, a, b);
}
static inline Node *minimum(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_MIN, a, b);
}
static inline Node *less(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_LT, a, b);
}
static inline Node *at_most(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_LE, a, b);
}
static inline Node *both(Graph *g, Node *a, Node *b) {
    return ir_binary(g, OP_AND, a, b);
}
static inline Node *square(Graph *g, Node *x) {
    return mul(g, x, x);
}
static inline Node *reciprocal(Graph *g, Node *x) {
    return divide(g, like(g, x, 1), x);
}
static inline Node *is_nan(Graph *g, Node *x) {
    return ir_binary(g, OP_NE, x, x);
}
static inline Node *is_negative(Graph *g, Node *x) {
    return less(g, x, like(g, x, 0));
}
static inline Node *is_positive(Graph *g, Node *x) {
    return less(g, like(g, x, 0), x);
}

static inline Node *equals(Graph *g, Node *x, double value) {
    return ir_binary(g, OP_EQ, x, like(g, x, value));
}

static inline Node *plus(Graph *g, Node *x, double term) {
    return add(g, x, like(g, x, term));
}

static inline Node *one_minus(Graph *g, Node *x) {
    return sub(g, like(g, x, 1), x);
}

static inline Node *times(Graph *g, Node *x, double factor) {
    return factor == 1 ? x : mul(g, x, like(g, x, factor));
}

static inline Node *over(Graph *g, Node *x, double divisor) {
    return divisor == 1 ? x : divide(g, x, like(g, x, divisor));
}

static inline Node *where(Graph *g, Node *condition, Node *then, Node *otherwise) {
    return ir_ternary(g, OP_WHERE, condition, then, otherwise);
}

/* x * factor, where the factor is an argument that is usually 1. */
static inline Node *scaled(Graph *g, Node *x, Node *factor) {
    return factor == like(g, x, 1) ? x : mul(g, x, factor);
}

/* x to a constant power, by multiplications and roots where eager uses them. */
Node *power(Graph *g, Node *x, double exponent);

/* The parameters and the function of the commonest rows. */
#define UNARY "Tensor self", lower_pointwise
#define BINARY "Operand self, Operand other", lower_pointwise

#endif
