/* Each CUDA variant at and above its own tile sizes, and under each choice that can be tuned. */
#include "builders.h"
#include "gpu.h"

#include <math.h>

static void plant_non_finite(Case *c, const Node *input) {
    static const double values[] = {INFINITY, -INFINITY, NAN, 0};
    for (int i = 0; i < COUNT_OF(values); i++)
        set_element(c, input, random_integer(c, 0, node_elements(input) - 1), values[i]);
}

static void add_results(Case *c, Node *node) {
    for (int i = 0; i < node_results(node); i++)
        add_output(c, build_result(c->graph, node, i));
}

#define THIN "contract, short k on mma.sync"
#define MMA "contract, bf16x6 on mma.sync"
#define MMA_TF32 "contract, TF32 on mma.sync"
#define GATHER "contract, gathering partial sums"
#define WGMMA "contract, bf16x6 on wgmma"

#define PATCHES "contract_forms=4,"

typedef struct ProductCase {
    const char *tuning;
    int64_t batch, m, n, k;
    bool a_transposed, b_transposed, non_finite, tf32;
} ProductCase;

static Node *matrices(Case *c, Shape shape, bool transposed) {
    return strided_input(c, F32, shape,
                         permuted_layout(shape, transposed ? AXES(0, 2, 1) : AXES(0, 1, 2)));
}

static void check_product(Model model, const char *variant, ProductCase p) {
    const Device *gpu = use_gpu(model, p.tuning);
    Case *c = case_start("%s: %d x [%d, %d, %d] with \"%s\"", variant, (int)p.batch, (int)p.m,
                         (int)p.n, (int)p.k, p.tuning);
    Node *a = matrices(c, SHAPE(p.batch, p.m, p.k), p.a_transposed);
    Node *b = matrices(c, SHAPE(p.batch, p.k, p.n), p.b_transposed);
    if (p.non_finite) {
        plant_non_finite(c, a);
        plant_non_finite(c, b);
    }
    /* Tight enough that losing any of the six products shows. */
    c->tolerance = p.tf32 ? 0 : 3e-7 * sqrt((double)p.k + 16);
    add_output(c, build_matmul(c->graph, a, b, p.tf32));
    check_on_device(c, gpu, variant);
}

#define CHECK_PRODUCTS(model, variant, cases)                                                      \
    for (int i = 0; i < COUNT_OF(cases); i++)                                                      \
    check_product(model, variant, (cases)[i])

static void test_thin_products(void) {
    static const ProductCase cases[] = {
        {"", 1, 8, 256, 16},
        {"", 1, 2, 257, 1},
        {"thin_rows=256", 1, 256, 512, 32},
        {"thin_rows=256", 1, 259, 301, 31, .non_finite = true},
        {"", 2, 37, 260, 47, true, true},
        {"", 1, 131, 256, 64, .non_finite = true},
        {"", 1, 40, 300, 20, .tf32 = true},
        {"thin_threads=128,thin_strips=3", 1, 41, 515, 32},
    };
    CHECK_PRODUCTS(RTX_3090, THIN, cases);
}

static void test_every_mma_tile(void) {
    static const char *const tiles[] = {"mma_tile=1", "mma_tile=2", "mma_tile=3", "mma_tile=4",
                                        "mma_tile=5", "mma_tile=6", "mma_tile=7", "mma_tile=8"};
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        check_product(A100, MMA, (ProductCase){tiles[i], 1, 129, 131, 67, i & 1, i & 2, i & 4});
        check_product(A100, MMA_TF32,
                      (ProductCase){tiles[i], 1, 128, 128, 64, i & 2, i & 1, i < 4, true});
    }
}

static void test_split_products(void) {
    static const ProductCase cases[] = {
        {"mma_splits=3", 2, 33, 35, 130, .non_finite = true},
        {"", 1, 16, 64, 1024, .tf32 = true},
    };
    CHECK_PRODUCTS(HOPPER, GATHER, cases);
}

static void test_staggered_products(void) {
    static const ProductCase cases[] = {
        {"mma_tile=1,mma_stagger=1,mma_splits=1", 1, 129, 100, 97, true, .non_finite = true},
        {"mma_tile=1,mma_stagger=1,mma_splits=3", 1, 70, 128, 160, .tf32 = true},
    };
    CHECK_PRODUCTS(A100, "staggered", cases);
}

