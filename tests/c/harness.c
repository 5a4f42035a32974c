#include "harness.h"

#include "base/integers.h"
#include "base/poison.h"
#include "ir/evaluate.h"
#include "rewrite/rewrite.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static Arena case_arena;
static Case *current;

Case *case_start(const char *name_format, ...) {
    char name[256];
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(name, sizeof name, name_format, arguments);
    va_end(arguments);
    arena_release(&case_arena);
    Case *c = current = NEW(&case_arena, Case);
    c->arena = &case_arena;
    c->name = formatted(c->arena, "%s", name);
    c->graph = NEW(c->arena, Graph);
    c->graph->arena = c->arena;
    c->random = hash_bytes(HASH_SEED, name, strlen(name));
    return c;
}

static bool skipping;

_Noreturn void skip_test(const char *reason) {
    skipping = true;
    fail(BALUN_UNSUPPORTED, "%s", reason);
}

static void run_test(void *context) {
    const Test *test = context;
    if (test->body)
        test->body();
    else
        test->with((void *)test->row);
}

static void print_current_case(void *unused) {
    (void)unused;
    enum { MOST_CHARACTERS = 6000 };
    Text text = {.arena = current->arena};
    for (int i = 0; i < current->graph->notes.count; i++)
        text_add(&text, "note: %s\n", current->graph->notes.items[i]);
    graph_print(current->graph, &text);
    printf("in case \"%s\"\n%.*s\n", current->name, MOST_CHARACTERS, text_string(&text));
}

#ifdef __SANITIZE_ADDRESS__
/* A kernel is loaded from memory, so its frames in a report have no names. */
static void name_the_case(void) {
    if (current)
        fprintf(stderr, "in case \"%s\"\n", current->name);
}

__attribute__((constructor)) static void watch_for_reports(void) {
    __sanitizer_set_death_callback(name_the_case);
}
#endif

int run_tests(int argc, char **argv, const Test *tests, int count) {
    if (argc == 2 && !strcmp(argv[1], "--list")) {
        for (int i = 0; i < count; i++)
            puts(tests[i].name);
        return 0;
    }
    int ran = 0, failed = 0, skipped = 0;
    for (int i = 0; i < count; i++) {
        bool selected = argc < 2;
        for (int argument = 1; argument < argc; argument++)
            selected |= strstr(tests[i].name, argv[argument]) != NULL;
        if (!selected)
            continue;
        ran++;
        if (attempt(run_test, (void *)&tests[i]) == BALUN_OK) {
            printf("ok    %s\n", tests[i].name);
        } else if (skipping) {
            skipped++;
            skipping = false;
            printf("skip  %s: %s\n", tests[i].name, balun_error_message());
        } else {
            failed++;
            printf("FAIL  %s: %s\n", tests[i].name, balun_error_message());
            if (current)
                attempt(print_current_case, NULL);
        }
        fflush(stdout);
        arena_release(&case_arena);
        current = NULL;
    }
    printf("%d of %d tests passed\n", ran - failed - skipped, ran);
    return failed || !ran ? 1 : skipped == ran ? SKIPPED : 0;
}

