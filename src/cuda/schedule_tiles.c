/* Products that a block makes a tile at a time, with k split over blocks when tiles are few:
 * kernels/contract_mma.cu and kernels/contract_half.cu. */
#include "base/integers.h"
#include "cuda/matmul.h"

enum { K_WORTH_A_SPLIT = 256 };

typedef struct Tile {
    int m, n, warps_m, warps_n, resident;
    double efficiency; /* Relative, from what each product costs in fetching and splitting. */
    bool for_any_size; /* Whether it is one of the few to choose from when sizes vary. */
} Tile;

typedef struct TileSet {
    const Tile *tiles;
    int count, slab_k;
} TileSet;

static const Tile mma_tiles[] = {
    {128, 128, 2, 4, 1, 1.0, true}, {64, 128, 2, 2, 2, 0.9}, {128, 64, 2, 2, 2, 0.9},
    {64, 64, 2, 2, 3, 0.75, true},  {32, 64, 2, 2, 4, 0.5},  {64, 32, 2, 2, 4, 0.5},
    {16, 64, 1, 4, 4, 0.3},         {64, 16, 4, 1, 4, 0.3},
};

/* These efficiencies follow from the traffic through L2 and shared memory; none is measured. The
 * last WGMMA_TILES, whose warps each span a tile's width, are for wgmma. */
static const Tile half_tiles[] = {
    {128, 128, 2, 2, 2, 1.0, true}, {64, 128, 2, 2, 3, 0.8}, {128, 64, 2, 2, 3, 0.8},
    {64, 64, 2, 2, 4, 0.6, true},   {32, 64, 2, 2, 4, 0.4},  {64, 32, 2, 2, 4, 0.4},
    {16, 64, 1, 4, 4, 0.25},        {64, 16, 4, 1, 4, 0.25}, {128, 128, 8, 1, 1, 1.1},
    {128, 256, 8, 1, 1, 1.4, true},
};
enum { WGMMA_TILES = 2 };

/* Blocks that share a tile's k, when the tiles alone would not fill the GPU. */
static int64_t count_splits(const Matmul *matmul, const Tile *tile, int slab_k) {
    const int64_t room = (int64_t)tile->resident * matmul->gpu->multiprocessors;
    return max_of(1, min_of(room / count_tiles(matmul, tile->m, tile->n),
                            round_up(matmul->k, slab_k) / K_WORTH_A_SPLIT));
}

static const Tile *choose_tile(const Matmul *matmul, TileSet set) {
    int best = -1;
    double least = 0;
    for (int i = 0; i < set.count; i++) {
        const Tile *tile = &set.tiles[i];
        if (sizes_vary(matmul->schedule) && !tile->for_any_size)
            continue;
        const int64_t splits = count_splits(matmul, tile, set.slab_k);
        const int64_t waves =
            ceil_div(count_tiles(matmul, tile->m, tile->n) * splits, matmul->gpu->multiprocessors);
        const int64_t k = round_up(ceil_div(matmul->k, splits), set.slab_k) +
                          (splits > 1 ? K_WORTH_A_SPLIT / 2 : 0);
        const double time = (double)(waves * k) * tile->m * tile->n / tile->efficiency;
        if (best < 0 || time < least) {
            best = i;
            least = time;
        }
    }
    return &set.tiles[min_of(tuned(matmul->gpu, "mma_tile", best + 1), set.count) - 1];
}

typedef struct Tiling {
    const Tile *tile;
    int64_t splits, pairs, slabs_each;
    int partials;
} Tiling;

static Tiling choose_tiling(const Matmul *matmul, TileSet set) {
    Tiling tiling = {choose_tile(matmul, set)};
    const int64_t slabs = ceil_div(matmul->k, set.slab_k);
    tiling.slabs_each = ceil_div(
        slabs, tuned(matmul->gpu, "mma_splits", count_splits(matmul, tiling.tile, set.slab_k)));
    tiling.splits = ceil_div(slabs, tiling.slabs_each);
    tiling.pairs = matmul->batch * matmul->m * ceil_div(matmul->n, 2);
    tiling.partials = add_partials(matmul->schedule, tiling.splits, 8 * tiling.pairs);
    return tiling;
}