static void test_wgmma_products(void) {
    static const ProductCase cases[] = {
        {"", 1, 256, 256, 128},
        {"", 1, 259, 513, 131, true, false, true},
        {"wgmma_band=2", 2, 260, 257, 129, false, true},
    };
    CHECK_PRODUCTS(HOPPER, WGMMA, cases);
}

static void test_frozen_operands_are_packed_once(void) {
    static const struct {
        const char *tuning, *variant;
        DType dtype;
        int64_t m, n, k;
        int launches;
    } cases[] = {
        {"", WGMMA, F32, 256, 256, 128, 2}, /* The other operand is still packed at each call. */
        {PATCHES, "contract by patches", F32, 515, 130, 70, 1},
        {"", "copied", BF16, 40, 19, 72, 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const Device *gpu = use_gpu(HOPPER, cases[i].tuning);
        Case *c = case_start("frozen weights, %s", cases[i].variant);
        const Shape shape = SHAPE(cases[i].k, cases[i].n);
        Layout layout = dense_layout(shape);
        layout.frozen = true;
        Node *x = random_input(c, cases[i].dtype, SHAPE(cases[i].m, cases[i].k));
        Node *w = strided_input(c, cases[i].dtype, shape, layout);
        add_output(
            c, build_matmul(c->graph, ir_cast(c->graph, x, F32), ir_cast(c->graph, w, F32), false));
        EXPECT(check_on_device(c, gpu, cases[i].variant)->step_count == cases[i].launches);
    }
}

/* Every bit of every value survives the split into planes, on either side. */
static void check_identity(Model model, const char *variant, int64_t m, int64_t n, bool on_left) {
    const Device *gpu = use_gpu(model, "");
    Case *c = case_start("%s by the identity, on the %s", variant, on_left ? "left" : "right");
    const int64_t k = on_left ? m : n;
    Node *a = random_input(c, F32, SHAPE(m, k)), *b = random_input(c, F32, SHAPE(k, n));
    Node *identity = on_left ? a : b, *values = on_left ? b : a;
    for (int64_t i = 0; i < k * k; i++)
        set_element(c, identity, i, i / k == i % k);
    for (int64_t i = 0; i < m * n; i++)
        set_element(c, values, i, ldexp(random_real(c, -1, 1), (int)random_integer(c, -60, 60)));
    add_output(c, build_matmul(c->graph, a, b, false));
    const Executable *executable = compile_for_device(c, gpu);
    EXPECT(uses_variant(executable, variant));
    const Outcome outcome = outcome_on_device(c, gpu, executable);
    for (int64_t i = 0; i < m * n; i++)
        EXPECT(tensor_element(&outcome.tensors[0], i) ==
               tensor_element(&c->inputs.items[values->index], i));
}

static void test_identity_is_exact(void) {
    check_identity(A100, THIN, 64, 260, true);
    for (int on_left = 0; on_left < 2; on_left++) {
        check_identity(A100, MMA, 70, 70, on_left);
        check_identity(HOPPER, WGMMA, 256, 256, on_left);
    }
}

/* Left to the tensor cores, which truncate, these sums would come out too small. */
static void test_long_sums_do_not_drift(void) {
    const Device *gpu = use_gpu(HOPPER, "mma_splits=1");
    for (int large = 0; large < 2; large++) {
        const int64_t side = large ? 256 : 16, k = large ? 768 : 4096;
        Case *c = case_start("positive product of side %d", (int)side);
        Node *a = random_input(c, F32, SHAPE(side, k)), *b = random_input(c, F32, SHAPE(k, side));
        fill_uniform(c, a, 0, 1);
        fill_uniform(c, b, 0, 1);
        c->tolerance = 1.5e-6;
        add_output(c, build_matmul(c->graph, a, b, false));
        check_on_device(c, gpu, large ? WGMMA : MMA);
    }
}

typedef struct ConvolutionCase {
    const char *tuning;
    Shape image;
    int64_t filters, taps, padding;
    bool channels_last, non_finite;
    int64_t spacing; /* Both the stride and the dilation. */
} ConvolutionCase;

static void check_convolution(Model model, const char *variant, int number, ConvolutionCase p) {
    const Device *gpu = use_gpu(model, p.tuning);
    Case *c = case_start("TF32 convolution %d", number);
    const Axes order = p.channels_last ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3);
    const Shape filters = SHAPE(p.filters, p.image.dim[1], 3, p.taps);
    Node *image = strided_input(c, F32, p.image, permuted_layout(p.image, order));
    Node *filter = strided_input(c, F32, filters, permuted_layout(filters, order));
    if (p.non_finite) {
        plant_non_finite(c, image);
        plant_non_finite(c, filter);
    }
    Node *y = build_convolution(c->graph, image, filter,
                                (WindowOptions){.stride = {p.spacing, p.spacing},
                                                .dilation = {p.spacing, p.spacing},
                                                .padding = {p.padding, p.padding},
                                                .tf32 = true});
    y = build_along(c->graph, OP_ADD, y, random_input(c, F32, SHAPE(p.filters)), 1);
    if (!p.non_finite)
        y = ir_unary(c->graph, OP_MISH, y);
    add_strided_output(c, y, permuted_layout(y->shape, order));
    check_on_device(c, gpu, variant);
}

