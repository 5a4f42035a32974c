/* Averaging ahead of a contraction, simplification and the smaller rewrites, against the
 * interpreter. */
#include "builders.h"
#include "lower/lower.h"
#include "rewrite/rewrite.h"

#include <float.h>
#include <math.h>

typedef struct Layers {
    Case *c;
    Node *image, *filter, *convolved;
} Layers;

static Layers convolved(Case *c, int64_t taps, WindowOptions options, bool biased) {
    Layers layers = {.c = c, .image = random_input(c, F32, SHAPE(2, 6, 11, 12))};
    layers.filter = random_input(c, F32, SHAPE(24, 6, taps, taps));
    layers.convolved = build_convolution(c->graph, layers.image, layers.filter, options);
    if (biased)
        layers.convolved =
            build_along(c->graph, OP_ADD, layers.convolved, random_input(c, F32, SHAPE(24)), 1);
    return layers;
}

static void add_pool(const Layers *layers, Reducer reducer, int64_t size, int64_t stride,
                     int64_t padding) {
    const WindowOptions options = {.stride = {stride, stride}, .padding = {padding, padding}};
    add_output(layers->c,
               build_pool(layers->c->graph, reducer, layers->convolved, size, size, options));
}

static void expect_moved(Case *c) {
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_CONTRACT) == 1 && has_note(c, "ahead of their contraction"));
    const Node *contraction = last_node(c, NODE_CONTRACT);
    EXPECT(node_elements(contraction) == node_elements(c->graph->outputs.items[0].node));
    EXPECT(!contraction->tf32 && contraction->arg_count == CONTRACT_UNSAFE + 1);
}

static void expect_kept(Case *c, const char *reason) {
    check_rewrite(c);
    EXPECT(last_node(c, NODE_CONTRACT)->arg_count == 2 && (!reason || has_note(c, reason)));
}

static void test_average_moves(void) {
    const WindowOptions options[] = {
        {.tf32 = false}, {.padding = {1, 2}}, {.stride = {2, 1}}, {.dilation = {2, 1}}};
    for (int i = 0; i < COUNT_OF(options); i++) {
        for (int form = 0; form < 8; form++) {
            Case *c = case_start("options %d, form %d", i, form);
            const Layers layers = convolved(c, form & 1 ? 3 : 1, options[i], form & 2);
            add_pool(&layers, REDUCE_SUM, form & 4 ? 3 : 2, 2, 0);
            expect_moved(c);
        }
    }
}

static void test_global_sum_and_linear_mean(void) {
    Case *c = case_start("global sum");
    const Layers layers = convolved(c, 3, (WindowOptions){.padding = {1, 1}}, true);
    add_output(c, build_reduce(c->graph, REDUCE_SUM, layers.convolved, AXES(2, 3)));
    expect_moved(c);

    c = case_start("sum over filters and pixels");
    Node *both = convolved(c, 3, (WindowOptions){0}, true).convolved;
    add_output(c, build_reduce(c->graph, REDUCE_SUM, both, AXES(1, 2)));
    expect_moved(c);

    c = case_start("mean of columns");
    Node *w = random_input(c, F32, SHAPE(16, 7));
    Node *y = build_matmul(c->graph, w, random_input(c, F32, SHAPE(7, 30)), false);
    add_output(c, build_with_number(c->graph, OP_DIV, ir_reduce(c->graph, REDUCE_SUM, y, 1), 30));
    expect_moved(c);
}

/* The corners belong to the window of one tap only, and must reach the outputs of no other. */
static void test_long_windows_share_their_core(void) {
    const WindowOptions options[] = {
        {.padding = {0, 0}}, {.padding = {2, 1}}, {.dilation = {2, 2}}};
    for (int i = 0; i < 2 * COUNT_OF(options); i++) {
        Case *c = case_start("global sum %d", i);
        Node *image = random_input(c, F32, SHAPE(2, 2, 60, 55));
        if (i % 2) {
            set_element(c, image, 0, INFINITY);
            set_element(c, image, node_elements(image) - 1, -INFINITY);
        }
        Node *filter = random_input(c, F32, SHAPE(8, 2, 3, 3));
        add_output(c, build_reduce(c->graph, REDUCE_SUM,
                                   build_convolution(c->graph, image, filter, options[i / 2]),
                                   AXES(2, 3)));
        expect_moved(c);
        EXPECT(count_nodes(c, NODE_REDUCE) >= 6); /* A head, a core and a tail for each axis. */
    }
}

