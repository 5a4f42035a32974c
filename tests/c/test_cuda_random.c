/* Random shapes, layouts and tunings for each family of CUDA templates. BALUN_TEST_SEED draws other
 * cases, and BALUN_TEST_TRIALS more of them. */
#include "builders.h"
#include "gpu.h"

#include <math.h>
#include <stdlib.h>

#define PICK(c, ...)                                                                               \
    ((int[]){__VA_ARGS__})[random_integer(c, 0, COUNT_OF(((int[]){__VA_ARGS__})) - 1)]

/* Up to about `most`, and often at or beside a power of two. */
static int64_t some_size(Case *c, int64_t least, int64_t most) {
    const double exponent = random_real(c, log2((double)least), log2((double)most) + 0.2);
    const double size =
        PICK(c, 0, 1) ? exp2(exponent) : exp2(round(exponent)) + PICK(c, -1, 0, 0, 1);
    return (int64_t)fmax(size, (double)least);
}

static Layout some_layout(Case *c, Shape shape) {
    Axes order = axes_range(0, shape.rank);
    for (int i = PICK(c, 0, 1) ? shape.rank - 1 : 0; i > 0; i--) {
        const int other = (int)random_integer(c, 0, i), axis = order.axis[i];
        order.axis[i] = order.axis[other];
        order.axis[other] = axis;
    }
    Layout layout = permuted_layout(shape, order);
    layout.alignment = PICK(c, 4, 8, 16, 16, 16, 64);
    return layout;
}

/* Perhaps a slice, with any step, of a larger input. */
static Node *some_input(Case *c, Shape shape) {
    const int axis = (int)random_integer(c, 0, shape.rank - 1), step = PICK(c, 1, 1, 1, 1, -1, 2);
    const int64_t length = shape.dim[axis], start = PICK(c, 0, 0, 0, 1, 4);
    shape.dim[axis] = start + length * abs(step);
    Node *x = strided_input(c, F32, shape, some_layout(c, shape));
    if (PICK(c, 0, 0, 0, 1))
        set_element(c, x, random_integer(c, 0, node_elements(x) - 1),
                    PICK(c, 0, 1) ? NAN : INFINITY);
    return ir_slice(c->graph, x, axis, step < 0 ? start + length - 1 : start, length, step);
}

static void add_some_outputs(Case *c, Node *node) {
    for (int i = 0; i < node_results(node); i++) {
        Node *result = build_result(c->graph, node, i);
        Layout layout = some_layout(c, result->shape);
        layout.alignment = result->dtype == F32 ? layout.alignment : 16;
        add_strided_output(c, result, layout);
    }
}

/* Each of these builds a case and returns its tuning. */

static const char *some_teams(Case *c) {
    if (PICK(c, 0, 1))
        return "";
    return formatted(c->arena, "team=%d,team_depth=%d,scan_blocks=%d", 1 << random_integer(c, 0, 8),
                     PICK(c, 1, 2, 3, 4, 8), PICK(c, 1, 99));
}

static Shape with_a_long_axis(Case *c, int axis) {
    Shape shape = SHAPE(some_size(c, 1, 4), some_size(c, 1, 8), some_size(c, 1, 64));
    shape.dim[axis] = 1;
    shape.dim[axis] = some_size(c, 2, 65536 / shape_elements(&shape));
    return shape;
}

static const char *some_reduction(Case *c) {
    const int axis = PICK(c, 0, 1, 2);
    const Reducer reducer = PICK(c, REDUCE_SUM, REDUCE_MOMENTS, REDUCE_MIN, REDUCE_ARGMAX);
    Node *x = some_input(c, with_a_long_axis(c, axis));
    add_some_outputs(
        c, build_reduce(c->graph, reducer, x, PICK(c, 0, 0, 1) ? AXES(0, 2) : AXES(axis)));
    return some_teams(c);
}

static const char *some_scan(Case *c) {
    const int axis = PICK(c, 0, 1, 2);
    const Reducer reducer = PICK(c, REDUCE_SUM, REDUCE_SUM, REDUCE_MAX);
    Node *x = ir_unary(c->graph, OP_EXP, some_input(c, with_a_long_axis(c, axis)));
    add_some_outputs(c, build_scan(c->graph, reducer, x, axis, PICK(c, 0, 1)));
    return some_teams(c);
}

