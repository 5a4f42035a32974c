/* The reference interpreter. A node's value is a row-major array of Scalars, but views and
 * constants are read in place, so a convolution's operands take no memory. Float32 values keep
 * double's precision, and only its range is imposed on them; other types round or wrap. */
#include "ir/inspect.h"

#include "ir/attention.h"
#include "ir/evaluate.h"

#include <math.h>
#include <string.h>

typedef struct Interpreter {
    Arena *arena;
    Scalar **values; /* By id. A tuple's results follow one another. */
} Interpreter;

typedef struct Index {
    int64_t at[MAX_RANK];
} Index;

/* Reads a node by index. */
typedef struct Reader {
    const Node *node;
    const Scalar *values;
    Affine position;
} Reader;

/* Steps through `axes` in row-major order. False once it has wrapped around to zero. */
static bool advance(Index *index, const Shape *shape, const Axes *axes) {
    for (int i = axes->count - 1; i >= 0; i--) {
        const int axis = axes->axis[i];
        if (++index->at[axis] < shape->dim[axis])
            return true;
        index->at[axis] = 0;
    }
    return false;
}

static int64_t affine_at(const Affine *affine, int rank, const Index *index) {
    int64_t result = affine->offset;
    for (int axis = 0; axis < rank; axis++)
        result += affine->step[axis] * index->at[axis];
    return result;
}

static Scalar *values_of(Interpreter *interpreter, const Node *node);

static Reader reader_of(Interpreter *interpreter, const Node *node) {
    if (node->kind == NODE_CONST)
        return (Reader){node, &node->value, {0}};
    if (node->kind != NODE_VIEW)
        return (Reader){node, interpreter->values[node->id], row_major(&node->shape)};
    const Node *source = node->args[0];
    const Affine layout = row_major(&source->shape);
    Reader reader = {node, values_of(interpreter, source), {0}};
    for (int row = 0; row < source->shape.rank; row++) {
        reader.position.offset += layout.step[row] * node->view[row].offset;
        for (int axis = 0; axis < node->shape.rank; axis++)
            reader.position.step[axis] += layout.step[row] * node->view[row].step[axis];
    }
    return reader;
}

/* Reads `length` elements from `index` on, along `axis`. */
static void read_run(const Reader *reader, const Index *index, int axis, int64_t length,
                     Scalar *run) {
    const Node *node = reader->node;
    int64_t first = 0, end = length; /* The part that is not padding. */
    for (int row = 0; node->padded && row < node->args[0]->shape.rank; row++) {
        const int64_t start = affine_at(&node->view[row], node->shape.rank, index);
        const int64_t step = node->view[row].step[axis], extent = node->args[0]->shape.dim[row];
        while (first < end && (uint64_t)(start + first * step) >= (uint64_t)extent)
            run[first++] = node->value;
        while (first < end && (uint64_t)(start + (end - 1) * step) >= (uint64_t)extent)
            run[--end] = node->value;
    }
    const int64_t start = affine_at(&reader->position, node->shape.rank, index);
    for (int64_t i = first; i < end; i++)
        run[i] = reader->values[start + i * reader->position.step[axis]];
}

static Scalar read_one(const Reader *reader, const Index *index) {
    Scalar value;
    read_run(reader, index, 0, 1, &value);
    return value;
}

/* The node's whole array, which a view or constant gets only when asked for it here. */
static Scalar *values_of(Interpreter *interpreter, const Node *node) {
    if (!interpreter->values[node->id]) {
        const Reader reader = reader_of(interpreter, node);
        const Axes axes = axes_range(0, node->shape.rank);
        const int64_t count = node_elements(node);
        Scalar *values = NEW_ARRAY(interpreter->arena, Scalar, count);
        Index index = {0};
        for (int64_t i = 0; i < count; i++, advance(&index, &node->shape, &axes))
            values[i] = read_one(&reader, &index);
        interpreter->values[node->id] = values;
    }
    return interpreter->values[node->id];
}

static Scalar fit(Scalar value, DType dtype) {
    if (dtype != F32)
        return scalar_cast(value, dtype, dtype);
    const float narrow = (float)value.real;
    return isinf(narrow) || narrow == 0 ? (Scalar){.real = narrow} : value;
}

static Scalar apply_map(const Node *map, const Scalar *args) {
    const DType from = map->args[map->arg_count - 1]->dtype;
    if (map->op == OP_CAST)
        return scalar_cast(scalar_cast(args[0], from, from), from, map->dtype);
    return fit(op_evaluate(map->op, from, args), map->dtype);
}

