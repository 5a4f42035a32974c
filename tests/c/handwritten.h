/* Runs the kernels of tests/kernels, which are written on ptx.cuh and check their own results. */
#ifndef BALUN_TESTS_HANDWRITTEN_H
#define BALUN_TESTS_HANDWRITTEN_H

#include "gpu.h"

typedef struct Handwritten {
    const char *file, *name;
    Model model;
    int blocks, threads, cluster;
    bool faulty;
} Handwritten;

/* Those of probes.cu, up to one with no name. */
extern const Handwritten probes[];

Launch handwritten_launch(Arena *arena, const Handwritten *kernel);

/* Fails unless every thread makes a check and all checks hold. Takes a Handwritten. */
void check_handwritten(void *kernel);

#endif
