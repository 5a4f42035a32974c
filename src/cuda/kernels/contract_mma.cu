/* result[batch, m, n] = sum over k of a[batch, m, k] * b[batch, n, k], on mma.sync, for any shape.
 *
 * A block makes a TILE_M x TILE_N tile, 32 k at a time. It fetches the next slabs of both operands
 * into registers while it multiplies the present ones, which lie in shared memory already rounded
 * (TF32) or split (split.cuh). With SPLITS > 1 that many blocks share a tile's k and leave their
 * sums in PARTIALS for contract_gather.cu. */
#include "cuda/kernels/split.cuh"

constexpr int TILE_K = 32;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / (THREADS / WARP / WARPS_M);
constexpr int FRAGMENTS_M = WARP_M / 16, FRAGMENTS_N = WARP_N / 8;
constexpr int PLANE_WORDS = TF32 ? TILE_K : TILE_K / 2;
constexpr int PITCH = USED_PLANES * PLANE_WORDS + 4; /* Eight rows cover all the banks. */

struct Shared {
    alignas(16) u32 a[TILE_M][PITCH], b[TILE_N][PITCH];
};

/* A thread's share of a slab, as quads of four consecutive k. Neighbouring threads take whichever
 * quads are neighbours in memory: ALONG_K those of one row, else those of consecutive rows. */
template <auto LOAD_HOOK, i64 EXTENT, int ROWS, bool ALONG_K> struct Slab {
    static constexpr int PER_ROW = TILE_K / 4, QUADS = ROWS * PER_ROW / THREADS;
    float quads[QUADS][4];

    static INLINE int row_of(int quad) {
        const int place = quad * THREADS + thread_index();
        return ALONG_K ? place / PER_ROW : place % ROWS;
    }

    static INLINE int k_of(int quad) {
        const int place = quad * THREADS + thread_index();
        return 4 * (ALONG_K ? place % PER_ROW : place / ROWS);
    }

    INLINE void fetch(const Args *args, idx batch, idx first_row, idx first_k) {
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            const idx row = first_row + row_of(i), k = first_k + k_of(i);
            LOAD_HOOK(args, batch, row, k, live_lanes<K, 4>(k, row < EXTENT), quads[i]);
        }
    }

    INLINE void stage(u32 (&to)[ROWS][PITCH], idx first_k) {
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            float(&x)[4] = quads[i];
            if (K % TILE_K)
                zero_from(first_k + k_of(i), x);
            if (TF32) {
                *(Vector<u32, 4> *)&to[row_of(i)][k_of(i)] = {
                    {tf32_bits(x[0]), tf32_bits(x[1]), tf32_bits(x[2]), tf32_bits(x[3])}};
                continue;
            }
            u32 first[PLANES], second[PLANES];
            split_pair(x[0], x[1], first);
            split_pair(x[2], x[3], second);
            UNROLL
            for (int plane = 0; plane < USED_PLANES; plane++)
                *(Vector<u32, 2> *)&to[row_of(i)][plane * PLANE_WORDS + k_of(i) / 2] = {
                    {first[plane], second[plane]}};
        }
    }
};

