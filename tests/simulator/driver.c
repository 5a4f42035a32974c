/* Stands in for libcuda. Launches run at once, and report their faults themselves. */
#include "cuda/driver.h"
#include "machine.h"
#include "statistics.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* CUresult */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
};

/* CUdevice_attribute and CUfunction_attribute */
enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES_LIMIT = 97 };
enum { DYNAMIC_SHARED_BYTES = 8 };

enum { DEVICES = 2, DEEPEST_STACK = 16, MOST_ARGUMENT_BYTES = 4096, USUAL_SHARED_BYTES = 49152 };

Statistics sim_statistics;

static pthread_mutex_t machine_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local char last_error[512];

/* BALUN_SIMULATOR is "name=value,...". It is read at each use, so that tests can change it. */
static int setting(const char *name, int usual) {
    const char *settings = getenv("BALUN_SIMULATOR");
    const char *found = settings ? strstr(settings, name) : NULL;
    return found && found[strlen(name)] == '=' ? atoi(found + strlen(name) + 1) : usual;
}

static int capability(void) {
    return setting("capability", 90);
}

static int multiprocessors(void) {
    return setting("multiprocessors", 4);
}

static int shared_bytes_limit(void) {
    return capability() == 90 ? MOST_SHARED_BYTES : (capability() == 80 ? 163 : 99) * 1024;
}

static Result refuse(Result result, const char *reason) {
    snprintf(last_error, sizeof last_error, "%s", reason);
    return result;
}

Result cuGetErrorString(Result result, const char **text) {
    *text = result ? last_error : "no error";
    return SUCCESS;
}

Result cuDeviceGetCount(int *count) {
    *count = setting("devices", DEVICES);
    return SUCCESS;
}

Result cuInit(unsigned flags) {
    (void)flags;
    return setting("devices", DEVICES) ? SUCCESS : refuse(NO_DEVICE, "no device is detected");
}

Result cuDriverGetVersion(int *version) {
    *version = setting("driver", 13000);
    return SUCCESS;
}

Result cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? SUCCESS : refuse(INVALID_VALUE, "no such device");
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
    (void)device;
    switch (attribute) {
    case MULTIPROCESSORS: *value = multiprocessors(); return SUCCESS;
    case MAJOR: *value = capability() / 10; return SUCCESS;
    case MINOR: *value = capability() % 10; return SUCCESS;
    case SHARED_BYTES_LIMIT: *value = shared_bytes_limit(); return SUCCESS;
    default: return refuse(INVALID_VALUE, "the simulator has no such attribute");
    }
}

/* A context is the address of its device's number. */
static int contexts[DEVICES] = {0, 1};
static _Thread_local int *context_stack[DEEPEST_STACK + 1], context_depth;

static int *current_context(void) {
    return context_stack[context_depth];
}

Result cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &contexts[device];
    return SUCCESS;
}

Result cuCtxPushCurrent_v2(void *context) {
    if (!context || context_depth == DEEPEST_STACK)
        return refuse(INVALID_CONTEXT, "the context is null, or too many were never popped");
    context_stack[++context_depth] = context;
    return SUCCESS;
}

Result cuCtxPopCurrent_v2(void **context) {
    if (!context_depth)
        return refuse(INVALID_CONTEXT, "no context is current");
    *context = context_stack[context_depth--];
    return SUCCESS;
}

Result cuCtxGetCurrent(void **context) {
    *context = current_context();
    return SUCCESS;
}

Result cuCtxSynchronize(void) {
    return SUCCESS;
}

/* For tests: kernels may not touch the first and last `margin` bytes. */
Result sim_allocate(void **pointer, size_t bytes, size_t margin) {
    if (!current_context())
        return refuse(INVALID_CONTEXT, "no context is current");
    pthread_mutex_lock(&machine_lock);
    *pointer = device_allocate(*current_context(), bytes, margin);
    pthread_mutex_unlock(&machine_lock);
    return *pointer ? SUCCESS : refuse(OUT_OF_MEMORY, "out of memory");
}

Result cuMemAlloc_v2(void **pointer, size_t bytes) {
    return sim_allocate(pointer, bytes, 0);
}

Result cuMemFree_v2(void *pointer) {
    pthread_mutex_lock(&machine_lock);
    const bool found = device_free(pointer);
    pthread_mutex_unlock(&machine_lock);
    return found ? SUCCESS : refuse(INVALID_VALUE, "no such allocation");
}

