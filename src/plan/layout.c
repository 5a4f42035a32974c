/* An image that comes from a channels-last input stays so between contractions that mix its
 * channels. On a back end that likes that layout, so does one that passes through depthwise
 * convolutions, pools, norms, concats and gathers. There a network of convolutions turns
 * channels-last by itself if its images become small, since short rows would leave most lanes
 * empty.
 *
 * Inherited strides only rank a node's axes. They are no layout: they may overlap or leave gaps. */
#include "plan/layout.h"

#include "base/integers.h"
#include "ir/view.h"
#include "plan/contraction.h"

enum {
    IMAGE_RANK = 4,
    SHORT_ROW = 32,     /* Pixels. */
    MANY_CHANNELS = 16, /* Enough to fill a vector. */
};

/* A contraction that is a convolution along two axes or more, with any number of taps. */
typedef struct Layer {
    bool exists;
    Axes channels; /* Of its result: the groups and the filters. */
    int64_t row;   /* Positions along the last side. */
    /* With a few channels in each group, lanes cannot run along either groups or filters. */
    bool has_narrow_groups;
} Layer;

static Layer layer_of(const Node *node) {
    if (node->kind != NODE_CONTRACT || node->shape.rank < IMAGE_RANK)
        return (Layer){0};
    const Product product = contraction_as_product(node);
    const Axes sides = axes_without(product.m, AXES(0));
    if (sides.count < 2 || axes_contain(product.batch, 0))
        return (Layer){0};
    const Axes channels = axes_range(1, sides.axis[0]);
    const int64_t groups = axes_extent(product.batch, &node->shape);
    const int64_t filters = axes_extent(channels, &node->shape) / groups;
    const bool depthwise = filters == 1 && node->args[CONTRACT_A]->shape.dim[node->shape.rank] == 1;
    return (Layer){
        channels.count && filters, channels, node->shape.dim[sides.axis[sides.count - 1]],
        groups > 1 && filters < MANY_CHANNELS && !(depthwise && groups >= MANY_CHANNELS)};
}

/* Row-major, but for `channels`, which come last. */
static Affine with_channels_last(const Shape *shape, Axes channels) {
    const Axes order = axes_joined(axes_without(axes_range(0, shape->rank), channels), channels);
    Affine layout = {0};
    int64_t stride = 1;
    for (int i = order.count - 1; i >= 0; i--) {
        layout.step[order.axis[i]] = stride;
        stride *= shape->dim[order.axis[i]];
    }
    return layout;
}

typedef struct Chooser {
    const Graph *graph;
    const bool *live;
    int count;
    bool likes_channels_last;
    Layer *layers;          /* These are by node id. */
    bool *starts;           /* Whether a layer's result is channels-last, whatever its input is. */
    const Affine **strides; /* Inherited from such a layer or from an input; or NULL. */
} Chooser;

/* Those layers that lead to one on short rows. */
static void find_starts(Chooser *c) {
    bool *leads = NEW_ARRAY(c->graph->arena, bool, c->count);
    for (int id = c->count - 1; id >= 0; id--) {
        const Node *node = c->graph->nodes.items[id];
        const Layer *layer = &c->layers[id];
        const bool suits = layer->exists && !layer->has_narrow_groups &&
                           axes_extent(layer->channels, &node->shape) >= MANY_CHANNELS;
        c->starts[id] = suits && leads[id];
        for (int i = 0; c->live[id] && i < node->arg_count; i++)
            leads[node->args[i]->id] |= leads[id] || (suits && layer->row <= SHORT_ROW);
    }
}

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

