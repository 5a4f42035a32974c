/* Takes program text through every stage before the C compiler or NVRTC.
 *
 * A first line such as "#3104" has a digit each for the processor, the value of the named sizes,
 * the inputs' layout and the switches. */
#include "api/handles.h"
#include "fuzz.h"
#include "model/kernels.h"
#include "runtime/summary.h"
#include "runtime/workspace.h"

#include <string.h>

enum { PROCESSOR, SIZES, LAYOUT, SWITCHES, CHOICES };

static const Processor processors[10] = {
    {"x86-64-v4", 2, 1 << 20, 16 << 20},
    {"sm_90a", 132, 227 << 10},
    {"x86-64-v3", 64, 1 << 19, 1 << 28},
    {"sm_86", 72, 99 << 10},
    {"armv8-a", 3, 1 << 18, 1 << 20},
    {"x86-64-v4+bf16", 1, 1 << 20, 1 << 20},
    /* The extremes that a saved model may name. */
    {"x86-64", MOST_CORES, 64 << 10, 0},
    {"x86-64-v3", 1, INT32_MAX, 1LL << 40},
    {"sm_80", 1, 99 << 10},
    {"sm_90a", MOST_CORES, 227 << 10},
};

static const int64_t size_values[10] = {5, 0, 1, 2, 16, 77, 4096, 1 << 20, INT32_MAX, 1LL << 39};

/* balun_expect stops at the schedule. A compile goes on to these, once it has its binaries. */
Schedule *__real_schedule_graph(Graph *graph, Backend *backend);
Schedule *__wrap_schedule_graph(Graph *graph, Backend *backend) {
    Schedule *schedule = __real_schedule_graph(graph, backend);
    Plan *plan = schedule->plan;
    lay_out_workspace(schedule, plan_first_temporary(plan),
                      NEW_ARRAY(plan->arena, int64_t, plan->buffers.count));
    summarise_kernels(plan->arena, plan);
    return schedule;
}

static void free_program(void *program) {
    balun_program_free(program);
}

static void free_executable(void *executable) {
    balun_executable_free(executable);
}

static void check_printing(Arena *arena, balun_program *program) {
    const char *first, *second;
    balun_program *again = NULL;
    require(!balun_program_print(program, &first) && !balun_program_parse(first, &again),
            "A printed program does not parse");
    arena_defer(arena, free_program, again);
    require(!balun_program_print(again, &second), "A parsed program does not print");
}

/* Row-major, channels-last, reversed, with gaps, or with the first axis broadcast. */
static balun_layout chosen_layout(Arena *arena, const balun_type *type, int choice) {
    int64_t *strides = NEW_ARRAY(arena, int64_t, BALUN_MAX_RANK), step = choice == 3 ? 2 : 1;
    for (int place = type->rank - 1; place >= 0; place--) {
        const int rotated = !place ? 0 : place == type->rank - 1 ? 1 : place + 1;
        const int axis = choice == 1 ? rotated : choice == 2 ? type->rank - 1 - place : place;
        strides[axis] = choice == 4 && !axis ? 0 : step;
        step *= type->sizes[axis] ? type->sizes[axis] : 1;
    }
    return (balun_layout){strides, choice % 2 ? 0 : 16};
}

static void plan_program(Arena *arena, const balun_program *program, const int *choice) {
    LIST(balun_binding) sizes = {0};
    const Term *terms = program->program.terms.items;
    for (int i = 0; i < program->program.terms.count; i++)
        if (terms[i].kind == TERM_SIZE)
            PUSH(arena, sizes, (balun_binding){terms[i].name, size_values[choice[SIZES]]});
    balun_options options = {BALUN_REFERENCE, 0, sizes.items, sizes.count, .report_sources = true};
    balun_executable *reference;
    if (!accepted(balun_compile(program, &options, &reference)))
        return;
    arena_defer(arena, free_executable, reference);

    const balun_description *description = balun_describe(reference);
    balun_layout *layouts = NEW_ARRAY(arena, balun_layout, description->input_count);
    const void **frozen = NEW_ARRAY(arena, const void *, description->input_count);
    for (int i = 0; i < description->input_count; i++) {
        layouts[i] = chosen_layout(arena, &description->inputs[i], choice[LAYOUT] % 5);
        frozen[i] = i && choice[SWITCHES] & 1 ? program : NULL;
    }
    options.session = session_in(arena);
    options.session->imitated = &processors[choice[PROCESSOR]];
    options.device = strncmp(options.session->imitated->target, "sm_", 3) ? BALUN_CPU : BALUN_CUDA;
    options.inputs = layouts;
    options.frozen = frozen;
    options.sizes_vary = choice[SWITCHES] & 2;
    options.tf32_matmul = options.tf32_convolution = choice[SWITCHES] & 4;
    accepted(balun_expect(program, &options));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Arena arena = {0};
    Text text = {.arena = &arena};
    text_add_bytes(&text, data, size);
    int choice[CHOICES] = {0};
    for (int i = 0; size > CHOICES && *data == '#' && i < CHOICES; i++)
        choice[i] = (uint8_t)(data[1 + i] - '0') % 10;
    balun_program *program;
    if (accepted(balun_program_parse(text.chars, &program))) {
        arena_defer(&arena, free_program, program);
        check_printing(&arena, program);
        plan_program(&arena, program, choice);
    }
    arena_release(&arena);
    return 0;
}
