/* Shared cases: products, convolutions and loops. */
#include "template_cases.h"

#include "builders.h"

#include <math.h>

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
    check_case(c, device);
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
        check_case(c, device);
    }

    Case *c = case_start("product in TF32");
    add_output(c, build_matmul(c->graph, random_input(c, F32, SHAPE(70, 40)),
                               random_input(c, F32, SHAPE(40, 130)), true));
    check_case(c, device);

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
        check_case(c, device);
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
    check_case(c, device);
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

/* Axes that a reshape has split apart move along one axis of the source, as windows do. */
void check_false_windows(const Device *device) {
    const Shape image = SHAPE(2, 4, 6, 20);
    Case *c = case_start("a convolution with one tap, of rows that are seen as images");
    Node *x = ir_reshape(c->graph, random_input(c, F32, SHAPE(2, 480)), image);
    add_output(c, build_convolution(c->graph, x, random_input(c, F32, SHAPE(3, 4, 1, 1)),
                                    (WindowOptions){0}));
    check_case(c, device);

    c = case_start("the gradient of its filters");
    const Shape products = SHAPE(3, 4, 2, 6, 20);
    x = ir_reshape(c->graph, random_input(c, F32, SHAPE(2, 480)), image);
    Node *slopes = random_input(c, F32, SHAPE(2, 3, 6, 20));
    add_output(c, ir_contract(c->graph, ir_spread(c->graph, slopes, products, AXES(2, 0, 3, 4)),
                              ir_spread(c->graph, x, products, AXES(2, 1, 3, 4)), 3, false));
    check_case(c, device);

    c = case_start("rows that are stored, of a scan that is not");
    x = ir_reshape(c->graph, ir_scan(c->graph, REDUCE_SUM, random_input(c, F32, SHAPE(120)), 0),
                   SHAPE(60, 2));
    add_output(c, x);
    Node *vector = ir_broadcast(c->graph, random_input(c, F32, SHAPE(2)), x->shape);
    add_output(c, ir_contract(c->graph, x, vector, 1, false));
    check_case(c, device);
}

static void check_loop(const Device *device, CellKind kind, Shape shape, bool k_major) {
    Case *c = case_start("loop with cell %d over [%lld, %lld, %lld]", kind, (long long)shape.dim[0],
                         (long long)shape.dim[1], (long long)shape.dim[2]);
    add_results(c, build_loop(c, kind, shape, k_major));
    check_case(c, device);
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

void check_large_products(const Device *device) {
    check_matmul(device, F32, (MatmulCase){1, 1030, 4096, 2});
    check_matmul(device, F32, (MatmulCase){1, 1030, 1101, 2});
}