/* SplitMix64. */
static uint64_t random_bits(Case *c) {
    uint64_t bits = c->random += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

double random_real(Case *c, double low, double high) {
    return low + (high - low) * 0x1p-53 * (double)(random_bits(c) >> 11);
}

int64_t random_integer(Case *c, int64_t low, int64_t high) {
    return low + (int64_t)(random_bits(c) % (uint64_t)(high - low + 1));
}

Layout permuted_layout(Shape shape, Axes order) {
    Layout layout = {.alignment = 64};
    int64_t step = 1;
    for (int i = order.count - 1; i >= 0; i--) {
        layout.strides.step[order.axis[i]] = step;
        step *= max_of(shape.dim[order.axis[i]], 1);
    }
    return layout;
}

Layout dense_layout(Shape shape) {
    return permuted_layout(shape, axes_range(0, shape.rank));
}

static Tensor poisoned_tensor(Case *c, const Node *node, Layout layout) {
    const Interval span = affine_range(&layout.strides, &node->shape);
    EXPECT(span.low == 0 && layout.alignment <= TEMPORARY_ALIGNMENT);
    const int64_t bytes = node_elements(node) ? (span.high + 1) * dtype_size(node->dtype) : 0;
    Tensor tensor = {node->dtype, node->shape, layout, NULL, NULL, 0};
    tensor.block_bytes = (size_t)(MARGIN_BYTES + layout.alignment + bytes + MARGIN_BYTES);
    tensor.block = arena_alloc(c->arena, 1, tensor.block_bytes + TEMPORARY_ALIGNMENT);
    tensor.block += -(uintptr_t)tensor.block % TEMPORARY_ALIGNMENT;
    tensor.data = tensor.block + MARGIN_BYTES + layout.alignment;
    memset(tensor.block, POISON, tensor.block_bytes);
    return tensor;
}

static int64_t place_of(const Tensor *tensor, int64_t position) {
    int64_t place = 0;
    for (int axis = tensor->shape.rank - 1; axis >= 0; axis--) {
        place += position % tensor->shape.dim[axis] * tensor->layout.strides.step[axis];
        position /= tensor->shape.dim[axis];
    }
    return place;
}

static Scalar scalar_at(const Tensor *tensor, int64_t position) {
    return scalar_load(tensor->dtype, tensor->data, place_of(tensor, position));
}

double tensor_element(const Tensor *tensor, int64_t position) {
    return scalar_cast(scalar_at(tensor, position), tensor->dtype, F64).real;
}

void set_element(Case *c, const Node *input, int64_t position, double value) {
    EXPECT(input->kind == NODE_INPUT && position >= 0 && position < node_elements(input));
    const Tensor *tensor = &c->inputs.items[input->index];
    const Scalar real = {.real = value};
    scalar_store(tensor->dtype, tensor->data, place_of(tensor, position),
                 dtype_is_float(tensor->dtype) ? real : scalar_cast(real, F64, tensor->dtype));
}

void fill_uniform(Case *c, const Node *input, double low, double high) {
    const int64_t count = node_elements(input);
    for (int64_t i = 0; i < count; i++)
        set_element(c, input, i,
                    dtype_is_float(input->dtype)
                        ? random_real(c, low, high)
                        : (double)random_integer(c, (int64_t)low, (int64_t)high));
}

void fill_inputs(Case *c) {
    while (c->inputs.count < c->graph->inputs.count) {
        const Input *input = &c->graph->inputs.items[c->inputs.count];
        const DType dtype = input->node->dtype;
        PUSH(c->arena, c->inputs, poisoned_tensor(c, input->node, input->layout));
        const double limit = dtype == BOOL || dtype_is_float(dtype) ? 1 : 9;
        fill_uniform(c, input->node, dtype == BOOL ? 0 : -limit, limit);
    }
}

Node *strided_input(Case *c, DType dtype, Shape shape, Layout layout) {
    Node *input = ir_input(c->graph, dtype, shape, layout);
    fill_inputs(c);
    return input;
}

Node *random_input(Case *c, DType dtype, Shape shape) {
    return strided_input(c, dtype, shape, dense_layout(shape));
}

void add_strided_output(Case *c, Node *node, Layout layout) {
    PUSH(c->arena, c->graph->outputs, (Output){node, layout});
}

void add_output(Case *c, Node *node) {
    add_strided_output(c, node, dense_layout(node->shape));
}

void add_update(Case *c, const Node *input, Node *node) {
    PUSH(c->arena, c->graph->updates, (Update){input->index, node});
}

Outcome outcome_before_run(Case *c) {
    const Graph *graph = c->graph;
    Outcome outcome = {NEW_ARRAY(c->arena, Tensor, graph->outputs.count + graph->inputs.count), 0};
    for (int i = 0; i < graph->outputs.count; i++)
        outcome.tensors[outcome.count++] =
            poisoned_tensor(c, graph->outputs.items[i].node, graph->outputs.items[i].layout);
    for (int i = 0; i < graph->inputs.count; i++) {
        const Tensor copy =
            poisoned_tensor(c, graph->inputs.items[i].node, graph->inputs.items[i].layout);
        memcpy(copy.block, c->inputs.items[i].block, copy.block_bytes);
        outcome.tensors[outcome.count++] = copy;
    }
    return outcome;
}

Outcome outcome_of_interpreter(Case *c) {
    graph_verify(c->graph);
    const Outcome outcome = outcome_before_run(c);
    void **pointers = NEW_ARRAY(c->arena, void *, outcome.count);
    for (int i = 0; i < outcome.count; i++)
        pointers[i] = outcome.tensors[i].data;
    graph_interpret(c->graph, pointers + c->graph->outputs.count, pointers);
    return outcome;
}

static double finite_rms(const Tensor *tensor) {
    const int64_t count = shape_elements(&tensor->shape);
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        const double value = tensor_element(tensor, i);
        squares += isfinite(value) ? value * value : 0;
    }
    return sqrt(squares / (double)max_of(count, 1));
}

