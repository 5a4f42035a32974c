/* The CUDA back end: finds the device, and loads and runs kernels in its primary context. */
#include "cuda/cuda.h"

#include "base/lock.h"
#include "cuda/driver.h"
#include "cuda/gpus.h"
#include "cuda/launch.h"
#include "cuda/nvrtc.h"
#include "cuda/schedule.h"

#include <stdlib.h>
#include <string.h>

/* CUdevice_attribute and CUfunction_attribute */
enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, MOST_SHARED_BYTES = 97 };
enum { DYNAMIC_SHARED_BYTES = 8 };

/* Where there is no driver to say which NVRTC to look for. */
enum { NEWEST_CUDA = 13000 };

typedef struct CudaBackend {
    Backend base;
    Gpu gpu;
    void *context;
    const Nvrtc *nvrtc; /* Once it is needed. */
    Launcher *launcher;
} CudaBackend;

/* Kernels stay loaded for good: one may still be running, or be part of a graph that the caller
 * captured, when its executable is dropped. Each is loaded once for each device. */
typedef struct Loaded {
    void *context;
    Bytes binary;
    int shared_bytes;
    void *module, *function;
} Loaded;

static Lock loaded_lock;
static Arena loaded_arena;
static LIST(Loaded) loaded;

/* Leaves the caller's own context current afterwards, whatever happens. */
static void on_device(const CudaBackend *cuda, void (*body)(void *), void *context) {
    const Driver *driver = cuda_driver();
    void *popped;
    cuda_check(driver->cuCtxPushCurrent_v2(cuda->context), "select the device");
    const balun_status status = attempt(body, context);
    driver->cuCtxPopCurrent_v2(&popped);
    pass_on(status);
}

static void schedule_kernel(Backend *backend, Schedule *schedule, const Kernel *kernel) {
    cuda_schedule(&((CudaBackend *)backend)->gpu, schedule, kernel);
}

static const char *open_toolchain(Backend *backend, Arena *arena) {
    CudaBackend *cuda = (CudaBackend *)backend;
    cuda->nvrtc =
        nvrtc_open(arena, cuda->context ? cuda_driver()->version : NEWEST_CUDA, backend->target);
    return nvrtc_identity(cuda->nvrtc);
}

static Bytes compile(const Backend *backend, Arena *arena, const char *source) {
    return nvrtc_compile(((const CudaBackend *)backend)->nvrtc, arena, source).binary;
}

/* Each step is recorded before the next can fail, so that trying again loads nothing twice. */
static void find_or_load(void *context) {
    Loaded *wanted = context;
    const Bytes binary = wanted->binary;
    int at = 0;
    while (at < loaded.count &&
           (loaded.items[at].context != wanted->context ||
            loaded.items[at].binary.length != binary.length ||
            memcmp(loaded.items[at].binary.data, binary.data, binary.length) != 0))
        at++;
    if (at == loaded.count)
        PUSH(&loaded_arena, loaded,
             (Loaded){wanted->context,
                      {arena_copy(&loaded_arena, binary.data, binary.length), binary.length}});
    Loaded *kernel = &loaded.items[at];
    const Driver *driver = cuda_driver();
    void *module, *function;
    if (!kernel->module) {
        cuda_check(driver->cuModuleLoadData(&module, kernel->binary.data), "load a kernel");
        kernel->module = module;
    }
    if (!kernel->function || kernel->shared_bytes < wanted->shared_bytes) {
        cuda_check(driver->cuModuleGetFunction(&function, kernel->module, "balun_kernel"),
                   "find a kernel");
        cuda_check(driver->cuFuncSetAttribute(function, DYNAMIC_SHARED_BYTES, wanted->shared_bytes),
                   "give a kernel its shared memory");
        kernel->function = function;
        kernel->shared_bytes = wanted->shared_bytes;
    }
    wanted->function = kernel->function;
}

static void load_under_lock(void *context) {
    lock_take(&loaded_lock);
    const balun_status status = attempt(find_or_load, context);
    lock_give(&loaded_lock);
    pass_on(status);
}

static void *load(Backend *backend, Arena *arena, const Launch *launch, Bytes binary) {
    (void)arena;
    const CudaBackend *cuda = (CudaBackend *)backend;
    Loaded wanted = {cuda->context, binary, (int)launch->geometry[SHARED_BYTES]};
    on_device(cuda, load_under_lock, &wanted);
    return wanted.function;
}

static void run(Backend *backend, const Step *steps, int count, char *const *buffers,
                void *stream) {
    const CudaBackend *cuda = (CudaBackend *)backend;
    on_device(cuda, launch_steps, &(Call){cuda->launcher, steps, count, buffers, stream});
}

typedef struct Allocation {
    void *context, *memory;
    size_t bytes;
} Allocation;

static void allocate_memory(void *context) {
    Allocation *allocation = context;
    cuda_check(cuda_driver()->cuMemAlloc_v2(&allocation->memory, allocation->bytes),
               "allocate memory");
}

