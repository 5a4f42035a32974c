/* Seeded random graphs, against the interpreter. All their values are small integers, which every
 * type holds and every order of summing adds exactly, so comparisons and casts cannot disagree.
 *
 * FIRST_SEED and SEEDS in the environment choose other or more graphs. */
#include "builders.h"

#include "base/integers.h"
#include "cpu/cpu.h"
#include "gpu.h"

#include <stdlib.h>

enum { MOST_VALUES = 256, MODULUS = 11 };

typedef struct Generator {
    Case *c;
    Graph *graph;
    Node *values[MOST_VALUES];
    int count;
    int64_t most_elements;
} Generator;

static int below(Generator *g, int64_t limit) {
    return (int)random_integer(g->c, 0, limit - 1);
}

static bool one_in(Generator *g, int chances) {
    return below(g, chances) == 0;
}

static DType any_dtype(Generator *g) {
    return one_in(g, 4) ? (DType)below(g, DTYPE_COUNT) : F32;
}

static int64_t any_extent(Generator *g) {
    static const int64_t extents[] = {1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 33, 64};
    const int64_t extent = extents[below(g, COUNT_OF(extents))];
    return g->most_elements > 10000 && one_in(g, 2) ? extent * (2 + below(g, 15)) : extent;
}

static Shape any_shape(Generator *g, int64_t most_elements) {
    Shape shape = {0};
    for (int rank = one_in(g, 12) ? 0 : 1 + below(g, 4); rank > 0; rank--)
        shape_append(&shape, min_of(any_extent(g), most_elements / shape_elements(&shape)));
    return shape;
}

static Axes any_order(Generator *g, int rank) {
    Axes order = axes_range(0, rank);
    for (int i = 1; i < rank; i++) {
        const int other = below(g, i + 1), axis = order.axis[i];
        order.axis[i] = order.axis[other];
        order.axis[other] = axis;
    }
    return order;
}

/* Dense, permuted, or with gaps and little alignment. No two elements share a place. */
static Layout any_layout(Generator *g, DType dtype, Shape shape) {
    if (one_in(g, 2))
        return dense_layout(shape);
    const Axes order = any_order(g, shape.rank);
    if (one_in(g, 2))
        return permuted_layout(shape, order);
    Layout layout = {.alignment = dtype_size(dtype) << below(g, 3)};
    int64_t step = 1 + below(g, 2);
    for (int i = 0; i < shape.rank; i++) {
        layout.strides.step[order.axis[i]] = step;
        step = step * shape.dim[order.axis[i]] + below(g, 3);
    }
    return layout;
}

static Node *new_input(Generator *g, DType dtype, Shape shape) {
    Node *input = strided_input(g->c, dtype, shape, any_layout(g, dtype, shape));
    for (int64_t i = 0; i < node_elements(input); i++)
        set_element(g->c, input, i,
                    (double)random_integer(g->c, dtype <= U8 ? 0 : -5, dtype ? 5 : 1));
    return input;
}

/* Recent values are likelier, which makes chains. */
static Node *any_value(Generator *g) {
    return g->values[g->count - 1 - below(g, one_in(g, 3) ? g->count : min_of(g->count, 2))];
}

/* Slices, flips, windows, broadcasts and diagonals of x, which sometimes run into padding. */
static Node *any_view(Generator *g, Node *x, Shape shape) {
    static const int64_t steps[] = {1, 1, 1, 1, 1, -1, 2, -2, 3};
    const bool may_pad = one_in(g, 4);
    Affine index[MAX_RANK] = {0};
    for (int axis = shape.rank - 1; axis >= 0 && x->shape.rank; axis--) {
        for (int tries = 0; tries < 3; tries++) {
            const int row = below(g, x->shape.rank);
            Affine wider = index[row];
            wider.step[axis] = steps[below(g, COUNT_OF(steps))];
            const Interval range = affine_range(&wider, &shape);
            if (range.high - range.low >= x->shape.dim[row] + (may_pad ? 4 : 0))
                continue;
            index[row] = wider;
            if (!one_in(g, 10))
                break;
        }
    }
    for (int row = 0; row < x->shape.rank; row++) {
        const Interval range = affine_range(&index[row], &shape);
        const int64_t slack = x->shape.dim[row] - 1 - (range.high - range.low);
        index[row].offset = random_integer(g->c, min_of(slack, 0), max_of(slack, 0)) - range.low;
        index[row].offset += may_pad && range.high > range.low ? below(g, 3) - 1 : 0;
    }
    const Scalar fill = scalar_cast((Scalar){.integer = below(g, 3)}, I64, x->dtype);
    return ir_padded_view(g->graph, x, shape, index, fill);
}

