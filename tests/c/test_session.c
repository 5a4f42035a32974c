/* Sessions: kernels that serve many sizes, and weights that are prepared once. */
#include "gpu.h"

#include "emit/source.h"
#include "runtime/session.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

enum { WIDTH = 8, MOST_ROWS = 64 };

/* The sum involves the weights alone. */
static const char text[] = "balun 1\n"
                           "size rows\n"
                           "input x: f32[rows, 8]\n"
                           "input w: f32[40, 8]\n"
                           "output div(mul(x, sum(w, [0])), rows)\n";

static void free_program(void *program) {
    balun_program_free(program);
}

static void free_session(void *session) {
    balun_session_free(session);
}

static void free_executable(void *executable) {
    balun_executable_free(executable);
}

typedef struct Setting {
    const Device *gpu; /* Null for the CPU. */
    balun_program *program;
    balun_session *session;
    void *w;
} Setting;

static void *tensor_of(Arena *arena, const Device *gpu, int count, float value) {
    float *host = NEW_ARRAY(arena, float, count);
    for (int i = 0; i < count; i++)
        host[i] = value;
    if (!gpu)
        return host;
    const size_t bytes = (size_t)count * sizeof(float);
    char *device = (char *)gpu->allocate(arena, bytes + 2 * (size_t)MARGIN_BYTES) + MARGIN_BYTES;
    gpu->upload(device, host, bytes);
    return device;
}

static Setting setting_in(Arena *arena, const Device *gpu) {
    Setting s = {gpu, .w = tensor_of(arena, gpu, 40 * WIDTH, 0.5F)};
    pass_on(balun_program_parse(text, &s.program));
    arena_defer(arena, free_program, s.program);
    pass_on(balun_session_create(&s.session));
    arena_defer(arena, free_session, s.session);
    return s;
}

static balun_executable *compiled(Arena *arena, const Setting *s, int rows) {
    balun_executable *executable;
    pass_on(balun_compile(s->program,
                          &(balun_options){.device = s->gpu ? BALUN_CUDA : BALUN_CPU,
                                           .sizes = &(balun_binding){"rows", rows},
                                           .size_count = 1,
                                           .session = s->session,
                                           .sizes_vary = true,
                                           .frozen = (const void *[]){NULL, s->w}},
                          &executable));
    arena_defer(arena, free_executable, executable);
    return executable;
}

static void check_run(Arena *arena, const Setting *s, balun_executable *executable, int rows) {
    float *y = tensor_of(arena, NULL, rows * WIDTH, 0);
    void *inputs[] = {tensor_of(arena, s->gpu, rows * WIDTH, 3), s->w};
    void *output = s->gpu ? tensor_of(arena, s->gpu, rows * WIDTH, 0) : y;
    EXPECT(balun_describe(executable)->kernel_count == 1);
    const size_t bytes = balun_describe(executable)->workspace_bytes;
    void *workspace = tensor_of(arena, s->gpu, (int)(bytes / sizeof *y), NAN);
    pass_on(balun_run(executable, &(balun_buffers){inputs, &output, 2, 1, workspace, bytes}));
    if (s->gpu)
        s->gpu->download(y, output, (size_t)rows * WIDTH * sizeof *y);
    for (int i = 0; i < rows * WIDTH; i++)
        EXPECT(fabsf(y[i] * (float)rows - 60) < 1e-4F);
}

static int count_of(const Shared *list, bool only_loaded) {
    int count = 0;
    for (; list; list = list->next)
        count += !only_loaded || ((const Routine *)list)->function;
    return count;
}

static void check_sizes_share(const Device *gpu) {
    Arena *arena = case_start("many sizes")->arena;
    const Setting s = setting_in(arena, gpu);
    for (int rows = 20; rows <= MOST_ROWS; rows++)
        check_run(arena, &s, compiled(arena, &s, rows), rows);
    EXPECT(count_of(s.session->routines, true) <= 4);
    EXPECT(count_of(s.session->preparations, false) == 1);
}

static void test_sizes_share_kernels_and_weights_on_the_cpu(void) {
    check_sizes_share(NULL);
}

