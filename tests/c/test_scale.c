/* A graph ten times larger costs about ten times as much, and compiles on a small stack. The C
 * compiler and the loader are replaced at link time, which leaves Balun's own share.
 *
 * BALUN_TEST_STEPS=10000 tries that many steps and a tenth of them, and also prints the times. */
#include "gpu.h"
#include "runtime/workspace.h"

#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { USUAL_STEPS = 1000, MOST_GROWTH = 16 };

#ifdef __SANITIZE_ADDRESS__
enum { STACK_BYTES = 2 << 20 }; /* It pads every frame. */
#else
enum { STACK_BYTES = 256 << 10 };
#endif

/* Text in braces is repeated, with @ for the step from 1, < for the one before and ~ for the step's
 * remainder by 32. $ is the last step. */
typedef struct Pattern {
    const char *name, *text;
} Pattern;

#define ROWS "input v0: f32[8, 64]\n"
#define WEIGHT "input w: f32[64, 64]\n"
#define IMAGE "input v0: f32[2, 16, 8, 8]\ninput w: f32[16, 16, 3, 3]\n"
#define INPUTS ROWS "{input v@: f32[8, 64]\n}"

static const Pattern patterns[] = {
    {"pointwise chain", ROWS "{v@ = tanh(v<)\n}output v$"},
    {"chain of constants", ROWS "{v@ = add(mul(v<, 0.5), @)\n}output v$"},
    {"linear layers", ROWS "{input w@: f32[64, 64]\nv@ = relu(mm(v<, w@))\n}output v$"},
    {"residual norms",
     ROWS "{input w@: f32[64, 64]\n"
          "v@ = add(v<, mm(native_layer_norm(v<, [64], none, none, 1e-05).0, w@))\n"
          "}output v$"},
    {"softmaxes", ROWS "{v@ = _softmax(v<, 1, false)\n}output v$"},
    {"convolutions", IMAGE "{v@ = relu(convolution(v<, w, padding=1))\n}output v$"},
    {"pools", IMAGE "{v@ = avg_pool2d(v<, 3, 1, 1)\n}output v$"},
    {"attention", "input v0: f32[2, 32, 16]\n"
                  "{v@ = bmm(_softmax(bmm(v<, transpose(v<, 1, 2)), 2, false), v<)\n}output v$"},
    {"large layers in bands",
     "input v0: f32[65536, 64]\n" WEIGHT "{v@ = _softmax(mm(v<, w), 1, false)\n}output v$"},
    {"wide concat", INPUTS "output cat([v0{, v@}], 0)"},
    {"wide concat of work", INPUTS WEIGHT "output relu(cat([v0{, mm(v@, w)}], 1))"},
    {"wide stack of sums", INPUTS "output sum(stack([sum(v0){, sum(v@)}]))"},
    {"wide sum", INPUTS "s0 = neg(v0)\n{s@ = add(s<, v@)\n}output s$"},
    {"sum of products", INPUTS WEIGHT "s0 = neg(v0)\n{s@ = add(s<, mm(v@, w))\n}output s$"},
    {"growing concat", ROWS "input x: f32[8, 64]\n{v@ = cat([v<, add(x, @)], 0)\n}output v$"},
    {"many outputs", INPUTS "{output exp(v@)\n}"},
    {"outputs of one chain", ROWS "{v@ = sin(v<)\noutput v@\n}"},
    {"one part repeated", ROWS WEIGHT "y = mm(v0, w)\noutput cat([y{, y}], 0)"},
    {"many updates", INPUTS "{update v@ = add(v@, v<)\n}output neg(v0)"},
    {"many readers", ROWS "{input w@: f32[64, 64]\noutput mm(v0, w@)\n}"},
    {"all alive at once", ROWS "{v@ = cumsum(v<, 1)\n}output cat([v0{, mul(v@, v$)}], 0)"},
    {"many sizes", "{input v@: f32[@, 3]\noutput cumsum(v@, 0)\n}"},
    {"many indices", ROWS "{input i@: i64[8]\nv@ = index_select(v<, 0, i@)\n}output v$"},
    {"slices written", "input v0: f32[$, 64]\ninput x: f32[64]\n"
                       "{v@ = select_scatter(v<, mul(x, @), 0, <)\n}output v$"},
    {"slices read", "input x: f32[$, 64]\nv0 = select(x, 0, 0)\n"
                    "{v@ = tanh(add(v<, select(x, 0, <)))\n}output stack([v0{, v@}])"},
    {"unrolled loop", "input x: f32[$, 8, 64]\n" ROWS WEIGHT
                      "{v@ = tanh(add(mm(v<, w), select(x, 0, <)))\n}output stack([v0{, v@}])"},
    {"loop that cannot roll", "input x: f32[32, 8, 64]\n" ROWS WEIGHT
                              "{v@ = tanh(add(mm(flip(v<, [0]), w), select(x, 0, ~)))\n}output v$"},
    {"chain of views", ROWS "{v@ = flip(transpose(v<, 0, 1), [0])\n}output v$"},
    {"chain of reshapes", "input v0: f32[6, 10]\n{v@ = reshape(t(v<), [6, 10])\n}output v$"},
    {"chain of pads", ROWS "{v@ = slice(constant_pad_nd(v<, [1, 0], @), 1, 0, 64)\n}output v$"},
    {"growing pads", ROWS "{v@ = constant_pad_nd(v<, [1, 0], @)\n}output v$"},
    {"reshapes of a product", "input x: f32[6, 10]\ninput w: f32[10, 10]\nv0 = mm(x, w)\n{v@ = "
                              "reshape(t(v<), [6, 10])\n}output mm(v$, w)"},
    {"chain of casts",
     ROWS "{v@ = _to_copy(_to_copy(v<, dtype=\"f16\"), dtype=\"f32\")\n}output v$"},
    {"chain with no input", "v0 = arange(64)\n{v@ = bitwise_xor(mul(v<, 3), v<)\n}output v$"},
    {"chain of scatters", ROWS "input i: i64[8]\n{v@ = index_add(v<, 0, i, v<)\n}output v$"},
    {"loops in a row", ROWS "{input w@: f32[64, 64]\nv@ = tanh(mm(tanh(mm(tanh(mm(tanh(mm(v<, "
                            "w@)), w@)), w@)), w@))\n}output v$"},
    {"chain of rolls", ROWS "{v@ = roll(v<, [1], [1])\n}output v$"},
    {"chain of broadcasts", ROWS "{v@ = neg(expand(slice(v<, 0, 1, 2), [8, 64]))\n}output v$"},
    {"diamonds", ROWS "{v@ = add(neg(v<), abs(v<))\n}output v$"},
    {"diamonds of views", "input v0: f32[16, 16]\n{v@ = add(t(v<), flip(v<, [0]))\n}output v$"},
    {"diamonds of concats", ROWS "{v@ = slice(cat([v<, v<], 1), 1, 1, 65)\n}output v$"},
    {"diamonds after a product", ROWS WEIGHT "s0 = mm(v0, w)\n{s@ = mul(s<, neg(s<))\n}output s$"},
    {"diamonds before a mean", IMAGE "{v@ = add(v<, v<)\n}"
                                     "output mean(convolution(v$, w, padding=1), [2, 3])"},
    {"diamonds after a convolution", IMAGE "s0 = convolution(v0, w)\n{s@ = add(s<, mul(s<, 2))\n}"
                                           "output mean(s$, [2, 3])"},
    {"diamonds in attention", "input q: f32[2, 32, 16]\ns0 = bmm(q, transpose(q, 1, 2))\n"
                              "{s@ = add(s<, tanh(s<))\n}output bmm(_softmax(s$, 2, false), q)"},
    {"diamonds in a loop", ROWS WEIGHT "a0 = mm(v0, w)\n{a@ = add(a<, sin(a<))\n}"
                                       "b0 = mm(a$, w)\n{b@ = add(b<, sin(b<))\n}"
                                       "c0 = mm(b$, w)\n{c@ = add(c<, sin(c<))\n}"
                                       "d0 = mm(c$, w)\n{d@ = add(d<, sin(d<))\n}output d$"},
};

