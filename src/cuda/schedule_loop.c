/* Spreads a loop's weights over registers and shared memory: see kernels/loop.cu. */
#include "base/integers.h"
#include "cuda/schedule.h"

enum {
    LARGEST_CLUSTER = 8,
    USUAL_THREADS = 256,
    MOST_THREADS = 1024,
    REGISTER_FILE = 65536,
    QUAD_BYTES = 16,
    QUICK_WEIGHTS = 16384, /* For one block. More make a step slower than exchanging does. */
};

int64_t cuda_loop_capacity(const Gpu *gpu) {
    const int64_t per_block = REGISTER_FILE * 4 * 3 / 4 + gpu->shared_bytes;
    return per_block * (gpu->hopper ? LARGEST_CLUSTER : 1);
}

typedef struct Spread {
    int64_t slices;
    int threads, parts, owned;
} Spread;

static Spread spread_columns(const Gpu *gpu, const Node *loop) {
    const int64_t rows = loop->shape.dim[1], width = loop->shape.dim[2];
    const int64_t weights = loop->cell->gates * width * width;
    if (!weights) {
        const int threads = (int)min_of(round_up(width, WARP), USUAL_THREADS);
        return (Spread){ceil_div(width, threads), threads, 1, 1};
    }
    /* Many rows are better served by many small clusters, as long as registers hold the weights. */
    int slices = 1;
    while (gpu->hopper && slices < LARGEST_CLUSTER && weights > (int64_t)QUICK_WEIGHTS * slices &&
           (2 * rows * slices <= gpu->multiprocessors ||
            weights > (int64_t)REGISTER_FILE / 2 * slices))
        slices *= 2;
    slices = gpu->hopper ? tuned(gpu, "loop_cluster", slices) : 1;

    const int64_t columns = ceil_div(width, slices);
    int owned = tuned(gpu, "loop_owned", slices < LARGEST_CLUSTER ? 4 : 2);
    const int64_t lanes_per_column =
        max_of(1, tuned(gpu, "loop_threads",
                        weights / slices <= QUICK_WEIGHTS && slices > 1 ? USUAL_THREADS / 2
                                                                        : USUAL_THREADS) /
                      power_of_two_at_least(columns));
    const int parts = (int)min_of(min_of(lanes_per_column * owned, WARP),
                                  power_of_two_at_least(ceil_div(width, 4)));
    owned = (int)min_of(owned, parts);
    const int64_t threads = round_up(ceil_div(columns, owned) * parts, WARP);
    if (threads > MOST_THREADS)
        fail(BALUN_UNSUPPORTED, "a loop's state is too wide for one kernel on this GPU");
    return (Spread){slices, (int)threads, parts, owned};
}

void schedule_loop(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    const Node *loop = kernel->root;
    const Cell *cell = loop->cell;
    const int64_t rows = loop->shape.dim[1], width = loop->shape.dim[2];
    const Spread spread = spread_columns(gpu, loop);
    const int64_t k_quads = ceil_div(width, 4 * (int64_t)spread.parts);
    const int64_t quads = cell->gates * k_quads * spread.owned;
    const int64_t columns = spread.slices * spread.threads / spread.parts * spread.owned;
    const int64_t operand = cell->gates ? max_of(k_quads * 4 * spread.parts, columns) : 4;
    const int64_t fixed_bytes = round_up(2 * operand * 4 + 16, QUAD_BYTES) + QUAD_BYTES;

    const int64_t registers = min_of(REGISTER_FILE / round_up(spread.threads, WARPGROUP), 255);
    const int64_t working = 56 + 3 * (int64_t)(cell->states + cell->feeds + cell->gates);
    const int64_t in_registers = max_of(0, min_of(quads, (registers - working) / 4));
    const int64_t quad_bytes = (int64_t)spread.threads * QUAD_BYTES;
    const int64_t in_shared =
        min_of(quads - in_registers, (gpu->shared_bytes - fixed_bytes) / quad_bytes);

    Emitter *emitter = emitter_start(schedule, kernel);
    emit_size(emitter, "STEPS", loop->shape.dim[0]);
    emit_size(emitter, "ROWS", rows);
    emit_constant(emitter, "WIDTH", width);
    emit_constant(emitter, "SLICES", spread.slices);
    emit_constant(emitter, "PARTS", spread.parts);
    emit_constant(emitter, "OWNED", spread.owned);
    emit_constant(emitter, "REGISTER_QUADS", in_registers);
    emit_constant(emitter, "SHARED_QUADS", in_shared);
    emit_constant(emitter, "GATES", cell->gates);
    emit_loop_weight_hook(emitter, 4, true);
    emit_loop_hooks(emitter, 1);
    const int cluster = cell->gates ? (int)spread.slices : 1;
    const int64_t rows_at_once =
        cell->gates ? min_of(rows, max_of(1, 4 * gpu->multiprocessors / cluster)) : rows;
    finish_launch(gpu, emitter, cluster > 1 ? "loop, on a cluster" : "loop, on one block",
                  "loop.cu",
                  (Grid){rows_at_once * spread.slices, spread.threads,
                         fixed_bytes + in_shared * quad_bytes, cluster});
}
