/* What each operation means, on single values. */
#ifndef BALUN_IR_EVALUATE_H
#define BALUN_IR_EVALUATE_H

#include "ir/op.h"

/* Any operation but a cast, on operands of `dtype`, in double or 64 bits: the result is not yet
 * rounded or wrapped to its type. */
Scalar op_evaluate(Op op, DType dtype, const Scalar *args);

/* Element `at` of an array in host memory. Storing rounds or wraps. */
Scalar scalar_load(DType dtype, const void *array, int64_t at);
void scalar_store(DType dtype, void *array, int64_t at, Scalar value);

#endif
