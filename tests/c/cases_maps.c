/* Shared cases: operations, maps, gathers and alarms. */
#include "template_cases.h"

#include "builders.h"

#include <math.h>
#include <string.h>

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
        check_case(c, device);
    }
    for (DType from = 0; from < DTYPE_COUNT; from++) {
        Case *c = case_start("casts from %s", dtype_name(from));
        Node *x = random_input(c, from, SHAPE(35));
        fill_uniform(c, x, 0, from == BOOL ? 1 : 100);
        for (DType to = 0; to < DTYPE_COUNT; to++)
            add_output(c, ir_cast(c->graph, x, to));
        check_case(c, device);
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
        check_case(c, device);
    }
    static const DType dtypes[] = {F32, F16, I64, U8};
    for (int i = 0; i < 3; i++) {
        Case *c = case_start("%s with one operand transposed", dtype_name(dtypes[i]));
        const Shape shape = SHAPE(2, 37, 5, 9);
        Node *x = strided_input(c, dtypes[i], shape, permuted_layout(shape, AXES(0, 2, 3, 1)));
        Node *sum = ir_binary(c->graph, OP_ADD, random_input(c, dtypes[i], shape), x);
        add_output(c, ir_binary(c->graph, OP_MUL, sum, x));
        check_case(c, device);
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
        check_case(c, device);
    }

    Case *c = case_start("transposing map");
    Shape shape = SHAPE(2, 67, 130);
    add_output(c, ir_binary(c->graph, OP_SUB, input_in_order(c, F32, shape, AXES(0, 2, 1)),
                            random_input(c, F32, shape)));
    check_case(c, device);

    c = case_start("reshape of a transpose, plus positions");
    Node *x = ir_reshape(c->graph, input_in_order(c, F32, SHAPE(6, 35), AXES(1, 0)), SHAPE(10, 21));
    add_output(c,
               build_along(c->graph, OP_ADD, x, ir_cast(c->graph, ir_iota(c->graph, 21), F32), 1));
    check_case(c, device);

    c = case_start("update in place");
    x = random_input(c, F32, SHAPE(9, 21));
    add_update(c, x, ir_unary(c->graph, OP_EXP, x));
    check_case(c, device);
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
    check_case(c, device);

    c = case_start("two computed indices for each element, into padding and a reshape");
    g = c->graph;
    const Shape shape = SHAPE(3, 41);
    Node *table = ir_reshape(g, input_in_order(c, F16, SHAPE(4, 6), AXES(1, 0)), SHAPE(3, 8));
    const Affine shifted[] = {{-1, {0, 0, 1, 0}}, {-1, {0, 0, 0, 1}}};
    Node *first = ir_cast(g, random_input(c, I32, shape), I64);
    Node *indices[] = {first, ir_binary(g, OP_SUB, random_input(c, I64, shape), first)};
    table = ir_padded_view(g, table, SHAPE(3, 41, 5, 10), shifted, (Scalar){.real = 2});
    add_output(c, ir_gather(g, table, indices, 2));
    check_case(c, device);

    c = case_start("indices that are gathered, in a part of a concat");
    g = c->graph;
    rows = looked_up(c, random_input(c, I64, SHAPE(9, 1)), ir_iota(g, 21));
    x = looked_up(c, random_input(c, BOOL, SHAPE(8, 19)), ir_reshape(g, rows, SHAPE(21)));
    add_output(c, ir_concat(g, (Node *[]){random_input(c, BOOL, SHAPE(21, 5)), x}, 2, 1));
    check_case(c, device);

    c = case_start("an input that is updated from its own rows");
    x = random_input(c, F32, SHAPE(9, 20));
    add_update(c, x, looked_up(c, x, random_input(c, I64, SHAPE(9))));
    check_case(c, device);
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

void check_large_maps(const Device *device) {
    const Shape shape = SHAPE(1030, 4112);
    Case *c = case_start("large map");
    Node *column = ir_spread(c->graph, random_input(c, F32, SHAPE(shape.dim[0])), shape, AXES(0));
    Node *x = build_along(c->graph, OP_ADD, column, random_input(c, F32, SHAPE(shape.dim[1])), 1);
    add_output(c, x);
    check_case(c, device);
}
