/* Reading and checking arguments, and the types and shapes that they lead to. */
#include "lower/operator.h"
#include "program/program.h"

#include <string.h>

Value tensors_value(Graph *graph, Node *const *nodes, int count) {
    Value *items = NEW_ARRAY(graph->arena, Value, count);
    for (int i = 0; i < count; i++)
        items[i] = tensor_value(nodes[i]);
    return (Value){VALUE_LIST, .count = count, .items = items};
}

const char *shape_text(Graph *graph, const Shape *shape) {
    Text text = {.arena = graph->arena};
    shape_print(shape, &text);
    return text.chars;
}

void value_print(const Value *value, Text *text) {
    enum { ENOUGH = 400 };
    if (value->keyword)
        text_add(text, "%s=", value->keyword);
    switch (value->kind) {
    case VALUE_NONE: text_add(text, "none"); break;
    case VALUE_BOOLEAN: text_add(text, "%s", value->integer ? "true" : "false"); break;
    case VALUE_INTEGER: text_add(text, "%lld", (long long)value->integer); break;
    case VALUE_REAL: real_print(value->real, text); break;
    case VALUE_STRING: text_add(text, "\"%s\"", value->string); break;
    case VALUE_TENSOR:
        text_add(text, "%s", dtype_name(value->tensor->dtype));
        shape_print(&value->tensor->shape, text);
        break;
    case VALUE_LIST:
        text_add(text, "[");
        for (int i = 0; i < value->count; i++) {
            text_add(text, "%s", i ? ", " : "");
            if (text->length > ENOUGH) {
                text_add(text, "...");
                break;
            }
            value_print(&value->items[i], text);
        }
        text_add(text, "]");
        break;
    }
}

DType dtype_named(const char *name) {
    for (DType dtype = BOOL; dtype < DTYPE_COUNT; dtype++)
        if (!strcmp(dtype_name(dtype), name))
            return dtype;
    fail(BALUN_UNSUPPORTED,
         "the element type '%s' is not one of bool, u8, i8, i16, i32, i64, f16, bf16, f32 and f64",
         name);
}

DType dtype_or(const Value *name, DType otherwise) {
    return name->kind == VALUE_STRING ? dtype_named(name->string) : otherwise;
}

void check_shape(const Shape *shape) {
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        DEMAND(shape->dim[axis] >= 0, "a size cannot be negative, as %lld is",
               (long long)shape->dim[axis]);
        if (max_of(shape->dim[axis], 1) > MAX_ELEMENTS / elements)
            fail(BALUN_UNSUPPORTED, "a tensor may have at most 2^40 elements");
        elements *= max_of(shape->dim[axis], 1);
    }
}

Shape shape_from(const Value *list) {
    Shape shape = {0};
    DEMAND(list->kind == VALUE_LIST, "a shape must be a list of integers");
    for (int i = 0; i < list->count; i++) {
        DEMAND(list->items[i].kind == VALUE_INTEGER, "a shape must be a list of integers");
        shape_append(&shape, list->items[i].integer);
    }
    check_shape(&shape);
    return shape;
}

void demand_shape(Graph *graph, const char *what, const Node *x, Shape shape) {
    DEMAND(shape_equal(&x->shape, &shape), "%s must have the shape %s, not %s", what,
           shape_text(graph, &shape), shape_text(graph, &x->shape));
}

void demand_float(const Node *x) {
    DEMAND(dtype_is_float(x->dtype), "the input must be floating-point, not %s",
           dtype_name(x->dtype));
}

void demand_same_dtype(const Node *a, const Node *b) {
    DEMAND(a->dtype == b->dtype, "the operands must have one type, not %s and %s",
           dtype_name(a->dtype), dtype_name(b->dtype));
}

int axis_from(int64_t axis, int rank) {
    const int count = rank ? rank : 1;
    DEMAND(axis >= -count && axis < count, "the axis %lld is not between %d and %d",
           (long long)axis, -count, count - 1);
    return (int)floor_mod(axis, count);
}

Axes axes_from(const Value *list, int rank) {
    Axes axes = {0};
    for (int i = 0; i < list->count; i++) {
        const int axis = axis_from(list->items[i].integer, rank);
        DEMAND(!axes_contain(axes, axis), "the axis %d is named twice", axis);
        axes.axis[axes.count++] = axis;
    }
    return axes;
}

/* DTypes are declared from narrow to wide, so the later one holds both but for two pairs. */
static DType promote(DType a, DType b) {
    if (a > b)
        return promote(b, a);
    if (a == U8 && b == I8)
        return I16;
    return a == F16 && b == BF16 ? F32 : b;
}

static int category(DType dtype) {
    return dtype_is_float(dtype) ? 2 : dtype != BOOL;
}

DType result_dtype(const Value *operands, int count) {
    enum { TENSORS, SCALAR_TENSORS, NUMBERS, CLASSES };
    DType joined[CLASSES] = {BOOL, BOOL, BOOL};
    for (const Value *operand = operands; operand < operands + count; operand++) {
        if (operand->tensor) {
            DType *into = &joined[operand->tensor->shape.rank ? TENSORS : SCALAR_TENSORS];
            *into = promote(*into, operand->tensor->dtype);
        } else if (operand->kind == VALUE_INTEGER || operand->kind == VALUE_REAL) {
            joined[NUMBERS] = promote(joined[NUMBERS], operand->kind == VALUE_REAL ? F32 : I64);
        }
    }
    DType result = joined[TENSORS];
    for (int lower = SCALAR_TENSORS; lower < CLASSES; lower++)
        if (category(joined[lower]) > category(result))
            result = joined[lower];
    return result;
}

Shape broadcast_shapes(Graph *graph, Shape a, Shape b) {
    if (a.rank < b.rank)
        return broadcast_shapes(graph, b, a);
    Shape result = a;
    for (int axis = 0; axis < b.rank; axis++) {
        int64_t *extent = &result.dim[a.rank - b.rank + axis];
        DEMAND(*extent == b.dim[axis] || *extent == 1 || b.dim[axis] == 1,
               "the shapes %s and %s do not broadcast", shape_text(graph, &a),
               shape_text(graph, &b));
        *extent = *extent == 1 ? b.dim[axis] : *extent;
    }
    check_shape(&result);
    return result;
}
