/* The public interface: the text form, the builder, and what bad arguments are told. */
#include "harness.h"

#include <string.h>

static void expect_failure(balun_status status, balun_status wanted, const char *words) {
    if (status != wanted || !strstr(balun_error_message(), words))
        fail(BALUN_INTERNAL, "expected status %d with \"%s\", but got %d with \"%s\"", wanted,
             words, status, status ? balun_error_message() : "");
}

#define EXPECT_INVALID(call, words) expect_failure(call, BALUN_INVALID, words)

static void succeed(balun_status status) {
    if (status)
        fail(BALUN_INTERNAL, "unexpected failure: %s", balun_error_message());
}

static balun_program *parsed(const char *text) {
    balun_program *program;
    succeed(balun_program_parse(text, &program));
    return program;
}

static balun_status inferred(const char *text, const balun_options *options, balun_type *outputs) {
    balun_program *program;
    balun_status status = balun_program_parse(text, &program);
    EXPECT(!status == !!program);
    if (!status)
        status = balun_infer(program, options, outputs);
    balun_program_free(program);
    return status;
}

static void test_text_prints_back_as_it_was_read(void) {
    const char *text = "balun 1\n"
                       "size n\n"
                       "half = (n + 1) / 2\n"
                       "input x: f32[n, 2 * (half - -1)]\n"
                       "input total: f64[]\n"
                       "peak = max(x, -1, keepdim=true)\n"
                       "y = clamp(x, -inf, 0.1)\n"
                       "z = nan_to_num(y, nan, none, -1e+30)\n"
                       "s = sum(z, dtype=\"f64\")\n"
                       "update total = s\n"
                       "output peak.1\n";
    balun_program *program = parsed(text);
    const char *printed;
    succeed(balun_program_print(program, &printed));
    EXPECT(!strcmp(printed, text));
    balun_program_free(program);
}

static void test_nested_calls_comments_and_taken_names(void) {
    balun_program *program = parsed("# a layer\n\nbalun 1\r\n"
                                    "input t3: f32[2]  # the name that relu would get\n"
                                    "output mul( relu(t3) ,2.)");
    const char *printed;
    succeed(balun_program_print(program, &printed));
    EXPECT(!strcmp(printed,
                   "balun 1\ninput t3: f32[2]\nt3_1 = relu(t3)\nt5 = mul(t3_1, 2.0)\noutput t5\n"));
    balun_program_free(program);
}

static void test_sizes_are_inferred_for_each_binding(void) {
    const char *text = "balun 1\nsize n\ninput x: f16[n, 6]\n"
                       "output view(x, [-1, n])\n"
                       "output zeros([(0 - n) / 4 + 9, (0 - n) % 4, n - 2 * 3 + sym_size(x, 1)])";
    for (int64_t n = 1; n < 9; n++) {
        balun_type types[2];
        const balun_options options = {.sizes = &(balun_binding){"n", n}, .size_count = 1};
        succeed(inferred(text, &options, types));
        EXPECT(!strcmp(types[0].dtype, "f16") && types[0].rank == 2 && types[0].bytes == 12 * n);
        EXPECT(types[0].sizes[0] == 6 && types[0].sizes[1] == n);
        EXPECT(types[1].sizes[0] == 9 - (n + 3) / 4 && types[1].sizes[1] == (8 - n) % 4);
        EXPECT(types[1].sizes[2] == n);
    }
}

#define X "balun 1\ninput x: f32[2, 3]\n"

