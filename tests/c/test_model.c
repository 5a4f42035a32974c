/* Saved models through the C API: threads, memory, bad calls, and CUDA in the simulator. */
#include "gpu.h"

#include <ftw.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Counts every allocation in the process. A sanitizer needs its own allocator. */
static atomic_long allocations;
#ifndef __SANITIZE_ADDRESS__
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);

void *malloc(size_t bytes) {
    allocations++;
    return __libc_malloc(bytes);
}

void *calloc(size_t count, size_t bytes) {
    allocations++;
    return __libc_calloc(count, bytes);
}

int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    allocations++;
    return !(*memory = __libc_memalign(alignment, bytes));
}
#endif

enum { WIDTH = 64, MOST_ROWS = 3000 };

/* Each column less its maximum, which needs a workspace; and a count of the runs. */
static const char program_text[] = "balun 1\nsize rows\n"
                                   "input x: f32[rows, 64]\ninput scale: f32[64]\n"
                                   "scaled = mul(x, add(scale, 1))\n"
                                   "output sub(scaled, amax(scaled, [0]))\n";
static const char counter_text[] = "balun 1\ninput step: i64[]\ninput count: i64[]\n"
                                   "next = add(count, step)\nupdate count = next\noutput next\n";

static char root[] = "/tmp/balun-test-XXXXXX";
static Arena arena;

static void free_model(void *model) {
    balun_model_free(model);
}

static balun_status save_text(const char *text, const balun_save_options *options) {
    balun_program *program;
    pass_on(balun_program_parse(text, &program));
    const balun_status status = balun_model_save(program, options, root);
    balun_program_free(program);
    return status;
}

static balun_model *loaded(balun_device device) {
    balun_model *model;
    pass_on(balun_model_load(root, &(balun_load_options){device}, &model));
    arena_defer(&arena, free_model, model);
    return model;
}

static balun_model *scaling_model(const char *gpu, int64_t least, int64_t most) {
    float scale[WIDTH];
    for (int i = 0; i < WIDTH; i++)
        scale[i] = (float)i;
    pass_on(save_text(program_text,
                      &(balun_save_options){&(balun_weight){"scale", scale, sizeof scale}, 1,
                                            &(balun_range){"rows", least, most}, 1, &gpu, !!gpu,
                                            (int[]){3}, 1, (const char *[]){"y"}}));
    return loaded(gpu ? BALUN_CUDA : BALUN_CPU);
}

typedef struct Caller {
    balun_model *model;
    int rows;
    balun_tensor x, y;
    bool right;
} Caller;

static Caller caller_of(balun_model *model, int rows) {
    const size_t bytes = (size_t)rows * WIDTH * sizeof(float);
    float *x = arena_alloc(&arena, bytes, 1);
    for (int i = 0; i < rows * WIDTH; i++)
        x[i] = (float)(i / WIDTH);
    return (Caller){model,
                    rows,
                    {x, bytes, "f32", 2, {rows, WIDTH}},
                    {arena_alloc(&arena, bytes, 1), bytes},
                    true};
}

static bool is_right(const Caller *caller) {
    bool right = caller->y.rank == 2 && caller->y.sizes[0] == caller->rows;
    for (int i = 0; i < caller->rows * WIDTH; i++)
        right &= ((float *)caller->y.data)[i] ==
                 (float)((i / WIDTH - caller->rows + 1) * (i % WIDTH + 1));
    return right;
}

static bool runs_right(Caller *caller) {
    memset(caller->y.data, POISON, caller->y.bytes);
    return !balun_model_run(caller->model, &caller->x, 1, &caller->y, 1, NULL) && is_right(caller);
}

