/* The GPUs that kernels can be made for without one at hand. */
#ifndef BALUN_CUDA_GPUS_H
#define BALUN_CUDA_GPUS_H

#include "emit/backend.h"

/* The usual forms of a target such as "sm_80". Returns how many, or fails if it is unknown. */
int gpus_of_target(const char *target, const Processor **gpus);

/* How well code that was made for one GPU suits another. 0 means that it cannot run. */
int gpu_rating(const Processor *actual, const Processor *made_for);

#endif
