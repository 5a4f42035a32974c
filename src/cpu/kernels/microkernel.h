/* The heart of every matrix product: MR rows by NR columns of sums, held in registers. */
#ifndef BALUN_CPU_KERNELS_MICROKERNEL_H
#define BALUN_CPU_KERNELS_MICROKERNEL_H

#include "cpu/kernels/words.h"

#define NR ((idx)NR_VECTORS * LANES)

/* A tile needs nearly every register, and amid other code a compiler may spill one of its sums. */
#define MICROKERNEL static __attribute__((noinline, unused))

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
        tile->sums[i][j] = v_fma_words(a_value, v_load(b_row + j * LANES), tile->sums[i][j]);
}

INLINE void write_part_of_tile(float *c, idx c_stride, bool adds, const Tile *tile, int rows,
                               int vectors) {
    UNROLL
    for (int i = 0; i < rows * vectors; i++) {
        float *const to = c + i / vectors * c_stride + (idx)(i % vectors) * LANES;
        const vf sum = tile->sums[i / vectors][i % vectors];
        v_store(to, adds ? v_load(to) + sum : sum);
    }
}

INLINE void write_tile(float *c, idx c_stride, bool adds, const Tile *tile) {
    write_part_of_tile(c, c_stride, adds, tile, MR, NR_VECTORS);
}

/* c[i, j] becomes, or if `adds` gains, the sum over k of a[i, k] * b[k * NR + j]. Each kernel
 * passes constant strides, which the compiler carries in. */
MICROKERNEL void multiply_tile(float *c, idx c_stride, bool adds, const float *a, idx a_stride,
                               const float *b, idx depth) {
    Tile tile;
    clear_tile(&tile);
    for (idx k = 0; k < depth; k++) {
        UNROLL
        for (int i = 0; i < MR; i++)
            add_to_row(&tile, i, v_splat(a[i * a_stride + k]), b + k * NR);
    }
    write_tile(c, c_stride, adds, &tile);
}

#endif
