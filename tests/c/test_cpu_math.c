/* The error bounds that docs/cpu.md states, against the C library in double. Arguments are drawn
 * from all bit patterns, and from the range in which each function does its work. */
#include "cpu/cpu.h"
#include "harness.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { SAMPLES = 1 << 18 };

static const Device cpu = {cpu_backend};

typedef struct Function {
    Op op;
    double ulps, range;
    double (*unary)(double);
    double (*binary)(double, double);
} Function;

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double mish(double x) {
    return x * tanh(log1p(exp(x)));
}

static const Function functions[] = {
    {OP_EXP, 1.5, 105, exp}, {OP_EXPM1, 2.5, 4, expm1},    {OP_LOG, 1.5, 3, log},
    {OP_LOG1P, 2, 2, log1p}, {OP_SIN, 2.5, 300, sin},      {OP_COS, 2.5, 300, cos},
    {OP_TANH, 3, 3, tanh},   {OP_ERF, 2, 4.5, erf},        {OP_SIGMOID, 3, 20, sigmoid},
    {OP_MISH, 6, 20, mish},  {OP_POW, 1.5, 30, NULL, pow}, {OP_REM, 0, 50, NULL, fmod},
    {OP_ATAN, 2.5, 3, atan},
};

static Node *arguments(Case *c, double range) {
    Node *x = random_input(c, F32, SHAPE(SAMPLES));
    for (int i = 0; i < SAMPLES; i++) {
        const uint32_t bits = (uint32_t)random_integer(c, 0, UINT32_MAX);
        float any;
        memcpy(&any, &bits, sizeof any);
        const double usual = random_real(c, -range, range);
        const double choices[] = {any, usual, usual, rint(usual)};
        set_element(c, x, i, choices[random_integer(c, 0, COUNT_OF(choices) - 1)]);
    }
    return x;
}

static double error_in_ulps(double actual, double exact) {
    if (isnan(exact) || isnan(actual))
        return isnan(exact) && isnan(actual) ? 0 : INFINITY;
    if (!signbit(actual) != !signbit(exact))
        return INFINITY;
    if (actual == (float)exact)
        return 0;
    return fabs(actual - exact) / ldexp(FLT_EPSILON, ilogb(fmax(fabs(exact), FLT_MIN)));
}

static void test_error_bounds(void) {
    for (const Function *f = functions; f < functions + COUNT_OF(functions); f++) {
        Case *c = case_start("%s", op_info(f->op)->name);
        Node *x = arguments(c, f->range);
        add_output(c, f->unary ? ir_unary(c->graph, f->op, x)
                               : ir_binary(c->graph, f->op, x, arguments(c, f->range)));
        const Tensor *tensors = outcome_on_device(c, &cpu, compile_for_device(c, &cpu)).tensors;
        for (int i = 0; i < SAMPLES; i++) {
            const double a = tensor_element(&tensors[1], i);
            const double b = f->unary ? 0 : tensor_element(&tensors[2], i);
            const double exact = f->unary ? f->unary(a) : f->binary(a, b);
            const double actual = tensor_element(&tensors[0], i);
            const bool may_vanish = (f->op == OP_SIGMOID || f->op == OP_MISH) && a < -87;
            if (error_in_ulps(actual, exact) > f->ulps &&
                !(may_vanish && fabs(actual - exact) < 1e-36))
                fail(BALUN_INTERNAL, "at %a, %a it is %a, which is %g ulps from %a", a, b, actual,
                     error_in_ulps(actual, exact), exact);
        }
    }
}

static void test_exp_of_doubles(void) {
    static const double edges[] = {NAN,    INFINITY, -INFINITY, 0,    709.78,
                                   709.79, -745.1,   -745.2,    1e300};
    Case *c = case_start("exp of doubles");
    Node *x = random_input(c, F64, SHAPE(SAMPLES));
    for (int i = 0; i < SAMPLES; i++)
        set_element(c, x, i,
                    i < COUNT_OF(edges) ? edges[i] : random_real(c, -750, 715) / (i % 2 ? 1 : 200));
    add_output(c, ir_unary(c->graph, OP_EXP, x));
    const Tensor *tensors = outcome_on_device(c, &cpu, compile_for_device(c, &cpu)).tensors;
    for (int i = 0; i < SAMPLES; i++) {
        const long double exact = expl(tensor_element(&tensors[1], i));
        const double actual = tensor_element(&tensors[0], i);
        EXPECT(isnan(exact) ? isnan(actual)
                            : actual == (double)exact ||
                                  fabsl(actual - exact) <=
                                      1.5 * ldexp(DBL_EPSILON, ilogb(fmax(actual, DBL_MIN))));
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_error_bounds), TEST(test_exp_of_doubles));
}