static void test_tf32_rounds_before_the_average(void) {
    Case *c = case_start("tf32");
    const Layers layers = convolved(c, 1, (WindowOptions){.tf32 = true}, true);
    add_pool(&layers, REDUCE_SUM, 2, 2, 0);
    c->tolerance = 1e-7;
    expect_moved(c);
}

static void test_extreme_values(void) {
    const double values[] = {INFINITY, -INFINITY, NAN};
    for (int i = 0; i < 2 * COUNT_OF(values); i++) {
        Case *c = case_start("extreme %d", i);
        const Layers layers = convolved(c, 1, (WindowOptions){0}, true);
        set_element(c, i & 1 ? layers.filter : layers.image, 15, values[i / 2]);
        add_pool(&layers, REDUCE_SUM, 2, 2, 0);
        expect_moved(c);
    }
    Case *c = case_start("near overflow");
    const Layers layers = convolved(c, 1, (WindowOptions){0}, false);
    fill_uniform(c, layers.image, FLT_MAX / 2, FLT_MAX);
    fill_uniform(c, layers.filter, 0, 1e-3);
    add_pool(&layers, REDUCE_SUM, 3, 3, 0);
    expect_moved(c);
}

static void test_average_stays(void) {
    for (int miss = 0; miss < 7; miss++) {
        Case *c = case_start("near miss %d", miss);
        Layers layers = convolved(c, miss == 6 ? 3 : 1, (WindowOptions){.tf32 = miss == 6}, true);
        if (miss == 2)
            add_output(c, layers.convolved);
        if (miss == 3)
            layers.convolved = build_with_number(c->graph, OP_MAX, layers.convolved, 0);
        if (miss == 4)
            layers.convolved =
                build_along(c->graph, OP_MUL, layers.convolved, random_input(c, F32, SHAPE(12)), 3);
        add_pool(&layers, miss == 0 ? REDUCE_MAX : REDUCE_SUM, 2, miss == 5 ? 1 : 2, miss == 1);
        static const char *const reasons[] = {NULL, "padded",     "needed too", NULL,
                                              NULL, "too little", "too little"};
        expect_kept(c, reasons[miss]);
    }
    Case *c = case_start("one axis moves both operands");
    Node *y = build_matmul(c->graph, random_input(c, F32, SHAPE(9, 8, 7)),
                           random_input(c, F32, SHAPE(9, 7, 8)), false);
    add_output(c, build_reduce(c->graph, REDUCE_SUM, y, AXES(0)));
    expect_kept(c, NULL);

    for (int miss = 0; miss < 4; miss++) {
        c = case_start("a step that is not linear, %d", miss);
        Graph *g = c->graph;
        y = convolved(c, 1, (WindowOptions){0}, true).convolved;
        Node *const steps[] = {build_with_number(g, OP_MUL, y, INFINITY),
                               build_with_number(g, OP_DIV, y, 0),
                               ir_binary(g, OP_DIV, ir_full(g, F32, y->shape, 1), y),
                               ir_cast(g, ir_cast(g, y, BF16), F32)};
        add_output(c, ir_reduce(g, REDUCE_SUM, steps[miss], 2));
        expect_kept(c, NULL);
    }
}

static Node *special_values(Case *c, DType dtype) {
    const double values[] = {0,     -0.0,  1,    -2.5,     19,        25,
                             1e-30, -3e38, 3e38, INFINITY, -INFINITY, NAN};
    Node *x = random_input(c, dtype, SHAPE(COUNT_OF(values)));
    for (int i = 0; i < COUNT_OF(values); i++)
        set_element(c, x, i, values[i]);
    return x;
}

/* What `node` becomes. Its reciprocal is checked too, which shows the sign of a zero. */
static Node *simplified(Case *c, Node *node) {
    c->graph->outputs.count = 0;
    add_output(c, node);
    add_output(c,
               ir_binary(c->graph, OP_DIV, ir_full(c->graph, node->dtype, node->shape, 1), node));
    check_rewrite(c);
    return c->graph->outputs.items[0].node;
}

