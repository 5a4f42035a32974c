/* Each form of the CPU's convolutions, as lowered. BALUN_CPU_TARGET picks the instruction set. */
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "harness.h"
#include "lower/lower.h"

#include <math.h>

static const Device cpu = {cpu_backend};

typedef struct Form {
    const char *image, *weight, *options, *variant;
    bool channels_last, frozen, sizes_vary;
    double pixel; /* If set, one in the middle of the image has this value. */
} Form;

/* A channels-last image is given and returned with its axes in that order. */
static Case *lowered(Form form) {
    Case *c = case_start("[%s] by [%s], %s", form.image, form.weight, form.options);
    const char *before = form.channels_last ? "permute(abs(x), [0, 3, 1, 2])" : "abs(x)";
    Program program = {.arena = c->arena};
    program_parse(&program,
                  formatted(c->arena,
                            "balun 1\ninput x: f32[%s]\ninput w: f32[%s]\n"
                            "t = convolution(%s, w, %s)\ny = %s\noutput y\n",
                            form.image, form.weight, before, form.options,
                            form.channels_last ? "add(permute(t, [0, 2, 3, 1]), 1)" : "add(t, 1)"));
    Graph *graph = NEW(c->arena, Graph);
    const void *frozen[] = {NULL, c};
    graph->arena = c->arena;
    lower_program(&program,
                  &(balun_options){BALUN_CPU, .sizes_vary = form.sizes_vary,
                                   .frozen = form.frozen ? frozen : NULL},
                  graph);
    const Input *inputs = graph->inputs.items;
    Node *image = strided_input(c, F32, inputs[0].node->shape, inputs[0].layout);
    strided_input(c, F32, inputs[1].node->shape, inputs[1].layout);
    if (form.pixel != 0)
        set_element(c, image, node_elements(image) * 3 / 7, form.pixel);
    c->graph = graph;
    return c;
}

static void check_form(const void *row, Session *session) {
    const Form form = *(const Form *)row;
    Case *c = lowered(form);
    c->session = session;
    const Executable *executable = compile_for_device(c, &cpu);
    EXPECT(uses_variant(executable, form.variant));
    EXPECT(!form.frozen || executable->step_count == 1);
    const Outcome actual = outcome_on_device(c, &cpu, executable);
    const Outcome expected = outcome_of_interpreter(c);
    expect_same_outcome(c, &actual, &expected);
}

#define CHECK_FORMS(...) CHECK_IN_ONE_SESSION(check_form, ((Form[]){__VA_ARGS__}))

#define ROWS "direct along rows"
#define CHANNELS "direct along channels"

static void test_direct(void) {
    CHECK_FORMS({"2, 2, 900", "5, 2, 3", "stride=[3], dilation=[4]", ROWS},
                {"1, 2, 4, 9, 61", "11, 2, 2, 3, 3", "stride=[1, 2, 2], padding=[1]", ROWS},
                {"1, 2, 30, 64", "3, 2, 3, 2", "dilation=[12, 70], padding=[9, 35]", ROWS},
                {"1, 5, 5, 520", "48, 520, 3, 3", "stride=[2], padding=[1]", CHANNELS, true},
                {"2, 9, 8, 6", "32, 3, 2, 3", "groups=2, dilation=[2]", CHANNELS, true, true});
}

static void test_few_filters(void) {
    CHECK_FORMS({"2, 3, 37, 45", "3, 1, 5, 3", "groups=3, stride=[2], padding=[2]", "in stacks"},
                {"1, 3, 3, 17, 30", "2, 3, 2, 2, 3", "dilation=[2], padding=[1]", "in stacks"});
}

static void test_transposed(void) {
    CHECK_FORMS(
        {"2, 3, 4, 32", "3, 10, 3, 5", "transposed=true, stride=[2, 3], padding=[1]", ROWS},
        {"1, 3, 4, 31", "3, 4, 3, 3", "transposed=true, stride=[5], dilation=[2]", ROWS},
        {"1, 4, 5, 9", "9, 32, 4, 4", "transposed=true, stride=[2], padding=[1]", CHANNELS, true},
        {"3, 20, 1, 1", "20, 6, 4, 3", "transposed=true, padding=[1], stride=[2]", ""},
        {"1, 4, 5, 32", "32, 1, 2, 2", "transposed=true, stride=[2], groups=32", "", true});
}

static void test_winograd(void) {
    CHECK_FORMS(
        {"1, 12, 3, 6, 64", "40, 12, 3, 3, 3", "padding=[1, 0, 1]", "Winograd along rows",
         .frozen = true},
        {"1, 16, 5, 4, 60", "16, 32, 2, 3, 5", "transposed=true", "Winograd along rows",
         .pixel = INFINITY},
        {"1, 24, 8, 65", "48, 24, 5, 4", "padding=[1]", "Winograd along rows", .frozen = true,
         .pixel = INFINITY},
        {"1, 9, 12, 32", "64, 32, 4, 5", "padding=[2]", "Winograd along channels", true, true});
}

/* An outlier must not leak through a short block of taps into outputs whose windows miss it. */
static void test_winograd_confines_an_outlier(void) {
    Case *c = lowered(
        (Form){"1, 24, 8, 65", "48, 24, 5, 4", "padding=[1]", .frozen = true, .pixel = 1e30});
    const Executable *executable = compile_for_device(c, &cpu);
    EXPECT(uses_variant(executable, "Winograd"));
    const Outcome actual = outcome_on_device(c, &cpu, executable);
    const Outcome expected = outcome_of_interpreter(c);
    for (int64_t i = 0; i < node_elements(c->graph->outputs.items[0].node); i++) {
        const double right = tensor_element(expected.tensors, i);
        EXPECT(fabs(right) > 1e3 || fabs(tensor_element(actual.tensors, i) - right) < 1e-3);
    }
}

static void test_sizes_share_binaries(void) {
    static const char *const images[] = {"2, 9, 11, 8", "3, 20, 7, 8", "5, 13, 30, 8",
                                         "4, 31, 16, 8", "7, 10, 10, 8"};
    Form forms[COUNT_OF(images)];
    for (int i = 0; i < COUNT_OF(images); i++)
        forms[i] = (Form){images[i], "32, 8, 3, 3",         "stride=[2], padding=[1]",
                          CHANNELS,  .channels_last = true, .sizes_vary = true};
    EXPECT(CHECK_IN_ONE_SESSION(check_form, forms) <= 3);
}

int main(int argc, char **argv) {
    threads_set_count(3); /* So that work seldom divides evenly, on any machine. */
    return RUN_TESTS(argc, argv, TEST(test_direct), TEST(test_few_filters), TEST(test_transposed),
                     TEST(test_winograd), TEST(test_winograd_confines_an_outlier),
                     TEST(test_sizes_share_binaries));
}
