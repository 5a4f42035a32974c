/* Collects one launch's constants, operands and hooks, and assembles its source. */
#include "base/integers.h"
#include "emit/hook.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_OPERANDS = 480 }; /* CUDA passes 4 KB of parameters. */

Emitter *emitter_start(Schedule *schedule, const Kernel *kernel) {
    Arena *arena = schedule->plan->arena;
    Emitter *emitter = NEW(arena, Emitter);
    *emitter = (Emitter){.schedule = schedule,
                         .kernel = kernel,
                         .constants = {.arena = arena},
                         .hooks = {.arena = arena}};
    return emitter;
}

void emit_constant(Emitter *emitter, const char *name, int64_t value) {
    text_add(&emitter->constants,
             value < 0 ? "#define %s (%" PRId64 ")\n" : "#define %s %" PRId64 "\n", name, value);
}

void emit_size(Emitter *emitter, const char *name, int64_t value) {
    text_add(&emitter->constants, "#define %s ", name);
    source_add_number(&emitter->constants, value);
    text_add(&emitter->constants, "\n");
}

void emit_argument(Emitter *emitter, const char *name, int64_t value) {
    text_add(&emitter->constants, "#define %s ", name);
    (emitter->schedule->plan->graph->sizes_vary ? source_add_argument
                                                : source_add_number)(&emitter->constants, value);
    text_add(&emitter->constants, "\n");
}

void emit_each(void (*emit)(Emitter *, const char *, int64_t), Emitter *emitter,
               const Constant *constants, int count) {
    for (int i = 0; i < count; i++)
        emit(emitter, constants[i].name, constants[i].value);
}

int emitter_operand(Emitter *emitter, int buffer, int64_t offset, bool written) {
    for (int slot = 0; slot < emitter->operands.count; slot++) {
        if (emitter->operands.items[slot].buffer == buffer) {
            emitter->operands.items[slot].written |= written;
            return slot;
        }
    }
    if (emitter->operands.count == MOST_OPERANDS)
        fail(BALUN_UNSUPPORTED, "one kernel would touch more than %d tensors", MOST_OPERANDS);
    PUSH(emitter->schedule->plan->arena, emitter->operands, (Operand){buffer, offset, written});
    return emitter->operands.count - 1;
}

void emit_scratch(Emitter *emitter, const char *name, int buffer) {
    text_add(&emitter->constants, "#define %s (args->pointer[%d])\n", name,
             emitter_operand(emitter, buffer, 0, true));
}

void emit_prepared(Emitter *emitter, const char *name, int buffer) {
    text_add(&emitter->constants, "#define %s (args->pointer[%d])\n", name,
             emitter_operand(emitter, buffer, 0, false));
}

static void define_in_capitals(Text *text, const char *name, const char *prefix, const char *word) {
    text_add(text, "#define %s %s", name, prefix);
    for (; *word; word++)
        text_add(text, "%c", *word >= 'a' && *word <= 'z' ? *word - 'a' + 'A' : *word);
    text_add(text, "\n");
}

void emit_reducer(Emitter *emitter, const Node *reduce_or_scan) {
    define_in_capitals(&emitter->constants, "REDUCER", "REDUCE_",
                       reducer_name(reduce_or_scan->reducer));
    define_in_capitals(&emitter->constants, "ELEMENT", "ELEMENT_",
                       dtype_name(reduce_or_scan->dtype));
    const int64_t length = node_elements(reduce_or_scan->args[0]) / node_elements(reduce_or_scan);
    emit_constant(emitter, "LONG_POSITIONS", length >= INT32_MAX);
}

static int *slot_for(const Schedule *schedule, const Source *source) {
    const size_t bytes = (size_t)source->count * sizeof(int64_t);
    const uint64_t hash = hash_bytes(source->hash, source->numbers, bytes);
    for (uint64_t at = hash ^ hash >> 32;; at++) {
        int *slot = &schedule->table[at % (uint64_t)schedule->table_size];
        const Source *known = *slot ? schedule->sources.items[*slot - 1] : NULL;
        if (!known || (source_same_pattern(known, source) &&
                       (!bytes || !memcmp(known->numbers, source->numbers, bytes))))
            return slot;
    }
}

/* The steps of an unrolled loop repeat a few headers thousands of times; they share one source. */
static int number_of_source(Schedule *schedule, const Source *source) {
    Arena *arena = schedule->plan->arena;
    if (2 * schedule->sources.count >= schedule->table_size) {
        schedule->table_size = 8 * schedule->sources.count + 64;
        schedule->table = NEW_ARRAY(arena, int, schedule->table_size);
        for (int i = 0; i < schedule->sources.count; i++)
            *slot_for(schedule, schedule->sources.items[i]) = i + 1;
    }
    int *slot = slot_for(schedule, source);
    if (!*slot) {
        Source *copy = NEW(arena, Source);
        *copy = source_copy(arena, source);
        PUSH(arena, schedule->sources, copy);
        *slot = schedule->sources.count;
    }
    return *slot - 1;
}

Launch *emitter_finish(Emitter *emitter, const char *variant, const char *prelude,
                       const char *body) {
    Schedule *schedule = emitter->schedule;
    /* Templates step past the end by a tile or a grid, hence the margin. */
    const Source source = source_from(
        arena_scratch(schedule->plan->arena), prelude, body, &emitter->constants, &emitter->hooks,
        (int)max_of(emitter->operands.count, 1), emitter->largest_index < INT32_MAX / 2);
    const int number = number_of_source(schedule, &source);
    const Launch launch = {.variant = variant,
                           .source = schedule->sources.items[number],
                           .source_number = number,
                           .operands = emitter->operands.items,
                           .operand_count = emitter->operands.count};
    PUSH(schedule->plan->arena, schedule->launches, launch);
    return &schedule->launches.items[schedule->launches.count - 1];
}