static void test_tf32_convolutions(void) {
    const ConvolutionCase cases[] = {
        {"", SHAPE(2, 64, 5, 256), 128, 3},
        {"", SHAPE(1, 8, 4, 128), 32, 3},
        {"", SHAPE(3, 5, 9, 45), 19, 3, 1, .non_finite = true},
        {"", SHAPE(2, 70, 6, 67), 35, 3, 1},
        {"", SHAPE(5, 24, 7, 31), 70, 5, 2},
        {"", SHAPE(2, 9, 8, 131), 40, 2, .non_finite = true},
        {"", SHAPE(2, 16, 11, 20), 8, 4},
        {"convolve_band=3", SHAPE(3, 3, 6, 300), 64, 3},
        {"", SHAPE(2, 8, 9, 40), 8, 3, 1, .spacing = 2},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        check_convolution(HOPPER, "convolve, TF32 on wgmma", i, cases[i]);
    check_convolution(A100, "contract by patches, TF32 on mma.sync", 2, cases[2]);
    check_convolution(A100, MMA_TF32, 3,
                      (ConvolutionCase){"contract_forms=2", cases[3].image, 35, 3, 1});
}

static void test_patches(void) {
    const struct {
        const char *tuning;
        Shape image, filters;
        WindowOptions options;
        bool channels_last;
    } cases[] = {
        {PATCHES "patch_filters=128", SHAPE(2, 16, 10, 34), SHAPE(128, 16, 3, 3), {.tf32 = true}},
        {PATCHES "patch_filters=96,patch_steps=1",
         SHAPE(3, 41, 9, 9),
         SHAPE(100, 41, 3, 3),
         {.padding = {1, 1}, .tf32 = true}},
        {PATCHES "patch_fragments=4",
         SHAPE(2, 3, 37, 70),
         SHAPE(17, 3, 5, 4),
         {.stride = {2, 3}, .padding = {2, 0}}},
        {PATCHES "patch_sides=3", SHAPE(2, 50, 14, 22), SHAPE(33, 50, 3, 3), {.dilation = {2, 3}}},
        {PATCHES "patch_sides=2",
         SHAPE(5, 8, 12, 27),
         SHAPE(64, 8, 2, 7),
         {.stride = {1, 2}, .dilation = {1, 2}, .tf32 = true}},
        {PATCHES "patch_sides=1", SHAPE(2, 5, 11, 20), SHAPE(16, 5, 3, 3), {.padding = {1, 1}}},
        {PATCHES, SHAPE(2, 36, 13, 12), SHAPE(42, 12, 3, 3), {.groups = 3, .tf32 = true}, true},
        {PATCHES, SHAPE(3, 100, 1, 333), SHAPE(20, 100, 1, 1), {.stride = {1, 2}}, true},
    };
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        const int which = i / 2;
        const Device *gpu = use_gpu(i % 2 ? RTX_3090 : HOPPER, cases[which].tuning);
        Case *c = case_start("convolution %d by patches, on tier %d", which, i % 2);
        const Axes order = cases[which].channels_last ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3);
        Node *image =
            strided_input(c, F32, cases[which].image, permuted_layout(cases[which].image, order));
        Node *y = build_convolution(c->graph, image, random_input(c, F32, cases[which].filters),
                                    cases[which].options);
        plant_non_finite(c, image);
        y = build_along(c->graph, OP_ADD, y, random_input(c, F32, SHAPE(y->shape.dim[1])), 1);
        add_strided_output(c, y, permuted_layout(y->shape, order));
        check_on_device(c, gpu, "contract by patches");
    }
    check_product(HOPPER, "contract by patches",
                  (ProductCase){PATCHES, 2, 50, 700, 650, false, true, true});
    check_product(A100, "contract by patches", (ProductCase){PATCHES, 1, 515, 130, 70, true});
}

