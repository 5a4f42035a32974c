#include "cuda/driver.h"

#include "base/failure.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_DRIVER = 12000, OUT_OF_MEMORY = 2 };

static Driver driver;
static balun_status load_status;
static char load_message[MESSAGE_CAPACITY];

void bind_symbol(void *library, const char *library_name, void *slot, const char *symbol) {
    void *address = dlsym(library, symbol);
    if (!address)
        fail(BALUN_DEVICE, "%s has no %s. Balun needs CUDA 12 or later", library_name, symbol);
    memcpy(slot, &address, sizeof address);
}

static const char *describe(Result result) {
    const char *text = NULL;
    return driver.cuGetErrorString(result, &text) ? "unknown error" : text;
}

void cuda_check(Result result, const char *action) {
    if (result)
        fail(result == OUT_OF_MEMORY ? BALUN_NO_MEMORY : BALUN_DEVICE,
             "CUDA could not %s: %s (error %d)", action, describe(result), result);
}

static void load(void *unused) {
    (void)unused;
    const char *chosen = getenv("BALUN_CUDA_DRIVER");
    const char *name = chosen && *chosen ? chosen : "libcuda.so.1";
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        fail(BALUN_DEVICE, "cannot load the NVIDIA driver (%s). Install it, or compile for the CPU",
             dlerror());
#define BIND(function) bind_symbol(library, name, &driver.function, #function)
    BIND(cuInit);
    BIND(cuDriverGetVersion);
    BIND(cuGetErrorString);
    BIND(cuDeviceGetCount);
    BIND(cuDeviceGet);
    BIND(cuDeviceGetAttribute);
    BIND(cuDevicePrimaryCtxRetain);
    BIND(cuCtxPushCurrent_v2);
    BIND(cuCtxPopCurrent_v2);
    BIND(cuCtxSynchronize);
    BIND(cuMemAlloc_v2);
    BIND(cuMemFree_v2);
    BIND(cuMemcpyAsync);
    BIND(cuStreamSynchronize);
    BIND(cuModuleLoadData);
    BIND(cuModuleGetFunction);
    BIND(cuFuncSetAttribute);
    BIND(cuLaunchKernel);
    BIND(cuStreamIsCapturing);
    BIND(cuGraphCreate);
    BIND(cuGraphAddKernelNode);
    BIND(cuGraphInstantiateWithFlags);
    BIND(cuGraphExecKernelNodeSetParams);
    BIND(cuGraphLaunch);
    BIND(cuGraphExecDestroy);
    BIND(cuGraphDestroy);
#undef BIND
    const Result started = driver.cuInit(0);
    if (started)
        fail(BALUN_DEVICE,
             "the NVIDIA driver did not start: %s (error %d). Check nvidia-smi and "
             "CUDA_VISIBLE_DEVICES, or compile for the CPU",
             describe(started), started);
    cuda_check(driver.cuDriverGetVersion(&driver.version), "report the driver's version");
    if (driver.version < OLDEST_DRIVER)
        fail(BALUN_DEVICE, "the NVIDIA driver supports CUDA %d.%d. Update it to 12.0 or later",
             driver.version / 1000, driver.version % 1000 / 10);
}

static void load_once(void) {
    load_status = attempt(load, NULL);
    snprintf(load_message, sizeof load_message, "%s", balun_error_message());
}

const Driver *cuda_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (load_status)
        fail(load_status, "%s", load_message);
    return &driver;
}
