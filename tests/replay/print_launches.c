/* Prints what programs compile to on several machines, one line for each launch, and runs no
 * compiler. Two builds that print the same make the same kernels and launch them alike.
 *
 *     print_launches [--sources FOLDER] [PROGRAM...]
 *
 * With no program it takes those of cuda_programs.c. A line's hash is of the generated header, and
 * so outlasts a change to a template. To compare those, compile the sources in FOLDER. */
#include "cuda_programs.h"

#include "base/integers.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "lower/lower.h"
#include "rewrite/rewrite.h"
#include "runtime/executable.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { KIB = 1024, MIB = 1024 * KIB, ANY_SIZE = 24 };

static const Processor processors[] = {
    {"x86-64-v4+bf16", 8, MIB, 32LL * MIB},
    {"armv8-a", 2, 512LL * KIB, 8LL * MIB},
    {"sm_80", 108, 163LL * KIB},
    {"sm_90a", 132, 227LL * KIB},
};

/* A served model's sizes vary, and all its inputs but the first are frozen. */
typedef enum Mode { PLAIN, CHANNELS_LAST, SERVED, MODES } Mode;
static const char *const mode_names[] = {"plain", "channels-last", "served"};

typedef struct Job {
    Arena arena;
    const char *name, *text, *folder;
    const Processor *processor;
    Mode mode;
} Job;

static balun_layout layout_of(const Job *job, Arena *arena, const Node *node) {
    const int64_t *dim = node->shape.dim;
    if (job->mode != CHANNELS_LAST || node->shape.rank != 4)
        return (balun_layout){NULL, 16};
    const int64_t strides[] = {dim[1] * dim[2] * dim[3], 1, dim[1] * dim[3], dim[1]};
    return (balun_layout){arena_copy(arena, strides, sizeof strides), 16};
}

static Graph *lowered(Job *job, balun_device device) {
    Arena *arena = &job->arena;
    Program program = {.arena = arena};
    program_parse(&program, job->text);
    const balun_binding size = {"n", ANY_SIZE};
    balun_options options = {device, .sizes = &size,
                             .size_count = strstr(job->text, "size n\n") != NULL,
                             .tf32_convolution = true, .sizes_vary = job->mode == SERVED};
    Graph shapes = {.arena = arena};
    lower_program(&program, &options, &shapes);

    balun_layout *inputs = NEW_ARRAY(arena, balun_layout, shapes.inputs.count);
    balun_layout *outputs = NEW_ARRAY(arena, balun_layout, shapes.outputs.count);
    const void **frozen = NEW_ARRAY(arena, const void *, shapes.inputs.count);
    for (int i = 0; i < shapes.inputs.count; i++) {
        inputs[i] = layout_of(job, arena, shapes.inputs.items[i].node);
        frozen[i] = i && job->mode == SERVED ? job : NULL; /* Nothing reads it. */
    }
    for (int i = 0; i < shapes.updates.count; i++)
        frozen[shapes.updates.items[i].input] = NULL;
    for (int i = 0; i < shapes.outputs.count; i++)
        outputs[i] = layout_of(job, arena, shapes.outputs.items[i].node);
    options.inputs = inputs;
    options.outputs = outputs;
    options.frozen = frozen;
    Graph *graph = NEW(arena, Graph);
    graph->arena = arena;
    lower_program(&program, &options, graph);
    return graph;
}

static void print_launch(Job *job, const Plan *plan, const Launch *launch) {
    const char *header = source_header(&job->arena, launch->source);
    const uint64_t hash = hash_bytes(HASH_SEED, header, strlen(header));
    printf("  %016" PRIx64 " %s;", hash, launch->variant);
    for (int i = 0; i < COUNT_OF(launch->geometry); i++)
        printf(" %" PRId64, launch->geometry[i]);
    printf("; %" PRId64 " bands;", launch->turn.repeats ? bands_total(&launch->turn.bands) : 1);
    for (int i = 0; i < launch->operand_count; i++) {
        const Operand *operand = &launch->operands[i];
        printf(" %d[%" PRId64 "/%" PRId64 "]", operand->buffer, operand->offset,
               plan->buffers.items[operand->buffer].bytes);
    }
    printf("\n");
    if (!job->folder)
        return;
    const char *path =
        formatted(&job->arena, "%s/%s.%016" PRIx64, job->folder, job->processor->target, hash);
    FILE *file = fopen(path, "w");
    const bool written = file && fputs(source_text(&job->arena, launch->source), file) >= 0;
    if (!file || fclose(file) || !written)
        fail(BALUN_INVALID, "cannot write %s", path);
}

static void print_job(void *context) {
    Job *job = context;
    const bool on_cuda = !strncmp(job->processor->target, "sm_", 3);
    Backend *backend = (on_cuda ? cuda_backend_without_device : cpu_backend)(&job->arena);
    backend->imitate(backend, job->processor);
    Graph *graph = lowered(job, on_cuda ? BALUN_CUDA : BALUN_CPU);
    rewrite_graph(graph, backend->loop_weight_bytes);
    const Schedule *schedule = schedule_graph(graph, backend);
    for (int i = 0; i < schedule->launches.count; i++)
        print_launch(job, schedule->plan, &schedule->launches.items[i]);
    for (int i = 0; i < graph->notes.count; i++)
        printf("  %s\n", graph->notes.items[i]);
}

/* That a program is refused, and why, is part of what it compiles to. */
static void print_program(const char *name, const char *text, const char *folder) {
    for (int i = 0; i < COUNT_OF(processors) * MODES; i++) {
        Job job = {{0}, name, text, folder, &processors[i / MODES], i % MODES};
        printf("%s, %s, %s\n", name, job.processor->target, mode_names[job.mode]);
        if (attempt(print_job, &job))
            printf("  failed: %s\n", balun_error_message());
        arena_release(&job.arena);
    }
}

static void print_programs(void *arguments) {
    static Arena arena;
    char **paths = arguments;
    const char *folder = paths[0] && !strcmp(paths[0], "--sources") ? paths[1] : NULL;
    paths += folder ? 2 : 0;
    for (const CudaProgram *program = cuda_programs; !*paths && program->name; program++)
        print_program(program->name, program_text(&arena, program), folder);
    for (; *paths; paths++) {
        Text text = {.arena = &arena};
        if (!text_add_file(&text, *paths))
            fail(BALUN_INVALID, "cannot read %s", *paths);
        print_program(*paths, text_string(&text), folder);
    }
}

int main(int argc, char **argv) {
    if (argc && attempt(print_programs, (void *)(argv + 1)) == BALUN_OK)
        return 0;
    fprintf(stderr, "%s\n", balun_error_message());
    return 1;
}
