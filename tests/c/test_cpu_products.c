/* The forms of a matrix product that only the CPU has. */
#include "builders.h"
#include "cpu/cpu.h"
#include "cpu/target.h"
#include "cpu/threads.h"

#include <math.h>
#include <string.h>

static const Device cpu = {cpu_backend};

typedef struct Form {
    int64_t batch, m, n, k;
    const char *variant;
    bool a_transposed, b_transposed, prologue, frozen, bf16, sizes_vary;
} Form;

static Node *operand(Case *c, Form form, Shape shape, bool transposed, bool frozen) {
    Layout layout = permuted_layout(shape, transposed ? AXES(0, 2, 1) : AXES(0, 1, 2));
    layout.frozen = frozen;
    Node *x = strided_input(c, form.bf16 ? BF16 : F32, shape, layout);
    set_element(c, x, node_elements(x) - 1, INFINITY); /* It must not meet an edge's zeros. */
    return ir_cast(c->graph, x, F32);
}

static double *elements_of(Case *c, const Tensor *tensor) {
    const int64_t count = shape_elements(&tensor->shape);
    double *elements = NEW_ARRAY(c->arena, double, count);
    for (int64_t i = 0; i < count; i++)
        elements[i] = tensor_element(tensor, i);
    return elements;
}

/* The interpreter is too slow for products of several blocks. */
static Outcome expected_outcome(Case *c, Form form) {
    const Outcome outcome = outcome_before_run(c);
    const double *a = elements_of(c, &c->inputs.items[0]), *b = elements_of(c, &c->inputs.items[1]);
    const double *bias = elements_of(c, &c->inputs.items[2]);
    double *sums = NEW_ARRAY(c->arena, double, form.n);
    float *result = (float *)outcome.tensors[0].data;
    for (int64_t row = 0; row < form.batch * form.m; row++) {
        memcpy(sums, bias, (size_t)form.n * sizeof *sums);
        for (int64_t k = 0; k < form.k; k++) {
            const double x = form.prologue ? fabs(a[row * form.k + k]) : a[row * form.k + k];
            const double *b_row = &b[(row / form.m * form.k + k) * form.n];
            for (int64_t column = 0; column < form.n; column++)
                sums[column] += x * b_row[column];
        }
        for (int64_t column = 0; column < form.n; column++)
            *result++ = (float)sums[column];
    }
    return outcome;
}

static void check_form(const void *row, Session *session) {
    const Form form = *(const Form *)row;
    Case *c = case_start("%lld x [%lld, %lld, %lld]", (long long)form.batch, (long long)form.m,
                         (long long)form.n, (long long)form.k);
    Graph *g = c->graph;
    g->sizes_vary = form.sizes_vary;
    Node *a = operand(c, form, SHAPE(form.batch, form.m, form.k), form.a_transposed, false);
    Node *b = operand(c, form, SHAPE(form.batch, form.k, form.n), form.b_transposed, form.frozen);
    Node *product = build_matmul(g, form.prologue ? ir_unary(g, OP_ABS, a) : a, b, false);
    add_output(c, build_along(g, OP_ADD, product, random_input(c, F32, SHAPE(form.n)), 2));

    c->session = session;
    const Executable *executable = compile_for_device(c, &cpu);
    EXPECT(executable->step_count == 1);
    EXPECT(!form.variant || uses_variant(executable, form.variant));
    const Outcome actual = outcome_on_device(c, &cpu, executable);
    const Outcome expected = expected_outcome(c, form);
    expect_same_outcome(c, &actual, &expected);
}

#define CHECK_FORMS(...) CHECK_IN_ONE_SESSION(check_form, ((Form[]){__VA_ARGS__}))

static void test_blocks(void) {
    CHECK_FORMS({1, 16, 101, 4500, "turned", .b_transposed = true},
                {2, 31, 200, 300, "turned", .b_transposed = true},
                {1, 13, 19, 9001, "split", .a_transposed = true},
                {1, 16, 31, 9001, "turned, split", .b_transposed = true},
                {1, 11, 530, 150, "packed", .prologue = true},
                {1, 1103, 17, 40, "packed", .prologue = true});
}

