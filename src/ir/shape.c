#include "ir/shape.h"

#include "base/failure.h"
#include "base/integers.h"

#include <string.h>

int64_t shape_elements(const Shape *shape) {
    return axes_extent(axes_range(0, shape->rank), shape);
}

bool shape_equal(const Shape *a, const Shape *b) {
    return a->rank == b->rank && !memcmp(a->dim, b->dim, (size_t)a->rank * sizeof a->dim[0]);
}

void shape_append(Shape *shape, int64_t extent) {
    if (shape->rank == MAX_RANK)
        fail(BALUN_UNSUPPORTED, "a tensor or loop nest would have more than %d axes", MAX_RANK);
    shape->dim[shape->rank++] = extent;
}

void shape_print(const Shape *shape, Text *text) {
    text_add(text, "[");
    for (int axis = 0; axis < shape->rank; axis++)
        text_add(text, "%s%lld", axis ? ", " : "", (long long)shape->dim[axis]);
    text_add(text, "]");
}

Axes axes_range(int first, int end) {
    Axes axes = {0};
    for (int axis = first; axis < end; axis++)
        axes.axis[axes.count++] = axis;
    return axes;
}

Axes axes_without(Axes axes, Axes removed) {
    Axes kept = {0};
    for (int i = 0; i < axes.count; i++)
        if (!axes_contain(removed, axes.axis[i]))
            kept.axis[kept.count++] = axes.axis[i];
    return kept;
}

Axes axes_joined(Axes outer, Axes inner) {
    REQUIRE(outer.count + inner.count <= MAX_RANK);
    for (int i = 0; i < inner.count; i++)
        outer.axis[outer.count++] = inner.axis[i];
    return outer;
}

bool axes_contain(Axes axes, int axis) {
    for (int i = 0; i < axes.count; i++)
        if (axes.axis[i] == axis)
            return true;
    return false;
}

int64_t axes_extent(Axes axes, const Shape *shape) {
    int64_t extent = 1;
    for (int i = 0; i < axes.count; i++)
        if (__builtin_mul_overflow(extent, shape->dim[axes.axis[i]], &extent) || extent >> 60)
            fail(BALUN_UNSUPPORTED, "a tensor or loop nest would have 2^60 elements or more");
    return extent;
}

Affine row_major(const Shape *shape) {
    Affine layout = {0};
    int64_t step = 1;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        layout.step[axis] = step;
        step *= max_of(shape->dim[axis], 1);
    }
    return layout;
}

/* A view far into the padding of one with long strides can pass any limit on a tensor's size. */
static int64_t plus_product(int64_t sum, int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product) || __builtin_add_overflow(sum, product, &sum) ||
        sum > INT64_MAX / 8 || sum < -INT64_MAX / 8)
        fail(BALUN_UNSUPPORTED, "a chain of views needs indices of over 60 bits");
    return sum;
}

Interval affine_range(const Affine *affine, const Shape *shape) {
    Interval range = {affine->offset, affine->offset};
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t *end = affine->step[axis] < 0 ? &range.low : &range.high;
        *end = plus_product(*end, affine->step[axis], max_of(shape->dim[axis] - 1, 0));
    }
    return range;
}

Affine affine_compose(const Affine *inner, int inner_rank, const Affine *outer) {
    Affine composed = {.offset = inner->offset};
    for (int middle = 0; middle < inner_rank; middle++) {
        composed.offset = plus_product(composed.offset, inner->step[middle], outer[middle].offset);
        for (int axis = 0; inner->step[middle] && axis < MAX_RANK; axis++)
            composed.step[axis] =
                plus_product(composed.step[axis], inner->step[middle], outer[middle].step[axis]);
    }
    return composed;
}
