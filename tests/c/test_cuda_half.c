/* Products and convolutions of float16 and bfloat16. Results stay in float32, so that the tolerance
 * is far below what a lost or misplaced term would cost. */
#include "builders.h"
#include "gpu.h"

#include <math.h>

typedef enum Form {
    PLAIN,
    TRANSPOSED,
    AUTOCAST, /* Float32 in memory. */
    AUTOCAST_TRANSPOSED,
} Form;

static Node *operand(Case *c, DType dtype, Shape shape, Axes order, bool autocast) {
    Node *x = strided_input(c, autocast ? F32 : dtype, shape, permuted_layout(shape, order));
    set_element(c, x, node_elements(x) - 1, INFINITY); /* It must not meet an edge's zeros. */
    return ir_cast(c->graph, ir_cast(c->graph, x, dtype), F32);
}

static Node *matrices(Case *c, DType dtype, Shape shape, Form form) {
    const bool transposed = form == TRANSPOSED || form == AUTOCAST_TRANSPOSED;
    return operand(c, dtype, shape, transposed ? AXES(0, 2, 1) : AXES(0, 1, 2), form >= AUTOCAST);
}

typedef struct Product {
    const char *tuning, *variant;
    DType dtype;
    int64_t batch, m, n, k;
    Form a, b;
} Product;

static void check_products(Model model, const Product *cases, int count) {
    for (const Product *p = cases; p < cases + count; p++) {
        const Device *gpu = use_gpu(model, p->tuning);
        Case *c = case_start("%d x [%d, %d, %d] with \"%s\"", (int)p->batch, (int)p->m, (int)p->n,
                             (int)p->k, p->tuning);
        Node *a = matrices(c, p->dtype, SHAPE(p->batch, p->m, p->k), p->a);
        Node *y = build_matmul(c->graph, a,
                               matrices(c, p->dtype, SHAPE(p->batch, p->k, p->n), p->b), false);
        add_output(c, build_along(c->graph, OP_ADD, y, random_input(c, F32, SHAPE(p->n)), 2));
        check_on_device(c, gpu, p->variant);
    }
}

static void test_copied_operands(void) {
    static const Product cases[] = {
        {"mma_tile=1", "bfloat16 on mma.sync: 128x128", BF16, 1, 131, 133, 328, PLAIN, TRANSPOSED},
        {"mma_tile=1,half_stages=2", "copied float16", F16, 2, 136, 72, 131, TRANSPOSED, PLAIN},
        {"mma_tile=2,half_band=2", "64x128", F16, 1, 150, 136, 8, PLAIN, PLAIN},
        {"mma_tile=3", "128x64", BF16, 1, 128, 67, 64, TRANSPOSED, TRANSPOSED},
        {"mma_tile=4,mma_splits=3", "gathering", BF16, 2, 33, 35, 456, PLAIN, TRANSPOSED},
        {"mma_tile=5", "32x64", F16, 1, 40, 64, 70, TRANSPOSED, PLAIN},
        {"mma_tile=6", "64x32", BF16, 1, 70, 40, 72, PLAIN, PLAIN},
        {"mma_tile=7", "16x64", BF16, 1, 24, 70, 200, TRANSPOSED, TRANSPOSED},
        {"mma_tile=8", "64x16", F16, 1, 65, 24, 128, PLAIN, PLAIN},
    };
    check_products(A100, cases, COUNT_OF(cases));
}

static void test_packed_operands(void) {
    static const Product cases[] = {
        {"", "packing", BF16, 2, 259, 19, 72, PLAIN, AUTOCAST},
        {"", "packing", F16, 1, 257, 261, 13, TRANSPOSED, AUTOCAST_TRANSPOSED},
    };
    check_products(RTX_3090, cases, COUNT_OF(cases));
}

static void test_operands_through_registers(void) {
    static const Product cases[] = {
        {"", "contract, bfloat16 on mma.sync", BF16, 1, 17, 70, 100, PLAIN, AUTOCAST_TRANSPOSED},
        {"", "contract, float16 on mma.sync", F16, 3, 33, 35, 67, TRANSPOSED, PLAIN},
    };
    check_products(HOPPER, cases, COUNT_OF(cases));
}

static void test_products_on_wgmma(void) {
    static const Product cases[] = {
        {"half_wgmma=1,mma_tile=10", "on wgmma: 128x256", BF16, 1, 131, 259, 328, PLAIN,
         TRANSPOSED},
        {"half_wgmma=1,mma_tile=10", "on wgmma: 128x256", F16, 1, 128, 264, 72, PLAIN, PLAIN},
        {"half_wgmma=1,mma_tile=9,mma_splits=2", "on wgmma: 128x128", F16, 1, 136, 72, 200,
         TRANSPOSED, PLAIN},
    };
    check_products(HOPPER, cases, COUNT_OF(cases));
}

static void test_convolutions(void) {
    const struct {
        const char *tuning, *variant;
        DType dtype;
        Shape image, filters;
        WindowOptions options;
        bool channels_last;
    } cases[] = {
        {"",
         "patches, bfloat16 on mma.sync",
         BF16,
         SHAPE(2, 20, 13, 34),
         SHAPE(40, 20, 3, 3),
         {.padding = {1, 1}}},
        {"",
         "patches, float16 on mma.sync",
         F16,
         SHAPE(2, 3, 37, 40),
         SHAPE(17, 3, 5, 4),
         {.stride = {2, 3}},
         true},
        {"half_wgmma=1", "patches, float16 on wgmma", F16, SHAPE(2, 33, 12, 20),
         SHAPE(64, 33, 3, 2)},
        {"",
         "copied bfloat16",
         BF16,
         SHAPE(3, 40, 21, 19),
         SHAPE(72, 40, 3, 3),
         {.stride = {2, 2}, .padding = {1, 2}},
         true},
        {"", "copied float16", F16, SHAPE(3, 24, 8, 9), SHAPE(40, 24, 1, 1)},
        {"", "as a stencil", F16, SHAPE(2, 5, 18, 33), SHAPE(5, 1, 3, 3), {.groups = 5}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const Device *gpu = use_gpu(HOPPER, cases[i].tuning);
        Case *c = case_start("half convolution %d", i);
        const Axes order = cases[i].channels_last ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3);
        Node *image = operand(c, cases[i].dtype, cases[i].image, order, false);
        Node *filters = ir_cast(c->graph, random_input(c, cases[i].dtype, cases[i].filters), F32);
        Node *y = build_convolution(c->graph, image, filters, cases[i].options);
        add_strided_output(c, y, permuted_layout(y->shape, order));
        check_on_device(c, gpu, cases[i].variant);
    }
}

/* The second product must find the first's result in its narrow form, to copy it. */
static void test_chained_products(void) {
    const Device *gpu = use_gpu(A100, "");
    Case *c = case_start("two layers");
    Node *x = random_input(c, BF16, SHAPE(40, 64));
    for (int layer = 0; layer < 2; layer++) {
        Node *w = ir_cast(c->graph, random_input(c, BF16, SHAPE(64, 64)), F32);
        x = ir_cast(c->graph, build_linear(c->graph, ir_cast(c->graph, x, F32), w, NULL), BF16);
        x = ir_unary(c->graph, OP_TANH, x);
    }
    add_output(c, x);
    const Executable *executable = check_on_device(c, gpu, "copied");
    EXPECT(executable->step_count == 2 && !uses_variant(executable, "contract, bfloat16"));
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_copied_operands), TEST(test_packed_operands),
                     TEST(test_operands_through_registers), TEST(test_products_on_wgmma),
                     TEST(test_convolutions), TEST(test_chained_products));
}
