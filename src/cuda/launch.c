/* A graph is built from the steps themselves, and before each replay the nodes whose pointers have
 * changed are given the new ones. So nothing is copied, and outputs are the caller's own. */
#include "cuda/launch.h"

#include "cuda/driver.h"
#include "cuda/schedule.h"

#include <pthread.h>
#include <string.h>

enum { STEPS_WORTH_A_GRAPH = 8 };

typedef struct GraphNode {
    void *handle;
    uint64_t *words; /* Its Args, as the graph now has them. */
} GraphNode;

struct Launcher {
    pthread_mutex_t lock; /* Of all that follows. */
    Arena arena;
    const Step *steps;
    int count;
    void *graph, *instance;
    GraphNode *nodes;
};

static void drop_graph(void *handle) {
    Launcher *launcher = handle;
    if (launcher->instance)
        cuda_driver()->cuGraphExecDestroy(launcher->instance);
    if (launcher->graph)
        cuda_driver()->cuGraphDestroy(launcher->graph);
    launcher->instance = launcher->graph = NULL;
    arena_release(&launcher->arena);
}

Launcher *launcher_create(Arena *arena) {
    Launcher *launcher = NEW(arena, Launcher);
    pthread_mutex_init(&launcher->lock, NULL);
    arena_defer(arena, drop_graph, launcher);
    return launcher;
}

/* Sets a step's Args. Returns whether they changed. */
static bool point_at(uint64_t *words, const Step *step, char *const *buffers) {
    uint64_t wanted[launch_words(&step->launch)];
    launch_arguments(&step->launch, buffers, wanted);
    const bool changed = memcmp(words, wanted, sizeof wanted) != 0;
    memcpy(words, wanted, sizeof wanted);
    return changed;
}

/* `args` points at the pointer to the kernel's one parameter. */
static KernelNode describe(const Step *step, void **args) {
    const int64_t *geometry = step->launch.geometry;
    return (KernelNode){step->function,
                        {(unsigned)geometry[BLOCKS], 1, 1},
                        {(unsigned)geometry[THREADS], 1, 1},
                        (unsigned)geometry[SHARED_BYTES],
                        args,
                        NULL};
}

static void launch_one(const Step *step, char *const *buffers, void *stream) {
    uint64_t words[launch_words(&step->launch)];
    launch_arguments(&step->launch, buffers, words);
    void *args = words;
    const KernelNode kernel = describe(step, &args);
    cuda_check(cuda_driver()->cuLaunchKernel(kernel.function, kernel.grid[0], 1, 1, kernel.block[0],
                                             1, 1, kernel.shared_bytes, stream, &args, NULL),
               "launch a kernel");
}

static void build_graph(const Call *call) {
    const Driver *driver = cuda_driver();
    Launcher *launcher = call->launcher;
    drop_graph(launcher);
    launcher->steps = call->steps;
    launcher->count = call->count;
    GraphNode *nodes = launcher->nodes = NEW_ARRAY(&launcher->arena, GraphNode, call->count);
    cuda_check(driver->cuGraphCreate(&launcher->graph, 0), "create a graph");
    for (int i = 0; i < call->count; i++) {
        const Step *step = &call->steps[i];
        nodes[i].words = NEW_ARRAY(&launcher->arena, uint64_t, launch_words(&step->launch));
        point_at(nodes[i].words, step, call->buffers);
        void *args = nodes[i].words;
        const KernelNode kernel = describe(step, &args);
        cuda_check(driver->cuGraphAddKernelNode(&nodes[i].handle, launcher->graph,
                                                i ? &nodes[i - 1].handle : NULL, i > 0, &kernel),
                   "add a kernel to a graph");
    }
    cuda_check(driver->cuGraphInstantiateWithFlags(&launcher->instance, launcher->graph, 0),
               "instantiate a graph");
}

static void replay(void *context) {
    const Call *call = context;
    const Driver *driver = cuda_driver();
    Launcher *launcher = call->launcher;
    if (!launcher->instance || launcher->steps != call->steps || launcher->count != call->count)
        build_graph(call);
    for (int i = 0; i < call->count; i++) {
        const GraphNode *node = &launcher->nodes[i];
        if (!point_at(node->words, &call->steps[i], call->buffers))
            continue;
        void *args = node->words;
        const KernelNode kernel = describe(&call->steps[i], &args);
        cuda_check(
            driver->cuGraphExecKernelNodeSetParams(launcher->instance, node->handle, &kernel),
            "update a graph");
    }
    cuda_check(driver->cuGraphLaunch(launcher->instance, call->stream), "launch a graph");
}

static bool is_capturing(void *stream) {
    int status = 0;
    cuda_check(cuda_driver()->cuStreamIsCapturing(stream, &status), "query the stream");
    return status != 0;
}

void launch_steps(void *context) {
    const Call *call = context;
    Launcher *launcher = call->launcher;
    /* A caller's own capture records plain launches, and a second thread need not wait. */
    if (call->count < STEPS_WORTH_A_GRAPH || is_capturing(call->stream) ||
        pthread_mutex_trylock(&launcher->lock)) {
        for (int i = 0; i < call->count; i++)
            launch_one(&call->steps[i], call->buffers, call->stream);
        return;
    }
    const balun_status status = attempt(replay, context);
    if (status)
        drop_graph(launcher);
    pthread_mutex_unlock(&launcher->lock);
    pass_on(status);
}
