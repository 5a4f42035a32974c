/* An image that comes from a channels-last input stays so between contractions that mix its
 * channels. Other kernels, a depthwise convolution for one, do better on planes.
 *
 * Inherited strides only rank a node's axes. They are no layout: they may overlap or leave gaps. */
#include "plan/layout.h"

#include "base/integers.h"
#include "ir/view.h"

static Affine through_reshape(const Node *reshape, const Affine *arg) {
    Affine strides = {0};
    Axes from, to;
    int from_axis = 0, to_axis = 0;
    while (next_reshape_run(&reshape->args[0]->shape, &from_axis, &from, &reshape->shape, &to_axis,
                            &to))
        for (int i = 0; i < to.count; i++)
            strides.step[to.axis[i]] = arg->step[from.axis[from.count - 1]];
    return strides;
}

static Affine through_node(const Node *node, const Affine *arg) {
    if (node->kind == NODE_VIEW)
        return affine_compose(arg, node->args[0]->shape.rank, node->view);
    Affine strides = node->kind == NODE_RESHAPE ? through_reshape(node, arg) : *arg;
    /* The channels that a contraction makes take the place of those that it sums. */
    for (int axis = 0; node->kind == NODE_CONTRACT && axis < node->shape.rank - 1; axis++)
        strides.step[axis] = strides.step[axis] ? strides.step[axis] : 1;
    return strides;
}

/* By node id, from an input that is not row-major; otherwise NULL. */
static const Affine **inherited_strides(const Graph *graph, const bool *live, int count) {
    const Affine **strides = NEW_ARRAY(graph->arena, const Affine *, count);
    for (int i = 0; i < graph->inputs.count; i++) {
        const Input *input = &graph->inputs.items[i];
        const int rank = input->node->shape.rank;
        if (rank && input->layout.strides.step[rank - 1] != 1)
            strides[input->node->id] = &input->layout.strides;
    }
    for (int id = 0; id < count; id++) {
        const Node *node = graph->nodes.items[id];
        const int last = node->shape.rank - 1;
        for (int i = 0; live[id] && last >= 0 && i < node->arg_count && !strides[id]; i++) {
            if (!strides[node->args[i]->id])
                continue;
            /* A filter or a bias is the same all over the image, and has no say. */
            const Affine own = through_node(node, strides[node->args[i]->id]);
            if (own.step[last] || node->kind == NODE_VIEW)
                strides[id] = arena_copy(graph->arena, &own, sizeof own);
        }
    }
    return strides;
}

static const Affine *channels_last(Arena *arena, const Shape *shape, const Affine *inherited) {
    enum { IMAGE_RANK = 4 };
    if (!inherited || shape->rank < IMAGE_RANK)
        return NULL;
    const int64_t *step = inherited->step;
    const int64_t pixel = magnitude(step[shape->rank - 1]);
    if (pixel <= 1 || magnitude(step[shape->rank - 2]) <= pixel)
        return NULL;

    Axes channels = {0};
    for (int axis = 1; axis < shape->rank - 2; axis++)
        if (magnitude(step[axis]) < pixel)
            channels = axes_joined(channels, AXES(axis));
    const Axes order = axes_joined(axes_without(axes_range(0, shape->rank), channels), channels);
    Affine layout = {0};
    int64_t stride = 1;
    for (int i = order.count - 1; i >= 0; i--) {
        layout.step[order.axis[i]] = stride;
        stride *= shape->dim[order.axis[i]];
    }
    return arena_copy(arena, &layout, sizeof layout);
}

/* Whether it sums over the contiguous axis of an image. */
static bool mixes_channels(const Node *root, const Affine *const *strides) {
    for (int i = 0; root->kind == NODE_CONTRACT && strides[root->id] && i <= CONTRACT_B; i++) {
        const Shape *shape = &root->args[i]->shape;
        const Affine *image = strides[root->args[i]->id];
        for (int axis = root->shape.rank; image && axis < shape->rank; axis++)
            if (image->step[root->shape.rank - 1] && magnitude(image->step[axis]) == 1)
                return true;
    }
    return false;
}

const Affine **choose_layouts(const Graph *graph, const bool *live, const Fusion *fusion,
                              int count) {
    const Affine **strides = inherited_strides(graph, live, count);
    const Affine **layouts = NEW_ARRAY(graph->arena, const Affine *, count);
    bool *needs_planes = NEW_ARRAY(graph->arena, bool, count); /* For some reader. */
    for (int id = count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id], *root = fusion[id].root;
        const bool mixes = root && mixes_channels(root, strides);
        for (int i = 0; live[id] && i < node->arg_count; i++) {
            const int arg = node->args[i]->id;
            needs_planes[arg] |= !root || fusion[arg].root == root ? needs_planes[id] : !mixes;
        }
        if (mixes && !needs_planes[id])
            layouts[id] = channels_last(graph->arena, &node->shape, strides[id]);
    }
    return layouts;
}
