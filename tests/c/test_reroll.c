/* Re-rolling and batching, against the interpreter on the unrolled graph. */
#include "builders.h"

#include "rewrite/rewrite.h"

#include <math.h>

enum { MOST_STEPS = 64 };

typedef struct Layer {
    Case *c;
    int64_t width;
    Node *input_weights, *state_weights, *joint_weights, *bias, *second_bias;
    Node *h, *memory;
} Layer;

typedef void StepBuilder(Layer *layer, Node *x);

static Node *weights(Case *c, int64_t outputs, int64_t inputs) {
    Node *input = random_input(c, F32, SHAPE(outputs, inputs));
    fill_uniform(c, input, -1 / sqrt((double)inputs), 1 / sqrt((double)inputs));
    return input;
}

static Layer new_layer(Case *c, int gates, int64_t inputs, Node *h) {
    const int64_t width = h->shape.dim[h->shape.rank - 1];
    Layer layer = {.c = c, .width = width, .h = h, .memory = h};
    layer.input_weights = weights(c, gates * width, inputs);
    layer.state_weights = weights(c, gates * width, width);
    layer.joint_weights = weights(c, gates * width, inputs + width);
    layer.bias = random_input(c, F32, SHAPE(gates * width));
    layer.second_bias = random_input(c, F32, SHAPE(gates * width));
    return layer;
}

static Node *chunk(const Layer *layer, Node *x, int index) {
    return ir_slice(layer->c->graph, x, x->shape.rank - 1, index * layer->width, layer->width, 1);
}

static Node *side_by_side(Graph *g, Node *a, Node *b) {
    return ir_concat(g, (Node *[]){a, b}, 2, a->shape.rank - 1);
}

static Node *blend(Graph *g, Node *from, Node *to, Node *share) {
    return ir_binary(g, OP_ADD, from, ir_binary(g, OP_MUL, share, ir_binary(g, OP_SUB, to, from)));
}

static void vanilla_step(Layer *layer, Node *x) {
    Graph *g = layer->c->graph;
    Node *both = side_by_side(g, x, layer->h);
    layer->h = ir_unary(g, OP_TANH, build_linear(g, both, layer->joint_weights, layer->bias));
}

static void lstm_step(Layer *layer, Node *x) {
    Graph *g = layer->c->graph;
    Node *from_input = build_linear(g, x, layer->input_weights, layer->bias);
    Node *sums = ir_binary(g, OP_ADD, from_input,
                           build_linear(g, layer->h, layer->state_weights, layer->second_bias));
    Node *gates[4];
    for (int i = 0; i < 4; i++)
        gates[i] = ir_unary(g, i == 2 ? OP_TANH : OP_SIGMOID, chunk(layer, sums, i));
    Node *kept = ir_binary(g, OP_MUL, gates[1], layer->memory);
    layer->memory = ir_binary(g, OP_ADD, kept, ir_binary(g, OP_MUL, gates[0], gates[2]));
    layer->h = ir_binary(g, OP_MUL, gates[3], ir_unary(g, OP_TANH, layer->memory));
}

static void gru_step(Layer *layer, Node *x) {
    Graph *g = layer->c->graph;
    Node *in = build_linear(g, x, layer->input_weights, layer->bias);
    Node *back = build_linear(g, layer->h, layer->state_weights, layer->second_bias);
    Node *gates[2];
    for (int i = 0; i < 2; i++)
        gates[i] = ir_unary(g, OP_SIGMOID,
                            ir_binary(g, OP_ADD, chunk(layer, in, i), chunk(layer, back, i)));
    Node *recalled = ir_binary(g, OP_MUL, gates[0], chunk(layer, back, 2));
    Node *fresh = ir_unary(g, OP_TANH, ir_binary(g, OP_ADD, chunk(layer, in, 2), recalled));
    layer->h = blend(g, fresh, layer->h, gates[1]);
}

