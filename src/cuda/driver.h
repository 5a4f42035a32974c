/* The CUDA driver, loaded on first use so that one build serves machines without it. */
#ifndef BALUN_CUDA_DRIVER_H
#define BALUN_CUDA_DRIVER_H

#include <stddef.h>

/* CUDA_KERNEL_NODE_PARAMS_v1 */
typedef struct KernelNode {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
} KernelNode;

typedef int Result; /* CUresult: 0 is success. */

/* Every handle is a void pointer here. */
typedef struct Driver {
    Result (*cuInit)(unsigned flags);
    Result (*cuDriverGetVersion)(int *version);
    Result (*cuGetErrorString)(Result result, const char **text);
    Result (*cuDeviceGetCount)(int *count);
    Result (*cuDeviceGet)(int *device, int ordinal);
    Result (*cuDeviceGetAttribute)(int *value, int attribute, int device);
    Result (*cuDevicePrimaryCtxRetain)(void **context, int device);
    Result (*cuCtxPushCurrent_v2)(void *context);
    Result (*cuCtxPopCurrent_v2)(void **context);
    Result (*cuCtxSynchronize)(void);
    Result (*cuMemAlloc_v2)(void **memory, size_t bytes);
    Result (*cuMemFree_v2)(void *memory);
    Result (*cuMemcpyAsync)(void *to, const void *from, size_t bytes, void *stream);
    Result (*cuStreamSynchronize)(void *stream);
    Result (*cuModuleLoadData)(void **module, const void *image);
    Result (*cuModuleGetFunction)(void **function, void *module, const char *name);
    Result (*cuFuncSetAttribute)(void *function, int attribute, int value);
    Result (*cuLaunchKernel)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, void *stream, void **parameters, void **extra);
    Result (*cuStreamIsCapturing)(void *stream, int *status);
    Result (*cuGraphCreate)(void **graph, unsigned flags);
    Result (*cuGraphAddKernelNode)(void **node, void *graph, void *const *dependencies,
                                   size_t count, const KernelNode *kernel);
    Result (*cuGraphInstantiateWithFlags)(void **instance, void *graph, unsigned long long flags);
    Result (*cuGraphExecKernelNodeSetParams)(void *instance, void *node, const KernelNode *kernel);
    Result (*cuGraphLaunch)(void *instance, void *stream);
    Result (*cuGraphExecDestroy)(void *instance);
    Result (*cuGraphDestroy)(void *graph);
    int version; /* 13000 for 13.0. */
} Driver;

/* Fails if there is no working driver. BALUN_CUDA_DRIVER may name the library. */
const Driver *cuda_driver(void);

/* Fails with the driver's own words unless `result` is success. */
void cuda_check(Result result, const char *action);

/* Sets the function pointer at `slot` to a symbol of a library that dlopen has opened. */
void bind_symbol(void *library, const char *library_name, void *slot, const char *symbol);

#endif
