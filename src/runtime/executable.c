#include "runtime/executable.h"

#include "runtime/frozen.h"
#include "runtime/repeat.h"
#include "runtime/summary.h"
#include "runtime/workspace.h"

#include <string.h>

/* Placing them takes time with the square of their number. */
enum { MOST_BUFFERS = 1 << 17 };

/* A call has a pointer for each buffer, and keeps no more than this many on its stack. */
enum { FEW_BUFFERS = 4096 };

static const char *copy_string(Arena *arena, const char *string) {
    return arena_copy(arena, string, strlen(string) + 1);
}

Schedule *schedule_graph(Graph *graph, Backend *backend) {
    Plan *plan = plan_graph(graph, backend->judge);
    Schedule *schedule = NEW(plan->arena, Schedule);
    schedule->plan = plan;
    for (int kernel = 0; kernel < plan->kernels.count; kernel++) {
        const int first = schedule->launches.count;
        backend->schedule(backend, schedule, plan->kernels.items[kernel]);
        for (int i = first; i < schedule->launches.count; i++)
            schedule->launches.items[i].kernel = kernel;
    }
    repeat_launches(schedule);
    if (plan->buffers.count > MOST_BUFFERS)
        fail(BALUN_UNSUPPORTED, "the graph needs %d tensors in memory, and the limit is %d",
             plan->buffers.count, MOST_BUFFERS);
    return schedule;
}

typedef struct Loading {
    Arena *arena;
    Executable *executable;
    Session *session;
    Schedule *schedule;
    const void *const *frozen;
} Loading;

/* Finds a routine for each distinct source, and copies the launches into the arena. */
static Step *load_steps(const Loading *loading) {
    const Schedule *schedule = loading->schedule;
    Arena *arena = loading->arena, *passing = schedule->plan->arena;
    Executable *executable = loading->executable;
    Backend *backend = executable->backend;
    const int count = schedule->sources.count;
    Routine **routines = session_match(loading->session, schedule);
    const Provision provision = routines_build(passing, backend, routines, count);
    executable->binaries_compiled = provision.compiled;
    executable->binaries_cached = count - provision.compiled;
    executable->cache_problem = provision.problem ? copy_string(arena, provision.problem) : NULL;

    Step *steps = NEW_ARRAY(arena, Step, schedule->launches.count);
    const int64_t **sizes = NEW_ARRAY(passing, const int64_t *, count);
    for (int i = 0; i < schedule->launches.count; i++) {
        Launch *launch = &steps[i].launch;
        *launch = schedule->launches.items[i];
        const int which = launch->source_number;
        Routine *routine = routines[which];
        if (!sizes[which]) {
            int64_t *values = NEW_ARRAY(arena, int64_t, routine->source.slot_count);
            REQUIRE(!source_misfits(&routine->source, launch->source, values));
            sizes[which] = values;
            shared_use(&routine->shared, arena);
        }
        launch->source = &routine->source;
        launch->sizes = sizes[which];
        launch->variant = copy_string(arena, launch->variant);
        launch->operands =
            arena_copy(arena, launch->operands, (size_t)launch->operand_count * sizeof(Operand));
        if (!routine->function)
            routine->function =
                backend->load(backend, &routine->shared.arena, launch, routine->binary);
        steps[i].function = routine->function;
    }
    return steps;
}

/* Leaves in the executable and in the schedule only the launches that each call has to run. */
static void load(void *context) {
    const Loading *loading = context;
    Executable *executable = loading->executable;
    Schedule *schedule = loading->schedule;
    Step *steps = load_steps(loading);
    const Prepared prepared = prepare_frozen(loading->session, loading->arena, executable->backend,
                                             schedule, steps, loading->frozen);
    int count = 0;
    for (int i = 0; i < schedule->launches.count; i++) {
        if (prepared.done[i])
            continue;
        schedule->launches.items[count] = schedule->launches.items[i];
        steps[count++] = steps[i];
    }
    for (int buffer = 0; buffer < schedule->plan->buffers.count; buffer++)
        if (prepared.kept[buffer])
            schedule->plan->buffers.items[buffer].bytes = 0;
    executable->steps = steps;
    executable->step_count = schedule->launches.count = count;
    executable->kept = prepared.kept;
}

