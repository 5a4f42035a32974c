/* Prints a trace as a C function, in the words of kernels/README.md. */
#include "emit/hook.h"

#include "base/integers.h"
#include "emit/access.h"

#include <inttypes.h>

static const char *memory_type(DType dtype) {
    return dtype == BOOL ? "boolean" : dtype_name(dtype);
}

static Style style_of(const Emitter *emitter) {
    return emitter->has_vectors ? IN_VECTORS : BY_LANE;
}

typedef enum IndexForm {
    FIRST_LANE = 0,
    ANY_LANE = 1, /* Inside FOR_LANES. */
    WIDE = 2,     /* In 64 bits, whatever idx is. */
} IndexForm;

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
    return emitter->has_vectors ? 1 : access_width(trace, access);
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

/* An index that differs by lane, as a vector of 32 bits that wrap. */
static void print_lane_indices(Emitter *emitter, const Index *index) {
    Text *text = &emitter->hooks;
    print_number(text, "((u32)(", index->offset, ")");
    for (int i = 0; i < index->count; i++) {
        const Variable *variable = index->term[i].variable;
        print_number(text, " + (u32)(", index->term[i].factor, ") * ");
        if (variable->motion == IRREGULAR && variable->dividend) {
            text_add(text, "(");
            print_lane_indices(emitter, variable->dividend);
            print_number(text, " / (u32)", variable->divisor, ")");
        } else if (variable->motion == IRREGULAR) {
            text_add(text, "SAFE_INDICES(pick%d", variable->number);
            print_number(text, ", ", variable->range.high + 1, ")");
        } else if (!variable->name) {
            text_add(text, "(u32)q%d", variable->number);
        } else {
            text_add(text, variable->motion == STEPS ? "COUNT_FROM(%s)" : "(u32)%s",
                     variable->name);
        }
    }
    text_add(text, ")");
}

/* With room to take one such from another. */
static bool fits_in_32_bits(const Index *index) {
    const Interval range = index_range(index);
    bool fits = max_of(-range.low, range.high) < INT32_MAX / 2;
    for (int i = 0; fits && i < index->count; i++) {
        const Variable *variable = index->term[i].variable;
        if (variable->motion == IRREGULAR && variable->dividend)
            fits = variable->divisor < INT32_MAX && fits_in_32_bits(variable->dividend);
    }
    return fits;
}

/* As one address for all lanes and a vector of offsets, where the prelude can take that. */
static bool print_gather(Emitter *emitter, const Trace *trace, const Access *access) {
    Index still = {.offset = access->index->offset}, moving = {0};
    for (int i = 0; i < access->index->count; i++) {
        Index *part = access->index->term[i].variable->motion == STILL ? &still : &moving;
        part->term[part->count++] = access->index->term[i];
    }
    const DType dtype = access->node->dtype;
    if (!emitter->has_vectors || dtype_in_registers(dtype) != F32 || !fits_in_32_bits(&moving))
        return false;
    Access base = *access;
    base.index = &still;
    text_add(&emitter->hooks, "    GATHER(x%d, %s, ", access->number, memory_type(dtype));
    print_address(emitter, &base, FIRST_LANE);
    text_add(&emitter->hooks, ", ");
    print_lane_indices(emitter, &moving);
    text_add(&emitter->hooks, ", %s);\n", live_lanes(trace, access->bound));
    return true;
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
    } else if (!print_gather(emitter, trace, access)) {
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
        if (emitter->has_vectors)
            text_add(text, "    if (ANY_OF(x%d, %s))\n", access->number, live);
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

/* Whether dead lanes too hold what is the same in all live ones. */
static bool are_splats(const Trace *trace, const bool *needed) {
    for (int i = 0; i < trace->values.count; i++) {
        const Value *value = trace->values.items[i];
        if (needed[i] && value->kind != VALUE_CONSTANT && value->kind != VALUE_OP &&
            !(value->kind == VALUE_LOADED && value->access->place))
            return false;
    }
    return true;
}

static void print_pick(Emitter *emitter, const Trace *trace, const Pick *pick) {
    Text *text = &emitter->hooks;
    const Variable *variable = pick->index->term[0].variable;
    const int number = variable->number;
    bool *needed = NEW_ARRAY(trace->indexer.arena, bool, trace->values.count);
    mark_needed(pick->value, needed);
    const bool once =
        emitter->has_vectors && variable->motion == STILL && are_splats(trace, needed);
    text_add(text, "    PACK(vl, pick%d);\n    EACH_LANE() {\n", number);
    print_values(text, trace, "        ", needed, once ? IN_SPLATS : style_of(emitter));
    text_add(text, "        LANE(pick%d) = t%d;\n    }\n", number, pick->value->number);
    if (variable->motion != STILL)
        return;
    if (once)
        text_add(text, "    const idx q%d = safe_index(pick%d[0]", number, number);
    else /* Any live lane has it. */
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
                     vector_type(accesses[i]->node->dtype, style_of(emitter)), accesses[i]->number);
    for (int i = 0; i < trace->accesses.count; i++)
        if (accesses[i]->stage == stage && !accesses[i]->stored)
            print_load(emitter, trace, accesses[i]);
    if (stage < trace->picks.count)
        print_pick(emitter, trace, &trace->picks.items[stage]);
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
    print_values(text, trace, "        ", needed, style_of(emitter));
    for (int i = 0; i < trace->accesses.count; i++)
        if (trace->accesses.items[i]->stored)
            text_add(text, "        LANE(x%d) = t%d;\n", trace->accesses.items[i]->number,
                     trace->accesses.items[i]->stored->number);
    if (trace->result)
        print_return(text, "result", trace->result, style_of(emitter));
    for (int i = 0; i < trace->returns.count; i++)
        print_return(text, trace->returns.items[i].array, trace->returns.items[i].value,
                     style_of(emitter));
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
    print_hook(emitter, name, frame, formatted(scratch, ", %s *result", scalar_type(node->dtype)),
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
        text_add(&arrays, ", const %s *value%d", scalar_type(result->dtype), i);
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
