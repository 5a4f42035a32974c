/* Threads that compile and call at once, from an empty cache. `make tsan` looks for races here. */
#include "trial.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CALLERS = 4, WIDTH = 64, ROWS = 2000 };

/* Several kernels with a workspace between them, each large enough for a team of threads. */
static const char text[] = "balun 1\nsize rows\ninput x: f32[rows, 64]\ninput w: f32[64, 64]\n"
                           "y = mm(x, mul(w, 2))\n"
                           "output sub(y, amax(y, [0]))\n";

static char root[] = "/tmp/balun-test-XXXXXX";
static char model_folder[sizeof root + 8];
static float identity[WIDTH][WIDTH];

/* What the callers of a test share. */
static balun_program *program;
static balun_session *session;
static balun_executable *executable;
static balun_model *model;

typedef struct Caller {
    void (*work)(struct Caller *);
    int number;
    Arena arena;
    pthread_t thread;
} Caller;

static pthread_barrier_t start;
static atomic_int failures;

static void do_work(void *caller) {
    ((Caller *)caller)->work(caller);
}

static void *run_caller(void *caller) {
    pthread_barrier_wait(&start);
    if (attempt(do_work, caller)) {
        puts(balun_error_message());
        failures++;
    }
    arena_release(&((Caller *)caller)->arena);
    return NULL;
}

static void all_at_once(void (*work)(Caller *)) {
    Caller callers[CALLERS];
    failures = 0;
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = (Caller){work, i};
        if (pthread_create(&callers[i].thread, NULL, run_caller, &callers[i]))
            abort();
    }
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i].thread, NULL);
    EXPECT(failures == 0);
}

/* Callers have different numbers, so that a mix-up between them shows. */
static balun_tensor tensor_for(Caller *caller, Arena *arena, int rows) {
    float *x = NEW_ARRAY(arena, float, rows *WIDTH);
    for (int i = 0; i < rows * WIDTH; i++)
        x[i] = (float)(i / WIDTH * (caller->number + 1));
    return (balun_tensor){x, (size_t)rows * WIDTH * sizeof *x, "f32", 2, {rows, WIDTH}};
}

static void expect_right(const Caller *caller, const float *y, int rows) {
    for (int i = 0; i < rows * WIDTH; i++)
        EXPECT(y[i] == (float)(2 * (i / WIDTH - rows + 1) * (caller->number + 1)));
}

static void call_executable(Caller *caller, const balun_executable *called, int rows) {
    Arena *arena = arena_scratch(&caller->arena);
    void *x = tensor_for(caller, arena, rows).data, *y = tensor_for(caller, arena, rows).data;
    const size_t bytes = balun_describe(called)->workspace_bytes;
    pass_on(balun_run(called, &(balun_buffers){(void *[]){x, identity}, &y, 2, 1,
                                               arena_alloc(arena, bytes, 1), bytes}));
    expect_right(caller, y, rows);
}

static void call_model(Caller *caller, balun_model *called, int rows) {
    Arena *arena = arena_scratch(&caller->arena);
    balun_tensor x = tensor_for(caller, arena, rows), y = tensor_for(caller, arena, rows);
    pass_on(balun_model_run(called, &x, 1, &y, 1, NULL));
    expect_right(caller, y.data, rows);
}

static balun_executable *compiled(int rows, balun_session *in) {
    balun_executable *result;
    pass_on(balun_compile(program,
                          &(balun_options){.sizes = &(balun_binding){"rows", rows},
                                           .size_count = 1,
                                           .session = in,
                                           .sizes_vary = in,
                                           .frozen = in ? (const void *[]){NULL, identity} : NULL},
                          &result));
    return result;
}

static void compile_and_call(Caller *caller, int rows, balun_session *in) {
    balun_executable *own = compiled(rows, in);
    call_executable(caller, own, rows);
    balun_executable_free(own);
}

static void compile_the_same_kernels(Caller *caller) {
    for (int i = 0; i < 3; i++)
        compile_and_call(caller, ROWS, NULL);
}

static void test_separate_executables(void) {
    all_at_once(compile_the_same_kernels);
}

static void call_and_change_the_threads(Caller *caller) {
    for (int i = 0; i < 20; i++) {
        pass_on(balun_set_threads(2 + (i + caller->number) % 3));
        call_executable(caller, executable, ROWS);
    }
}

static void test_one_executable(void) {
    executable = compiled(ROWS, NULL);
    all_at_once(call_and_change_the_threads);
    balun_executable_free(executable);
    pass_on(balun_set_threads(3));
}

static void compile_many_sizes(Caller *caller) {
    for (int i = 0; i < 12; i++)
        compile_and_call(caller, ROWS - 7 * i - caller->number / 2, session);
}

static void test_one_session_with_frozen_weights(void) {
    pass_on(balun_session_create(&session));
    all_at_once(compile_many_sizes);
    balun_session_free(session);
}

static void use_own_and_shared_model(Caller *caller) {
    balun_model *own;
    pass_on(balun_model_load(model_folder, NULL, &own));
    for (int i = 0; i < 12; i++)
        call_model(caller, i % 3 ? model : own, ROWS - (i + caller->number) % 8);
    balun_model_free(own);
}

static void test_saved_models(void) {
    const balun_save_options options = {&(balun_weight){"w", identity, sizeof identity},
                                        1,
                                        &(balun_range){"rows", ROWS - 7, ROWS},
                                        1,
                                        .threads = (int[]){3},
                                        1};
    pass_on(balun_model_save(program, &options, model_folder));
    pass_on(balun_model_load(model_folder, NULL, &model));
    all_at_once(use_own_and_shared_model);
    balun_model_free(model);
}

static void make_mistakes(Caller *caller) {
    const char *name = formatted(&caller->arena, "missing%d", caller->number);
    const char *wrong = formatted(&caller->arena, "balun 1\noutput %s", name);
    for (int i = 0; i < 1000; i++) {
        balun_program *none;
        EXPECT(balun_program_parse(wrong, &none) && strstr(balun_error_message(), name));
    }
}

static void test_errors_stay_on_their_threads(void) {
    all_at_once(make_mistakes);
}

int main(int argc, char **argv) {
    if (!mkdtemp(root) || setenv("BALUN_CACHE_DIR", root, true) || balun_set_threads(3) ||
        balun_program_parse(text, &program) || pthread_barrier_init(&start, NULL, CALLERS))
        return EXIT_FAILURE;
    snprintf(model_folder, sizeof model_folder, "%s/model", root);
    for (int i = 0; i < WIDTH; i++)
        identity[i][i] = 1;
    const int status =
        RUN_TESTS(argc, argv, TEST(test_separate_executables), TEST(test_one_executable),
                  TEST(test_one_session_with_frozen_weights), TEST(test_saved_models),
                  TEST(test_errors_stay_on_their_threads));
    balun_program_free(program);
    remove_tree(root);
    return status;
}
