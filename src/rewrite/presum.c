/* The sum over i and j of a[i] * b[j] is (the sum of a) * (the sum of b).
 *
 * - An operand is scaled by a power of two before it is summed. That is exact, so small integers
 *   stay exact, and no sum exceeds its largest term.
 * - A TF32 contraction rounds its operands before the sum, as it would have, and not after.
 * - Inf * a + Inf * -b is NaN where Inf * (a - b) is not, so the direct contraction runs instead
 *   whenever a sum would be multiplied by a value that is not finite. */
#include "rewrite/presum.h"

#include "base/integers.h"
#include "ir/view.h"
#include "rewrite/steps.h"

/* Overlapping windows that are larger than this are summed one axis at a time. */
enum { LARGEST_WHOLE_WINDOW = 64, LEAST_CORE_SAVING = 4 };

Node *scaled_by_number(Graph *graph, Op op, Node *x, double number) {
    return number == 1 ? x : ir_binary(graph, op, x, ir_full(graph, x->dtype, x->shape, number));
}

static Axes varying_axes(const Node *node, Axes among) {
    Axes axes = {0};
    for (int i = 0; i < among.count; i++)
        if (node_varies_along(node, among.axis[i]))
            axes.axis[axes.count++] = among.axis[i];
    return axes;
}

/* `node` with only these axes, in this order, and at position 0 of the others. */
static Node *with_axes(Graph *graph, Node *node, Axes axes) {
    Shape shape = {0};
    Affine index[MAX_RANK] = {0};
    for (int i = 0; i < axes.count; i++) {
        index[axes.axis[i]].step[i] = 1;
        shape_append(&shape, node->shape.dim[axes.axis[i]]);
    }
    return ir_view(graph, node, shape, index);
}

Node *same_throughout(Graph *graph, Node *node, const Windows *windows) {
    node = ir_view(graph, node, windows->shape, windows->index);
    if (varying_axes(node, summed_axes(windows)).count)
        return NULL;
    return with_axes(graph, node, axes_range(0, windows->kept));
}

typedef struct Window {
    int64_t count, taps, start, grid;
} Window;

/* Sums of windows along the last axis of `part`, with zeros outside it. They go along `row`. */
static Node *window_sums(Graph *graph, Node *part, int row, Window window) {
    const int last = part->shape.rank - 1;
    Shape shape = part->shape;
    Affine index[MAX_RANK] = {0};
    for (int axis = 0; axis < last; axis++)
        index[axis].step[axis] = axis != row;
    index[last].offset = window.start;
    index[last].step[row] = window.grid;
    index[last].step[last] = 1;
    shape.dim[row] = window.count;
    shape.dim[last] = window.taps;
    return ir_reduce(graph, REDUCE_SUM, ir_padded_view(graph, part, shape, index, (Scalar){0}), 1);
}

/* A few long windows, as a mean over a convolution's rows has one for each tap, share nearly all
 * their terms. Those are summed once. Null if the windows are not so. */
static Node *sums_around_core(Graph *graph, Node *tensor, Shape windows, const Affine *source) {
    const int last = windows.rank - 1;
    int row = -1;
    for (int i = 0; i < last; i++) {
        if (source[i].step[last] && (row >= 0 || source[i].step[last] != 1))
            return NULL;
        row = source[i].step[last] ? i : row;
    }
    if (row < 0)
        return NULL;
    const int64_t count = windows.dim[row], grid = source[row].step[row], taps = windows.dim[last];
    const int64_t shift = (count - 1) * grid;
    if (!shift || shift * count * LEAST_CORE_SAVING > taps)
        return NULL;
    windows.dim[row] = 1;
    windows.dim[last] = taps + shift;
    Node *line = ir_padded_view(graph, tensor, windows, source, (Scalar){0});
    Node *head = window_sums(graph, ir_slice(graph, line, last, 0, shift, 1), row,
                             (Window){count, shift, 0, grid});
    Node *tail = window_sums(graph, ir_slice(graph, line, last, taps, shift, 1), row,
                             (Window){count, shift, -shift, grid});
    Node *core =
        ir_reduce(graph, REDUCE_SUM, ir_slice(graph, line, last, shift, taps - shift, 1), 1);
    return ir_binary(graph, OP_ADD, ir_broadcast(graph, core, head->shape),
                     ir_binary(graph, OP_ADD, head, tail));
}

