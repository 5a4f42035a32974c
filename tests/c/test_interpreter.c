/* The interpreter against answers worked out here, and the checks that rest on it. */
#include "builders.h"

#include <math.h>
#include <string.h>

typedef struct Values {
    const double *items;
    int count;
} Values;

#define VALUES(...) ((Values){(double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__}))})

static Node *given(Case *c, DType dtype, Shape shape, Values values) {
    Node *input = random_input(c, dtype, shape);
    EXPECT(values.count == node_elements(input));
    for (int i = 0; i < values.count; i++)
        set_element(c, input, i, values.items[i]);
    return input;
}

/* Adds an output and expects exactly these elements of it. */
static void expect_elements(Case *c, Node *node, Values values) {
    EXPECT(values.count == node_elements(node));
    add_output(c, node);
    const Tensor *output = &outcome_of_interpreter(c).tensors[c->graph->outputs.count - 1];
    for (int i = 0; i < values.count; i++) {
        const double got = tensor_element(output, i);
        if (got != values.items[i] && !(isnan(got) && isnan(values.items[i])))
            fail(BALUN_INTERNAL, "element %d is %g, not %g", i, got, values.items[i]);
    }
}

static void test_windows(void) {
    Case *c = case_start("windows");
    Node *image = given(c, F32, SHAPE(1, 1, 2, 3), VALUES(1, 2, 3, 4, 5, 6));
    Node *filter = given(c, F32, SHAPE(1, 1, 1, 2), VALUES(10, 1));
    const WindowOptions padded = {.padding = {0, 1}};
    expect_elements(c, build_convolution(c->graph, image, filter, padded),
                    VALUES(1, 12, 23, 30, 4, 45, 56, 60));
    expect_elements(c, build_pool(c->graph, REDUCE_SUM, image, 2, 2, padded),
                    VALUES(1.25, 3, 4, 2.25));
    expect_elements(c, build_scan(c->graph, REDUCE_SUM, image, 3, true),
                    VALUES(6, 5, 3, 15, 11, 6));
    expect_elements(c, ir_concat(c->graph, (Node *[]){image, image}, 2, 3),
                    VALUES(1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6));
}

static void test_tuples(void) {
    Case *c = case_start("tuples");
    Node *x = given(c, F32, SHAPE(2, 4), VALUES(1, 5, 5, 1, 9, NAN, 2, NAN));
    expect_elements(c, ir_result(c->graph, ir_reduce(c->graph, REDUCE_ARGMAX, x, 1), 1),
                    VALUES(1, 1));
    expect_elements(c, ir_result(c->graph, ir_reduce(c->graph, REDUCE_MOMENTS, x, 1), 1),
                    VALUES(4, NAN));
}

static void test_narrow_types(void) {
    Case *c = case_start("narrow types");
    Node *bytes = given(c, I8, SHAPE(2), VALUES(100, -128));
    expect_elements(c, ir_cast(c->graph, ir_binary(c->graph, OP_ADD, bytes, bytes), F32),
                    VALUES(-56, 0));
    Node *halves = given(c, F16, SHAPE(4), VALUES(2048, 0x1p-24, -65504, -1.5));
    expect_elements(c, build_with_number(c->graph, OP_ADD, halves, 1),
                    VALUES(2048, 1, -65504, -.5));
    expect_elements(c, build_with_number(c->graph, OP_MUL, halves, 2),
                    VALUES(4096, 0x1p-23, -INFINITY, -3));
    Node *tie = given(c, F32, SHAPE(1, 1), VALUES(2051));
    expect_elements(c, build_matmul(c->graph, tie, tie, true), VALUES(2052 * 2052));
}

static void test_loop(void) {
    Case *c = case_start("loop");
    Node *sum = ir_binary(c->graph, OP_ADD, ir_param(c->graph, 1), ir_param(c->graph, 2));
    const Cell cell = {1, 1, 1, {ir_param(c->graph, 0)}, {sum}};
    Node *args[3];
    args[0] = given(c, F32, SHAPE(1, 2), VALUES(1, 2));
    args[1] = given(c, F32, SHAPE(2, 1, 2), VALUES(0, 100, 5, 0));
    args[2] = given(c, F32, SHAPE(2, 2), VALUES(1, 3, 0, 1));
    expect_elements(c, ir_result(c->graph, ir_loop(c->graph, SHAPE(2, 1, 2), &cell, args), 0),
                    VALUES(1, 105, 6, 108));
}

static void test_printer(void) {
    Case *c = case_start("printer");
    Node *x = random_input(c, F32, SHAPE(4, 9));
    add_output(c, ir_scan(c->graph, REDUCE_SUM, ir_slice(c->graph, x, 1, 8, 9, -1), 1));
    Text text = {.arena = c->arena};
    graph_print(c->graph, &text);
    EXPECT(!strcmp(text_string(&text), "%0 = f32[4, 9] input 0\n"
                                       "%1 = f32[4, 9] view %0 [i0, 8 - i1]\n"
                                       "%2 = f32[4, 9] scan %1 sum along 1\n"
                                       "output 0 = %2\n"));
}

static void verify(void *graph) {
    graph_verify(graph);
}

static void test_verifier(void) {
    for (CellKind kind = 0; kind < CELL_KIND_COUNT; kind++) {
        Case *c = case_start("cell %d", kind);
        add_output(c, ir_result(c->graph, build_loop(c, kind, SHAPE(3, 2, 5), false), 0));
        EXPECT(attempt(verify, c->graph) == BALUN_OK);
        Node *x = random_input(c, F32, SHAPE(3));
        Node *longer = random_input(c, F32, SHAPE(4));
        add_output(c, ir_with_args(c->graph, ir_unary(c->graph, OP_EXP, x), &longer));
        EXPECT(attempt(verify, c->graph) == BALUN_INTERNAL);
    }
}

typedef struct Comparison {
    Case *c;
    Outcome actual, expected;
} Comparison;

static void compare(void *context) {
    const Comparison *comparison = context;
    expect_same_outcome(comparison->c, &comparison->actual, &comparison->expected);
}

static void test_harness_notices_faults(void) {
    Case *c = case_start("faults");
    add_output(c, build_with_number(c->graph, OP_ADD, random_input(c, F32, SHAPE(8)), 3));
    Comparison comparison = {c, outcome_before_run(c), outcome_of_interpreter(c)};
    EXPECT(attempt(compare, &comparison) != BALUN_OK);
    const int places[] = {-1, 3, 8};
    for (int i = 0; i < COUNT_OF(places); i++) {
        comparison.actual = outcome_of_interpreter(c);
        EXPECT(attempt(compare, &comparison) == BALUN_OK);
        ((float *)comparison.actual.tensors[0].data)[places[i]] = 1;
        EXPECT(attempt(compare, &comparison) != BALUN_OK);
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_windows), TEST(test_tuples), TEST(test_narrow_types),
                     TEST(test_loop), TEST(test_printer), TEST(test_verifier),
                     TEST(test_harness_notices_faults));
}
