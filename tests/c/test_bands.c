/* Kernels that take turns on bands, on a CPU whose caches are taken to be tiny. */
#include "builders.h"

#include <math.h>
#include <stdlib.h>

static const Device cpu = {cpu_with_tiny_caches};

static Node *convolved(Case *c, Shape image, int64_t filters, int64_t padding) {
    return build_convolution(c->graph, random_input(c, F32, image),
                             random_input(c, F32, SHAPE(filters, image.dim[1], 3, 3)),
                             (WindowOptions){.padding = {padding, padding}});
}

static Node *pooled(Case *c, Node *x, int64_t size, int64_t stride) {
    return build_pool(c->graph, REDUCE_MAX, x, size, size,
                      (WindowOptions){.stride = {stride, stride}});
}

/* Of the last launch. The workspace must not have room for `whole`. */
static Bands checked_bands(Case *c, const Node *whole) {
    const Executable *executable = check_on_device(c, &cpu, NULL);
    EXPECT(has_note(c, "fused: "));
    EXPECT(executable->workspace_bytes < node_elements(whole) * 4);
    return executable->steps[executable->step_count - 1].launch.turn.bands;
}

static void test_images_go_to_cores(void) {
    Case *c = case_start("a padded convolution and its softmax");
    Node *x = convolved(c, SHAPE(600, 1, 5, 20), 4, 1);
    set_element(c, c->graph->inputs.items[0].node, 34, INFINITY);
    add_output(c, build_softmax(c->graph, x, AXES(1)));
    const Bands bands = checked_bands(c, x);
    EXPECT(bands.workers == 3 && bands.level[0].units == 600);
}

static void test_last_band_overlaps(void) {
    Case *c = case_start("a prime number of rows");
    Node *x = build_matmul(c->graph, random_input(c, F32, SHAPE(2003, 2)),
                           random_input(c, F32, SHAPE(2, 24)), false);
    add_output(c, ir_scan(c->graph, REDUCE_SUM, x, 1));
    EXPECT(band_overlaps(checked_bands(c, x).level[0]));
}

static void test_large_images_are_cut_into_strips(void) {
    Case *c = case_start("a convolution and its pool");
    Node *x = convolved(c, SHAPE(3, 1, 206, 18), 3, 0);
    add_output(c, pooled(c, ir_unary(c->graph, OP_TANH, x), 2, 2));
    const Bands bands = checked_bands(c, x);
    EXPECT(bands.level[0].units == 3 && bands.level[1].units == 102);
}

static void test_windows_that_overlap_have_a_halo(void) {
    Case *c = case_start("one image and a pool of 3 by 3");
    Node *x = convolved(c, SHAPE(1, 1, 4003, 12), 4, 0);
    add_output(c, pooled(c, x, 3, 2));
    EXPECT(checked_bands(c, x).level[0].units == 2000);
}

static void test_statistics_of_each_image(void) {
    Case *c = case_start("an instance norm between two convolutions");
    Node *x = convolved(c, SHAPE(300, 1, 12, 12), 3, 1);
    Node *filter = ir_unary(c->graph, OP_TANH, random_input(c, F32, SHAPE(2, 3, 3, 3)));
    add_output(c, build_convolution(c->graph, build_standardised(c->graph, x, AXES(2, 3)), filter,
                                    (WindowOptions){0}));
    checked_bands(c, x);
}

static void test_passes_store_what_only_bands_read(void) {
    Case *c = case_start("a norm that stays whole, before two products");
    Graph *g = c->graph;
    Node *x = build_standardised(g, random_input(c, F32, SHAPE(2003, 20)), AXES(1));
    x = build_along(g, OP_ADD, x,
                    build_with_number(g, OP_MUL, ir_cast(g, ir_iota(g, 2003), F32), 1e-4), 0);
    x = ir_unary(g, OP_TANH, ir_unary(g, OP_EXP, x));
    Node *hidden = build_matmul(g, x, random_input(c, F32, SHAPE(20, 60)), false);
    Node *y = build_matmul(g, hidden, random_input(c, F32, SHAPE(60, 20)), false);
    add_output(c, ir_binary(g, OP_ADD, y, x));
    EXPECT(uses_variant(check_on_device(c, &cpu, NULL), "passes") && has_note(c, "fused: "));
}

