/* What the planner stores, and what it says of the fusions that it declines. */
#include "builders.h"
#include "cpu/cpu.h"

static const Device cpu = {cpu_backend};

static Node *product(Case *c) {
    return build_matmul(c->graph, random_input(c, F32, SHAPE(24, 5)),
                        random_input(c, F32, SHAPE(5, 24)), false);
}

static void expect_note(Case *c, Node *output, const char *note) {
    add_output(c, output);
    compile_for_device(c, &cpu);
    EXPECT(has_note(c, note));
}

static void test_declined_fusions_are_noted(void) {
    Case *c = case_start("reduce of a product");
    expect_note(c, ir_reduce(c->graph, REDUCE_MAX, product(c), 1),
                "contraction [24, 24] goes through memory: its reader, a reduce or pool, needs");

    c = case_start("product plus its transpose");
    Node *x = product(c);
    expect_note(c, ir_binary(c->graph, OP_ADD, x, ir_permute(c->graph, x, AXES(1, 0))),
                "needs other elements of it as well");

    c = case_start("slice of a product");
    expect_note(c, ir_slice(c->graph, product(c), 1, 0, 12, 2), "through a slice");

    c = case_start("two products");
    x = product(c);
    expect_note(c, ir_binary(c->graph, OP_MUL, x, product(c)), "waits for another kernel");

    c = case_start("an epilogue");
    add_output(c, ir_unary(c->graph, OP_TANH, product(c)));
    compile_for_device(c, &cpu);
    EXPECT(!has_note(c, "declined"));
}

/* Of a product that is scanned both as it is and after `op`. */
static int temporaries_with(Op op) {
    Case *c = case_start("%s of a stored product", op_info(op)->name);
    Node *x = product(c);
    add_output(c, ir_scan(c->graph, REDUCE_SUM, x, 1));
    add_output(c, ir_scan(c->graph, REDUCE_SUM, build_with_number(c->graph, op, x, 2), 1));
    const Executable *executable = check_on_device(c, &cpu, NULL);
    const int64_t bytes = node_elements(x) * dtype_size(F32), operands = 2 * 24 * 5 * 4;
    return (int)((executable->kernels[0].bytes - operands) / bytes);
}

static void test_cheap_functions_are_not_stored(void) {
    EXPECT(temporaries_with(OP_MAX) == 1);
    EXPECT(temporaries_with(OP_POW) == 2);
}

/* The stride between the channels of what one convolution passes to the next. */
static int64_t channel_stride_between(Axes image_order, Axes filter_order, int64_t last_groups) {
    Case *c = case_start("two convolutions");
    const Shape image = SHAPE(2, 6, 9, 9);
    Node *x = strided_input(c, F32, image, permuted_layout(image, image_order));
    for (int i = 0; i < 2; i++) {
        const int64_t groups = i ? last_groups : 1;
        const Shape filter = SHAPE(6, 6 / groups, 3, 3);
        Node *weights = strided_input(c, F32, filter, permuted_layout(filter, filter_order));
        x = ir_unary(c->graph, OP_TANH,
                     build_convolution(c->graph, x, weights, (WindowOptions){.groups = groups}));
    }
    add_output(c, x);
    check_on_device(c, &cpu, NULL);
    const Plan *plan = plan_graph(c->graph, cpu_backend(c->arena)->judge);
    return plan->kernels.items[0]->stores.items[0].place.layout.step[1];
}

static void test_temporaries_follow_the_image(void) {
    const Axes planar = AXES(0, 1, 2, 3), channels_last = AXES(0, 2, 3, 1);
    EXPECT(channel_stride_between(channels_last, channels_last, 1) == 1);
    EXPECT(channel_stride_between(channels_last, planar, 1) == 1);
    EXPECT(channel_stride_between(channels_last, channels_last, 6) == 49);
    EXPECT(channel_stride_between(planar, channels_last, 1) == 49);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_declined_fusions_are_noted),
                     TEST(test_temporaries_follow_the_image),
                     TEST(test_cheap_functions_are_not_stored));
}
