/* Programs whose batch and length change: how few binaries serve them, and that those are right. */
#include "api/handles.h"
#include "gpu.h"
#include "lower/lower.h"
#include "rewrite/rewrite.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define SIZES "balun 1\nsize b\nsize s\n"

/* A transformer block of some type and width, whose heads have 32 features. */
#define BLOCK(type, width, twice)                                                                  \
    SIZES "input x: " type "[b, s, " width "]\ninput g: " type "[" width "]\n"                     \
          "input w: " type "[" width ", " width "]\ninput up: " type "[" twice ", " width "]\n"    \
          "input down: " type "[" width ", " twice "]\n"                                           \
          "rows = view(x, [-1, " width "])\n"                                                      \
          "n = native_layer_norm(rows, [" width "], g, g, 1e-5)\n"                                 \
          "q = transpose(view(mul(mm(n.0, t(w)), 0.125), [b, s, -1, 32]), 1, 2)\n"                 \
          "a = _scaled_dot_product_flash_attention(q, q, q, 0.0, true)\n"                          \
          "h = add(rows, view(clone(transpose(a.0, 1, 2)), [-1, " width "]))\n"                    \
          "output addmm(h, gelu(mm(h, t(up))), t(down), alpha=0.015625)\n"

typedef struct Varying {
    const char *name, *text;
    Model model;
    const char *tuning, *variants[4]; /* Each of these must run. */
    int64_t sizes[5][2];
} Varying;

static const Varying programs[] = {
    {"block",
     BLOCK("f32", "64", "256"),
     HOPPER,
     "",
     {"short k", "attention"},
     {{2, 5}, {3, 33}, {2, 70}}},
    {"half_block", BLOCK("bf16", "64", "128"), A100, "", {"copied"}, {{2, 7}, {3, 50}}},
    {"large_product",
     SIZES "input x: f32[b, s, 128]\ninput w: f32[128, 256]\noutput mm(view(x, [-1, 128]), w)\n",
     HOPPER,
     "",
     {"on wgmma", "on mma.sync"},
     {{2, 9}, {3, 87}, {2, 192}}},
    {"deep_product",
     SIZES "input x: f16[b, s, 40]\nrows = view(x, [-1, 40])\noutput mm(t(rows), rows)\n",
     A100,
     "",
     {"copied", "gathering"},
     {{2, 9}, {7, 131}, {3, 256}}},
    {"rows",
     SIZES "input x: f32[b, s]\ninput y: f32[s, b]\noutput _softmax(x, 1)\noutput cumsum(y, 0)\n"
           "output amax(y, [0])\noutput mean(mul(y, y))\noutput cumsum(t(y), 1)\n",
     HOPPER,
     "",
     {"in registers", "in shared memory", "looking back", "gathering"},
     {{3, 7}, {5, 301}, {3, 9001}}},
    /* Kernels have room for a whole class of sizes, of which these fill some whole pieces. */
    {"half_of_a_column",
     SIZES "input x: f32[b, s]\noutput _softmax(x, 0)\n",
     A100,
     "",
     {"in shared memory"},
     {{512, 32}}},
    {"three_quarters_of_a_short_k",
     SIZES "input x: f32[b, s]\ninput w: f32[s, 256]\noutput mm(x, log(abs(w)))\n",
     A100,
     "",
     {"short k"},
     {{9, 48}}},
    {"convolutions",
     SIZES "input x: f32[b, 64, 6, s]\ninput w: f32[32, 64, 3, 3]\ninput v: f32[16, 64, 2, 2]\n"
           "input d: f32[64, 1, 3, 3]\noutput convolution(x, w, padding=1)\n"
           "output convolution(x, v, stride=2)\noutput convolution(x, d, groups=64)\n",
     HOPPER,
     "",
     {"convolve", "patches", "stencil"},
     {{2, 21}, {5, 23}, {3, 71}}},
    {"recurrence",
     SIZES "input x: f32[s, b, 16]\ninput h: f32[1, b, 40]\ninput w: f32[120, 16]\n"
           "input u: f32[120, 40]\ny = rnn(\"gru\", x, [h], [w, mul(u, 0.25)], false, 1, false)\n"
           "output y.0\n",
     HOPPER,
     "",
     {"loop"},
     {{2, 3}, {19, 6}, {5, 2}}},
};