static Emitter *start_tiles(const Matmul *matmul, const Tiling *tiling) {
    Emitter *emitter = start_product(matmul);
    emit_constant(emitter, "TILE_M", tiling->tile->m);
    emit_constant(emitter, "TILE_N", tiling->tile->n);
    emit_constant(emitter, "WARPS_M", tiling->tile->warps_m);
    emit_constant(emitter, "RESIDENT_BLOCKS", tiling->tile->resident);
    emit_argument(emitter, "SPLITS", tiling->splits);
    return emitter;
}

/* Adds the launch, and the one that gathers its partial sums if there are any. */
static void finish_tiles(Emitter *emitter, const Matmul *matmul, const Tiling *tiling,
                         const char *variant, const char *file, int64_t shared_bytes) {
    enum { GATHER_THREADS = 256 };
    const Tile *tile = tiling->tile;
    finish_launch(matmul->gpu, emitter, variant, file,
                  (Grid){count_tiles(matmul, tile->m, tile->n) * tiling->splits,
                         WARP * tile->warps_m * tile->warps_n, shared_bytes});
    if (tiling->splits == 1)
        return;
    emitter = start_product(matmul);
    reserve_index(emitter, tiling->splits * tiling->pairs);
    emit_argument(emitter, "SPLITS", tiling->splits);
    emit_partials(emitter, tiling->partials);
    emit_product_store(emitter, matmul, 2);
    finish_launch(matmul->gpu, emitter, "contract, gathering partial sums", "contract_gather.cu",
                  (Grid){ceil_div(tiling->pairs, GATHER_THREADS), GATHER_THREADS});
}

void schedule_mma(const Matmul *matmul) {
    enum { SLAB_K = 32, SLABS_WORTH_STAGGERING = 64 };
    const Gpu *gpu = matmul->gpu;
    /* Large sizes go to wgmma where there is one, so they need no tile of their own here. */
    const int skipped =
        sizes_vary(matmul->schedule) && gpu->hopper && matmul->format == FORMAT_BF16X6;
    const Tiling tiling = choose_tiling(
        matmul, (TileSet){mma_tiles + skipped, COUNT_OF(mma_tiles) - skipped, SLAB_K});
    const Tile *tile = tiling.tile;
    const int64_t stage_bytes =
        (int64_t)(tile->m + tile->n) * (SLAB_K / group_k(matmul) * group_bytes(matmul) + 16);
    const bool staggered = tile->resident == 1 && 2 * stage_bytes <= gpu->shared_bytes &&
                           !sizes_vary(matmul->schedule) &&
                           tiling.slabs_each >= tuned(gpu, "mma_stagger", SLABS_WORTH_STAGGERING);

    Emitter *emitter = start_tiles(matmul, &tiling);
    emit_constant(emitter, "STAGGERED", staggered);
    emit_constant(emitter, "A_ALONG_K", matmul->a_along_k);
    emit_constant(emitter, "B_ALONG_K", matmul->b_along_k);
    emit_factor(emitter, matmul, "load_a", matmul->product.a, matmul->product.m, true);
    emit_factor(emitter, matmul, "load_b", matmul->product.b, matmul->product.n, true);
    emit_partials(emitter, tiling.partials);
    emit_product_store(emitter, matmul, 2);
    const char *variant = formatted(matmul->schedule->plan->arena, "contract, %s on mma.sync%s",
                                    format_name(matmul), staggered ? ", staggered" : "");
    finish_tiles(emitter, matmul, &tiling, variant, "contract_mma.cu",
                 (1 + staggered) * stage_bytes);
}

/* How contract_half.cu comes by an operand. */
typedef struct Side {
    Node *operand;
    Axes rows;
    bool transposed, in_place;
    int packed;
} Side;

enum { HALF_GROUP = 8 };

