/* Contractions as matrix products. */
#include "base/integers.h"
#include "cuda/matmul.h"
#include "ir/view.h"

enum { SLAB_K = 32, SPLIT_BYTES = 6, LONGEST_THIN_K = 64, SLABS_WORTH_A_SPLIT = 8 };

static Axes with_innermost(Axes all, Axes inner) {
    return axes_joined(axes_without(all, inner), inner);
}

/* Whether TF32 holds every value exactly, as it does those of the half types. */
static bool fits_tf32(const Node *operand) {
    while (operand->kind == NODE_RESHAPE ||
           (operand->kind == NODE_VIEW && operand->value.integer == 0))
        operand = operand->args[0];
    return operand->kind == NODE_MAP && operand->op == OP_CAST &&
           dtype_size(operand->args[0]->dtype) <= 2 && dtype_is_float(operand->args[0]->dtype);
}

static bool prefers_k(const Emitter *probe, Node *operand, Axes rows, Axes k) {
    return lane_fit(probe, operand, k).cost <= lane_fit(probe, operand, rows).cost;
}

/* Orients the product so that results are contiguous along n, and orders k so that a hook's four
 * lanes lie a constant stride apart: in a convolution, along the channels. */
static Matmul describe(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    const Emitter *probe = emitter_start(schedule, kernel);
    Product product = contraction_as_product(kernel->root);
    const Shape *shape = &product.a->shape;
    const Axes along_m = best_lane_axes(probe, NULL, true, product.m);
    const Axes along_n = best_lane_axes(probe, NULL, true, product.n);
    product.m = with_innermost(product.m, along_m);
    product.n = with_innermost(product.n, along_n);
    if (along_m.count && along_n.count &&
        lane_fit(probe, NULL, along_m).cost < lane_fit(probe, NULL, along_n).cost)
        product = product_transposed(product);

    if (!lane_fit(probe, product.a, product.k).regular ||
        !lane_fit(probe, product.b, product.k).regular) {
        int longest = product.k.axis[0];
        for (int i = 1; i < product.k.count; i++)
            if (shape->dim[product.k.axis[i]] >= shape->dim[longest])
                longest = product.k.axis[i];
        product.k = with_innermost(product.k, AXES(longest));
    }
    const Axes inner_k = product.k.count ? AXES(product.k.axis[product.k.count - 1]) : product.k;
    const Axes inner_m = product.m.count ? AXES(product.m.axis[product.m.count - 1]) : product.m;
    const Axes inner_n = product.n.count ? AXES(product.n.axis[product.n.count - 1]) : product.n;
    return (Matmul){gpu,
                    schedule,
                    kernel,
                    product,
                    .batch = axes_extent(product.batch, shape),
                    .m = axes_extent(product.m, shape),
                    .n = axes_extent(product.n, shape),
                    .k = axes_extent(product.k, shape),
                    .a_along_k = prefers_k(probe, product.a, inner_m, inner_k),
                    .b_along_k = prefers_k(probe, product.b, inner_n, inner_k),
                    .tf32 = kernel->root->tf32 || (fits_tf32(product.a) && fits_tf32(product.b))};
}

static Emitter *start(const Matmul *matmul) {
    Emitter *emitter = emitter_start(matmul->schedule, matmul->kernel);
    emit_constant(emitter, "BATCH", matmul->batch);
    emit_constant(emitter, "M", matmul->m);
    emit_constant(emitter, "N", matmul->n);
    emit_constant(emitter, "K", matmul->k);
    emit_constant(emitter, "TF32", matmul->tf32);
    return emitter;
}

/* load(args, batch, row, k, live, float[4]), with lanes along k or else along the rows. */
static void emit_operand(Emitter *emitter, const Matmul *matmul, const char *name, Node *operand,
                         Axes rows, bool along_k) {
    emit_load_hook(
        emitter, name, operand,
        &(Frame){{{"batch", matmul->product.batch}, {"row", rows}, {"k", matmul->product.k}},
                 .along = along_k ? 2 : 1,
                 .lanes = 4,
                 .loads_zeros = true});
}

