#ifndef BALUN_CUDA_CUDA_H
#define BALUN_CUDA_CUDA_H

#include "emit/backend.h"

/* Fails, naming the remedy, if the driver, the device or NVRTC is missing or too old. */
Backend *cuda_backend(Arena *arena, int device);

/* Once told which processor to imitate, it can schedule and compile, but not load or run. */
Backend *cuda_backend_without_device(Arena *arena);

#endif
