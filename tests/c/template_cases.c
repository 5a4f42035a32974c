#include "template_cases.h"

#include "builders.h"

#include <string.h>

static Arena seen_arena;
static Text seen = {.arena = &seen_arena};

const Executable *check_case(Case *c, const Device *device) {
    const Executable *executable = check_on_device(c, device, NULL);
    for (int i = 0; i < executable->step_count; i++) {
        const char *variant = formatted(c->arena, "[%s]", executable->steps[i].launch.variant);
        if (!strstr(text_string(&seen), variant))
            text_add(&seen, "%s", variant);
    }
    return executable;
}

void expect_variants(const char *const *names) {
    const char *const variants = text_string(&seen);
    seen = (Text){.arena = &seen_arena};
    for (; *names; names++)
        if (!strstr(variants, formatted(&seen_arena, "[%s]", *names)))
            fail(BALUN_INTERNAL, "no case ran as \"%s\", only as %s", *names, variants);
}

Node *input_in_order(Case *c, DType dtype, Shape shape, Axes order) {
    return strided_input(c, dtype, shape, permuted_layout(shape, order));
}

Node *spaced_input(Case *c, DType dtype, Shape shape, int64_t spacing) {
    Layout layout = {row_major(&shape), dtype_size(dtype)};
    for (int axis = 0; axis < shape.rank; axis++)
        layout.strides.step[axis] *= spacing;
    return strided_input(c, dtype, shape, layout);
}

Node *flipped(Case *c, Node *x, int axis) {
    return ir_slice(c->graph, x, axis, x->shape.dim[axis] - 1, x->shape.dim[axis], -1);
}

void add_results(Case *c, Node *node) {
    for (int i = 0; i < node_results(node); i++)
        add_output(c, build_result(c->graph, node, i));
}