static void test_stencils(void) {
    const struct {
        Shape image, filters;
        WindowOptions options;
    } cases[] = {
        {SHAPE(2, 5, 18, 33), SHAPE(5, 1, 3, 3), {.groups = 5}},
        {SHAPE(2, 6, 23, 20),
         SHAPE(12, 1, 5, 2),
         {.stride = {2, 3}, .padding = {2, 1}, .groups = 6}},
        {SHAPE(1, 7, 21, 9),
         SHAPE(1, 7, 3, 3),
         {.padding = {3, 1}, .dilation = {3, 1}, .tf32 = true}},
        {SHAPE(3, 4, 1, 300), SHAPE(4, 1, 1, 7), {.groups = 4}},
    };
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        const Device *gpu = use_gpu(A100, "");
        Case *c = case_start("stencil %d", i);
        const Axes order = i % 2 ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3);
        const Shape shape = cases[i / 2].image;
        Node *image = strided_input(c, F32, shape, permuted_layout(shape, order));
        plant_non_finite(c, image);
        Node *y = build_convolution(c->graph, image, random_input(c, F32, cases[i / 2].filters),
                                    cases[i / 2].options);
        add_strided_output(c, y, permuted_layout(y->shape, order));
        check_on_device(c, gpu, "as a stencil");
    }
}

static void test_transposing_maps(void) {
    const Shape shapes[] = {SHAPE(1, 32, 32), SHAPE(3, 45, 71), SHAPE(2, 130, 17)};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        const Device *gpu = use_gpu(A100, i == 1 ? "map_items=2" : "");
        Case *c = case_start("transposing map %d", i);
        add_output(c, ir_unary(c->graph, OP_NEG, matrices(c, shapes[i], true)));
        check_on_device(c, gpu, "map, transposing");
    }
}

typedef struct TeamCase {
    const char *tuning, *variant;
    Reducer reducer;
    DType dtype;
    Shape shape;
    int axis;
    bool non_finite;
} TeamCase;

static Node *team_input(Case *c, const TeamCase *p) {
    Node *x = random_input(c, p->dtype, p->shape);
    if (p->non_finite)
        plant_non_finite(c, x);
    return x;
}

