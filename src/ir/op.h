/* Pointwise operations and reducers. Kernels spell an operation as its name behind a prefix for
 * the type: v_add (float32), d_add (float64), i_add (integers), b_and (bool). */
#ifndef BALUN_IR_OP_H
#define BALUN_IR_OP_H

#include "ir/dtype.h"

typedef enum Op {
    OP_CAST,
    OP_NEG,
    OP_ABS,
    OP_FLOOR,
    OP_CEIL,
    OP_TRUNC,
    OP_ROUND, /* Ties to even. */
    OP_SQRT,
    OP_RSQRT,
    OP_EXP,
    OP_EXPM1,
    OP_LOG,
    OP_LOG1P,
    OP_SIN,
    OP_COS,
    OP_ATAN,
    OP_TANH,
    OP_ERF,
    OP_SIGMOID,
    OP_MISH,
    OP_ROUND_TF32, /* To 11 significant bits, ties to even. */
    OP_NOT,
    OP_ADD,
    OP_SUB,
    OP_MUL,
    OP_DIV, /* Integers truncate, and give 0 when divided by 0. */
    OP_REM, /* With the sign of the dividend. */
    OP_POW,
    OP_MAX, /* NaN wins, here and in OP_MIN. */
    OP_MIN,
    OP_AND,
    OP_OR,
    OP_XOR,
    OP_SHL,
    OP_SHR,
    OP_EQ,
    OP_NE,
    OP_LT,
    OP_LE,
    OP_FMA,   /* a * b + c, rounded once or twice. */
    OP_WHERE, /* condition, then, otherwise */
    OP_COUNT
} Op;

enum { ON_BOOL = 1, ON_INTEGERS = 2, ON_FLOATS = 4 };

typedef struct OpInfo {
    const char *name;
    int arity;
    int domain; /* ON_ flags. */
    int cost;   /* Roughly, in additions. */
    bool compares;
} OpInfo;

const OpInfo *op_info(Op op);
bool op_accepts(Op op, DType dtype);

typedef enum Reducer {
    REDUCE_SUM,
    REDUCE_PRODUCT,
    REDUCE_MAX, /* On BOOL, any. */
    REDUCE_MIN, /* On BOOL, all. */
    /* The rest have two results and cannot scan. */
    REDUCE_MOMENTS, /* The mean, and the variance with divisor n, as F64 for the sake of its range.
                     */
    REDUCE_EXP_SUM, /* The maximum m, and the sum of exp(x - m), which is NaN unless m is finite. */
    REDUCE_ARGMAX,  /* The value, and its first position in row-major order as I64. NaN wins. */
    REDUCE_ARGMIN,
    REDUCER_COUNT
} Reducer;

const char *reducer_name(Reducer reducer);

static inline int reducer_results(Reducer reducer) {
    return reducer >= REDUCE_MOMENTS ? 2 : 1;
}

static inline bool reducer_finds_position(Reducer reducer) {
    return reducer == REDUCE_ARGMAX || reducer == REDUCE_ARGMIN;
}

#endif
