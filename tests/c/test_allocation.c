/* Each request for memory, a thread, a file or a process fails in turn, by a wrap at link time. The
 * call must succeed anyway or say why not. It must then work when made again, and leak nothing.
 *
 * Arenas serve thousands of requests. Only every few of those fail, unless BALUN_TEST_EVERY=1. */
#include "gpu.h"
#include "trial.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

typedef enum Kind { OF_SYSTEM, OF_ARENA, NO_KIND } Kind;
enum { USUAL_ARENA_STRIDE = 23, CUDA_OUT_OF_MEMORY = 2 };

static Kind failing = NO_KIND;
static bool spares_files;
static atomic_int countdown, blocks_held;

static bool fails(Kind kind) {
    if (kind != failing || countdown-- != 0)
        return false;
    errno = ENOMEM;
    return true;
}

#define WRAP(Type, name, parameters, arguments, failure)                                           \
    Type __real_##name parameters;                                                                 \
    Type __wrap_##name parameters {                                                                \
        return !spares_files && fails(OF_SYSTEM) ? (failure) : __real_##name arguments;            \
    }

// clang-format off
WRAP(void *, mmap, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f), MAP_FAILED)
WRAP(int, pthread_create, (void *a, void *b, void *c, void *d), (a, b, c, d), EAGAIN)
WRAP(int, posix_spawnp, (void *a, void *b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f), ENOMEM)
WRAP(int, memfd_create, (const char *a, unsigned b), (a, b), -1)
WRAP(int, open, (const char *a, int b, int c), (a, b, c), -1)
WRAP(int, openat, (int a, const char *b, int c, int d), (a, b, c, d), -1)
WRAP(int, mkdir, (const char *a, mode_t b), (a, b), -1)
WRAP(ssize_t, write, (int a, const void *b, size_t c), (a, b, c), -1)
WRAP(DIR *, fdopendir, (int a), (a), NULL)
// clang-format on

static void *counted(void *memory) {
    blocks_held += memory != NULL;
    return memory;
}

void *__real_malloc(size_t bytes);
void *__wrap_malloc(size_t bytes) {
    return fails(OF_SYSTEM) ? NULL : counted(__real_malloc(bytes));
}

void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
    return fails(OF_SYSTEM) ? NULL : counted(__real_calloc(count, size));
}

int __real_posix_memalign(void **memory, size_t alignment, size_t bytes);
int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    const int error = fails(OF_SYSTEM) ? ENOMEM : __real_posix_memalign(memory, alignment, bytes);
    blocks_held += !error;
    return error;
}

int __real_scandirat(int folder, const char *name, void *entries, void *filter, void *order);
int __wrap_scandirat(int folder, const char *name, void *entries, void *filter, void *order) {
    const int count =
        fails(OF_SYSTEM) ? -1 : __real_scandirat(folder, name, entries, filter, order);
    blocks_held += count > 0 ? count + 1 : 0;
    return count;
}

void __real_free(void *memory);
void __wrap_free(void *memory) {
    blocks_held -= memory != NULL;
    __real_free(memory);
}

#define WRAP_ARENA(Type, name, parameters, arguments)                                              \
    Type __real_##name parameters;                                                                 \
    Type __wrap_##name parameters {                                                                \
        if (fails(OF_ARENA))                                                                       \
            fail(BALUN_NO_MEMORY, "out of memory");                                                \
        return __real_##name arguments;                                                            \
    }

// clang-format off
WRAP_ARENA(void *, arena_alloc, (Arena *a, size_t b, size_t c), (a, b, c))
WRAP_ARENA(void *, arena_copy, (Arena *a, const void *b, size_t c), (a, b, c))
WRAP_ARENA(void *, arena_grow, (Arena *a, void *b, int c, int *d, size_t e), (a, b, c, d, e))
WRAP_ARENA(Arena *, arena_child, (Arena *a), (a))
// clang-format on

void __real_arena_defer(Arena *arena, void (*cleanup)(void *), void *handle);
void __wrap_arena_defer(Arena *arena, void (*cleanup)(void *), void *handle) {
    if (fails(OF_ARENA)) {
        cleanup(handle);
        fail(BALUN_NO_MEMORY, "out of memory");
    }
    __real_arena_defer(arena, cleanup, handle);
}