/* The reset gate acts on the state before its product. */
static void staged_gru_step(Layer *layer, Node *x) {
    Graph *g = layer->c->graph;
    const int64_t width = layer->width;
    Node *first = ir_slice(g, layer->joint_weights, 0, 0, 2 * width, 1);
    Node *second = ir_slice(g, layer->joint_weights, 0, 2 * width, width, 1);
    Node *gates =
        ir_unary(g, OP_SIGMOID, build_linear(g, side_by_side(g, x, layer->h), first, NULL));
    Node *reset = ir_binary(g, OP_MUL, chunk(layer, gates, 0), layer->h);
    Node *fresh = ir_unary(g, OP_TANH, build_linear(g, side_by_side(g, reset, x), second, NULL));
    layer->h = blend(g, layer->h, fresh, chunk(layer, gates, 1));
}

static void gateless_step(Layer *layer, Node *x) {
    Graph *g = layer->c->graph;
    Node *in = build_linear(g, x, layer->input_weights, layer->bias);
    layer->h =
        blend(g, layer->h, chunk(layer, in, 0), ir_unary(g, OP_SIGMOID, chunk(layer, in, 1)));
}

static const struct {
    const char *name;
    StepBuilder *step;
    int chunks, states, gates, products; /* Those are the contractions left outside the loop. */
} cells[] = {
    {"vanilla", vanilla_step, 1, 1, 1, 1},   {"lstm", lstm_step, 4, 2, 4, 1},
    {"gru", gru_step, 3, 1, 3, 1},           {"staged gru", staged_gru_step, 3, 1, 3, 2},
    {"gateless", gateless_step, 2, 1, 0, 1},
};

static const Node *only_loop(const Case *c) {
    EXPECT(count_nodes(c, NODE_LOOP) == 1);
    return last_node(c, NODE_LOOP);
}

static Node *initial_state(Case *c, int kind, Shape shape) {
    if (kind == 0)
        return random_input(c, F32, shape);
    if (kind == 1)
        return ir_full(c->graph, F32, shape, 0);
    if (kind == 2)
        return ir_broadcast(c->graph, random_input(c, F32, SHAPE(shape.dim[shape.rank - 1])),
                            shape);
    Shape pair = shape;
    shape_append(&pair, 2);
    return build_select(c->graph, random_input(c, F32, pair), shape.rank, 1);
}

static void check_cell(int cell, Shape state, int steps, int style) {
    Case *c = case_start("%s, %d steps of %d elements, style %d", cells[cell].name, steps,
                         (int)shape_elements(&state), style);
    const bool backwards = style & 1;
    const int time = style & 2 ? state.rank - 1 : 0;
    Shape sequence = {0};
    for (int axis = 0; axis < state.rank; axis++) {
        if (axis == time)
            shape_append(&sequence, steps);
        shape_append(&sequence, axis == state.rank - 1 ? 7 : state.dim[axis]);
    }
    Node *x = random_input(c, F32, sequence), *ys[MOST_STEPS];
    Node *readout = weights(c, 3, state.dim[state.rank - 1]);
    Layer layer = new_layer(c, cells[cell].chunks, 7, initial_state(c, style >> 2, state));
    for (int i = 0; i < steps; i++) {
        const int t = backwards ? steps - 1 - i : i;
        cells[cell].step(&layer, build_select(c->graph, x, time, t));
        ys[t] = build_linear(c->graph, layer.h, readout, NULL);
    }
    add_output(c, build_stack(c->graph, ys, steps, time));
    add_output(c, layer.h);
    add_output(c, ys[steps - 1]);
    check_rewrite(c);
    const Node *loop = only_loop(c);
    EXPECT(loop->shape.dim[0] == steps);
    EXPECT(loop->cell->states == cells[cell].states && loop->cell->gates == cells[cell].gates);
    EXPECT(count_nodes(c, NODE_CONTRACT) == cells[cell].products + 1);
    EXPECT(count_nodes(c, NODE_CONCAT) == 0);
}

static void test_cells(void) {
    const Shape states[] = {SHAPE(4, 5), SHAPE(1, 6),    SHAPE(7, 7),
                            SHAPE(5),    SHAPE(2, 3, 4), SHAPE(3, 3)};
    for (int cell = 0; cell < COUNT_OF(cells); cell++)
        for (int i = 0; i < COUNT_OF(states); i++)
            for (int style = 0; style < 16; style++)
                check_cell(cell, states[i], 3 + (style + i) % 5, style);
}