static void emit_result(Emitter *emitter, const Matmul *matmul, int lanes) {
    const Product *product = &matmul->product;
    emit_store_hook(emitter, "store",
                    &(Frame){{{"batch", product->batch}, {"m", product->m}, {"n", product->n}},
                             .along = 2,
                             .lanes = lanes});
}

static Node *rounded_if_asked(const Matmul *matmul, Node *operand) {
    Graph *graph = matmul->schedule->plan->graph;
    return matmul->kernel->root->tf32 ? ir_unary(graph, OP_ROUND_TF32, operand) : operand;
}

static void schedule_thin(const Matmul *matmul) {
    const Gpu *gpu = matmul->gpu;
    const int steps = (int)ceil_div(matmul->k, 16);
    const int threads = tuned(gpu, "thin_threads", 256);
    const int64_t column_tiles = matmul->batch * ceil_div(matmul->n, threads);
    /* Taller tiles would fetch columns less often, but scatter the stores over more rows at once.
     */
    int64_t tile_m = round_up(matmul->m, 8);
    if (tile_m > 128)
        tile_m = steps <= 2 && !matmul->b_along_k ? 48 : 128;
    while (tile_m > 32 &&
           column_tiles * ceil_div(matmul->m, tile_m) < 2 * (int64_t)gpu->multiprocessors)
        tile_m = round_up(tile_m / 2, 8);
    tile_m = round_up(tuned(gpu, "thin_rows", tile_m), 8);
    const int strips = tuned(gpu, "thin_strips", 1);

    Emitter *emitter = start(matmul);
    emit_constant(emitter, "TILE_M", tile_m);
    emit_constant(emitter, "STRIPS", strips);
    emit_constant(emitter, "RESIDENT_BLOCKS", tuned(gpu, "thin_resident", steps <= 2 ? 2 : 1));
    const Product *product = &matmul->product;
    emit_operand(emitter, matmul, "load_a", rounded_if_asked(matmul, product->a), product->m, true);
    emit_operand(emitter, matmul, "load_b", rounded_if_asked(matmul, product->b), product->n,
                 false);
    emit_result(emitter, matmul, 4);
    const int64_t blocks = matmul->batch * ceil_div(matmul->m, tile_m) *
                           ceil_div(matmul->n, (int64_t)threads * strips);
    const int64_t staged_k = steps == 1 ? 16 : round_up(matmul->k, 32);
    finish_launch(gpu, emitter, "contract, short k on mma.sync", "contract_thin.cu",
                  (Grid){blocks, threads, tile_m * staged_k * SPLIT_BYTES});
}

typedef struct Tile {
    int m, n, warps_m, warps_n, resident;
    double efficiency; /* Relative, from what each product costs in fetching and splitting. */
} Tile;

static const Tile tiles[] = {
    {128, 128, 2, 4, 1, 1.0}, {64, 128, 2, 2, 2, 0.9}, {128, 64, 2, 2, 2, 0.9},
    {64, 64, 2, 2, 3, 0.75},  {32, 64, 2, 2, 4, 0.5},  {64, 32, 2, 2, 4, 0.5},
    {16, 64, 1, 4, 4, 0.3},   {64, 16, 4, 1, 4, 0.3},
};

static int64_t count_tiles(const Matmul *matmul, int tile_m, int tile_n) {
    return matmul->batch * ceil_div(matmul->m, tile_m) * ceil_div(matmul->n, tile_n);
}

/* Blocks that share a tile's k, when the tiles alone would not fill the GPU. */
static int64_t count_splits(const Matmul *matmul, const Tile *tile) {
    const int64_t room = (int64_t)tile->resident * matmul->gpu->multiprocessors;
    return max_of(1, min_of(room / count_tiles(matmul, tile->m, tile->n),
                            ceil_div(matmul->k, SLAB_K) / SLABS_WORTH_A_SPLIT));
}

