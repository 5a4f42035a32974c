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