/* Sums the last `axes` axes of a view once for each place in its tensor where a window starts.
 * Along each axis of the tensor those lie on a grid: every second pixel for a 1x1 filter and a pool
 * of 2, and every pixel for a 3x3 one. */
static Node *pooled(Graph *graph, Node *view, int axes, Effort *effort) {
    Node *tensor = viewed(view);
    const int rank = tensor->shape.rank;
    Shape result = view->shape, windows = {0};
    result.rank -= axes;
    Affine source[MAX_RANK] = {0}, place[MAX_RANK] = {0};
    for (int row = 0; row < rank; row++) {
        Affine start = {0};
        start.step[row] = 1;
        if (view->kind == NODE_VIEW)
            start = view->view[row];
        const Interval range = affine_range(&start, &result);
        int64_t grid = 0;
        for (int axis = 0; axis < result.rank; axis++)
            grid = greatest_common_divisor(grid, magnitude(start.step[axis]));
        grid = max_of(grid, 1);
        shape_append(&windows, (range.high - range.low) / grid + 1);
        source[row].offset = range.low;
        source[row].step[row] = grid;
        for (int i = 0; i < axes; i++)
            source[row].step[rank + i] = start.step[result.rank + i];
        place[row].offset = (start.offset - range.low) / grid;
        for (int axis = 0; axis < result.rank; axis++)
            place[row].step[axis] = start.step[axis] / grid;
    }
    for (int i = 0; i < axes; i++)
        shape_append(&windows, view->shape.dim[result.rank + i]);
    effort->operations += (double)shape_elements(&windows);
    effort->rereads |= shape_elements(&windows) > node_elements(tensor);
    Node *sums = axes == 1 ? sums_around_core(graph, tensor, windows, source) : NULL;
    if (!sums)
        sums = ir_reduce(graph, REDUCE_SUM,
                         ir_padded_view(graph, tensor, windows, source, (Scalar){0}), axes);
    return ir_view(graph, sums, result, place);
}

/* The first `kept` axes of a view, summed over `axes`. */
static Node *summed_over(Graph *graph, Node *view, int kept, Axes axes, Effort *effort) {
    Node *whole = with_axes(graph, view, axes_joined(axes_range(0, kept), axes));
    if (!axes.count)
        return whole;
    Effort trial = {0};
    pooled(graph, whole, axes.count, &trial);
    if (!trial.rereads || axes_extent(axes, &view->shape) <= LARGEST_WHOLE_WINDOW)
        return pooled(graph, whole, axes.count, effort);
    Axes outermost_last = axes_range(0, kept);
    for (int i = axes.count - 1; i >= 0; i--)
        outermost_last = axes_joined(outermost_last, AXES(axes.axis[i]));
    view = with_axes(graph, view, outermost_last);
    for (int i = 0; i < axes.count; i++)
        view = pooled(graph, view, 1, effort);
    return view;
}

static bool can_be_summed(const Node *view, Axes axes) {
    const Node *tensor = view->kind == NODE_VIEW ? view->args[0] : view;
    return view->kind != NODE_CONST && view->value.real == 0 &&
           tensor->shape.rank + axes.count <= MAX_RANK;
}

/* Rounds and scales the tensor behind a view. */
static Node *prepared(Graph *graph, Node *view, bool tf32, double scale) {
    Node *tensor = tf32 ? ir_unary(graph, OP_ROUND_TF32, viewed(view)) : viewed(view);
    tensor = scaled_by_number(graph, OP_MUL, tensor, 1 / scale);
    return view->kind == NODE_VIEW ? ir_with_args(graph, view, &tensor) : tensor;
}

static double scale_for(Axes axes, const Shape *shape) {
    return (double)power_of_two_at_least(axes_extent(axes, shape));
}

