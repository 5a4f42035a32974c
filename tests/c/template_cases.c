#include "template_cases.h"

#include "base/integers.h"
#include "builders.h"

#include <math.h>
#include <string.h>

static Arena seen_arena;
static Text seen = {.arena = &seen_arena};

static const Executable *check(Case *c, const Device *device) {
    const Executable *executable = check_on_device(c, device, NULL);
    for (int i = 0; i < executable->step_count; i++) {
        const char *variant = formatted(c->arena, "[%s]", executable->steps[i].launch.variant);
        if (!strstr(text_string(&seen), variant))
            text_add(&seen, "%s", variant);
    }
    return executable;
}

void expect_variants(const char *const *names) {
    const char *const variants = text_string(&seen);
    seen = (Text){.arena = &seen_arena};
    for (; *names; names++)
        if (!strstr(variants, formatted(&seen_arena, "[%s]", *names)))
            fail(BALUN_INTERNAL, "no case ran as \"%s\", only as %s", *names, variants);
}

static Node *input_in_order(Case *c, DType dtype, Shape shape, Axes order) {
    return strided_input(c, dtype, shape, permuted_layout(shape, order));
}

/* Every other element of a larger tensor, at an address with no useful alignment. */
static Node *spaced_input(Case *c, DType dtype, Shape shape, int64_t spacing) {
    Layout layout = {row_major(&shape), dtype_size(dtype)};
    for (int axis = 0; axis < shape.rank; axis++)
        layout.strides.step[axis] *= spacing;
    return strided_input(c, dtype, shape, layout);
}

static Node *flipped(Case *c, Node *x, int axis) {
    return ir_slice(c->graph, x, axis, x->shape.dim[axis] - 1, x->shape.dim[axis], -1);
}

static void add_results(Case *c, Node *node) {
    for (int i = 0; i < node_results(node); i++)
        add_output(c, node_is_tuple(node) ? ir_result(c->graph, node, i) : node);
}

void check_operations(const Device *device) {
    static const double special[] = {0, -0.0, 1, -1, 0.5, -2.5, 3, INFINITY, -INFINITY, NAN};
    enum { SPECIAL = COUNT_OF(special) };
    static const DType dtypes[] = {F32, F64, F16, BF16, I64, I8, BOOL};
    for (int i = 0; i < COUNT_OF(dtypes); i++) {
        const DType dtype = dtypes[i];
        Case *c = case_start("every operation on %s", dtype_name(dtype));
        const Shape shape = SHAPE(SPECIAL * SPECIAL + 37);
        Node *a = random_input(c, dtype, shape), *b = random_input(c, dtype, shape);
        Node *condition = random_input(c, BOOL, shape);
        for (int at = 0; dtype_is_float(dtype) && at < SPECIAL * SPECIAL; at++) {
            set_element(c, a, at, special[at / SPECIAL]);
            set_element(c, b, at, special[at % SPECIAL]);
        }
        for (Op op = OP_CAST + 1; op < OP_COUNT; op++) {
            if (!op_accepts(op, dtype) || (op == OP_ROUND_TF32 && dtype != F32))
                continue;
            const int arity = op_info(op)->arity;
            add_output(c, arity == 1 ? ir_unary(c->graph, op, a)
                          : arity == 2
                              ? ir_binary(c->graph, op, a, b)
                              : ir_ternary(c->graph, op, op == OP_WHERE ? condition : a, a, b));
        }
        check(c, device);
    }
    for (DType from = 0; from < DTYPE_COUNT; from++) {
        Case *c = case_start("casts from %s", dtype_name(from));
        Node *x = random_input(c, from, SHAPE(35));
        fill_uniform(c, x, 0, from == BOOL ? 1 : 100);
        for (DType to = 0; to < DTYPE_COUNT; to++)
            add_output(c, ir_cast(c->graph, x, to));
        check(c, device);
    }
}

