/* A template compiles only behind a generated header. This writes, into the folder that it is
 * given, one file for each variant that holds such a header and includes the template, so that
 * clang-tidy can check the template where it stands. */
#include "builders.h"
#include "cuda_programs.h"

#include "base/integers.h"
#include "cpu/cpu.h"
#include "emit/embedded.h"
#include "ir/attention.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void write_unit(Arena *arena, const char *path, const Source *source) {
    const char *unit =
        formatted(arena, "/* NOLINTBEGIN */\n%s/* NOLINTEND */\n", source_header(arena, source));
    FILE *file = fopen(path, "w");
    const bool written = file && fputs(unit, file) >= 0;
    if (!file || fclose(file) || !written)
        fail(BALUN_INVALID, "cannot write %s", path);
}

static void write_schedule(const Schedule *schedule, const char *folder, const char *suffix) {
    Arena *arena = schedule->plan->arena;
    for (int i = 0; i < schedule->sources.count; i++) {
        const char *variant = first_launch_of(schedule, i)->variant;
        write_unit(arena,
                   formatted(arena, "%s/%016" PRIx64 "%s", folder,
                             hash_bytes(HASH_SEED, variant, strlen(variant)), suffix),
                   schedule->sources.items[i]);
    }
}

static void write_cuda_units(const char *folder) {
    static Arena arena;
    for (const CudaProgram *program = cuda_programs; program->name; program++) {
        const Schedule schedule = schedule_program(&arena, program, true);
        write_schedule(&schedule, folder, ".cpp");
        arena_release(&arena);
    }
}

static Node *input_of(Case *c, Shape shape, Axes order) {
    return strided_input(c, F32, shape, permuted_layout(shape, order));
}

static void add_cpu_work(Case *c) {
    Graph *graph = c->graph;
    Node *x = input_of(c, SHAPE(300, 300), AXES(0, 1));
    add_output(c, ir_unary(graph, OP_MISH, input_of(c, SHAPE(1000), AXES(0))));
    Node *wide = ir_cast(graph, x, F64);
    add_output(c, build_matmul(graph, wide, wide, false));
    Layout frozen = dense_layout(x->shape);
    frozen.frozen = true;
    add_output(c, build_linear(graph, x, strided_input(c, F32, x->shape, frozen), NULL));
    for (int axis = 0; axis < 2; axis++) {
        const Axes order = axis ? AXES(0, 2, 3, 1) : AXES(0, 1, 2, 3);
        Layout filter = permuted_layout(SHAPE(32, 32, 3, 3), order);
        filter.frozen = axis;
        for (int stride = 1; stride <= 2; stride++) {
            Node *y = build_convolution(graph, input_of(c, SHAPE(2, 32, 66, 66), order),
                                        strided_input(c, F32, SHAPE(32, 32, 3, 3), filter),
                                        (WindowOptions){{stride, stride}});
            add_strided_output(c, y, permuted_layout(y->shape, order));
        }
        Node *image = input_of(c, SHAPE(2, 20, 9, 41), order);
        Node *each = build_convolution(graph, image, input_of(c, SHAPE(20, 1, 3, 3), order),
                                       (WindowOptions){{2, 2}, .groups = 20});
        add_strided_output(c, each, permuted_layout(each->shape, order));
        add_output(c, build_pool(graph, REDUCE_MAX, image, 3, 3, (WindowOptions){0}));
        add_output(c, build_convolution(graph, input_of(c, SHAPE(1, 4, 30, 60), order),
                                        input_of(c, SHAPE(2, 4, 3, 3), order), (WindowOptions){0}));
        Node *b = input_of(c, SHAPE(300, 300), AXES(axis, !axis));
        add_output(c, ir_unary(graph, OP_NEG, b));
        add_output(c, build_matmul(graph, input_of(c, SHAPE(3, 300), AXES(0, 1)), b, false));
        add_output(c, build_matmul(graph, x, b, false));
        add_output(c, build_softmax(graph, input_of(c, x->shape, AXES(0, 1)), AXES(axis)));
        Node *heads = input_of(c, SHAPE(2, axis ? 1 : 50, 16), AXES(0, 1, 2));
        const Attention attention = {
            {heads, heads, heads}, 0, ir_param(graph, 0), REDUCE_EXP_SUM, F32};
        add_output(c, ir_result(graph, ir_attention(graph, &attention), 0));
        add_output(c, build_scan(graph, REDUCE_SUM, x, axis, true));
        add_output(
            c, ir_result(graph,
                         build_reduce(graph, axis ? REDUCE_ARGMAX : REDUCE_MOMENTS, x, AXES(axis)),
                         0));
    }
    add_output(c, ir_scatter(graph, REDUCE_SUM, x, random_input(c, I64, x->shape), 1, 40));
    const Shape windows = SHAPE(20, 300, 3, 298);
    Node *slope = ir_spread(graph, input_of(c, SHAPE(20, 298), AXES(0, 1)), windows, AXES(0, 3));
    Node *pixels = ir_view(graph, x, windows, (Affine[]){{0, {0, 1}}, {0, {0, 0, 1, 1}}});
    add_output(c, ir_contract(graph, slope, pixels, 1, false));
    const Cell product = {.states = 1, .gates = 1, {ir_param(graph, 0)}, {ir_param(graph, 1)}};
    Node *state_and_weight[] = {x, strided_input(c, F32, x->shape, frozen)};
    add_output(c,
               ir_result(graph, ir_loop(graph, SHAPE(4, 300, 300), &product, state_and_weight), 0));
    add_output(c, ir_result(graph, build_loop(c, CELL_LSTM, SHAPE(4, 3, 40), false), 0));
}

static void write_cpu_units(const char *folder) {
    Case *c = case_start("every CPU template");
    add_cpu_work(c);
    Backend *cpu = cpu_backend(c->arena);
    const Schedule schedule = *schedule_graph(c->graph, cpu);
    write_schedule(&schedule, folder, ".c");

    for (const EmbeddedFile *file = embedded_files; file->name; file++) {
        bool covered = fnmatch("cpu/kernels/*.c", file->name, 0) != 0;
        for (int i = 0; i < schedule.sources.count; i++)
            covered |= strstr(schedule.sources.items[i]->pattern, file->name) != NULL;
        if (!covered)
            fail(BALUN_INTERNAL, "add_cpu_work has nothing that runs as %s", file->name);
    }
}

static void write_units(void *folder) {
    write_cuda_units(folder);
    write_cpu_units(folder);
}

int main(int argc, char **argv) {
    if (argc == 2 && attempt(write_units, argv[1]) == BALUN_OK)
        return 0;
    fprintf(stderr, "%s\n", argc == 2 ? balun_error_message() : "usage: write_kernel_units FOLDER");
    return 1;
}
