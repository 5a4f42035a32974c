/* Prints a trace as a C function, in the words of kernels/README.md. */
#include "emit/hook.h"

#include "base/integers.h"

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

static const char *memory_type(DType dtype) {
    return dtype == BOOL ? "boolean" : dtype_name(dtype);
}

typedef enum IndexForm {
    FIRST_LANE = 0,
    ANY_LANE = 1, /* Inside FOR_LANES. */
    WIDE = 2,     /* In 64 bits, whatever idx is. */
} IndexForm;

static void print_number(Text *text, const char *before, int64_t value, const char *after) {
    text_add(text, "%s", before);
    source_add_number(text, value);
    text_add(text, "%s", after);
}

static void print_index(Emitter *emitter, const Index *index, int64_t shift, IndexForm form);

static void print_quotient(Emitter *emitter, const Variable *variable, IndexForm form) {
    text_add(&emitter->hooks, "QUOTIENT(");
    print_index(emitter, variable->dividend, 0, form & ANY_LANE);
    print_number(&emitter->hooks, ", ", variable->divisor, ")");
}

static void print_index(Emitter *emitter, const Index *index, int64_t shift, IndexForm form) {
    Text *text = &emitter->hooks;
    const int64_t offset = index->offset + shift;
    int64_t largest = magnitude(offset);
    for (int i = 0; i < index->count; i++) {
        const Variable *variable = index->term[i].variable;
        const int64_t factor = index->term[i].factor;
        largest += magnitude(factor) * variable->range.high;
        text_add(text, "%s%s", factor < 0 ? (i ? " - " : "-") : (i ? " + " : ""),
                 form & WIDE ? "(i64)" : "");
        if (variable->motion == IRREGULAR && variable->dividend) {
            print_quotient(emitter, variable, form);
        } else if (variable->motion == IRREGULAR) {
            text_add(text, "safe_index(pick%d[lane]", variable->number);
            print_number(text, ", ", variable->range.high + 1, ")");
        } else if (!variable->name) {
            text_add(text, "q%d", variable->number);
        } else {
            text_add(text, variable->motion == STEPS && form & ANY_LANE ? "(%s + lane)" : "%s",
                     variable->name);
        }
        if (magnitude(factor) != 1)
            print_number(text, " * ", magnitude(factor), "");
    }
    if (!index->count)
        source_add_number(text, offset);
    else if (offset)
        print_number(text, offset < 0 ? " - " : " + ", magnitude(offset), "");
    if (!(form & WIDE))
        emitter->largest_index = max_of(emitter->largest_index, largest);
}

static void mark_used(const Index *index, bool *used) {
    for (int i = 0; i < index->count; i++) {
        const Variable *variable = index->term[i].variable;
        if (!used[variable->number] && variable->dividend)
            mark_used(variable->dividend, used);
        used[variable->number] = true;
    }
}

static void print_variables(Emitter *emitter, const Trace *trace, int stage) {
    const Indexer *indexer = &trace->indexer;
    bool *used = NEW_ARRAY(indexer->arena, bool, indexer->variables.count);
    for (int i = 0; i < trace->bounds.count; i++)
        mark_used(trace->bounds.items[i]->index, used);
    for (int i = 0; i < trace->accesses.count; i++)
        mark_used(trace->accesses.items[i]->index, used);
    for (int i = 0; i < indexer->variables.count; i++) {
        const Variable *variable = indexer->variables.items[i];
        if (!variable->dividend) {
            emitter->largest_index = max_of(emitter->largest_index, variable->range.high);
        } else if (used[i] && variable->motion == STILL && variable->stage == stage) {
            text_add(&emitter->hooks, "    const idx q%d = ", i);
            print_quotient(emitter, variable, FIRST_LANE);
            text_add(&emitter->hooks, ";\n");
        }
    }
}

static const char *live_lanes(const Trace *trace, const Bound *bound) {
    return bound ? formatted(trace->indexer.arena, "live%d", bound->number + 1) : "live";
}

