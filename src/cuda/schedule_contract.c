/* Contractions as matrix products. */
#include "base/integers.h"
#include "cuda/matmul.h"
#include "ir/view.h"

enum { SLAB_K = 32, SPLIT_BYTES = 6, LONGEST_THIN_K = 64 };

static Axes with_innermost(Axes all, Axes inner) {
    return axes_joined(axes_without(all, inner), inner);
}

/* TF32 holds the values of both half types exactly. */
static Format format_of(const Node *contraction, const Product *product) {
    const DType a = original_dtype(product->a), b = original_dtype(product->b);
    if ((a != F16 && a != BF16) || (b != F16 && b != BF16))
        return contraction->tf32 ? FORMAT_TF32 : FORMAT_BF16X6;
    return a != b ? FORMAT_TF32 : a == F16 ? FORMAT_F16 : FORMAT_BF16;
}

/* A half-precision operand before its widening, unless it is read from a wide copy. */
static Node *narrowed(const Plan *plan, Node *operand) {
    if (plan_place(plan, operand))
        return operand;
    if (!only_rearranges(operand))
        return operand->args[0];
    Node *source = narrowed(plan, operand->args[0]);
    return operand->kind == NODE_RESHAPE
               ? ir_reshape(plan->graph, source, operand->shape)
               : ir_padded_view(plan->graph, source, operand->shape, operand->view, operand->value);
}

static bool prefers_k(const Emitter *probe, Node *operand, Axes rows, Axes k) {
    return lane_fit(probe, operand, k).cost <= lane_fit(probe, operand, rows).cost;
}

/* Orients the product so that results are contiguous along n, and orders k so that a hook's four
 * lanes lie a constant stride apart: in a convolution, along the channels. */
static Matmul describe(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    const Emitter *probe = emitter_start(schedule, kernel);
    Product product = contraction_as_product(kernel->root);
    const Format format = format_of(kernel->root, &product);
    if (is_half(format)) {
        product.a = narrowed(schedule->plan, product.a);
        product.b = narrowed(schedule->plan, product.b);
    }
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
    return (Matmul){gpu, schedule, kernel, product, .batch = axes_extent(product.batch, shape),
                    .m = axes_extent(product.m, shape), .n = axes_extent(product.n, shape),
                    .k = axes_extent(product.k, shape),
                    .a_along_k = prefers_k(probe, product.a, inner_m, inner_k),
                    .b_along_k = prefers_k(probe, product.b, inner_n, inner_k), .format = format,
                    /* The half-precision forms of wgmma have yet to run on a GPU. */
                    .on_wgmma = gpu->hopper && (!is_half(format) || tuned(gpu, "half_wgmma", 0))};
}

Emitter *start_product(const Matmul *matmul) {
    Emitter *emitter = emitter_start(matmul->schedule, matmul->kernel);
    emit_size(emitter, "BATCH", matmul->batch);
    emit_size(emitter, "M", matmul->m);
    emit_size(emitter, "N", matmul->n);
    emit_size(emitter, "K", matmul->k);
    emit_constant(emitter, "FORMAT", matmul->format);
    return emitter;
}

Frame operand_frame(const Matmul *matmul, Axes rows, bool along_k, int lanes) {
    return (Frame){{{"batch", matmul->product.batch}, {"row", rows}, {"k", matmul->product.k}},
                   .along = along_k ? 2 : 1,
                   .lanes = lanes,
                   .loads_zeros = true};
}

void emit_factor(Emitter *emitter, const Matmul *matmul, const char *name, Node *operand, Axes rows,
                 bool along_k) {
    const Frame frame = operand_frame(matmul, rows, along_k, 4);
    emit_load_hook(emitter, name, operand, &frame);
}

void emit_product_store(Emitter *emitter, const Matmul *matmul, int lanes) {
    const Product *product = &matmul->product;
    emit_store_hook(emitter, "store",
                    &(Frame){{{"batch", product->batch}, {"m", product->m}, {"n", product->n}},
                             .along = 2,
                             .lanes = lanes});
}

static Node *rounded_if_asked(const Matmul *matmul, Node *operand) {
    Graph *graph = matmul->schedule->plan->graph;
    return matmul->kernel->root->tf32 && operand->dtype == F32
               ? ir_unary(graph, OP_ROUND_TF32, operand)
               : operand;
}