static void test_signature(void) {
    balun_model *model = scaling_model(NULL, 2, MOST_ROWS);
    const balun_signature *signature = balun_model_signature(model);
    EXPECT(signature->input_count == 1 && !strcmp(signature->inputs[0].text, "f32[rows, 64]"));
    EXPECT(!strcmp(signature->inputs[0].size_names[0], "rows") && !signature->inputs[0].updated);
    EXPECT(!strcmp(signature->outputs[0].name, "y") && signature->outputs[0].sizes[0] == -1);
    EXPECT(signature->sizes[0].most == MOST_ROWS && strstr(signature->kernels, "3 threads"));
    balun_tensor y = {0};
    EXPECT(!balun_model_prepare(model, &(balun_tensor){NULL, 0, "f32", 2, {7, WIDTH}}, 1, &y, 1));
    EXPECT(y.bytes == 7 * WIDTH * sizeof(float) && y.sizes[0] == 7 && !strcmp(y.dtype, "f32"));
}

static void test_warm_runs_allocate_nothing(void) {
    balun_model *model = scaling_model(NULL, 2, MOST_ROWS);
    Caller small = caller_of(model, 5), large = caller_of(model, MOST_ROWS);
    EXPECT(runs_right(&small) && runs_right(&large));
    const long before = allocations;
    for (int i = 0; i < 10; i++)
        EXPECT(runs_right(&small) && runs_right(&large));
    EXPECT(allocations == before);
}

/* Through more sizes than a model keeps executables for. */
static void *call_with_many_sizes(void *context) {
    Caller *caller = context;
    for (int i = 0; i < 100; i++) {
        caller->x.sizes[0] = caller->rows -= 4;
        caller->right &= runs_right(caller);
    }
    return NULL;
}

static void *count_often(void *model) {
    int64_t step = 1, count;
    for (int i = 0; i < 1000; i++)
        balun_model_run(model, &(balun_tensor){&step, 8, "i64"}, 1, &(balun_tensor){&count, 8}, 1,
                        NULL);
    return NULL;
}

static void test_threads_at_once(void) {
    enum { CALLERS = 4 };
    balun_model *model = scaling_model(NULL, 2, MOST_ROWS);
    Caller callers[CALLERS];
    pthread_t threads[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = caller_of(model, MOST_ROWS - i);
        EXPECT(!pthread_create(&threads[i], NULL, call_with_many_sizes, &callers[i]));
    }
    for (int i = 0; i < CALLERS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < CALLERS; i++)
        EXPECT(callers[i].right);
}

static void test_state_takes_turns(void) {
    int64_t step = 0, count = 5;
    pass_on(save_text(counter_text, &(balun_save_options){&(balun_weight){"count", &count, 8}, 1}));
    balun_model *model = loaded(BALUN_CPU);
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, count_often, model));
    count_often(model);
    pthread_join(thread, NULL);
    const balun_tensor input = {&step, 8, "i64"};
    EXPECT(!balun_model_run(model, &input, 1, &(balun_tensor){&count, 8}, 1, NULL) &&
           count == 2005);
    model = loaded(BALUN_CPU);
    EXPECT(!balun_model_run(model, &input, 1, &(balun_tensor){&count, 8}, 1, NULL) && count == 5);
}

#if defined(__x86_64__) /* qemu-user cannot start threads after a fork. */
static void test_child_of_fork_has_its_own_threads(void) {
    Caller caller = caller_of(scaling_model(NULL, 2, MOST_ROWS), MOST_ROWS);
    EXPECT(runs_right(&caller));
    const pid_t child = fork();
    if (!child) {
        alarm(60);
        _exit(!runs_right(&caller));
    }
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}
#endif

static bool refused(balun_status status, const char *words) {
    return status == BALUN_INVALID && strstr(balun_error_message(), words);
}