void check_maps(const Device *device) {
    static const int64_t sizes[][2] = {{1, 1}, {3, 7}, {2, 32}, {5, 33}, {67, 4099}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        const Shape shape = SHAPE(sizes[i][0], sizes[i][1]);
        Case *c = case_start("map with broadcasts, size %d", i);
        Node *x = build_along(c->graph, OP_MUL, random_input(c, F32, shape),
                              random_input(c, F32, SHAPE(shape.dim[0])), 0);
        x = build_along(c->graph, OP_ADD, x, random_input(c, F32, SHAPE(shape.dim[1])), 1);
        add_output(c, ir_unary(c->graph, OP_TANH, x));
        check(c, device);
    }
    static const DType dtypes[] = {F32, F16, I64, U8};
    for (int i = 0; i < 3; i++) {
        Case *c = case_start("%s with one operand transposed", dtype_name(dtypes[i]));
        const Shape shape = SHAPE(2, 37, 5, 9);
        Node *x = strided_input(c, dtypes[i], shape, permuted_layout(shape, AXES(0, 2, 3, 1)));
        Node *sum = ir_binary(c->graph, OP_ADD, random_input(c, dtypes[i], shape), x);
        add_output(c, ir_binary(c->graph, OP_MUL, sum, x));
        check(c, device);
    }
    for (int i = 0; i < COUNT_OF(dtypes); i++) {
        Case *c = case_start("strided, flipped and padded %s", dtype_name(dtypes[i]));
        const Shape shape = SHAPE(3, 37);
        Node *sum = flipped(c, random_input(c, dtypes[i], shape), 1);
        for (int spacing = 1; spacing <= 3; spacing++)
            sum = ir_binary(c->graph, OP_ADD, sum, spaced_input(c, dtypes[i], shape, spacing));
        for (int step = -1; step <= 3; step++) {
            const Affine index[] = {{-1, {1}}, {step < 0 ? 30 : -3, {0, step}}};
            sum =
                ir_binary(c->graph, OP_ADD, sum,
                          ir_padded_view(c->graph, random_input(c, dtypes[i], SHAPE(3, 25)), shape,
                                         index, scalar_cast((Scalar){.real = 2}, F64, dtypes[i])));
        }
        add_output(c, sum);
        add_output(c, flipped(c, sum, 1));
        check(c, device);
    }

    Case *c = case_start("transposing map");
    Shape shape = SHAPE(2, 67, 130);
    add_output(c, ir_binary(c->graph, OP_SUB, input_in_order(c, F32, shape, AXES(0, 2, 1)),
                            random_input(c, F32, shape)));
    check(c, device);

    c = case_start("reshape of a transpose, plus positions");
    Node *x = ir_reshape(c->graph, input_in_order(c, F32, SHAPE(6, 35), AXES(1, 0)), SHAPE(10, 21));
    add_output(c,
               build_along(c->graph, OP_ADD, x, ir_cast(c->graph, ir_iota(c->graph, 21), F32), 1));
    check(c, device);

    c = case_start("update in place");
    x = random_input(c, F32, SHAPE(9, 21));
    add_update(c, x, ir_unary(c->graph, OP_EXP, x));
    check(c, device);
}

typedef struct Reduction {
    Shape shape;
    Axes axes;
} Reduction;

static void check_reduction(const Device *device, Reducer reducer, DType dtype,
                            Reduction reduction) {
    Case *c = case_start("%s of %s, %d axes from %d of %lld elements", reducer_name(reducer),
                         dtype_name(dtype), reduction.axes.count, reduction.axes.axis[0],
                         (long long)shape_elements(&reduction.shape));
    Node *x = random_input(c, dtype, reduction.shape);
    if (reducer == REDUCE_PRODUCT && dtype_is_float(dtype))
        fill_uniform(c, x, 0.98, 1.02);
    if (reducer == REDUCE_MOMENTS)
        fill_uniform(c, x, 9999, 10001);
    if (dtype == BOOL) {
        fill_uniform(c, x, reducer == REDUCE_MIN, reducer == REDUCE_MIN);
        set_element(c, x, node_elements(x) - 1, reducer != REDUCE_MIN);
    }
    add_results(c, build_reduce(c->graph, reducer, x, reduction.axes));
    check(c, device);
}