/* Something of this type and shape, from the values so far if that is easy. */
static Node *operand(Generator *g, DType dtype, Shape shape) {
    for (int tries = 0; tries < 4; tries++) {
        Node *x = any_value(g);
        if (node_elements(x) == shape_elements(&shape))
            return ir_cast(g->graph, ir_reshape(g->graph, x, shape), dtype);
    }
    if (one_in(g, 4))
        return new_input(g, dtype, shape);
    if (one_in(g, 8))
        return ir_full(g->graph, dtype, shape, below(g, 3));
    Node *x = one_in(g, 8) ? ir_iota(g->graph, 1 + below(g, MODULUS)) : any_value(g);
    return ir_cast(g->graph, any_view(g, x, shape), dtype);
}

static Node *kept_small(Generator *g, Node *x) {
    if (x->dtype == BOOL)
        return x;
    if (one_in(g, 3))
        return build_with_number(g->graph, OP_REM, x, MODULUS);
    x = build_with_number(g->graph, OP_MIN, x, 2 * MODULUS);
    return x->dtype == U8 ? x : build_with_number(g->graph, OP_MAX, x, -2 * MODULUS);
}

static Node *accumulated(Generator *g, Node *x) {
    return ir_cast(g->graph, x, x->dtype == BOOL ? I64 : dtype_in_registers(x->dtype));
}

static Node *any_map(Generator *g, Node *x) {
    static const Op ops[] = {OP_NEG, OP_ABS, OP_NOT,   OP_ADD,   OP_ADD, OP_SUB,
                             OP_MUL, OP_MAX, OP_MIN,   OP_AND,   OP_XOR, OP_LT,
                             OP_NE,  OP_FMA, OP_WHERE, OP_WHERE, OP_TANH};
    Graph *graph = g->graph;
    const Op op = ops[below(g, COUNT_OF(ops))];
    if (!op_accepts(op, x->dtype))
        return kept_small(g, ir_cast(graph, x, any_dtype(g)));
    if (op == OP_TANH) /* It is costly, which changes how it fuses. */
        return ir_unary(graph, OP_ROUND,
                        build_with_number(graph, OP_MUL, ir_unary(graph, op, x), 3));
    if (op_info(op)->arity == 1)
        return ir_unary(graph, op, x);
    Node *y = operand(g, x->dtype, x->shape);
    if (op == OP_WHERE)
        return ir_ternary(graph, op, operand(g, BOOL, x->shape), x, y);
    Node *result = op == OP_FMA ? ir_ternary(graph, op, x, y, x) : ir_binary(graph, op, y, x);
    return op == OP_MUL || op == OP_FMA ? kept_small(g, result) : result;
}

static Node *any_reshape(Generator *g, Node *x) {
    Shape shape = {0};
    int64_t left = node_elements(x);
    for (int rank = below(g, 4); rank > 0; rank--) {
        int64_t extent = any_extent(g);
        while (left % extent)
            extent--;
        shape_append(&shape, extent);
        left /= extent;
    }
    shape_append(&shape, left);
    return ir_reshape(g->graph, x, shape);
}

