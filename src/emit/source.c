#include "emit/source.h"

#include "base/integers.h"
#include "emit/embedded.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A pattern's holes: a number that fits in idx, one that does not, and the end of Args. */
#define NUMBER "\1"
#define LONG_NUMBER "\2"
#define SIZES "\3"
#define ARGUMENT '=' /* Starts a number that is never baked. */

typedef struct Numbers {
    LIST(int64_t) values;
    LIST(int) slots;
    int slot_count;
} Numbers;

void source_add_number(Text *text, int64_t value) {
    text_add(text, NUMBER "%" PRId64 NUMBER, value);
}

void source_add_argument(Text *text, int64_t value) {
    text_add(text, NUMBER "%c%" PRId64 NUMBER, ARGUMENT, value);
}

static void take_numbers(Text *pattern, Numbers *numbers, const char *text, int64_t longest) {
    for (const char *hole; (hole = strchr(text, *NUMBER));) {
        char *end;
        const bool is_argument = hole[1] == ARGUMENT;
        const int64_t value = strtoll(hole + 1 + is_argument, &end, 10);
        text_add_bytes(pattern, text, (size_t)(hole - text));
        text_add_bytes(pattern, magnitude(value) > longest ? LONG_NUMBER : NUMBER, 1);
        PUSH(pattern->arena, numbers->values, value);
        PUSH(pattern->arena, numbers->slots, is_argument ? numbers->slot_count++ : BAKED);
        text = end + 1;
    }
    text_add_bytes(pattern, text, strlen(text));
}

Source source_from(Arena *arena, const char *prelude, const char *body, const Text *constants,
                   const Text *hooks, int pointers, bool narrow_indices) {
    const char *index_type = narrow_indices ? "int" : "long long";
    const int64_t longest = narrow_indices ? INT32_MAX : INT64_MAX;
    Text pattern = {.arena = arena};
    Numbers numbers = {0};
    take_numbers(&pattern, &numbers, text_string(constants), longest);
    text_add(&pattern,
             "typedef %s idx;\ntypedef unsigned %s unsigned_idx;\n"
             "typedef struct Args { void *pointer[%d];" SIZES " } Args;\n\n#include \"%s\"\n",
             index_type, index_type, pointers, prelude);
    take_numbers(&pattern, &numbers, text_string(hooks), longest);
    text_add(&pattern, "#include \"%s\"\n", body);
    return (Source){pattern.chars,        hash_bytes(HASH_SEED, pattern.chars, pattern.length),
                    numbers.values.items, numbers.slots.items,
                    numbers.values.count, numbers.slot_count};
}

Source source_copy(Arena *arena, const Source *source) {
    const size_t count = (size_t)source->count;
    Source copy = *source;
    copy.pattern = arena_copy(arena, source->pattern, strlen(source->pattern) + 1);
    copy.numbers = arena_copy(arena, source->numbers, count * sizeof(int64_t));
    copy.slots = source->slots ? arena_copy(arena, source->slots, count * sizeof(int)) : NULL;
    return copy;
}

bool source_same_pattern(const Source *a, const Source *b) {
    return a->hash == b->hash && a->count == b->count && !strcmp(a->pattern, b->pattern);
}

static int slot_of(const Source *source, int number) {
    return source->slots ? source->slots[number] : BAKED;
}

int source_misfits(const Source *general, const Source *wanted, int64_t *sizes) {
    int misfits = 0, filled = 0; /* Slots are numbered in order of first use. */
    for (int i = 0; i < general->count; i++) {
        const int slot = slot_of(general, i);
        if (slot == filled)
            sizes[filled++] = wanted->numbers[i];
        misfits += wanted->numbers[i] != (slot == BAKED ? general->numbers[i] : sizes[slot]);
    }
    return misfits;
}

/* Numbers that have always been equal share a slot, so that the compiler knows them to be. */
Source source_widened(Arena *arena, const Source *general, const Source *wanted) {
    Source wider = *wanted;
    int *slots = NEW_ARRAY(arena, int, wanted->count);
    int *first_use = NEW_ARRAY(arena, int, wanted->count);
    wider.slots = slots;
    wider.slot_count = 0;
    for (int i = 0; i < wanted->count; i++) {
        if (slot_of(general, i) == BAKED && general->numbers[i] == wanted->numbers[i]) {
            slots[i] = BAKED;
            continue;
        }
        for (; slots[i] < wider.slot_count; slots[i]++) {
            const int other = first_use[slots[i]];
            if (slot_of(general, other) == slot_of(general, i) &&
                general->numbers[other] == general->numbers[i] &&
                wanted->numbers[other] == wanted->numbers[i])
                break;
        }
        if (slots[i] == wider.slot_count)
            first_use[wider.slot_count++] = i;
    }
    return wider;
}

const char *source_header(Arena *arena, const Source *source) {
    Text header = {.arena = arena};
    const char *rest = source->pattern;
    int number = 0;
    for (const char *hole; (hole = strpbrk(rest, NUMBER LONG_NUMBER SIZES)); rest = hole + 1) {
        text_add_bytes(&header, rest, (size_t)(hole - rest));
        if (*hole == *SIZES) {
            if (source->slot_count)
                text_add(&header, " long long size[%d];", source->slot_count);
            continue;
        }
        const int slot = slot_of(source, number);
        const int64_t value = source->numbers[number++];
        if (slot == BAKED)
            text_add(&header, value < 0 ? "(%" PRId64 ")" : "%" PRId64, value);
        else
            text_add(&header, *hole == *NUMBER ? "((idx)args->size[%d])" : "args->size[%d]", slot);
    }
    text_add_bytes(&header, rest, strlen(rest));
    return header.chars;
}

static void add_with_includes(Text *text, bool *included, const char *rest) {
    static const char directive[] = "\n#include \"";
    for (const char *found; (found = strstr(rest, directive));) {
        const char *name = found + strlen(directive), *quote = strchr(name, '"');
        const size_t length = (size_t)(quote - name);
        text_add_bytes(text, rest, (size_t)(found + 1 - rest));
        rest = quote + 1;
        const EmbeddedFile *file = embedded_files;
        while (file->name &&
               (strlen(file->name) != length || memcmp(file->name, name, length) != 0))
            file++;
        REQUIRE(file->name);
        if (included[file - embedded_files])
            continue;
        included[file - embedded_files] = true;
        add_with_includes(text, included, file->text);
    }
    text_add_bytes(text, rest, strlen(rest));
}

const char *source_text(Arena *arena, const Source *source) {
    int file_count = 0;
    while (embedded_files[file_count].name)
        file_count++;
    Text text = {.arena = arena};
    add_with_includes(&text, NEW_ARRAY(arena, bool, file_count), source_header(arena, source));
    return text.chars;
}
