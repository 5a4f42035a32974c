/* Transposed convolutions, as lowered for each device, on its kernels. */
#include "cpu/cpu.h"
#include "gpu.h"
#include "lower/lower.h"

#include <math.h>
#include <stdio.h>

typedef struct Transposed {
    const char *image, *weight, *options;
    int channels;
    int cpu_kernels, gpu_kernels; /* With the guards' checks, and the kernels that they enable. */
} Transposed;

static const Transposed cases[] = {
    {"2, 16, 9, 20", "16, 8, 4, 4", "stride=[2], padding=[1]", 8, 4, 3},
    {"2, 16, 9, 20", "16, 8, 3, 3", "stride=[2], padding=[1], output_padding=[1]", 8, 4, 4},
    {"2, 3, 3, 5, 18", "3, 5, 3, 3, 3", "stride=[2], padding=[1]", 5, 4, 4},
    {"2, 8, 5, 17", "8, 3, 3, 6", "stride=[2, 3], dilation=[2, 1], groups=2", 6, 4, 4},
    {"2, 8, 5, 17", "8, 4, 2, 3", "stride=[1, 5], dilation=[1, 2], padding=[1]", 4, 4, 3},
};

static Case *lowered(const Transposed *t, const char *rest, balun_device device) {
    Case *c = case_start("[%s] by [%s], %s", t->image, t->weight, t->options);
    Program program = {.arena = c->arena};
    program_parse(&program, formatted(c->arena,
                                      "balun 1\ninput x: f32[%s]\ninput w: f32[%s]\n"
                                      "input b: f32[%d]\n"
                                      "t = convolution(x, w, b, transposed=true, %s)\n"
                                      "y = %s\noutput y\n",
                                      t->image, t->weight, t->channels, t->options, rest));
    Graph *graph = NEW(c->arena, Graph);
    graph->arena = c->arena;
    lower_program(&program, &(balun_options){device}, graph);
    for (int i = 0; i < graph->inputs.count; i++)
        strided_input(c, F32, graph->inputs.items[i].node->shape, graph->inputs.items[i].layout);
    c->graph = graph;
    return c;
}

static void check_cases(const Device *device, balun_device kind, const char *variant) {
    for (int i = 0; i < 3 * COUNT_OF(cases); i++) {
        const Transposed *t = &cases[i / 3];
        Case *c = lowered(t, "tanh(t)", kind);
        if (i % 3)
            set_element(c, c->graph->inputs.items[i % 3 - 1].node, 48, INFINITY);
        EXPECT(check_on_device(c, device, variant)->kernel_count ==
               (kind == BALUN_CUDA ? t->gpu_kernels : t->cpu_kernels));
    }
}

static void test_on_the_cpu(void) {
    check_cases(&(Device){cpu_backend}, BALUN_CPU, "contract");
}

static void test_by_patches(void) {
    check_cases(use_gpu(HOPPER, "contract_forms=4"), BALUN_CUDA, "contract by patches");
}

static void test_as_plain_products(void) {
    check_cases(use_gpu(A100, "contract_forms=2"), BALUN_CUDA, "on mma.sync");
}

static void test_sums_of_any_geometry(void) {
    static const char *const sums[] = {"mean(t, [2, 3])",
                                       "sum(t, [1])",
                                       "sum(mul(t, view(b, [-1, 1, 1])), [0, 3])",
                                       "avg_pool2d(t, [2])",
                                       "avg_pool2d(sub(t, 3), [6, 3])",
                                       "mean(view(permute(t, [0, 2, 1, 3]), [2, -1]), [1])"};
    int moved[COUNT_OF(sums)] = {0};
    for (int i = 0; i < 216; i++) {
        char weight[32], options[96];
        const int shape = i / COUNT_OF(sums), groups = 1 + shape / 4 % 2;
        snprintf(weight, sizeof weight, "4, 18, %d, %d", 1 + shape % 4, 2 + shape % 3);
        snprintf(options, sizeof options,
                 "stride=[2, %d], padding=[%d], dilation=[%d, 1], groups=%d", 1 + shape / 3 % 3,
                 shape / 9 % 2, 1 + shape / 18, groups);
        Case *c = lowered(&(Transposed){"2, 4, 5, 6", weight, options, 18 * groups},
                          sums[i % COUNT_OF(sums)], BALUN_CPU);
        if (i % 5 < 3)
            set_element(c, c->graph->inputs.items[i % 5].node, 3, INFINITY);
        check_rewrite(c);
        moved[i % COUNT_OF(sums)] += has_note(c, "ahead of their contraction");
    }
    for (int i = 0; i < COUNT_OF(sums); i++)
        EXPECT(moved[i] > 0);
}

/* With an infinite factor, the convolution that the sum replaced runs after all. */
static void test_sum_falls_back_on_the_gpu(void) {
    const Device *device = use_gpu(HOPPER, "");
    for (int infinite = 0; infinite < 2; infinite++) {
        Case *c = lowered(&cases[1], "avg_pool2d(mul(t, view(b, [-1, 1, 1])), [2])", BALUN_CUDA);
        set_element(c, c->graph->inputs.items[2].node, 3, infinite ? INFINITY : 2);
        check_rewrite(c);
        EXPECT(has_note(c, "ahead of their contraction"));
        check_on_device(c, device, NULL);
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_on_the_cpu), TEST(test_by_patches),
                     TEST(test_as_plain_products), TEST(test_sums_of_any_geometry),
                     TEST(test_sum_falls_back_on_the_gpu));
}
