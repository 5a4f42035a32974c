/* result[batch, m, n] = sum over k of a[batch, m, k] * b[batch, n, k], for half-precision operands.
 *
 * They need no encoding, so they go from memory to shared memory by asynchronous copies, several
 * slabs of 64 k ahead. Each lies there as it does in memory: with k innermost, or TRANSPOSED. One
 * that cannot be copied as it is has been written out by pack.cu. The sums leave through shared
 * memory, so that stores cover whole lines and the store hook is compiled only a few times. */
#include "cuda/kernels/partial.cuh"
#include "cuda/kernels/split.cuh"
#include "cuda/kernels/tiles.cuh"

constexpr int TILE_K = 64;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / (THREADS / WARP / WARPS_M);
constexpr int FRAGMENTS_M = WARP_M / 16, FRAGMENTS_N = WARP_N / 8;
constexpr int AHEAD = STAGES - 1 - ON_WGMMA; /* A wgmma is still reading the slab before. */

/* In a packed operand, [batch][lines][length], each line is padded with zeros to whole groups. */
INLINE const void *packed_address(const void *packed, idx batch, idx line, idx lines, idx along,
                                  idx length) {
    return (const Group *)packed + ((i64)batch * lines + line) * pieces(length, 8) +
           QUOTIENT(along, 8);
}

#define LOCATE_PACKED(name, packed, transposed, rows)                                              \
    INLINE void name(const Args *args, idx batch, idx row, idx k, lanes_t live,                    \
                     const void **address, lanes_t *present) {                                     \
        *address = (transposed) ? packed_address(packed, batch, k, K, row, rows)                   \
                                : packed_address(packed, batch, row, rows, k, K);                  \
        *present = live;                                                                           \
    }

#ifdef PACKED_A
LOCATE_PACKED(locate_a, PACKED_A, A_TRANSPOSED, M)
#endif
#ifdef PACKED_B
LOCATE_PACKED(locate_b, PACKED_B, B_TRANSPOSED, N)
#endif

/* LINES lines of GROUPS groups, in panels up to 128 bytes wide. Each line has its groups in another
 * order, so that the same group of eight lines covers all the banks. It is wgmma's swizzle too. */
template <auto LOCATE, int ROWS, bool TRANSPOSED> struct Slab {
    static constexpr u32 LINES = TRANSPOSED ? TILE_K : ROWS, GROUPS = ROWS * TILE_K / 8 / LINES;
    static constexpr u32 WIDE = at_most(GROUPS, 8);
    Group panels[GROUPS / WIDE][LINES][WIDE];

    /* Of line first + own. `first` is a multiple of 8, and so only an offset in the instruction. */
    INLINE Group *at(int first, u32 own, u32 group) {
        return &panels[group / WIDE][own][(group ^ own * WIDE / 8) % WIDE] + first * (int)WIDE;
    }

    INLINE void fetch(const Args *args, idx batch, idx first_row, idx rows, idx first_k) {
        const int group = thread_index() % GROUPS, own = thread_index() / GROUPS;
        UNROLL
        for (int first = 0; first < (int)LINES; first += THREADS / GROUPS) {
            const idx row = TRANSPOSED ? first_row + 8 * group : first_row + own + first;
            const idx k = TRANSPOSED ? first_k + own + first : first_k + 8 * group;
            const void *from;
            lanes_t present;
            LOCATE(args, batch, row, k, row < rows && k < K, &from, &present);
            copy_async_or_zeros(present, at(first, own, group), from);
        }
    }

    /* Sixteen rows by 16 k as four matrices. In a's fragment the rows vary first, and in b's k. */
    INLINE void load(u32 (&words)[4], int row, int k, bool rows_first) {
        const u32 lane = (u32)thread_index() % WARP;
        const u32 row_half = rows_first ? lane / 8 % 2 : lane / 16;
        const u32 k_half = rows_first ? lane / 16 : lane / 8 % 2;
        if (TRANSPOSED)
            load_matrices_transposed(words, at(k, 8 * k_half + lane % 8, (u32)row / 8 + row_half));
        else
            load_matrices(words, at(row, 8 * row_half + lane % 8, (u32)k / 8 + k_half));
    }

#if ON_WGMMA
    INLINE u64 descriptor(int row, int k) {
        return swizzled_descriptor(TRANSPOSED ? panels[row / 64][k] : &panels[0][row][k / 8],
                                   sizeof panels[0]);
    }
#endif
};

struct Stage {
    Slab<locate_a, TILE_M, A_TRANSPOSED> a;
    Slab<locate_b, TILE_N, B_TRANSPOSED> b;
};