static void check_hard_reductions(const Device *device) {
    for (int axis = 0; axis < 2; axis++) {
        Case *c = case_start("NaN and Inf in reductions along %d", axis);
        Node *x = random_input(c, F32, SHAPE(70, 70));
        set_element(c, x, 0, INFINITY);
        set_element(c, x, 5 * 70 + 69, NAN);
        set_element(c, x, 69 * 70 + 7, -INFINITY);
        static const Reducer reducers[] = {REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_ARGMAX};
        for (int i = 0; i < COUNT_OF(reducers); i++)
            add_results(c, build_reduce(c->graph, reducers[i], x, AXES(axis)));
        check(c, device);

        /* Adding these one by one in float32 is wrong in the third digit. */
        c = case_start("long sums of one value along %d", axis);
        x = random_input(c, F32, axis ? SHAPE(1, 400000) : SHAPE(100000, 8));
        fill_uniform(c, x, 0.1, 0.1);
        c->tolerance = 2e-6;
        add_output(c, build_reduce(c->graph, REDUCE_SUM, x, AXES(axis)));
        check(c, device);
    }
    Case *c = case_start("moments that start with an outlier");
    Node *x = random_input(c, F32, SHAPE(2, 50000));
    set_element(c, x, 0, 1e5);
    add_results(c, ir_reduce(c->graph, REDUCE_MOMENTS, x, 1));
    check(c, device);

    c = case_start("padded pools");
    x = random_input(c, F32, SHAPE(2, 3, 11, 39));
    const WindowOptions halving = {.stride = {2, 2}, .padding = {1, 1}};
    add_output(c, build_pool(c->graph, REDUCE_MAX, x, 3, 3, halving));
    add_output(c, build_pool(c->graph, REDUCE_SUM, x, 2, 3, (WindowOptions){.padding = {0, 1}}));
    check(c, device);

    for (int channels_last = 0; channels_last < 2; channels_last++) {
        c = case_start("pools of every reach, channels last: %d", channels_last);
        const Shape image = SHAPE(2, 19, 7, channels_last ? 45 : 601);
        const Axes order = channels_last ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3);
        x = strided_input(c, F32, image, permuted_layout(image, order));
        set_element(c, x, 50, NAN);
        set_element(c, x, 4321, -INFINITY);
        const WindowOptions wide = {.stride = {1, 5}, .padding = {1, 18}, .dilation = {1, 9}};
        add_output(c, build_pool(c->graph, REDUCE_MIN, x, 2, 5, wide));
        add_output(c,
                   build_pool(c->graph, REDUCE_MAX, ir_unary(c->graph, OP_EXP, x), 3, 3, halving));
        add_output(c,
                   build_pool(c->graph, REDUCE_SUM, x, 3, 4, (WindowOptions){.padding = {1, 2}}));
        check(c, device);
    }

    c = case_start("reduce whose prologue is not zero in dead lanes");
    x = ir_unary(c->graph, OP_EXP, spaced_input(c, F32, SHAPE(19, 101), 2));
    add_output(c, ir_unary(c->graph, OP_LOG, ir_reduce(c->graph, REDUCE_SUM, x, 1)));
    check(c, device);
}

void check_reductions(const Device *device) {
    const Reduction reductions[] = {
        {SHAPE(37, 300), AXES(1)},
        {SHAPE(300, 37), AXES(0)},
        {SHAPE(3, 70001), AXES(1)},
        {SHAPE(9001, 35), AXES(0)},
        {SHAPE(5, 3, 7, 9), AXES(0, 2, 3)},
        {SHAPE(700, 64), AXES(1)},
        {SHAPE(3, 5, 1100), AXES(1)},
        {SHAPE(100, 3), AXES(1)},
        {SHAPE(1), AXES(0)},
    };
    for (Reducer reducer = 0; reducer < REDUCER_COUNT; reducer++) {
        const bool common = reducer == REDUCE_SUM || reducer == REDUCE_MOMENTS;
        const int count = common ? COUNT_OF(reductions) : reducer == REDUCE_ARGMAX ? 5 : 2;
        for (int i = 0; i < count; i++)
            check_reduction(device, reducer, F32, reductions[i]);
    }
    for (int i = 0; i < 2; i++) {
        check_reduction(device, i ? REDUCE_MIN : REDUCE_MAX, BOOL, reductions[i]);
        check_reduction(device, i ? REDUCE_SUM : REDUCE_ARGMIN, I64, reductions[i + 2]);
        check_reduction(device, i ? REDUCE_SUM : REDUCE_MOMENTS, F64, reductions[i]);
    }
    check_hard_reductions(device);
}

static void check_as_passes(Case *c, const Device *device) {
    const Executable *executable = check(c, device);
    EXPECT(executable->step_count == 1 && uses_variant(executable, "passes"));
}

/* Rows 0 to 4 of an input with one reduced axis get -inf everywhere, -inf nearly everywhere, NaN,
 * +inf, and values whose exponentials overflow. */
