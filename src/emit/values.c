#include "emit/values.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct Spelling {
    const char *scalar, *vector, *prefix;
} Spelling;

static Spelling spelling(DType dtype) {
    switch (dtype_in_registers(dtype)) {
    case BOOL: return (Spelling){"mask", "vb", "b"};
    case I64: return (Spelling){"i64", "vl", "i"};
    case F64: return (Spelling){"double", "vd", "d"};
    default: return (Spelling){"float", "vf", "v"};
    }
}

const char *scalar_type(DType dtype) {
    return spelling(dtype).scalar;
}

static bool is_narrow(DType dtype, Style style) {
    return style != BY_LANE && dtype != I64 && dtype_in_registers(dtype) == I64;
}

const char *vector_type(DType dtype, Style style) {
    return is_narrow(dtype, style) ? "vi" : spelling(dtype).vector;
}

void print_number(Text *text, const char *before, int64_t value, const char *after) {
    text_add(text, "%s", before);
    source_add_number(text, value);
    text_add(text, "%s", after);
}

const char *live_lanes(const Trace *trace, const Bound *bound) {
    return bound ? formatted(trace->indexer.arena, "live%d", bound->number + 1) : "live";
}

static uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static void print_constant(Text *text, DType dtype, Scalar value, bool sizes_vary) {
    const char *suffix = dtype == F64 ? "" : "f";
    if (dtype == BOOL)
        text_add(text, "MASK(%d)", value.integer != 0);
    else if (!dtype_is_float(dtype) && value.integer == INT64_MIN)
        text_add(text, "(i64)%" PRIu64 "ULL", (uint64_t)value.integer);
    else if (!dtype_is_float(dtype))
        print_number(text, "(i64)", value.integer, "");
    else if (isnan(value.real))
        text_add(text, "NOT_A_NUMBER");
    else if (isinf(value.real))
        text_add(text, "%sINFINITE", value.real < 0 ? "-" : "");
    else if (sizes_vary && dtype != F64) /* A mean's divisor, for one, follows the sizes. */
        print_number(text, "float_from_bits(", bits_of((float)value.real), ")");
    else if (sizes_vary && value.real != 0)
        print_number(text, "double_from_bits(", value.integer, ")");
    else
        text_add(text, "%a%s", value.real, suffix);
}

static const char *each_lane(Arena *arena, DType dtype, Style style, const char *expression) {
    return formatted(arena, "%s(%s, %s)", style == IN_SPLATS ? "ONCE" : "EACH",
                     vector_type(dtype, style), expression);
}

static const char *cast_expression(Arena *arena, const Value *from, DType to, Style style) {
    const DType held = dtype_in_registers(from->dtype), wanted = dtype_in_registers(to);
    const int x = from->number;
    if (held == wanted)
        return formatted(arena, held == I64 ? "AT(t%d)" : "t%d", x);
    if (wanted == BOOL)
        return held == F32 ? formatted(arena, "v_ne(t%d, SPLAT(vf, 0.0f))", x)
                           : each_lane(arena, to, style, formatted(arena, "MASK(AT(t%d) != 0)", x));
    if (wanted == I64)
        return formatted(arena, held == BOOL ? "(AT(t%d) != 0)" : "i_from_real(AT(t%d))", x);
    if (held == BOOL && wanted == F32)
        return formatted(arena, "v_from_mask(t%d)", x);
    return each_lane(arena, to, style,
                     formatted(arena, held == BOOL ? "(%s)(AT(t%d) != 0)" : "(%s)AT(t%d)",
                               spelling(to).scalar, x));
}

/* A scalar expression if the result is an integer, else a vector one. */
static const char *op_expression(Arena *arena, const Value *value, Style style) {
    if (value->op == OP_CAST)
        return cast_expression(arena, value->args[0], value->dtype, style);
    const OpInfo *info = op_info(value->op);
    const DType held = dtype_in_registers(value->args[info->arity - 1]->dtype);
    const bool by_lane = held == I64 || held == F64;
    Text call = {.arena = arena};
    text_add(&call, "%s_%s(", spelling(held).prefix, info->name);
    for (int i = 0; i < info->arity; i++)
        text_add(&call, by_lane ? "%sAT(t%d)" : "%st%d", i ? ", " : "", value->args[i]->number);
    text_add(&call, ")");
    if (!by_lane || dtype_in_registers(value->dtype) == I64)
        return call.chars;
    return each_lane(arena, value->dtype, style, call.chars);
}

