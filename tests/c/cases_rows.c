/* Shared cases: reductions, passes and scans. */
#include "template_cases.h"

#include "builders.h"

#include <math.h>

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
    check_case(c, device);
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
        check_case(c, device);

        /* Adding these one by one in float32 is wrong in the third digit. */
        c = case_start("long sums of one value along %d", axis);
        x = random_input(c, F32, axis ? SHAPE(1, 400000) : SHAPE(100000, 8));
        fill_uniform(c, x, 0.1, 0.1);
        c->tolerance = 2e-6;
        add_output(c, build_reduce(c->graph, REDUCE_SUM, x, AXES(axis)));
        check_case(c, device);
    }
    Case *c = case_start("moments that start with an outlier");
    Node *x = random_input(c, F32, SHAPE(2, 50000));
    set_element(c, x, 0, 1e5);
    add_results(c, ir_reduce(c->graph, REDUCE_MOMENTS, x, 1));
    check_case(c, device);

    c = case_start("padded pools");
    x = random_input(c, F32, SHAPE(2, 3, 11, 39));
    const WindowOptions halving = {.stride = {2, 2}, .padding = {1, 1}};
    add_output(c, build_pool(c->graph, REDUCE_MAX, x, 3, 3, halving));
    add_output(c, build_pool(c->graph, REDUCE_SUM, x, 2, 3, (WindowOptions){.padding = {0, 1}}));
    check_case(c, device);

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
        check_case(c, device);
    }

    c = case_start("reduce whose prologue is not zero in dead lanes");
    x = ir_unary(c->graph, OP_EXP, spaced_input(c, F32, SHAPE(19, 101), 2));
    add_output(c, ir_unary(c->graph, OP_LOG, ir_reduce(c->graph, REDUCE_SUM, x, 1)));
    check_case(c, device);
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
    const Executable *executable = check_case(c, device);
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
        Node *variance = build_result(c->graph, moments, 1);
        add_output(c, ir_binary(c->graph, OP_DIV, x,
                                build_spread_back(c->graph, variance, shape, AXES(axis))));
        check_as_passes(c, device);

        c = case_start("exp_sum in one pass along %d", axis);
        x = random_input(c, F32, axis ? SHAPE(5, 70001) : SHAPE(9001, 35));
        plant_hard_rows(c, x, axis);
        add_results(c, build_reduce(c->graph, REDUCE_EXP_SUM, x, AXES(axis)));
        check_case(c, device);
    }
}

/* Each row has its own scale, and every other one is far from zero for its spread. */
static void check_moments_at_every_scale(const Device *device) {
    static const double scales[] = {3e38, 1e30, 1e19, 1e17, 1, 1e-9, 1e-20, 1e-30, 1e-36};
    enum { ROWS = 2 * COUNT_OF(scales), LENGTH = 50 };
    for (int form = 0; form < 4; form++) {
        const int axis = form % 2;
        const bool in_passes = form / 2;
        Case *c = case_start("moments at every scale along %d, in passes: %d", axis, in_passes);
        Graph *g = c->graph;
        Node *x = random_input(c, F32, axis ? SHAPE(ROWS, LENGTH) : SHAPE(LENGTH, ROWS));
        Node *scale = random_input(c, F32, SHAPE(ROWS));
        for (int row = 0; row < ROWS; row++) {
            set_element(c, scale, row, scales[row / 2]);
            for (int i = 0; i < LENGTH; i++)
                set_element(c, x, axis ? row * LENGTH + i : i * ROWS + row,
                            scales[row / 2] * random_real(c, row % 2 ? 0.999 : -1, 1));
        }
        Node *moments = build_reduce(g, REDUCE_MOMENTS, x, AXES(axis));
        Node *deviation = ir_cast(g, ir_unary(g, OP_SQRT, ir_result(g, moments, 1)), F32);
        add_output(c, ir_binary(g, OP_DIV, ir_result(g, moments, 0), scale));
        add_output(c, ir_binary(g, OP_DIV, scale, deviation));
        if (in_passes)
            add_output(
                c, ir_binary(g, OP_DIV, x, build_spread_back(g, deviation, x->shape, AXES(axis))));
        EXPECT(uses_variant(check_case(c, device), in_passes ? "passes" : "reduce"));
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
    check_moments_at_every_scale(device);
    check_chains(device);

    Case *c = case_start("softmax of one very long row");
    add_output(c, build_softmax(c->graph, random_input(c, F32, SHAPE(1, 1100000)), AXES(1)));
    EXPECT(!uses_variant(check_case(c, device), "passes") &&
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
    check_case(c, device);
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
    check_case(c, device);
}

void check_large_scans(const Device *device) {
    /* Only some of these rows are aligned. */
    check_scan(device, REDUCE_SUM, F32, SHAPE(1030, 4100), 1, true);
}