union Shared {
    Stage stages[STAGES];
    Vector<float, 4> results[TILE_M][TILE_N / 4 + 2]; /* Four rows of a fragment cover the banks. */
};

typedef float Sums[FRAGMENTS_M][FRAGMENTS_N * 4];

/* A wgmma is left in flight. */
INLINE void multiply(Stage &stage, int first_m, int first_n, Sums &sums) {
#if ON_WGMMA
    const int group_m = shuffle(first_m, 0) / 64 * 64; /* Descriptors need the warp to agree. */
    wgmma_fence();
    UNROLL
    for (int k = 0; k < TILE_K; k += 16)
        wgmma_half_from_shared<FORMAT == FORMAT_F16, A_TRANSPOSED, B_TRANSPOSED>(
            sums[0], stage.a.descriptor(group_m, k), stage.b.descriptor(0, k));
    wgmma_commit();
#else
    UNROLL
    for (int k = 0; k < TILE_K; k += 16) {
        u32 a[FRAGMENTS_M][4], b[FRAGMENTS_N / 2][4];
        UNROLL
        for (int i = 0; i < FRAGMENTS_M; i++)
            stage.a.load(a[i], first_m + 16 * i, k, true);
        UNROLL
        for (int pair = 0; pair < FRAGMENTS_N / 2; pair++)
            stage.b.load(b[pair], first_n + 16 * pair, k, false);
        UNROLL
        for (int i = 0; i < FRAGMENTS_M * FRAGMENTS_N; i++) {
            const int row = i / FRAGMENTS_N, j = i % FRAGMENTS_N;
            mma((float(&)[4])sums[row][4 * j], a[row], b[j / 2][j % 2 * 2],
                b[j / 2][j % 2 * 2 + 1]);
        }
    }
#endif
}

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    Shared &shared = shared_as < Shared, ON_WGMMA ? 1024 : 1 > ();
    const Tile tile(block_index(), pieces(M, TILE_M), pieces(N, TILE_N), BAND);
    const idx tile_m = tile.m * TILE_M, tile_n = tile.n * TILE_N;
    const idx split = tile.batch % SPLITS, batch = tile.batch / SPLITS;
    const Split own(args, split, TILE_K);
    const int warp = thread_index() / WARP, lane = thread_index() % WARP;
    const int warp_m = warp % WARPS_M * WARP_M, warp_n = warp / WARPS_M * WARP_N;

    const auto fetch = [&](Stage &stage, idx k) {
        if (k < own.end) {
            stage.a.fetch(args, batch, tile_m, M, k);
            stage.b.fetch(args, batch, tile_n, N, k);
        }
        commit_copies();
    };
    NO_UNROLL
    for (int i = 0; i < AHEAD; i++)
        fetch(shared.stages[i], own.first + i * TILE_K);

    Sums sums = {};
    int current = 0, free = AHEAD;
    NO_UNROLL
    for (idx k = own.first; k < own.end; k += TILE_K) {
        await_batches<AHEAD - 1>();
#if ON_WGMMA
        fence_for_async_readers();
        sync_block();
        multiply(shared.stages[current], warp_m, warp_n, sums);
        fetch(shared.stages[free], k + AHEAD * TILE_K);
        wgmma_wait<1>();
#else
        sync_block();
        fetch(shared.stages[free], k + AHEAD * TILE_K); /* While registers are free for it. */
        multiply(shared.stages[current], warp_m, warp_n, sums);
#endif
        current = current == STAGES - 1 ? 0 : current + 1;
        free = free == STAGES - 1 ? 0 : free + 1;
    }
#if ON_WGMMA
    wgmma_wait<0>();
    pin(sums[0]);
#endif

    sync_block();
    UNROLL
    for (int i = 0; i < FRAGMENTS_M * FRAGMENTS_N * 2; i++) {
        const int row = i / (2 * FRAGMENTS_N), j = i / 2 % FRAGMENTS_N;
        const float *pair = &sums[row][4 * j + i % 2 * 2];
        auto *line = (Vector<float, 2> *)shared.results[warp_m + 16 * row + i % 2 * 8 + lane / 4];
        line[warp_n / 2 + 4 * j + lane % 4] = {{pair[0], pair[1]}};
    }
    sync_block();
    constexpr int quads = TILE_N / 4;
    const int quad = thread_index() % quads;
    UNROLL_BY(4)
    for (int first = 0; first < TILE_M; first += THREADS / quads) {
        const int row = first + thread_index() / quads;
        const Vector<float, 4> values = shared.results[row][quad];
        put_sums<4>(args, split, batch, tile_m + row, tile_n + 4 * quad, values.element);
    }
}
