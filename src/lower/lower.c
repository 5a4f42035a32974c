/* Evaluates a program's terms in order: sizes come to integers, and tensors to nodes. */
#include "lower/lower.h"

#include "ir/attention.h"
#include "lower/operator.h"

#include <string.h>

enum { MOST_NODES = 1 << 19 }; /* Each takes a few kilobytes to compile. */

typedef struct Lowering {
    const Program *program;
    const balun_options *options;
    Graph *graph;
    Value *values; /* By term. */
    /* Where a failure is to be reported. */
    int line;
    const Term *term;
} Lowering;

static const Value *part_values(const Lowering *lowering, const Term *term) {
    Value *parts = NEW_ARRAY(lowering->graph->arena, Value, term->count);
    for (int i = 0; i < term->count; i++)
        parts[i] = lowering->values[term->parts[i]];
    return parts;
}

static void bind_sizes(const Program *program, const balun_options *options, Value *values) {
    DEMAND(options->size_count == 0 || (options->size_count > 0 && options->sizes),
           "the options' sizes are null, or their count is negative");
    for (int i = 0; i < options->size_count; i++) {
        const char *name = options->sizes[i].name;
        DEMAND(name, "the name of the options' size %d is null", i);
        const int term = program_find(program, name);
        DEMAND(term >= 0 && program->terms.items[term].kind == TERM_SIZE,
               "the program has no size named '%.128s'", name);
        DEMAND(values[term].kind == VALUE_NONE || values[term].integer == options->sizes[i].value,
               "the size '%s' is given two values", name);
        values[term] = integer_value(options->sizes[i].value);
    }
}

