/* The way through the compiler: lower, verify, rewrite, then plan, emit and load. */
#include "api/handles.h"
#include "api/neighbour.h"
#include "base/interrupt.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "ir/inspect.h"
#include "lower/lower.h"
#include "rewrite/rewrite.h"

#include <stdlib.h>
#include <string.h>

_Static_assert((int)BALUN_MAX_RANK == (int)MAX_RANK, "a balun_type holds any shape");

typedef struct Compilation {
    const balun_program *handle;
    balun_options options;
    Arena arena; /* For what the executable does not keep. */
    balun_type *inferred;
    balun_executable **result;
    const Schedule *schedule;
} Compilation;

static Graph *lowered(const Compilation *compilation, Arena *arena) {
    const Program *program = program_of(compilation->handle);
    const balun_device device = compilation->options.device;
    if (device != BALUN_CPU && device != BALUN_CUDA && device != BALUN_REFERENCE)
        fail(BALUN_INVALID, "the device %d is not BALUN_CPU, BALUN_CUDA or BALUN_REFERENCE",
             device);
    Graph *graph = NEW(arena, Graph);
    graph->arena = arena;
    lower_program(program, &compilation->options, graph);
    return graph;
}

static balun_type type_of(const Node *node, const Layout *layout) {
    balun_type type = {dtype_name(node->dtype), node->shape.rank};
    memcpy(type.sizes, node->shape.dim, (size_t)type.rank * sizeof type.sizes[0]);
    if (node_elements(node))
        type.bytes =
            (affine_range(&layout->strides, &node->shape).high + 1) * dtype_size(node->dtype);
    return type;
}

static void infer(void *context) {
    Compilation *compilation = context;
    const Graph *graph = lowered(compilation, &compilation->arena);
    for (int i = 0; compilation->inferred && i < graph->outputs.count; i++)
        compilation->inferred[i] =
            type_of(graph->outputs.items[i].node, &graph->outputs.items[i].layout);
}

balun_status balun_infer(const balun_program *program, const balun_options *options,
                         balun_type *outputs) {
    Compilation compilation = {program, options ? *options : (balun_options){0},
                               .inferred = outputs};
    const balun_status status = attempt(infer, &compilation);
    arena_release(&compilation.arena);
    return status;
}

static void describe_arguments(balun_executable *executable, const Graph *graph,
                               const balun_options *options) {
    const int inputs = graph->inputs.count, outputs = graph->outputs.count;
    balun_type *types = NEW_ARRAY(&executable->arena, balun_type, inputs + outputs);
    Argument *arguments = NEW_ARRAY(&executable->arena, Argument, inputs + outputs);
    for (int i = 0; i < inputs; i++) {
        const Input *input = &graph->inputs.items[i];
        types[i] = type_of(input->node, &input->layout);
        /* CPU kernels read from any address, and weights mapped from a file may lie at any. */
        const bool promised = options->inputs && options->inputs[i].alignment;
        const bool anywhere = options->device == BALUN_CPU && !promised;
        arguments[i] = (Argument){anywhere ? 1 : input->layout.alignment, false};
    }
    for (int i = 0; i < outputs; i++) {
        const Output *output = &graph->outputs.items[i];
        types[inputs + i] = type_of(output->node, &output->layout);
        arguments[inputs + i] = (Argument){output->layout.alignment, true};
    }
    for (int i = 0; i < graph->updates.count; i++)
        arguments[graph->updates.items[i].input].written = true;
    executable->arguments = arguments;
    executable->description = (balun_description){inputs, outputs, 0, types, types + inputs};
}

Backend *backend_for(Arena *arena, const balun_options *options, bool runs) {
    const Processor *imitated = options->session ? options->session->imitated : NULL;
    Backend *backend = options->device != BALUN_CUDA ? cpu_backend(arena)
                       : imitated && !runs           ? cuda_backend_without_device(arena)
                                                     : cuda_backend(arena, options->device_index);
    if (imitated)
        backend->imitate(backend, imitated);
    return backend;
}

