/* A convolution is one contract over the axes [n, group, o, spatial..., c, taps...], with no group
 * axis when there is one group.
 *
 * A transposed one is an ordinary one for each phase of its stride. Along an axis, the phases are
 * either joined, as one more axis of the filters right behind the position's, or are contractions
 * of their own. Only rearrangements follow, so what comes next is the epilogue either way. */
#include "lower/formula.h"
#include "lower/window.h"

enum { INPUT, WEIGHT, BIAS, STRIDE, PADDING, DILATION, TRANSPOSED, OUTPUT_PADDING, GROUPS };

/* Each phase is a kernel to compile and launch. */
enum { MAX_PHASES = 64 };

enum { LONGEST_SPREAD = 4 };  /* Taps that one pixel may have as phases. */
enum { LONGEST_SPACED = 13 }; /* Taps, once a dilation has been spelled out. */

typedef struct Convolution {
    Graph *graph;
    Node *input, *given_weight;
    Node *weight, *has_tap; /* Perhaps with zeros between its taps, and where it has none. */
    int spatial;
    int64_t groups, inputs, outputs; /* Channels in each group. */
    bool transposed, tf32;
    Window window[MAX_SPATIAL];
    /* Tap t of a window meets the weight's tap first_tap + t * tap_step + the joined phase. */
    int64_t first_tap[MAX_SPATIAL], tap_step[MAX_SPATIAL], joined_phases[MAX_SPATIAL];
} Convolution;

/* Rounding must not make a result worse than eager's, so it is kept to where cuDNN was seen to
 * round too (tests/gpu/cudnn_rounding.py): with many channels, or with 16 and many pixels. */
static bool rounds_to_tf32(const Call *call) {
    enum { MANY_CHANNELS = 64, SOME_CHANNELS = 16, MANY_PIXELS = 100000 };
    const Node *x = call->arg[INPUT].tensor;
    const int64_t channels = x->shape.dim[1] / max_of(call->arg[GROUPS].integer, 1);
    return call->options->device == BALUN_CUDA && call->options->tf32_convolution &&
           x->dtype == F32 &&
           (channels >= MANY_CHANNELS ||
            (channels >= SOME_CHANNELS && node_elements(x) / x->shape.dim[1] >= MANY_PIXELS));
}

static bool lacks_taps(const Convolution *conv) {
    for (int i = 0; i < conv->spatial; i++)
        if (conv->joined_phases[i] > 1 &&
            conv->weight->shape.dim[2 + i] < conv->window[i].taps * conv->joined_phases[i])
            return true;
    return conv->has_tap->kind != NODE_CONST;
}

static bool lacks_pixels(const Convolution *conv) {
    for (int i = 0; i < conv->spatial; i++) {
        const Window *window = &conv->window[i];
        if (window->padding > 0 || window->count - 1 + window_span(window) - window->padding >
                                       conv->input->shape.dim[2 + i])
            return true;
    }
    return false;
}

/* `other`, with zeros wherever `present` is false at `index`, or does not reach it. */
static Node *masked(Graph *g, Node *other, Node *present, const Affine *index) {
    present = ir_padded_view(g, present, other->shape, index, (Scalar){0});
    return where(g, present, other, like(g, other, 0));
}

static Node *is_not_finite(const Convolution *conv, Node *x) {
    Graph *g = conv->graph;
    return ir_any_non_finite(g, conv->tf32 ? ir_unary(g, OP_ROUND_TF32, x) : x);
}

/* In a transposed convolution, zeros stand for the taps that a phase lacks and for the pixels
 * beyond the edges. Eager forms no such product, so they must not turn an Inf into a NaN. */
static Node *guarded(const Convolution *conv, Node *y, const Affine *image, const Affine *filter) {
    Graph *g = conv->graph;
    Node *pixels = y->args[CONTRACT_A], *filters = y->args[CONTRACT_B], *unsafe = NULL;
    if (lacks_taps(conv)) {
        pixels = masked(g, pixels, conv->has_tap, filter);
        unsafe = is_not_finite(conv, conv->input);
    }
    if (lacks_pixels(conv)) {
        filters = masked(g, filters, ir_full(g, BOOL, conv->input->shape, 1), image);
        unsafe = ir_either(g, unsafe, is_not_finite(conv, conv->given_weight));
    }
    return unsafe ? ir_guard_contract(g, y, pixels, filters, unsafe) : y;
}

static int add_axis(Shape *shape, int64_t extent) {
    shape_append(shape, extent);
    return shape->rank - 1;
}