/* Kernels that read it may still be running. */
static void free_memory(void *context) {
    const Allocation *allocation = context;
    const Driver *driver = cuda_driver();
    void *popped;
    if (driver->cuCtxPushCurrent_v2(allocation->context))
        return;
    driver->cuCtxSynchronize();
    driver->cuMemFree_v2(allocation->memory);
    driver->cuCtxPopCurrent_v2(&popped);
}

static void *allocate(Backend *backend, Arena *arena, int64_t bytes) {
    const CudaBackend *cuda = (CudaBackend *)backend;
    Allocation *allocation = NEW(arena, Allocation);
    *allocation = (Allocation){cuda->context, NULL, (size_t)bytes};
    on_device(cuda, allocate_memory, allocation);
    arena_defer(arena, free_memory, allocation);
    return allocation->memory;
}

static void synchronise(void *unused) {
    (void)unused;
    cuda_check(cuda_driver()->cuCtxSynchronize(), "wait for the device");
}

static void finish(Backend *backend) {
    on_device((CudaBackend *)backend, synchronise, NULL);
}

typedef struct Copy {
    void *to;
    const void *from;
    size_t bytes;
    void *stream;
} Copy;

static void copy_and_wait(void *context) {
    const Copy *job = context;
    const Driver *driver = cuda_driver();
    cuda_check(driver->cuMemcpyAsync(job->to, job->from, job->bytes, job->stream), "copy a tensor");
    cuda_check(driver->cuStreamSynchronize(job->stream), "wait for the stream");
}

static void copy(Backend *backend, void *to, const void *from, size_t bytes, void *stream) {
    on_device((CudaBackend *)backend, copy_and_wait, &(Copy){to, from, bytes, stream});
}

static int rate(const Backend *backend, const Processor *processor) {
    const Gpu *gpu = &((const CudaBackend *)backend)->gpu;
    return gpu_rating(&(Processor){backend->target, gpu->multiprocessors, gpu->shared_bytes},
                      processor);
}

static void imitate(Backend *backend, const Processor *processor) {
    Gpu *gpu = &((CudaBackend *)backend)->gpu;
    gpu->multiprocessors = processor->cores;
    gpu->shared_bytes = (int)processor->near_bytes;
    gpu->hopper = !strcmp(processor->target, "sm_90a");
    backend->target = processor->target;
    backend->loop_weight_bytes = cuda_loop_capacity(gpu);
}

Backend *cuda_backend_without_device(Arena *arena) {
    CudaBackend *cuda = NEW(arena, CudaBackend);
    const char *tuning = getenv("BALUN_CUDA_TUNE");
    cuda->gpu.tuning = formatted(arena, "%s", tuning ? tuning : "");
    const Caches caches = {.shared_bytes = 64 << 20,
                           .objection = "a band that fits a GPU's cache is too short a launch"};
    cuda->base = (Backend){.judge = {cuda_objection, &cuda->gpu, caches},
                           .schedule = schedule_kernel,
                           .open_toolchain = open_toolchain,
                           .compile = compile,
                           .load = load,
                           .run = run,
                           .allocate = allocate,
                           .finish = finish,
                           .copy = copy,
                           .rate = rate,
                           .imitate = imitate};
    return &cuda->base;
}

static int attribute(int device, int which) {
    int value = 0;
    cuda_check(cuda_driver()->cuDeviceGetAttribute(&value, which, device), "describe the device");
    return value;
}

static bool portable_only(void) {
    const char *tier = getenv("BALUN_CUDA_TIER");
    if (tier && *tier && strcmp(tier, "sm_80") != 0 && strcmp(tier, "sm_90a") != 0)
        fail(BALUN_INVALID, "BALUN_CUDA_TIER is '%s'; it may be sm_80 or sm_90a", tier);
    return tier && !strcmp(tier, "sm_80");
}

Backend *cuda_backend(Arena *arena, int ordinal) {
    const Driver *driver = cuda_driver();
    int count = 0, device = 0;
    cuda_check(driver->cuDeviceGetCount(&count), "count the devices");
    if (ordinal < 0 || ordinal >= count)
        fail(BALUN_DEVICE,
             "there is no CUDA device %d: the driver sees %d. Check CUDA_VISIBLE_DEVICES", ordinal,
             count);
    cuda_check(driver->cuDeviceGet(&device, ordinal), "open the device");
    const int capability = 10 * attribute(device, MAJOR) + attribute(device, MINOR);
    if (capability < 80)
        fail(BALUN_DEVICE,
             "CUDA device %d has compute capability %d.%d. Balun needs 8.0 (Ampere) or later: "
             "use another GPU, or compile for the CPU",
             ordinal, capability / 10, capability % 10);

    Backend *backend = cuda_backend_without_device(arena);
    CudaBackend *cuda = (CudaBackend *)backend;
    const bool hopper = !portable_only() && capability == 90;
    imitate(backend,
            &(Processor){formatted(arena, "sm_%d%s", capability, hopper ? "a" : ""),
                         tuned(&cuda->gpu, "multiprocessors", attribute(device, MULTIPROCESSORS)),
                         attribute(device, MOST_SHARED_BYTES)});
    backend->device_index = ordinal;
    cuda->launcher = launcher_create(arena);
    cuda_check(driver->cuDevicePrimaryCtxRetain(&cuda->context, device), "open the device");
    return backend;
}
