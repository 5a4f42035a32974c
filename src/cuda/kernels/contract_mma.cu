/* result[batch, m, n] = sum over k of a[batch, m, k] * b[batch, n, k], on mma.sync, for any shape.
 *
 * A block makes a TILE_M x TILE_N tile, 32 k at a time. It fetches the next slabs of both operands
 * into registers while it multiplies the present ones, which lie in shared memory already encoded
 * (split.cuh). Other blocks use the tensor cores while it encodes. A block that has a
 * multiprocessor to itself is STAGGERED instead: half its warps multiply while the others encode.
 */
#include "cuda/kernels/partial.cuh"
#include "cuda/kernels/split.cuh"

constexpr int TILE_K = 32;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / (THREADS / WARP / WARPS_M);
constexpr int FRAGMENTS_M = WARP_M / 16, FRAGMENTS_N = WARP_N / 8;
constexpr int PLANE_WORDS = IS_TF32 ? TILE_K : TILE_K / 2;
constexpr int PITCH = USED_PLANES * PLANE_WORDS + 4; /* Eight rows cover all the banks. */

struct Stage {
    alignas(16) u32 a[TILE_M][PITCH], b[TILE_N][PITCH];
};

/* A thread's share of a slab, as quads of four consecutive k. Neighbouring threads take whichever
 * quads are neighbours in memory: ALONG_K those of one row, else those of consecutive rows. */
template <auto LOAD_HOOK, int ROWS, bool ALONG_K> struct Slab {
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

    INLINE void fetch(const Args *args, idx batch, idx first_row, idx rows, idx first_k) {
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            const idx row = first_row + row_of(i), k = first_k + k_of(i);
            LOAD_HOOK(args, batch, row, k, live_lanes<4>(k, K, row < rows), quads[i]);
        }
    }

    INLINE void stage(const Args *args, u32 (&to)[ROWS][PITCH], idx first_k) {
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            float(&x)[4] = quads[i];
            if (K % TILE_K)
                zero_from(first_k + k_of(i), K, x);
            if (IS_TF32) {
                *(Vector<u32, 4> *)&to[row_of(i)][k_of(i)] = {
                    {tf32_bits(x[0]), tf32_bits(x[1]), tf32_bits(x[2]), tf32_bits(x[3])}};
                continue;
            }
            u32 first[PLANES], second[PLANES];
            encode_pair(x[0], x[1], first);
            encode_pair(x[2], x[3], second);
            UNROLL
            for (int plane = 0; plane < USED_PLANES; plane++)
                *(Vector<u32, 2> *)&to[row_of(i)][plane * PLANE_WORDS + k_of(i) / 2] = {
                    {first[plane], second[plane]}};
        }
    }
};

/* One step of 8 words of k, from `word` on, for the warp's rows and columns. */
INLINE void multiply(const Stage &stage, int first_m, int first_n, int word,
                     float (&sums)[FRAGMENTS_M][FRAGMENTS_N][4]) {
    const int lane = thread_index() % WARP;
    u32 b[USED_PLANES][FRAGMENTS_N / 2][4];
    UNROLL
    for (int plane = 0; plane < USED_PLANES; plane++) {
        UNROLL
        for (int pair = 0; pair < FRAGMENTS_N / 2; pair++)
            load_matrices(b[plane][pair], &stage.b[first_n + 16 * pair + lane / 16 * 8 + lane % 8]
                                                  [plane * PLANE_WORDS + word + lane / 8 % 2 * 4]);
    }
    UNROLL
    for (int i = 0; i < FRAGMENTS_M; i++) {
        u32 a[USED_PLANES][4];
        UNROLL
        for (int plane = 0; plane < USED_PLANES; plane++)
            load_matrices(
                a[plane],
                &stage.a[first_m + 16 * i + lane % 16][plane * PLANE_WORDS + word + lane / 16 * 4]);
        UNROLL
        for (int j = 0; j < FRAGMENTS_N; j++) {
            if constexpr (!IS_SPLIT) {
                mma(sums[i][j], a[0], b[0][j / 2][j % 2 * 2], b[0][j / 2][j % 2 * 2 + 1]);
                continue;
            }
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
        }
    }
}

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    auto &stages = shared_as<Stage[1 + STAGGERED]>();
    const idx tiles_m = pieces(M, TILE_M), tiles_n = pieces(N, TILE_N);
    /* The shorter side varies fastest, so the larger operand is fetched from memory once. */
    const idx tile = block_index() % (tiles_m * tiles_n),
              rest = block_index() / (tiles_m * tiles_n);
    const idx tile_m = (tiles_m < tiles_n ? tile % tiles_m : tile / tiles_n) * TILE_M;
    const idx tile_n = (tiles_m < tiles_n ? tile / tiles_m : tile % tiles_n) * TILE_N;
    const idx split = rest % SPLITS, batch = rest / SPLITS;
    const Split own(args, split, TILE_K);
    const int warp = thread_index() / WARP, lane = thread_index() % WARP;
    const int warp_m = warp % WARPS_M * WARP_M, warp_n = warp / WARPS_M * WARP_N;

    Slab<load_a, TILE_M, A_ALONG_K> a;
    Slab<load_b, TILE_N, B_ALONG_K> b;
    a.fetch(args, batch, tile_m, M, own.first);
    b.fetch(args, batch, tile_n, N, own.first);
    float sums[FRAGMENTS_M][FRAGMENTS_N][4] = {};
    const auto stage_slab = [&](Stage &stage, idx k) {
        a.stage(args, stage.a, k);
        b.stage(args, stage.b, k);
    };
    const auto fetch_slab = [&](idx k) {
        if (k < own.end) {
            a.fetch(args, batch, tile_m, M, k);
            b.fetch(args, batch, tile_n, N, k);
        }
    };
    const auto multiply_slab = [&](const Stage &stage) {
        NO_UNROLL
        for (int word = 0; word < PLANE_WORDS; word += 8)
            multiply(stage, warp_m, warp_n, word, sums);
    };
#if STAGGERED
    /* Between two barriers all multiply one slab and stage the next, but a late warp stages first.
     * It shares its scheduler with an early one. */
    const bool late = warp >= THREADS / WARP / 2;
    int turn = 0;
    NO_UNROLL
    for (idx k = own.first; k < own.end + late * TILE_K; k += TILE_K, turn ^= 1) {
        if (k < own.end)
            stage_slab(stages[turn], k);
        fetch_slab(k + TILE_K);
        if (!late)
            named_barrier_wait(1, THREADS);
        if (!late || k > own.first)
            multiply_slab(stages[turn ^ late]);
        if (late && k < own.end)
            named_barrier_wait(1, THREADS);
    }
#else
    NO_UNROLL
    for (idx k = own.first; k < own.end; k += TILE_K) {
        sync_block();
        stage_slab(stages[0], k);
        sync_block();
        fetch_slab(k + TILE_K);
        multiply_slab(stages[0]);
    }
#endif

    UNROLL
    for (int row = 0; row < WARP_M; row += 8) {
        UNROLL
        for (int j = 0; j < FRAGMENTS_N; j++)
            put_sums<2>(args, split, batch, tile_m + warp_m + row + lane / 4,
                        tile_n + warp_n + 8 * j + lane % 4 * 2, &sums[row / 16][j][row % 16 / 4]);
    }
}
