/* When tiles are too few to fill the GPU, SPLITS blocks share a tile's k. They leave their sums in
 * PARTIALS[split][batch][m][n], whose rows have an even length, for contract_gather.cu. */
#ifndef BALUN_CUDA_KERNELS_PARTIAL_CUH
#define BALUN_CUDA_KERNELS_PARTIAL_CUH

/* The k from `first` up to `end`, in whole slabs of `slab`. */
struct Split {
    idx first, end;

    INLINE Split(const Args *args, idx number, int slab) {
        const idx share = pieces(pieces(K, slab), SPLITS) * slab;
        first = number * share;
        end = first < K - share ? first + share : K;
    }
};

/* The sums of COUNT columns from n on, to the store hook or to PARTIALS. */
template <int COUNT>
INLINE void put_sums(const Args *args, idx split, idx batch, idx m, idx n, const float *sums) {
    if (SPLITS == 1) {
        store(args, batch, m, n, live_lanes<COUNT>(n, N, m < M), sums);
        return;
    }
    UNROLL
    for (int i = 0; i < COUNT; i += 2)
        if (m < M && n + i < N)
            ((Vector<float, 2> *)
                 PARTIALS)[(((i64)split * BATCH + batch) * M + m) * pieces(N, 2) + (n + i) / 2] = {
                {sums[i], sums[i + 1]}};
}

#endif