static void run_map(Interpreter *interpreter, const Node *node, Scalar *out) {
    Reader readers[3];
    for (int i = 0; i < node->arg_count; i++)
        readers[i] = reader_of(interpreter, node->args[i]);
    const Axes axes = axes_range(0, node->shape.rank);
    Index index = {0};
    do {
        Scalar args[3] = {0};
        for (int i = 0; i < node->arg_count; i++)
            args[i] = read_one(&readers[i], &index);
        *out++ = apply_map(node, args);
    } while (advance(&index, &node->shape, &axes));
}

static void run_concat(Interpreter *interpreter, const Node *node, Scalar *out) {
    const int64_t outer = axes_extent(axes_range(0, node->axis), &node->shape);
    for (int64_t row = 0; row < outer; row++) {
        for (int i = 0; i < node->arg_count; i++) {
            const int64_t length = node_elements(node->args[i]) / outer;
            memcpy(out, values_of(interpreter, node->args[i]) + row * length,
                   (size_t)length * sizeof *out);
            out += length;
        }
    }
}

static void run_gather(Interpreter *interpreter, const Node *node, Scalar *out) {
    const Reader source = reader_of(interpreter, node->args[0]);
    const Axes axes = axes_range(0, node->shape.rank);
    Index index = {0};
    for (int64_t at = 0; at < node_elements(node); at++, advance(&index, &node->shape, &axes)) {
        for (int i = 0, axis = axes.count; i < node->axes; i++, axis++) {
            const int64_t place = values_of(interpreter, node->args[1 + i])[at].integer;
            index.at[axis] = place >= 0 && place < source.node->shape.dim[axis] ? place : 0;
        }
        out[at] = read_one(&source, &index);
    }
}

static Scalar combine(Reducer reducer, DType dtype, Scalar a, Scalar b) {
    static const Op ops[] = {[REDUCE_SUM] = OP_ADD,
                             [REDUCE_PRODUCT] = OP_MUL,
                             [REDUCE_MAX] = OP_MAX,
                             [REDUCE_MIN] = OP_MIN};
    return op_evaluate(ops[reducer], dtype, (Scalar[]){a, b});
}

/* Whether `next` takes over from `best` in an argmax or argmin. */
static bool beats(Reducer reducer, DType dtype, Scalar next, Scalar best) {
    if (dtype_is_float(dtype) && isnan(next.real))
        return !isnan(best.real);
    const bool larger = reducer == REDUCE_ARGMAX;
    return op_evaluate(OP_LT, dtype, (Scalar[]){larger ? best : next, larger ? next : best})
        .integer;
}

static void reduce_row(const Node *node, const Scalar *row, int64_t length, Scalar results[2]) {
    results[0] = row[0];
    results[1] = (Scalar){0};
    const Reducer fold = node->reducer == REDUCE_MOMENTS   ? REDUCE_SUM
                         : node->reducer == REDUCE_EXP_SUM ? REDUCE_MAX
                                                           : node->reducer;
    for (int64_t i = 1; i < length; i++) {
        if (reducer_results(fold) == 1) {
            results[0] = combine(fold, node->dtype, results[0], row[i]);
        } else if (beats(fold, node->dtype, row[i], results[0])) {
            results[0] = row[i];
            results[1].integer = i;
        }
    }
    if (node->reducer == REDUCE_MOMENTS) {
        double residue = 0; /* Taking it back makes the mean of equal values exact. */
        results[0].real /= (double)length;
        for (int64_t i = 0; isfinite(results[0].real) && i < length; i++)
            residue += row[i].real - results[0].real;
        const double mean = results[0].real += residue / (double)length;
        for (int64_t i = 0; i < length; i++)
            results[1].real += (row[i].real - mean) * (row[i].real - mean) / (double)length;
    }
    if (node->reducer == REDUCE_EXP_SUM) {
        for (int64_t i = 0; i < length; i++)
            results[1].real += exp(row[i].real - results[0].real);
        results[1] = fit(results[1], node->dtype);
    }
    results[0] = fit(results[0], node->dtype);
}