static Node *contracted(const Convolution *conv) {
    Graph *g = conv->graph;
    Shape shape = {0};
    Affine image[MAX_RANK] = {0}, filter[MAX_RANK] = {0};
    image[0].step[add_axis(&shape, conv->input->shape.dim[0])] = 1;
    if (conv->groups > 1) {
        const int group = add_axis(&shape, conv->groups);
        image[1].step[group] = conv->inputs;
        filter[0].step[group] = conv->transposed ? conv->inputs : conv->outputs;
    }
    filter[conv->transposed].step[add_axis(&shape, conv->outputs)] = 1;
    int position[MAX_SPATIAL];
    for (int i = 0; i < conv->spatial; i++) {
        position[i] = add_axis(&shape, conv->window[i].count);
        if (conv->joined_phases[i] > 1)
            filter[2 + i].step[add_axis(&shape, conv->joined_phases[i])] = 1;
    }
    const int c = add_axis(&shape, conv->inputs);
    image[1].step[c] = filter[!conv->transposed].step[c] = 1;
    for (int i = 0; i < conv->spatial; i++) {
        const int tap = add_axis(&shape, conv->window[i].taps);
        image[2 + i] = window_index(&conv->window[i], position[i], tap);
        filter[2 + i].offset = conv->first_tap[i];
        filter[2 + i].step[tap] = conv->tap_step[i];
    }
    Node *filters = ir_padded_view(g, conv->weight, shape, filter, (Scalar){0});
    Node *y = ir_contract(g, ir_padded_view(g, conv->input, shape, image, (Scalar){0}), filters,
                          1 + conv->spatial, conv->tf32);
    return conv->transposed && y->kind == NODE_CONTRACT && dtype_is_float(y->dtype)
               ? guarded(conv, y, image, filter)
               : y;
}

/* In a transposed convolution, input i reaches output i * stride - padding + tap * dilation. So
 * the outputs j * stride + phase meet every few taps, and successive inputs. With stride 2, no
 * padding and 3 taps, output 2j is x[j-1] w[2] + x[j] w[0], and output 2j + 1 is x[j] w[1]. */
static Convolution phase_of(Convolution conv, int axis, int64_t phase) {
    const Window whole = conv.window[axis];
    const int64_t common = greatest_common_divisor(whole.stride, whole.dilation);
    const int64_t period = whole.stride / common;
    int64_t last = whole.taps - 1;
    while (last >= 0 && (phase + whole.padding - last * whole.dilation) % whole.stride)
        last--;
    conv.first_tap[axis] = last;
    conv.tap_step[axis] = -period;
    conv.window[axis] = (Window){
        .count = ceil_div(whole.count, whole.stride),
        .taps = floor_div(last, period) + 1,
        .stride = 1,
        .padding = (last * whole.dilation - phase - whole.padding) / whole.stride,
        .dilation = whole.dilation / common,
    };
    return conv;
}

/* Spells a dilation out, as zeros between the elements along `axis`. */
static Node *spaced_out(Graph *g, Node *x, int axis, int64_t dilation) {
    Shape spaced = x->shape, shape = {0};
    Affine index[MAX_RANK] = {0};
    for (int row = 0; row < x->shape.rank; row++) {
        add_axis(&shape, x->shape.dim[row]);
        if (row == axis)
            add_axis(&shape, 1);
    }
    for (int row = 0; row < shape.rank; row++)
        index[row].step[row] = 1;
    x = ir_reshape(g, x, shape);
    shape.dim[axis + 1] = dilation;
    spaced.dim[axis] *= dilation;
    return ir_reshape(g, ir_padded_view(g, x, shape, index, (Scalar){0}), spaced);
}

static void remove_dilation(Convolution *conv, int axis) {
    Window *window = &conv->window[axis];
    conv->weight = spaced_out(conv->graph, conv->weight, 2 + axis, window->dilation);
    conv->has_tap = spaced_out(conv->graph, conv->has_tap, 2 + axis, window->dilation);
    window->taps = window_span(window);
    window->dilation = 1;
}

/* Makes the phases of an undilated axis share their windows. With stride 2, no padding and 3 taps,
 * output 2j + p is x[j-1] w[2 + p] + x[j] w[p], where w[3] is 0. Returns how many results precede
 * the first output: none, unless starting early saves a tap and `saves_taps`. */
static int64_t join_phases(Convolution *conv, int axis, bool saves_taps) {
    const Window whole = conv->window[axis];
    const int64_t stride = whole.stride, late = floor_mod(-whole.padding, stride);
    const int64_t taps = ceil_div(whole.taps + (saves_taps ? 0 : late), stride);
    const int64_t early = late + whole.taps <= taps * stride ? 0 : stride - late;
    const int64_t reach = ceil_div(whole.padding - early, stride);
    conv->joined_phases[axis] = stride;
    conv->first_tap[axis] = (taps - 1 - reach) * stride + whole.padding - early;
    conv->tap_step[axis] = -stride;
    conv->window[axis] =
        (Window){ceil_div(early + whole.count, stride), taps, 1, taps - 1 - reach, 1};
    return early;
}