static int64_t calculate(const Value *left, char sign, const Value *right) {
    DEMAND(left->kind == VALUE_INTEGER && right->kind == VALUE_INTEGER,
           "'%c' takes integers; for tensors, call an operator such as add", sign);
    const int64_t a = left->integer, b = right->integer;
    int64_t result = 0;
    bool overflows;
    if (sign == '+') {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (sign == '-') {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (sign == '*') {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else {
        DEMAND(b != 0, "%lld is divided by zero", (long long)a);
        overflows = a == INT64_MIN && b == -1;
        if (!overflows) {
            const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
            result = sign == '/' ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
        }
    }
    DEMAND(!overflows, "%lld %c %lld does not fit in 64 bits", (long long)a, sign, (long long)b);
    return result;
}

static bool is_number(const Value *value) {
    return value->kind == VALUE_INTEGER || value->kind == VALUE_REAL;
}

/* Reals add, subtract and multiply, for factors such as 1 / (n - 1). */
static Value arithmetic(const Value *left, char sign, const Value *right) {
    const bool any_real = left->kind == VALUE_REAL || right->kind == VALUE_REAL;
    if (!any_real || !is_number(left) || !is_number(right) || !strchr("+-*", sign))
        return integer_value(calculate(left, sign, right));
    const double a = left->real, b = right->real;
    return real_value(sign == '+' ? a + b : sign == '-' ? a - b : a * b);
}

/* A sufficient test: no two axes interleave. */
static bool elements_are_distinct(const Shape *shape, const Affine *strides) {
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t inner_reach = 0;
        for (int other = 0; other < shape->rank; other++)
            if (other != axis && strides->step[other] <= strides->step[axis])
                inner_reach += strides->step[other] * (shape->dim[other] - 1);
        if (shape->dim[axis] > 1 && strides->step[axis] <= inner_reach)
            return shape_elements(shape) == 0;
    }
    return true;
}

static Layout layout_from(const balun_layout *layouts, int index, DType dtype, const Shape *shape) {
    const balun_layout given = layouts ? layouts[index] : (balun_layout){0};
    Layout layout = {row_major(shape), given.alignment ? given.alignment : dtype_size(dtype)};
    DEMAND(layout.alignment >= dtype_size(dtype) && !(layout.alignment & (layout.alignment - 1)),
           "the alignment %d is not a power of two of at least one element", layout.alignment);
    for (int axis = 0; given.strides && axis < shape->rank; axis++) {
        if (shape->dim[axis] <= 1)
            continue;
        const int64_t stride = given.strides[axis];
        DEMAND(stride >= 0 && stride <= 256 * MAX_ELEMENTS / shape->dim[axis],
               "the stride %lld is negative, or spans more than 2^48 elements", (long long)stride);
        layout.strides.step[axis] = stride;
    }
    return layout;
}

static Node *lower_input(const Lowering *lowering, const Term *term) {
    const DType dtype = dtype_named(term->word);
    const Shape shape = shape_from(&lowering->values[term->parts[0]]);
    const int index = lowering->graph->inputs.count;
    Layout layout = layout_from(lowering->options->inputs, index, dtype, &shape);
    layout.frozen = lowering->options->frozen && lowering->options->frozen[index];
    return ir_input(lowering->graph, dtype, shape, layout);
}

static Value lower_call(const Lowering *lowering, const Term *term) {
    const Value result = (is_foreach(term->word) ? lower_foreach : apply_operator)(
        &(Call){lowering->graph, lowering->options}, term->word, part_values(lowering, term),
        term->count);
    if (lowering->graph->nodes.count > MOST_NODES)
        fail(BALUN_UNSUPPORTED, "the program comes to more than %d primitive operations: split it",
             MOST_NODES);
    if (result.tensor)
        check_shape(&result.tensor->shape);
    return result;
}

static Value evaluate(const Lowering *lowering, const Term *term) {
    Value first = term->count ? lowering->values[term->parts[0]] : (Value){0};
    switch (term->kind) {
    case TERM_NONE: break;
    case TERM_BOOLEAN:
        return (Value){VALUE_BOOLEAN, .integer = term->integer, .real = (double)term->integer};
    case TERM_INTEGER: return integer_value(term->integer);
    case TERM_REAL: return real_value(term->real);
    case TERM_STRING: return (Value){VALUE_STRING, .string = term->word};
    case TERM_LIST:
        return (Value){VALUE_LIST, .count = term->count, .items = part_values(lowering, term)};
    case TERM_KEYWORD: first.keyword = term->word; return first;
    case TERM_ARITHMETIC:
        return arithmetic(&first, (char)term->integer, &lowering->values[term->parts[1]]);
    case TERM_ITEM:
        DEMAND(first.items && term->integer < first.count, "there is no item %lld among %d results",
               (long long)term->integer, first.count);
        return first.items[term->integer];
    case TERM_SIZE:
        first = lowering->values[term - lowering->program->terms.items];
        DEMAND(first.kind == VALUE_INTEGER,
               "this size has no value: give it one in the options' sizes");
        return first;
    case TERM_INPUT: return tensor_value(lower_input(lowering, term));
    case TERM_CALL: return lower_call(lowering, term);
    }
    return (Value){VALUE_NONE};
}

static Node *effect_tensor(Lowering *lowering, const Effect *effect) {
    lowering->line = effect->line;
    Node *tensor = lowering->values[effect->term].tensor;
    DEMAND(tensor,
           "an output or update must be one tensor; choose among several results as in t.0");
    return tensor;
}

static void lower_effects(Lowering *lowering) {
    const Program *program = lowering->program;
    Graph *graph = lowering->graph;
    for (int i = 0; i < program->outputs.count; i++) {
        Node *node = effect_tensor(lowering, &program->outputs.items[i]);
        const Layout layout = layout_from(lowering->options->outputs, i, node->dtype, &node->shape);
        DEMAND(elements_are_distinct(&node->shape, &layout.strides),
               "the strides of output %d make its elements overlap", i);
        PUSH(graph->arena, graph->outputs, (Output){node, layout});
    }
    for (int i = 0; i < program->updates.count; i++) {
        const Effect *update = &program->updates.items[i];
        const Value contents = tensor_value(effect_tensor(lowering, update));
        const Node *input = lowering->values[update->input].tensor;
        DEMAND(!input->frozen, "the input '%s' is frozen, and cannot be updated",
               program->terms.items[update->input].name);
        if (!elements_are_distinct(&input->shape,
                                   &graph->inputs.items[input->index].layout.strides))
            fail(BALUN_UNSUPPORTED, "the strides of the updated input '%s' make its axes overlap",
                 program->terms.items[update->input].name);
        PUSH(graph->arena, graph->updates,
             (Update){input->index, operand_as(graph, &contents, input->dtype, input->shape)});
    }
}

static void lower_all(void *context) {
    Lowering *lowering = context;
    for (int index = 0; index < lowering->program->terms.count; index++) {
        lowering->term = &lowering->program->terms.items[index];
        lowering->line = lowering->term->line;
        lowering->values[index] = evaluate(lowering, lowering->term);
    }
    lowering->term = NULL;
    lower_effects(lowering);
}

/* "line 4: mm(f32[2, 3], f32[4, 5]): " */
static const char *failure_site(const Lowering *lowering) {
    const Term *term = lowering->term;
    Text site = {.arena = lowering->graph->arena};
    if (lowering->line)
        text_add(&site, "line %d: ", lowering->line);
    if (term && term->kind == TERM_CALL) {
        text_add(&site, "%s(", term->word);
        for (int i = 0; i < term->count && i <= MAX_PARAMETERS; i++) {
            text_add(&site, "%s", i ? ", " : "");
            value_print(&lowering->values[term->parts[i]], &site);
        }
        text_add(&site, "): ");
    } else if (term && term->name) {
        text_add(&site, "%s: ", term->name);
    }
    return text_string(&site);
}

void lower_program(const Program *program, const balun_options *options, Graph *graph) {
    graph->sizes_vary = options->sizes_vary;
    graph->widest_attention = options->device == BALUN_CUDA ? CUDA_WIDEST_ATTENTION : 0;
    Lowering lowering = {program, options, graph,
                         NEW_ARRAY(graph->arena, Value, program->terms.count)};
    bind_sizes(program, options, lowering.values);
    const balun_status status = attempt(lower_all, &lowering);
    if (status)
        fail(status, "%s%s", failure_site(&lowering), balun_error_message());
}