static void test_identities(void) {
    Case *c = case_start("identities");
    Graph *g = c->graph;
    Node *x = special_values(c, F32), *half = special_values(c, F16);
    Node *one = build_with_number(g, OP_SUB, ir_full(g, F32, x->shape, 3), 2);
    EXPECT(simplified(c, ir_binary(g, OP_MUL, one, x)) == x);
    EXPECT(simplified(c, build_with_number(g, OP_SUB, x, 0)) == x);
    EXPECT(simplified(c, build_with_number(g, OP_ADD, x, -0.0)) == x);
    EXPECT(simplified(c, build_with_number(g, OP_DIV, x, -4)) ==
           build_with_number(g, OP_MUL, x, -0.25));
    EXPECT(simplified(c, ir_cast(g, ir_cast(g, half, F32), F16)) == half);

    Node *kept[] = {build_with_number(g, OP_ADD, x, 0),
                    build_with_number(g, OP_SUB, x, -0.0),
                    build_with_number(g, OP_MUL, x, 0),
                    build_with_number(g, OP_DIV, x, 3),
                    ir_binary(g, OP_SUB, x, x),
                    ir_cast(g, ir_cast(g, x, F16), F32),
                    ir_cast(g, ir_cast(g, half, BF16), F16)};
    for (int i = 0; i < COUNT_OF(kept); i++)
        EXPECT(simplified(c, kept[i]) == kept[i]);
}

static void test_mish(void) {
    for (int threshold = 1; threshold <= 20; threshold += 19) {
        Case *c = case_start("softplus with threshold %d", threshold);
        Graph *g = c->graph;
        Node *x = special_values(c, F32);
        Node *large = ir_binary(g, OP_LT, ir_full(g, F32, x->shape, threshold), x);
        Node *softplus =
            ir_ternary(g, OP_WHERE, large, x, ir_unary(g, OP_LOG1P, ir_unary(g, OP_EXP, x)));
        Node *product = ir_binary(g, OP_MUL, x, ir_unary(g, OP_TANH, softplus));
        EXPECT(simplified(c, product) == (threshold == 20 ? ir_unary(g, OP_MISH, x) : product));
    }
}

/* Of a table with 6 rows. */
static int checks_left(const char *indices) {
    Case *c = case_start("rows by %s", indices);
    Program program = {.arena = c->arena};
    program_parse(&program, formatted(c->arena,
                                      "balun 1\ninput x: f32[6, 7]\ninput i: i64[6]\n"
                                      "n = arange(6)\noutput index(x, [%s])\n",
                                      indices));
    lower_program(&program, &(balun_options){0}, c->graph);
    rewrite_graph(c->graph, 0);
    return c->graph->checks.count;
}

static void test_checks_that_cannot_fail(void) {
    static const char *const safe[] = {"n",
                                       "flip(n, [0])",
                                       "sub(n, 6)",
                                       "mul(arange(3), 2)",
                                       "clamp(i, 0, 5)",
                                       "argmax(x, 0)",
                                       "constant_pad_nd(n, [1, 1], 5)",
                                       "where(lt(i, 0), n, 0)"};
    static const char *const unsafe[] = {"i",
                                         "add(n, 1)",
                                         "sub(n, 7)",
                                         "mul(n, -2)",
                                         "sub(5, mul(n, 3))",
                                         "clamp(i, 0, 6)",
                                         "clamp_max(i, 5)",
                                         "argmax(x, 1)",
                                         "max(i, 0).0",
                                         "constant_pad_nd(n, [1, 1], 6)",
                                         "where(lt(i, 0), n, 6)",
                                         "where(lt(select(x, 1, 0), 0), n, 6)",
                                         "mul(n, 4611686018427387904)",
                                         "bitwise_or(n, 4)"};
    for (int i = 0; i < COUNT_OF(safe); i++)
        EXPECT(checks_left(safe[i]) == 0);
    for (int i = 0; i < COUNT_OF(unsafe); i++)
        EXPECT(checks_left(unsafe[i]) == 1);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_average_moves), TEST(test_global_sum_and_linear_mean),
                     TEST(test_tf32_rounds_before_the_average), TEST(test_extreme_values),
                     TEST(test_average_stays), TEST(test_long_windows_share_their_core),
                     TEST(test_identities), TEST(test_mish), TEST(test_checks_that_cannot_fail));
}
