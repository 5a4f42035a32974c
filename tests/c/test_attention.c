/* Attention: the rewrite against the interpreter, and the kernels of both back ends against it. */
#include "builders.h"
#include "gpu.h"

#include "base/integers.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "ir/attention.h"

#include <math.h>

typedef enum Mask {
    NO_MASK,
    FILLED_TRIANGLE, /* -inf replaces the scores of later keys. */
    ADDED_BAND,      /* -inf is added outside a band, which leaves query 1 no key at all. */
    ADDED_LOWEST,    /* The lowest float is added to later keys, and to all for query 1. */
    CAPPED,          /* The scores go through tanh, and gain a bias. */
} Mask;

typedef struct Problem {
    int64_t batch, queries, keys, features, width;
    Mask mask;
    DType dtype;
    bool transposed; /* Positions are contiguous, not features. */
    bool rectified;  /* A ReLU stands in for the softmax. */
} Problem;

static Node *operand(Case *c, const Problem *p, int64_t positions, int64_t features) {
    const Shape shape = SHAPE(p->batch, positions, features);
    const Axes order = p->transposed ? AXES(0, 2, 1) : AXES(1, 0, 2);
    return ir_cast(c->graph, strided_input(c, p->dtype, shape, permuted_layout(shape, order)), F32);
}

static double mask_element(const Problem *p, int64_t query, int64_t key) {
    const int64_t lag = query * p->keys / p->queries - key;
    if (p->mask == ADDED_BAND)
        return lag < -3 || lag > 70 || query == 1 ? -INFINITY : 0;
    return p->mask == ADDED_LOWEST ? (lag < 0 || query == 1) * -0x1.fffffep127 : lag < 0;
}

static Node *masked(Case *c, const Problem *p, Node *scores) {
    Graph *g = c->graph;
    if (p->mask == NO_MASK)
        return scores;
    Node *mask =
        random_input(c, p->mask == FILLED_TRIANGLE ? BOOL : F32, SHAPE(p->queries, p->keys));
    for (int64_t i = 0; p->mask != CAPPED && i < node_elements(mask); i++)
        set_element(c, mask, i, mask_element(p, i / p->keys, i % p->keys));
    mask = ir_broadcast(g, mask, scores->shape);
    if (p->mask == FILLED_TRIANGLE)
        return ir_ternary(g, OP_WHERE, mask, ir_full(g, F32, scores->shape, -INFINITY), scores);
    return ir_binary(g, OP_ADD, p->mask == CAPPED ? ir_unary(g, OP_TANH, scores) : scores, mask);
}

/* Its inputs are the queries, the keys and the values. Returns the weights. */
static Node *build_problem(Case *c, const Problem *p) {
    Graph *g = c->graph;
    Node *query = operand(c, p, p->queries, p->features),
         *key = operand(c, p, p->keys, p->features);
    Node *value = operand(c, p, p->keys, p->width);
    Node *dots = build_matmul(g, query, ir_permute(g, key, AXES(0, 2, 1)), false);
    Node *scores = masked(c, p, build_with_number(g, OP_MUL, dots, 0.7));
    Node *weights =
        p->rectified ? build_with_number(g, OP_MAX, scores, 0) : build_softmax(g, scores, AXES(2));
    weights = ir_cast(g, ir_cast(g, weights, p->dtype), F32);
    add_output(c, ir_cast(g, build_matmul(g, weights, value, false), p->dtype));
    return weights;
}

static Case *fused_case(const Problem *p) {
    Case *c = case_start("attention of %lld queries and %lld keys, with mask %d",
                         (long long)p->queries, (long long)p->keys, p->mask);
    build_problem(c, p);
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_ATTENTION) == 1 && count_nodes(c, NODE_CONTRACT) == 0);
    return c;
}

