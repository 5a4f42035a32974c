/* Averaging ahead of a contraction: pool(conv(x, w) + bias) becomes conv(pool(x), w) + bias.
 *
 * Legal where a float sum runs over an unpadded view of a contraction, plus any biases, and only
 * one operand varies along the summed axes. It is done where that saves work and nothing else needs
 * the full result.
 *
 * - The operand is scaled by a power of two before it is summed. That is exact, so small integers
 *   stay exact, and no sum exceeds its largest term.
 * - A TF32 contraction rounds its operands before the sum, as it would have, and not after.
 * - Inf * a + Inf * -b is NaN where Inf * (a - b) is not, so the direct contraction runs instead
 *   whenever the other operand, the weights, holds a value that is not finite. */
#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"
#include "rewrite/pass.h"
#include "rewrite/steps.h"

#include <math.h>

enum { MOST_BIASES = 4 };

/* Tensor cores make a TF32 filter this much cheaper than one at full precision. */
static const double TF32_ADVANTAGE = 8, LEAST_SAVING = 1.5;

/* A sum of a contraction and biases, with all of them as views in the axes of the summed node. */
typedef struct Pattern {
    const Node *sum, *contraction;
    Node *biases[MOST_BIASES];
    int bias_count;
    bool shared, padded;
    Shape shape; /* The result's axes, then the contraction's summed axes, then the window. */
    Node *data, *weights; /* Of that shape. */
    int data_argument;
    Axes window;
} Pattern;

static bool varies_along_any(const Node *node, Axes axes) {
    for (int i = 0; i < axes.count; i++)
        if (node_varies_along(node, axes.axis[i]))
            return true;
    return false;
}

/* The argument of a sum that leads to a contraction, or -1. */
static int product_argument(const Node *add, int depth) {
    if (add->kind != NODE_MAP || add->op != OP_ADD || depth == MOST_BIASES)
        return -1;
    for (int i = 0; i < 2; i++) {
        const Node *arg = viewed(add->args[i]);
        if (arg->kind == NODE_CONTRACT || product_argument(arg, depth + 1) >= 0)
            return i;
    }
    return -1;
}

/* Follows the summed node down to a contraction, whose element `index` then gives. */
static bool find_contraction(const Pass *pass, Pattern *pattern, Affine *index) {
    const Node *node = pattern->sum->args[0];
    const Shape summed = node->shape;
    for (int axis = 0; axis < summed.rank; axis++)
        index[axis].step[axis] = 1;
    while (true) {
        pattern->shared |= pass->uses[node->id] > 1;
        if (node->kind == NODE_CONTRACT)
            break;
        if (node->kind == NODE_VIEW) {
            Affine inner[MAX_RANK] = {0};
            for (int row = 0; row < node->args[0]->shape.rank; row++)
                inner[row] = affine_compose(&node->view[row], node->shape.rank, index);
            for (int row = 0; row < MAX_RANK; row++)
                index[row] = inner[row];
            pattern->padded |= node->padded;
            node = node->args[0];
            continue;
        }
        const int product = product_argument(node, pattern->bias_count);
        if (product < 0)
            return false;
        pattern->biases[pattern->bias_count++] = ir_padded_view(
            pass->graph, pass->version[node->args[1 - product]->id], summed, index, (Scalar){0});
        node = node->args[product];
    }
    pattern->contraction = node;
    return node->arg_count == 2 && summed.rank + node->axes <= MAX_RANK;
}