Presum presum_of_tensor(Graph *graph, Node *tensor, const Windows *windows, Effort *effort) {
    Node *view = ir_view(graph, tensor, windows->shape, windows->index);
    const Axes axes = varying_axes(view, summed_axes(windows));
    if (axes.count && !can_be_summed(view, axes))
        return (Presum){0};
    const double scale = scale_for(axes, &view->shape);
    const Axes repeated = axes_without(summed_axes(windows), axes);
    return (Presum){
        summed_over(graph, prepared(graph, view, false, scale), windows->kept, axes, effort),
        scale * (double)axes_extent(repeated, &view->shape)};
}

/* The operands' elements, in the kept axes, then the contraction's own, then the windows'. */
static Windows operand_windows(const Node *contraction, const Windows *windows) {
    const int rank = contraction->shape.rank;
    Windows wide = {.kept = windows->kept + contraction->axes};
    wide.shape.rank = windows->shape.rank + contraction->axes;
    Affine moved[MAX_RANK] = {0};
    for (int axis = 0; axis < windows->shape.rank; axis++) {
        const int place = axis < windows->kept ? axis : axis + contraction->axes;
        moved[axis].step[place] = 1;
        wide.shape.dim[place] = windows->shape.dim[axis];
    }
    for (int row = 0; row < rank; row++)
        wide.index[row] = affine_compose(&windows->index[row], windows->shape.rank, moved);
    for (int i = 0; i < contraction->axes; i++) {
        wide.index[rank + i].step[windows->kept + i] = 1;
        wide.shape.dim[windows->kept + i] = contraction->args[0]->shape.dim[rank + i];
    }
    return wide;
}

Presum presum_of_contraction(Graph *graph, const Node *contraction, const Windows *windows,
                             Effort *effort) {
    const bool guarded = contraction->arg_count > CONTRACT_UNSAFE, tf32 = contraction->tf32;
    Node *const *args = contraction->args;
    if (windows->shape.rank + contraction->axes > MAX_RANK ||
        (guarded && !shape_equal(&args[CONTRACT_DIRECT_A]->shape, &args[CONTRACT_A]->shape)))
        return (Presum){0};
    const Windows wide = operand_windows(contraction, windows);
    Node *operands[2], *direct[2], *unsafe = guarded ? args[CONTRACT_UNSAFE] : NULL;
    Axes axes[2];
    for (int i = 0; i < 2; i++) {
        operands[i] = ir_view(graph, args[i], wide.shape, wide.index);
        axes[i] = varying_axes(operands[i], summed_axes(&wide));
        if (!can_be_summed(operands[i], axes[i]))
            return (Presum){0};
    }
    if (axes_without(axes[0], axes[1]).count < axes[0].count)
        return (Presum){0};
    /* Repeats are summed like any other terms, so that the direct pair has the same value. */
    axes[0] = axes_without(summed_axes(&wide), axes[1]);
    for (int axis = wide.kept; axis < wide.shape.rank; axis++)
        if (wide.shape.dim[axis] == 1)
            axes[0] = axes_without(axes[0], AXES(axis));
    if (!can_be_summed(operands[0], axes[0]))
        return (Presum){0};

    double whole_scale = 1;
    for (int i = 0; i < 2; i++) {
        const double scale = scale_for(axes[i], &wide.shape);
        whole_scale *= scale;
        direct[i] =
            ir_view(graph, args[guarded ? CONTRACT_DIRECT_A + i : i], wide.shape, wide.index);
        direct[i] = prepared(graph, direct[i], tf32, scale);
        Node *operand = prepared(graph, operands[i], tf32, scale);
        if (axes[1 - i].count) {
            unsafe = ir_either(graph, unsafe, ir_any_non_finite(graph, viewed(operand)));
            effort->operations += (double)node_elements(viewed(operand));
        }
        operands[i] = summed_over(graph, operand, wide.kept, axes[i], effort);
    }
    effort->operations += (double)node_elements(operands[0]);
    Node *fast = ir_contract(graph, operands[0], operands[1], contraction->axes, false);
    return (Presum){unsafe ? ir_guard_contract(graph, fast, direct[0], direct[1], unsafe) : fast,
                    whole_scale};
}