static void test_layers_and_directions(void) {
    enum { STEPS = 9 };
    Case *c = case_start("two layers, two directions");
    Graph *g = c->graph;
    Node *x = random_input(c, F32, SHAPE(STEPS, 2, 3)), *forward[STEPS], *ys[STEPS];
    Layer lower = new_layer(c, 4, 3, ir_full(g, F32, SHAPE(2, 6), 0));
    Layer upper = new_layer(c, 3, 6, ir_full(g, F32, SHAPE(2, 4), 0));
    Layer reverse = new_layer(c, 1, 4, ir_full(g, F32, SHAPE(2, 4), 0));
    for (int t = 0; t < STEPS; t++) {
        lstm_step(&lower, build_select(g, x, 0, t));
        gru_step(&upper, lower.h);
        forward[t] = upper.h;
    }
    for (int t = STEPS - 1; t >= 0; t--) {
        vanilla_step(&reverse, forward[t]);
        ys[t] = side_by_side(g, forward[t], reverse.h);
    }
    add_output(c, build_stack(g, ys, STEPS, 0));
    add_output(c, lower.memory);
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_LOOP) == 3 && count_nodes(c, NODE_CONTRACT) == 3);
}

static void test_non_finite_input_stays_in_its_row(void) {
    Case *c = case_start("non-finite");
    Node *x = random_input(c, F32, SHAPE(6, 3, 4)), *hs[6];
    set_element(c, x, 2 * 12 + 1, NAN);
    set_element(c, x, 4 * 12 + 5, INFINITY);
    Layer layer = new_layer(c, 4, 4, random_input(c, F32, SHAPE(3, 5)));
    for (int t = 0; t < 6; t++) {
        lstm_step(&layer, build_select(c->graph, x, 0, t));
        hs[t] = layer.h;
    }
    add_output(c, build_stack(c->graph, hs, 6, 0));
    check_rewrite(c);
    only_loop(c);
}

typedef enum Oddity {
    OTHER_ACTIVATION,
    OTHER_ORDER,
    OTHER_CONSTANT,
    OTHER_WEIGHTS,
    OTHER_CHUNK,
    OLDER_STATE,
    ODDITIES
} Oddity;

static void test_one_step_differs(void) {
    enum { STEPS = 12, ODD = 7 };
    for (Oddity oddity = 0; oddity < ODDITIES; oddity++) {
        Case *c = case_start("oddity %d", oddity);
        Graph *g = c->graph;
        Node *x = random_input(c, F32, SHAPE(STEPS, 3, 4)), *hs[STEPS];
        Layer layer = new_layer(c, 2, 4, random_input(c, F32, SHAPE(3, 4)));
        for (int t = 0; t < STEPS; t++) {
            const Oddity now = t == ODD ? oddity : ODDITIES;
            Node *w = now == OTHER_WEIGHTS ? layer.input_weights : layer.state_weights;
            Node *sums = build_linear(g, now == OLDER_STATE ? hs[2] : layer.h, w, NULL);
            Node *a = build_select(g, x, 0, t), *b = chunk(&layer, sums, now == OTHER_CHUNK);
            Node *z = now == OTHER_ORDER ? ir_binary(g, OP_SUB, b, a) : ir_binary(g, OP_SUB, a, b);
            z = ir_unary(g, now == OTHER_ACTIVATION ? OP_SIGMOID : OP_TANH, z);
            Node *kept = build_with_number(g, OP_MUL, layer.h, now == OTHER_CONSTANT ? 0.5 : 0.9);
            hs[t] = layer.h = ir_binary(g, OP_ADD, kept, z);
        }
        add_output(c, build_stack(g, hs, STEPS, 0));
        check_rewrite(c);
        /* A number may differ from step to step: it is read as the inputs are. */
        if (oddity == OTHER_CONSTANT)
            EXPECT(has_note(c, "rolled 12 steps"));
        else
            EXPECT(has_note(c, "rolled 4 steps") &&
                   has_note(c, oddity == OLDER_STATE ? "left 8 steps" : "rolled 7 steps"));
    }
}

