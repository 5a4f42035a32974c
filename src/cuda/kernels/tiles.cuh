/* Which tile of a matrix product a block makes. */
#ifndef BALUN_CUDA_KERNELS_TILES_CUH
#define BALUN_CUDA_KERNELS_TILES_CUH

/* Tiles go down bands of `band` rows, so that those in progress share their operands through L2. */
struct Tile {
    idx batch, m, n;

    INLINE Tile(idx number, idx tiles_m, idx tiles_n, int band)
        : batch(number / (tiles_m * tiles_n)) {
        const idx place = number % (tiles_m * tiles_n), top = place / (band * tiles_n) * band;
        const idx height = tiles_m - top < band ? tiles_m - top : band;
        m = top + place % (band * tiles_n) % height;
        n = place % (band * tiles_n) / height;
    }
};

#endif
