/* Scatters against the interpreter, on the CPU and on CUDA. */
#include "builders.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "gpu.h"
#include "ir/view.h"

#include <math.h>

/* Indices run from -9 to 9, so many collide and many are dropped. */
static void check_scatters(const Device *device, const char *along, const char *across) {
    Case *c = case_start("rows that share their places, as in an embedding's gradient");
    Node *rows = random_input(c, F32, SHAPE(300, 1061));
    set_element(c, rows, 5, NAN);
    Node *values = ir_permute(c->graph, rows, AXES(1, 0));
    Node *places = ir_broadcast(c->graph, random_input(c, I64, SHAPE(300)), values->shape);
    Node *sums = ir_scatter(c->graph, REDUCE_SUM, values, places, 1, 7);
    add_output(c, ir_unary(c->graph, OP_NEG, ir_permute(c->graph, sums, AXES(1, 0))));
    check_on_device(c, device, across);

    for (int last = 0; last < 2; last++) {
        c = case_start("planes with places of their own, channels %s", last ? "last" : "first");
        const Shape shape = SHAPE(3, 37, 5, 9), result = SHAPE(3, 37, 21);
        const Layout layout = permuted_layout(shape, last ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3));
        sums = ir_scatter(c->graph, REDUCE_SUM, strided_input(c, last ? F32 : F64, shape, layout),
                          strided_input(c, I64, shape, layout), 2, result.dim[2]);
        add_strided_output(c, sums, permuted_layout(result, last ? AXES(0, 2, 1) : AXES(0, 1, 2)));
        check_on_device(c, device, last ? across : along);
    }

    c = case_start("the last write to each place");
    places = random_input(c, I64, SHAPE(45));
    set_element(c, places, 3, -0x1p63);
    add_output(c, ir_scatter(c->graph, REDUCE_MAX, ir_iota(c->graph, 45), places, 1, 33));
    check_on_device(c, device, along);
}

static void test_cpu(void) {
    check_scatters(&(Device){cpu_backend}, "scatter, along writes", "scatter, across columns");
}

static void test_cuda(void) {
    check_scatters(use_gpu(RTX_3090, ""), "scatter", "scatter");
}

int main(int argc, char **argv) {
    threads_set_count(3);
    return RUN_TESTS(argc, argv, TEST(test_cpu), TEST(test_cuda));
}