/* One step of 8 words of k, from `word` on, for the warp's rows and columns. */
INLINE void multiply(const Shared &shared, int first_m, int first_n, int word,
                     float (&sums)[FRAGMENTS_M][FRAGMENTS_N][4]) {
    const int lane = thread_index() % WARP;
    u32 b[USED_PLANES][FRAGMENTS_N / 2][4];
    UNROLL
    for (int plane = 0; plane < USED_PLANES; plane++) {
        UNROLL
        for (int pair = 0; pair < FRAGMENTS_N / 2; pair++)
            load_matrices(b[plane][pair], &shared.b[first_n + 16 * pair + lane / 16 * 8 + lane % 8]
                                                   [plane * PLANE_WORDS + word + lane / 8 % 2 * 4]);
    }
    UNROLL
    for (int i = 0; i < FRAGMENTS_M; i++) {
        u32 a[USED_PLANES][4];
        UNROLL
        for (int plane = 0; plane < USED_PLANES; plane++)
            load_matrices(a[plane], &shared.a[first_m + 16 * i + lane % 16]
                                             [plane * PLANE_WORDS + word + lane / 16 * 4]);
        UNROLL
        for (int j = 0; j < FRAGMENTS_N; j++) {
#if TF32
            mma_tf32(sums[i][j], a[0], b[0][j / 2][j % 2 * 2], b[0][j / 2][j % 2 * 2 + 1]);
#else
            /* Truncation would make a running sum drift, so each step is added with rounding. */
            float step[4] = {};
            UNROLL
            for (int product = 0; product < PRODUCTS; product++) {
                const u32 *words = &b[plane_of_b(product)][j / 2][j % 2 * 2];
                mma_bf16(step, a[plane_of_a(product)], words[0], words[1]);
            }
            UNROLL
            for (int e = 0; e < 4; e++)
                sums[i][j][e] += step[e];
#endif
        }
    }
}

INLINE void put_pair(const Args *args, idx split, idx batch, idx m, idx n, const float *pair) {
#if SPLITS == 1
    store(args, batch, m, n, live_lanes<N, 2>(n, m < M), pair);
#else
    if (m < M && n < N)
        ((Vector<float, 2> *)
             PARTIALS)[(((i64)split * BATCH + batch) * M + m) * pieces(N, 2) + n / 2] = {
            {pair[0], pair[1]}};
#endif
}

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    Shared &shared = shared_as<Shared>();
    constexpr idx tiles_m = pieces(M, TILE_M), tiles_n = pieces(N, TILE_N);
    constexpr idx k_share = pieces(pieces(K, TILE_K), SPLITS) * TILE_K;
    /* The shorter side varies fastest, so the larger operand is fetched from memory once. */
    const idx tile = block_index() % (tiles_m * tiles_n),
              rest = block_index() / (tiles_m * tiles_n);
    const idx tile_m = (tiles_m < tiles_n ? tile % tiles_m : tile / tiles_n) * TILE_M;
    const idx tile_n = (tiles_m < tiles_n ? tile / tiles_m : tile % tiles_n) * TILE_N;
    const idx split = rest % SPLITS, batch = rest / SPLITS;
    const idx first_k = split * k_share, end_k = first_k + k_share < K ? first_k + k_share : K;
    const int warp = thread_index() / WARP, lane = thread_index() % WARP;
    const int warp_m = warp % WARPS_M * WARP_M, warp_n = warp / WARPS_M * WARP_N;

    Slab<load_a, M, TILE_M, A_ALONG_K> a;
    Slab<load_b, N, TILE_N, B_ALONG_K> b;
    a.fetch(args, batch, tile_m, first_k);
    b.fetch(args, batch, tile_n, first_k);
    float sums[FRAGMENTS_M][FRAGMENTS_N][4] = {};
    NO_UNROLL
    for (idx k = first_k; k < end_k; k += TILE_K) {
        sync_block();
        a.stage(shared.a, k);
        b.stage(shared.b, k);
        sync_block();
        if (k + TILE_K < end_k) {
            a.fetch(args, batch, tile_m, k + TILE_K);
            b.fetch(args, batch, tile_n, k + TILE_K);
        }
        NO_UNROLL
        for (int word = 0; word < PLANE_WORDS; word += 8)
            multiply(shared, warp_m, warp_n, word, sums);
    }

    UNROLL
    for (int row = 0; row < WARP_M; row += 8) {
        UNROLL
        for (int j = 0; j < FRAGMENTS_N; j++)
            put_pair(args, split, batch, tile_m + warp_m + row + lane / 4,
                     tile_n + warp_n + 8 * j + lane % 4 * 2, &sums[row / 16][j][row % 16 / 4]);
    }
}
