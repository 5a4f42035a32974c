#include "plan/contraction.h"

#include "base/integers.h"
#include "ir/view.h"

Product contraction_as_product(const Node *contraction) {
    Product product = {.a = contraction->args[CONTRACT_A], .b = contraction->args[CONTRACT_B]};
    for (int axis = 0; axis < product.a->shape.rank; axis++) {
        if (product.a->shape.dim[axis] == 1)
            continue;
        const bool in_a = node_varies_along(product.a, axis);
        const bool in_b = node_varies_along(product.b, axis);
        Axes *group = axis >= contraction->shape.rank ? &product.k
                      : !in_b                         ? &product.m
                      : !in_a                         ? &product.n
                                                      : &product.batch;
        group->axis[group->count++] = axis;
    }
    return product;
}

Product product_transposed(Product product) {
    return (Product){product.b, product.a, product.batch, product.n, product.m, product.k};
}

/* The axes of `among` along which one row of a view moves. */
static Axes moving(const Affine *row, Axes among) {
    Axes axes = {0};
    for (int i = 0; i < among.count; i++)
        if (row->step[among.axis[i]])
            axes.axis[axes.count++] = among.axis[i];
    return axes;
}

static int64_t step_along(const Affine *row, Axes one_or_none) {
    return one_or_none.count ? row->step[one_or_none.axis[0]] : 0;
}

static int rows_moved_by(const Node *view, int axis, int *last_row) {
    int count = 0;
    for (int row = 0; row < view->args[0]->shape.rank; row++) {
        if (view->view[row].step[axis]) {
            count++;
            *last_row = row;
        }
    }
    return count;
}

Sliding sliding_along(const Node *a, int position, Axes free_taps) {
    const Sliding none = {.stride = 1, .dilation = 1};
    int row = 0;
    if (!view_is_open(a) || rows_moved_by(a, position, &row) != 1)
        return none;
    const Axes tap = moving(&a->view[row], free_taps);
    const int64_t stride = a->view[row].step[position], dilation = step_along(&a->view[row], tap);
    if (tap.count != 1 || stride < 1 || dilation < 1 || rows_moved_by(a, tap.axis[0], &row) != 1)
        return none;
    const int64_t unit = greatest_common_divisor(stride, dilation);
    return (Sliding){AXES(position), tap, stride / unit, dilation / unit};
}

Node *without_windows(Graph *graph, Node *a, Sliding sliding) {
    if (!sliding.tap.count)
        return a;
    const int position = sliding.position.axis[0], tap = sliding.tap.axis[0];
    Shape shape = a->shape;
    shape.dim[position] =
        (shape.dim[position] - 1) * sliding.stride + (shape.dim[tap] - 1) * sliding.dilation + 1;
    shape.dim[tap] = 1;
    Affine index[MAX_RANK];
    for (int row = 0; row < a->args[0]->shape.rank; row++) {
        index[row] = a->view[row];
        index[row].step[position] /= sliding.stride;
    }
    return ir_padded_view(graph, a->args[0], shape, index, a->value);
}

/* A view of four axes: those of `view` in `groups`, which have one axis or none each. */
static void regroup(const Node *view, const Axes groups[4], Shape *shape, Affine *index) {
    shape->rank = 4;
    for (int axis = 0; axis < 4; axis++)
        shape->dim[axis] = axes_extent(groups[axis], &view->shape);
    for (int row = 0; row < view->args[0]->shape.rank; row++) {
        index[row] = (Affine){.offset = view->view[row].offset};
        for (int axis = 0; axis < 4; axis++)
            index[row].step[axis] = step_along(&view->view[row], groups[axis]);
    }
}

static bool match(Graph *graph, Product product, Convolution *convolution) {
    const Node *image = product.a, *filter = product.b;
    if (image->kind != NODE_VIEW || filter->kind != NODE_VIEW || product.batch.count ||
        product.n.count > 1)
        return false;

    /* The image's last two axes are its spatial ones; a 1-D convolution has only the last. */
    const int rows = image->args[0]->shape.rank;
    Axes outputs[2] = {0}, taps[2] = {0};
    int spatial_row[2] = {-1, -1};
    for (int row = rows - 1, side = 1; row >= 0 && side >= 0; row--) {
        const Axes output = moving(&image->view[row], product.m);
        const Axes tap = moving(&image->view[row], product.k);
        if (output.count > 1 || tap.count > 1)
            return false;
        if (!output.count)
            continue;
        if (side == 0 && !tap.count && product.m.count == 2 && output.axis[0] == 0)
            break; /* That is the batch. */
        outputs[side] = output;
        taps[side] = tap;
        spatial_row[side--] = row;
    }
    const Axes images = axes_without(product.m, axes_joined(outputs[0], outputs[1]));
    const Axes channels = axes_without(product.k, axes_joined(taps[0], taps[1]));
    if (images.count > 1 || channels.count > 1 || taps[0].count + taps[1].count == 0)
        return false;

    Shape shape;
    Affine index[MAX_RANK];
    regroup(image, (Axes[]){images, channels, {0}, {0}}, &shape, index);
    *convolution = (Convolution){.i = images,
                                 .o = product.n,
                                 .y = outputs[0],
                                 .x = outputs[1],
                                 .output = {1, 1},
                                 .stride = {1, 1},
                                 .dilation = {1, 1}};
    for (int side = 0; side < 2; side++) {
        if (spatial_row[side] < 0)
            continue;
        for (int row = 0; row < rows; row++)
            if (row != spatial_row[side] &&
                moving(&image->view[row], axes_joined(outputs[side], taps[side])).count)
                return false;
        const Affine *row = &image->view[spatial_row[side]];
        const int64_t stride = step_along(row, outputs[side]);
        const int64_t dilation = taps[side].count ? step_along(row, taps[side]) : 1;
        if (stride < 1 || dilation < 1)
            return false;
        convolution->output[side] = axes_extent(outputs[side], &image->shape);
        convolution->stride[side] = stride;
        convolution->dilation[side] = dilation;
        shape.dim[2 + side] = (convolution->output[side] - 1) * stride +
                              (axes_extent(taps[side], &image->shape) - 1) * dilation + 1;
        index[spatial_row[side]].step[2 + side] = 1;
    }
    convolution->image = ir_padded_view(graph, image->args[0], shape, index, image->value);
    regroup(filter, (Axes[]){product.n, channels, taps[0], taps[1]}, &shape, index);
    convolution->filter = ir_padded_view(graph, filter->args[0], shape, index, filter->value);
    return true;
}

bool contraction_as_convolution(Graph *graph, const Node *contraction, Convolution *convolution) {
    const Product product = contraction_as_product(contraction);
    return match(graph, product, convolution) ||
           match(graph, product_transposed(product), convolution);
}