/* Longer than one stretch may be, with a kernel that stays whole between each two. */
static void test_deep_networks(void) {
    Case *c = case_start("sixty scans");
    Node *x = random_input(c, F32, SHAPE(300, 64)), *scale = random_input(c, F32, SHAPE(64));
    for (int i = 0; i < 60; i++) {
        scale = ir_scan(c->graph, REDUCE_MAX, ir_unary(c->graph, OP_NEG, scale), 0);
        x = build_along(c->graph, OP_ADD, build_scan(c->graph, REDUCE_MAX, x, 1, true), scale, 1);
    }
    add_output(c, x);
    check_on_device(c, &cpu, NULL);
    EXPECT(has_note(c, "fused: "));
}

static Node *widening_product(Case *c, Node *x, Node *weights) {
    return build_scan(c->graph, REDUCE_SUM, build_matmul(c->graph, x, weights, false), 1, false);
}

static void check_in_bands(Case *c) {
    check_on_device(c, &cpu, NULL);
    EXPECT(has_note(c, "fused: "));
}

/* The last band overlaps, and would see its own results if the update were made in it. */
static void test_updates_wait_for_all_bands(void) {
    Case *c = case_start("an input that the bands read");
    Node *x = random_input(c, F32, SHAPE(2003, 2));
    Node *y = widening_product(c, x, random_input(c, F32, SHAPE(2, 24)));
    y = build_matmul(c->graph, y, random_input(c, F32, SHAPE(24, 2)), false);
    add_update(c, x, ir_binary(c->graph, OP_ADD, x, y));
    check_in_bands(c);
}

static void test_bands_fill_parts_of_a_concat(void) {
    for (int axis = 0; axis < 2; axis++) {
        Case *c = case_start("two stretches joined along axis %d", axis);
        Node *x = random_input(c, F32, SHAPE(2003, 2)), *parts[2];
        for (int i = 0; i < 2; i++)
            parts[i] = widening_product(c, x, random_input(c, F32, SHAPE(2, 24)));
        add_output(c, ir_scan(c->graph, REDUCE_MAX, ir_concat(c->graph, parts, 2, axis), 1));
        check_in_bands(c);
    }
}

static void test_frozen_weights_are_packed_ahead_of_the_bands(void) {
    Case *c = case_start("frozen weights");
    Layout layout = dense_layout(SHAPE(2, 24));
    layout.frozen = true;
    Node *weights = ir_scan(c->graph, REDUCE_SUM, strided_input(c, F32, SHAPE(2, 24), layout), 1);
    add_output(c, widening_product(c, random_input(c, F32, SHAPE(2003, 2)), weights));
    EXPECT(check_on_device(c, &cpu, NULL)->step_count == 2 && has_note(c, "fused: "));
}

static void test_guards_trip_in_every_band(void) {
    Case *c = case_start("an average ahead of a convolution with an infinite weight");
    Node *x = convolved(c, SHAPE(401, 1, 10, 18), 3, 0);
    set_element(c, c->graph->inputs.items[1].node, 4, INFINITY);
    x = build_pool(c->graph, REDUCE_SUM, x, 4, 4, (WindowOptions){.stride = {4, 4}});
    add_output(c, ir_scan(c->graph, REDUCE_SUM, x, 3));
    check_rewrite(c);
    EXPECT(last_node(c, NODE_CONTRACT)->arg_count > CONTRACT_UNSAFE);
    check_in_bands(c);
}

static Node *mixed(Case *c, Node *x, int64_t taps) {
    Node *filter = random_input(c, F32, SHAPE(2, x->shape.dim[1], taps, 1));
    const WindowOptions options = {.padding = {taps / 2, 0}};
    return ir_unary(c->graph, OP_TANH, build_convolution(c->graph, x, filter, options));
}