static const char *some_product(Case *c) {
    const bool large = PICK(c, 0, 0, 0, 0, 1);
    const int64_t batch = PICK(c, 1, 1, 2), m = some_size(c, large ? 256 : 1, 300);
    const int64_t n = some_size(c, large || PICK(c, 0, 1) ? 256 : 1, 520);
    const int64_t k = some_size(c, large ? 128 : 1, m * n < 4096 ? 2048 : 160);
    Node *a = some_input(c, SHAPE(batch, m, k));
    Node *b = some_input(c, PICK(c, 0, 1) ? SHAPE(batch, k, n) : SHAPE(k, n));
    add_some_outputs(c, build_matmul(c->graph, a, b, !large && PICK(c, 0, 0, 1)));
    return formatted(c->arena, "mma_tile=%d,thin_strips=%d,thin_regroup=%d,wgmma_band=%d",
                     (int)random_integer(c, 1, 8), PICK(c, 1, 1, 2), PICK(c, 1, 2),
                     PICK(c, 1, 2, 16));
}

static const char *some_convolution(Case *c) {
    const int64_t channels = some_size(c, 1, 128), taps = PICK(c, 1, 2, 3, 3, 3, 4, 5);
    const int64_t padding = PICK(c, 0, 1, 2), width = some_size(c, taps, 260);
    Node *image = some_input(c, SHAPE(PICK(c, 1, 2, 3), channels, some_size(c, 3, 8), width));
    Node *filter = some_input(c, SHAPE(some_size(c, 1, 130), channels, 3, taps));
    /* Results stay near 1, as a network's do. Truncation errs in proportion to the running sums. */
    filter = build_with_number(c->graph, OP_MUL, filter, channels > 16 ? 0.125 : 0.5);
    const WindowOptions options = {.padding = {padding, padding}, .tf32 = PICK(c, 0, 1, 1, 1)};
    add_some_outputs(c, build_convolution(c->graph, image, filter, options));
    return formatted(c->arena, "convolve_band=%d", PICK(c, 1, 2, 3));
}

static const char *some_loop(Case *c) {
    const Shape shape = SHAPE(some_size(c, 1, 6), some_size(c, 1, 10), some_size(c, 1, 300));
    const CellKind kind = (CellKind)random_integer(c, 0, CELL_KIND_COUNT - 1);
    add_some_outputs(c, build_loop(c, kind, shape, PICK(c, 0, 1)));
    return formatted(c->arena, "loop_cluster=%d,loop_owned=%d,loop_threads=%d", PICK(c, 1, 2, 4, 8),
                     PICK(c, 1, 2, 4), PICK(c, 128, 256, 512));
}

typedef struct Generator {
    const char *name, *(*build)(Case *c);
} Generator;

static void check_random_cases(void *context) {
    const Generator *generator = context;
    const char *seed = getenv("BALUN_TEST_SEED"), *trials = getenv("BALUN_TEST_TRIALS");
    for (int trial = 0; trial < (trials ? atoi(trials) : 12); trial++) {
        Case *c = case_start("%s, trial %d of seed %s", generator->name, trial, seed ? seed : "1");
        c->graph->sizes_vary = trial % 3 == 2;
        const char *tuning = generator->build(c);
        c->name = formatted(c->arena, "%s, with %s", c->name, tuning);
        check_on_device(c, use_gpu(PICK(c, HOPPER, HOPPER, HOPPER, RTX_3090), tuning), NULL);
    }
}

int main(int argc, char **argv) {
    static const Generator generators[] = {{"reductions", some_reduction},
                                           {"scans", some_scan},
                                           {"products", some_product},
                                           {"convolutions", some_convolution},
                                           {"loops", some_loop}};
    Test tests[COUNT_OF(generators)];
    for (int i = 0; i < COUNT_OF(generators); i++)
        tests[i] = (Test){generators[i].name, .with = check_random_cases, &generators[i]};
    return run_tests(argc, argv, tests, COUNT_OF(tests));
}