static void test_bad_calls(void) {
    balun_model *model = scaling_model(NULL, 2, MOST_ROWS), *none = model;
    const Caller good = caller_of(model, 4);
    Caller c;
#define REFUSES(change, words)                                                                     \
    (c = good, change, EXPECT(refused(balun_model_run(c.model, &c.x, 1, &c.y, 1, NULL), words)))
    REFUSES(c.model = NULL, "the model is null");
    REFUSES(c.x.dtype = NULL, "has no dtype");
    REFUSES(c.x.rank = 99, "rank outside");
    REFUSES(c.x.sizes[0] = 1, "is f32[1, 64], but the model takes f32[rows, 64] with rows from 2");
    REFUSES(c.x.sizes[0] = 5, "input 0 (x) has room for 1024 bytes, but needs 1280");
    REFUSES(c.y.bytes--, "output 0 (y) has room for 1023 bytes");
    REFUSES(c.y.data = NULL, "output 0 (y) is null");
    REFUSES(c.y.data = (char *)c.y.data + 1, "not aligned");
    REFUSES(c.y.data = (char *)c.x.data + 1020, "output 0 (y) overlaps input 0 (x)");
    REFUSES(c.x.on_device = true, "loaded for the CPU");
    EXPECT(refused(balun_model_run(model, NULL, 1, &c.y, 1, NULL), "is null"));
    EXPECT(refused(balun_model_run(model, &good.x, 1, &c.y, 0, NULL), "has 1 output"));
    EXPECT(refused(balun_model_load(NULL, NULL, &none), "is null") && !none);
    EXPECT(refused(balun_model_load(root, NULL, NULL), "is null"));
    EXPECT(refused(balun_set_threads(-1), "from 0 to"));
    c = good;
    EXPECT(runs_right(&c));
}

static void test_bad_saves(void) {
    const balun_range rows = {"rows", 1, 2};
    const balun_weight weight = {"scale", root, 4};
    EXPECT(refused(save_text(program_text, NULL), "'rows' has no range"));
    EXPECT(refused(save_text(program_text, &(balun_save_options){&weight, 1, &rows, 1}),
                   "4 bytes are not one f32[64]"));
    EXPECT(refused(save_text(counter_text, &(balun_save_options){&weight, 1}), "is no input"));
    EXPECT(refused(save_text(counter_text, &(balun_save_options){NULL, 1}), "are null"));
    EXPECT(
        refused(save_text(counter_text, &(balun_save_options){.metadata = "1, \"a\": 2"}), "JSON"));
    EXPECT(refused(balun_model_save(NULL, NULL, root), "the program is null"));
}

static void test_cuda_memory_and_host_memory(void) {
    const Device *gpu = use_gpu(HOPPER, "");
    Backend *backend = gpu->backend(&arena);
    Caller host = caller_of(scaling_model("sm_90a", 9, 9), 9);
    pass_on(balun_model_run(host.model, &host.x, 1, &host.y, 1, NULL));
    EXPECT(is_right(&host));
    /* The output is not aligned for vectors, and so is copied. */
    for (size_t offset = 0; offset <= 4; offset += 4) {
        balun_tensor x = host.x, y = {.bytes = host.y.bytes, .on_device = true};
        x.data = backend->allocate(backend, &arena, (int64_t)x.bytes), x.on_device = true;
        y.data = (char *)backend->allocate(backend, &arena, (int64_t)(y.bytes + offset)) + offset;
        gpu->upload(x.data, host.x.data, x.bytes);
        pass_on(balun_model_run(host.model, &x, 1, &y, 1, NULL));
        memset(host.y.data, POISON, y.bytes);
        gpu->download(host.y.data, y.data, y.bytes);
        EXPECT(is_right(&host));
    }
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int main(int argc, char **argv) {
    if (!mkdtemp(root) || balun_set_threads(3))
        return EXIT_FAILURE;
    static const Test tests[] = {
        TEST(test_signature),
        TEST(test_warm_runs_allocate_nothing),
        TEST(test_threads_at_once),
        TEST(test_state_takes_turns),
#if defined(__x86_64__)
        TEST(test_child_of_fork_has_its_own_threads),
#endif
        TEST(test_bad_calls),
        TEST(test_bad_saves),
        TEST(test_cuda_memory_and_host_memory),
    };
    const int status = run_tests(argc, argv, tests, COUNT_OF(tests));
    arena_release(&arena);
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return status;
}