static void plant_hard_rows(Case *c, const Node *x, int axis) {
    const int64_t length = x->shape.dim[axis], step = row_major(&x->shape).step[axis];
    int64_t start[5];
    for (int row = 0; row < COUNT_OF(start); row++)
        start[row] = row / step * step * length + row % step;
    for (int64_t i = 0; i < length; i++) {
        set_element(c, x, start[0] + i * step, -INFINITY);
        set_element(c, x, start[1] + i * step, i == length - 1 ? -300 : -INFINITY);
        set_element(c, x, start[4] + i * step, (double)(1000 + i % 7));
    }
    set_element(c, x, start[2] + (length - 1) * step, NAN);
    set_element(c, x, start[3] + length / 2 * step, INFINITY);
}

static void check_row_shapes(const Device *device) {
    const Reduction rows[] = {
        {SHAPE(70, 3), AXES(1)},    {SHAPE(37, 64), AXES(1)},     {SHAPE(9, 301), AXES(1)},
        {SHAPE(6, 9004), AXES(1)},  {SHAPE(2, 5, 1100), AXES(1)}, {SHAPE(3, 67, 37), AXES(1)},
        {SHAPE(300, 136), AXES(0)},
    };
    for (int i = 0; i < COUNT_OF(rows); i++) {
        for (int softmax = 0; softmax < 2; softmax++) {
            Case *c = case_start("%s of rows %d", softmax ? "softmax" : "standard scores", i);
            Node *x = random_input(c, F32, rows[i].shape);
            plant_hard_rows(c, x, rows[i].axes.axis[0]);
            c->tolerance = softmax ? 1e-5 : 0;
            add_output(c,
                       (softmax ? build_softmax : build_standardised)(c->graph, x, rows[i].axes));
            check_as_passes(c, device);
        }
    }
    for (int axis = 0; axis < 2; axis++) {
        Case *c = case_start("large values over their variance along %d", axis);
        const Shape shape = axis ? SHAPE(8, 5000) : SHAPE(700, 48);
        Node *x = random_input(c, F32, shape);
        fill_uniform(c, x, 9999, 10001);
        Node *moments = build_reduce(c->graph, REDUCE_MOMENTS, x, AXES(axis));
        add_results(c, moments);
        add_output(c, ir_binary(c->graph, OP_DIV, x,
                                build_spread_back(c->graph, ir_result(c->graph, moments, 1), shape,
                                                  AXES(axis))));
        check_as_passes(c, device);

        c = case_start("exp_sum in one pass along %d", axis);
        x = random_input(c, F32, axis ? SHAPE(5, 70001) : SHAPE(9001, 35));
        plant_hard_rows(c, x, axis);
        add_results(c, build_reduce(c->graph, REDUCE_EXP_SUM, x, AXES(axis)));
        check(c, device);
    }
}

