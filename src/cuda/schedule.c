#include "cuda/schedule.h"

#include "base/integers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

int tuned(const Gpu *gpu, const char *name, int64_t usual) {
    const size_t length = strlen(name);
    for (const char *entry = gpu->tuning; entry; entry = strchr(entry, ',')) {
        entry += *entry == ',';
        if (strncmp(entry, name, length) != 0 || entry[length] != '=')
            continue;
        char *end;
        const long value = strtol(entry + length + 1, &end, 10);
        if (value < 1 || value > 1 << 20 || (*end && *end != ','))
            fail(BALUN_INVALID, "BALUN_CUDA_TUNE gives %s something other than a positive number",
                 name);
        return (int)value;
    }
    return (int)usual;
}

int64_t size_class(int64_t count) {
    int64_t power = 1;
    while (power < count)
        power *= 4;
    return power;
}

enum { NO_PARTIALS = -1 };

int add_partials(Schedule *schedule, int64_t splits, int64_t bytes) {
    if (splits > 1)
        return plan_add_buffer(schedule->plan, splits * bytes);
    return sizes_vary(schedule) ? plan_add_buffer(schedule->plan, 1) : NO_PARTIALS;
}

void emit_partials(Emitter *emitter, int partials) {
    if (partials == NO_PARTIALS)
        emit_constant(emitter, "PARTIALS", 0);
    else
        emit_scratch(emitter, "PARTIALS", partials);
}

void reserve_index(Emitter *emitter, int64_t count) {
    emitter->largest_index = max_of(emitter->largest_index, count);
}

void finish_launch(const Gpu *gpu, Emitter *emitter, const char *variant, const char *file,
                   Grid grid) {
    if (grid.blocks > INT32_MAX)
        fail(BALUN_UNSUPPORTED, "a kernel would need %" PRId64 " blocks", grid.blocks);
    REQUIRE(grid.blocks > 0 && grid.shared_bytes <= gpu->shared_bytes);
    emit_constant(emitter, "HOPPER", gpu->hopper);
    emit_constant(emitter, "THREADS", grid.threads);
    emit_constant(emitter, "SHARED_BYTES", grid.shared_bytes);
    emit_constant(emitter, "CLUSTER", max_of(grid.cluster, 1));
    Launch *launch =
        emitter_finish(emitter, variant, "cuda/kernels/prelude.cuh",
                       formatted(emitter->schedule->plan->arena, "cuda/kernels/%s", file));
    launch->geometry[BLOCKS] = grid.blocks;
    launch->geometry[THREADS] = grid.threads;
    launch->geometry[SHARED_BYTES] = grid.shared_bytes;
}

void cuda_schedule(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    switch (kernel->family) {
    case FAMILY_MAP: schedule_map(gpu, schedule, kernel); break;
    case FAMILY_REDUCE: schedule_reduce(gpu, schedule, kernel); break;
    case FAMILY_PASSES: schedule_passes(gpu, schedule, kernel); break;
    case FAMILY_SCATTER: schedule_scatter(gpu, schedule, kernel); break;
    case FAMILY_SCAN: schedule_scan(gpu, schedule, kernel); break;
    case FAMILY_CONTRACT: schedule_contract(gpu, schedule, kernel); break;
    case FAMILY_ATTENTION: schedule_attention(gpu, schedule, kernel); break;
    case FAMILY_LOOP: schedule_loop(gpu, schedule, kernel); break;
    }
}
