/* The error bounds that docs/correctness.md states. It tries samples, or with BALUN_TEST_EXHAUSTIVE
 * every float32. With BALUN_TEST_GPU it measures CUDA's kernels instead. */
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "gpu.h"
#include "ulps.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES = 1 << 17 };

/* No bounds are stated for CUDA. This one is a third of what the rule for a right answer allows. */
enum { GPU_ULPS = 256 };

static const Device cpu = {cpu_backend};

static double rsqrt(double x) {
    return 1 / sqrt(x);
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double silu(double x) {
    return x * sigmoid(x);
}

static double softplus(double x) {
    return x > 20 ? x : log1p(exp(x));
}

static double mish(double x) {
    return x * tanh(softplus(x));
}

/* PyTorch's underflows to +0. */
static double log_sigmoid(double x) {
    const double y = fmin(x, 0) - log1p(exp(-fabs(x)));
    return (float)y == 0 ? 0 : y;
}

static double gelu(double x) {
    return x / 2 * erfc(-x * M_SQRT1_2);
}

static double gelu_by_tanh(double x) {
    return x * sigmoid(M_SQRT2 * M_2_SQRTPI * (x + 0.044715 * x * x * x));
}

static const Function functions[] = {
    {"sqrt", "sqrt(x)", 0.5, 4, sqrt},
    {"rsqrt", "rsqrt(x)", 1.5, 4, rsqrt},
    {"exp", "exp(x)", 1.5, 105, exp},
    {"expm1", "expm1(x)", 2.5, 4, expm1},
    {"log", "log(x)", 1.5, 3, log},
    {"log1p", "log1p(x)", 2, 2, log1p},
    {"sin", "sin(x)", 2.5, 300, sin, SINE | UP_TO_ONE},
    {"cos", "cos(x)", 2.5, 300, cos, COSINE | UP_TO_ONE},
    {"atan", "atan(x)", 2.5, 3, atan},
    {"tanh", "tanh(x)", 3, 3, tanh, UP_TO_ONE},
    {"erf", "erf(x)", 2, 4.5, erf, UP_TO_ONE},
    {"sigmoid", "sigmoid(x)", 3, 20, sigmoid, VANISHES | UP_TO_ONE},
    {"mish", "mish(x)", 6, 20, mish, VANISHES},
    {"pow", "pow(x, y)", 1.5, 30, .binary = pow},
    {"fmod", "fmod(x, y)", 0.5, 50, .binary = fmod},
    /* Lowering composes the rest from those. */
    {"exp2", "exp2(x)", 1.5, 150, exp2},
    {"log2", "log2(x)", 0.51, 3, log2},
    {"log10", "log10(x)", 0.51, 3, log10},
    {"tan", "tan(x)", 5, 300, tan, TANGENT},
    {"asin", "asin(x)", 4, 1, asin},
    {"acos", "acos(x)", 4, 1, acos},
    {"sinh", "sinh(x)", 6, 90, sinh},
    {"cosh", "cosh(x)", 6, 90, cosh},
    {"asinh", "asinh(x)", 4, 3, asinh},
    {"acosh", "acosh(x)", 4, 3, acosh},
    {"atanh", "atanh(x)", 4, 1, atanh},
    {"silu", "silu(x)", 5, 20, silu, VANISHES},
    {"softplus", "softplus(x)", 4, 25, softplus},
    {"log_sigmoid", "log_sigmoid_forward(x).0", 4, 20, log_sigmoid},
    {"gelu", "gelu(x)", 3, 6, gelu, CANCELS},
    {"gelu_by_tanh", "gelu(x, approximate=\"tanh\")", 3, 6, gelu_by_tanh, CANCELS},
    {"atan2", "atan2(x, y)", 4, 3, .binary = atan2},
    {"hypot", "hypot(x, y)", 3, 3, .binary = hypot},
};

static void test_function(void *row) {
    const Function *f = row;
    const Device *device = gpu_is_real() ? use_gpu(A100, "") : &cpu;
    const bool exhaustive = getenv("BALUN_TEST_EXHAUSTIVE");
    Worst worst = worst_of_samples(f, device, f->unary ? SAMPLES : exhaustive ? 8192 : 512);
    if (f->unary) {
        const Worst swept = worst_of_sweep(f, device, exhaustive ? 1 : 4064);
        worst = swept.ulps > worst.ulps ? swept : worst;
    }
    printf("      %-12s %5.2f ulps, bound %-4g x = %a, y = %a gives %a\n", f->name, worst.ulps,
           f->bound, worst.x, f->binary ? worst.y : 0, worst.result);
    EXPECT(worst.ulps <= (device == &cpu ? f->bound : GPU_ULPS));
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
    threads_set_count(1); /* A sweep has a thread of its own on each processor. */
    Test tests[COUNT_OF(functions) + 1] = {TEST(test_exp_of_doubles)};
    for (int i = 0; i < COUNT_OF(functions); i++)
        tests[1 + i] = (Test){functions[i].name, .with = test_function, &functions[i]};
    return run_tests(argc, argv, tests, COUNT_OF(tests));
}
