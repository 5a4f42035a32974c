/* Collects one launch's constants, operands and hooks, and assembles its source. */
#include "base/integers.h"
#include "emit/embedded.h"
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

static void include_file(Text *source, bool *included, const char *name, size_t length) {
    static const char directive[] = "\n#include \"";
    const EmbeddedFile *file = embedded_files;
    while (file->name && (strlen(file->name) != length || memcmp(file->name, name, length) != 0))
        file++;
    REQUIRE(file->name);
    if (included[file - embedded_files])
        return;
    included[file - embedded_files] = true;

    const char *rest = file->text;
    for (const char *found; (found = strstr(rest, directive));) {
        const char *inner = found + strlen(directive), *quote = strchr(inner, '"');
        text_add_bytes(source, rest, (size_t)(found + 1 - rest));
        include_file(source, included, inner, (size_t)(quote - inner));
        rest = quote + 1;
    }
    text_add_bytes(source, rest, strlen(rest));
}

/* The steps of an unrolled loop repeat a few headers thousands of times; they share one source. */
static const char *assemble(Schedule *schedule, const char *constants, const char *prelude,
                            const char *hooks, const char *body) {
    Arena *arena = schedule->plan->arena;
    const char *key = formatted(arena, "%s\n%s\n%s%s", prelude, body, constants, hooks);
    for (int i = schedule->sources.count - 1; i >= 0; i--)
        if (!strcmp(schedule->sources.items[i].key, key))
            return schedule->sources.items[i].text;

    int file_count = 0;
    while (embedded_files[file_count].name)
        file_count++;
    bool *included = NEW_ARRAY(arena, bool, file_count);
    Text source = {.arena = arena};
    text_add(&source, "%s", constants);
    include_file(&source, included, prelude, strlen(prelude));
    text_add(&source, "\n%s", hooks);
    include_file(&source, included, body, strlen(body));
    PUSH(arena, schedule->sources, (Source){key, source.chars});
    return source.chars;
}

Launch *emitter_finish(Emitter *emitter, const char *variant, const char *prelude,
                       const char *body) {
    Schedule *schedule = emitter->schedule;
    /* Templates step past the end by a tile or a grid, hence the margin. */
    const char *index_type = emitter->largest_index < INT32_MAX / 2 ? "int" : "long long";
    text_add(&emitter->constants,
             "typedef %s idx;\ntypedef unsigned %s unsigned_idx;\n"
             "typedef struct Args { void *pointer[%d]; } Args;\n\n",
             index_type, index_type, (int)max_of(emitter->operands.count, 1));
    const Launch launch = {.variant = variant,
                           .source = assemble(schedule, emitter->constants.chars, prelude,
                                              text_string(&emitter->hooks), body),
                           .operands = emitter->operands.items,
                           .operand_count = emitter->operands.count};
    PUSH(schedule->plan->arena, schedule->launches, launch);
    return &schedule->launches.items[schedule->launches.count - 1];
}
