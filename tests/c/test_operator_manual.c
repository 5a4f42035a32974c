/* docs/operators.md ends in the operator tables. With --write, this program puts them there. */
#include "harness.h"
#include "lower/operator.h"

#include <stdio.h>
#include <string.h>

static const char MARKER[] = "<!-- `make operators` writes the rest of this page. -->\n";

static const char *current_manual(Arena *arena) {
    FILE *file = fopen(OPERATOR_MANUAL, "r");
    EXPECT(file);
    Text text = {.arena = arena};
    char block[4096];
    for (size_t count; (count = fread(block, 1, sizeof block, file));)
        text_add_bytes(&text, block, count);
    fclose(file);
    return text_string(&text);
}

static const char *with_tables(Arena *arena, const char *manual) {
    const char *marker = strstr(manual, MARKER);
    EXPECT(marker);
    Text text = {.arena = arena};
    text_add(&text, "%.*s%s", (int)(marker - manual), manual, MARKER);
    for (const OperatorTable *table = operator_tables; table->title; table++) {
        text_add(&text, "\n## %s\n\n| Operator | Parameters |\n|---|---|\n", table->title);
        for (const Operator *row = table->rows; row->name; row++)
            text_add(&text, "| `%s` | `%s` |\n", row->name, row->parameters);
    }
    return text.chars;
}

static void test_manual_is_current(void) {
    Arena *arena = case_start("%s", OPERATOR_MANUAL)->arena;
    const char *manual = current_manual(arena);
    if (strcmp(manual, with_tables(arena, manual)) != 0)
        fail(BALUN_INTERNAL, "the operator tables have changed: run `make operators`");
}

static void write_manual(void) {
    Arena *arena = case_start("%s", OPERATOR_MANUAL)->arena;
    const char *manual = with_tables(arena, current_manual(arena));
    FILE *file = fopen(OPERATOR_MANUAL, "w");
    EXPECT(file && fputs(manual, file) >= 0 && fclose(file) == 0);
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "--write"))
        return RUN_TESTS(1, argv, TEST(write_manual));
    return RUN_TESTS(argc, argv, TEST(test_manual_is_current));
}