static void check_chains(const Device *device) {
    Case *c = case_start("group norm in half precision, with weights");
    Graph *g = c->graph;
    const Shape image = SHAPE(3, 6, 5, 21);
    Node *x = ir_cast(g, random_input(c, F16, image), F32);
    x = ir_reshape(g, build_standardised(g, ir_reshape(g, x, SHAPE(3, 2, 3, 5, 21)), AXES(2, 3, 4)),
                   image);
    add_output(c, ir_cast(g, build_along(g, OP_MUL, x, random_input(c, F32, SHAPE(6)), 1), F16));
    check_as_passes(c, device);

    c = case_start("norm of each channel, stored channels-last and flipped");
    g = c->graph;
    x = flipped(c, build_standardised(g, random_input(c, F32, image), AXES(0, 2, 3)), 3);
    add_strided_output(c, x, permuted_layout(image, AXES(0, 2, 3, 1)));
    check_as_passes(c, device);

    for (int axis = 0; axis < 2; axis++) {
        c = case_start("norm of a sum, its softmax, and a weighted sum of that, along %d", axis);
        g = c->graph;
        const Shape shape = SHAPE(70, 90);
        Node *weight = random_input(c, F32, shape);
        x = ir_binary(g, OP_ADD, random_input(c, F32, shape), weight);
        x = build_softmax(g, build_standardised(g, x, AXES(axis)), AXES(axis));
        add_output(c, build_reduce(g, REDUCE_SUM, ir_binary(g, OP_MUL, x, weight), AXES(axis)));
        check_as_passes(c, device);

        c = case_start("scaled to the range of a row, unless that is small, along %d", axis);
        g = c->graph;
        x = random_input(c, F32, shape);
        Node *least = build_reduce(g, REDUCE_MIN, x, AXES(axis));
        Node *range = ir_binary(g, OP_SUB, build_reduce(g, REDUCE_MAX, x, AXES(axis)), least);
        Node *narrow = build_with_number(g, OP_LT, ir_unary(g, OP_LOG, range), 0.67);
        Node *scaled = ir_binary(g, OP_DIV, x, build_spread_back(g, range, shape, AXES(axis)));
        add_output(
            c, ir_ternary(g, OP_WHERE, build_spread_back(g, narrow, shape, AXES(axis)), x, scaled));
        check_as_passes(c, device);
    }

    for (int wanted = 0; wanted < 2; wanted++) {
        c = case_start("norm of a costly map, which the caller wants: %d", wanted);
        g = c->graph;
        x = ir_unary(g, OP_TANH, ir_unary(g, OP_MISH, random_input(c, F32, image)));
        if (wanted)
            add_output(c, x);
        add_output(c, build_standardised(g, x, wanted ? AXES(2, 3) : AXES(1)));
        check_as_passes(c, device);
        EXPECT(!has_note(c, "declined"));
    }

    c = case_start("normalised over a few channels");
    g = c->graph;
    x = random_input(c, F32, image);
    Node *energy = build_reduce(g, REDUCE_SUM, ir_binary(g, OP_MUL, x, x), AXES(1));
    add_output(c, ir_binary(g, OP_MUL, x,
                            build_spread_back(g, ir_unary(g, OP_RSQRT, energy), image, AXES(1))));
    check_as_passes(c, device);
}

void check_passes(const Device *device) {
    check_row_shapes(device);
    check_chains(device);

    Case *c = case_start("softmax of one very long row");
    add_output(c, build_softmax(c->graph, random_input(c, F32, SHAPE(1, 1100000)), AXES(1)));
    EXPECT(!uses_variant(check(c, device), "passes") &&
           has_note(c, "stay apart: the rows are too"));
}

static void check_scan(const Device *device, Reducer reducer, DType dtype, Shape shape, int axis,
                       bool reverse) {
    Case *c =
        case_start("%s scan of %s, %lld along axis %d%s", reducer_name(reducer), dtype_name(dtype),
                   (long long)shape.dim[axis], axis, reverse ? ", reversed" : "");
    Node *x = random_input(c, dtype, shape);
    if (reducer == REDUCE_PRODUCT)
        fill_uniform(c, x, 0.98, 1.02);
    add_output(c, build_scan(c->graph, reducer, x, axis, reverse));
    check(c, device);
}

void check_scans(const Device *device) {
    static const int64_t sizes[][2] = {{3, 2}, {5, 32}, {3, 37}, {40, 4099}, {1, 600001}};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        for (int reverse = 0; reverse < 2; reverse++)
            check_scan(device, REDUCE_SUM, F32, SHAPE(sizes[i][0], sizes[i][1]), 1, reverse);
    check_scan(device, REDUCE_SUM, F32, SHAPE(3, 50, 37), 1, true);
    check_scan(device, REDUCE_SUM, F32, SHAPE(70, 2100), 0, false);
    check_scan(device, REDUCE_SUM, I64, SHAPE(600001), 0, true);
    for (int axis = 0; axis < 2; axis++) {
        check_scan(device, REDUCE_PRODUCT, F32, SHAPE(35, 70), axis, false);
        check_scan(device, axis ? REDUCE_MAX : REDUCE_MIN, F32, SHAPE(35, 70), axis, axis);
        check_scan(device, REDUCE_SUM, axis ? F64 : I64, SHAPE(35, 70), axis, !axis);
    }

    Case *c = case_start("scan with hooks, NaN and Inf");
    Node *x = random_input(c, F32, SHAPE(3, 100));
    set_element(c, x, 21, INFINITY);
    set_element(c, x, 140, NAN);
    Node *sums = ir_scan(c->graph, REDUCE_SUM, ir_unary(c->graph, OP_EXP, x), 1);
    add_output(c, ir_binary(c->graph, OP_MUL, sums, random_input(c, F32, x->shape)));
    check(c, device);
}

typedef struct MatmulCase {
    int64_t batch, m, n, k;
    bool a_transposed, b_transposed, with_tanh;
} MatmulCase;

