/* NVRTC, CUDA's run-time compiler. It needs no GPU. */
#ifndef BALUN_CUDA_NVRTC_H
#define BALUN_CUDA_NVRTC_H

#include "base/text.h"

typedef struct Nvrtc Nvrtc;

/* Loads one whose code a driver of this version can run. BALUN_NVRTC may name the library.
 * `architecture` is as in "sm_90a". */
const Nvrtc *nvrtc_open(Arena *arena, int driver_version, const char *architecture);

/* Its version and options. */
const char *nvrtc_identity(const Nvrtc *nvrtc);

/* Writes a cubin to `path`, and returns what the compiler said, with its report of resources. */
const char *nvrtc_compile(const Nvrtc *nvrtc, Arena *arena, const char *source, const char *path);

#endif
