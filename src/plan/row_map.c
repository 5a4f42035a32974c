#include "plan/row_map.h"

#include "base/integers.h"
#include "ir/view.h"

#include <string.h>

static const RowMap no_digits = {ON_ONE_ROW}, tangled = {ON_ANY_ROWS};

static void append_digit(RowMap *map, int64_t extent, int64_t step) {
    const int count = map->digits.rank;
    if (extent == 1)
        return;
    if (count && map->step[count - 1] == step * extent) {
        map->digits.dim[count - 1] *= extent;
        map->step[count - 1] = step;
    } else if (count == MAX_RANK) {
        map->dependence = ON_ANY_ROWS;
    } else {
        shape_append(&map->digits, extent);
        map->step[count] = step;
    }
}

/* Appends the digits of `from` whose place values are at least `low` and below `high`. */
static void append_span(RowMap *map, const RowMap *from, int64_t low, int64_t high) {
    int64_t top = shape_elements(&from->digits);
    for (int i = 0; i < from->digits.rank; i++) {
        const int64_t bottom = top / from->digits.dim[i];
        const int64_t start = max_of(low, bottom), end = min_of(high, top);
        if (start < end && (start % bottom || end % start || top % end))
            map->dependence = ON_ANY_ROWS;
        else if (start < end)
            append_digit(map, end / start, from->step[i] * (start / bottom));
        top = bottom;
    }
}

static RowMap span_of(const RowMap *from, int64_t low, int64_t high) {
    RowMap span = no_digits;
    append_span(&span, from, low, high);
    return span;
}

static bool stays_in_one_row(const RowMap *from, int64_t low, int64_t high) {
    const RowMap span = span_of(from, low, high);
    return span.dependence == ON_ONE_ROW && span.digits.rank <= 1 && !span.step[0];
}

RowMap rows_in_order(int64_t rows, int64_t length) {
    RowMap map = no_digits;
    append_digit(&map, rows, 1);
    append_digit(&map, length, 0);
    return map;
}

RowMap row_map_joined(const RowMap *a, const RowMap *b) {
    if (a->dependence == ON_NO_ROW || b->dependence == ON_NO_ROW)
        return a->dependence == ON_NO_ROW ? *b : *a;
    const bool equal = a->dependence == b->dependence && shape_equal(&a->digits, &b->digits) &&
                       !memcmp(a->step, b->step, sizeof a->step);
    return equal ? *a : tangled;
}

/* A view may do anything within a row, but only split and permute the axes that tell rows apart. */
static RowMap through_view(const Node *view, const RowMap *arg) {
    const Shape *source = &view->args[0]->shape;
    const Affine strides = row_major(source);
    int64_t place[MAX_RANK] = {0}; /* By the view's axis: its place value, if it changes the row. */
    for (int from = 0; from < source->rank; from++) {
        const Affine *index = &view->view[from];
        const int64_t stride = strides.step[from];
        if (stays_in_one_row(arg, stride, stride * source->dim[from]))
            continue;
        if (view->padded || index->offset ||
            !counts_in_digits(index, &view->shape, source->dim[from]))
            return tangled;
        for (int axis = 0; axis < view->shape.rank; axis++) {
            if (place[axis] && index->step[axis])
                return tangled;
            place[axis] += index->step[axis] * stride;
        }
    }
    RowMap map = no_digits;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        if (place[axis])
            append_span(&map, arg, place[axis], place[axis] * view->shape.dim[axis]);
        else
            append_digit(&map, view->shape.dim[axis], 0);
    }
    return map;
}

RowMap row_map_through(const Node *node, const RowMap *args) {
    if (args->dependence != ON_ONE_ROW)
        return *args;
    switch (node->kind) {
    case NODE_MAP:
    case NODE_RESHAPE:
    case NODE_RESULT: return *args;
    case NODE_VIEW: return through_view(node, args);
    case NODE_REDUCE: {
        const int64_t elements = node_elements(node->args[0]);
        const int64_t length = elements / node_elements(node);
        return stays_in_one_row(args, 1, length) ? span_of(args, length, elements) : tangled;
    }
    default: return tangled;
    }
}

bool row_map_arrange(const RowMap *map, const Shape *shape, int64_t rows, Shape *digits,
                     Axes *order) {
    const Affine strides = row_major(shape);
    int64_t step[MAX_RANK] = {0};
    *digits = (Shape){0};
    for (int axis = 0; axis < shape->rank; axis++) {
        const RowMap span = span_of(map, strides.step[axis], strides.step[axis] * shape->dim[axis]);
        if (span.dependence != ON_ONE_ROW || digits->rank + span.digits.rank > MAX_RANK)
            return false;
        for (int i = 0; i < span.digits.rank; i++) {
            step[digits->rank] = span.step[i];
            shape_append(digits, span.digits.dim[i]);
        }
    }
    *order = (Axes){0};
    for (int64_t counted = 1; counted < rows;) {
        int next = 0;
        while (next < digits->rank && step[next] != counted)
            next++;
        if (next == digits->rank)
            return false;
        *order = axes_joined(AXES(next), *order);
        counted *= digits->dim[next];
    }
    *order = axes_joined(*order, axes_without(axes_range(0, digits->rank), *order));
    return map->dependence == ON_ONE_ROW;
}
