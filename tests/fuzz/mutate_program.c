/* Changing bytes seldom leaves a program that parses, so most changes are to whole words. */
#include "fuzz.h"
#include "lower/operator.h"
#include "program/program.h"

#include <ctype.h>
#include <string.h>

typedef struct Mutation {
    Arena *arena;
    LIST(const char *) words; /* Names, numbers and single marks, which make up the text. */
    unsigned seed;
} Mutation;

static int below(Mutation *m, int limit) {
    return rand_r(&m->seed) % limit;
}

#define PICK(m, ...)                                                                               \
    ((const char *[]){__VA_ARGS__})[below(m, COUNT_OF(((const char *[]){__VA_ARGS__})))]

static const char *some_integer(Mutation *m) {
    switch (below(m, 4)) {
    case 0: return PICK(m, "0", "1", "-1");
    case 1: return formatted(m->arena, "%d", below(m, 24) - 4);
    case 2: return formatted(m->arena, "%lld", (1LL << below(m, 41)) + below(m, 3) - 1);
    default:
        return PICK(m, "64", "300", "4096", "65536", "4194304", "-4194304", "2147483648",
                    "68719476736", "1099511627776", "-1099511627776", "4611686018427387904",
                    "9223372036854775807", "-9223372036854775808");
    }
}

static const char *some_real(Mutation *m) {
    return PICK(m, "0.0", "-0.0", "0.5", "2.0", "-1.5", "1e-300", "1e10", "1e19", "-1e300", "inf",
                "nan");
}

static bool is_integer(const char *word) {
    return isdigit(word[*word == '-']) && !strpbrk(word, ".e");
}

static bool is_dtype(const char *word) {
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (!strcmp(dtype_name(dtype), word))
            return true;
    return false;
}

/* One that a statement before the word `end` defines. */
static const char *some_name(Mutation *m, int end) {
    const char **words = m->words.items, *name = "x";
    for (int i = 1, seen = 0; i + 2 < end; i++)
        if (*words[i + 1] == ':' || (*words[i - 1] == '\n' && *words[i + 2] == '='))
            name = below(m, ++seen) ? name : words[i];
    return name;
}

static const Operator *some_operator(Mutation *m) {
    const Operator *chosen = NULL;
    int seen = 0;
    for (const OperatorTable *table = operator_tables; table->title; table++)
        for (const Operator *row = table->rows; row->name; row++)
            if (table->rows != pointwise_operators || !below(m, 4))
                chosen = below(m, ++seen) ? chosen : row;
    return chosen;
}

static const char *some_argument(Mutation *m, const char *parameter, const char *tensor) {
    const char *small = below(m, 4) ? PICK(m, "0", "1", "2", "-1") : some_integer(m);
    const char *item = *parameter == 'T' || *parameter == 'O' ? tensor
                       : *parameter == 'i'                    ? small
                       : *parameter == 'b'                    ? PICK(m, "true", "false")
                       : *parameter == 's'                    ? "\"f32\""
                                                              : some_real(m);
    if (parameter[strcspn(parameter, "[ ")] != '[')
        return item;
    return formatted(m->arena, below(m, 2) ? "[%s]" : "[%s, %s]", item, item);
}

/* Before the outputs, a call on earlier values, which becomes an output too. */
static void add_call(Mutation *m) {
    int at = 0;
    while (at < m->words.count - 1 && strcmp(m->words.items[at], "output") != 0)
        at++;
    const Operator *row = some_operator(m);
    const char *tensor = some_name(m, at);
    const int number = below(m, 1000);
    Text text = {.arena = m->arena};
    text_add(&text, "v%d = %s(", number, row->name);
    for (const char *next = row->parameters; *next; next += strspn(next, ",* ")) {
        const char *name = strchr(next, ' ') + 1;
        const size_t length = strcspn(name, "=,");
        if (name[length] != '=' || below(m, 2))
            text_add(&text, "%s%.*s=%s", text.chars[text.length - 1] == '(' ? "" : ", ",
                     (int)length, name, some_argument(m, next, tensor));
        tensor = below(m, 2) ? tensor : some_name(m, at);
        next += strcspn(next, ",");
    }
    text_add(&text, ")%s\noutput v%d\n%s", below(m, 8) ? "" : ".0", number, m->words.items[at]);
    m->words.items[at] = text.chars;
}

/* Null if the word is not worth changing. */
static const char *replacement(Mutation *m, int at) {
    const char *word = m->words.items[at], before = *m->words.items[at - 1];
    const char after = *m->words.items[at + 1];
    if (is_integer(word) && (after == ']' || after == ',') && !below(m, 12))
        return formatted(m->arena, "%s, %s", word, word);
    if (is_integer(word))
        return before == '.' ? PICK(m, "0", "1", "2") : some_integer(m);
    if (isdigit(word[*word == '-']))
        return some_real(m);
    if (is_dtype(word))
        return dtype_name((DType)below(m, DTYPE_COUNT));
    if (!strcmp(word, "true") || !strcmp(word, "false"))
        return *word == 't' ? "false" : "true";
    if (!name_length(word) || before == '\n' || after == ':' || after == '=' || below(m, 3))
        return NULL;
    return after == '(' ? some_operator(m)->name : below(m, 4) ? some_name(m, at) : "none";
}

/* Changing every use of a size or a type keeps the operands agreeing. */
static void change_word(Mutation *m) {
    enum { HEADER_WORDS = 6 }; /* #0000, then balun 1 */
    for (int tries = 0; tries < 50 && m->words.count > HEADER_WORDS + 1; tries++) {
        const int at = HEADER_WORDS + below(m, m->words.count - HEADER_WORDS - 1);
        const char *old = m->words.items[at], *new = replacement(m, at);
        if (!new)
            continue;
        const bool everywhere = (is_integer(old) || is_dtype(old)) && below(m, 2);
        for (int i = HEADER_WORDS; i < m->words.count; i++)
            if (i == at || (everywhere && !strcmp(m->words.items[i], old)))
                m->words.items[i] = new;
        return;
    }
}

static void split(Mutation *m, const char *text) {
    for (size_t length; *text; text += length) {
        length = isdigit(text[*text == '-']) ? strspn(text, "0123456789.e+-") : name_length(text);
        length += !length;
        PUSH(m->arena, m->words, formatted(m->arena, "%.*s", (int)length, text));
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    Arena arena = {0};
    Mutation m = {&arena, .seed = seed};
    if (!below(&m, 10))
        return LLVMFuzzerMutate(data, size, most);
    split(&m, formatted(&arena, "%s%.*s", size && *data == '#' ? "" : "#0000\n", (int)size, data));
    if (m.words.count > 1 && !below(&m, 3))
        m.words.items[1] = formatted(&arena, "%04d", below(&m, 10000));
    if (!below(&m, 5))
        add_call(&m);
    else
        for (int changes = 1 + below(&m, 2) * below(&m, 4); changes; changes--)
            change_word(&m);
    Text text = {.arena = &arena};
    for (int i = 0; i < m.words.count; i++)
        text_add(&text, "%s", m.words.items[i]);
    if (text.length <= most)
        memcpy(data, text_string(&text), size = text.length);
    arena_release(&arena);
    return size;
}
