/* Element types and single values. */
#ifndef BALUN_IR_DTYPE_H
#define BALUN_IR_DTYPE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum DType { BOOL, U8, I8, I16, I32, I64, F16, BF16, F32, F64, DTYPE_COUNT } DType;

/* `real` for the floating types, `integer` for the rest (0 or 1 for BOOL). */
typedef union Scalar {
    double real;
    int64_t integer;
} Scalar;

const char *dtype_name(DType dtype); /* "f32" */
int dtype_size(DType dtype);

static inline bool dtype_is_float(DType dtype) {
    return dtype >= F16;
}

/* The type that kernels hold a value in: BOOL, I64, F32 or F64. */
static inline DType dtype_in_registers(DType dtype) {
    if (dtype_is_float(dtype))
        return dtype == F64 ? F64 : F32;
    return dtype == BOOL ? BOOL : I64;
}

/* Converts as a C cast would: floats round to nearest even, integers truncate and wrap. */
Scalar scalar_cast(Scalar value, DType from, DType to);

#endif