static void expect_same_elements(const Case *c, const char *name, const Tensor *actual,
                                 const Tensor *expected) {
    const DType dtype = expected->dtype;
    const double of_type = dtype == F64 ? 1e-10 : dtype == F32 ? 1e-4 : 1e-2;
    const double tolerance = c->tolerance > 0 ? c->tolerance : of_type;
    const double scale = fmin(1, finite_rms(expected));
    const int64_t count = shape_elements(&expected->shape);
    int64_t wrong = 0, first_wrong = 0;
    for (int64_t i = 0; i < count; i++) {
        const Scalar got = scalar_at(actual, i), want = scalar_at(expected, i);
        bool right = got.integer == want.integer;
        if (dtype_is_float(dtype) && isnan(want.real))
            right = isnan(got.real);
        else if (dtype_is_float(dtype) && isfinite(want.real))
            right = fabs(got.real - want.real) <= tolerance * (fabs(want.real) + scale);
        if (!right && !wrong++)
            first_wrong = i;
    }
    if (wrong)
        fail(BALUN_INTERNAL,
             "%s: %" PRId64 " of %" PRId64 " elements differ; number %" PRId64 " is %.9g, not %.9g",
             name, wrong, count, first_wrong, tensor_element(actual, first_wrong),
             tensor_element(expected, first_wrong));
}

static void expect_poison_intact(const Case *c, const char *name, const Tensor *tensor) {
    unsigned char *rest = arena_copy(arena_scratch(c->arena), tensor->block, tensor->block_bytes);
    const int64_t count = shape_elements(&tensor->shape), start = tensor->data - tensor->block;
    const int size = dtype_size(tensor->dtype);
    for (int64_t i = 0; i < count; i++)
        memset(rest + start + place_of(tensor, i) * size, POISON, (size_t)size);
    for (int64_t at = 0; at < (int64_t)tensor->block_bytes; at++)
        if (rest[at] != POISON)
            fail(BALUN_INTERNAL, "%s: byte %" PRId64 ", outside its elements, was written", name,
                 at - start);
}

void expect_same_outcome(const Case *c, const Outcome *actual, const Outcome *expected) {
    EXPECT(actual->count == expected->count);
    const int outputs = c->graph->outputs.count;
    for (int i = 0; i < expected->count; i++) {
        const Tensor *got = &actual->tensors[i], *want = &expected->tensors[i];
        EXPECT(got->dtype == want->dtype && shape_equal(&got->shape, &want->shape));
        if (i >= outputs && !memcmp(got->block, want->block, want->block_bytes))
            continue;
        const char *name = formatted(c->arena, "%s %d", i < outputs ? "output" : "input",
                                     i < outputs ? i : i - outputs);
        expect_same_elements(c, name, got, want);
        expect_poison_intact(c, name, got);
    }
}

void check_rewrite(Case *c) {
    const Outcome expected = outcome_of_interpreter(c);
    rewrite_graph(c->graph, 0);
    const Outcome actual = outcome_of_interpreter(c);
    expect_same_outcome(c, &actual, &expected);
}

int count_nodes(const Case *c, NodeKind kind) {
    const bool *live = graph_live_nodes(c->graph, c->arena);
    int count = 0;
    for (int id = 0; id < c->graph->nodes.count; id++)
        count += live[id] && c->graph->nodes.items[id]->kind == kind;
    return count;
}

const Node *last_node(const Case *c, NodeKind kind) {
    const bool *live = graph_live_nodes(c->graph, c->arena);
    for (int id = c->graph->nodes.count - 1; id >= 0; id--)
        if (live[id] && c->graph->nodes.items[id]->kind == kind)
            return c->graph->nodes.items[id];
    fail(BALUN_INTERNAL, "the graph has no node of kind %d", kind);
}

bool has_note(const Case *c, const char *part) {
    for (int i = 0; i < c->graph->notes.count; i++)
        if (strstr(c->graph->notes.items[i], part))
            return true;
    return false;
}
