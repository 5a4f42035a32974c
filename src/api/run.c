/* Checks a caller's buffers, and runs an executable on them. */
#include "api/handles.h"
#include "api/overlap.h"
#include "cpu/threads.h"
#include "ir/inspect.h"

typedef struct Run {
    const balun_executable *executable;
    const balun_buffers *buffers;
    const int *kernel; /* Null for all of them. */
    Arena arena;
} Run;

static Span checked_span(const char *role, int index, const void *pointer, const balun_type *type,
                         const Argument *argument) {
    if (type->bytes && !pointer)
        fail(BALUN_INVALID, "%s %d is null", role, index);
    if (type->bytes && (uintptr_t)pointer & (uintptr_t)(argument->alignment - 1))
        fail(BALUN_INVALID, "%s %d is not aligned to the %d bytes that it was compiled for", role,
             index, argument->alignment);
    return (Span){(uintptr_t)pointer, (uintptr_t)type->bytes, argument->written};
}

static void check_buffers(Run *run) {
    const balun_description *wanted = &run->executable->description;
    const balun_buffers *given = run->buffers;
    const int inputs = wanted->input_count, outputs = wanted->output_count;
    if (given->input_count != inputs || given->output_count != outputs)
        fail(BALUN_INVALID, "the program has %d inputs and %d outputs, but is given %d and %d",
             inputs, outputs, given->input_count, given->output_count);
    if ((inputs && !given->inputs) || (outputs && !given->outputs))
        fail(BALUN_INVALID, "the array of inputs or of outputs is null");
    if (wanted->workspace_bytes > (given->workspace ? given->workspace_bytes : 0))
        fail(BALUN_INVALID, "the workspace is null or too small: it needs %zu bytes",
             wanted->workspace_bytes);

    Span few[32];
    const int count = inputs + outputs + 1;
    Span *spans = count <= COUNT_OF(few) ? few : NEW_ARRAY(&run->arena, Span, count);
    const Argument *arguments = run->executable->arguments;
    for (int i = 0; i < inputs; i++)
        spans[i] = checked_span("input", i, given->inputs[i], &wanted->inputs[i], &arguments[i]);
    for (int i = 0; i < outputs; i++)
        spans[inputs + i] = checked_span("output", i, given->outputs[i], &wanted->outputs[i],
                                         &arguments[inputs + i]);
    spans[count - 1] = (Span){(uintptr_t)given->workspace, wanted->workspace_bytes, true};
    if (spans_conflict(spans, count))
        fail(BALUN_INVALID, "an output, an updated input or the workspace overlaps another buffer: "
                            "give each its own memory");
}

static void execute(void *context) {
    Run *run = context;
    if (!run->executable || !run->buffers)
        fail(BALUN_INVALID, "the executable or its buffers are null");
    const int kernels = run->executable->description.kernel_count;
    if (run->kernel && (*run->kernel < 0 || *run->kernel >= kernels))
        fail(BALUN_INVALID, "there is no kernel %d among the executable's %d", *run->kernel,
             kernels);
    check_buffers(run);

    const balun_buffers *buffers = run->buffers;
    const Executable *compiled = run->executable->compiled;
    if (!compiled) {
        Graph graph = *run->executable->reference;
        graph.arena = &run->arena; /* The interpreter's scratch must be this call's own. */
        graph_interpret(&graph, buffers->inputs, buffers->outputs);
        return;
    }
    const int first = run->kernel ? compiled->kernels[*run->kernel].first_step : 0;
    const int count =
        run->kernel ? compiled->kernels[*run->kernel].step_count : compiled->step_count;
    char *workspace = buffers->workspace;
    if (compiled->workspace_bytes)
        workspace += -(uintptr_t)workspace % TEMPORARY_ALIGNMENT;
    executable_run(&run->arena, compiled, first, count, buffers->inputs, buffers->outputs,
                   workspace, buffers->stream);
}

static balun_status executed(Run run) {
    const balun_status status = attempt(execute, &run);
    arena_release(&run.arena);
    return status;
}

balun_status balun_run(const balun_executable *executable, const balun_buffers *buffers) {
    return executed((Run){executable, buffers});
}

balun_status balun_run_kernel(const balun_executable *executable, int kernel,
                              const balun_buffers *buffers) {
    return executed((Run){executable, buffers, &kernel});
}

static void set_threads(void *context) {
    const int count = *(int *)context;
    if (count < 0 || count > MOST_THREADS)
        fail(BALUN_INVALID, "the number of threads must be from 0 to %d, not %d", MOST_THREADS,
             count);
    threads_set_count(count);
}

balun_status balun_set_threads(int count) {
    return attempt(set_threads, &count);
}