/* Returns the back end that the graph has been rewritten for. */
static Backend *rewritten(Arena *arena, Graph *graph, const balun_options *options, bool runs) {
    Backend *backend = backend_for(arena, options, runs);
    rewrite_graph(graph, backend->loop_weight_bytes);
    graph_verify(graph);
    return backend;
}

static void generate_code(balun_executable *executable, Graph *graph,
                          const Compilation *compilation) {
    const balun_options *options = &compilation->options;
    Arena *arena = &executable->arena;
    Backend *backend = rewritten(arena, graph, options, true);
    Schedule *schedule = schedule_graph(graph, backend);
    if (options->session && options->sizes_vary && !session_knows(options->session, schedule))
        expect_neighbour(compilation->handle, options, graph);
    const Executable *compiled = executable->compiled =
        executable_create(arena, schedule, backend, options->session, options->frozen);
    executable->description.kernel_count = compiled->kernel_count;
    /* With room to align it. */
    if (compiled->workspace_bytes)
        executable->description.workspace_bytes =
            (size_t)compiled->workspace_bytes + TEMPORARY_ALIGNMENT;
}

static void compile(void *context) {
    Compilation *compilation = context;
    const balun_options *options = &compilation->options;
    const double start = seconds_now();
    if (!compilation->result)
        fail(BALUN_INVALID, "the place for the executable is null");
    balun_executable *executable = *compilation->result = calloc(1, sizeof *executable);
    if (!executable)
        fail(BALUN_NO_MEMORY, "out of memory");

    const bool interpreted = options->device == BALUN_REFERENCE;
    Graph *graph = lowered(compilation, interpreted ? &executable->arena : &compilation->arena);
    graph_verify(graph);
    describe_arguments(executable, graph, options);
    if (interpreted)
        executable->reference = graph;
    else
        generate_code(executable, graph, compilation);
    const char *report = report_json(&compilation->arena, program_of(compilation->handle), options,
                                     graph, executable->compiled, seconds_now() - start);
    executable->description.report = arena_copy(&executable->arena, report, strlen(report) + 1);
}

balun_status balun_compile(const balun_program *program, const balun_options *options,
                           balun_executable **executable) {
    Compilation compilation = {program, options ? *options : (balun_options){0},
                               .result = executable};
    const balun_status status = attempt(compile, &compilation);
    arena_release(&compilation.arena);
    if (status && executable) {
        balun_executable_free(*executable);
        *executable = NULL;
    }
    return status;
}

static void match_routines(void *context) {
    const Compilation *compilation = context;
    session_match(compilation->options.session, compilation->schedule);
}

static void expect(void *context) {
    Compilation *compilation = context;
    const balun_options *options = &compilation->options;
    if (!options->session || options->device == BALUN_REFERENCE)
        fail(BALUN_INVALID, "balun_expect needs a session, and a device with kernels");
    Graph *graph = lowered(compilation, &compilation->arena);
    Backend *backend = rewritten(&compilation->arena, graph, options, false);
    compilation->schedule = schedule_graph(graph, backend);
    session_enter(options->session, &compilation->arena, backend, match_routines, compilation);
}

balun_status balun_expect(const balun_program *program, const balun_options *options) {
    Compilation compilation = {program, options ? *options : (balun_options){0}};
    const balun_status status = attempt(expect, &compilation);
    arena_release(&compilation.arena);
    return status;
}

static void create_session(void *place) {
    if (!place)
        fail(BALUN_INVALID, "the place for the session is null");
    *(Session **)place = NULL;
    *(Session **)place = session_create();
}

balun_status balun_session_create(balun_session **session) {
    return attempt(create_session, (void *)session);
}

void balun_session_free(balun_session *session) {
    session_release(session);
}

void balun_executable_free(balun_executable *executable) {
    if (executable)
        arena_release(&executable->arena);
    free(executable);
}

const balun_description *balun_describe(const balun_executable *executable) {
    return executable ? &executable->description : NULL;
}