/* Those of the kernels that have a step left. */
static void add_summaries(Arena *arena, Executable *executable, Plan *plan) {
    const KernelSummary *all = summarise_kernels(arena, plan);
    KernelSummary *summaries = NEW_ARRAY(arena, KernelSummary, plan->kernels.count);
    int count = 0;
    for (int i = 0; i < executable->step_count; i++) {
        const int kernel = executable->steps[i].launch.kernel;
        if (!i || kernel != executable->steps[i - 1].launch.kernel) {
            summaries[count] = all[kernel];
            summaries[count++].first_step = i;
        }
        summaries[count - 1].step_count++;
    }
    executable->kernels = summaries;
    executable->kernel_count = count;
}

Executable *executable_create(Arena *arena, Schedule *schedule, Backend *backend, Session *session,
                              const void *const *frozen) {
    Plan *plan = schedule->plan;
    const Graph *graph = plan->graph;
    Executable *executable = NEW(arena, Executable);
    *executable = (Executable){
        .backend = backend,
        .input_count = graph->inputs.count,
        .output_count = graph->outputs.count,
        .check_count = graph->checks.count,
        .check_messages = NEW_ARRAY(arena, const char *, graph->checks.count),
        .buffer_count = plan->buffers.count,
    };
    for (int i = 0; i < graph->checks.count; i++)
        executable->check_messages[i] = copy_string(arena, graph->checks.items[i].message);
    if (!session)
        session = session_in(arena);
    session_enter(session, arena, backend, load,
                  &(Loading){arena, executable, session, schedule, frozen});

    int64_t *offsets = NEW_ARRAY(arena, int64_t, plan->buffers.count);
    executable->workspace_bytes = lay_out_workspace(schedule, plan_first_temporary(plan), offsets);
    executable->workspace_offset = offsets;
    add_summaries(arena, executable, plan);
    return executable;
}

static bool may_raise_alarm(const Executable *executable, const Step *step) {
    const int first_alarm = executable->input_count + executable->output_count;
    for (int i = 0; i < step->launch.operand_count; i++) {
        const int check = step->launch.operands[i].buffer - first_alarm;
        if (check >= 0 && check < executable->check_count)
            return true;
    }
    return false;
}

void executable_run(Arena *arena, const Executable *executable, int first, int count,
                    void *const *inputs, void *const *outputs, void *workspace, void *stream) {
    const size_t words =
        (size_t)executable->buffer_count + (size_t)executable->check_count / sizeof(char *) + 1;
    char *few[words <= FEW_BUFFERS ? words : 1];
    char **buffers = words <= FEW_BUFFERS ? few : NEW_ARRAY(arena, char *, words);
    char *alarms =
        memset((void *)(buffers + executable->buffer_count), 0, (size_t)executable->check_count);
    int buffer = 0;
    for (int i = 0; i < executable->input_count; i++)
        buffers[buffer++] = inputs[i];
    for (int i = 0; i < executable->output_count; i++)
        buffers[buffer++] = outputs[i];
    for (int i = 0; i < executable->check_count; i++)
        buffers[buffer++] = &alarms[i];
    for (; buffer < executable->buffer_count; buffer++)
        buffers[buffer] = executable->kept[buffer]
                              ? executable->kept[buffer]
                              : (char *)workspace + executable->workspace_offset[buffer];

    Backend *backend = executable->backend;
    if (!executable->check_count || !backend->synchronous) {
        backend->run(backend, executable->steps + first, count, buffers, stream);
        return;
    }
    for (int step = first, start = first; step < first + count; step++) {
        if (step + 1 < first + count && !may_raise_alarm(executable, &executable->steps[step]))
            continue;
        backend->run(backend, &executable->steps[start], step + 1 - start, buffers, stream);
        start = step + 1;
        const char *raised = memchr(alarms, true, (size_t)executable->check_count);
        if (raised)
            fail(BALUN_OUT_OF_RANGE, "%s", executable->check_messages[raised - alarms]);
    }
}
