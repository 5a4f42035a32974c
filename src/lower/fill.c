/* Tensors made from numbers alone. In every row the last parameter is the element type. */
#include "lower/formula.h"

#include <math.h>

/* Takes the shape from a list or else a tensor, and the value from a number or else `variant`. */
static Value lower_fill(const Call *call) {
    Shape shape = {0};
    Value value = integer_value(call->row->variant);
    DType dtype = call->row->flags & TO_FLOAT ? F32 : result_dtype(call->arg, call->count);
    for (const Value *arg = call->arg; arg < call->arg + call->count - 1; arg++) {
        if (arg->tensor) {
            shape = arg->tensor->shape;
            dtype = arg->tensor->dtype;
        } else if (arg->kind == VALUE_LIST) {
            shape = shape_from(arg);
        } else {
            value = *arg;
        }
    }
    dtype = dtype_or(&call->arg[call->count - 1], dtype);
    return tensor_value(operand_as(call->graph, &value, dtype, shape));
}

static Value lower_arange(const Call *call) {
    Graph *g = call->graph;
    const bool from_zero = call->count == 2;
    const Value start = from_zero ? integer_value(0) : call->arg[0];
    const Value end = call->arg[from_zero ? 0 : 1];
    const Value step = from_zero ? integer_value(1) : call->arg[2];
    const DType natural = result_dtype((Value[]){start, end, step}, 3);
    const DType dtype = dtype_or(&call->arg[call->count - 1], natural);
    DEMAND(dtype != BOOL, "it is not defined on bool");
    const bool huge = fmax(fabs(start.real), fabs(end.real)) > 0x1p52;
    if (!dtype_is_float(dtype) && (huge || dtype_is_float(natural)))
        fail(BALUN_UNSUPPORTED, "a range of integers needs whole bounds of at most 2^52");

    const double steps = (end.real - start.real) / step.real;
    DEMAND(steps >= 0 && steps <= (double)MAX_ELEMENTS,
           "the step must lead from the start to the end in at most 2^40 steps");
    const Shape shape = SHAPE((int64_t)ceil(steps));
    const DType working = dtype_is_float(natural) ? F64 : I64;
    Node *x = ir_cast(g, ir_iota(g, shape.dim[0]), working);
    x = scaled(g, x, operand_as(g, &step, working, shape));
    x = start.real != 0 ? add(g, x, operand_as(g, &start, working, shape)) : x;
    return tensor_value(ir_cast(g, x, dtype));
}

/* Each half is counted from its own end, as in eager, so that both ends are exact. */
static Value lower_linspace(const Call *call) {
    Graph *g = call->graph;
    const int64_t steps = call->arg[2].integer;
    const DType dtype = dtype_or(&call->arg[3], F32), working = compute_dtype(dtype);
    const Shape shape = SHAPE(steps);
    check_shape(&shape);
    if (!dtype_is_float(dtype))
        fail(BALUN_UNSUPPORTED, "which integers it gives depends on how eager rounds");
    Node *start = widened(g, operand_as(g, &call->arg[0], dtype, shape));
    Node *end = widened(g, operand_as(g, &call->arg[1], dtype, shape));
    if (steps <= 1)
        return tensor_value(ir_cast(g, start, dtype));
    const int64_t half = steps / 2;
    Node *step = over(g, sub(g, end, start), (double)(steps - 1)), *index = ir_iota(g, steps);
    Node *early = less(g, index, like(g, index, (double)half));
    Node *distance =
        ir_cast(g, where(g, early, index, plus(g, index, (double)(1 - steps))), working);
    return tensor_value(
        ir_cast(g, ir_ternary(g, OP_FMA, step, distance, where(g, early, start, end)), dtype));
}

static Value lower_eye(const Call *call) {
    Graph *g = call->graph;
    const Shape shape = SHAPE(call->arg[0].integer, call->arg[call->count - 2].integer);
    check_shape(&shape);
    Node *diagonal = ir_binary(g, OP_EQ, positions(g, shape, 0), positions(g, shape, 1));
    return tensor_value(ir_cast(g, diagonal, dtype_or(&call->arg[call->count - 1], F32)));
}

#define DTYPE ", *, str? dtype=none"

const Operator fill_operators[] = {
    {"full", "int[] size, Number fill_value" DTYPE, lower_fill},
    {"zeros", "int[] size" DTYPE, lower_fill, 0, TO_FLOAT},
    {"ones", "int[] size" DTYPE, lower_fill, 1, TO_FLOAT},
    {"empty", "int[] size" DTYPE, lower_fill, 0, TO_FLOAT},
    {"scalar_tensor", "Number s" DTYPE, lower_fill, 0, TO_FLOAT},
    {"full_like", "Tensor self, Number fill_value" DTYPE, lower_fill},
    {"zeros_like", "Tensor self" DTYPE, lower_fill, 0},
    {"ones_like", "Tensor self" DTYPE, lower_fill, 1},
    {"empty_like", "Tensor self" DTYPE, lower_fill, 0},
    {"zero", "Tensor self" DTYPE, lower_fill, 0},
    {"new_full", "Tensor self, int[] size, Number fill_value" DTYPE, lower_fill},
    {"new_zeros", "Tensor self, int[] size" DTYPE, lower_fill, 0},
    {"new_ones", "Tensor self, int[] size" DTYPE, lower_fill, 1},
    {"new_empty", "Tensor self, int[] size" DTYPE, lower_fill, 0},
    {"arange", "Number end" DTYPE, lower_arange},
    {"arange", "Number start, Number end, Number step=1" DTYPE, lower_arange},
    {"linspace", "Number start, Number end, int steps" DTYPE, lower_linspace},
    {"eye", "int n" DTYPE, lower_eye},
    {"eye", "int n, int m" DTYPE, lower_eye},
    {0},
};
