#include "handwritten.h"

#include "cuda/schedule.h"
#include "emit/embedded.h"
#include "runtime/cache.h"

#include <string.h>

enum { MEMORY_WORDS = 16384, TEST_SHARED_BYTES = 44 << 10 };

#define PROBE(name, ...)                                                                           \
    { "probes.cu", #name, __VA_ARGS__ }

const Handwritten probes[] = {
    PROBE(shuffles, A100, 1, 2 * WARP),
    PROBE(predicated_accesses, A100, 1, WARP),
    PROBE(conversions, A100, 1, WARP),
    PROBE(approximations, A100, 1, 2 * WARP),
    PROBE(extremes, A100, 1, WARP),
    PROBE(named_barriers, A100, 3, 3 * WARP),
    PROBE(blocks_start_in_order, A100, MEMORY_WORDS / 2, WARP),
    PROBE(matrix_loads, A100, 1, WARP),
    PROBE(transposed_matrix_loads, A100, 1, WARP),
    PROBE(batches_of_copies, A100, 1, WARP),
    PROBE(mma_tf32_fragments, A100, 1, WARP),
    PROBE(mma_bf16_fragments, A100, 1, WARP),
    PROBE(mma_f16_fragments, A100, 1, WARP),
    PROBE(mma_f16_range, A100, 1, WARP),
    PROBE(mma_truncation, A100, 1, WARP),
    PROBE(mma_special_values, A100, 1, WARP),
    PROBE(mma_guard_bits, HOPPER, 1, WARP),
    PROBE(mbarrier_phases, HOPPER, 3, 2 * WARP),
    PROBE(bulk_loads, HOPPER, 3, 2 * WARP),
    PROBE(sends_in_a_cluster, HOPPER, 16, 2 * WARP, 8),
    PROBE(register_handover, HOPPER, 1, 3 * WARPGROUP),
    PROBE(wgmma_tf32_fragments, HOPPER, 1, WARPGROUP),
    PROBE(wgmma_wide_fragments, HOPPER, 1, WARPGROUP),
    PROBE(wgmma_bf16_fragments, HOPPER, 1, WARPGROUP),
    PROBE(wgmma_f16_fragments, HOPPER, 1, WARPGROUP),
    PROBE(wgmma_swizzled_operands, HOPPER, 1, WARPGROUP),
    PROBE(wgmma_transposed_a, HOPPER, 1, WARPGROUP),
    PROBE(wgmma_transposed_b, HOPPER, 1, WARPGROUP),
    PROBE(wgmma_truncation, HOPPER, 1, WARPGROUP),
    {0},
};

extern const EmbeddedFile test_kernel_files[];

static const char *text_of(const char *name) {
    const EmbeddedFile *file = test_kernel_files;
    while (file->name && strcmp(file->name, name) != 0)
        file++;
    EXPECT(file->name);
    return file->text;
}

/* The text goes where the hooks would, and the template is a file that is included already. */
Launch handwritten_launch(Arena *arena, const Handwritten *kernel) {
    Schedule schedule = {.plan = &(Plan){.arena = arena}};
    Emitter *emitter = emitter_start(&schedule, NULL);
    emit_constant(emitter, "MEMORY_WORDS", MEMORY_WORDS);
    emit_constant(emitter, "FAULTY", kernel->faulty);
    emit_scratch(emitter, "MEMORY", 0);
    emit_scratch(emitter, "REPORTS", 1);
    text_add(&emitter->hooks, "#define TEST_KERNEL %s\n%s#line 1\n%s", kernel->name,
             text_of("check.cuh"), text_of(kernel->file));
    finish_launch(&(Gpu){.shared_bytes = TEST_SHARED_BYTES, .hopper = kernel->model == HOPPER},
                  emitter, kernel->name, "ptx.cuh",
                  (Grid){kernel->blocks, kernel->threads, TEST_SHARED_BYTES, kernel->cluster});
    return schedule.launches.items[0];
}

static char *on_device(Arena *arena, const Device *device, const void *contents, size_t bytes) {
    char *block = device->allocate(arena, MARGIN_BYTES + bytes + MARGIN_BYTES);
    device->upload(block + MARGIN_BYTES, contents, bytes);
    return block + MARGIN_BYTES;
}

typedef struct Report {
    uint32_t checks, line, got, wanted;
} Report;

void check_handwritten(void *context) {
    const Handwritten *kernel = context;
    const Device *device = use_gpu(kernel->model, "");
    Arena *arena = case_start("%s", kernel->name)->arena;
    Backend *backend = device->backend(arena);
    Step step = {handwritten_launch(arena, kernel)};
    Binary binary = {source_text(arena, step.launch.source)};
    cache_provide(arena, backend, &binary, 1);
    step.function = backend->load(backend, arena, &step.launch, binary.bytes);

    uint32_t *memory = NEW_ARRAY(arena, uint32_t, MEMORY_WORDS);
    for (uint32_t i = 0; i < MEMORY_WORDS; i++)
        memory[i] = i;
    const int threads = kernel->blocks * kernel->threads;
    Report *reports = NEW_ARRAY(arena, Report, threads);
    const size_t report_bytes = (size_t)threads * sizeof *reports;
    char *const buffers[] = {on_device(arena, device, memory, MEMORY_WORDS * sizeof *memory),
                             on_device(arena, device, reports, report_bytes)};
    backend->run(backend, &step, 1, buffers, NULL);
    device->download(reports, buffers[1], report_bytes);
    for (int i = 0; i < threads; i++) {
        EXPECT(reports[i].checks > 0);
        if (reports[i].line)
            fail(BALUN_INTERNAL, "%s:%u: thread %d has %#x, not %#x", kernel->file, reports[i].line,
                 i, reports[i].got, reports[i].wanted);
    }
}