static void test_bad_programs_are_told_the_line_and_the_rule(void) {
    static const struct {
        const char *text, *words;
        bool unsupported;
    } programs[] = {
        {"", "line 1: expected the format's name and version"},
        {"balun 2\n", "line 1: the program is in format 2"},
        {X "y = relu(z)", "line 3: 'z' has not been defined"},
        {X "x = relu(x)", "the name 'x' is already taken"},
        {X "inf = relu(x)", "the name 'inf' is already taken"},
        {X "y = relu(x", "expected ',' or ')' before the end of the line"},
        {X "y = relu(x) x", "expected the end of the line at 'x'"},
        {X "y = gelu(x, approximate=\"ta nh\")", "expected '\"'"},
        {X "y = [a=1]", "the keyword 'a' can only be an operator's argument"},
        {X "y = 99999999999999999999", "fits in 64 bits"},
        {X "y = ((((((((((((((((((((((((((((((((((((1", "more than 32 deep"},
        {X "y = relu(x)\nupdate y = x", "line 4: only an input can be updated"},
        {X "update x = x\nupdate x = x", "updated twice"},
        {X "update x = t(x)", "line 3: the shapes [2, 3] and [3, 2] do not broadcast"},
        {X "size n", "line 3: n: this size has no value"},
        {X "y = 1 / 0", "divided by zero"},
        {X "y = 9223372036854775807 + 1", "does not fit in 64 bits"},
        {X "y = x + x", "'+' takes integers"},
        {X "output max(x, 0)", "must be one tensor"},
        {X "output max(x, 0).2", "no item 2 among 2 results"},
        {X "input y: f32[-1]", "line 3: y: a size cannot be negative"},
        {X "input y: f32[1.5]", "a shape must be a list of integers"},
        {X "\ny = mm(x, x)", "line 4: mm(f32[2, 3], f32[2, 3]): the inner sizes 3 and 2"},
        {X "y = relu(x, 1)", "the arguments must be (Tensor self)"},
        {X "y = sum(x, 0, dim=1)", "the arguments must be"},
        {X "y = sum(x, [1, -1])", "the axis 1 is named twice"},
        {X "y = cumsum(x, 2)", "the axis 2 is not between -2 and 1"},
        {X "y = view(x, [4, -1])", "must hold 6 elements"},
        {X "y = select(x, 0, 2)", "the index 2 is outside"},
        {X "y = cat([x, t(x)])", "each piece must have the shape [3, 3], not [3, 2]"},
        {X "y = bitwise_not(x)", "not defined on f32"},
        {X "y = amax(slice(x, 1, 0, 0), 1)", "there is no max of no elements"},
        {X "v = view(x, [1, 2, 3])\ny = convolution(v, v, stride=0)", "stride must be at least 1"},
        {X "y = avg_pool2d(view(x, [1, 2, 3]), 3)", "does not fit in a padded axis of size 2"},
        {X "y = sort(x)", "sort(f32[2, 3]): Balun has no lowering", true},
        {X "input y: c64[2]", "the element type 'c64'", true},
        {X "y = expand(x, [1099511627776, 2, 3])", "at most 2^40 elements", true},
        {X "y = ones([1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1])", "more than 12 axes", true},
    };
    for (int i = 0; i < COUNT_OF(programs); i++)
        expect_failure(inferred(programs[i].text, NULL, NULL),
                       programs[i].unsupported ? BALUN_UNSUPPORTED : BALUN_INVALID,
                       programs[i].words);
}

static void test_builder_keeps_its_first_failure(void) {
    balun_program *p;
    succeed(balun_program_create(&p));
    EXPECT(balun_input(p, "not a name", "f32", balun_list(p, NULL, 0)) == BALUN_NO_VALUE);
    EXPECT(balun_integer(p, 1) == BALUN_NO_VALUE);
    EXPECT_INVALID(balun_program_parse("?", &(balun_program *){0}), "line 1");
    EXPECT_INVALID(balun_output(p, 0), "'not a name' is not a valid name");
    EXPECT_INVALID(balun_compile(p, NULL, &(balun_executable *){0}), "'not a name'");
    balun_program_free(p);
}

static void test_builder_refuses_bad_values(void) {
    static const char *const messages[] = {"7 is not a value",   "is null",
                                           "negative length",    "one of + - * /",
                                           "cannot be negative", "more than 32 deep"};
    for (int i = 0; i < COUNT_OF(messages); i++) {
        balun_program *p;
        succeed(balun_program_create(&p));
        balun_value value = balun_integer(p, 1);
        switch (i) {
        case 0: balun_call(p, "relu", &(balun_value){7}, 1); break;
        case 1: balun_string(p, NULL); break;
        case 2: balun_list(p, &value, -1); break;
        case 3: balun_arithmetic(p, value, '^', value); break;
        case 4: balun_item(p, value, -1); break;
        default:
            for (int depth = 0; depth < 100; depth++)
                value = balun_arithmetic(p, value, '+', value);
        }
        EXPECT_INVALID(balun_output(p, value), messages[i]);
        balun_program_free(p);
    }
}

static void test_builder_spells_every_kind_of_value(void) {
    balun_program *p;
    succeed(balun_program_create(&p));
    const balun_value size = balun_arithmetic(p, balun_size(p, "n"), '*', balun_integer(p, 2));
    const balun_value x = balun_input(p, "x", "f32", balun_list(p, &size, 1));
    const balun_value arguments[] = {x, balun_real(p, 1.0 / 3), balun_none(p),
                                     balun_boolean(p, true),
                                     balun_keyword(p, "dtype", balun_string(p, "f64"))};
    succeed(balun_update(p, x, balun_item(p, balun_call(p, "f", arguments, 5), 1)));
    const char *text;
    succeed(balun_program_print(p, &text));
    EXPECT(!strcmp(
        text, "balun 1\nsize n\ninput x: f32[n * 2]\n"
              "t10 = f(x, 0.3333333333333333, none, true, dtype=\"f64\")\nupdate x = t10.1\n"));
    EXPECT(balun_program_input_count(p) == 1 && balun_program_output_count(p) == 0);
    balun_program_free(p);
}