static void run_reduce(Interpreter *interpreter, const Node *node, Scalar *out) {
    const Shape *shape = &node->args[0]->shape;
    const Reader reader = reader_of(interpreter, node->args[0]);
    const Axes axes = axes_range(0, shape->rank);
    const int64_t count = node_elements(node), length = shape_elements(shape) / count;
    Scalar *row = NEW_ARRAY(interpreter->arena, Scalar, length);
    Index index = {0};
    for (int64_t at = 0; at < count; at++) {
        for (int64_t i = 0; i < length; i++, advance(&index, shape, &axes))
            row[i] = read_one(&reader, &index);
        Scalar results[2];
        reduce_row(node, row, length, results);
        for (int result = 0; result < node_results(node); result++)
            out[result * count + at] = results[result];
    }
}

static void run_scatter(Interpreter *interpreter, const Node *node, Scalar *out) {
    const Scalar *values = values_of(interpreter, node->args[SCATTER_VALUES]);
    const Scalar *places = values_of(interpreter, node->args[SCATTER_PLACES]);
    const int64_t count = node_elements(node), extent = node->shape.dim[node->shape.rank - 1];
    const int64_t all_writes = node_elements(node->args[0]), writes = all_writes / (count / extent);
    for (int64_t i = 0; i < count; i++)
        out[i] = scatter_start(node->reducer, node->dtype);
    for (int64_t i = 0; i < all_writes; i++) {
        if (places[i].integer < 0 || places[i].integer >= extent)
            continue;
        Scalar *total = &out[i / writes * extent + places[i].integer];
        *total = combine(node->reducer, node->dtype, *total, values[i]);
    }
    for (int64_t i = 0; i < count; i++)
        out[i] = fit(out[i], node->dtype);
}

static void run_scan(Interpreter *interpreter, const Node *node, Scalar *out) {
    const Scalar *x = values_of(interpreter, node->args[0]);
    const int64_t count = node_elements(node), step = row_major(&node->shape).step[node->axis];
    for (int64_t i = 0; i < count; i++) {
        const bool first = i / step % node->shape.dim[node->axis] == 0;
        out[i] = first ? x[i] : combine(node->reducer, node->dtype, out[i - step], x[i]);
    }
    for (int64_t i = 0; i < count; i++)
        out[i] = fit(out[i], node->dtype);
}

static Scalar add_products(const Node *node, Scalar sum, Scalar *a, Scalar *b, int64_t length) {
    for (int64_t i = 0; node->tf32 && i < length; i++) {
        a[i] = op_evaluate(OP_ROUND_TF32, F32, &a[i]);
        b[i] = op_evaluate(OP_ROUND_TF32, F32, &b[i]);
    }
    if (dtype_is_float(node->dtype))
        for (int64_t i = 0; i < length; i++)
            sum.real += a[i].real * b[i].real;
    else
        for (int64_t i = 0; i < length; i++)
            sum.integer =
                (int64_t)((uint64_t)sum.integer + (uint64_t)a[i].integer * (uint64_t)b[i].integer);
    return sum;
}

static void run_contract(Interpreter *interpreter, const Node *node, Scalar *out) {
    const bool direct = node->arg_count > CONTRACT_UNSAFE &&
                        values_of(interpreter, node->args[CONTRACT_UNSAFE])->integer;
    const Reader a = reader_of(interpreter, node->args[direct ? CONTRACT_DIRECT_A : CONTRACT_A]);
    const Reader b = reader_of(interpreter, node->args[direct ? CONTRACT_DIRECT_B : CONTRACT_B]);
    const Shape *shape = &a.node->shape;

    /* The longest summed axis is read a run at a time. */
    int along = 0;
    int64_t length = 1;
    for (int axis = node->shape.rank; axis < shape->rank; axis++)
        if (shape->dim[axis] > length)
            length = shape->dim[along = axis];
    const Axes kept = axes_range(0, node->shape.rank);
    const Axes summed =
        axes_without(axes_range(kept.count, shape->rank), length > 1 ? AXES(along) : (Axes){0});
    Scalar *run_a = NEW_ARRAY(interpreter->arena, Scalar, 2 * length), *run_b = run_a + length;
    Index index = {0};
    do {
        Scalar sum = {0};
        do {
            read_run(&a, &index, along, length, run_a);
            read_run(&b, &index, along, length, run_b);
            sum = add_products(node, sum, run_a, run_b, length);
        } while (advance(&index, shape, &summed));
        *out++ = fit(sum, node->dtype);
    } while (advance(&index, shape, &kept));
}