Result cuMemcpy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return SUCCESS;
}

Result cuMemcpyAsync(void *to, const void *from, size_t bytes, const void *stream) {
    (void)stream;
    return current_context() ? cuMemcpy(to, from, bytes)
                             : refuse(INVALID_CONTEXT, "no context is current");
}

Result cuStreamSynchronize(const void *stream) {
    (void)stream;
    return SUCCESS;
}

/* A module, and also its one function. */
typedef struct Module {
    void *library;
    const int *context;
    const SimulatedKernel *kernel;
    int shared_bytes;
} Module;

/* The image is a shared object, which ends with its section headers. */
Result cuModuleLoadData(Module **module, const void *image) {
    ElfW(Ehdr) header;
    memcpy(&header, image, sizeof header);
    if (!current_context())
        return refuse(INVALID_CONTEXT, "no context is current");
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
        return refuse(INVALID_IMAGE, "the image is not ELF");
    const size_t bytes = header.e_shoff + (size_t)header.e_shnum * header.e_shentsize;
    char path[] = P_tmpdir "/balun-module-XXXXXX";
    const int file = mkstemp(path);
    if (file < 0)
        return refuse(INVALID_IMAGE, "cannot create a file in " P_tmpdir);
    const bool written = write(file, image, bytes) == (ssize_t)bytes;
    void *library = written ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
    close(file);
    unlink(path);
    if (!library)
        return refuse(INVALID_IMAGE, written ? dlerror() : "cannot write to " P_tmpdir);
    if (!(*module = malloc(sizeof **module)))
        return refuse(OUT_OF_MEMORY, "out of memory");
    **module = (Module){library, current_context(), NULL, USUAL_SHARED_BYTES};
    return SUCCESS;
}

Result cuModuleGetFunction(Module **function, Module *module, const char *name) {
    *function = module;
    module->kernel = dlsym(module->library, name);
    return module->kernel ? SUCCESS : refuse(NOT_FOUND, "the module has no such function");
}

Result cuFuncSetAttribute(Module *function, int attribute, int value) {
    if (attribute != DYNAMIC_SHARED_BYTES || value < 0 || value > shared_bytes_limit())
        return refuse(INVALID_VALUE, "no such attribute, or too much shared memory");
    function->shared_bytes = value;
    return SUCCESS;
}

/* A launch with its own copy of the arguments. */
typedef struct Node {
    struct Node *next;
    const struct Node *original; /* In an instance: the node of the graph. */
    KernelNode launch;
    _Alignas(16) char arguments[MOST_ARGUMENT_BYTES];
} Node;

typedef struct Graph {
    Node *first, *last;
} Graph;

typedef struct Stream {
    Graph *capture;
} Stream;

static Result set_node(Node *node, const KernelNode *launch) {
    const Module *function = launch->function;
    const SimulatedKernel *kernel = function->kernel;
    const unsigned blocks = launch->grid[0], threads = launch->block[0];
    if (function->context != current_context())
        return refuse(INVALID_CONTEXT, "the function belongs to a context that is not current");
    if (launch->grid[1] * launch->grid[2] * launch->block[1] * launch->block[2] != 1)
        return refuse(INVALID_VALUE, "the simulator's grids and blocks have one dimension");
    if (!threads || threads % WARP || threads > MOST_THREADS || (int)threads > kernel->threads)
        return refuse(INVALID_VALUE, "the block is not whole warps within the launch bounds");
    if (!blocks || kernel->cluster > LARGEST_CLUSTER || blocks % (unsigned)kernel->cluster)
        return refuse(INVALID_VALUE, "the grid is not whole clusters of a portable size");
    if (launch->shared_bytes > (unsigned)function->shared_bytes)
        return refuse(INVALID_VALUE, "the function was not given that much shared memory");
    if (kernel->argument_bytes > MOST_ARGUMENT_BYTES)
        return refuse(INVALID_VALUE, "the arguments are too large");
    node->launch = *launch;
    memcpy(node->arguments, launch->parameters[0], (size_t)kernel->argument_bytes);
    return SUCCESS;
}