static void spell(Text *text, const char *from, const char *to, int step, int steps) {
    for (const char *at = from; at < to; at++) {
        if (*at == '{') {
            const char *end = strchr(at, '}');
            for (int i = 1; i <= steps; i++)
                spell(text, at + 1, end, i, steps);
            at = end;
        } else if (strchr("@<~$", *at)) {
            text_add(text, "%d",
                     *at == '@'   ? step
                     : *at == '<' ? step - 1
                     : *at == '~' ? step % 32
                                  : steps);
        } else {
            text_add_bytes(text, at, 1);
        }
    }
}

typedef struct Cost {
    double seconds;
    size_t memory, compiled; /* Bytes of memory at the peak, and of source for the C compiler. */
} Cost;

static atomic_size_t held, most_held, compiled;

void *__real_malloc(size_t bytes);
void *__wrap_malloc(size_t bytes) {
    void *memory = __real_malloc(bytes);
    held += malloc_usable_size(memory);
    if (held > most_held)
        most_held = held;
    return memory;
}

void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
    void *memory = __real_calloc(count, size);
    held += malloc_usable_size(memory);
    return memory;
}

void __real_free(void *memory);
void __wrap_free(void *memory) {
    held -= malloc_usable_size(memory);
    __real_free(memory);
}

static bool really_compiles;