/* A cell's expression at each column. Its nodes' arrays are listed in `rows`, by id. */
static const Scalar *cell_row(Arena *arena, const Node *node, const Scalar **rows,
                              const Scalar *const *params, int64_t count) {
    if (node->kind == NODE_PARAM)
        return params[node->index];
    if (rows[node->id])
        return rows[node->id];
    const Scalar *operands[3];
    for (int i = 0; i < node->arg_count; i++)
        operands[i] = cell_row(arena, node->args[i], rows, params, count);
    Scalar *row = NEW_ARRAY(arena, Scalar, count);
    for (int64_t j = 0; j < count; j++) {
        Scalar args[3] = {0};
        for (int i = 0; i < node->arg_count; i++)
            args[i] = operands[i][j];
        row[j] = node->kind == NODE_CONST ? node->value : apply_map(node, args);
    }
    return rows[node->id] = row;
}

static const Scalar *run_gate(Arena *arena, const Scalar *operand, const Scalar *weight,
                              int64_t batch, int64_t width) {
    Scalar *gate = NEW_ARRAY(arena, Scalar, batch * width);
    for (int64_t row = 0; row < batch; row++)
        for (int64_t k = 0; k < width; k++)
            for (int64_t j = 0; j < width; j++)
                gate[row * width + j].real +=
                    operand[row * width + k].real * weight[k * width + j].real;
    return gate;
}

static void run_loop(Interpreter *interpreter, const Node *node, Scalar *out) {
    const Cell *cell = node->cell;
    const int64_t steps = node->shape.dim[0], batch = node->shape.dim[1];
    const int64_t width = node->shape.dim[2], count = batch * width;
    const int first_gate = cell->states + cell->feeds;
    for (int64_t step = 0; step < steps; step++) {
        Arena *scratch = arena_scratch(interpreter->arena);
        const Scalar **rows = NEW_ARRAY(scratch, const Scalar *, node->id);
        const Scalar *params[MAX_STATES + MAX_FEEDS + MAX_GATES] = {0};
        for (int i = 0; i < cell->states; i++)
            params[i] =
                step ? out + (i * steps + step - 1) * count : values_of(interpreter, node->args[i]);
        for (int i = cell->states; i < first_gate; i++)
            params[i] = values_of(interpreter, node->args[i]) + step * count;
        for (int gate = 0; gate < cell->gates; gate++)
            params[first_gate + gate] =
                run_gate(scratch, cell_row(scratch, cell->operand[gate], rows, params, count),
                         values_of(interpreter, node->args[first_gate + gate]), batch, width);
        for (int i = 0; i < cell->states; i++)
            memcpy(out + (i * steps + step) * count,
                   cell_row(scratch, cell->next[i], rows, params, count),
                   (size_t)count * sizeof *out);
    }
}

/* The scores of row `row` of an attention, which counts through all the batch. */
static const Scalar *scores_of_row(Interpreter *interpreter, const Node *node, int64_t row) {
    const int64_t *dim = node->args[ATTENTION_KEY]->shape.dim, keys = dim[1], features = dim[2];
    const Scalar *query = values_of(interpreter, node->args[ATTENTION_QUERY]) + row * features;
    const Scalar *key = values_of(interpreter, node->args[ATTENTION_KEY]) +
                        row / node->shape.dim[1] * keys * features;
    Arena *scratch = arena_scratch(interpreter->arena);
    Scalar *dots = NEW_ARRAY(scratch, Scalar, keys);
    for (int64_t i = 0; i < keys * features; i++)
        dots[i / features].real += query[i % features].real * key[i].real;
    const Scalar *params[ATTENTION_MOST_ARGS] = {dots};
    for (int i = ATTENTION_FEEDS; i < node->arg_count; i++)
        params[1 + i - ATTENTION_FEEDS] = values_of(interpreter, node->args[i]) + row * keys;
    return cell_row(scratch, node->formula, NEW_ARRAY(scratch, const Scalar *, node->id), params,
                    keys);
}

static void run_attention(Interpreter *interpreter, const Node *node, Scalar *out) {
    const int64_t keys = node->args[ATTENTION_VALUE]->shape.dim[1], width = node->shape.dim[2];
    const int64_t count = node_elements(node);
    for (int64_t row = 0; row < count / width; row++, out += width) {
        const Scalar *scores = scores_of_row(interpreter, node, row);
        const Scalar *values = values_of(interpreter, node->args[ATTENTION_VALUE]) +
                               row / node->shape.dim[1] * keys * width;
        Scalar exp_sum[2] = {0};
        if (node_is_tuple(node))
            reduce_row(node, scores, keys, exp_sum);
        const double peak = exp_sum[0].real, sum = exp_sum[1].real;
        for (int64_t key = 0; key < keys; key++) {
            double weight = scores[key].real;
            if (node_is_tuple(node))
                weight = peak == -INFINITY ? 0 : exp(weight - peak) / sum;
            for (int64_t i = 0; i < width; i++)
                out[i].real += weight * values[key * width + i].real;
        }
        for (int64_t i = 0; node_is_tuple(node) && i < width; i++)
            out[count + i].real = peak == -INFINITY ? peak : peak + log(sum);
    }
}