/* Joined phases share their pixels and are stored side by side, but may multiply by zeros. That is
 * free while the stores take longer, and tensor cores have products to spare. */
static bool can_afford_zeros(const Convolution *conv) {
    const double free_products = 128, most_waste = 2.5;
    double products = (double)conv->inputs, waste = 1;
    for (int axis = 0; axis < conv->spatial; axis++) {
        const Window *window = &conv->window[axis];
        const bool joins = window->dilation == 1 || axis == conv->spatial - 1;
        const int64_t taps = ceil_div(joins ? window_span(window) : window->taps, window->stride);
        products *= (double)taps;
        if (joins)
            waste *= (double)(taps * window->stride) / (double)window->taps;
    }
    return products <= free_products || waste <= most_waste;
}

/* The contractions of the phases that stay apart, end to end along the first axis. */
static Node *separate_phases(const Convolution *conv, const Shape *apart) {
    Node *parts[MAX_PHASES];
    const Affine place = row_major(apart);
    const int count = (int)shape_elements(apart);
    for (int i = 0; i < count; i++) {
        Convolution part = *conv;
        for (int axis = 0; axis < conv->spatial; axis++)
            if (conv->joined_phases[axis] == 1)
                part = phase_of(part, axis, i / place.step[axis] % apart->dim[axis]);
        parts[i] = contracted(&part);
    }
    return ir_concat(conv->graph, parts, count, 0);
}

/* Moves each axis of separate phases out of the batch, to behind its positions. */
static Node *interleaved(const Convolution *conv, Node *parts, const Shape *apart) {
    const int64_t batch = conv->input->shape.dim[0];
    const Affine place = row_major(apart);
    Shape shape = {0};
    Affine index[MAX_RANK] = {0};
    index[0].step[add_axis(&shape, batch)] = 1;
    int row = 1;
    for (; row < 2 + (conv->groups > 1); row++)
        index[row].step[add_axis(&shape, parts->shape.dim[row])] = 1;
    for (int axis = 0; axis < conv->spatial; axis++) {
        for (const int end = row + 1 + (conv->joined_phases[axis] > 1); row < end; row++)
            index[row].step[add_axis(&shape, parts->shape.dim[row])] = 1;
        if (apart->dim[axis] > 1)
            index[0].step[add_axis(&shape, apart->dim[axis])] = place.step[axis] * batch;
    }
    return ir_view(conv->graph, parts, shape, index);
}

static Node *by_phases(Convolution conv, const Call *call) {
    /* The CPU's float32 convolutions step over the taps that a phase lacks. */
    const bool skips = call->options->device != BALUN_CUDA && conv.input->dtype == F32;
    const bool zeros = skips || can_afford_zeros(&conv);
    int spare_axes = MAX_RANK - (3 + (conv.groups > 1) + 2 * conv.spatial);
    Shape result = SHAPE(conv.input->shape.dim[0], conv.groups * conv.outputs);
    result.rank += conv.spatial;
    Shape uncropped = result, apart = {.rank = conv.spatial};
    Affine crop[MAX_RANK] = {{.step = {1}}, {.step = {0, 1}}};
    for (int axis = conv.spatial - 1; axis >= 0; axis--) {
        const Window whole = conv.window[axis];
        REQUIRE(whole.stride > 0);
        /* Phases that stay apart along a row would each write a part of every sector. */
        const bool spaces = skips || (zeros && axis == conv.spatial - 1);
        const bool joins =
            whole.stride > 1 && spare_axes > 0 &&
            (whole.dilation == 1 || (spaces && window_span(&whole) <= LONGEST_SPACED)) &&
            (zeros || whole.taps % whole.stride == 0);
        if (joins && whole.dilation > 1)
            remove_dilation(&conv, axis);
        const int64_t early = joins ? join_phases(&conv, axis, !skips) : 0;
        spare_axes -= joins;
        apart.dim[axis] = joins ? 1 : whole.stride;
        result.dim[2 + axis] = whole.count;
        uncropped.dim[2 + axis] = round_up(early + whole.count, whole.stride);
        crop[2 + axis].offset = early;
        crop[2 + axis].step[2 + axis] = 1;
    }
    Node *y = interleaved(&conv, separate_phases(&conv, &apart), &apart);
    return ir_view(conv.graph, ir_reshape(conv.graph, y, uncropped), result, crop);
}