/* With 16 registers, five vectors of columns leave room for only two rows. */
static void test_last_row_of_a_low_tile(void) {
    CHECK_FORMS({1, 515, 5LL * host_target().isa->lanes, 24, "packed"});
}

static void test_frozen_weights(void) {
    CHECK_FORMS({1, 1, 150, 70, "packed", .b_transposed = true, .frozen = true},
                {2, 9, 150, 2100, "packed", .frozen = true},
                {1, 700, 700, 400, "packed", .prologue = true, .frozen = true});
}

static void test_bfloat16(void) {
    const char *variant = host_target().isa->bf16_pairs ? "bfloat16 pairs" : "packed";
    CHECK_FORMS({1, 37, 150, 70, variant, .b_transposed = true, .bf16 = true},
                {2, 37, 70, 45, variant, .bf16 = true},
                {1, 20, 35, 2101, variant, true, true, .bf16 = true},
                {1, 9, 70, 66, variant, .frozen = true, .bf16 = true});
}

/* One binary for few rows and one for many; with frozen weights, one that packs and one for all. */
static void test_varying_rows(void) {
    static const int64_t rows[] = {9, 2, 5, 8, 12, 13, 47, 64, 65, 530};
    for (int frozen = 0; frozen < 2; frozen++) {
        Form forms[COUNT_OF(rows)];
        for (int i = 0; i < COUNT_OF(rows); i++)
            forms[i] = (Form){
                1, rows[i], 83, 40, .b_transposed = true, .frozen = frozen, .sizes_vary = true};
        EXPECT(CHECK_IN_ONE_SESSION(check_form, forms) == 2);
    }
}

/* The first shape's binary has its sizes built in, and the second's serves all the rest. */
static void test_varying_everything(void) {
    static const int64_t sizes[][4] = {{2, 20, 70, 33},  {3, 31, 100, 50}, {5, 9, 17, 16},
                                       {2, 64, 64, 64},  {2, 12, 300, 70}, {2, 13, 40, 4200},
                                       {4, 100, 33, 100}};
    Form forms[COUNT_OF(sizes)];
    for (int i = 0; i < COUNT_OF(sizes); i++)
        forms[i] = (Form){sizes[i][0], sizes[i][1], sizes[i][2], sizes[i][3], .sizes_vary = true};
    EXPECT(CHECK_IN_ONE_SESSION(check_form, forms) <= 3);
}

/* Binaries that serve any sizes make it cheap to try many ways of cutting the work. */
static void test_random_sizes(void) {
    static const Form kinds[] = {{.b_transposed = true},
                                 {.prologue = true, .frozen = true},
                                 {.a_transposed = true, .bf16 = true}};
    enum { TRIALS = 30, MOST_PRODUCTS = 100 << 20, MOST_ELEMENTS = 1 << 20 };
    for (int kind = 0; kind < COUNT_OF(kinds); kind++) {
        Case *c = case_start("sizes for kind %d", kind);
        Form forms[TRIALS];
        for (Form *form = forms; form < forms + TRIALS;) {
            *form = kinds[kind];
            form->sizes_vary = true;
            form->batch = 2;
            form->m = (int64_t)exp2(random_real(c, 3.5, 11));
            form->n = (int64_t)exp2(random_real(c, 3.5, 11));
            form->k = (int64_t)exp2(random_real(c, 3, 13));
            form += form->m * form->n * form->k < MOST_PRODUCTS &&
                    (form->m + form->n) * form->k + form->m * form->n < MOST_ELEMENTS;
        }
        CHECK_IN_ONE_SESSION(check_form, forms);
    }
}

int main(int argc, char **argv) {
    threads_set_count(3);
    return RUN_TESTS(argc, argv, TEST(test_blocks), TEST(test_last_row_of_a_low_tile),
                     TEST(test_frozen_weights), TEST(test_bfloat16), TEST(test_varying_rows),
                     TEST(test_varying_everything), TEST(test_random_sizes));
}