static void test_irregular_inputs(void) {
    static const int times[] = {0, 1, 2, 3, 5, 4, 6, 7, 8, 8};
    Case *c = case_start("irregular inputs");
    Node *x = random_input(c, F32, SHAPE(9, 2, 3));
    Layer layer = new_layer(c, 1, 3, random_input(c, F32, SHAPE(2, 4)));
    for (int t = 0; t < COUNT_OF(times); t++)
        vanilla_step(&layer, build_select(c->graph, x, 0, times[t]));
    for (int t = 0; t < 3; t++)
        vanilla_step(&layer, random_input(c, F32, SHAPE(2, 3)));
    add_output(c, layer.h);
    check_rewrite(c);
    /* The inputs' products: three runs, and steps 4, 5 and 9 alone. */
    EXPECT(only_loop(c)->shape.dim[0] == 13 && count_nodes(c, NODE_CONTRACT) == 6);
}

static void test_input_depends_on_an_early_state(void) {
    Case *c = case_start("early state");
    Node *x = random_input(c, F32, SHAPE(8, 2, 4)), *early = NULL;
    Layer layer = new_layer(c, 1, 4, random_input(c, F32, SHAPE(2, 4)));
    for (int t = 0; t < 8; t++) {
        vanilla_step(&layer,
                     t == 4 ? ir_unary(c->graph, OP_NEG, early) : build_select(c->graph, x, 0, t));
        early = t == 0 ? layer.h : early;
    }
    add_output(c, layer.h);
    check_rewrite(c);
    EXPECT(has_note(c, "left 8 steps unrolled: a step reads a much earlier state"));
}

static void test_misfits_keep_their_steps(void) {
    static const char *const reasons[] = {"reduces", "both factors", "too many states", "pads"};
    for (int kind = 0; kind < COUNT_OF(reasons); kind++) {
        Case *c = case_start("misfit %d", kind);
        Graph *g = c->graph;
        Node *h = random_input(c, F32, SHAPE(3, 12)), *ys[6], *readout = weights(c, 4, 12);
        Node *square = weights(c, 12, 12);
        for (int t = 0; t < 6; t++) {
            Node *z = build_linear(g, h, square, NULL);
            if (kind == 0)
                z = build_along(g, OP_SUB, z, build_reduce(g, REDUCE_MAX, z, AXES(1)), 0);
            else if (kind == 1)
                z = build_matmul(g, build_linear(g, z, h, NULL), h, false);
            else if (kind == 2)
                for (int64_t row = 0; row < 3; row++)
                    z = ir_binary(
                        g, OP_ADD,
                        ir_binary(g, OP_ADD, z,
                                  ir_broadcast(g, ir_slice(g, h, 1, 3 * row, 1, 1), h->shape)),
                        ir_broadcast(g, ir_slice(g, h, 0, row, 1, 1), h->shape));
            else
                z = ir_padded_view(g, z, z->shape, (Affine[]){{0, {1}}, {-1, {0, 1}}}, (Scalar){0});
            h = ir_unary(g, OP_TANH, z);
            ys[t] = build_linear(g, h, readout, NULL);
        }
        add_output(c, build_stack(g, ys, 6, 0));
        check_rewrite(c);
        EXPECT(count_nodes(c, NODE_LOOP) == 0 && has_note(c, reasons[kind]));
        EXPECT(count_nodes(c, NODE_CONTRACT) == (kind == 1 ? 3 : 1) * 6 + 1);
    }
}

/* The padding's columns hold log(0), which must reach no product. */
static void test_layers_of_unequal_width(void) {
    static const int64_t sizes[][2] = {{12, 5}, {5, 12}, {2, 40}, {1, 9}, {9, 1}, {4, 8}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        const int64_t outer = sizes[i][0], inner = sizes[i][1];
        Case *c = case_start("widths %d and %d", (int)outer, (int)inner);
        Graph *g = c->graph;
        Node *x = random_input(c, F32, SHAPE(5, 3, inner)), *hs[5];
        Node *h = random_input(c, F32, SHAPE(3, outer));
        Node *in = weights(c, inner, outer), *out = weights(c, outer, inner);
        for (int t = 0; t < 5; t++) {
            Node *z = ir_binary(g, OP_ADD, build_linear(g, h, in, NULL), build_select(g, x, 0, t));
            z = ir_unary(g, OP_LOG, ir_unary(g, OP_ABS, z));
            hs[t] = h = ir_unary(g, OP_TANH, build_linear(g, z, out, NULL));
        }
        add_output(c, build_stack(g, hs, 5, 0));
        check_rewrite(c);
        EXPECT(only_loop(c)->shape.dim[0] == 5 && count_nodes(c, NODE_CONTRACT) == 0);
    }
}

