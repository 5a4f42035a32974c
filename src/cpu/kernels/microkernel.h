/* The heart of every matrix product: MR rows by NR columns of sums, held in registers. */
#ifndef BALUN_CPU_KERNELS_MICROKERNEL_H
#define BALUN_CPU_KERNELS_MICROKERNEL_H

#include "cpu/kernels/prelude.h"

#define NR ((idx)NR_VECTORS * LANES)

typedef struct Tile {
    vf sums[MR][NR_VECTORS];
} Tile;

INLINE void clear_tile(Tile *tile) {
    UNROLL
    for (int i = 0; i < MR * NR_VECTORS; i++)
        tile->sums[i / NR_VECTORS][i % NR_VECTORS] = v_splat(0);
}

INLINE void add_to_row(Tile *tile, int i, vf a_value, const float *b_row) {
    UNROLL
    for (idx j = 0; j < NR_VECTORS; j++)
        tile->sums[i][j] = v_fma(a_value, v_load(b_row + j * LANES), tile->sums[i][j]);
}

/* tile[i][j] = sum over k of a[i * a_stride + k] * b[k * NR + j] */
INLINE void multiply_tile(Tile *tile, const float *a, idx a_stride, const float *b, idx depth) {
    clear_tile(tile);
    for (idx k = 0; k < depth; k++) {
        UNROLL
        for (int i = 0; i < MR; i++)
            add_to_row(tile, i, v_splat(a[i * a_stride + k]), b + k * NR);
    }
}

INLINE void add_to_tile(Tile *tile, const float *from, idx stride) {
    UNROLL
    for (int i = 0; i < MR; i++) {
        UNROLL
        for (idx j = 0; j < NR_VECTORS; j++)
            tile->sums[i][j] += v_load(from + i * stride + j * LANES);
    }
}

INLINE void write_tile(float *to, idx stride, const Tile *tile) {
    UNROLL
    for (int i = 0; i < MR; i++) {
        UNROLL
        for (idx j = 0; j < NR_VECTORS; j++)
            v_store(to + i * stride + j * LANES, tile->sums[i][j]);
    }
}

#endif
