/* Large float32 matrix products on Hopper, as six bfloat16 products (split.cuh) of operands that
 * pack.cu has laid out.
 *
 * Blocks are persistent and make 128 x 256 tiles. One thread feeds a ring of 32-k slabs with bulk
 * copies. Two warpgroups each own 64 rows: they multiply a slab into a fresh accumulator, 128
 * columns at a time, and add that to the running sums with ordinary rounding, since the tensor
 * cores truncate and a long sum would drift. While one warpgroup adds, the other multiplies. */
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/split.cuh"
#include "cuda/kernels/tiles.cuh"

constexpr int TILE_M = 128, TILE_N = 256, HALF_N = TILE_N / 2;

#define SLABS pieces(K, 32)
#define TILES_M pieces(M, TILE_M)
#define TILES_N pieces(N, TILE_N)

template <int ROWS> using Slab = Group[PLANES][4][ROWS];

struct Shared {
    Slab<TILE_M> a[STAGES];
    Slab<TILE_N> b[STAGES];
    Ring ring;
};

INLINE void produce(const Args *args, Shared &shared, Tile tile, Cursor &cursor) {
    const auto *a = (const Slab<TILE_M> *)PACKED_A + (i64)(tile.batch * TILES_M + tile.m) * SLABS;
    const auto *b = (const Slab<TILE_N> *)PACKED_B + (i64)(tile.batch * TILES_N + tile.n) * SLABS;
    NO_UNROLL
    for (idx slab = 0; slab < SLABS; slab++, cursor.advance()) {
        u64 *full = &shared.ring.full[cursor.stage];
        cursor.await_empty(shared.ring);
        mbarrier_arrive_expecting(full, sizeof *a + sizeof *b);
        bulk_load(shared.a[cursor.stage], a + slab, sizeof *a, full);
        bulk_load(shared.b[cursor.stage], b + slab, sizeof *b, full);
    }
}

INLINE void multiply_slab(const Slab<TILE_M> &slab_a, const Slab<TILE_N> &slab_b, int first_row,
                          float (&part)[HALF_N / 2], float (&sums)[2][HALF_N / 2]) {
    const int lane = thread_index() % WARP;
    u32 a[PLANES][2][4];
    UNROLL
    for (int i = 0; i < PLANES * 2; i++)
        load_matrices(a[i / 2][i % 2],
                      &slab_a[i / 2][i % 2 * 2 + lane / 16][first_row + lane % 16]);
    const u64 b = matrix_descriptor(slab_b, sizeof slab_b[0][0]);
    UNROLL
    for (int half = 0; half < 2; half++) {
        pin(part);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < PRODUCTS * 2; i++) {
            const int product = i / 2, step = i % 2;
            wgmma_bf16(part, a[plane_of_a(product)][step],
                       b + (plane_of_b(product) * 4 + step * 2) * TILE_N + half * HALF_N, i > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(part);
        UNROLL
        for (int i = 0; i < HALF_N / 2; i++)
            sums[half][i] += part[i];
    }
}

INLINE void consume(const Args *args, Shared &shared, Tile tile, Cursor &cursor) {
    const int first_row = (thread_index() - WARPGROUP) / WARP * 16, lane = thread_index() % WARP;
    float part[HALF_N / 2] = {}, sums[2][HALF_N / 2] = {};
    NO_UNROLL
    for (idx slab = 0; slab < SLABS; slab++, cursor.advance()) {
        cursor.await_full(shared.ring);
        multiply_slab(shared.a[cursor.stage], shared.b[cursor.stage], first_row, part, sums);
        mbarrier_arrive(&shared.ring.empty[cursor.stage]);
    }
    UNROLL
    for (int i = 0; i < TILE_N / 2; i += 2) {
        const idx m = tile.m * TILE_M + first_row + lane / 4 + i % 4 * 4;
        const idx n = tile.n * TILE_N + i / 4 * 8 + lane % 4 * 2;
        store(args, tile.batch, m, n, live_lanes<2>(n, N, m < M),
              &sums[i / (HALF_N / 2)][i % (HALF_N / 2)]);
    }
}

KERNEL(1) {
    const Args *args = &arguments;
    Shared &shared = shared_as<Shared>();
    if (thread_index() == 0) {
        shared.ring.init(1, 2 * WARPGROUP);
        fence_for_async_readers();
    }
    sync_block();

    const idx tiles = BATCH * TILES_M * TILES_N;
    Cursor cursor;
    if (thread_index() < WARPGROUP) {
        shrink_registers<24>();
        for (idx tile = block_index(); thread_index() == 0 && tile < tiles; tile += block_count())
            produce(args, shared, Tile(tile, TILES_M, TILES_N, BAND), cursor);
    } else {
        grow_registers<240>();
        for (idx tile = block_index(); tile < tiles; tile += block_count())
            consume(args, shared, Tile(tile, TILES_M, TILES_N, BAND), cursor);
    }
}