static void print_bound(Emitter *emitter, const Trace *trace, const Bound *bound) {
    Text *text = &emitter->hooks;
    const char *name = live_lanes(trace, bound), *within = live_lanes(trace, bound->within);
    emitter->largest_index = max_of(emitter->largest_index, bound->extent);
    if (index_is_regular(bound->index)) {
        text_add(text, "    const lanes_t %s = %s & LANES_WITHIN(", name, within);
        print_index(emitter, bound->index, 0, FIRST_LANE);
        print_number(text, ", ", index_lane_step(bound->index), "");
        print_number(text, ", ", bound->extent, ");\n");
    } else {
        text_add(text, "    lanes_t %s = 0;\n    FOR_LANES(%s) %s |= (lanes_t)is_within(", name,
                 within, name);
        print_index(emitter, bound->index, 0, ANY_LANE);
        print_number(text, ", ", bound->extent, ") << lane;\n");
    }
}

/* The first access to a buffer moves its constant offset into the pointer, so that kernels that
 * differ only in which slice they touch have one source. */
static void print_address(Emitter *emitter, const Access *access, IndexForm form) {
    REQUIRE(access->place);
    const int size = dtype_size(access->node->dtype);
    const int slot = emitter_operand(emitter, access->place->buffer, access->index->offset * size,
                                     access->stored);
    text_add(&emitter->hooks, "(%s%s *)args->pointer[%d] + (", access->stored ? "" : "const ",
             memory_type(access->node->dtype), slot);
    print_index(emitter, access->index, -emitter->operands.items[slot].offset / size, form | WIDE);
    text_add(&emitter->hooks, ")");
}

/* The load of the other half of the same pairs, as a pool with stride 2 has. */
static const Access *find_partner(const Trace *trace, const Access *access) {
    const int phase = access->place ? access_phase(trace, access) : -1;
    for (int i = 0; phase >= 0 && i < trace->accesses.count; i++) {
        const Access *other = trace->accesses.items[i];
        if (other->place == access->place && other->bound == access->bound &&
            other->stage == access->stage && access_phase(trace, other) == 1 - phase &&
            other->index->offset - access->index->offset == 1 - 2 * phase &&
            index_same_terms(other->index, access->index))
            return other;
    }
    return NULL;
}

static int width_of(const Emitter *emitter, const Trace *trace, const Access *access) {
    return emitter->ignores_width ? 1 : access_width(trace, access);
}

/* A prelude picks instructions by the stride, so only one too long to matter can be an argument. */
static bool lanes_lie_apart(const Trace *trace, const Access *access) {
    enum { LONGEST_SHORT_STRIDE = 4 };
    return trace->plan->graph->sizes_vary && index_is_regular(access->index) &&
           magnitude(index_lane_step(access->index)) > LONGEST_SHORT_STRIDE;
}

static void print_apart(Emitter *emitter, const Trace *trace, const Access *access) {
    Text *text = &emitter->hooks;
    text_add(text, "    %s_APART(x%d, %s, ", access->stored ? "STORE" : "LOAD", access->number,
             memory_type(access->node->dtype));
    print_address(emitter, access, FIRST_LANE);
    print_number(text, ", ", index_lane_step(access->index), ", ");
    text_add(text, "%s);\n", live_lanes(trace, access->bound));
}

static void print_load(Emitter *emitter, const Trace *trace, const Access *access) {
    Text *text = &emitter->hooks;
    const char *live = live_lanes(trace, access->bound), *type = memory_type(access->node->dtype);
    const char *read_only =
        access->place && kernel_writes(emitter->kernel, access->place->buffer) ? "false" : "true";
    const Access *partner = find_partner(trace, access);
    if (partner) {
        if (access_phase(trace, access) == 1)
            return;
        text_add(text, "    LOAD_PAIRS(x%d, x%d, %s, ", access->number, partner->number, type);
        print_address(emitter, access, FIRST_LANE);
        text_add(text, ", %d, %s, %s);\n", width_of(emitter, trace, access), read_only, live);
    } else if (!access->place) {
        text_add(text, "    FOR_LANES(%s) x%d[lane] = ", live, access->number);
        print_index(emitter, access->index, 0, ANY_LANE | WIDE);
        text_add(text, ";\n");
    } else if (lanes_lie_apart(trace, access)) {
        print_apart(emitter, trace, access);
    } else if (index_is_regular(access->index)) {
        text_add(text, "    LOAD(x%d, %s, ", access->number, type);
        print_address(emitter, access, FIRST_LANE);
        text_add(text, ", %" PRId64 ", %d, %d, %s, %s);\n", index_lane_step(access->index),
                 width_of(emitter, trace, access), access_phase(trace, access), read_only, live);
    } else {
        text_add(text, "    FOR_LANES(%s) x%d[lane] = read_%s(", live, access->number, type);
        print_address(emitter, access, ANY_LANE);
        text_add(text, ");\n");
    }
}

