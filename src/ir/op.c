#include "ir/op.h"

enum {
    NUMBERS = ON_INTEGERS | ON_FLOATS,
    BITS = ON_BOOL | ON_INTEGERS,
    ANY = ON_BOOL | NUMBERS,
};

static const OpInfo ops[OP_COUNT] = {
    [OP_CAST] = {"cast", 1, ANY, 1, false},
    [OP_NEG] = {"neg", 1, NUMBERS, 1, false},
    [OP_ABS] = {"abs", 1, NUMBERS, 1, false},
    [OP_FLOOR] = {"floor", 1, ON_FLOATS, 1, false},
    [OP_CEIL] = {"ceil", 1, ON_FLOATS, 1, false},
    [OP_TRUNC] = {"trunc", 1, ON_FLOATS, 1, false},
    [OP_ROUND] = {"round", 1, ON_FLOATS, 1, false},
    [OP_SQRT] = {"sqrt", 1, ON_FLOATS, 8, false},
    [OP_RSQRT] = {"rsqrt", 1, ON_FLOATS, 10, false},
    [OP_EXP] = {"exp", 1, ON_FLOATS, 12, false},
    [OP_EXPM1] = {"expm1", 1, ON_FLOATS, 20, false},
    [OP_LOG] = {"log", 1, ON_FLOATS, 16, false},
    [OP_LOG1P] = {"log1p", 1, ON_FLOATS, 20, false},
    [OP_SIN] = {"sin", 1, ON_FLOATS, 24, false},
    [OP_COS] = {"cos", 1, ON_FLOATS, 24, false},
    [OP_ATAN] = {"atan", 1, ON_FLOATS, 24, false},
    [OP_TANH] = {"tanh", 1, ON_FLOATS, 20, false},
    [OP_ERF] = {"erf", 1, ON_FLOATS, 24, false},
    [OP_SIGMOID] = {"sigmoid", 1, ON_FLOATS, 18, false},
    [OP_MISH] = {"mish", 1, ON_FLOATS, 20, false},
    [OP_ROUND_TF32] = {"round_tf32", 1, ON_FLOATS, 1, false},
    [OP_NOT] = {"not", 1, BITS, 1, false},
    [OP_ADD] = {"add", 2, NUMBERS, 1, false},
    [OP_SUB] = {"sub", 2, NUMBERS, 1, false},
    [OP_MUL] = {"mul", 2, NUMBERS, 1, false},
    [OP_DIV] = {"div", 2, NUMBERS, 8, false},
    [OP_REM] = {"rem", 2, NUMBERS, 24, false},
    [OP_POW] = {"pow", 2, ON_FLOATS, 40, false},
    [OP_MAX] = {"max", 2, NUMBERS, 1, false},
    [OP_MIN] = {"min", 2, NUMBERS, 1, false},
    [OP_AND] = {"and", 2, BITS, 1, false},
    [OP_OR] = {"or", 2, BITS, 1, false},
    [OP_XOR] = {"xor", 2, BITS, 1, false},
    [OP_SHL] = {"shl", 2, ON_INTEGERS, 1, false},
    [OP_SHR] = {"shr", 2, ON_INTEGERS, 1, false},
    [OP_EQ] = {"eq", 2, NUMBERS, 1, true},
    [OP_NE] = {"ne", 2, NUMBERS, 1, true},
    [OP_LT] = {"lt", 2, NUMBERS, 1, true},
    [OP_LE] = {"le", 2, NUMBERS, 1, true},
    [OP_FMA] = {"fma", 3, ON_FLOATS, 1, false},
    [OP_WHERE] = {"where", 3, ANY, 1, false},
};

const OpInfo *op_info(Op op) {
    return &ops[op];
}

bool op_accepts(Op op, DType dtype) {
    if (dtype == BOOL)
        return ops[op].domain & ON_BOOL;
    return ops[op].domain & (dtype_is_float(dtype) ? ON_FLOATS : ON_INTEGERS);
}

const char *reducer_name(Reducer reducer) {
    static const char *const names[REDUCER_COUNT] = {"sum",     "product", "max",    "min",
                                                     "moments", "exp_sum", "argmax", "argmin"};
    return names[reducer];
}
