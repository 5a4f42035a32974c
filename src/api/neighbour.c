#include "api/neighbour.h"

#include "api/handles.h"
#include "lower/lower.h"

/* One step shows what follows a size exactly, and sixteen what follows it in whole vectors. */
static const int64_t distances[] = {1, 16};

typedef struct Neighbour {
    const balun_program *program;
    const balun_options *options;
    const Graph *graph;
    int64_t distance;
} Neighbour;

/* Strides without gaps for `shape`, in the order of `like`'s. */
static balun_layout layout_like(Arena *arena, const Layout *like, const Shape *shape) {
    int64_t *strides = NEW_ARRAY(arena, int64_t, MAX_RANK);
    const int64_t *step = like->strides.step;
    for (int axis = 0; axis < shape->rank; axis++) {
        strides[axis] = step[axis] != 0;
        for (int inner = 0; inner < shape->rank; inner++)
            if (step[inner] &&
                (step[inner] < step[axis] || (step[inner] == step[axis] && inner > axis)))
                strides[axis] *= shape->dim[inner];
    }
    return (balun_layout){strides, like->alignment};
}

static void try_neighbour(void *context) {
    const Neighbour *neighbour = context;
    const Graph *graph = neighbour->graph;
    Arena *arena = graph->arena;
    balun_options options = *neighbour->options;
    balun_binding *sizes =
        arena_copy(arena, options.sizes, (size_t)options.size_count * sizeof *sizes);
    for (int i = 0; i < options.size_count; i++)
        if (__builtin_add_overflow(sizes[i].value, neighbour->distance, &sizes[i].value))
            return;
    options.sizes = sizes;
    options.inputs = options.outputs = NULL;
    Graph shapes = {.arena = arena};
    lower_program(program_of(neighbour->program), &options, &shapes);

    balun_layout *inputs = NEW_ARRAY(arena, balun_layout, graph->inputs.count);
    balun_layout *outputs = NEW_ARRAY(arena, balun_layout, graph->outputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        inputs[i] =
            layout_like(arena, &graph->inputs.items[i].layout, &shapes.inputs.items[i].node->shape);
    for (int i = 0; i < graph->outputs.count; i++)
        outputs[i] = layout_like(arena, &graph->outputs.items[i].layout,
                                 &shapes.outputs.items[i].node->shape);
    options.inputs = inputs;
    options.outputs = outputs;
    pass_on(balun_expect(neighbour->program, &options));
}

static bool serves(Neighbour *neighbour) {
    return !pass_on_if_fatal(attempt(try_neighbour, neighbour));
}

/* A program may refuse larger sizes, or any others. That costs only a later compile. */
void expect_neighbour(const balun_program *program, const balun_options *options,
                      const Graph *graph) {
    for (int i = 0; i < COUNT_OF(distances); i++)
        if (!serves(&(Neighbour){program, options, graph, distances[i]}))
            serves(&(Neighbour){program, options, graph, -distances[i]});
}
