#ifndef BALUN_CUDA_CUDA_H
#define BALUN_CUDA_CUDA_H

#include "emit/backend.h"

/* Fails, naming the remedy, if the driver, the device or NVRTC is missing or too old. */
Backend *cuda_backend(Arena *arena, int device);

#endif
