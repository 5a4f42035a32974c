/* A convolution is one contract over the axes [n, group, o, spatial..., c, taps...], with no group
 * axis when there is one group. A transposed one is an ordinary one for each phase of its stride.
 */
#include "lower/formula.h"
#include "lower/window.h"

enum { INPUT, WEIGHT, BIAS, STRIDE, PADDING, DILATION, TRANSPOSED, OUTPUT_PADDING, GROUPS };

/* Each phase is a kernel to compile and launch. */
enum { MAX_PHASES = 64 };

typedef struct Convolution {
    Graph *graph;
    Node *input, *weight;
    int spatial;
    int64_t groups, inputs, outputs; /* Channels in each group. */
    bool transposed, tf32;
    Window window[MAX_SPATIAL];
    /* Tap t of a window meets the weight's tap first_tap + t * tap_step. */
    int64_t first_tap[MAX_SPATIAL], tap_step[MAX_SPATIAL];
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

static Node *contracted(const Convolution *conv) {
    Graph *g = conv->graph;
    const bool grouped = conv->groups > 1;
    const int group = 1, o = 1 + grouped, c = o + 1 + conv->spatial;
    Shape shape = SHAPE(conv->input->shape.dim[0], conv->groups);
    shape.rank = c + 1 + conv->spatial;
    shape.dim[o] = conv->outputs;
    shape.dim[c] = conv->inputs;

    Affine image[MAX_RANK] = {0}, filter[MAX_RANK] = {0};
    image[0].step[0] = image[1].step[c] = 1;
    filter[0].step[conv->transposed ? c : o] = filter[1].step[conv->transposed ? o : c] = 1;
    if (grouped) {
        image[1].step[group] = conv->inputs;
        filter[0].step[group] = conv->transposed ? conv->inputs : conv->outputs;
    }
    for (int i = 0; i < conv->spatial; i++) {
        const int position = o + 1 + i, tap = c + 1 + i;
        shape.dim[position] = conv->window[i].count;
        shape.dim[tap] = conv->window[i].taps;
        image[2 + i] = window_index(&conv->window[i], position, tap);
        filter[2 + i].offset = conv->first_tap[i];
        filter[2 + i].step[tap] = conv->tap_step[i];
    }
    Node *y = ir_contract(g, ir_padded_view(g, conv->input, shape, image, (Scalar){0}),
                          ir_view(g, conv->weight, shape, filter), 1 + conv->spatial, conv->tf32);
    return grouped ? merge_with_next(g, y, group) : y;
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

/* Interleaves the phases of each spatial axis from `axis` on. */
static Node *by_phases(const Convolution *conv, int axis) {
    if (axis == conv->spatial || axis == MAX_SPATIAL)
        return contracted(conv);
    Graph *g = conv->graph;
    const Window *whole = &conv->window[axis];
    Node *phases[MAX_PHASES];
    for (int phase = 0; phase < whole->stride; phase++) {
        const Convolution part = phase_of(*conv, axis, phase);
        phases[phase] = with_axis(g, by_phases(&part, axis + 1), 3 + axis);
    }
    Node *y = merge_with_next(g, ir_concat(g, phases, (int)whole->stride, 3 + axis), 2 + axis);
    return ir_slice(g, y, 2 + axis, 0, whole->count, 1);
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
        conv.tap_step[axis] = 1;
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
    Node *y = conv.transposed ? by_phases(&conv, 0) : contracted(&conv);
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