static const Tile *choose_tile(const Matmul *matmul) {
    int best = 0;
    double least = 0;
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        const int64_t splits = count_splits(matmul, &tiles[i]);
        const int64_t waves = ceil_div(count_tiles(matmul, tiles[i].m, tiles[i].n) * splits,
                                       matmul->gpu->multiprocessors);
        const int64_t slabs =
            ceil_div(matmul->k, SLAB_K * splits) + (splits > 1 ? SLABS_WORTH_A_SPLIT / 2 : 0);
        const double time = (double)(waves * slabs) * tiles[i].m * tiles[i].n / tiles[i].efficiency;
        if (i == 0 || time < least) {
            best = i;
            least = time;
        }
    }
    return &tiles[min_of(tuned(matmul->gpu, "mma_tile", best + 1), COUNT_OF(tiles)) - 1];
}

static void schedule_mma(const Matmul *matmul) {
    enum { GATHER_THREADS = 256 };
    const Gpu *gpu = matmul->gpu;
    const Tile *tile = choose_tile(matmul);
    const int64_t blocks = count_tiles(matmul, tile->m, tile->n),
                  slabs = ceil_div(matmul->k, SLAB_K);
    const int64_t splits =
        ceil_div(slabs, ceil_div(slabs, tuned(gpu, "mma_splits", count_splits(matmul, tile))));
    const int64_t pairs = matmul->batch * matmul->m * ceil_div(matmul->n, 2);
    const int partials =
        splits > 1 ? plan_add_buffer(matmul->schedule->plan, 8 * splits * pairs) : 0;

    Emitter *emitter = start(matmul);
    emit_constant(emitter, "TILE_M", tile->m);
    emit_constant(emitter, "TILE_N", tile->n);
    emit_constant(emitter, "WARPS_M", tile->warps_m);
    emit_constant(emitter, "RESIDENT_BLOCKS", tile->resident);
    emit_constant(emitter, "A_ALONG_K", matmul->a_along_k);
    emit_constant(emitter, "B_ALONG_K", matmul->b_along_k);
    emit_constant(emitter, "SPLITS", splits);
    emit_operand(emitter, matmul, "load_a", matmul->product.a, matmul->product.m, true);
    emit_operand(emitter, matmul, "load_b", matmul->product.b, matmul->product.n, true);
    if (splits == 1)
        emit_result(emitter, matmul, 2);
    else
        emit_scratch(emitter, "PARTIALS", partials);
    const int row_bytes = SLAB_K * (matmul->tf32 ? 4 : SPLIT_BYTES) + 16;
    finish_launch(gpu, emitter,
                  matmul->tf32 ? "contract, TF32 on mma.sync" : "contract, bf16x6 on mma.sync",
                  "contract_mma.cu",
                  (Grid){blocks * splits, WARP * tile->warps_m * tile->warps_n,
                         (int64_t)(tile->m + tile->n) * row_bytes});
    if (splits == 1)
        return;

    emitter = start(matmul);
    reserve_index(emitter, splits * pairs);
    emit_constant(emitter, "SPLITS", splits);
    emit_scratch(emitter, "PARTIALS", partials);
    emit_result(emitter, matmul, 2);
    finish_launch(gpu, emitter, "contract, gathering partial sums", "contract_gather.cu",
                  (Grid){ceil_div(pairs, GATHER_THREADS), GATHER_THREADS});
}

enum { WGMMA_M = 128, WGMMA_N = 256, WGMMA_STAGES = 3 };

int pack_operand(const Matmul *matmul, Packing packing) {
    enum { PACK_THREADS = 256 };
    const Shape *shape = &packing.operand->shape;
    const int64_t rows = axes_extent(packing.rows, shape), k = axes_extent(packing.k, shape);
    const int64_t groups = matmul->batch * round_up(rows, packing.tile) *
                           axes_extent(packing.taps, shape) *
                           round_up(ceil_div(k, group_k(matmul)), packing.groups);
    const int packed = plan_add_buffer(matmul->schedule->plan, groups * group_bytes(matmul));
    Emitter *emitter = emitter_start(matmul->schedule, matmul->kernel);
    reserve_index(emitter, groups);
    emit_constant(emitter, "TF32", matmul->tf32);
    emit_constant(emitter, "BATCH", matmul->batch);
    emit_constant(emitter, "ROWS", rows);
    emit_constant(emitter, "TAPS", axes_extent(packing.taps, shape));
    emit_constant(emitter, "K", k);
    emit_constant(emitter, "TILE", packing.tile);
    emit_constant(emitter, "GROUPS", packing.groups);
    emit_constant(emitter, "ALONG_K", packing.along_k);
    emit_scratch(emitter, "PACKED", packed);
    emit_load_hook(emitter, "load", packing.operand,
                   &(Frame){{{"batch", matmul->product.batch},
                             {"row", packing.rows},
                             {"tap", packing.taps},
                             {"k", packing.k}},
                            .along = 3,
                            .lanes = 4});
    finish_launch(matmul->gpu, emitter, "contract, packing an operand", "pack.cu",
                  (Grid){ceil_div(groups, PACK_THREADS), PACK_THREADS});
    return packed;
}

