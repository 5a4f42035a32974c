/* What the files that schedule contractions share. */
#ifndef BALUN_CUDA_MATMUL_H
#define BALUN_CUDA_MATMUL_H

#include "cuda/schedule.h"
#include "plan/contraction.h"

typedef struct Matmul {
    const Gpu *gpu;
    Schedule *schedule;
    const Kernel *kernel;
    Product product;
    int64_t batch, m, n, k;
    bool a_along_k, b_along_k; /* Whether each operand is more contiguous along k than its rows. */
    bool tf32;
} Matmul;

/* An operand as kernels/pack.cu lays it out. */
typedef struct Packing {
    Node *operand;
    Axes rows, taps, k;
    int tile, groups;
    bool along_k;
} Packing;

/* Adds the launch that packs an operand, and returns its buffer. */
int pack_operand(const Matmul *matmul, Packing packing);

/* The elements of k in the 16 bytes of a group, and the bytes of all its planes. */
static inline int group_k(const Matmul *matmul) {
    return matmul->tf32 ? 4 : 8;
}
static inline int group_bytes(const Matmul *matmul) {
    return matmul->tf32 ? 16 : 48;
}

/* These return false, having done nothing, if the contraction does not suit them. */
bool schedule_patches(const Matmul *matmul, bool even_if_small);
bool schedule_stencil(const Matmul *matmul);
bool schedule_convolution(const Gpu *gpu, Schedule *schedule, const Kernel *kernel);

#endif