static Node *any_bijection(Generator *g, Node *x) {
    const int axis = below(g, x->shape.rank);
    if (one_in(g, 2))
        return ir_permute(g->graph, x, any_order(g, x->shape.rank));
    return ir_slice(g->graph, x, axis, x->shape.dim[axis] - 1, x->shape.dim[axis], -1);
}

static Node *any_concat(Generator *g, Node *x) {
    Node *parts[10];
    const int count = one_in(g, 8) ? COUNT_OF(parts) : 2 + below(g, 2),
              axis = below(g, x->shape.rank);
    for (int i = 0; i < count; i++) {
        Shape shape = x->shape;
        shape.dim[axis] = one_in(g, 2) ? shape.dim[axis] : 1 + below(g, 4);
        parts[i] = operand(g, x->dtype, shape);
    }
    parts[below(g, count)] = x;
    return ir_concat(g->graph, parts, count, axis);
}

/* Its indices are often out of range. */
static Node *any_gather(Generator *g, Node *x) {
    const Shape shape = any_shape(g, g->most_elements / 8);
    Shape choices = shape;
    Node *indices[2];
    const int axes = 1 + one_in(g, 3);
    for (int i = 0; i < axes; i++) {
        shape_append(&choices, x->shape.dim[below(g, x->shape.rank)]);
        indices[i] = operand(g, I64, shape);
    }
    return ir_gather(g->graph, any_view(g, x, choices), indices, axes);
}

static Node *any_reduce(Generator *g, Node *x) {
    static const Reducer reducers[] = {REDUCE_SUM, REDUCE_SUM,    REDUCE_MAX,
                                       REDUCE_MIN, REDUCE_ARGMAX, REDUCE_ARGMIN};
    const Reducer reducer = reducers[below(g, COUNT_OF(reducers))];
    Axes axes = any_order(g, x->shape.rank);
    axes.count = 1 + below(g, one_in(g, 2) ? 1 : x->shape.rank);
    const bool truth = x->dtype == BOOL && (reducer == REDUCE_MAX || reducer == REDUCE_MIN);
    Node *reduced = build_reduce(g->graph, reducer, truth ? x : accumulated(g, x), axes);
    if (node_is_tuple(reduced)) {
        g->values[g->count++] = ir_result(g->graph, reduced, 0);
        reduced = ir_result(g->graph, reduced, 1);
    }
    reduced = kept_small(g, reduced);
    if (one_in(g, 2))
        return reduced;
    /* Back over its input, as in a softmax. */
    Node *spread =
        ir_spread(g->graph, reduced, x->shape, axes_without(axes_range(0, x->shape.rank), axes));
    return ir_binary(g->graph, OP_SUB, ir_cast(g->graph, x, F32), ir_cast(g->graph, spread, F32));
}

static Node *any_contraction(Generator *g, Node *x) {
    Graph *graph = g->graph;
    x = kept_small(g, accumulated(g, x));
    const int rank = x->shape.rank;
    const bool tf32 = x->dtype == F32 && one_in(g, 4);
    const bool small = node_elements(x) <= 20000; /* The interpreter is slow. */
    Node *result;
    if (small && rank == 4 && dtype_is_float(x->dtype)) {
        const int64_t taps = one_in(g, 3) ? 1 : 3, stride = 1 + one_in(g, 3);
        Node *filter = operand(g, x->dtype, SHAPE(any_extent(g), x->shape.dim[1], taps, taps));
        const WindowOptions options = {{stride, stride}, {taps / 2, taps / 2}, .tf32 = tf32};
        result = build_convolution(graph, x, kept_small(g, filter), options);
    } else if (small && rank >= 2 && !one_in(g, 3)) {
        Node *other = operand(g, x->dtype, SHAPE(x->shape.dim[rank - 1], any_extent(g)));
        result = build_matmul(graph, x, kept_small(g, other), tf32);
    } else {
        Shape shape = any_shape(g, 2 * g->most_elements);
        shape_append(&shape, any_extent(g));
        Node *other = any_view(g, kept_small(g, ir_cast(graph, any_value(g), x->dtype)), shape);
        result = ir_contract(graph, any_view(g, x, shape), other, 1 + below(g, shape.rank), tf32);
    }
    /* Back ends build these nodes too, and must not take them from a kernel that runs later. */
    if (result->kind == NODE_CONTRACT && node_elements(result->args[0]) < g->most_elements &&
        one_in(g, 3))
        g->values[g->count++] = ir_binary(graph, OP_MUL, result->args[0], result->args[1]);
    /* A sum straight after, which may move ahead. */
    if (result->shape.rank > 1 && one_in(g, 4))
        result = build_reduce(graph, REDUCE_SUM, result, AXES(below(g, result->shape.rank)));
    return kept_small(g, result);
}