/* Some of these mix images or rows, and so end a stretch or its strips. */
static Node *any_layer(Case *c, Node *x, Node *earlier) {
    Graph *g = c->graph;
    switch (random_integer(c, 0, 11)) {
    case 0: return mixed(c, x, 3);
    case 1: return build_softmax(g, x, AXES(3));
    case 2: return build_softmax(g, x, AXES(2, 3));
    case 3: return build_softmax(g, x, AXES(0, 2));
    case 4: return ir_binary(g, OP_ADD, x, earlier);
    case 5: return mixed(c, ir_concat(g, (Node *[]){earlier, x}, 2, 1), 1);
    case 6: return build_scan(g, REDUCE_MAX, x, 3, true);
    case 7: return build_pool(g, REDUCE_MAX, x, 1, 5, (WindowOptions){.padding = {0, 2}});
    case 8:
        return ir_binary(g, OP_SUB, x,
                         ir_slice(g, earlier, 0, x->shape.dim[0] - 1, x->shape.dim[0], -1));
    case 9: {
        const int64_t width = x->shape.dim[3];
        Node *rows = ir_reshape(g, x, SHAPE(node_elements(x) / width, width));
        Node *weights =
            ir_spread(g, random_input(c, F32, SHAPE(width)), SHAPE(width, width), AXES(0));
        return ir_reshape(g, ir_unary(g, OP_TANH, build_matmul(g, rows, weights, false)), x->shape);
    }
    default: return mixed(c, x, 1);
    }
}

/* SEEDS asks for more of them. */
static void test_random_networks(void) {
    const char *asked = getenv("SEEDS");
    const long count = asked ? strtol(asked, NULL, 10) : 3;
    int banded = 0;
    for (int seed = 0; seed < count; seed++) {
        Case *c = case_start("network %d", seed);
        const Shape shape = seed % 2 ? SHAPE(3, 2, 97, 20) : SHAPE(49, 2, 4, 20);
        Node *values[10] = {random_input(c, F32, shape)};
        for (int i = 1; i < COUNT_OF(values); i++) {
            values[i] = any_layer(c, values[i - 1], values[random_integer(c, 0, i - 1)]);
            if (i + 1 == COUNT_OF(values) || !random_integer(c, 0, 7))
                add_output(c, values[i]);
        }
        check_on_device(c, &cpu, NULL);
        banded += has_note(c, "fused: ");
    }
    EXPECT(2L * banded > count);
}

static void expect_whole(Case *c, Node *output) {
    add_output(c, output);
    plan_graph(c->graph, cpu.backend(c->arena)->judge);
    EXPECT(!has_note(c, "fused: "));
}

static void test_near_misses_stay_whole(void) {
    Case *c = case_start("statistics of everything");
    Node *x = convolved(c, SHAPE(64, 1, 12, 12), 3, 1);
    expect_whole(c, build_standardised(c->graph, x, AXES(0, 1, 2, 3)));

    c = case_start("one padded image");
    expect_whole(
        c, build_reduce(c->graph, REDUCE_MIN, convolved(c, SHAPE(1, 1, 400, 12), 20, 1), AXES(1)));

    c = case_start("the position of each row");
    x = build_matmul(c->graph, random_input(c, F32, SHAPE(2000, 2)),
                     random_input(c, F32, SHAPE(2, 24)), false);
    x = build_along(c->graph, OP_ADD, x, ir_cast(c->graph, ir_iota(c->graph, 2000), F32), 0);
    expect_whole(c, ir_reduce(c->graph, REDUCE_MAX, x, 1));

    c = case_start("weights that outweigh the temporary");
    x = build_matmul(c->graph, random_input(c, F32, SHAPE(64, 200)),
                     random_input(c, F32, SHAPE(200, 200)), false);
    expect_whole(c, ir_reduce(c->graph, REDUCE_MAX, x, 1));
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_images_go_to_cores), TEST(test_last_band_overlaps),
                     TEST(test_large_images_are_cut_into_strips),
                     TEST(test_windows_that_overlap_have_a_halo),
                     TEST(test_statistics_of_each_image),
                     TEST(test_passes_store_what_only_bands_read), TEST(test_deep_networks),
                     TEST(test_updates_wait_for_all_bands), TEST(test_bands_fill_parts_of_a_concat),
                     TEST(test_frozen_weights_are_packed_ahead_of_the_bands),
                     TEST(test_guards_trip_in_every_band), TEST(test_random_networks),
                     TEST(test_near_misses_stay_whole));
}