/* Reads both operands in the pattern's shape. False unless just one varies along the window. */
static bool split_operands(const Pass *pass, Pattern *pattern, const Affine *index) {
    const Node *contraction = pattern->contraction, *sum = pattern->sum;
    const int kept = sum->shape.rank, rank = contraction->shape.rank;
    Affine rows[MAX_RANK] = {0}, moved[MAX_RANK] = {0};
    pattern->shape = sum->shape;
    for (int i = 0; i < contraction->axes; i++) {
        rows[rank + i].step[kept + i] = 1;
        shape_append(&pattern->shape, contraction->args[0]->shape.dim[rank + i]);
    }
    pattern->window = axes_range(pattern->shape.rank, pattern->shape.rank + sum->axes);
    for (int axis = 0; axis < kept + sum->axes; axis++) {
        moved[axis].step[axis < kept ? axis : pattern->shape.rank] = 1;
        if (axis >= kept)
            shape_append(&pattern->shape, sum->args[0]->shape.dim[axis]);
    }
    for (int row = 0; row < rank; row++)
        rows[row] = affine_compose(&index[row], kept + sum->axes, moved);
    Node *operands[2];
    for (int i = 0; i < 2; i++)
        operands[i] =
            ir_view(pass->graph, pass->version[contraction->args[i]->id], pattern->shape, rows);
    pattern->data_argument = varies_along_any(operands[CONTRACT_B], pattern->window);
    pattern->data = operands[pattern->data_argument];
    pattern->weights = operands[1 - pattern->data_argument];
    for (int i = 0; i < pattern->bias_count; i++)
        if (varies_along_any(pattern->biases[i], axes_range(kept, kept + sum->axes)))
            return false;
    return varies_along_any(pattern->data, pattern->window) &&
           !varies_along_any(pattern->weights, pattern->window) && pattern->data->value.real == 0 &&
           pattern->weights->value.real == 0;
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : magnitude(a);
}

/* The pooled tensor has an element for each place in the data where a window starts. Along each
 * axis of the data those lie on a grid: every second pixel for a 1x1 filter and a pool of 2, and
 * every pixel for a 3x3 one. */
typedef struct Pooling {
    Shape windows;            /* The pooled tensor's axes, then the window's. */
    Affine source[MAX_RANK];  /* The data's element, in those axes. */
    Affine operand[MAX_RANK]; /* The pooled tensor's element, in the axes of the new contraction. */
    Shape contracted;
    Node *tensor; /* Behind the data's view. */
} Pooling;

static void lay_out_pooling(const Pattern *pattern, Pooling *pooling) {
    const Node *data = pattern->data;
    pooling->tensor = viewed(pattern->data);
    pooling->contracted = pattern->shape;
    pooling->contracted.rank -= pattern->window.count;
    const int rank = pooling->tensor->shape.rank;
    for (int row = 0; row < rank; row++) {
        Affine start = {0};
        start.step[row] = 1;
        if (data->kind == NODE_VIEW)
            start = data->view[row];
        const Interval range = affine_range(&start, &pooling->contracted);
        int64_t grid = 0;
        for (int axis = 0; axis < pooling->contracted.rank; axis++)
            grid = common_divisor(grid, start.step[axis]);
        grid = max_of(grid, 1);
        shape_append(&pooling->windows, (range.high - range.low) / grid + 1);
        pooling->source[row].offset = range.low;
        pooling->source[row].step[row] = grid;
        for (int i = 0; i < pattern->window.count; i++)
            pooling->source[row].step[rank + i] = start.step[pattern->window.axis[i]];
        pooling->operand[row].offset = (start.offset - range.low) / grid;
        for (int axis = 0; axis < pooling->contracted.rank; axis++)
            pooling->operand[row].step[axis] = start.step[axis] / grid;
    }
    for (int i = 0; i < pattern->window.count; i++)
        shape_append(&pooling->windows, pattern->shape.dim[pattern->window.axis[i]]);
}

static bool saves_work(const Pattern *pattern, const Pooling *pooling) {
    const Node *contraction = pattern->contraction;
    const double before = (double)node_elements(contraction->args[0]);
    const double after = (double)shape_elements(&pooling->contracted) +
                         (double)shape_elements(&pooling->windows) +
                         (double)node_elements(viewed(pattern->weights));
    /* With one tap the contraction is bound by memory, where tensor cores do not help. */
    const bool rereads = shape_elements(&pooling->windows) > node_elements(pooling->tensor);
    return before >= after * (contraction->tf32 && rereads ? TF32_ADVANTAGE : LEAST_SAVING);
}

/* `node` at the first position of its last `axes` axes, which leave the shape. */
static Node *without_last_axes(Graph *graph, Node *node, int axes) {
    Shape shape = node->shape;
    shape.rank -= axes;
    Affine index[MAX_RANK] = {0};
    for (int axis = 0; axis < shape.rank; axis++)
        index[axis].step[axis] = 1;
    return ir_view(graph, node, shape, index);
}

/* `operand`, reading `tensor` in place of the one behind its view. */
static Node *reading(Graph *graph, Node *operand, Node *tensor) {
    return operand->kind == NODE_VIEW ? ir_with_args(graph, operand, &tensor) : tensor;
}