static void schedule_wgmma(const Matmul *matmul) {
    const Product *product = &matmul->product;
    const int groups = SLAB_K / group_k(matmul);
    const int a = pack_operand(
        matmul,
        (Packing){product->a, product->m, {0}, product->k, WGMMA_M, groups, matmul->a_along_k});
    const int b = pack_operand(
        matmul,
        (Packing){product->b, product->n, {0}, product->k, WGMMA_N, groups, matmul->b_along_k});
    Emitter *emitter = start(matmul);
    emit_constant(emitter, "STAGES", WGMMA_STAGES);
    emit_constant(emitter, "BAND", tuned(matmul->gpu, "wgmma_band", 16));
    emit_scratch(emitter, "PACKED_A", a);
    emit_scratch(emitter, "PACKED_B", b);
    emit_result(emitter, matmul, 2);
    const int64_t stage_bytes = (WGMMA_M + WGMMA_N) * SLAB_K * SPLIT_BYTES + 16;
    finish_launch(
        matmul->gpu, emitter, "contract, bf16x6 on wgmma", "contract_wgmma.cu",
        (Grid){min_of(count_tiles(matmul, WGMMA_M, WGMMA_N), matmul->gpu->multiprocessors),
               3 * WARPGROUP, WGMMA_STAGES * stage_bytes});
}

static int64_t source_elements(const Node *operand) {
    return node_elements(operand->kind == NODE_VIEW ? operand->args[0] : operand);
}

/* Windows are better staged once than fetched for each tap. */
static bool suits_thin(const Matmul *matmul) {
    const int64_t fetched = matmul->batch * matmul->n * matmul->k;
    return matmul->k <= LONGEST_THIN_K && matmul->n >= 256 &&
           fetched <= 2 * source_elements(matmul->product.b);
}

/* Splitting ahead pays when each element is used many times, and the tiles fill half the GPU. It
 * must not spell out windows or broadcasts, which would multiply the memory needed. */
static bool suits_wgmma(const Matmul *matmul) {
    const int64_t packed = matmul->batch * (matmul->m + matmul->n) * matmul->k;
    const int64_t given = source_elements(matmul->product.a) + source_elements(matmul->product.b);
    return matmul->gpu->hopper && !matmul->tf32 && matmul->k >= 128 &&
           min_of(matmul->m, matmul->n) >= WGMMA_N && packed <= 2 * given &&
           2 * count_tiles(matmul, WGMMA_M, WGMMA_N) >= matmul->gpu->multiprocessors;
}

void schedule_contract(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    enum { AS_REDUCE = 1, ONLY_MMA, ANY, PATCHES_FIRST };
    const int forms = tuned(gpu, "contract_forms", ANY);
    const Matmul matmul = describe(gpu, schedule, kernel);
    if (forms == ANY && kernel->root->dtype == F32 &&
        (schedule_stencil(&matmul) || schedule_convolution(gpu, schedule, kernel)))
        return;
    if (forms == AS_REDUCE || kernel->root->dtype != F32 || min_of(matmul.m, matmul.n) == 1) {
        const Kernel general = kernel_as_reduce(schedule->plan, kernel);
        schedule_reduce(gpu, schedule, &general);
    } else if (forms == ANY && suits_thin(&matmul)) {
        schedule_thin(&matmul);
    } else if (forms == ANY && suits_wgmma(&matmul)) {
        schedule_wgmma(&matmul);
    } else if (forms == ONLY_MMA || !schedule_patches(&matmul, forms == PATCHES_FIRST)) {
        schedule_mma(&matmul);
    }
}