/* An axis that an index runs along takes the place of the axis that it picks from. */
static Affine through_gather(const Node *gather, const Affine *arg) {
    Affine strides = {0};
    for (int axis = 0; axis < gather->shape.rank; axis++) {
        strides.step[axis] = arg->step[axis];
        for (int i = 0; i < gather->axes && !strides.step[axis]; i++)
            if (node_varies_along(gather->args[1 + i], axis))
                strides.step[axis] = arg->step[gather->shape.rank + i];
    }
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

static void inherit_strides(Chooser *c) {
    const Graph *graph = c->graph;
    const Affine **strides = c->strides = NEW_ARRAY(graph->arena, const Affine *, c->count);
    for (int i = 0; i < graph->inputs.count; i++) {
        const Input *input = &graph->inputs.items[i];
        const int rank = input->node->shape.rank;
        if (rank && input->layout.strides.step[rank - 1] != 1)
            strides[input->node->id] = &input->layout.strides;
    }
    for (int id = 0; id < c->count; id++) {
        const Node *node = graph->nodes.items[id];
        const int last = node->shape.rank - 1;
        if (c->starts[id]) {
            const Affine own = with_channels_last(&node->shape, c->layers[id].channels);
            strides[id] = arena_copy(graph->arena, &own, sizeof own);
        }
        for (int i = 0; c->live[id] && last >= 0 && i < node->arg_count && !strides[id]; i++) {
            if (!strides[node->args[i]->id])
                continue;
            /* A filter or a bias is the same all over the image, and has no say. */
            const bool resizes = c->likes_channels_last && node->kind == NODE_GATHER && i == 0;
            const Affine own =
                (resizes ? through_gather : through_node)(node, strides[node->args[i]->id]);
            if (own.step[last] || node->kind == NODE_VIEW)
                strides[id] = arena_copy(graph->arena, &own, sizeof own);
        }
    }
}

/* Whether some image's channels are permuted, which costs nothing on planes. */
static bool shuffles_channels(const Chooser *c) {
    for (int id = 0; id < c->count; id++) {
        const Node *node = c->graph->nodes.items[id];
        if (!c->live[id] || node->kind != NODE_RESHAPE || node->shape.rank < IMAGE_RANK)
            continue;
        const Affine *strides = c->strides[node->args[0]->id];
        const Shape *shape = &node->args[0]->shape;
        if (strides && shape->rank > IMAGE_RANK && shape->dim[1] > 1 && shape->dim[2] > 1 &&
            node->shape.dim[1] == shape->dim[1] * shape->dim[2] &&
            magnitude(strides->step[1]) < magnitude(strides->step[2]))
            return true;
    }
    return false;
}

static const Affine *channels_last(Arena *arena, const Shape *shape, const Affine *inherited) {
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
    const Affine layout = with_channels_last(shape, channels);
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

/* Whether a kernel's lanes can run along the channels of the images that it reads and writes. */
static bool runs_along_channels(const Chooser *c, const Node *root) {
    if (root->kind == NODE_CONTRACT)
        return !c->layers[root->id].has_narrow_groups;
    const Affine *image = root->kind == NODE_REDUCE ? c->strides[root->args[0]->id] : NULL;
    for (int axis = root->shape.rank; image && axis < root->args[0]->shape.rank; axis++) {
        const int64_t extent = root->args[0]->shape.dim[axis];
        if (magnitude(image->step[axis]) == 1 && extent > 1 && extent < MANY_CHANNELS)
            return false; /* A group norm's few. */
    }
    return true;
}

const Affine **choose_layouts(const Graph *graph, const bool *live, const Fusion *fusion, int count,
                              bool likes_channels_last) {
    Arena *arena = graph->arena;
    Chooser c = {graph,
                 live,
                 count,
                 likes_channels_last,
                 NEW_ARRAY(arena, Layer, count),
                 NEW_ARRAY(arena, bool, count)};
    for (int id = 0; likes_channels_last && id < count; id++)
        if (live[id])
            c.layers[id] = layer_of(graph->nodes.items[id]);
    find_starts(&c);
    inherit_strides(&c);
    if (shuffles_channels(&c)) {
        c.starts = NEW_ARRAY(arena, bool, count);
        inherit_strides(&c);
    }

    const Affine **layouts = NEW_ARRAY(arena, const Affine *, count);
    bool *needs_planes = NEW_ARRAY(arena, bool, count); /* For some reader. */
    for (int id = count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id], *root = fusion[id].root;
        const bool suits = root && (likes_channels_last ? runs_along_channels(&c, root)
                                                        : mixes_channels(root, c.strides));
        for (int i = 0; live[id] && i < node->arg_count; i++) {
            const int arg = node->args[i]->id;
            needs_planes[arg] |= !root || fusion[arg].root == root ? needs_planes[id] : !suits;
        }
        if (suits && !needs_planes[id])
            layouts[id] = channels_last(arena, &node->shape, c.strides[id]);
    }
    return layouts;
}