static void check_matmul(const Device *device, DType dtype, MatmulCase p) {
    Case *c = case_start("%s product %lld x [%lld, %lld, %lld], transposed %d %d",
                         dtype_name(dtype), (long long)p.batch, (long long)p.m, (long long)p.n,
                         (long long)p.k, p.a_transposed, p.b_transposed);
    const Axes orders[] = {AXES(0, 1, 2), AXES(0, 2, 1)};
    Node *a = input_in_order(c, dtype, SHAPE(p.batch, p.m, p.k), orders[p.a_transposed]);
    Node *b = input_in_order(c, dtype, SHAPE(p.batch, p.k, p.n), orders[p.b_transposed]);
    const DType held = dtype_in_registers(dtype);
    Node *product =
        build_matmul(c->graph, ir_cast(c->graph, a, held), ir_cast(c->graph, b, held), false);
    product = build_along(c->graph, OP_ADD, product, random_input(c, held, SHAPE(p.n)), 2);
    if (p.with_tanh)
        product = ir_unary(c->graph, OP_TANH, product);
    add_output(c, ir_cast(c->graph, product, dtype));
    check(c, device);
}

void check_products(const Device *device) {
    static const MatmulCase cases[] = {
        {1, 1, 1, 1},
        {1, 2, 3, 5},
        {1, 24, 64, 16},
        {1, 128, 128, 32},
        {1, 131, 259, 33, false, false, true},
        {1, 37, 70, 45, true, false},
        {1, 37, 70, 45, false, true},
        {3, 50, 33, 17, true, true},
        {1, 29, 67, 1301},
        {1, 70, 40, 801, true, true, true},
        {1, 300, 5, 40},
        {1, 1, 130, 70},
        {1, 1, 130, 70, false, true},
        {1, 130, 1, 64},
        {2, 7, 1100, 99, true, false, true},
        {2, 7, 301, 99, false, true},
        {1, 8, 128, 256, true, true},
        {1, 1, 1, 70001},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        check_matmul(device, F32, cases[i]);
    static const DType others[] = {F16, BF16, F64, I64};
    for (int i = 0; i < COUNT_OF(others); i++)
        check_matmul(device, others[i], (MatmulCase){2, 19, 35, 21, false, i % 2});

    /* 1 / x is infinite where a dead lane holds zero. */
    for (int64_t m = 3; m < 40; m += 30) {
        Case *c =
            case_start("product of %lld rows with prologues, stored transposed", (long long)m);
        Node *a = random_input(c, F32, SHAPE(m, 45)), *b = random_input(c, F32, SHAPE(50, 45));
        fill_uniform(c, a, 1, 2);
        fill_uniform(c, b, 1, 2);
        Node *product = build_linear(c->graph, ir_unary(c->graph, OP_RSQRT, a),
                                     ir_unary(c->graph, OP_RSQRT, b), NULL);
        add_strided_output(c, product, permuted_layout(product->shape, AXES(1, 0)));
        check(c, device);
    }

    Case *c = case_start("product in TF32");
    add_output(c, build_matmul(c->graph, random_input(c, F32, SHAPE(70, 40)),
                               random_input(c, F32, SHAPE(40, 130)), true));
    check(c, device);

    for (int unsafe = 0; unsafe < 2; unsafe++) {
        c = case_start("guarded product, unsafe %d", unsafe);
        Node *products[2];
        for (int i = 0; i < 2; i++)
            products[i] = build_matmul(c->graph, random_input(c, F32, SHAPE(20, 9 + i)),
                                       random_input(c, F32, SHAPE(9 + i, 37)), false);
        Node *flag = random_input(c, BOOL, (Shape){0});
        set_element(c, flag, 0, unsafe);
        add_output(c, ir_guard_contract(c->graph, products[0], products[1]->args[CONTRACT_A],
                                        products[1]->args[CONTRACT_B], flag));
        check(c, device);
    }
}

typedef struct ConvolutionCase {
    Shape image, filter;
    WindowOptions options;
    bool channels_last, with_mish, non_finite;
} ConvolutionCase;

static void check_convolution(const Device *device, int number, ConvolutionCase p) {
    Case *c = case_start("convolution %d", number);
    const Axes order = p.channels_last ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3);
    Node *image = input_in_order(c, F32, p.image, order);
    Node *filter = input_in_order(c, F32, p.filter, order);
    if (p.non_finite) {
        static const double values[] = {INFINITY, -INFINITY, NAN};
        for (int i = 0; i < 6; i++)
            set_element(c, image, random_integer(c, 0, node_elements(image) - 1), values[i % 3]);
        set_element(c, filter, 4, INFINITY);
    }
    Node *y = build_convolution(c->graph, image, filter, p.options);
    y = build_along(c->graph, OP_ADD, y, random_input(c, F32, SHAPE(p.filter.dim[0])), 1);
    if (p.with_mish)
        y = ir_unary(c->graph, OP_MISH, y);
    add_strided_output(c, y, permuted_layout(y->shape, order));
    check(c, device);
}