static void test_null_handles(void) {
    balun_program *program = parsed(X);
    balun_executable *executable;
    EXPECT_INVALID(balun_program_create(NULL), "null");
    EXPECT_INVALID(balun_program_parse(NULL, &(balun_program *){0}), "text is null");
    EXPECT_INVALID(balun_program_print(program, NULL), "null");
    EXPECT_INVALID(balun_output(NULL, 0), "program is null");
    EXPECT_INVALID(balun_infer(NULL, NULL, NULL), "program is null");
    EXPECT_INVALID(balun_compile(program, NULL, NULL), "null");
    EXPECT_INVALID(balun_compile(NULL, NULL, &executable), "program is null");
    EXPECT_INVALID(balun_run(NULL, &(balun_buffers){0}), "null");
    EXPECT(!executable && !balun_describe(NULL) && balun_none(NULL) == BALUN_NO_VALUE);
    balun_executable_free(NULL);
    balun_program_free(NULL);
    balun_program_free(program);
}

static void test_bad_options(void) {
    const char *text = X "output relu(x)\nupdate x = neg(x)";
    const balun_layout repeated = {(int64_t[]){0, 1}};
    const struct {
        balun_options options;
        const char *words;
    } cases[] = {
        {{.device = (balun_device)7}, "the device 7"},
        {{.size_count = 1}, "sizes are null"},
        {{.sizes = &(balun_binding){"x", 1}, .size_count = 1}, "no size named 'x'"},
        {{.inputs = &(balun_layout){.alignment = 12}}, "x: the alignment 12"},
        {{.inputs = &(balun_layout){(int64_t[]){-3, 1}}}, "the stride -3 is negative"},
        {{.outputs = &repeated}, "output 0 make its elements overlap"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        EXPECT_INVALID(inferred(text, &cases[i].options, NULL), cases[i].words);
    expect_failure(inferred(text, &(balun_options){.inputs = &repeated}, NULL), BALUN_UNSUPPORTED,
                   "updated input 'x'");
}

static void check_runs(balun_device device) {
    balun_program *program =
        parsed(X "s = cumsum(x, 1)\noutput mul(s, sum(s))\nupdate x = flip(x, 0)");
    const balun_options options = {device, .outputs = &(balun_layout){(int64_t[]){1, 2}, 8},
                                   .report_sources = true};
    balun_executable *executable;
    succeed(balun_compile(program, &options, &executable));
    balun_program_free(program);
    const balun_description *description = balun_describe(executable);
    EXPECT(description->inputs[0].bytes == 24 && strstr(description->report, "cumsum(x, 1)\\n"));

    static char workspace[1 << 16];
    _Alignas(8) float x[] = {1, 2, 3, 4, 5, 6}, y[7];
    void *input = x, *output = y;
    const balun_buffers good = {&input, &output, 1, 1, workspace + 1, sizeof workspace - 1};
    balun_buffers bad = good;
    bad.input_count = 2;
    EXPECT_INVALID(balun_run(executable, &bad), "has 1 inputs and 1 outputs, but is given 2 and 1");
    bad = good;
    bad.inputs = (void *[]){NULL};
    EXPECT_INVALID(balun_run(executable, &bad), "input 0 is null");
    bad = good;
    bad.outputs = (void *[]){y + 1};
    EXPECT_INVALID(balun_run(executable, &bad), "output 0 is not aligned to the 8 bytes");
    bad.outputs = (void *[]){x + 4};
    EXPECT_INVALID(balun_run(executable, &bad), "overlaps");
    EXPECT_INVALID(balun_run_kernel(executable, description->kernel_count, &good), "no kernel");
    bad = good;
    bad.workspace_bytes = 1;
    if (device != BALUN_REFERENCE)
        EXPECT_INVALID(balun_run(executable, &bad), "workspace is null or too small");

    succeed(balun_run(executable, &good));
    const float sums[] = {1, 4, 3, 9, 6, 15};
    for (int i = 0; i < 6; i++)
        EXPECT(y[i] == 38 * sums[i] && x[i] == (float)((i + 3) % 6 + 1));
    balun_executable_free(executable);
}

static void test_runs_in_the_reference_mode(void) {
    check_runs(BALUN_REFERENCE);
}

static void test_runs_on_the_cpu(void) {
    check_runs(BALUN_CPU);
}

static void test_absent_gpu_is_an_error(void) {
    balun_program *program = parsed(X "output relu(x)");
    balun_executable *executable;
    const balun_options options = {BALUN_CUDA, .device_index = 1000};
    EXPECT(balun_compile(program, &options, &executable) == BALUN_DEVICE && !executable);
    balun_program_free(program);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_text_prints_back_as_it_was_read),
                     TEST(test_nested_calls_comments_and_taken_names),
                     TEST(test_sizes_are_inferred_for_each_binding),
                     TEST(test_bad_programs_are_told_the_line_and_the_rule),
                     TEST(test_builder_keeps_its_first_failure),
                     TEST(test_builder_refuses_bad_values),
                     TEST(test_builder_spells_every_kind_of_value), TEST(test_null_handles),
                     TEST(test_bad_options), TEST(test_runs_in_the_reference_mode),
                     TEST(test_runs_on_the_cpu), TEST(test_absent_gpu_is_an_error));
}