/* The same few random operations at each step, with perhaps one step that differs. */
static Node *any_unrolled_loop(Generator *g) {
    enum { MOST_STEPS = 9, POOL = 12 };
    Graph *graph = g->graph;
    const int steps = 3 + below(g, MOST_STEPS - 2), odd_step = below(g, 4 * (int64_t)steps);
    const int64_t batch = 1 + below(g, 4), width = 1 + below(g, 9), inner = 1 + below(g, 2 * width);
    const Shape state = SHAPE(batch, width);
    Node *sequence = kept_small(g, operand(g, F32, SHAPE(steps, batch, width)));
    Node *wide = new_input(g, F32, SHAPE(2 * width, 2 * width));
    Node *down = new_input(g, F32, SHAPE(inner, width)),
         *up = new_input(g, F32, SHAPE(width, inner));
    Node *pool[POOL] = {kept_small(g, operand(g, F32, state)), ir_full(graph, F32, state, 1)};
    Node *seen[MOST_STEPS];
    const uint64_t start = g->c->random;
    for (int step = 0; step < steps; step++) {
        g->c->random = start + (step == odd_step);
        pool[2] = build_select(graph, sequence, 0, one_in(g, 2) ? step : steps - 1 - step);
        if (one_in(g, 6)) {
            Node *rows = ir_cast(graph, pool[2], I64);
            Node *table = ir_spread(graph, down, SHAPE(batch, width, inner), AXES(2, 1));
            pool[2] = ir_gather(graph, table, &rows, 1);
        }
        int count = 3;
        for (int left = 2 + below(g, 6); left > 0; left--) {
            Node *a = pool[count > 3 ? count - 1 : 0], *b = pool[below(g, count)], *result;
            switch (below(g, 8)) {
            case 0:
            case 1:
                result = build_linear(graph, ir_concat(graph, (Node *[]){b, a}, 2, 1), wide, NULL);
                result = ir_slice(graph, result, 1, below(g, 2), width, 1 + below(g, 2));
                break;
            case 2:
                result = build_linear(graph, kept_small(g, build_linear(graph, a, down, NULL)), up,
                                      NULL);
                break;
            case 3:
                result = ir_ternary(graph, OP_WHERE, ir_binary(graph, OP_LT, a, b), pool[2], a);
                break;
            case 4:
                result = ir_slice(graph, a, below(g, 2), 0, 1, 1);
                result = ir_binary(graph, OP_SUB, b,
                                   one_in(g, 2) ? ir_broadcast(graph, result, state)
                                                : ir_slice(graph, a, 1, width - 1, width, -1));
                break;
            case 5:
                result = ir_binary(graph, OP_MUL, a,
                                   one_in(g, 4) ? ir_full(graph, F32, state, step % 5) : b);
                break;
            default: result = ir_binary(graph, OP_ADD, b, a);
            }
            pool[count++] = build_with_number(graph, OP_REM, result, MODULUS);
        }
        seen[step] = pool[below(g, count)];
        pool[1] = pool[one_in(g, 4) ? 0 : below(g, count)];
        pool[0] = pool[count - 1];
    }
    g->values[g->count++] = pool[0];
    return build_stack(graph, seen, steps, below(g, 3));
}