/* An operation from or to narrow integers, on whole vectors. Null for any other. */
static const char *narrow_expression(Arena *arena, const Value *value, Style style) {
    const OpInfo *info = op_info(value->op);
    const Value *last = value->args[info->arity - 1];
    if (!is_narrow(value->dtype, style) && !is_narrow(last->dtype, style))
        return NULL;
    Text call = {.arena = arena};
    if (value->op != OP_CAST) {
        text_add(&call, "n_%s(", info->name);
        for (int i = 0; i < info->arity; i++)
            text_add(&call, "%st%d", i ? ", " : "", value->args[i]->number);
        text_add(&call, ")");
    } else if (is_narrow(value->dtype, style)) {
        text_add(&call, "N_FROM_%s(t%d)", scalar_type(last->dtype), last->number);
    } else {
        text_add(&call, "N_TO_%s(t%d)", scalar_type(value->dtype), last->number);
    }
    return call.chars;
}

/* Narrow types are held wide, but wrap or round after every operation as they do in eager. */
static const char *rounded_expression(Arena *arena, const Value *value, Style style) {
    const char *whole = narrow_expression(arena, value, style), *name = dtype_name(value->dtype);
    const char *expression = whole ? whole : op_expression(arena, value, style);
    if (is_narrow(value->dtype, style))
        return formatted(arena, "WRAP_%s(%s)", name, expression);
    if (dtype_in_registers(value->dtype) == I64 && !whole)
        return each_lane(arena, I64, style, formatted(arena, "(i64)(%s)%s", name, expression));
    if ((value->dtype == F16 || value->dtype == BF16) && value->op != OP_WHERE)
        return formatted(arena, "v_round_%s(%s)", name, expression);
    return expression;
}

void mark_needed(const Value *value, bool *needed) {
    if (!value || needed[value->number])
        return;
    needed[value->number] = true;
    for (int i = 0; i < COUNT_OF(value->args); i++)
        mark_needed(value->args[i], needed);
}

static void print_value(Text *text, const Trace *trace, const Value *value, Style style) {
    Arena *arena = trace->indexer.arena;
    const bool narrow = is_narrow(value->dtype, style);
    const char *type = vector_type(value->dtype, style), *cast = narrow ? "(i32)" : "";
    const char *from_array = narrow ? "NARROWED_ARGUMENT" : "ARGUMENT";
    switch (value->kind) {
    case VALUE_ARGUMENT:
        text_add(text, "%s(%s, value%d)", from_array, type, value->position);
        break;
    case VALUE_PARAM: text_add(text, "params[%d]", value->position); break;
    case VALUE_KNOWN: REQUIRE(false); break; /* It has been given its array by now. */
    case VALUE_IN_ARRAY: text_add(text, "%s(%s, %s)", from_array, type, value->array); break;
    case VALUE_IN_FIRST_LANE: text_add(text, "SPLAT(%s, %s%s[0])", type, cast, value->array); break;
    case VALUE_LOADED: text_add(text, "LANE(x%d)", value->access->number); break;
    case VALUE_IN_BOUND: text_add(text, "IS_LIVE(%s)", live_lanes(trace, value->bound)); break;
    case VALUE_OP: text_add(text, "%s", rounded_expression(arena, value, style)); break;
    case VALUE_CONSTANT:
        text_add(text, "SPLAT(%s, %s", type, cast);
        print_constant(text, value->dtype, value->constant, trace->constants_vary);
        text_add(text, ")");
        break;
    }
}

void print_values(Text *text, const Trace *trace, const char *indent, const bool *needed,
                  Style style) {
    for (int i = 0; i < trace->values.count; i++) {
        if (needed && !needed[i])
            continue;
        const Value *value = trace->values.items[i];
        text_add(text, "%sconst %s t%d = ", indent, vector_type(value->dtype, style), i);
        print_value(text, trace, value, style);
        text_add(text, ";\n");
    }
}

void print_return(Text *text, const char *array, const Value *value, Style style) {
    if (is_narrow(value->dtype, style))
        text_add(text, "        RETURN_WIDENED(%s, t%d);\n", array, value->number);
    else
        text_add(text, "        RETURN(%s, %s, t%d);\n", spelling(value->dtype).vector, array,
                 value->number);
}