Bytes __real_compiler_build(const void *compiler, Arena *arena, const char *source);
Bytes __wrap_compiler_build(const void *compiler, Arena *arena, const char *source) {
    if (really_compiles)
        return __real_compiler_build(compiler, arena, source);
    compiled += strlen(source);
    return (Bytes){"binary", 6};
}

void *__real_library_load(Arena *arena, Bytes binary);
void *__wrap_library_load(Arena *arena, Bytes binary) {
    return really_compiles ? __real_library_load(arena, binary) : arena;
}

typedef struct Trial {
    const char *text;
    balun_device device;
    Cost cost;
    char failure[MESSAGE_CAPACITY];
} Trial;

static void *compile(void *context) {
    Trial *trial = context;
    balun_program *program;
    balun_executable *executable = NULL;
    balun_options options = {trial->device};
    const size_t before = held;
    most_held = before;
    compiled = 0;
    balun_session_create(&options.session);
    if (balun_program_parse(trial->text, &program) ||
        (trial->device == BALUN_CPU ? balun_compile(program, &options, &executable)
                                    : balun_expect(program, &options)))
        snprintf(trial->failure, sizeof trial->failure, "%s", balun_error_message());
    balun_executable_free(executable);
    balun_session_free(options.session);
    balun_program_free(program);
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    trial->cost =
        (Cost){(double)used.tv_sec + 1e-9 * (double)used.tv_nsec, most_held - before, compiled};
    return NULL;
}

static const char *program_text(Arena *arena, const char *pattern, int steps) {
    Text text = {.arena = arena};
    text_add(&text, "balun 1\n");
    spell(&text, pattern, strchr(pattern, '\0'), 0, steps);
    return text.chars;
}

static Cost cost_of(const Pattern *pattern, int steps, balun_device device) {
    Arena arena = {0};
    Trial trial = {program_text(&arena, pattern->text, steps), device};
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, STACK_BYTES);
    pthread_t thread;
    EXPECT(!pthread_create(&thread, &small_stack, compile, &trial) && !pthread_join(thread, NULL));
    arena_release(&arena);
    if (*trial.failure)
        fail(BALUN_INTERNAL, "at %d steps: %s", steps, trial.failure);
    return trial.cost;
}

static void check_pattern(void *row) {
    const char *asked = getenv("BALUN_TEST_STEPS");
    const int steps = asked ? atoi(asked) : USUAL_STEPS;
    for (balun_device device = BALUN_CPU; device <= BALUN_CUDA; device++) {
        if (device == BALUN_CUDA)
            choose_simulator("");
        const Cost few = cost_of(row, steps / 10, device), many = cost_of(row, steps, device);
        if (asked)
            printf("%-4s %7.3f s (x%4.1f) %6zu MB (x%4.1f) %6zu kB of source; ",
                   device == BALUN_CPU ? "CPU" : "CUDA", many.seconds, many.seconds / few.seconds,
                   many.memory >> 20, (double)many.memory / (double)few.memory,
                   many.compiled >> 10);
        EXPECT(many.memory <= MOST_GROWTH * few.memory);
        EXPECT(many.compiled <= MOST_GROWTH * few.compiled);
    }
}