static void print_store(Emitter *emitter, const Trace *trace, const Access *access) {
    Text *text = &emitter->hooks;
    const char *live = live_lanes(trace, access->bound), *type = memory_type(access->node->dtype);
    REQUIRE(access->place);
    if (plan_is_alarm(trace->plan, access->place->buffer)) {
        text_add(text, "    FOR_LANES(%s) if (x%d[lane]) RAISE_ALARM(", live, access->number);
        print_address(emitter, access, ANY_LANE);
        text_add(text, ");\n");
    } else if (lanes_lie_apart(trace, access)) {
        print_apart(emitter, trace, access);
    } else if (index_is_regular(access->index)) {
        text_add(text, "    STORE(x%d, %s, ", access->number, type);
        print_address(emitter, access, FIRST_LANE);
        text_add(text, ", %" PRId64 ", %d, %s);\n", index_lane_step(access->index),
                 width_of(emitter, trace, access), live);
    } else {
        text_add(text, "    FOR_LANES(%s) write_%s(", live, type);
        print_address(emitter, access, ANY_LANE);
        text_add(text, ", x%d[lane]);\n", access->number);
    }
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

static const char *cast_expression(Arena *arena, const Value *from, DType to) {
    const DType held = dtype_in_registers(from->dtype), wanted = dtype_in_registers(to);
    const int x = from->number;
    if (held == wanted)
        return formatted(arena, held == I64 ? "AT(t%d)" : "t%d", x);
    if (wanted == BOOL)
        return held == F32 ? formatted(arena, "v_ne(t%d, SPLAT(vf, 0.0f))", x)
                           : formatted(arena, "EACH(vb, MASK(AT(t%d) != 0))", x);
    if (wanted == I64)
        return formatted(arena, held == BOOL ? "(AT(t%d) != 0)" : "i_from_real(AT(t%d))", x);
    if (held == BOOL && wanted == F32)
        return formatted(arena, "v_from_mask(t%d)", x);
    return formatted(arena, held == BOOL ? "EACH(%s, (%s)(AT(t%d) != 0))" : "EACH(%s, (%s)AT(t%d))",
                     spelling(to).vector, spelling(to).scalar, x);
}

/* A scalar expression if the result is an integer, else a vector one. */
static const char *op_expression(Arena *arena, const Value *value) {
    if (value->op == OP_CAST)
        return cast_expression(arena, value->args[0], value->dtype);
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
    return formatted(arena, "EACH(%s, %s)", spelling(value->dtype).vector, call.chars);
}

/* Narrow types are held wide, but wrap or round after every operation as they do in eager. */
static void print_op(Text *text, Arena *arena, const Value *value) {
    const char *expression = op_expression(arena, value);
    if (dtype_in_registers(value->dtype) == I64)
        text_add(text, "EACH(vl, (i64)(%s)%s)", dtype_name(value->dtype), expression);
    else if ((value->dtype == F16 || value->dtype == BF16) && value->op != OP_WHERE)
        text_add(text, "v_round_%s(%s)", dtype_name(value->dtype), expression);
    else
        text_add(text, "%s", expression);
}

static void mark_needed(const Value *value, bool *needed) {
    if (!value || needed[value->number])
        return;
    needed[value->number] = true;
    for (int i = 0; i < COUNT_OF(value->args); i++)
        mark_needed(value->args[i], needed);
}

/* All of them if `needed` is null. */
static void print_some_values(Text *text, const Trace *trace, const char *indent,
                              const bool *needed) {
    for (int i = 0; i < trace->values.count; i++) {
        if (needed && !needed[i])
            continue;
        const Value *value = trace->values.items[i];
        const char *type = spelling(value->dtype).vector;
        text_add(text, "%sconst %s t%d = ", indent, type, i);
        switch (value->kind) {
        case VALUE_ARGUMENT: text_add(text, "ARGUMENT(%s, value%d)", type, value->position); break;
        case VALUE_PARAM: text_add(text, "params[%d]", value->position); break;
        case VALUE_KNOWN: REQUIRE(false); break; /* It has been given its array by now. */
        case VALUE_IN_ARRAY: text_add(text, "ARGUMENT(%s, %s)", type, value->array); break;
        case VALUE_IN_FIRST_LANE: text_add(text, "SPLAT(%s, %s[0])", type, value->array); break;
        case VALUE_LOADED: text_add(text, "LANE(x%d)", value->access->number); break;
        case VALUE_IN_BOUND: text_add(text, "IS_LIVE(%s)", live_lanes(trace, value->bound)); break;
        case VALUE_OP: print_op(text, trace->indexer.arena, value); break;
        case VALUE_CONSTANT:
            text_add(text, "SPLAT(%s, ", type);
            print_constant(text, value->dtype, value->constant, trace->constants_vary);
            text_add(text, ")");
            break;
        }
        text_add(text, ";\n");
    }
}

void print_values(Text *text, const Trace *trace, const char *indent) {
    print_some_values(text, trace, indent, NULL);
}

static void print_pick(Text *text, const Trace *trace, const Pick *pick) {
    const Variable *variable = pick->index->term[0].variable;
    const int number = variable->number;
    bool *needed = NEW_ARRAY(trace->indexer.arena, bool, trace->values.count);
    mark_needed(pick->value, needed);
    text_add(text, "    PACK(vl, pick%d);\n    EACH_LANE() {\n", number);
    print_some_values(text, trace, "        ", needed);
    text_add(text, "        LANE(pick%d) = t%d;\n    }\n", number, pick->value->number);
    if (variable->motion != STILL)
        return;
    /* Any live lane has it. */
    text_add(text, "    idx q%d = 0;\n    FOR_LANES(%s) q%d = safe_index(pick%d[lane]", number,
             live_lanes(trace, pick->bound), number, number);
    print_number(text, ", ", pick->extent, ");\n");
}

static void print_indices(Emitter *emitter, const Trace *trace, int stage) {
    print_variables(emitter, trace, stage);
    for (int i = 0; i < trace->bounds.count; i++)
        if (trace->bounds.items[i]->stage == stage)
            print_bound(emitter, trace, trace->bounds.items[i]);
}

static void print_stage(Emitter *emitter, const Trace *trace, int stage) {
    const Access *const *accesses = trace->accesses.items;
    print_indices(emitter, trace, stage);
    for (int i = 0; i < trace->accesses.count; i++)
        if (accesses[i]->stage == stage)
            text_add(&emitter->hooks, "    PACK(%s, x%d);\n",
                     spelling(accesses[i]->node->dtype).vector, accesses[i]->number);
    for (int i = 0; i < trace->accesses.count; i++)
        if (accesses[i]->stage == stage && !accesses[i]->stored)
            print_load(emitter, trace, accesses[i]);
    if (stage < trace->picks.count)
        print_pick(&emitter->hooks, trace, &trace->picks.items[stage]);
}

static void print_signature(Text *text, const char *name, const Frame *frame, const char *arrays) {
    text_add(text, "HOOK void %s(const Args *args", name);
    for (int i = 0; i <= MAX_RANK && frame->coordinate[i].name; i++)
        text_add(text, ", idx %s", frame->coordinate[i].name);
    text_add(text, ", lanes_t live%s) {\n    enum { HOOK_LANES = %d };\n", arrays, frame->lanes);
}

void print_hook(Emitter *emitter, const char *name, const Frame *frame, const char *arrays,
                const Trace *trace) {
    Text *text = &emitter->hooks;
    print_signature(text, name, frame, arrays);
    for (int stage = 0; stage <= trace->picks.count; stage++)
        print_stage(emitter, trace, stage);
    bool *needed = NEW_ARRAY(trace->indexer.arena, bool, trace->values.count);
    mark_needed(trace->result, needed);
    for (int i = 0; i < trace->returns.count; i++)
        mark_needed(trace->returns.items[i].value, needed);
    for (int i = 0; i < trace->accesses.count; i++)
        mark_needed(trace->accesses.items[i]->stored, needed);
    text_add(text, "    EACH_LANE() {\n");
    print_some_values(text, trace, "        ", needed);
    for (int i = 0; i < trace->accesses.count; i++)
        if (trace->accesses.items[i]->stored)
            text_add(text, "        LANE(x%d) = t%d;\n", trace->accesses.items[i]->number,
                     trace->accesses.items[i]->stored->number);
    if (trace->result)
        text_add(text, "        RETURN(%s, result, t%d);\n", spelling(trace->result->dtype).vector,
                 trace->result->number);
    for (int i = 0; i < trace->returns.count; i++) {
        const Return *kept = &trace->returns.items[i];
        text_add(text, "        RETURN(%s, %s, t%d);\n", spelling(kept->value->dtype).vector,
                 kept->array, kept->value->number);
    }
    text_add(text, "    }\n");
    if (trace->stores_if)
        text_add(text, "    live = %s ? live : 0;\n", trace->stores_if);
    for (int i = 0; i < trace->accesses.count; i++)
        if (trace->accesses.items[i]->stored)
            print_store(emitter, trace, trace->accesses.items[i]);
    text_add(text, "}\n\n");
}

void emit_load_hook(Emitter *emitter, const char *name, Node *node, const Frame *frame) {
    const Plan *plan = emitter->schedule->plan;
    Arena *scratch = arena_scratch(plan->arena);
    print_hook(emitter, name, frame,
               formatted(scratch, ", %s *result", spelling(node->dtype).scalar),
               trace_load(scratch, plan, node, frame));
}

bool lies_in_vectors(const Plan *plan, Node *node, const Frame *frame) {
    const Trace *trace = trace_load(arena_scratch(plan->arena), plan, node, frame);
    return trace->result->kind == VALUE_LOADED && trace->result->access->place &&
           !trace->picks.count && access_is_whole(trace, trace->result->access);
}

void emit_address_hook(Emitter *emitter, const char *name, Node *node, const Frame *frame) {
    const Plan *plan = emitter->schedule->plan;
    const Trace *trace = trace_load(arena_scratch(plan->arena), plan, node, frame);
    const Access *access = trace->result->access;
    print_signature(&emitter->hooks, name, frame, ", const void **address, lanes_t *present");
    print_indices(emitter, trace, 0);
    text_add(&emitter->hooks, "    *address = ");
    print_address(emitter, access, FIRST_LANE);
    text_add(&emitter->hooks, ";\n    *present = %s;\n}\n\n", live_lanes(trace, access->bound));
}

void emit_store_hook(Emitter *emitter, const char *name, const Frame *frame) {
    const Plan *plan = emitter->schedule->plan;
    const Kernel *kernel = emitter->kernel;
    Node *root = kernel->root;
    Arena *scratch = arena_scratch(plan->arena);
    Text arrays = {.arena = scratch};
    for (int i = 0; kernel->family != FAMILY_MAP && i < node_results(root); i++) {
        const Node *result = node_is_tuple(root) ? ir_result(plan->graph, root, i) : root;
        text_add(&arrays, ", const %s *value%d", spelling(result->dtype).scalar, i);
    }
    print_hook(emitter, name, frame, text_string(&arrays),
               trace_store(scratch, plan, kernel, frame));
}

void emit_condition_hook(Emitter *emitter, int lanes) {
    if (!emitter->kernel->condition) {
        text_add(&emitter->hooks, "HOOK bool enabled(const Args *args) { return true; }\n\n");
        return;
    }
    emit_load_hook(emitter, "load_condition", emitter->kernel->condition, &(Frame){.lanes = lanes});
    text_add(&emitter->hooks,
             "HOOK bool enabled(const Args *args) {\n    mask condition[%d];\n"
             "    load_condition(args, 1, condition);\n    return condition[0] != 0;\n}\n\n",
             lanes);
}