static Node *ordinary(const Convolution *conv) {
    Node *y = contracted(conv);
    return conv->groups > 1 ? merge_with_next(conv->graph, y, 1) : y;
}

static Window window_along(const Call *call, int axis, int axes) {
    const int64_t extent = call->arg[INPUT].tensor->shape.dim[2 + axis];
    Window window = {.taps = call->arg[WEIGHT].tensor->shape.dim[2 + axis],
                     .stride = window_argument(&call->arg[STRIDE], "stride", axis, axes, 1),
                     .padding = window_argument(&call->arg[PADDING], "padding", axis, axes, 0),
                     .dilation = window_argument(&call->arg[DILATION], "dilation", axis, axes, 1)};
    DEMAND(window.taps > 0, "the weight must have at least one tap");
    if (!call->arg[TRANSPOSED].integer) {
        window.count = window_count(&window, extent, false);
        return window;
    }
    const int64_t extra =
        window_argument(&call->arg[OUTPUT_PADDING], "output padding", axis, axes, 0);
    DEMAND(extra < max_of(window.stride, window.dilation),
           "the output padding must be less than the stride or the dilation");
    window.count = (extent - 1) * window.stride - 2 * window.padding + window_span(&window) + extra;
    DEMAND(window.count > 0, "the padding leaves no output");
    /* With one pixel, any stride gives the same, and this one forms no product with padding. */
    const Shape *image = &call->arg[INPUT].tensor->shape;
    if (axes_extent(axes_range(2, image->rank), image) == 1 && window.dilation == 1 &&
        window.taps <= LONGEST_SPREAD)
        window.stride = window.taps;
    return window;
}

static Convolution convolution_of(const Call *call) {
    Graph *g = call->graph;
    Node *x = call->arg[INPUT].tensor, *w = call->arg[WEIGHT].tensor;
    demand_same_dtype(x, w);
    DEMAND(x->dtype != BOOL, "it is not defined on bool");
    DEMAND(x->shape.rank == w->shape.rank && x->shape.rank >= 3 && x->shape.rank <= 2 + MAX_SPATIAL,
           "the input and the weight must both have 3, 4 or 5 axes");
    Convolution conv = {g,
                        widened(g, x),
                        widened(g, w),
                        widened(g, w),
                        ir_full(g, BOOL, w->shape, 1),
                        x->shape.rank - 2,
                        call->arg[GROUPS].integer,
                        .transposed = call->arg[TRANSPOSED].integer,
                        .tf32 = rounds_to_tf32(call)};
    DEMAND(conv.groups > 0 && conv.groups <= w->shape.dim[0] && w->shape.dim[0] % conv.groups == 0,
           "the groups must divide the weight's first size");
    conv.inputs = conv.transposed ? w->shape.dim[0] / conv.groups : w->shape.dim[1];
    conv.outputs = conv.transposed ? w->shape.dim[1] : w->shape.dim[0] / conv.groups;
    DEMAND(x->shape.dim[1] == conv.groups * conv.inputs, "the input must have %lld channels",
           (long long)(conv.groups * conv.inputs));

    Shape result = SHAPE(x->shape.dim[0], conv.groups * conv.outputs);
    int64_t phases = 1;
    for (int axis = 0; axis < conv.spatial; axis++) {
        conv.window[axis] = window_along(call, axis, conv.spatial);
        conv.tap_step[axis] = conv.joined_phases[axis] = 1;
        shape_append(&result, conv.window[axis].count);
        phases *= conv.transposed ? conv.window[axis].stride : 1;
        if (phases > MAX_PHASES)
            fail(BALUN_UNSUPPORTED, "the strides' product can be at most %d", MAX_PHASES);
    }
    check_shape(&result);
    return conv;
}

static Value lower_convolution(const Call *call) {
    Graph *g = call->graph;
    const Convolution conv = convolution_of(call);
    Node *y = conv.transposed ? by_phases(conv, call) : ordinary(&conv);
    Node *bias = call->arg[BIAS].tensor;
    if (bias) {
        demand_same_dtype(call->arg[INPUT].tensor, bias);
        demand_shape(g, "the bias", bias, SHAPE(y->shape.dim[1]));
        y = add(g, y, ir_spread(g, widened(g, bias), y->shape, AXES(1)));
    }
    return tensor_value(ir_cast(g, y, call->arg[INPUT].tensor->dtype));
}

const Operator convolution_operators[] = {
    {"convolution",
     "Tensor input, Tensor weight, Tensor? bias=none, int[] stride=1, int[] padding=0, "
     "int[] dilation=1, bool transposed=false, int[] output_padding=0, int groups=1",
     lower_convolution},
    {0},
};