static Node *with_number(Graph *graph, Op op, Node *x, double number) {
    return number == 1 ? x : ir_binary(graph, op, x, ir_full(graph, x->dtype, x->shape, number));
}

/* The sum of the contraction over the window, times `shrink`. */
static Node *pooled_contraction(Graph *graph, const Pattern *pattern, const Pooling *pooling,
                                double shrink) {
    Node *data = pooling->tensor, *weights = viewed(pattern->weights);
    if (pattern->contraction->tf32) {
        data = ir_unary(graph, OP_ROUND_TF32, data);
        weights = ir_unary(graph, OP_ROUND_TF32, weights);
    }
    data = with_number(graph, OP_MUL, data, shrink);
    Node *windows = ir_padded_view(graph, data, pooling->windows, pooling->source, (Scalar){0});
    Node *pooled = ir_reduce(graph, REDUCE_SUM, windows, pattern->window.count);

    const int first = pattern->data_argument;
    Node *direct[2], *operands[2];
    direct[first] = reading(graph, pattern->data, data);
    direct[1 - first] = reading(graph, pattern->weights, weights);
    operands[first] = ir_view(graph, pooled, pooling->contracted, pooling->operand);
    operands[1 - first] = without_last_axes(graph, direct[1 - first], pattern->window.count);
    Node *contraction =
        ir_contract(graph, operands[0], operands[1], pattern->contraction->axes, false);
    return ir_guard_contract(graph, contraction, direct[0], direct[1],
                             ir_any_non_finite(graph, weights));
}

/* The new form of sum / divisor, or NULL. */
static Node *averaged_first(const Pass *pass, const Node *sum, double divisor) {
    Graph *graph = pass->graph;
    Pattern pattern = {.sum = sum};
    Affine index[MAX_RANK] = {0};
    if (!find_contraction(pass, &pattern, index))
        return NULL;
    if (pattern.padded) {
        graph_note(graph, "kept a sum after its contraction: its windows are padded");
        return NULL;
    }
    if (!split_operands(pass, &pattern, index) ||
        viewed(pattern.data)->shape.rank + pattern.window.count > MAX_RANK)
        return NULL;
    Pooling pooling = {0};
    lay_out_pooling(&pattern, &pooling);
    if (pattern.shared || !saves_work(&pattern, &pooling)) {
        graph_note(graph, pattern.shared
                              ? "kept a sum after its contraction: the full result is needed too"
                              : "kept a sum after its contraction: summing first saves too little");
        return NULL;
    }

    const int64_t window = axes_extent(pattern.window, &pattern.shape);
    const double scale = (double)power_of_two_at_least(window);
    Node *result = pooled_contraction(graph, &pattern, &pooling, 1 / scale);
    result = with_number(graph, OP_DIV, result, divisor / scale);
    for (int i = pattern.bias_count - 1; i >= 0; i--) {
        Node *bias = without_last_axes(graph, pattern.biases[i], sum->axes);
        result = ir_binary(graph, OP_ADD, result,
                           with_number(graph, OP_MUL, bias, (double)window / divisor));
    }
    graph_note(graph, formatted(graph->arena, "summed windows of %lld ahead of their contraction",
                                (long long)window));
    return result;
}

static bool is_float_sum(const Node *node) {
    return node->kind == NODE_REDUCE && node->reducer == REDUCE_SUM && dtype_is_float(node->dtype);
}

/* Whether `node` is the one user of a sum, and divides it by a count. */
static bool is_average(const Pass *pass, const Node *node) {
    if (node->kind != NODE_MAP || node->op != OP_DIV || !is_float_sum(node->args[0]) ||
        node->args[1]->kind != NODE_CONST || pass->uses[node->args[0]->id] > 1)
        return false;
    return node->args[1]->value.real >= 1 && node->args[1]->value.real <= 0x1p60;
}

static Node *visit(void *context, Node *node) {
    const Pass *pass = context;
    if (is_average(pass, node))
        return averaged_first(pass, node->args[0], node->args[1]->value.real);
    return is_float_sum(node) ? averaged_first(pass, node, 1) : NULL;
}

void average_before_contracting(Graph *graph) {
    Pass pass = pass_start(graph);
    pass_run(&pass, visit, &pass);
}
