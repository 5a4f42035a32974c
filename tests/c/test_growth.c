/* What the process holds stays flat over many calls, shapes and compiles. BALUN_TEST_LONG=1 makes
 * each count 100,000 or 1,000, and prints the census. */
#include "gpu.h"
#include "trial.h"

#include <stdio.h>
#include <stdlib.h>

/* The slack is what malloc's own caches may come to hold. */
enum { SLACK_BYTES = 32 << 10, WARM_ROUNDS = 20, KEPT_SHAPES = 300 };

typedef struct Subject {
    balun_device device;
    const char *folder;
    balun_program *program;
    balun_session *session;
    balun_executable *executable;
    balun_model *model;
} Subject;

static void free_subject(void *context) {
    const Subject *subject = context;
    balun_model_free(subject->model);
    balun_executable_free(subject->executable);
    balun_session_free(subject->session);
    balun_program_free(subject->program);
}

static Subject *subject_on(balun_device device) {
    const Sandbox sandbox = sandbox_start();
    if (device == BALUN_CUDA)
        use_gpu(A100, "");
    Subject *s = NEW(sandbox.arena, Subject);
    *s = (Subject){device, path_in(&sandbox, "model")};
    arena_defer(sandbox.arena, free_subject, s);
    balun_save_options saving;
    trial_save_options(&saving, MOST_TRIAL_ROWS);
    pass_on(balun_program_parse(trial_text, &s->program));
    pass_on(balun_session_create(&s->session));
    pass_on(balun_model_save(s->program, &saving, s->folder));
    pass_on(balun_model_load(s->folder, &(balun_load_options){device}, &s->model));
    return s;
}

static void expect_flat(Subject *subject, void (*round)(Subject *, int), int warm, int usual,
                        int many) {
    const int rounds = getenv("BALUN_TEST_LONG") ? many : usual;
    for (int i = 0; i < warm; i++)
        round(subject, i);
    const Census before = take_census();
    for (int i = warm; i < warm + rounds; i++)
        round(subject, i);
    const Census after = take_census();
    if (getenv("BALUN_TEST_LONG"))
        printf("%d rounds: %+lld bytes, %+d mappings, %+d kernels, %+d descriptors, %+d threads\n",
               rounds, (long long)(after.heap_bytes - before.heap_bytes),
               after.mappings - before.mappings, after.kernels - before.kernels,
               after.descriptors - before.descriptors, after.threads - before.threads);
    EXPECT(after.heap_bytes <= before.heap_bytes + SLACK_BYTES);
    EXPECT(after.mappings <= before.mappings && after.descriptors <= before.descriptors);
    EXPECT(after.threads <= before.threads);
}

static void call(Subject *s, int round) {
    pass_on(trial_run_model(s->model, 2 + round % 3));
    if (s->executable)
        pass_on(trial_run(s->executable, 3));
}

/* Only plans, since the rows soon run to many. From so many on they need no other kernel. */
static void new_shape(Subject *s, int round) {
    const balun_tensor input = {.dtype = "f32", 2, {MOST_TRIAL_ROWS - round, TRIAL_WIDTH}};
    pass_on(balun_model_prepare(s->model, &input, 1, &(balun_tensor){0}, 1));
}

static void compile_and_drop(Subject *s, int round) {
    const char *report;
    balun_model *model;
    pass_on(balun_model_load(s->folder, &(balun_load_options){s->device}, &model));
    pass_on(trial_run_model(model, 2 + round % 3));
    balun_model_free(model);
    if (s->device == BALUN_CPU)
        pass_on(trial_whole(&report));
}

static void check_device(Subject *s) {
    expect_flat(s, compile_and_drop, WARM_ROUNDS, 100, 1000);
    expect_flat(s, call, WARM_ROUNDS, s->device == BALUN_CPU ? 100000 : 2000, 100000);
    expect_flat(s, new_shape, KEPT_SHAPES, 2000, 100000);
}

static void test_on_cpu(void) {
    Subject *s = subject_on(BALUN_CPU);
    const balun_options options = {.sizes = &(balun_binding){"n", 3}, 1};
    pass_on(balun_compile(s->program, &options, &s->executable));
    check_device(s);
}

static void test_on_cuda(void) {
    check_device(subject_on(BALUN_CUDA));
}

static void test_equal_kernels_are_loaded_once_and_go_with_their_last_user(void) {
    Subject *s = subject_on(BALUN_CPU);
    const int before = take_census().kernels;
    balun_executable *executables[4];
    for (int i = 0; i < COUNT_OF(executables); i++) {
        pass_on(balun_compile(s->program, &(balun_options){.sizes = &(balun_binding){"n", 3}, 1},
                              &executables[i]));
        EXPECT(take_census().kernels == before + 2);
    }
    for (int i = 0; i < COUNT_OF(executables); i++) {
        pass_on(trial_run(executables[i], 3));
        balun_executable_free(executables[i]);
    }
    EXPECT(take_census().kernels == before);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_on_cpu), TEST(test_on_cuda),
                     TEST(test_equal_kernels_are_loaded_once_and_go_with_their_last_user));
}