static const Problem problems[] = {
    {2, 1, 300, 64, 64, NO_MASK, F32},
    {5, 3, 21, 20, 7, ADDED_BAND, F32},
    {1, 131, 277, 24, 80, ADDED_BAND, F32},
    {2, 70, 290, 16, 16, ADDED_LOWEST, F32},
    {3, 50, 49, 33, 20, CAPPED, F32, .transposed = true},
    {4, 130, 70, 32, 32, FILLED_TRIANGLE, BF16},
    {2, 20, 301, 19, 21, ADDED_BAND, BF16},
    {1, 20, 70, 16, 16, NO_MASK, F16},
    {2, 40, 100, 8, 24, FILLED_TRIANGLE, F32, .rectified = true},
};

/* Each lies behind the mask for most queries. A weight of zero does not stop a bad value, and an
 * added mask does not stop a bad key. */
static void check_non_finite(const Device *device, Mask mask) {
    const Problem p = {3, 40, 100, 16, 16, mask, F32};
    Case *c = fused_case(&p);
    const Input *inputs = c->graph->inputs.items;
    set_element(c, inputs[1].node, 98 * p.features, NAN);
    set_element(c, inputs[2].node, (p.keys + 97) * p.width + 3, INFINITY);
    set_element(c, inputs[0].node, (2 * p.queries + 5) * p.features, INFINITY);
    check_on_device(c, device, "attention");
}

static void check_log_sum(const Device *device) {
    Case *c = case_start("the logsumexp, once for each query");
    Node *x = random_input(c, F32, SHAPE(2, 21, 40));
    const Attention attention = {{x, x, x}, 0, ir_param(c->graph, 0), REDUCE_EXP_SUM, F32};
    Node *both = ir_attention(c->graph, &attention);
    add_output(c, ir_result(c->graph, both, 0));
    add_output(c, build_select(c->graph, ir_result(c->graph, both, 1), 2, 0));
    EXPECT(check_on_device(c, device, "attention")->step_count == 1);
}

static void check_problems(const Device *device) {
    check_log_sum(device);
    for (int i = 0; i < COUNT_OF(problems); i++)
        check_on_device(fused_case(&problems[i]), device, "attention");
    check_non_finite(device, FILLED_TRIANGLE);
    check_non_finite(device, ADDED_BAND);
}

static void test_on_cpu(void) {
    const Device cpu = {cpu_backend};
    check_problems(&cpu);
    check_on_device(fused_case(&(Problem){1, 2, 40, 200, 150, NO_MASK, F16}), &cpu, "few queries");
    check_on_device(fused_case(&(Problem){1, 1700, 5, 3, 2, NO_MASK, F32}), &cpu, "packed");
    check_on_device(fused_case(&(Problem){1, 7, 130, 600, 520, NO_MASK, F32}), &cpu, "packed");
}

/* The queries are a multiple of the lanes, and several tasks share them. */
static void test_transposed_queries_on_cpu(void) {
    const Problem p = {1, 256, 40, 20, 20, NO_MASK, F32, .transposed = true};
    check_on_device(fused_case(&p), &(Device){cpu_backend}, "packed");
}

static void test_on_cuda(void) {
    check_problems(use_gpu(A100, ""));
}

static void test_weights_that_are_wanted_stay_in_memory(void) {
    Case *c = case_start("attention whose weights are an output");
    add_output(c, build_problem(c, &problems[1]));
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_ATTENTION) == 0 && has_note(c, "have other readers"));
}

static void test_linear_layers_stay_apart(void) {
    Case *c = case_start("two products with a ReLU between");
    build_problem(c, &(Problem){1, 64, 64, 8, 8, NO_MASK, F32, .rectified = true});
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_ATTENTION) == 0);
}

int main(int argc, char **argv) {
    threads_set_count(3);
    return RUN_TESTS(argc, argv, TEST(test_on_cpu), TEST(test_transposed_queries_on_cpu),
                     TEST(test_on_cuda), TEST(test_weights_that_are_wanted_stay_in_memory),
                     TEST(test_linear_layers_stay_apart));
}