static Scalar *run_node(Interpreter *interpreter, const Node *node) {
    const int64_t count = node_elements(node);
    switch (node->kind) {
    case NODE_CONST:
    case NODE_VIEW:
    case NODE_PARAM: return NULL;
    case NODE_RESHAPE: return values_of(interpreter, node->args[0]);
    case NODE_RESULT: return interpreter->values[node->args[0]->id] + node->index * count;
    default: break;
    }
    Scalar *out = NEW_ARRAY(interpreter->arena, Scalar, count * node_results(node));
    switch (node->kind) {
    case NODE_MAP: run_map(interpreter, node, out); break;
    case NODE_CONCAT: run_concat(interpreter, node, out); break;
    case NODE_GATHER: run_gather(interpreter, node, out); break;
    case NODE_REDUCE: run_reduce(interpreter, node, out); break;
    case NODE_SCATTER: run_scatter(interpreter, node, out); break;
    case NODE_SCAN: run_scan(interpreter, node, out); break;
    case NODE_CONTRACT: run_contract(interpreter, node, out); break;
    case NODE_ATTENTION: run_attention(interpreter, node, out); break;
    case NODE_LOOP: run_loop(interpreter, node, out); break;
    default:
        REQUIRE(node->kind == NODE_IOTA);
        for (int64_t i = 0; i < count; i++)
            out[i].integer = i;
    }
    return out;
}

static Scalar *load_input(Interpreter *interpreter, const Input *input, const void *buffer) {
    const Node *node = input->node;
    const Axes axes = axes_range(0, node->shape.rank);
    const int64_t count = node_elements(node);
    Scalar *values = NEW_ARRAY(interpreter->arena, Scalar, count);
    Index index = {0};
    for (int64_t i = 0; i < count; i++, advance(&index, &node->shape, &axes))
        values[i] =
            scalar_load(node->dtype, buffer, affine_at(&input->layout.strides, axes.count, &index));
    return values;
}

static void store_node(Interpreter *interpreter, const Node *node, const Layout *layout,
                       void *buffer) {
    const Scalar *values = values_of(interpreter, node);
    const Axes axes = axes_range(0, node->shape.rank);
    const int64_t count = node_elements(node);
    Index index = {0};
    for (int64_t i = 0; i < count; i++, advance(&index, &node->shape, &axes))
        scalar_store(node->dtype, buffer, affine_at(&layout->strides, axes.count, &index),
                     values[i]);
}

static void run_check(Interpreter *interpreter, const Check *check) {
    const Scalar *failed = values_of(interpreter, check->node);
    for (int64_t i = 0; i < node_elements(check->node); i++)
        if (failed[i].integer)
            fail(BALUN_OUT_OF_RANGE, "%s", check->message);
}

void graph_interpret(const Graph *graph, void *const *inputs, void *const *outputs) {
    Arena *arena = arena_scratch(graph->arena);
    Interpreter interpreter = {arena, NEW_ARRAY(arena, Scalar *, graph->nodes.count)};
    const bool *live = graph_live_nodes(graph, arena);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (live[id] && node->kind == NODE_INPUT)
            interpreter.values[id] =
                load_input(&interpreter, &graph->inputs.items[node->index], inputs[node->index]);
        else if (live[id])
            interpreter.values[id] = run_node(&interpreter, node);
    }
    for (int i = 0; i < graph->checks.count; i++)
        run_check(&interpreter, &graph->checks.items[i]);
    for (int i = 0; i < graph->outputs.count; i++) {
        const Output *output = &graph->outputs.items[i];
        store_node(&interpreter, output->node, &output->layout, outputs[i]);
    }
    for (int i = 0; i < graph->updates.count; i++) {
        const Update *update = &graph->updates.items[i];
        store_node(&interpreter, update->node, &graph->inputs.items[update->input].layout,
                   inputs[update->input]);
    }
    arena_release(arena);
}