static void test_sizes_share_kernels_and_weights_on_a_gpu(void) {
    check_sizes_share(use_gpu(A100, ""));
}

static void test_an_executable_outlives_its_session(void) {
    Arena *arena = case_start("freed first")->arena, passing = {0};
    Setting s = setting_in(&passing, NULL);
    s.w = tensor_of(arena, NULL, 40 * WIDTH, 0.5F);
    balun_executable *executable = compiled(arena, &s, 20);
    arena_release(&passing);
    check_run(arena, &s, executable, 20);
}

static void compile_and_drop(void *setting) {
    for (int rows = 20; rows <= MOST_ROWS; rows++) {
        Arena arena = {0};
        check_run(&arena, setting, compiled(&arena, setting, rows), rows);
        arena_release(&arena);
    }
}

static void *in_thread(void *setting) {
    return attempt(compile_and_drop, setting) ? setting : NULL;
}

static void test_threads_share_a_session(void) {
    Setting s = setting_in(case_start("threads")->arena, NULL);
    pthread_t threads[4];
    for (int i = 0; i < COUNT_OF(threads); i++)
        EXPECT(!pthread_create(&threads[i], NULL, in_thread, &s));
    int failures = 0;
    for (int i = 0; i < COUNT_OF(threads); i++) {
        void *failed;
        failures += pthread_join(threads[i], &failed) || failed;
    }
    EXPECT(failures == 0);
}

static void test_misuse_is_named(void) {
    Arena *arena = case_start("misuse")->arena;
    const Setting s = setting_in(arena, NULL);
    compiled(arena, &s, 20);
    use_gpu(A100, "");
    balun_executable *executable;
    balun_options options = {BALUN_CUDA, 0, &(balun_binding){"rows", 2}, 1, .session = s.session};
    EXPECT(balun_compile(s.program, &options, &executable) == BALUN_INVALID);
    EXPECT(strstr(balun_error_message(), "cannot serve sm_"));
    EXPECT(balun_expect(s.program, &options) == BALUN_INVALID);

    balun_program *updates;
    pass_on(balun_program_parse("balun 1\ninput w: f32[3]\nupdate w = neg(w)\n", &updates));
    arena_defer(arena, free_program, updates);
    options = (balun_options){.frozen = (const void *[]){s.w}};
    EXPECT(balun_compile(updates, &options, &executable) == BALUN_INVALID);
    EXPECT(strstr(balun_error_message(), "'w' is frozen"));
}

static Source source_of(Arena *arena, int64_t a, int64_t b, int64_t c) {
    Text numbers = {.arena = arena};
    const int64_t values[] = {a, b, c};
    for (int i = 0; i < COUNT_OF(values); i++) {
        source_add_number(&numbers, values[i]);
        text_add(&numbers, ";");
    }
    return source_from(arena, "prelude", "body", &(Text){0}, &numbers, 1, false);
}

static void test_widening_opens_only_the_numbers_that_differ(void) {
    Arena *arena = case_start("widening")->arena;
    const Source first = source_of(arena, 7, 7, -384), second = source_of(arena, 9, 9, -384);
    const Source wide = source_widened(arena, &first, &second);
    EXPECT(strstr(source_header(arena, &wide), "((idx)args->size[0]);((idx)args->size[0]);(-384)"));
    int64_t sizes[3];
    EXPECT(source_misfits(&wide, &first, sizes) == 0 && sizes[0] == 7);

    const Source unequal = source_of(arena, 7, 8, -384), other = source_of(arena, 7, 7, 5);
    EXPECT(source_misfits(&wide, &unequal, sizes) == 1);
    EXPECT(source_misfits(&wide, &other, sizes) == 1);
    const Source wider = source_widened(arena, &wide, &unequal);
    EXPECT(wider.slot_count == 2 && source_misfits(&wider, &second, sizes) == 0);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_sizes_share_kernels_and_weights_on_the_cpu),
                     TEST(test_sizes_share_kernels_and_weights_on_a_gpu),
                     TEST(test_an_executable_outlives_its_session),
                     TEST(test_threads_share_a_session), TEST(test_misuse_is_named),
                     TEST(test_widening_opens_only_the_numbers_that_differ));
}