static void test_too_large_a_graph_is_refused_before_it_is_planned(void) {
    const Pattern vast = {"", ROWS
                          "{v@ = roll(v<, [1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 0, 1])\n}output v$"};
    balun_program *program;
    pass_on(
        balun_program_parse(program_text(case_start("vast")->arena, vast.text, 40000), &program));
    const balun_status status = balun_infer(program, NULL, NULL);
    balun_program_free(program);
    EXPECT(status == BALUN_UNSUPPORTED && strstr(balun_error_message(), "more than 524288"));
}

/* These pass the sizes at which concats are bundled, chains of views are cut, the workspace is
 * crowded and a call's pointers leave the stack. Their arithmetic is exact. */
static void test_large_graphs_give_the_right_answer(void) {
    static const struct {
        int steps;
        const char *text;
    } cases[] = {
        {2100, "input x: f32[4]\nv0 = expand(x, [$, 4])\n"
               "{v@ = select_scatter(v<, add(x, ~), 0, (< * 11) % $)\n}output v$"},
        {200, "input v0: f32[4]\n{v@ = constant_pad_nd(v<, [1, 0], @)\n}output v$"},
        {4200, "input x: f32[4]\nv0 = cumsum(x, 0)\n{v@ = remainder(cumsum(v<, 0), 1009)\n}"
               "output mul(cat([v0{, add(v@, v$)}]), 2)"},
    };
    really_compiles = true;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Arena *arena = case_start("large graph %d", i)->arena;
        balun_program *program;
        pass_on(balun_program_parse(program_text(arena, cases[i].text, cases[i].steps), &program));
        Bytes answers[2];
        for (int side = 0; side < 2; side++) {
            balun_executable *executable;
            pass_on(balun_compile(program, &(balun_options){side ? BALUN_REFERENCE : BALUN_CPU},
                                  &executable));
            const balun_description *wanted = balun_describe(executable);
            void *output = arena_alloc(arena, (size_t)wanted->outputs->bytes, 1);
            answers[side] = (Bytes){output, (size_t)wanted->outputs->bytes};
            pass_on(balun_run(executable,
                              &(balun_buffers){(void *[]){(float[]){1, 2, 3, 5}}, &output, 1, 1,
                                               arena_alloc(arena, wanted->workspace_bytes, 1),
                                               wanted->workspace_bytes}));
            balun_executable_free(executable);
        }
        balun_program_free(program);
        EXPECT(!memcmp(answers[0].data, answers[1].data, answers[0].length));
    }
}

static void test_crowded_temporaries_never_overlap(void) {
    enum { COUNT = 6000, MOMENTS = 3000 };
    Case *c = case_start("crowd");
    Tenant *tenants = NEW_ARRAY(c->arena, Tenant, COUNT);
    for (int i = 0; i < COUNT; i++) {
        const int first = (int)random_integer(c, 1, MOMENTS);
        tenants[i] = (Tenant){random_integer(c, 1, 1000), first,
                              first + (int)random_integer(c, 0, i % 3 ? 20 : MOMENTS)};
    }
    const int64_t bytes = place_tenants(c->arena, tenants, COUNT);
    for (const Tenant *a = tenants; a < tenants + COUNT; a++) {
        EXPECT(a->offset + a->bytes <= bytes);
        for (const Tenant *b = tenants; b < a; b++)
            EXPECT(a->last < b->first || b->last < a->first || a->offset + a->bytes <= b->offset ||
                   b->offset + b->bytes <= a->offset);
    }
}

int main(int argc, char **argv) {
    setenv("BALUN_CACHE_DIR", "/dev/null/none", true);
    Test tests[COUNT_OF(patterns) + 3] = {
        [COUNT_OF(patterns)] = TEST(test_too_large_a_graph_is_refused_before_it_is_planned),
        TEST(test_crowded_temporaries_never_overlap),
        TEST(test_large_graphs_give_the_right_answer)};
    for (int i = 0; i < COUNT_OF(patterns); i++)
        tests[i] = (Test){patterns[i].name, .with = check_pattern, &patterns[i]};
    return run_tests(argc, argv, tests, COUNT_OF(tests));
}
