/* Runs a case through a back end. */
#include "base/integers.h"
#include "base/poison.h"
#include "cpu/cpu.h"
#include "harness.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

Backend *cpu_with_tiny_caches(Arena *arena) {
    Backend *backend = cpu_backend(arena);
    backend->judge.caches = (Caches){.cores = 3, .core_bytes = 512, .shared_bytes = 8192};
    return backend;
}

/* The device's copy of an aligned block of host memory. */
static char *uploaded(Case *c, const Device *device, char *block, size_t bytes) {
    if (!device->allocate)
        return block;
    char *copy = device->allocate(c->arena, bytes);
    device->upload(copy, block, bytes);
    return copy;
}

/* In the shared workspace, AddressSanitizer would not see an overrun from one into the next. */
static void set_temporaries_apart(Case *c, Executable *executable, const Plan *plan) {
    char **places = NEW_ARRAY(c->arena, char *, plan->buffers.count);
    for (int i = plan_first_temporary(plan); i < plan->buffers.count; i++) {
        const int64_t bytes = plan->buffers.items[i].bytes;
        places[i] = executable->kept[i];
        if (bytes && !plan->buffers.items[i].slides)
            places[i] = memset(executable->backend->allocate(executable->backend, c->arena, bytes),
                               POISON, (size_t)bytes);
    }
    executable->kept = places;
}

Executable *compile_for_device(Case *c, const Device *device) {
    graph_verify(c->graph);
    const void **frozen = NEW_ARRAY(c->arena, const void *, c->graph->inputs.count);
    for (int i = 0; i < c->inputs.count; i++) {
        const Tensor *input = &c->inputs.items[i];
        if (input->layout.frozen)
            frozen[i] = uploaded(c, device, input->block, input->block_bytes) +
                        (input->data - input->block);
    }
    Backend *backend = device->backend(c->arena);
    Schedule *schedule = schedule_graph(c->graph, backend);
    Executable *executable = executable_create(c->arena, schedule, backend, c->session, frozen);
    if (CHECKS_ADDRESSES && backend->synchronous)
        set_temporaries_apart(c, executable, schedule->plan);
    return executable;
}

typedef struct Mapping {
    char *start;
    size_t bytes;
} Mapping;

static void unmap(void *context) {
    const Mapping *mapping = context;
    ASAN_UNPOISON_MEMORY_REGION(mapping->start, mapping->bytes);
    munmap(mapping->start, mapping->bytes);
}

/* A copy that ends where the readable memory does. Poison would not show a load that goes past the
 * end into lanes that are then dropped. */
static char *fenced(Case *c, const char *block, size_t bytes) {
    const int64_t page = sysconf(_SC_PAGESIZE), readable = round_up((int64_t)bytes, page);
    Mapping *mapping = NEW(c->arena, Mapping);
    mapping->bytes = (size_t)(readable + page);
    mapping->start = mmap(NULL, mapping->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(mapping->start != MAP_FAILED);
    arena_defer(c->arena, unmap, mapping);
    EXPECT(!mprotect(mapping->start, (size_t)readable, PROT_READ | PROT_WRITE));
    return memcpy(mapping->start + readable - bytes, block, bytes);
}

/* AddressSanitizer then reports loads from the margins too. */
static void forbid_margins(const Outcome *outcome, char *const *blocks, bool forbidden) {
    for (int i = 0; i < outcome->count; i++) {
        const Tensor *tensor = &outcome->tensors[i];
        ASAN_UNPOISON_MEMORY_REGION(blocks[i], tensor->block_bytes);
        if (forbidden) {
            ASAN_POISON_MEMORY_REGION(blocks[i], (size_t)(tensor->data - tensor->block));
            ASAN_POISON_MEMORY_REGION(blocks[i] + tensor->block_bytes - MARGIN_BYTES, MARGIN_BYTES);
        }
    }
}

Outcome outcome_on_device(Case *c, const Device *device, const Executable *executable) {
    const Outcome outcome = outcome_before_run(c);
    void **pointers = NEW_ARRAY(c->arena, void *, outcome.count);
    char **blocks = NEW_ARRAY(c->arena, char *, outcome.count);
    for (int i = 0; i < outcome.count; i++) {
        const Tensor *tensor = &outcome.tensors[i];
        blocks[i] = !device->allocate && i >= executable->output_count
                        ? fenced(c, tensor->block, tensor->block_bytes - MARGIN_BYTES)
                        : uploaded(c, device, tensor->block, tensor->block_bytes);
        pointers[i] = blocks[i] + (tensor->data - tensor->block);
    }
    const size_t bytes = (size_t)(MARGIN_BYTES + executable->workspace_bytes + MARGIN_BYTES);
    char *workspace = arena_alloc(c->arena, 1, bytes + TEMPORARY_ALIGNMENT);
    workspace += -(uintptr_t)workspace % TEMPORARY_ALIGNMENT;
    memset(workspace, POISON, bytes);
    char *device_workspace = uploaded(c, device, workspace, bytes);

    if (!device->allocate)
        forbid_margins(&outcome, blocks, true);
    executable_run(c->arena, executable, 0, executable->step_count,
                   pointers + executable->output_count, pointers, device_workspace + MARGIN_BYTES,
                   NULL);

    if (device->allocate) {
        for (int i = 0; i < outcome.count; i++)
            device->download(outcome.tensors[i].block, blocks[i], outcome.tensors[i].block_bytes);
        device->download(workspace, device_workspace, bytes);
    } else {
        forbid_margins(&outcome, blocks, false);
        for (int i = executable->output_count; i < outcome.count; i++)
            memcpy(outcome.tensors[i].block, blocks[i],
                   outcome.tensors[i].block_bytes - MARGIN_BYTES);
    }
    for (size_t i = 0; i < MARGIN_BYTES; i++)
        if ((workspace[i] & workspace[bytes - 1 - i] & POISON) != POISON)
            fail(BALUN_INTERNAL, "a kernel wrote outside the workspace");
    return outcome;
}

bool uses_variant(const Executable *executable, const char *variant) {
    for (int i = 0; i < executable->step_count; i++)
        if (strstr(executable->steps[i].launch.variant, variant))
            return true;
    return false;
}

Executable *check_on_device(Case *c, const Device *device, const char *variant) {
    Executable *executable = compile_for_device(c, device);
    if (variant && !uses_variant(executable, variant)) {
        Text used = {.arena = c->arena};
        for (int i = 0; i < executable->step_count; i++)
            text_add(&used, " \"%s\"", executable->steps[i].launch.variant);
        fail(BALUN_INTERNAL, "no launch is \"%s\"; they are%s", variant, text_string(&used));
    }
    const Outcome actual = outcome_on_device(c, device, executable);
    const Outcome expected = outcome_of_interpreter(c);
    expect_same_outcome(c, &actual, &expected);
    return executable;
}

int check_in_one_session(void (*check)(const void *row, Session *session), const void *rows,
                         size_t row_bytes, int count) {
    Session *session = session_create();
    for (int i = 0; i < count; i++)
        check((const char *)rows + (size_t)i * row_bytes, session);
    const int binaries = shared_count(session->routines);
    session_release(session);
    return binaries;
}
