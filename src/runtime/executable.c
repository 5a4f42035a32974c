#include "runtime/executable.h"

#include "runtime/cache.h"
#include "runtime/summary.h"
#include "runtime/workspace.h"

#include <string.h>

/* A call keeps one pointer for each buffer on its stack. */
enum { MOST_BUFFERS = 32768 };

static const char *copy_string(Arena *arena, const char *string) {
    return arena_copy(arena, string, strlen(string) + 1);
}

/* Compiles and loads each distinct source once, and copies the launches into `arena`. */
static void load_steps(Arena *arena, Executable *executable, const Schedule *schedule) {
    Arena *passing = schedule->plan->arena;
    Backend *backend = executable->backend;
    const int count = schedule->sources.count;
    Binary *binaries = NEW_ARRAY(passing, Binary, count);
    for (int i = 0; i < count; i++)
        binaries[i].source = schedule->sources.items[i].text;
    if (count)
        cache_provide(passing, backend, binaries, count);

    Step *steps = NEW_ARRAY(arena, Step, schedule->launches.count);
    const Step **first_use = NEW_ARRAY(passing, const Step *, count);
    for (int i = 0; i < schedule->launches.count; i++) {
        Launch *launch = &steps[i].launch;
        *launch = schedule->launches.items[i];
        int which = 0;
        while (binaries[which].source != launch->source)
            which++;
        launch->variant = copy_string(arena, launch->variant);
        launch->operands =
            arena_copy(arena, launch->operands, (size_t)launch->operand_count * sizeof(Operand));
        if (first_use[which]) {
            launch->source = first_use[which]->launch.source;
            steps[i].function = first_use[which]->function;
            continue;
        }
        first_use[which] = &steps[i];
        launch->source = copy_string(arena, launch->source);
        steps[i].function = backend->load(backend, arena, launch, binaries[which].path);
        ++*(binaries[which].compiled ? &executable->binaries_compiled
                                     : &executable->binaries_cached);
    }
    executable->steps = steps;
    executable->step_count = schedule->launches.count;
}

Executable *executable_create(Arena *arena, Graph *graph, Backend *backend) {
    Plan *plan = plan_graph(graph, backend->judge);
    KernelSummary *summaries = summarise_kernels(arena, plan);
    Schedule schedule = {.plan = plan};
    for (int kernel = 0; kernel < plan->kernels.count; kernel++) {
        const int first = schedule.launches.count;
        backend->schedule(backend, &schedule, plan->kernels.items[kernel]);
        summaries[kernel].first_step = first;
        summaries[kernel].step_count = schedule.launches.count - first;
        for (int i = first; i < schedule.launches.count; i++)
            schedule.launches.items[i].kernel = kernel;
    }
    if (plan->buffers.count > MOST_BUFFERS)
        fail(BALUN_UNSUPPORTED, "the graph needs %d tensors in memory, and the limit is %d",
             plan->buffers.count, MOST_BUFFERS);

    Executable *executable = NEW(arena, Executable);
    int64_t *offsets = NEW_ARRAY(arena, int64_t, plan->buffers.count);
    const int first_temporary = graph->inputs.count + graph->outputs.count + graph->checks.count;
    *executable = (Executable){
        .backend = backend,
        .input_count = graph->inputs.count,
        .output_count = graph->outputs.count,
        .check_count = graph->checks.count,
        .check_messages = NEW_ARRAY(arena, const char *, graph->checks.count),
        .buffer_count = plan->buffers.count,
        .workspace_bytes = lay_out_workspace(&schedule, first_temporary, offsets),
        .workspace_offset = offsets,
        .kernels = summaries,
        .kernel_count = plan->kernels.count,
    };
    for (int i = 0; i < graph->checks.count; i++)
        executable->check_messages[i] = copy_string(arena, graph->checks.items[i].message);
    load_steps(arena, executable, &schedule);
    return executable;
}

void executable_run(const Executable *executable, int first, int count, void *const *inputs,
                    void *const *outputs, void *workspace, void *stream) {
    char *buffers[executable->buffer_count + 1], alarms[executable->check_count + 1];
    memset(alarms, 0, sizeof alarms);
    int buffer = 0;
    for (int i = 0; i < executable->input_count; i++)
        buffers[buffer++] = inputs[i];
    for (int i = 0; i < executable->output_count; i++)
        buffers[buffer++] = outputs[i];
    for (int i = 0; i < executable->check_count; i++)
        buffers[buffer++] = &alarms[i];
    for (; buffer < executable->buffer_count; buffer++)
        buffers[buffer] = (char *)workspace + executable->workspace_offset[buffer];

    Backend *backend = executable->backend;
    if (!executable->check_count || !backend->synchronous) {
        backend->run(backend, executable->steps + first, count, buffers, stream);
        return;
    }
    for (int step = first; step < first + count; step++) {
        backend->run(backend, &executable->steps[step], 1, buffers, stream);
        const char *raised = memchr(alarms, true, (size_t)executable->check_count);
        if (raised)
            fail(BALUN_OUT_OF_RANGE, "%s", executable->check_messages[raised - alarms]);
    }
}
