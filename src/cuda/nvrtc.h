/* NVRTC, CUDA's run-time compiler. It needs no GPU. */
#ifndef BALUN_CUDA_NVRTC_H
#define BALUN_CUDA_NVRTC_H

#include "base/files.h"
#include "base/text.h"

typedef struct Nvrtc Nvrtc;

/* Loads one whose code a driver of this version can run. BALUN_NVRTC may name the library.
 * `architecture` is as in "sm_90a". */
const Nvrtc *nvrtc_open(Arena *arena, int driver_version, const char *architecture);

/* Its version and options. */
const char *nvrtc_identity(const Nvrtc *nvrtc);

typedef struct Cubin {
    Bytes binary;
    const char *log; /* What the compiler said, with its report of resources. */
} Cubin;

Cubin nvrtc_compile(const Nvrtc *nvrtc, Arena *arena, const char *source);

#endif