static Driver real_driver;

static Result allocate_on_device(void **memory, size_t bytes) {
    const Result result =
        fails(OF_SYSTEM) ? CUDA_OUT_OF_MEMORY : real_driver.cuMemAlloc_v2(memory, bytes);
    blocks_held += !result;
    return result;
}

static Result free_on_device(void *memory) {
    blocks_held--;
    return real_driver.cuMemFree_v2(memory);
}

static void expect_a_reason(balun_status status) {
    if (countdown >= 0 ||
        !(status == BALUN_NO_MEMORY || strstr(balun_error_message(), strerror(ENOMEM))))
        fail(BALUN_INTERNAL, "status %d: %s", status, balun_error_message());
}

/* There is one failure in each round, so a second try has to work. */
#define PERSIST(call)                                                                              \
    do {                                                                                           \
        const balun_status first = (call);                                                         \
        if (first)                                                                                 \
            expect_a_reason(first), pass_on(call);                                                 \
    } while (0)

static void fail_each_in_turn(const Sandbox *sandbox, void (*scenario)(void *)) {
    const char *every = getenv("BALUN_TEST_EVERY");
    const int strides[] = {[OF_SYSTEM] = 1, [OF_ARENA] = every ? atoi(every) : USUAL_ARENA_STRIDE};
    scenario((void *)sandbox);
    const Census before = take_census();
    for (Kind kind = OF_SYSTEM; kind < NO_KIND; kind++) {
        int turn = 0;
        do {
            const int blocks = blocks_held;
            countdown = turn;
            failing = kind;
            const balun_status status = attempt(scenario, (void *)sandbox);
            failing = NO_KIND;
            const Census after = take_census();
            if (status || blocks_held != blocks || after.descriptors != before.descriptors ||
                after.mappings != before.mappings || waitpid(-1, NULL, WNOHANG) >= 0)
                fail(BALUN_INTERNAL,
                     "request %d of kind %d: %+d blocks, %+d descriptors, %+d mappings, status %d: "
                     "%s",
                     turn, kind, blocks_held - blocks, after.descriptors - before.descriptors,
                     after.mappings - before.mappings, status, balun_error_message());
            turn += strides[kind];
        } while (countdown < 0);
        EXPECT(turn > 2 * strides[kind]);
        if (every)
            printf("%d requests %s; ", turn - strides[kind], kind ? "of arenas" : "of the system");
    }
    scenario((void *)sandbox);
    EXPECT(paths_in(sandbox->arena, sandbox->temporary).count == 0);
}

/* A failure spoils a program, so this starts again. */
static balun_status build_and_print(void) {
    balun_program *p;
    const char *text;
    balun_status status = balun_program_create(&p);
    if (status)
        return status;
    const balun_value x = balun_input(p, "x", "f32", balun_list(p, &(int){balun_size(p, "n")}, 1));
    balun_output(p, balun_call(p, "mul", (int[]){x, balun_real(p, 0.5)}, 2));
    status = balun_program_print(p, &text);
    EXPECT(status || strstr(text, "mul(x, 0.5)"));
    balun_program_free(p);
    return status;
}

static void build_and_plan(void *unused) {
    (void)unused;
    static const char text[] =
        "balun 1\n input x: f32[2, 16, 8, 8]\n input k: f32[16, 16, 3, 3]\n input w: f32[16, 16]\n"
        "q = view(avg_pool2d(relu(convolution(x, k, padding=1)), 2), [2, 16, 16])\n"
        "a = bmm(_softmax(bmm(q, transpose(q, 1, 2)), 2, false), q)\n"
        "output tanh(mm(tanh(mm(tanh(mm(tanh(mm(sum(a, [1]), w)), w)), w)), w))";
    PERSIST(build_and_print());
    balun_program *program;
    balun_options options = {0};
    PERSIST(balun_program_parse(text, &program));
    PERSIST(balun_infer(program, NULL, NULL));
    PERSIST(balun_session_create(&options.session));
    PERSIST(balun_expect(program, &options));
    balun_session_free(options.session);
    balun_program_free(program);
}

