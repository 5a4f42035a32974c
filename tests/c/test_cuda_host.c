/* The host's side of the CUDA back end: graphs, streams, devices, and what it says when it cannot
 * start. */
#include "../simulator/statistics.h"
#include "builders.h"
#include "cuda/cuda.h"
#include "gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MANY_STEPS = 9, FEW_STEPS = 3 };

/* What only the simulator can tell. */
#define EXPECT_SINCE(before, field, change)                                                        \
    EXPECT(gpu_is_real() || statistics().field == (before).field + (change))

static Statistics statistics(void) {
    return gpu_is_real() ? (Statistics){0} : *(const Statistics *)driver_symbol("sim_statistics");
}

/* One kernel a step, each of which needs the last one's result. */
static Case *chain_of_scans(int steps) {
    Case *c = case_start("chain of %d scans", steps);
    Node *x = random_input(c, F32, SHAPE(6, 6));
    for (int step = 0; step < steps; step++)
        x = build_scan(c->graph, REDUCE_SUM, ir_unary(c->graph, OP_SIN, x), step % 2, false);
    c->tolerance = 1e-3;
    add_output(c, x);
    return c;
}

/* A call's own memory. */
typedef struct Call {
    void *input, *output, *workspace;
} Call;

static char *inside_margins(Case *c, const Device *gpu, int64_t bytes) {
    return (char *)gpu->allocate(c->arena, (size_t)(MARGIN_BYTES + bytes + MARGIN_BYTES)) +
           MARGIN_BYTES;
}

enum { TENSOR_BYTES = 6 * 6 * sizeof(float) };

static void upload_new_input(Case *c, const Device *gpu, const Call *call) {
    fill_uniform(c, c->graph->inputs.items[0].node, -1, 1);
    gpu->upload(call->input, c->inputs.items[0].data, TENSOR_BYTES);
}

static Call new_call(Case *c, const Device *gpu, const Executable *executable) {
    const Call call = {inside_margins(c, gpu, TENSOR_BYTES), inside_margins(c, gpu, TENSOR_BYTES),
                       inside_margins(c, gpu, executable->workspace_bytes)};
    upload_new_input(c, gpu, &call);
    return call;
}

static void run(const Executable *executable, const Call *call, void *stream) {
    executable_run(NULL, executable, 0, executable->step_count, &call->input, &call->output,
                   call->workspace, stream);
}

static void expect_output(Case *c, const Device *gpu, const Call *call, const Outcome *expected) {
    Outcome actual = outcome_before_run(c);
    CALL_DRIVER(cuCtxSynchronize, (void));
    gpu->download(actual.tensors[0].data, call->output, TENSOR_BYTES);
    actual.tensors[1] = expected->tensors[1];
    expect_same_outcome(c, &actual, expected);
}

static void check_output(Case *c, const Device *gpu, const Call *call) {
    const Outcome expected = outcome_of_interpreter(c);
    expect_output(c, gpu, call, &expected);
}

static void test_few_steps_are_launched_one_by_one(void) {
    const Device *gpu = use_gpu(A100, "");
    const Statistics before = statistics();
    EXPECT(check_on_device(chain_of_scans(FEW_STEPS), gpu, "scan")->step_count == FEW_STEPS);
    EXPECT_SINCE(before, plain_launches, FEW_STEPS);
    EXPECT_SINCE(before, graph_launches, 0);
}

