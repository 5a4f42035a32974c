/* result[batch, m, n] = sum over k of a[batch, m, k] * b[batch, n, k] for K up to 16 STEPS and 64,
 * where moving the data is all that should take time.
 *
 * A block splits TILE_M rows of `a` into shared memory once. Each warp then takes 32 columns of `b`
 * straight into registers and runs down the rows, storing as it goes, with no further barrier.
 *
 * The tensor core's rows are our columns. Lane (g, t) puts columns 4g .. 4g + 3 in its four
 * fragment rows, and k = 4t .. 4t + 3 in its two words of each step, since any order serves that
 * both operands share. So every load and store is 16 bytes. Memory serves eight
 * neighbouring lanes at a time, so for those accesses lane 8t + g stands in for lane (g, t), and
 * each eight cover one whole line. */
#include "cuda/kernels/split.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int TILE_N = WARPS * 32 * STRIPS;

struct Shared {
    Vector<u32, STEPS == 1 ? 2 : 4> a[TILE_M / 8][PLANES][pieces(STEPS, 2)][WARP];
};

INLINE void stage_rows(const Args *args, Shared &shared, idx batch, idx tile_m) {
    const int lane = thread_index() % WARP;
    UNROLL
    for (int turn = 0; turn < pieces(TILE_M / 8, WARPS); turn++) {
        const int band = turn * WARPS + thread_index() / WARP;
        const idx m = tile_m + 8 * band + lane / 4;
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            const idx k = 16 * step + lane % 4 * 4;
            float x[4];
            load_a(args, batch, m, k, live_lanes<4>(k, K, band < TILE_M / 8 && m < M), x);
            zero_from(k, K, x);
            UNROLL
            for (int word = 0; word < 2; word++) {
                u32 planes[PLANES];
                split_pair(x[2 * word], x[2 * word + 1], planes);
                UNROLL
                for (int plane = 0; plane < PLANES; plane++)
                    if (band < TILE_M / 8)
                        shared.a[band][plane][step / 2][lane].word[step % 2 * 2 + word] =
                            planes[plane];
            }
        }
    }
}

/* As fragments: [step][pair of columns][plane][register]. */
INLINE void load_columns(const Args *args, idx batch, idx first_n, u32 (&b)[STEPS][2][PLANES][4]) {
    const int lane = thread_index() % WARP, stand_in = lane % 4 * 8 + lane / 4;
    const idx n = first_n + lane % 8 * 4;
    float x[4 * STEPS][4];
    UNROLL
    for (int i = 0; i < 4 * STEPS; i++) {
        const idx k = i / 4 * 16 + lane / 8 * 4 + i % 4;
        load_b(args, batch, n, k, live_lanes<4>(n, N, k < K), x[i]);
    }
    UNROLL
    for (int i = 0; i < 4 * STEPS; i += 2) {
        UNROLL
        for (int column = 0; column < 4; column++) {
            float pair[2] = {shuffle(x[i][column], stand_in), shuffle(x[i + 1][column], stand_in)};
            if (K < 16 * STEPS)
                zero_from(i / 4 * 16 + lane % 4 * 4 + i % 4, K, pair);
            u32 planes[PLANES];
            split_pair(pair[0], pair[1], planes);
            UNROLL
            for (int plane = 0; plane < PLANES; plane++)
                b[i / 4][column / 2][plane][i % 4 + column % 2] = planes[plane];
        }
    }
}

/* sums[row][column] for the lane's two rows of a band of eight. */
INLINE void multiply_band(const Shared &shared, int band, const u32 (&b)[STEPS][2][PLANES][4],
                          float (&sums)[2][4]) {
    const int lane = thread_index() % WARP;
    float fragments[2][4] = {};
    UNROLL
    for (int product = 0; product < PRODUCTS; product++) {
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            const auto a = shared.a[band][plane_of_a(product)][step / 2][lane];
            UNROLL
            for (int pair = 0; pair < 2; pair++)
                mma_bf16(fragments[pair], b[step][pair][plane_of_b(product)], a.word[step % 2 * 2],
                         a.word[step % 2 * 2 + 1]);
        }
    }
    UNROLL
    for (int i = 0; i < 8; i++)
        sums[i / 4][i % 4] = fragments[i % 4 / 2][i % 2 * 2 + i / 4];
}

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    Shared &shared = shared_as<Shared>();
    const idx tiles_m = pieces(M, TILE_M), tiles_n = pieces(N, TILE_N);
    const idx tile_n = (idx)(block_index() % tiles_n) * TILE_N;
    const idx tile_m = (idx)(block_index() / tiles_n % tiles_m) * TILE_M;
    const idx batch = block_index() / tiles_n / tiles_m;
    const int warp = thread_index() / WARP, lane = thread_index() % WARP;

    stage_rows(args, shared, batch, tile_m);
    NO_UNROLL
    for (int strip = 0; strip < STRIPS; strip++) {
        const idx first_n = tile_n + (strip * WARPS + warp) * 32;
        u32 b[STEPS][2][PLANES][4];
        load_columns(args, batch, first_n, b);
        if (strip == 0)
            sync_block();
        UNROLL_BY(2)
        for (int band = 0; band < TILE_M / 8; band++) {
            float sums[2][4];
            multiply_band(shared, band, b, sums);
            UNROLL
            for (int row = 0; row < 2; row++) {
                UNROLL
                for (int column = 0; column < 4; column++)
                    sums[row][column] = shuffle(sums[row][column], lane % 8 * 4 + lane / 8);
                const idx m = tile_m + 8 * band + lane / 8 * 2 + row, n = first_n + lane % 8 * 4;
                store(args, batch, m, n, live_lanes<4>(n, N, m < M), sums[row]);
            }
        }
    }
}
