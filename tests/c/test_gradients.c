/* Scatters on both back ends, and the gradients whose CUDA forms PyTorch checks only on a GPU. */
#include "builders.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "gpu.h"
#include "lower/operator.h"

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

static void test_scatters_on_cpu(void) {
    check_scatters(&(Device){cpu_backend}, "scatter, along writes", "scatter, across columns");
}

static void test_scatters_on_cuda(void) {
    check_scatters(use_gpu(RTX_3090, ""), "scatter", "scatter");
}

#define LIST_OF(...)                                                                               \
    ((Value){VALUE_LIST, .items = (Value[]){__VA_ARGS__},                                          \
             .count = COUNT_OF(((Value[]){__VA_ARGS__}))})

static Value lowered(Case *c, balun_device device, const char *name, Value arguments) {
    return apply_operator(&(Call){c->graph, &(balun_options){.device = device}}, name,
                          arguments.items, arguments.count);
}

static Value input_value(Case *c, Shape shape) {
    return tensor_value(random_input(c, F32, shape));
}

static void test_max_pool_gathers_what_a_cpu_scatters(void) {
    Case *c = case_start("overlapping, padded and dilated windows");
    const Value x = input_value(c, SHAPE(2, 3, 11, 9)), yes = {VALUE_BOOLEAN, .integer = 1};
    const Value one = integer_value(1), two = integer_value(2), three = integer_value(3);
    const Value stride = LIST_OF(two, one), dilation = LIST_OF(one, two);
    const Value *pooled = lowered(c, BALUN_CUDA, "max_pool2d_with_indices",
                                  LIST_OF(x, three, stride, one, dilation, yes))
                              .items;
    const Value arguments = LIST_OF(input_value(c, pooled[0].tensor->shape), x, three, stride, one,
                                    dilation, yes, pooled[1]);
    add_output(c, lowered(c, BALUN_CUDA, "max_pool2d_with_indices_backward", arguments).tensor);
    add_output(c, lowered(c, BALUN_CPU, "max_pool2d_with_indices_backward", arguments).tensor);
    EXPECT(count_nodes(c, NODE_SCATTER) == 1);
    const Outcome outcome = outcome_of_interpreter(c);
    for (int64_t i = 0; i < node_elements(x.tensor); i++)
        EXPECT(fabs(tensor_element(&outcome.tensors[0], i) -
                    tensor_element(&outcome.tensors[1], i)) < 1e-6);
    check_on_device(c, use_gpu(RTX_3090, ""), NULL);
}

static Node *filter_gradient(Case *c, Shape image, int64_t filters) {
    const Value no = {VALUE_BOOLEAN}, yes = {VALUE_BOOLEAN, .integer = 1};
    const Value zero = integer_value(0), one = integer_value(1);
    const Value slope = input_value(c, SHAPE(image.dim[0], filters, image.dim[2], image.dim[3]));
    const Value x = input_value(c, image), w = input_value(c, SHAPE(filters, image.dim[1], 3, 3));
    return lowered(c, BALUN_CPU, "convolution_backward",
                   LIST_OF(slope, x, w, {VALUE_NONE}, one, one, one, no, zero, one,
                           LIST_OF(no, yes, no)))
        .items[1]
        .tensor;
}

static void test_filter_gradient_cuts_a_row_within_a_vector(void) {
    Case *c = case_start("176 columns, as two blocks of 88");
    add_output(c, filter_gradient(c, SHAPE(1, 2, 3, 176), 3));
    check_on_device(c, &(Device){cpu_backend}, "filters' gradient");
}

static void test_filter_gradient_keeps_few_sums_on_many_cores(void) {
    Case *c = case_start("hundreds of blocks on 61 cores");
    Node *gradient = filter_gradient(c, SHAPE(8, 1024, 14, 14), 1024);
    add_output(c, gradient);
    Backend *backend = cpu_backend(c->arena);
    backend->imitate(backend, &(Processor){backend->target, 61, 512 << 10, 64 << 20});
    const Plan *plan = schedule_graph(c->graph, backend)->plan;
    for (int i = 0; i < plan->buffers.count; i++)
        EXPECT(plan->buffers.items[i].bytes < 32 * node_elements(gradient));
}

static void test_recurrent_gradient_on_cuda(void) {
    Case *c = case_start("an LSTM with a projection");
    const Value no = {VALUE_BOOLEAN}, x = input_value(c, SHAPE(4, 2, 5));
    const Value h = input_value(c, SHAPE(1, 2, 3)), cell = input_value(c, SHAPE(1, 2, 6));
    const Value weights = LIST_OF(input_value(c, SHAPE(24, 5)), input_value(c, SHAPE(24, 3)),
                                  input_value(c, SHAPE(3, 6)));
    const Value slopes = LIST_OF(input_value(c, SHAPE(4, 2, 3)), h, cell),
                kind = {VALUE_STRING, .string = "lstm"};
    const Value gradients =
        lowered(c, BALUN_CUDA, "rnn_backward",
                LIST_OF(kind, x, LIST_OF(h, cell), weights, no, integer_value(1), no, slopes));
    for (int i = 0; i < 3; i++)
        add_output(c, gradients.items[i].tensor);
    check_on_device(c, use_gpu(HOPPER, ""), "loop");
}

int main(int argc, char **argv) {
    threads_set_count(3);
    return RUN_TESTS(argc, argv, TEST(test_scatters_on_cpu), TEST(test_scatters_on_cuda),
                     TEST(test_max_pool_gathers_what_a_cpu_scatters),
                     TEST(test_filter_gradient_cuts_a_row_within_a_vector),
                     TEST(test_filter_gradient_keeps_few_sums_on_many_cores),
                     TEST(test_recurrent_gradient_on_cuda));
}