static balun_options options_for(Arena *arena, int64_t batch, int64_t length) {
    enum { MOST_TENSORS = 8 };
    balun_layout *layouts = NEW_ARRAY(arena, balun_layout, MOST_TENSORS);
    for (int i = 0; i < MOST_TENSORS; i++)
        layouts[i].alignment = 16;
    const balun_binding sizes[] = {{"b", batch}, {"s", length}};
    return (balun_options){.device = BALUN_CUDA,
                           .sizes = arena_copy(arena, sizes, sizeof sizes),
                           .size_count = COUNT_OF(sizes),
                           .inputs = layouts,
                           .outputs = layouts,
                           .tf32_convolution = true,
                           .sizes_vary = true};
}

static Case *case_of(const Varying *program, int64_t batch, int64_t length) {
    Case *c = case_start("%s for %d x %d", program->name, (int)batch, (int)length);
    Program *parsed = NEW(c->arena, Program);
    parsed->arena = c->arena;
    program_parse(parsed, program->text);
    const balun_options options = options_for(c->arena, batch, length);
    lower_program(parsed, &options, c->graph);
    fill_inputs(c);
    return c;
}

static Schedule *schedule_of(Case *c, Backend *backend) {
    rewrite_graph(c->graph, backend->loop_weight_bytes);
    return schedule_graph(c->graph, backend);
}

/* The session first meets larger sizes with the same remainders, so that no size stays built in. */
static void check_results(void *row) {
    const Varying *program = row;
    const Device *gpu = use_gpu(program->model, program->tuning);
    Session *session = session_create();
    bool used[COUNT_OF(program->variants)] = {0};
    for (const int64_t(*size)[2] = program->sizes; **size; size++) {
        Case *c = case_of(program, (*size)[0] + 4, (*size)[1] + 8);
        session_match(session, schedule_of(c, gpu->backend(c->arena)));

        c = case_of(program, (*size)[0], (*size)[1]);
        const Outcome expected = outcome_of_interpreter(c);
        Backend *backend = gpu->backend(c->arena);
        const Executable *executable =
            executable_create(c->arena, schedule_of(c, backend), backend, session, NULL);
        const Outcome actual = outcome_on_device(c, gpu, executable);
        expect_same_outcome(c, &actual, &expected);
        for (int i = 0; i < COUNT_OF(used); i++)
            used[i] |= !program->variants[i] || uses_variant(executable, program->variants[i]);
    }
    session_release(session);
    for (int i = 0; i < COUNT_OF(used); i++)
        if (!used[i])
            fail(BALUN_INTERNAL, "no launch is \"%s\"", program->variants[i]);
}

static int count_binaries(const Session *session) {
    int count = 0;
    for (const Shared *shared = session->routines; shared; shared = shared->next)
        count += ((const Routine *)shared)->binary.length > 0;
    return count;
}

/* Scheduled as for a whole H100. */
static void check_compiles(const char *text, int most_stalls, int most_binaries) {
    use_gpu(HOPPER, "multiprocessors=132");
    Case *c = case_start("200 shapes");
    balun_program *program;
    pass_on(balun_program_parse(text, &program));
    Session *session = session_create();
    int stalls = 0, first = 0;
    for (int shape = 0; shape < 200; shape++) {
        balun_options options = options_for(c->arena, (int64_t)exp2(random_real(c, 1, 6)),
                                            (int64_t)exp2(random_real(c, 1, 10)));
        options.session = session;
        const int before = count_binaries(session);
        balun_executable *executable;
        pass_on(balun_compile(program, &options, &executable));
        if (getenv("BALUN_TEST_VERBOSE") && count_binaries(session) > before)
            printf("%d x %d needs %d binaries\n", (int)options.sizes[0].value,
                   (int)options.sizes[1].value, count_binaries(session) - before);
        balun_executable_free(executable);
        stalls += shape && count_binaries(session) > before;
        first = shape ? first : count_binaries(session);
    }
    const int later = count_binaries(session) - first;
    session_release(session);
    balun_program_free(program);
    if (stalls > most_stalls || later > most_binaries)
        fail(BALUN_INTERNAL, "after the first shape, %d compiled %d binaries", stalls, later);
}

static void test_few_shapes_compile(void) {
    check_compiles(BLOCK("f32", "384", "1536"), 4, 10);
}

static void test_few_half_shapes_compile(void) {
    check_compiles(BLOCK("bf16", "384", "1536"), 4, 10);
}

int main(int argc, char **argv) {
    Test tests[2 + COUNT_OF(programs)] = {TEST(test_few_shapes_compile),
                                          TEST(test_few_half_shapes_compile)};
    for (int i = 0; i < COUNT_OF(programs); i++)
        tests[2 + i] = (Test){programs[i].name, .with = check_results, &programs[i]};
    return run_tests(argc, argv, tests, COUNT_OF(tests));
}