static void test_higher_orders(void) {
    for (int order = 2; order <= 3; order++) {
        Case *c = case_start("order %d", order);
        Graph *g = c->graph;
        Node *w = weights(c, 4, 4), *hs[10] = {ir_full(g, F32, SHAPE(2, 4), 1)};
        for (int t = 1; t < order; t++)
            hs[t] = random_input(c, F32, SHAPE(2, 4));
        for (int t = order; t < 10; t++) {
            Node *z = ir_binary(g, OP_MUL, build_linear(g, hs[t - 1], w, NULL), hs[t - 2]);
            hs[t] = ir_binary(g, OP_SUB, z, hs[t - order]);
        }
        add_output(c, build_stack(g, hs, 10, 0));
        check_rewrite(c);
        EXPECT(only_loop(c)->shape.dim[0] == 10 - order && only_loop(c)->cell->states == order);
    }
}

static void test_step_numbers(void) {
    static const double numbers[][5] = {{7, 5, 3, 1, -1}, {1, 2, 3, 4, 6}, {0, 0.5, 1, 1.5, 2}};
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        Case *c = case_start("numbers %d", i);
        Node *x = random_input(c, F32, SHAPE(3)), *ys[5];
        for (int t = 0; t < 5; t++)
            ys[t] = build_with_number(c->graph, OP_MUL, x, numbers[i][t]);
        add_output(c, build_stack(c->graph, ys, 5, 0));
        check_rewrite(c);
        EXPECT(count_nodes(c, NODE_CONCAT) == 0 && (count_nodes(c, NODE_MAP) <= 4) == (i == 0));
    }
}

static void test_masks_and_inner_values(void) {
    Case *c = case_start("masked");
    Graph *g = c->graph;
    Node *x = random_input(c, F32, SHAPE(7, 3, 2)), *mask = random_input(c, BOOL, SHAPE(7, 3, 1));
    Layer layer = new_layer(c, 1, 2, random_input(c, F32, SHAPE(3, 4)));
    Node *unmasked[7];
    for (int t = 0; t < 7; t++) {
        Node *before = layer.h;
        vanilla_step(&layer, build_select(g, x, 0, t));
        unmasked[t] = layer.h;
        layer.h =
            ir_ternary(g, OP_WHERE, ir_broadcast(g, build_select(g, mask, 0, t), before->shape),
                       layer.h, before);
    }
    add_output(c, ir_concat(g, unmasked, 7, 1));
    add_output(c, layer.h);
    check_rewrite(c);
    EXPECT(only_loop(c)->cell->states == 2 && count_nodes(c, NODE_CONTRACT) == 1);
}

static void test_state_in_columns_and_tf32(void) {
    Case *c = case_start("columns");
    Graph *g = c->graph;
    Node *h = random_input(c, F32, SHAPE(6, 2)), *w = weights(c, 6, 6);
    for (int t = 0; t < 5; t++)
        h = ir_unary(g, OP_TANH, build_matmul(g, w, h, true));
    add_output(c, h);
    c->tolerance = 1e-7;
    check_rewrite(c);
    EXPECT(shape_equal(&only_loop(c)->shape, &SHAPE(5, 2, 6)));
}

static void test_long_history_runs_in_stretches(void) {
    enum { STEPS = 9, BATCH = 1 << 18 };
    Case *c = case_start("stretches");
    Graph *g = c->graph;
    Node *x = random_input(c, F32, SHAPE(BATCH + STEPS, 2)), *w = weights(c, 2, 2);
    Node *h = ir_full(g, F32, SHAPE(BATCH, 2), 1);
    for (int t = 0; t < STEPS; t++)
        h = ir_binary(g, OP_SUB, ir_slice(g, x, 0, t, BATCH, 1), build_linear(g, h, w, NULL));
    add_output(c, h);
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_LOOP) == 2 && has_note(c, "2 stretches"));
}