static Result run_node(const Node *node) {
    const Module *function = node->launch.function;
    pthread_mutex_lock(&machine_lock);
    sim_statistics.kernels_run[*function->context]++;
    const char *problem = run_grid(
        &(Grid){function->kernel, node->arguments, (int)node->launch.grid[0],
                (int)node->launch.block[0], (int)node->launch.shared_bytes, *function->context,
                multiprocessors(), setting("seed", 1), setting("host_memory", 0)});
    const Result result = problem ? refuse(LAUNCH_FAILED, problem) : SUCCESS;
    pthread_mutex_unlock(&machine_lock);
    return result;
}

static void count(int *counter, int change) {
    __atomic_fetch_add(counter, change, __ATOMIC_RELAXED);
}

static Result append(Graph *graph, const Node *node) {
    Node *copy = malloc(sizeof *copy);
    if (!copy)
        return refuse(OUT_OF_MEMORY, "out of memory");
    *copy = *node;
    copy->next = NULL;
    copy->original = node;
    *(graph->last ? &graph->last->next : &graph->first) = copy;
    graph->last = copy;
    return SUCCESS;
}

Result cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Stream *stream, void **parameters, void **extra) {
    const KernelNode launch = {
        function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, parameters,
        extra};
    Node node;
    const Result result = set_node(&node, &launch);
    if (result)
        return result;
    count(&sim_statistics.plain_launches, 1);
    return stream && stream->capture ? append(stream->capture, &node) : run_node(&node);
}

Result cuGraphCreate(Graph **graph, unsigned flags) {
    (void)flags;
    if (!(*graph = calloc(1, sizeof **graph)))
        return refuse(OUT_OF_MEMORY, "out of memory");
    count(&sim_statistics.live_graphs, 1);
    return SUCCESS;
}

Result cuGraphDestroy(Graph *graph) {
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        free(node);
    }
    free(graph);
    count(&sim_statistics.live_graphs, -1);
    return SUCCESS;
}

Result cuGraphExecDestroy(Graph *instance) {
    return cuGraphDestroy(instance);
}

Result cuGraphAddKernelNode(Node **added, Graph *graph, Node *const *dependencies,
                            size_t dependency_count, const KernelNode *launch) {
    if (graph->last && (dependency_count != 1 || dependencies[0] != graph->last))
        return refuse(INVALID_VALUE, "the simulator's graphs are chains");
    Node node;
    Result result = set_node(&node, launch);
    if (!result)
        result = append(graph, &node);
    *added = graph->last;
    return result;
}

Result cuGraphInstantiateWithFlags(Graph **instance, const Graph *graph, unsigned long long flags) {
    Result result = cuGraphCreate(instance, (unsigned)flags);
    for (const Node *node = graph->first; node && !result; node = node->next)
        result = append(*instance, node);
    count(&sim_statistics.graphs_instantiated, 1);
    return result;
}

Result cuGraphExecKernelNodeSetParams(Graph *instance, const Node *original,
                                      const KernelNode *launch) {
    count(&sim_statistics.node_updates, 1);
    for (Node *node = instance->first; node; node = node->next)
        if (node->original == original)
            return set_node(node, launch);
    return refuse(INVALID_VALUE, "the node is not in the graph");
}

Result cuGraphLaunch(const Graph *instance, const Stream *stream) {
    if (stream && stream->capture)
        return refuse(CAPTURE_UNSUPPORTED, "a graph cannot be launched into a capture");
    count(&sim_statistics.graph_launches, 1);
    Result result = SUCCESS;
    for (const Node *node = instance->first; node && !result; node = node->next)
        result = run_node(node);
    return result;
}

Result cuStreamCreate(Stream **stream, unsigned flags) {
    (void)flags;
    return (*stream = calloc(1, sizeof **stream)) ? SUCCESS
                                                  : refuse(OUT_OF_MEMORY, "out of memory");
}

Result cuStreamDestroy_v2(Stream *stream) {
    free(stream);
    return SUCCESS;
}

Result cuStreamIsCapturing(const Stream *stream, int *status) {
    *status = stream && stream->capture;
    return SUCCESS;
}

Result cuStreamBeginCapture_v2(Stream *stream, int mode) {
    (void)mode;
    return cuGraphCreate(&stream->capture, 0);
}

Result cuStreamEndCapture(Stream *stream, Graph **graph) {
    *graph = stream->capture;
    stream->capture = NULL;
    return SUCCESS;
}
