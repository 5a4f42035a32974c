/* The shared cases on the CPU. BALUN_CPU_TARGET picks the instruction set. */
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "ir/view.h"
#include "template_cases.h"

static const Device cpu = {cpu_backend};

static void test_operations(void) {
    check_operations(&cpu);
}

static void test_maps(void) {
    check_maps(&cpu);
    EXPECT_VARIANTS("map", "map, in tiles", "map, in squares");
}

static void test_gathers(void) {
    check_gathers(&cpu);
    EXPECT_VARIANTS("map");
}

/* Indices that rise slowly lie in one window. Some rise just too fast for it, or step outside. */
static void test_gathers_by_lane(void) {
    static const DType dtypes[] = {F32, BF16, F16};
    static const double slopes[] = {0, 0.5, 1, 1.07, 1.15, 3, -1};
    enum { ROWS = COUNT_OF(slopes), COLUMNS = 53, EXTENT = 56 };
    Case *c = case_start("gathers along the lanes");
    Node *indices = random_input(c, I64, SHAPE(ROWS, COLUMNS));
    for (int at = 0; at < ROWS * COLUMNS; at++) {
        const int row = at / COLUMNS;
        set_element(c, indices, at,
                    (int)(slopes[row] * (at % COLUMNS)) + (slopes[row] < 0) * EXTENT);
    }
    set_element(c, indices, 5, 0x1p32 + 3);
    set_element(c, indices, COLUMNS + 20, 1);
    set_element(c, indices, COLUMNS + 37, 30);
    for (int i = 0; i < COUNT_OF(dtypes); i++) {
        Node *x = random_input(c, dtypes[i], SHAPE(ROWS, EXTENT));
        Node *table = ir_spread(c->graph, x, SHAPE(ROWS, COLUMNS, EXTENT), AXES(0, 2));
        add_output(c, ir_gather(c->graph, table, &indices, 1));
        Node *tripled = ir_spread(c->graph, x, SHAPE(ROWS, EXTENT, 3), AXES(0, 1));
        add_output(c, ir_reshape(c->graph, tripled, SHAPE(ROWS, 3LL * EXTENT)));
    }
    check_on_device(c, &cpu, "map");
}

/* They are held in 32 bits, and must wrap as if in 64. */
static void test_narrow_integers(void) {
    static const DType dtypes[] = {U8, I16, I32};
    static const double edges[] = {0, 1, -1, 7, 31, 32, 64, 255, -32768, INT32_MAX, INT32_MIN};
    enum { EDGES = COUNT_OF(edges) };
    const Shape shape = SHAPE((int64_t)EDGES * EDGES);
    for (int i = 0; i < COUNT_OF(dtypes); i++) {
        Case *c = case_start("extremes of %s", dtype_name(dtypes[i]));
        Graph *g = c->graph;
        Node *a = random_input(c, dtypes[i], shape), *b = random_input(c, dtypes[i], shape);
        Node *real = random_input(c, F32, shape);
        for (int at = 0; at < EDGES * EDGES; at++) {
            set_element(c, a, at, edges[at / EDGES]);
            set_element(c, b, at, edges[at % EDGES]);
            set_element(c, real, at, 1.5 * edges[at / EDGES]);
        }
        Node *results[OP_COUNT + 1] = {ir_cast(g, real, dtypes[i])};
        int count = 1;
        for (Op op = OP_CAST + 1; op < OP_COUNT; op++)
            if (op_accepts(op, dtypes[i]) && op != OP_WHERE)
                results[count++] =
                    op_info(op)->arity == 1 ? ir_unary(g, op, a) : ir_binary(g, op, a, b);
        for (int j = 0; j < count; j++)
            results[j] = ir_cast(g, results[j], I64);
        for (int j = 0; j < count; j += 7)
            add_output(c, ir_concat(g, results + j, count - j < 7 ? count - j : 7, 0));
        add_output(c, ir_cast(g, ir_slice(g, a, 0, 1, EDGES * EDGES / 3, 3), F32));
        check_on_device(c, &cpu, "map");
    }
}

static void test_alarms(void) {
    check_alarms(&cpu, BALUN_OUT_OF_RANGE);
}

static void test_reductions(void) {
    check_reductions(&cpu);
    EXPECT_VARIANTS("reduce, along rows", "reduce, along rows, split", "reduce, down columns",
                    "reduce, down columns, split", "pool, along rows", "pool, along channels");
}

static void test_passes(void) {
    check_passes(&cpu);
    EXPECT_VARIANTS("passes, along rows", "passes, down columns");
}

static void test_scans(void) {
    check_scans(&cpu);
    EXPECT_VARIANTS("scan, along rows", "scan, along rows, split", "scan, down columns");
}

static void test_products(void) {
    check_products(&cpu);
    EXPECT_VARIANTS("contract, packed", "contract, packed, turned", "contract, thin, dot products",
                    "contract, thin, by rows", "reduce, down columns");
}

static void test_convolutions(void) {
    check_convolutions(&cpu);
    EXPECT_VARIANTS("contract, Winograd along rows", "contract, Winograd along channels",
                    "contract, direct along rows", "contract, direct along channels",
                    "contract, depthwise along channels", "contract, depthwise in place");
}

static void test_false_windows(void) {
    check_false_windows(&cpu);
}

static void test_loops(void) {
    check_loops(&cpu);
    EXPECT_VARIANTS("loop, by rows", "loop, by columns");
}

static void test_large_outputs(void) {
    check_large_maps(&cpu);
    check_large_scans(&cpu);
    check_large_products(&cpu);
    EXPECT_VARIANTS("map, streaming", "scan, along rows, streaming", "contract, packed, streaming");
}

int main(int argc, char **argv) {
    threads_set_count(3); /* So that work seldom divides evenly, on any machine. */
    return RUN_TESTS(argc, argv, TEST(test_operations), TEST(test_maps), TEST(test_gathers),
                     TEST(test_gathers_by_lane), TEST(test_narrow_integers), TEST(test_alarms),
                     TEST(test_reductions), TEST(test_passes), TEST(test_scans),
                     TEST(test_products), TEST(test_convolutions), TEST(test_false_windows),
                     TEST(test_loops), TEST(test_large_outputs));
}
