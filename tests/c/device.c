/* Runs a case through a back end. */
#include "cpu/cpu.h"
#include "harness.h"

#include <string.h>

Backend *cpu_with_tiny_caches(Arena *arena) {
    Backend *backend = cpu_backend(arena);
    backend->judge.caches = (Caches){.cores = 3, .core_bytes = 512, .shared_bytes = 8192};
    return backend;
}

Executable *compile_for_device(Case *c, const Device *device) {
    graph_verify(c->graph);
    Backend *backend = device->backend(c->arena);
    return executable_create(c->arena, schedule_graph(c->graph, backend), backend, NULL, NULL);
}

/* The device's copy of an aligned block of host memory. */
static char *uploaded(Case *c, const Device *device, char *block, size_t bytes) {
    if (!device->allocate)
        return block;
    char *copy = device->allocate(c->arena, bytes);
    device->upload(copy, block, bytes);
    return copy;
}

Outcome outcome_on_device(Case *c, const Device *device, const Executable *executable) {
    const Outcome outcome = outcome_before_run(c);
    void **pointers = NEW_ARRAY(c->arena, void *, outcome.count);
    char **blocks = NEW_ARRAY(c->arena, char *, outcome.count);
    for (int i = 0; i < outcome.count; i++) {
        const Tensor *tensor = &outcome.tensors[i];
        blocks[i] = uploaded(c, device, tensor->block, tensor->block_bytes);
        pointers[i] = blocks[i] + (tensor->data - tensor->block);
    }
    const size_t bytes = (size_t)(MARGIN_BYTES + executable->workspace_bytes + MARGIN_BYTES);
    char *workspace = arena_alloc(c->arena, 1, bytes + TEMPORARY_ALIGNMENT);
    workspace += -(uintptr_t)workspace % TEMPORARY_ALIGNMENT;
    memset(workspace, POISON, bytes);
    char *device_workspace = uploaded(c, device, workspace, bytes);

    executable_run(executable, 0, executable->step_count, pointers + executable->output_count,
                   pointers, device_workspace + MARGIN_BYTES, NULL);

    if (device->allocate) {
        for (int i = 0; i < outcome.count; i++)
            device->download(outcome.tensors[i].block, blocks[i], outcome.tensors[i].block_bytes);
        device->download(workspace, device_workspace, bytes);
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
