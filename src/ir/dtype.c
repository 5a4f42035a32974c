#include "ir/dtype.h"

#include <math.h>

static const struct {
    const char *name;
    int size;
    int significand_bits, least_exponent, exponent_limit; /* As frexp counts exponents. */
} dtypes[DTYPE_COUNT] = {
    [BOOL] = {"bool", 1, 0, 0, 0},     [U8] = {"u8", 1, 0, 0, 0},
    [I8] = {"i8", 1, 0, 0, 0},         [I16] = {"i16", 2, 0, 0, 0},
    [I32] = {"i32", 4, 0, 0, 0},       [I64] = {"i64", 8, 0, 0, 0},
    [F16] = {"f16", 2, 11, -13, 16},   [BF16] = {"bf16", 2, 8, -125, 128},
    [F32] = {"f32", 4, 24, -125, 128}, [F64] = {"f64", 8, 53, -1021, 1024},
};

const char *dtype_name(DType dtype) {
    return dtypes[dtype].name;
}

int dtype_size(DType dtype) {
    return dtypes[dtype].size;
}

static double round_to(DType dtype, double value) {
    if (dtype == F64 || !isfinite(value))
        return value;
    int exponent;
    frexp(value, &exponent);
    if (exponent < dtypes[dtype].least_exponent)
        exponent = dtypes[dtype].least_exponent;
    const double unit = ldexp(1, exponent - dtypes[dtype].significand_bits);
    const double rounded = nearbyint(value / unit) * unit;
    return fabs(rounded) < ldexp(1, dtypes[dtype].exponent_limit) ? rounded
                                                                  : copysign(INFINITY, value);
}

Scalar scalar_cast(Scalar value, DType from, DType to) {
    const double real = dtype_is_float(from) ? value.real : (double)value.integer;
    if (dtype_is_float(to))
        return (Scalar){.real = round_to(to, real)};
    int64_t integer = value.integer;
    if (dtype_is_float(from))
        integer = fabs(real) < 0x1p63 ? (int64_t)real : INT64_MIN;
    switch (to) {
    case BOOL: return (Scalar){.integer = real != 0};
    case U8: return (Scalar){.integer = (uint8_t)integer};
    case I8: return (Scalar){.integer = (int8_t)integer};
    case I16: return (Scalar){.integer = (int16_t)integer};
    case I32: return (Scalar){.integer = (int32_t)integer};
    default: return (Scalar){.integer = integer};
    }
}
