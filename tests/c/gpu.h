/* The GPU of the CUDA tests: the simulator, or the real one if BALUN_TEST_GPU is set. */
#ifndef BALUN_TESTS_GPU_H
#define BALUN_TESTS_GPU_H

#include "cuda/driver.h"
#include "harness.h"

/* Compute capabilities. A real GPU runs the portable templates for any but HOPPER. */
typedef enum Model { A100 = 80, RTX_3090 = 86, HOPPER = 90 } Model;

/* Schedules are made for this many, on any GPU, so that small shapes reach every path. */
enum { TEST_MULTIPROCESSORS = 4 };

/* Device 0, until the next call. `tuning` is as BALUN_CUDA_TUNE. Skips the test if the GPU is real
 * and cannot be that model. */
const Device *use_gpu(Model model, const char *tuning);

bool gpu_is_real(void);

/* Points Balun at the simulator, whose `settings` are as BALUN_SIMULATOR. Loads nothing. */
void choose_simulator(const char *settings);

/* A symbol of the driver that Balun itself does not use. */
void *driver_symbol(const char *name);

/* Calls such a function, and fails unless it succeeds. */
#define CALL_DRIVER(name, parameters, ...)                                                         \
    cuda_check(((Result(*) parameters)driver_symbol(#name))(__VA_ARGS__), #name)

/* Makes a device's context current, for the Device's allocations and copies. */
void select_device(int ordinal);

#endif
