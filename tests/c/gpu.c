#include "gpu.h"

#include "cuda/cuda.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAJOR = 75 }; /* CUdevice_attribute */

bool gpu_is_real(void) {
    const char *wanted = getenv("BALUN_TEST_GPU");
    return wanted && *wanted;
}

void choose_simulator(const char *settings) {
    if (!*SIMULATOR_LIBRARY)
        skip_test("there is no simulator in a cross-compiled build");
    setenv("BALUN_CUDA_DRIVER", SIMULATOR_LIBRARY, true);
    setenv("BALUN_NVRTC", SIMULATOR_LIBRARY, true);
    setenv("BALUN_SIMULATOR", settings, true);
}

void *driver_symbol(const char *name) {
    const char *library = gpu_is_real() ? "libcuda.so.1" : SIMULATOR_LIBRARY;
    void *symbol;
    cuda_driver();
    bind_symbol(dlopen(library, RTLD_NOW | RTLD_LOCAL), library, &symbol, name);
    return symbol;
}

void select_device(int ordinal) {
    const Driver *driver = cuda_driver();
    void *context;
    static bool has_selected;
    if (has_selected)
        driver->cuCtxPopCurrent_v2(&context);
    has_selected = true;
    cuda_check(driver->cuDevicePrimaryCtxRetain(&context, ordinal), "open the device");
    cuda_check(driver->cuCtxPushCurrent_v2(context), "select the device");
}

static Backend *backend(Arena *arena) {
    return cuda_backend(arena, 0);
}

/* After a kernel's fault this fails too, and has nothing to add. */
static void release(void *memory) {
    ((Result(*)(void *))driver_symbol("cuMemFree_v2"))(memory);
}

static void *allocate(Arena *arena, size_t bytes) {
    void *memory;
    if (!gpu_is_real())
        CALL_DRIVER(sim_allocate, (void **, size_t, size_t), &memory, bytes, MARGIN_BYTES);
    else
        CALL_DRIVER(cuMemAlloc_v2, (void **, size_t), &memory, bytes);
    arena_defer(arena, release, memory);
    return memory;
}

static void copy(void *to, const void *from, size_t bytes) {
    CALL_DRIVER(cuMemcpy, (void *, const void *, size_t), to, from, bytes);
    CALL_DRIVER(cuCtxSynchronize, (void));
}

const Device *use_gpu(Model model, const char *tuning) {
    static const Device device = {backend, allocate, copy, copy};
    char text[256];
    if (!gpu_is_real()) {
        const char *seed = getenv("BALUN_TEST_SEED");
        snprintf(text, sizeof text, "capability=%d,multiprocessors=%d,seed=%s", model,
                 TEST_MULTIPROCESSORS, seed ? seed : "1");
        choose_simulator(text);
    }
    snprintf(text, sizeof text, "%s,multiprocessors=%d", tuning, TEST_MULTIPROCESSORS);
    setenv("BALUN_CUDA_TUNE", text, true);
    setenv("BALUN_CUDA_TIER", model == HOPPER ? "sm_90a" : "sm_80", true);
    select_device(0);
    int major;
    cuda_check(cuda_driver()->cuDeviceGetAttribute(&major, MAJOR, 0), "describe the device");
    if (model == HOPPER && major != 9)
        skip_test("the GPU is not a Hopper");
    return &device;
}