static Node *any_node(Generator *g) {
    Node *x = any_value(g);
    const int choice = below(g, 22);
    if (choice < 2)
        return any_view(g, x, any_shape(g, g->most_elements));
    if (choice < 4)
        return any_reshape(g, x);
    if (choice < 11 || x->shape.rank == 0)
        return any_map(g, x);
    if (choice < 13)
        return any_bijection(g, x);
    if (choice < 15)
        return any_concat(g, x);
    if (choice < 17)
        return any_reduce(g, x);
    if (choice < 19)
        return any_contraction(g, x);
    if (choice < 21)
        return any_gather(g, x);
    const Reducer reducer = one_in(g, 3) ? REDUCE_MAX : REDUCE_SUM;
    const int axis = below(g, x->shape.rank);
    return kept_small(g, build_scan(g->graph, reducer, accumulated(g, x), axis, one_in(g, 2)));
}

static Case *random_case(int seed, bool with_loop) {
    Case *c = case_start("seed %d%s", seed, with_loop ? " with a loop" : "");
    Generator *g = &(Generator){.c = c, .graph = c->graph};
    g->most_elements = one_in(g, 4) ? 60000 : 3000;
    for (int left = 1 + below(g, 2); left > 0; left--) {
        const DType dtype = any_dtype(g);
        Node *input = new_input(g, dtype, any_shape(g, g->most_elements));
        g->values[g->count++] = input;
    }
    if (with_loop) {
        Node *history = any_unrolled_loop(g);
        g->values[g->count++] = history;
    }
    for (int left = with_loop ? below(g, 3) : 2 + below(g, 12); left > 0; left--) {
        Node *node = any_node(g);
        if (node_elements(node) <= 4 * g->most_elements)
            g->values[g->count++] = node;
    }
    /* Every value that nothing else needs is an output, and so are a few more. */
    for (int i = g->count - 1; i >= 0; i--) {
        Node *node = g->values[i];
        const bool live = graph_live_nodes(c->graph, c->arena)[node->id];
        if (one_in(g, 12) || (!live && node->kind != NODE_INPUT) || !c->graph->outputs.count)
            add_strided_output(c, node, any_layout(g, node->dtype, node->shape));
    }
    for (int i = 0, inputs = c->graph->inputs.count; i < inputs; i++) {
        Node *input = c->graph->inputs.items[i].node;
        if (!one_in(g, 4))
            continue;
        Node *other = operand(g, input->dtype, input->shape);
        add_update(c, input,
                   one_in(g, 2)
                       ? other
                       : ir_binary(c->graph, input->dtype ? OP_MAX : OP_XOR, input, other));
    }
    c->tolerance = 1e-12;
    return c;
}

static Node *any_rearrangement(Generator *g, Node *x) {
    return one_in(g, 2) ? any_reshape(g, x) : any_bijection(g, x);
}

/* Reduces whose results go back over a tensor, in place or so rearranged that rows mix. */
static Case *random_passes(int seed) {
    static const Reducer reducers[] = {REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_EXP_SUM};
    Case *c = case_start("passes from seed %d", seed);
    Generator *g = &(Generator){.c = c, .graph = c->graph, .most_elements = 20000};
    Node *x = any_reshape(g, new_input(g, F32, any_shape(g, g->most_elements)));
    if (one_in(g, 3)) {
        x = ir_unary(g->graph, OP_NEG, x);
        add_strided_output(c, x, any_layout(g, F32, x->shape));
    }
    Axes axes = {0};
    for (int left = 1 + below(g, 3); left > 0; left--) {
        if (!axes.count) {
            axes = any_order(g, x->shape.rank);
            axes.count = 1 + below(g, one_in(g, 2) ? 1 : x->shape.rank);
        }
        Node *reduced = build_reduce(g->graph, reducers[below(g, COUNT_OF(reducers))], x, axes);
        reduced = node_is_tuple(reduced) ? ir_result(g->graph, reduced, 0) : reduced;
        if (one_in(g, 3))
            reduced = ir_binary(g->graph, OP_ADD, reduced, new_input(g, F32, reduced->shape));
        reduced = kept_small(g, reduced);
        if (one_in(g, 4))
            add_output(c, reduced);
        if (reduced->shape.rank && one_in(g, 8))
            reduced = ir_reshape(g->graph, any_bijection(g, reduced), reduced->shape);
        Node *spread = build_spread_back(g->graph, reduced, x->shape, axes);
        if (one_in(g, 5))
            spread = ir_reshape(g->graph, any_bijection(g, spread), x->shape);
        x = ir_binary(g->graph, one_in(g, 2) ? OP_SUB : OP_MAX, x, spread);
        for (; one_in(g, 3); axes.count = 0)
            x = any_rearrangement(g, x);
    }
    add_strided_output(c, x, any_layout(g, F32, x->shape));
    c->tolerance = 1e-12;
    return c;
}