static void test_a_graph_follows_its_pointers(void) {
    const Device *gpu = use_gpu(A100, "");
    const Statistics before = statistics();
    Case *c = chain_of_scans(MANY_STEPS);
    const Executable *executable = compile_for_device(c, gpu);
    const Call first = new_call(c, gpu, executable);
    run(executable, &first, NULL);
    upload_new_input(c, gpu, &first);
    run(executable, &first, NULL);
    const Outcome of_first = outcome_of_interpreter(c);
    EXPECT_SINCE(before, node_updates, 0);

    /* Only the first and the last step see the caller's tensors. */
    Call second = new_call(c, gpu, executable);
    second.workspace = first.workspace;
    run(executable, &second, NULL);
    EXPECT_SINCE(before, node_updates, 2);
    check_output(c, gpu, &second);

    const Call third = new_call(c, gpu, executable);
    run(executable, &third, NULL);
    EXPECT_SINCE(before, node_updates, 2 + MANY_STEPS);
    check_output(c, gpu, &third);
    expect_output(c, gpu, &first, &of_first);

    EXPECT_SINCE(before, graphs_instantiated, 1);
    EXPECT_SINCE(before, graph_launches, 4);
    EXPECT_SINCE(before, plain_launches, 0);
    case_start("the executable is gone");
    EXPECT_SINCE(before, live_graphs, 0);
}

static void test_a_callers_capture_outlives_the_executable(void) {
    enum { NON_BLOCKING = 1, GLOBAL_CAPTURE = 0 };
    const Device *gpu = use_gpu(A100, "");
    const Driver *driver = cuda_driver();
    const Statistics before = statistics();
    Case *c = chain_of_scans(MANY_STEPS);
    static Arena passing;
    Backend *backend = gpu->backend(&passing);
    const Executable *executable =
        executable_create(&passing, schedule_graph(c->graph, backend), backend, NULL, NULL);
    const Call call = new_call(c, gpu, executable);

    void *stream, *graph, *instance;
    CALL_DRIVER(cuStreamCreate, (void **, unsigned), &stream, NON_BLOCKING);
    CALL_DRIVER(cuStreamBeginCapture_v2, (void *, int), stream, GLOBAL_CAPTURE);
    run(executable, &call, stream);
    CALL_DRIVER(cuStreamEndCapture, (void *, void **), stream, &graph);
    EXPECT_SINCE(before, kernels_run[0], 0);

    upload_new_input(c, gpu, &call);
    run(executable, &call, stream);
    check_output(c, gpu, &call);
    arena_release(&passing);

    cuda_check(driver->cuGraphInstantiateWithFlags(&instance, graph, 0), "instantiate");
    upload_new_input(c, gpu, &call);
    cuda_check(driver->cuGraphLaunch(instance, stream), "replay");
    check_output(c, gpu, &call);
    driver->cuGraphExecDestroy(instance);
    driver->cuGraphDestroy(graph);
    CALL_DRIVER(cuStreamDestroy_v2, (void *), stream);
}

static void *current_context(void) {
    void *context;
    CALL_DRIVER(cuCtxGetCurrent, (void **), &context);
    return context;
}

static void test_a_second_device(void) {
    const Device *gpu = use_gpu(A100, "");
    int devices;
    cuda_check(cuda_driver()->cuDeviceGetCount(&devices), "count the devices");
    if (devices < 2)
        skip_test("there is one GPU");
    /* The first device has loaded the same kernels. */
    Case *c = chain_of_scans(MANY_STEPS);
    check_on_device(c, gpu, NULL);
    const Statistics before = statistics();
    const void *first_context = current_context();
    Backend *backend = cuda_backend(c->arena, 1);
    const Executable *executable =
        executable_create(c->arena, schedule_graph(c->graph, backend), backend, NULL, NULL);
    EXPECT(current_context() == first_context);

    select_device(1);
    const Call call = new_call(c, gpu, executable);
    select_device(0);
    run(executable, &call, NULL);
    EXPECT(current_context() == first_context);
    select_device(1);
    check_output(c, gpu, &call);
    EXPECT_SINCE(before, kernels_run[0], 0);
    EXPECT_SINCE(before, kernels_run[1], MANY_STEPS);
}

typedef struct Run {
    const Executable *executable;
    Call call;
} Run;

static void attempt_run(void *context) {
    const Run *wanted = context;
    run(wanted->executable, &wanted->call, NULL);
}