static void test_weights_over_the_limit_stay_unrolled(void) {
    for (int64_t limit = 99; limit <= 100; limit++) {
        Case *c = case_start("limit of %d bytes", (int)limit);
        Node *h = random_input(c, F32, SHAPE(2, 5)), *w = weights(c, 5, 5);
        for (int t = 0; t < 4; t++)
            h = ir_unary(c->graph, OP_TANH, build_linear(c->graph, h, w, NULL));
        add_output(c, h);
        rewrite_graph(c->graph, limit);
        EXPECT(has_note(c, limit == 100 ? "rolled 4 steps" : "do not fit on chip"));
    }
}

static void test_short_loop_with_large_weights_stays_unrolled(void) {
    for (int64_t batch = 7; batch <= 8; batch++) {
        Case *c = case_start("4 steps of batch %d", (int)batch);
        Node *h = random_input(c, F32, SHAPE(batch, 1500)), *w = weights(c, 1500, 1500);
        for (int t = 0; t < 4; t++)
            h = ir_unary(c->graph, OP_TANH, build_linear(c->graph, h, w, NULL));
        add_output(c, h);
        rewrite_graph(c->graph, 0);
        EXPECT(has_note(c, batch == 8 ? "rolled 4 steps" : "too short to repay"));
    }
}

static void test_plain_iteration_stays_a_map(void) {
    Case *c = case_start("iteration");
    Node *h = random_input(c, F32, SHAPE(5));
    for (int t = 0; t < 20000; t++)
        h = ir_unary(c->graph, OP_COS, h);
    add_output(c, h);
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_LOOP) == 0);
}

static void test_independent_steps_are_batched(void) {
    Case *c = case_start("independent");
    Graph *g = c->graph;
    Node *x = random_input(c, F32, SHAPE(12, 5)), *w = weights(c, 4, 5), *grown = NULL;
    for (int64_t t = 0; t < 6; t++) {
        Node *y = ir_unary(g, OP_EXP, build_linear(g, ir_slice(g, x, 0, 2 * t, 2, 1), w, NULL));
        y = build_along(g, OP_DIV, ir_scan(g, REDUCE_SUM, y, 1), ir_reduce(g, REDUCE_SUM, y, 1), 0);
        grown = grown ? side_by_side(g, grown, y) : y;
    }
    add_output(c, grown);
    check_rewrite(c);
    EXPECT(count_nodes(c, NODE_CONTRACT) == 1 && count_nodes(c, NODE_CONCAT) == 0);
}

static void test_branches_with_their_own_weights_stay(void) {
    Case *c = case_start("branches");
    Node *x = random_input(c, F32, SHAPE(2, 5)), *ys[4];
    for (int i = 0; i < 4; i++)
        ys[i] = build_linear(c->graph, x, weights(c, 3, 5), NULL);
    Node *all = ir_concat(c->graph, ys, 4, 1);
    add_output(c, all);
    check_rewrite(c);
    EXPECT(c->graph->outputs.items[0].node == all);
}

int main(int argc, char **argv) {
    return RUN_TESTS(
        argc, argv, TEST(test_cells), TEST(test_layers_and_directions),
        TEST(test_non_finite_input_stays_in_its_row), TEST(test_one_step_differs),
        TEST(test_irregular_inputs), TEST(test_input_depends_on_an_early_state),
        TEST(test_misfits_keep_their_steps), TEST(test_layers_of_unequal_width),
        TEST(test_higher_orders), TEST(test_step_numbers), TEST(test_masks_and_inner_values),
        TEST(test_state_in_columns_and_tf32), TEST(test_long_history_runs_in_stretches),
        TEST(test_weights_over_the_limit_stay_unrolled),
        TEST(test_short_loop_with_large_weights_stays_unrolled),
        TEST(test_plain_iteration_stays_a_map), TEST(test_independent_steps_are_batched),
        TEST(test_branches_with_their_own_weights_stay));
}