/* False if the operand is better loaded through registers. `uses` is of each of its elements. */
static bool find_side(const Matmul *matmul, Side *side, bool along_k, int64_t uses) {
    enum { USES_WORTH_PACKING = 256 };
    const Plan *plan = matmul->schedule->plan;
    const Frame frame = operand_frame(matmul, side->rows, along_k, HALF_GROUP);
    side->transposed = !along_k;
    side->in_place =
        dtype_size(side->operand->dtype) == 2 && lies_in_vectors(plan, side->operand, &frame);
    return side->in_place || (!swells_when_packed(matmul, side->operand,
                                                  axes_extent(side->rows, &side->operand->shape)) &&
                              (uses >= USES_WORTH_PACKING || side->operand->frozen));
}

/* A dense copy, with the same axis innermost. */
static int pack_side(const Matmul *matmul, const Side *side) {
    const Axes k = matmul->product.k;
    return pack_operand(matmul, (Packing){side->operand, side->transposed ? k : side->rows,
                                          .k = side->transposed ? side->rows : k, .tile = 1,
                                          .groups = 1, .along_k = true});
}

bool schedule_half(const Matmul *matmul) {
    enum { SLAB_K = 64, MOST_STAGES = 4, RESERVED_BYTES = 1024, SWIZZLE_BYTES = 1024 };
    static const char *const names[2][3] = {{"A_TRANSPOSED", "locate_a", "PACKED_A"},
                                            {"B_TRANSPOSED", "locate_b", "PACKED_B"}};
    const Gpu *gpu = matmul->gpu;
    const Product *product = &matmul->product;
    Side sides[2] = {{product->a, product->m}, {product->b, product->n}};
    if (!is_half(matmul->format) || !find_side(matmul, &sides[0], matmul->a_along_k, matmul->n) ||
        !find_side(matmul, &sides[1], matmul->b_along_k, matmul->m))
        return false;
    for (int i = 0; i < 2; i++)
        sides[i].packed = sides[i].in_place ? 0 : pack_side(matmul, &sides[i]);

    const int portable_tiles = COUNT_OF(half_tiles) - WGMMA_TILES;
    const Tiling tiling = choose_tiling(
        matmul,
        (TileSet){half_tiles, matmul->on_wgmma ? COUNT_OF(half_tiles) : portable_tiles, SLAB_K});
    const Tile *tile = tiling.tile;
    const bool on_wgmma = tile >= half_tiles + portable_tiles;
    const int64_t stage_bytes = (int64_t)(tile->m + tile->n) * SLAB_K * 2;
    const int64_t room = (gpu->shared_bytes + RESERVED_BYTES) / tile->resident - RESERVED_BYTES;
    const int stages = (int)max_of(
        2 + on_wgmma, tuned(gpu, "half_stages", min_of(room / stage_bytes, MOST_STAGES)));

    Emitter *emitter = start_tiles(matmul, &tiling);
    emit_constant(emitter, "ON_WGMMA", on_wgmma);
    emit_constant(emitter, "STAGES", stages);
    emit_constant(emitter, "BAND", tuned(gpu, "half_band", 16));
    for (int i = 0; i < 2; i++) {
        const Frame frame = operand_frame(matmul, sides[i].rows, !sides[i].transposed, HALF_GROUP);
        emit_constant(emitter, names[i][0], sides[i].transposed);
        if (sides[i].in_place)
            emit_address_hook(emitter, names[i][1], sides[i].operand, &frame);
        else
            emit_prepared(emitter, names[i][2], sides[i].packed);
    }
    reserve_index(emitter, max_of(max_of(matmul->m, matmul->n), matmul->k));
    emit_partials(emitter, tiling.partials);
    emit_product_store(emitter, matmul, 4);
    const char *variant =
        formatted(matmul->schedule->plan->arena, "contract, copied %s on %s: %dx%d, %d stages",
                  format_name(matmul), on_wgmma ? "wgmma" : "mma.sync", tile->m, tile->n, stages);
    finish_tiles(emitter, matmul, &tiling, variant, "contract_half.cu",
                 max_of(stages * stage_bytes, (int64_t)tile->m * (tile->n + 8) * 4) +
                     (on_wgmma ? SWIZZLE_BYTES : 0));
    return true;
}
