/* Transposed convolutions, as lowered for each device, on its kernels. */
#include "cpu/cpu.h"
#include "gpu.h"
#include "lower/lower.h"

#include <math.h>

typedef struct Transposed {
    const char *image, *weight, *options;
    int channels;
    int cpu_kernels, gpu_kernels; /* A guard adds two. */
} Transposed;

static const Transposed cases[] = {
    {"2, 16, 9, 20", "16, 8, 4, 4", "stride=[2], padding=[1]", 8, 1, 1},
    {"2, 16, 9, 20", "16, 8, 3, 3", "stride=[2], padding=[1], output_padding=[1]", 8, 4, 3},
    {"2, 3, 3, 5, 18", "3, 5, 3, 3, 3", "stride=[2], padding=[1]", 5, 3, 3},
    {"2, 8, 5, 17", "8, 3, 3, 6", "stride=[2, 3], dilation=[2, 1], groups=2", 6, 2, 2},
};

static Case *lowered(const Transposed *t, balun_device device) {
    Case *c = case_start("[%s] by [%s], %s", t->image, t->weight, t->options);
    Program program = {.arena = c->arena};
    program_parse(&program, formatted(c->arena,
                                      "balun 1\ninput x: f32[%s]\ninput w: f32[%s]\n"
                                      "input b: f32[%d]\n"
                                      "y = tanh(convolution(x, w, b, transposed=true, %s))\n"
                                      "output y\n",
                                      t->image, t->weight, t->channels, t->options));
    Graph *graph = NEW(c->arena, Graph);
    graph->arena = c->arena;
    lower_program(&program, &(balun_options){device}, graph);
    for (int i = 0; i < graph->inputs.count; i++)
        random_input(c, F32, graph->inputs.items[i].node->shape);
    c->graph = graph;
    return c;
}

static void check_cases(const Device *device, balun_device kind, const char *variant) {
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        const Transposed *t = &cases[i / 2];
        Case *c = lowered(t, kind);
        if (i % 2)
            set_element(c, c->graph->inputs.items[0].node, 50, INFINITY);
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

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_on_the_cpu), TEST(test_by_patches),
                     TEST(test_as_plain_products));
}
