#include "cuda/matmul.h"

#include "base/integers.h"
#include "ir/attention.h"

/* Of an Operand in kernels/attention.cu. */
static int64_t operand_bytes(int64_t rows, int64_t length, bool narrow) {
    return rows * (length * (narrow ? 2 : 6) + 16);
}

void schedule_attention(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    enum { WARP_QUERIES = 16, FEW_WARPS = 4, MANY_WARPS = 8 };
    static const char *const hooks[] = {"load_query", "load_key", "load_value"};
    Emitter *emitter = emitter_start(schedule, kernel);
    Node *const *args = kernel->root->args;
    const Shape scores = attention_scores_shape(args);
    const int64_t batch = scores.dim[0], queries = scores.dim[1], keys = scores.dim[2];
    const int64_t features = args[ATTENTION_KEY]->shape.dim[2], width = kernel->root->shape.dim[2];
    REQUIRE(max_of(features, width) <= CUDA_WIDEST_ATTENTION);

    const DType factors = kernel->root->factors;
    const Format format = factors == F16    ? FORMAT_F16
                          : factors == BF16 ? FORMAT_BF16
                                            : FORMAT_BF16X6;
    const bool narrow = is_half(format);
    for (int i = 0; i < COUNT_OF(hooks); i++)
        emit_load_hook(emitter, hooks[i], args[i],
                       &(Frame){{{"batch", AXES(0)}, {"position", AXES(1)}, {"feature", AXES(2)}},
                                .along = 2,
                                .lanes = 4});
    emit_attention_hooks(emitter, 2);

    const int64_t depth = round_up(features, 16), columns = round_up(width, 16);
    const int64_t tile_keys = (narrow ? 32LL : 16LL) * (depth + columns <= 128 ? 2 : 1);
    const int64_t tile_bytes = operand_bytes(tile_keys, depth, narrow) +
                               operand_bytes(tile_keys, columns, narrow) + 4LL * MANY_WARPS;
    const int64_t warp_bytes = operand_bytes(WARP_QUERIES, depth, narrow);
    /* More warps share the cost of staging each tile, if there are queries and blocks to spare. */
    const bool many = tile_bytes + MANY_WARPS * warp_bytes <= gpu->shared_bytes &&
                      batch * (queries / WARP_QUERIES / MANY_WARPS) >= gpu->multiprocessors;
    const int warps = many ? MANY_WARPS : FEW_WARPS;
    const Constant constants[] = {
        {"FEATURES", features},
        {"WIDTH", width},
        {"FORMAT", format},
        {"TILE_KEYS", tile_keys},
        {"SKIPS", attention_can_ignore_dot(kernel->root)},
        {"RESIDENT_BLOCKS", MANY_WARPS / warps},
    };
    emit_each(emit_constant, emitter, constants, COUNT_OF(constants));
    emit_size(emitter, "QUERIES", queries);
    emit_size(emitter, "KEYS", keys);
    reserve_index(emitter, max_of(batch, max_of(queries, keys)));
    finish_launch(gpu, emitter,
                  formatted(schedule->plan->arena, "attention, %s on mma.sync",
                            format_name(&(Matmul){.format = format})),
                  "attention.cu",
                  (Grid){batch * ceil_div(queries, (int64_t)WARP_QUERIES * warps), warps * WARP,
                         tile_bytes + warps * warp_bytes});
}