static void test_a_failed_launch_leaves_all_usable(void) {
    if (gpu_is_real())
        skip_test("a real GPU's context does not survive a fault");
    const Device *gpu = use_gpu(A100, "");
    Case *c = chain_of_scans(MANY_STEPS);
    const Executable *executable = compile_for_device(c, gpu);
    const Call call = new_call(c, gpu, executable);
    select_device(1);
    const void *context = current_context();
    EXPECT(attempt(attempt_run, &(Run){executable, {call.input, NULL, call.workspace}}) ==
           BALUN_DEVICE);
    EXPECT(strstr(balun_error_message(), "CUDA could not launch a graph"));
    EXPECT(current_context() == context);
    run(executable, &call, NULL);
    check_output(c, gpu, &call);
}

typedef struct Refusal {
    const char *variable, *value;
    int device;
    balun_status status;
    const char *message;
} Refusal;

static const Refusal refusals[] = {
    {"BALUN_CUDA_DRIVER", "libabsent.so", 0, BALUN_DEVICE,
     "cannot load the NVIDIA driver (libabsent"},
    {"BALUN_CUDA_DRIVER", "libm.so.6", 0, BALUN_DEVICE, "libm.so.6 has no cuInit"},
    {"BALUN_SIMULATOR", "devices=0", 0, BALUN_DEVICE, "did not start: no device is detected"},
    {"BALUN_SIMULATOR", "driver=11080", 0, BALUN_DEVICE, "CUDA 11.8. Update it to 12.0"},
    {"BALUN_SIMULATOR", "capability=75", 0, BALUN_DEVICE, "capability 7.5. Balun needs 8.0"},
    {"BALUN_SIMULATOR", "devices=2", 2, BALUN_DEVICE, "no CUDA device 2: the driver sees 2"},
    {"BALUN_NVRTC", "libabsent.so", 0, BALUN_TOOLCHAIN, "set BALUN_NVRTC"},
    {"BALUN_CUDA_TIER", "sm_70", 0, BALUN_INVALID, "it may be sm_80 or sm_90a"},
    {"BALUN_CUDA_TUNE", "multiprocessors=x", 0, BALUN_INVALID, "other than a positive number"},
};

static void open_backend(void *refusal) {
    Arena *arena = case_start("refusal")->arena;
    Backend *backend = cuda_backend(arena, ((const Refusal *)refusal)->device);
    backend->open_toolchain(backend, arena);
}

/* Twice, since the first failure must not leave a half-loaded driver behind. */
static bool is_refused(const Refusal *refusal) {
    setenv(refusal->variable, refusal->value, true);
    for (int turn = 0; turn < 2; turn++)
        if (attempt(open_backend, (void *)refusal) != refusal->status ||
            !strstr(balun_error_message(), refusal->message))
            return false;
    return true;
}

/* A process loads the driver once, so each case forks from one that has not: this test is first. */
static void test_refusals_name_the_remedy(void) {
    if (gpu_is_real())
        skip_test("it needs the simulator");
    choose_simulator("");
    for (const Refusal *refusal = refusals; refusal < refusals + COUNT_OF(refusals); refusal++) {
        const pid_t child = fork();
        if (child == 0) {
            const bool refused = is_refused(refusal);
            if (!refused)
                fprintf(stderr, "the message is: %s\n", balun_error_message());
            _exit(!refused);
        }
        int status = -1;
        if (child < 0 || waitpid(child, &status, 0) != child || status)
            fail(BALUN_INTERNAL, "%s=%s should give \"%s\"", refusal->variable, refusal->value,
                 refusal->message);
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_refusals_name_the_remedy),
                     TEST(test_few_steps_are_launched_one_by_one),
                     TEST(test_a_graph_follows_its_pointers),
                     TEST(test_a_callers_capture_outlives_the_executable),
                     TEST(test_a_second_device), TEST(test_a_failed_launch_leaves_all_usable));
}