static int setting(const char *name, int usual) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : usual;
}

static void test_rewrites_keep_the_answer(void) {
    const int first = setting("FIRST_SEED", 0), count = setting("SEEDS", 1000);
    int rolled = 0;
    for (int seed = first; seed < first + count; seed++) {
        Case *c = random_case(seed, seed % 4 != 0);
        check_rewrite(c);
        rolled += count_nodes(c, NODE_LOOP) > 0;
    }
    EXPECT(rolled >= count / 4);
}

static void check_seeds(const Device *device, int usual_first, int usual_count) {
    const int first = setting("FIRST_SEED", usual_first), count = setting("SEEDS", usual_count);
    for (int seed = first; seed < first + count; seed++) {
        Case *c = random_case(seed, seed % 8 == 7);
        check_rewrite(c);
        check_on_device(c, device, NULL);
    }
}

static void test_on_the_cpu(void) {
    check_seeds(&(Device){.backend = cpu_backend}, 24, 16);
}

static void test_on_cuda(void) {
    check_seeds(use_gpu(HOPPER, ""), 0, 6);
}

static void check_pass_seeds(const Device *device, int usual_first, int usual_count) {
    const int first = setting("FIRST_SEED", usual_first), count = setting("SEEDS", usual_count);
    int merged = 0;
    for (int seed = first; seed < first + count; seed++)
        merged += uses_variant(check_on_device(random_passes(seed), device, NULL), "passes");
    EXPECT(merged >= count / 3);
}

static void test_passes_on_the_cpu(void) {
    check_pass_seeds(&(Device){.backend = cpu_backend}, 6, 16);
}

static void test_passes_on_cuda(void) {
    check_pass_seeds(use_gpu(HOPPER, ""), 0, 6);
}

/* Most random graphs have no bands. Only those that do are worth compiling. */
static void test_bands_on_the_cpu(void) {
    const Device device = {.backend = cpu_with_tiny_caches};
    for (int seed = setting("FIRST_SEED", 0), left = setting("SEEDS", 6); left > 0; seed++) {
        Case *c = seed % 4 ? random_case(seed, false) : random_passes(seed);
        plan_graph(c->graph, device.backend(c->arena)->judge);
        if (!has_note(c, "bands, each"))
            continue;
        check_on_device(seed % 4 ? random_case(seed, false) : random_passes(seed), &device, NULL);
        left--;
    }
}

static void test_product_that_is_also_an_output(void) {
    Case *c = case_start("dot and product");
    Node *a = random_input(c, F32, SHAPE(40)), *b = random_input(c, F32, SHAPE(40));
    add_output(c, ir_contract(c->graph, a, b, 1, false));
    add_output(c, ir_binary(c->graph, OP_MUL, a, b));
    check_on_device(c, &(Device){.backend = cpu_backend}, NULL);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_rewrites_keep_the_answer), TEST(test_on_the_cpu),
                     TEST(test_on_cuda), TEST(test_passes_on_the_cpu), TEST(test_passes_on_cuda),
                     TEST(test_bands_on_the_cpu), TEST(test_product_that_is_also_an_output));
}