static void test_building_and_planning(void) {
    const Sandbox sandbox = sandbox_start();
    fail_each_in_turn(&sandbox, build_and_plan);
}

static void compile_and_run(void *context) {
    const Sandbox *sandbox = context;
    remove_tree(sandbox->cache);
    balun_program *program;
    balun_executable *executable;
    balun_options options = {.sizes = &(balun_binding){"n", 3},
                             .size_count = 1,
                             .frozen = (const void *[]){NULL, trial_weight.data}};
    PERSIST(balun_program_parse(trial_text, &program));
    PERSIST(balun_session_create(&options.session));
    PERSIST(balun_compile(program, &options, &executable));
    PERSIST(trial_run(executable, 3));
    balun_executable_free(executable);
    options.device = BALUN_REFERENCE;
    PERSIST(balun_compile(program, &options, &executable));
    PERSIST(trial_run(executable, 3));
    balun_executable_free(executable);
    balun_session_free(options.session);
    balun_program_free(program);
}

static void test_compiling_and_running(void) {
    const Sandbox sandbox = sandbox_start();
    fail_each_in_turn(&sandbox, compile_and_run);
}

static const char *model_folder;
static balun_load_options loading;

static void save(void *unused) {
    (void)unused;
    balun_program *program;
    balun_save_options options;
    trial_save_options(&options, 3);
    PERSIST(balun_program_parse(trial_text, &program));
    PERSIST(balun_model_save(program, &options, model_folder));
    balun_program_free(program);
}

static void load_and_run(void *unused) {
    (void)unused;
    balun_model *model;
    PERSIST(balun_model_load(model_folder, &loading, &model));
    PERSIST(trial_run_model(model, 2));
    PERSIST(trial_run_model(model, 3));
    balun_model_free(model);
}

static void test_saving(void) {
    const Sandbox sandbox = sandbox_start();
    model_folder = path_in(&sandbox, "model");
    fail_each_in_turn(&sandbox, save);
    EXPECT(paths_in(sandbox.arena, sandbox.root).count == 4); /* No draft has stayed behind. */
}

static void test_loading_with_no_compiler(void) {
    const Sandbox sandbox = sandbox_start();
    model_folder = path_in(&sandbox, "model");
    save(NULL);
    set_variable(sandbox.arena, "CC", "no-such-compiler");
    loading = (balun_load_options){0};
    fail_each_in_turn(&sandbox, load_and_run);
}

static void test_loading_on_cuda(void) {
    const Sandbox sandbox = sandbox_start();
    model_folder = path_in(&sandbox, "model");
    save(NULL);
    use_gpu(A100, "");
    real_driver = *cuda_driver();
    ((Driver *)cuda_driver())->cuMemAlloc_v2 = allocate_on_device;
    ((Driver *)cuda_driver())->cuMemFree_v2 = free_on_device;
    loading = (balun_load_options){BALUN_CUDA};
    spares_files = true; /* The simulator is slow to compile, and never makes one binary twice. */
    fail_each_in_turn(&sandbox, load_and_run);
    spares_files = false;
}

static void test_kernels_run_on_the_threads_that_start(void) {
    sandbox_start();
    const balun_options options = {.sizes = &(balun_binding){"n", MOST_TRIAL_ROWS}, 1};
    balun_program *program;
    balun_executable *executable;
    pass_on(balun_set_threads(4));
    pass_on(balun_program_parse(trial_text, &program));
    pass_on(balun_compile(program, &options, &executable));
    for (int started = 0; started < 3; started++) {
        countdown = started > 0;
        failing = OF_SYSTEM;
        const balun_status status = trial_run(executable, MOST_TRIAL_ROWS);
        failing = NO_KIND;
        EXPECT(status == BALUN_OK && countdown < 0);
    }
    balun_executable_free(executable);
    balun_program_free(program);
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_building_and_planning), TEST(test_compiling_and_running),
                     TEST(test_saving), TEST(test_loading_with_no_compiler),
                     TEST(test_loading_on_cuda), TEST(test_kernels_run_on_the_threads_that_start));
}
