/* A contraction as the kernels for convolutions see it: filters applied to windows of pixels. */
#ifndef BALUN_CUDA_GEOMETRY_H
#define BALUN_CUDA_GEOMETRY_H

#include "cuda/matmul.h"

/* The contraction with `a` as the pixels, and some choice of the windows whose taps share pixels.
 */
typedef struct Geometry {
    Product product;
    Sliding sliding[2]; /* Along y and x. */
    Axes images, y, x, k;
    int64_t image_count, extent[2], taps[2], k_length, filters;
    int k_lanes;
    bool along_k;
    bool turned; /* Whether results lie closer together along x than along the filters. */
    bool paired; /* And can be stored two x at a time. */
} Geometry;

/* sizeof(Turntable<filters>), of kernels/turn.cuh. */
static inline int64_t turntable_bytes(int64_t filters) {
    return filters / 4 * 70 * 16;
}

bool has_windows(const Matmul *matmul);

/* With the windows of the last `sides` position axes, from 0 to 2. False if they have none. */
bool find_geometry(const Matmul *matmul, int sides, Geometry *geometry);

/* The operand without its windows, so with each pixel once. */
Node *pixels_of(Graph *graph, const Geometry *geometry);

/* The sizes, and the hooks load_pixels(batch, image, y, x, k) and store(batch, image, y, x,
 * filter). */
void emit_geometry(Emitter *emitter, const Geometry *geometry, int k_lanes, int store_lanes);

#endif
