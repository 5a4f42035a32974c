#include "plan/stencil.h"

#include "ir/view.h"

/* A longer filter is taken to have no zeros, so that planning does not grow with it. */
enum { MOST_EXAMINED_TAPS = 4096 };

/* Some consecutive indices along each axis of a node. */
typedef struct Box {
    int64_t first[MAX_RANK];
    Shape size;
} Box;

static Box behind_view(const Node *view, const Box *box) {
    Box inner = {.size = view->args[0]->shape};
    for (int row = 0; row < inner.size.rank; row++) {
        const Interval range = affine_range(&view->view[row], &box->size);
        inner.first[row] = range.low;
        inner.size.dim[row] = range.high - range.low + 1;
        for (int axis = 0; axis < box->size.rank; axis++)
            inner.first[row] += view->view[row].step[axis] * box->first[axis];
    }
    return inner;
}

/* Exact where the box has one index of an axis that merges others, and too large elsewhere. */
static Box behind_reshape(const Node *reshape, const Box *box) {
    Box inner = {.size = reshape->args[0]->shape};
    Axes from, to;
    int from_axis = 0, to_axis = 0;
    while (next_reshape_run(&reshape->args[0]->shape, &from_axis, &from, &reshape->shape, &to_axis,
                            &to)) {
        if (to.count > 1 || box->size.dim[to.axis[0]] > 1)
            continue;
        int64_t index = box->first[to.axis[0]];
        for (int i = from.count - 1; i >= 0; i--) {
            inner.first[from.axis[i]] = index % inner.size.dim[from.axis[i]];
            index /= inner.size.dim[from.axis[i]];
            inner.size.dim[from.axis[i]] = 1;
        }
    }
    return inner;
}

static bool is_zero_padding(const Node *node, Box box) {
    if (node->kind == NODE_RESHAPE)
        return is_zero_padding(node->args[0], behind_reshape(node, &box));
    if (node->kind != NODE_VIEW || node->value.real != 0)
        return false;
    box = behind_view(node, &box);
    for (int row = 0; row < box.size.rank; row++)
        if (box.first[row] + box.size.dim[row] <= 0 ||
            box.first[row] >= node->args[0]->shape.dim[row])
            return true;
    return is_zero_padding(node->args[0], box);
}

/* An operand's zeros matter only where the other is not finite. A transposed convolution masks that
 * other one in its direct pair, and its guard looks for such values. */
static bool may_skip_zeros(const Node *contraction, const Node *operand) {
    Node *const *args = contraction->args;
    if (contraction->arg_count <= CONTRACT_UNSAFE)
        return false;
    const int other = operand == args[CONTRACT_A] ? CONTRACT_B : CONTRACT_A;
    const Node *direct = args[CONTRACT_DIRECT_A + other];
    return direct != args[other] && shape_equal(&direct->shape, &operand->shape);
}

static void narrow_to(Box *box, Axes one_or_none, int64_t index) {
    if (one_or_none.count) {
        box->first[one_or_none.axis[0]] = index;
        box->size.dim[one_or_none.axis[0]] = 1;
    }
}

static uint64_t nonzero_taps(const Node *filter, const Side *side) {
    if (side->phases * side->taps > MOST_EXAMINED_TAPS)
        return UINT64_MAX;
    uint64_t live = 0;
    for (int64_t bit = 0; bit < side->phases * side->taps; bit++) {
        Box box = {.size = filter->shape};
        narrow_to(&box, side->phase, bit / side->taps);
        narrow_to(&box, side->tap, bit % side->taps);
        live |= (uint64_t)!is_zero_padding(filter, box) << bit % 64;
    }
    return live;
}

static bool is_padding_at(const Node *image, const Side *side, int64_t position, int64_t tap) {
    Box box = {.size = image->shape};
    narrow_to(&box, side->position, position);
    narrow_to(&box, side->tap, tap);
    return is_zero_padding(image, box);
}

/* Looks as far as the first and the last windows reach. */
static void trim_padding(const Node *image, Side *side) {
    if (side->taps > MOST_EXAMINED_TAPS)
        return;
    const int64_t last = side->positions - 1;
    for (int64_t tap = 0; tap < side->taps && is_padding_at(image, side, 0, tap); tap++)
        side->pixels.low++;
    for (int64_t tap = side->taps - 1; tap >= 0 && is_padding_at(image, side, last, tap); tap--)
        side->pixels.high--;
}

static Side side_along(const Product *product, int position, Axes free_taps) {
    const Sliding sliding = sliding_along(product->a, position, free_taps);
    Side side = {AXES(position), sliding.tap, .stride = sliding.stride,
                 .dilation = sliding.dilation};
    /* What follows the batch is the filters. */
    if (position > 0 && axes_contain(product->n, position + 1))
        side.phase = AXES(position + 1);
    return side;
}

static bool match(const Node *contraction, Product product, Stencil *stencil) {
    if (!view_is_open(product.a))
        return false;
    const Shape *shape = &product.a->shape;
    Stencil s = {product.a, product.b, product.m, product.batch, product.k, product.n};
    for (int i = 0; i < SIDES; i++) {
        const int place = product.m.count - SIDES + i;
        Side side = place < 0 ? (Side){.stride = 1, .dilation = 1}
                              : side_along(&product, product.m.axis[place], s.channel_axes);
        side.positions = axes_extent(side.position, shape);
        side.taps = axes_extent(side.tap, shape);
        side.phases = axes_extent(side.phase, shape);
        side.live_taps =
            may_skip_zeros(contraction, s.filter) ? nonzero_taps(s.filter, &side) : UINT64_MAX;
        side.pixels =
            (Interval){0, (side.positions - 1) * side.stride + (side.taps - 1) * side.dilation};
        if (side.dilation == 1 && may_skip_zeros(contraction, s.image))
            trim_padding(s.image, &side);
        s.side[i] = side;
        s.tap_axes = axes_joined(s.tap_axes, side.tap);
        s.phase_axes = axes_joined(s.phase_axes, side.phase);
        s.channel_axes = axes_without(s.channel_axes, side.tap);
        s.filter_axes = axes_without(s.filter_axes, side.phase);
        if (i != SIDE_Z)
            s.image_axes = axes_without(s.image_axes, side.position);
    }
    s.images = axes_extent(s.image_axes, shape);
    s.groups = axes_extent(s.group_axes, shape);
    s.channels = axes_extent(s.channel_axes, shape);
    s.filters = axes_extent(s.filter_axes, shape);
    s.taps = axes_extent(s.tap_axes, shape);
    s.phases = axes_extent(s.phase_axes, shape);
    *stencil = s;
    /* A batched matrix product's columns follow its rows too, but it has no other filters. */
    return s.taps > 1 || (s.phases > 1 && s.filters > 1);
}

bool contraction_as_stencil(const Node *contraction, Stencil *stencil) {
    const Product product = contraction_as_product(contraction);
    return match(contraction, product, stencil) ||
           (match(contraction, product_transposed(product), stencil) && stencil->taps > 1);
}

Node *stencil_planes(Graph *graph, const Stencil *stencil, const int64_t planes[SIDES],
                     const int64_t halo[SIDES]) {
    const Node *image = stencil->image;
    Shape shape = image->shape;
    for (int i = 0; i < SIDES; i++) {
        const Side *side = &stencil->side[i];
        if (side->tap.count)
            shape.dim[side->tap.axis[0]] = planes[i];
        if (side->position.count)
            shape.dim[side->position.axis[0]] += halo[i];
    }
    return ir_padded_view(graph, image->args[0], shape, image->view, image->value);
}