static void test_pass_shapes(void) {
    const char *const rows = "passes along rows, in shared memory of a cluster";
    const TeamCase cases[] = {
        {"", rows, REDUCE_EXP_SUM, F32, SHAPE(4, 40000), 1, true},
        {"pass_threads=32,pass_slice=65536", rows, REDUCE_MOMENTS, F32, SHAPE(5, 30001), 1, true},
        {"", "along rows, in registers of a cluster", REDUCE_MOMENTS, F32, SHAPE(1, 9000), 1},
        {"pass_slice=16384", "across columns, in registers of a cluster", REDUCE_EXP_SUM, F32,
         SHAPE(901, 44), 0, true},
        {"pass_threads=64", "across columns, in shared memory of a cluster", REDUCE_MOMENTS, F32,
         SHAPE(2, 600, 35), 1},
        {"pass_slice=1024", rows, REDUCE_EXP_SUM, F32, SHAPE(1, 140000), 1},
        {"pass_depth=1", "along rows, in registers", REDUCE_EXP_SUM, F32, SHAPE(7, 500), 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const TeamCase *p = &cases[i];
        const Device *gpu = use_gpu(HOPPER, p->tuning);
        Case *c = case_start("passes %d", i);
        add_output(c, (p->reducer == REDUCE_MOMENTS ? build_standardised : build_softmax)(
                          c->graph, team_input(c, p), AXES(p->axis)));
        check_on_device(c, gpu, p->variant);
    }
}

static void test_scan_shapes(void) {
    const char *const rows = "scan along rows, looking back";
    const char *const columns = "scan across columns, looking back";
    const TeamCase cases[] = {
        {"", rows, REDUCE_SUM, F32, SHAPE(2, 150000), 1},
        {"team=4,team_depth=1", rows, REDUCE_SUM, F32, SHAPE(3, 301), 1, true},
        {"team=64,team_depth=1,scan_blocks=99", rows, REDUCE_SUM, I64, SHAPE(5, 4227), 1},
        {"team=2,team_depth=2", rows, REDUCE_MAX, F32, SHAPE(130, 64), 1, true},
        {"", columns, REDUCE_SUM, F32, SHAPE(2100, 36), 0, true},
        {"team=4,team_depth=2", columns, REDUCE_SUM, F64, SHAPE(2, 150, 67), 1},
        {"team=128,team_depth=1", columns, REDUCE_MIN, F32, SHAPE(700, 6), 0},
        {"scan_blocks=1", "scan along rows", REDUCE_SUM, F32, SHAPE(5, 12292), 1, true},
        {"team=1", "scan across columns", REDUCE_SUM, F32, SHAPE(19, 1028), 0},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const TeamCase *p = &cases[i];
        const Device *gpu = use_gpu(HOPPER, p->tuning);
        Case *c = case_start("scan %d with \"%s\"", i, p->tuning);
        add_output(c, build_scan(c->graph, p->reducer, team_input(c, p), p->axis, i % 2 == 0));
        check_on_device(c, gpu, p->variant);
    }
}

static void test_reduction_shapes(void) {
    const char *const split = "reduce, gathering partial results";
    const TeamCase cases[] = {
        {"", "reduce along rows", REDUCE_MOMENTS, F32, SHAPE(9, 4096), 1, true},
        {"team=1", "reduce along rows", REDUCE_ARGMIN, F32, SHAPE(257, 5), 1, true},
        {"team=64,team_depth=1", split, REDUCE_MOMENTS, F32, SHAPE(5, 9001), 1, true},
        {"team=2,team_depth=3", split, REDUCE_ARGMAX, F32, SHAPE(3, 200, 36), 1, true},
        {"team=128,team_depth=1", split, REDUCE_MOMENTS, F32, SHAPE(1100, 12), 0},
        {"team=32,team_depth=1", split, REDUCE_MAX, F32, SHAPE(1, 70001), 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const TeamCase *p = &cases[i];
        const Device *gpu = use_gpu(A100, p->tuning);
        Case *c = case_start("reduction %d with \"%s\"", i, p->tuning);
        add_results(c, build_reduce(c->graph, p->reducer, team_input(c, p), AXES(p->axis)));
        check_on_device(c, gpu, p->variant);
    }
}

static void test_loop_spreads(void) {
    const char *const block = "loop, on one block", *const cluster = "loop, on a cluster";
    const struct {
        const char *tuning, *variant;
        CellKind kind;
        Shape shape;
    } cases[] = {
        {"loop_cluster=4", cluster, CELL_VANILLA, SHAPE(7, 8, 256)},
        {"loop_cluster=8,loop_owned=4", cluster, CELL_VANILLA, SHAPE(5, 3, 256)},
        {"loop_cluster=8", cluster, CELL_STAGED_GRU, SHAPE(3, 5, 37)},
        {"loop_cluster=2,loop_owned=1", cluster, CELL_LSTM, SHAPE(5, 9, 70)},
        {"loop_cluster=4,loop_threads=128,loop_owned=8", cluster, CELL_GRU, SHAPE(4, 2, 129)},
        {"loop_cluster=1,loop_threads=1024", block, CELL_VANILLA, SHAPE(3, 2, 256)},
        {"", block, CELL_GATELESS, SHAPE(4, 3, 600)},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const Device *gpu = use_gpu(HOPPER, cases[i].tuning);
        Case *c = case_start("loop %d with \"%s\"", i, cases[i].tuning);
        add_results(c, build_loop(c, cases[i].kind, cases[i].shape, i % 2));
        /* In the first row alone: it must not leak into the rows that the same block does next. */
        for (int input = 0; input < c->graph->inputs.count; input++)
            if (c->inputs.items[input].shape.rank == 3)
                set_element(c, c->graph->inputs.items[input].node, 1, i % 2 ? NAN : INFINITY);
        check_on_device(c, gpu, cases[i].variant);
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_thin_products), TEST(test_every_mma_tile),
                     TEST(test_split_products), TEST(test_staggered_products),
                     TEST(test_wgmma_products), TEST(test_frozen_operands_are_packed_once),
                     TEST(test_identity_is_exact), TEST(test_long_sums_do_not_drift),
                     TEST(test_tf32_convolutions), TEST(test_patches), TEST(test_stencils),
                     TEST(test_transposing_maps), TEST(test_pass_shapes), TEST(test_scan_shapes),
                     TEST(test_reduction_shapes), TEST(test_loop_spreads));
}
