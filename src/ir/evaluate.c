#include "ir/evaluate.h"

#include "base/failure.h"

#include <math.h>

typedef union FloatBits {
    float real;
    uint32_t bits;
} FloatBits;

static double round_tf32(double x) {
    FloatBits value = {.real = (float)x};
    if (isfinite(value.real))
        value.bits = (value.bits + 0xfff + (value.bits >> 13 & 1)) & ~UINT32_C(0x1fff);
    return value.real;
}

static double evaluate_real(Op op, const Scalar *args) {
    const double a = args[0].real, b = op_info(op)->arity > 1 ? args[1].real : 0;
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return fabs(a);
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_TRUNC: return trunc(a);
    case OP_ROUND: return nearbyint(a);
    case OP_SQRT: return sqrt(a);
    case OP_RSQRT: return 1 / sqrt(a);
    case OP_EXP: return exp(a);
    case OP_EXPM1: return expm1(a);
    case OP_LOG: return log(a);
    case OP_LOG1P: return log1p(a);
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_ATAN: return atan(a);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_SIGMOID: return 1 / (1 + exp(-a));
    case OP_MISH: return a * tanh(log1p(exp(a)));
    case OP_ROUND_TF32: return round_tf32(a);
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_REM: return fmod(a, b);
    case OP_POW: return pow(a, b);
    case OP_MAX: return a > b || isnan(a) ? a : b;
    case OP_MIN: return a < b || isnan(a) ? a : b;
    case OP_EQ: return a == b;
    case OP_NE: return a != b;
    case OP_LT: return a < b;
    case OP_LE: return a <= b;
    case OP_FMA: return a * b + args[2].real;
    default: fail(BALUN_INTERNAL, "internal error: %s of floats", op_info(op)->name);
    }
}

static int64_t evaluate_integer(Op op, DType dtype, const Scalar *args) {
    const int64_t a = args[0].integer, b = op_info(op)->arity > 1 ? args[1].integer : 0;
    const uint64_t x = (uint64_t)a, y = (uint64_t)b; /* Unsigned arithmetic wraps. */
    switch (op) {
    case OP_NEG: return (int64_t)-x;
    case OP_ABS: return a < 0 ? (int64_t)-x : a;
    case OP_NOT: return dtype == BOOL ? !a : ~a;
    case OP_ADD: return (int64_t)(x + y);
    case OP_SUB: return (int64_t)(x - y);
    case OP_MUL: return (int64_t)(x * y);
    case OP_DIV: return b == 0 ? 0 : b == -1 ? (int64_t)-x : a / b;
    case OP_REM: return b == 0 || b == -1 ? 0 : a % b;
    case OP_MAX: return a > b ? a : b;
    case OP_MIN: return a < b ? a : b;
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_SHL: return y < 64 ? (int64_t)(x << y) : 0;
    case OP_SHR: return a >> (y < 64 ? y : 63);
    case OP_EQ: return a == b;
    case OP_NE: return a != b;
    case OP_LT: return a < b;
    case OP_LE: return a <= b;
    default: fail(BALUN_INTERNAL, "internal error: %s of integers", op_info(op)->name);
    }
}

Scalar op_evaluate(Op op, DType dtype, const Scalar *args) {
    if (op == OP_WHERE)
        return args[args[0].integer ? 1 : 2];
    if (!dtype_is_float(dtype))
        return (Scalar){.integer = evaluate_integer(op, dtype, args)};
    const double result = evaluate_real(op, args);
    return op_info(op)->compares ? (Scalar){.integer = result != 0} : (Scalar){.real = result};
}

static double half_to_double(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31)
        size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

/* `value` is one that float16 holds exactly. */
static uint16_t double_to_half(double value) {
    const double size = fabs(value);
    int bits;
    if (!isfinite(size))
        bits = isnan(size) ? 0x7e00 : 0x7c00;
    else if (size < 0x1p-14)
        bits = (int)ldexp(size, 24);
    else
        bits = (ilogb(size) + 14) * 1024 + (int)ldexp(size, 10 - ilogb(size));
    return (uint16_t)(signbit(value) ? bits | 0x8000 : bits);
}

Scalar scalar_load(DType dtype, const void *array, int64_t at) {
    switch (dtype) {
    case BOOL:
    case U8: return (Scalar){.integer = ((const uint8_t *)array)[at]};
    case I8: return (Scalar){.integer = ((const int8_t *)array)[at]};
    case I16: return (Scalar){.integer = ((const int16_t *)array)[at]};
    case I32: return (Scalar){.integer = ((const int32_t *)array)[at]};
    case F16: return (Scalar){.real = half_to_double(((const uint16_t *)array)[at])};
    case BF16:
        return (Scalar){
            .real = (FloatBits){.bits = (uint32_t)((const uint16_t *)array)[at] << 16}.real};
    case F32: return (Scalar){.real = ((const float *)array)[at]};
    default: return ((const Scalar *)array)[at];
    }
}

void scalar_store(DType dtype, void *array, int64_t at, Scalar value) {
    if (dtype != F32)
        value = scalar_cast(value, dtype, dtype);
    switch (dtype) {
    case BOOL:
    case U8:
    case I8: ((uint8_t *)array)[at] = (uint8_t)value.integer; break;
    case I16: ((int16_t *)array)[at] = (int16_t)value.integer; break;
    case I32: ((int32_t *)array)[at] = (int32_t)value.integer; break;
    case F16: ((uint16_t *)array)[at] = double_to_half(value.real); break;
    case BF16: ((uint16_t *)array)[at] = (FloatBits){.real = (float)value.real}.bits >> 16; break;
    case F32: ((float *)array)[at] = (float)value.real; break;
    default: ((Scalar *)array)[at] = value; break;
    }
}