static void schedule_thin(const Matmul *matmul) {
    const Gpu *gpu = matmul->gpu;
    const bool vary = sizes_vary(matmul->schedule);
    const int steps = (int)round_up(ceil_div(matmul->k, 16), vary ? 2 : 1);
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
    if (vary)
        tile_m = matmul->m <= 32 ? 32 : 64;
    tile_m = round_up(tuned(gpu, "thin_rows", tile_m), 8);
    const int strips = tuned(gpu, "thin_strips", 1);

    Emitter *emitter = start_product(matmul);
    emit_constant(emitter, "TILE_M", tile_m);
    emit_constant(emitter, "STEPS", steps);
    emit_constant(emitter, "STRIPS", strips);
    emit_constant(emitter, "RESIDENT_BLOCKS", tuned(gpu, "thin_resident", steps <= 2 ? 2 : 1));
    const Product *product = &matmul->product;
    emit_factor(emitter, matmul, "load_a", rounded_if_asked(matmul, product->a), product->m, true);
    emit_factor(emitter, matmul, "load_b", rounded_if_asked(matmul, product->b), product->n, false);
    emit_product_store(emitter, matmul, 4);
    const int64_t blocks = matmul->batch * ceil_div(matmul->m, tile_m) *
                           ceil_div(matmul->n, (int64_t)threads * strips);
    const int64_t staged_k = steps == 1 ? 16 : round_up(steps, 2) * 16;
    finish_launch(gpu, emitter, "contract, short k on mma.sync", "contract_thin.cu",
                  (Grid){blocks, threads, tile_m * staged_k * SPLIT_BYTES});
}

int64_t count_tiles(const Matmul *matmul, int tile_m, int tile_n) {
    return matmul->batch * ceil_div(matmul->m, tile_m) * ceil_div(matmul->n, tile_n);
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
    emit_constant(emitter, "FORMAT", matmul->format);
    emit_size(emitter, "BATCH", matmul->batch);
    emit_size(emitter, "ROWS", rows);
    emit_constant(emitter, "TAPS", axes_extent(packing.taps, shape));
    emit_size(emitter, "K", k);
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
    Emitter *emitter = start_product(matmul);
    emit_constant(emitter, "STAGES", WGMMA_STAGES);
    emit_constant(emitter, "BAND", tuned(matmul->gpu, "wgmma_band", 16));
    emit_prepared(emitter, "PACKED_A", a);
    emit_prepared(emitter, "PACKED_B", b);
    emit_product_store(emitter, matmul, 2);
    const int64_t stage_bytes = (WGMMA_M + WGMMA_N) * SLAB_K * SPLIT_BYTES + 16;
    finish_launch(
        matmul->gpu, emitter, "contract, bf16x6 on wgmma", "contract_wgmma.cu",
        (Grid){min_of(count_tiles(matmul, WGMMA_M, WGMMA_N), matmul->gpu->multiprocessors),
               3 * WARPGROUP, WGMMA_STAGES * stage_bytes});
}

static int64_t source_elements(const Node *operand) {
    return node_elements(operand->kind == NODE_VIEW ? operand->args[0] : operand);
}

bool swells_when_packed(const Matmul *matmul, const Node *operand, int64_t rows) {
    return matmul->batch * rows * matmul->k > 2 * source_elements(operand);
}

/* Windows are better staged once than fetched for each tap. Stores run along n, which is no use if
 * it ends in the few phases of a transposed convolution. */
static bool suits_thin(const Matmul *matmul) {
    const Axes n = matmul->product.n;
    return matmul->k <= LONGEST_THIN_K && matmul->n >= 256 &&
           axes_extent(
               best_lane_axes(emitter_start(matmul->schedule, matmul->kernel), NULL, true, n),
               &matmul->kernel->root->shape) >= 8 &&
           !swells_when_packed(matmul, matmul->product.b, matmul->n);
}

/* Splitting ahead pays when each element is used many times, and the tiles fill half the GPU. It
 * must not spell out windows or broadcasts, which would multiply the memory needed. */
static bool suits_wgmma(const Matmul *matmul) {
    const int64_t packed = matmul->batch * (matmul->m + matmul->n) * matmul->k;
    const int64_t given = source_elements(matmul->product.a) + source_elements(matmul->product.b);
    return matmul->gpu->hopper && matmul->format == FORMAT_BF16X6 && matmul->k >= 128 &&
           min_of(matmul->m, matmul->n) >= WGMMA_N && packed <= 2 * given &&
           2 * count_tiles(matmul, WGMMA_M, WGMMA_N) >= matmul->gpu->multiprocessors;
}

void schedule_contract(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    enum { AS_REDUCE = 1, ONLY_MMA, ANY, PATCHES_FIRST };
    const int forms = tuned(gpu, "contract_forms", ANY);
    Matmul matmul = describe(gpu, schedule, kernel);
    if (forms == ANY && kernel->root->dtype == F32 &&
        (schedule_stencil(&matmul) || schedule_convolution(&matmul)))
        return;
    if (forms == AS_REDUCE || kernel->root->dtype != F32 || min_of(matmul.m, matmul.n) == 1) {
        const Kernel general = kernel_as_reduce(schedule->plan, kernel);
        schedule_reduce(gpu, schedule, &general);
    } else if (forms == ANY && schedule_half(&matmul)) {
        return;
    } else if (forms == ANY && suits_thin(&matmul)) {
        matmul.format = FORMAT_BF16X6; /* Its stores hide the products, so one format serves. */
        schedule_thin(&matmul);
    } else if (forms == ANY && suits_wgmma(&matmul)) {
        schedule_wgmma(&matmul);
    } else if (forms == ONLY_MMA || !schedule_patches(&matmul, forms == PATCHES_FIRST)) {
        schedule_mma(&matmul);
    }
}