void check_convolutions(const Device *device) {
    const WindowOptions same = {.padding = {1, 1}};
    const ConvolutionCase cases[] = {
        {SHAPE(1, 16, 10, 66), SHAPE(24, 16, 3, 3), .with_mish = true},
        {SHAPE(2, 17, 9, 37), SHAPE(19, 17, 3, 3), same},
        {SHAPE(5, 32, 7, 7), SHAPE(20, 32, 3, 3), same},
        {SHAPE(1, 140, 14, 14), SHAPE(17, 140, 3, 3), same},
        {SHAPE(2, 16, 11, 23), SHAPE(16, 16, 3, 3), .non_finite = true},
        {SHAPE(2, 30, 9, 12), SHAPE(45, 30, 3, 3), same, .channels_last = true},
        {SHAPE(2, 32, 13, 12), SHAPE(47, 32, 3, 3), .channels_last = true, .non_finite = true},
        {SHAPE(2, 3, 21, 45), SHAPE(20, 3, 7, 7), {.stride = {2, 2}, .padding = {3, 3}}},
        {SHAPE(3, 5, 12, 19), SHAPE(14, 5, 3, 2), {.dilation = {2, 3}, .padding = {2, 0}}},
        {SHAPE(3, 33, 5, 7), SHAPE(70, 33, 1, 1), .with_mish = true},
        {SHAPE(2, 6, 1, 100), SHAPE(18, 6, 1, 5), {.padding = {0, 2}}},
        {SHAPE(2, 8, 6, 40), SHAPE(3, 8, 3, 3), same},
        {SHAPE(2, 12, 8, 9), SHAPE(30, 4, 3, 3), {.groups = 3}},
        {SHAPE(2, 5, 9, 35), SHAPE(5, 1, 3, 3), {.padding = {1, 1}, .groups = 5}},
        {SHAPE(2, 40, 7, 9),
         SHAPE(40, 1, 3, 5),
         {.stride = {2, 1}, .padding = {1, 2}, .groups = 40},
         .channels_last = true},
        {SHAPE(2, 40, 9, 12),
         SHAPE(40, 1, 3, 3),
         {.stride = {2, 2}, .padding = {1, 1}, .groups = 40},
         .channels_last = true,
         .non_finite = true},
        {SHAPE(1, 20, 9, 11),
         SHAPE(40, 20, 3, 3),
         {.stride = {2, 2}, .padding = {1, 1}},
         .channels_last = true},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        check_convolution(device, i, cases[i]);
}

static void check_loop(const Device *device, CellKind kind, Shape shape, bool k_major) {
    Case *c = case_start("loop with cell %d over [%lld, %lld, %lld]", kind, (long long)shape.dim[0],
                         (long long)shape.dim[1], (long long)shape.dim[2]);
    add_results(c, build_loop(c, kind, shape, k_major));
    check(c, device);
}

void check_loops(const Device *device) {
    for (CellKind kind = 0; kind < CELL_KIND_COUNT; kind++)
        check_loop(device, kind, SHAPE(5, 3, 37), kind % 2);
    check_loop(device, CELL_VANILLA, SHAPE(1, 1, 1), false);
    check_loop(device, CELL_VANILLA, SHAPE(6, 8, 256), false);
    check_loop(device, CELL_LSTM, SHAPE(4, 29, 64), false);
    check_loop(device, CELL_STAGED_GRU, SHAPE(5, 1, 300), false);
    check_loop(device, CELL_LSTM, SHAPE(3, 2, 260), true);
}

/* Rows of `table`, by a vector of indices. */
static Node *looked_up(Case *c, Node *table, Node *rows) {
    const Shape shape = SHAPE(rows->shape.dim[0], table->shape.dim[1]);
    const Shape choices = SHAPE(shape.dim[0], shape.dim[1], table->shape.dim[0]);
    rows = ir_spread(c->graph, rows, shape, AXES(0));
    return ir_gather(c->graph, ir_spread(c->graph, table, choices, AXES(2, 1)), &rows, 1);
}

/* Indices run from -9 to 9, so many are out of range. */
void check_gathers(const Device *device) {
    Case *c = case_start("rows in a map, a reduce, a scan and both ends of a product");
    Graph *g = c->graph;
    Node *rows = random_input(c, I64, SHAPE(70));
    set_element(c, rows, 3, 0x1p62);
    Node *x = looked_up(c, random_input(c, F32, SHAPE(7, 68)), rows);
    add_output(c, ir_unary(g, OP_NEG, x));
    add_output(c, build_reduce(g, REDUCE_SUM, x, AXES(0)));
    add_output(c, ir_scan(g, REDUCE_SUM, x, 1));
    Node *product = build_matmul(g, x, random_input(c, F32, SHAPE(68, 68)), false);
    add_output(c, ir_binary(g, OP_ADD, product, x));
    check(c, device);

    c = case_start("two computed indices for each element, into padding and a reshape");
    g = c->graph;
    const Shape shape = SHAPE(3, 41);
    Node *table = ir_reshape(g, input_in_order(c, F16, SHAPE(4, 6), AXES(1, 0)), SHAPE(3, 8));
    const Affine shifted[] = {{-1, {0, 0, 1, 0}}, {-1, {0, 0, 0, 1}}};
    Node *first = ir_cast(g, random_input(c, I32, shape), I64);
    Node *indices[] = {first, ir_binary(g, OP_SUB, random_input(c, I64, shape), first)};
    table = ir_padded_view(g, table, SHAPE(3, 41, 5, 10), shifted, (Scalar){.real = 2});
    add_output(c, ir_gather(g, table, indices, 2));
    check(c, device);

    c = case_start("indices that are gathered, in a part of a concat");
    g = c->graph;
    rows = looked_up(c, random_input(c, I64, SHAPE(9, 1)), ir_iota(g, 21));
    x = looked_up(c, random_input(c, BOOL, SHAPE(8, 19)), ir_reshape(g, rows, SHAPE(21)));
    add_output(c, ir_concat(g, (Node *[]){random_input(c, BOOL, SHAPE(21, 5)), x}, 2, 1));
    check(c, device);

    c = case_start("an input that is updated from its own rows");
    x = random_input(c, F32, SHAPE(9, 20));
    add_update(c, x, looked_up(c, x, random_input(c, I64, SHAPE(9))));
    check(c, device);
}

typedef struct Trial {
    Case *c;
    const Device *device;
    const Executable *executable;
} Trial;

static void run_trial(void *context) {
    const Trial *trial = context;
    outcome_on_device(trial->c, trial->device, trial->executable);
}

void check_alarms(const Device *device, balun_status status) {
    Case *c = case_start("a check that dead lanes, which hold 0, would fail");
    Node *x = random_input(c, F32, SHAPE(37));
    fill_uniform(c, x, 1, 2);
    add_output(c, ir_unary(c->graph, OP_NEG, x));
    PUSH(c->arena, c->graph->checks,
         (Check){build_with_number(c->graph, OP_LT, x, 1), "an index is out of range"});
    Trial trial = {c, device, check_on_device(c, device, NULL)};
    set_element(c, x, 36, 0);
    EXPECT(attempt(run_trial, &trial) == status);
    EXPECT(strstr(balun_error_message(), "an index is out of range"));
}

void check_large_outputs(const Device *device) {
    const Shape shape = SHAPE(1030, 4112);
    Case *c = case_start("large map");
    Node *column = ir_spread(c->graph, random_input(c, F32, SHAPE(shape.dim[0])), shape, AXES(0));
    Node *x = build_along(c->graph, OP_ADD, column, random_input(c, F32, SHAPE(shape.dim[1])), 1);
    add_output(c, x);
    check(c, device);
    /* Only some of these rows are aligned. */
    check_scan(device, REDUCE_SUM, F32, SHAPE(1030, 4100), 1, true);
    check_matmul(device, F32, (MatmulCase){1, 1030, 4096, 2});
    check_matmul(device, F32, (MatmulCase){1, 1030, 1101, 2});
}
