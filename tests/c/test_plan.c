/* What the planner stores, and what it says of the fusions that it declines. */
#include "builders.h"
#include "cpu/cpu.h"
#include "runtime/workspace.h"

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

/* Whether every image between the layers of a planar input's network is channels-last. */
static bool turns_channels_last(int64_t side, int64_t groups) {
    Case *c = case_start("a network");
    Node *x = random_input(c, F32, SHAPE(1, 3, side, side));
    for (int i = 0; i < 4; i++) {
        const WindowOptions options = {.groups = i == 2 ? groups : 1};
        Node *weights = random_input(c, F32, SHAPE(32, x->shape.dim[1] / options.groups, 3, 3));
        x = ir_unary(c->graph, OP_TANH, build_convolution(c->graph, x, weights, options));
    }
    add_output(c, x);
    const Plan *plan = plan_graph(c->graph, cpu_backend(c->arena)->judge);
    bool all = true;
    for (int i = 0; i < 3; i++)
        all &= plan->kernels.items[i]->stores.items[0].place.layout.step[1] == 1;
    return all;
}

static void test_networks_of_small_images_turn_channels_last(void) {
    EXPECT(turns_channels_last(14, 1));
    EXPECT(turns_channels_last(14, 32));
    EXPECT(!turns_channels_last(14, 8));
    EXPECT(!turns_channels_last(100, 1));
}

/* As in a dense block: each step reads all that came before it, and adds a part. */
static void check_growing_concat(bool nested) {
    enum { STEPS = 10 };
    Case *c = case_start("a concat that grows%s", nested ? ", nested" : "");
    Node *parts[STEPS + 1] = {random_input(c, F32, SHAPE(3, 2, 20))}, *all = parts[0];
    for (int i = 1; i <= STEPS; i++) {
        Node *sums = build_reduce(c->graph, REDUCE_MAX, all, AXES(0, 2));
        Node *peak = build_spread_back(c->graph, ir_reduce(c->graph, REDUCE_MIN, sums, 1),
                                       parts[0]->shape, AXES(0, 1, 2));
        parts[i] = ir_scan(c->graph, REDUCE_MAX, ir_binary(c->graph, OP_ADD, parts[0], peak), 2);
        all = nested ? ir_concat(c->graph, (Node *[]){all, parts[i]}, 2, 1)
                     : ir_concat(c->graph, parts, i + 1, 1);
    }
    add_output(c, all);
    check_rewrite(c);
    EXPECT(has_note(c, "only the new part"));
    const Plan *plan = plan_graph(c->graph, cpu_backend(c->arena)->judge);
    int stores = 0;
    for (int i = 0; i < plan->kernels.count; i++)
        for (int at = 0; at < plan->kernels.items[i]->stores.count; at++)
            stores += plan->kernels.items[i]->stores.items[at].node->shape.rank == 3;
    EXPECT(stores == STEPS + 1);
    check_on_device(c, &cpu, NULL);
}

static void test_concats_are_written_in_place(void) {
    check_growing_concat(false);
    check_growing_concat(true);
}

static void test_long_chains_of_reshapes(void) {
    Case *c = case_start("reshapes whose factors do not divide");
    Node *x = ir_scan(c->graph, REDUCE_SUM, random_input(c, F32, SHAPE(6, 35)), 1);
    for (int i = 0; i < 100; i++)
        x = ir_permute(c->graph, ir_reshape(c->graph, x, i % 2 ? SHAPE(10, 21) : SHAPE(14, 15)),
                       AXES(1, 0));
    add_output(c, x);
    check_on_device(c, &cpu, NULL);
}

static void test_pool_of_a_stored_view(void) {
    Case *c = case_start("a product that is wanted as an image, and pooled");
    Node *image = ir_reshape(c->graph, product(c), SHAPE(2, 3, 4, 24));
    add_output(c, image);
    add_output(c,
               build_pool(c->graph, REDUCE_MAX, image, 1, 5, (WindowOptions){.padding = {0, 2}}));
    check_on_device(c, &cpu, "pool");
}

/* Placed in order of time, the second would leave a gap that the third cannot use. */
static void test_workspace_leaves_no_gap(void) {
    Tenant tenants[] = {{1024, 0, 1}, {256, 1, 40}, {2048, 40, 41}, {256, 41, 42}};
    EXPECT(place_tenants(case_start("tenants")->arena, tenants, 4) == 2048 + 256);
    for (const Tenant *a = tenants; a < tenants + 3; a++)
        EXPECT(a->offset + a->bytes <= a[1].offset || a[1].offset + a[1].bytes <= a->offset);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_declined_fusions_are_noted),
                     TEST(test_temporaries_follow_the_image),
                     TEST(test_networks_of_small_images_turn_channels_last),
                     TEST(test_cheap_functions_are_not_stored),
                     TEST(test_concats_are_written_in_place), TEST(test_long_chains_of_reshapes),
                     TEST(test_pool_of_a_stored_view), TEST(test_workspace_leaves_no_gap));
}
