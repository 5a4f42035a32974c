#include "model/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

typedef struct Reader {
    Arena *arena;
    const char *start, *at;
    int values;
} Reader;

static _Noreturn void expected(const Reader *reader, const char *what) {
    fail(BALUN_INVALID, "expected %s at byte %td of the JSON", what, reader->at - reader->start);
}

static void skip_blanks(Reader *reader) {
    reader->at += strspn(reader->at, " \t\r\n");
}

static bool take(Reader *reader, const char *word) {
    skip_blanks(reader);
    const bool found = !strncmp(reader->at, word, strlen(word));
    reader->at += found ? strlen(word) : 0;
    return found;
}

static const char *read_string(Reader *reader) {
    if (!take(reader, "\""))
        expected(reader, "a string");
    const char *start = reader->at;
    for (; *reader->at != '"'; reader->at++) {
        if ((unsigned char)*reader->at < ' ')
            expected(reader, "the end of a string");
        if (*reader->at != '\\')
            continue;
        const char escape = *++reader->at;
        if (escape == 'u' ? strspn(reader->at + 1, DIGITS "abcdefABCDEF") < 4
                          : !escape || !strchr("\"\\/bfnrt", escape))
            expected(reader, "an escape");
    }
    return formatted(reader->arena, "%.*s", (int)(reader->at++ - start), start);
}

static void skip_digits(Reader *reader) {
    if (!strspn(reader->at, DIGITS))
        expected(reader, "a value");
    reader->at += strspn(reader->at, DIGITS);
}

static void read_number(Reader *reader, Json *value) {
    errno = 0;
    value->integer = strtoll(reader->at, NULL, 10);
    value->kind = errno ? JSON_NUMBER : JSON_INTEGER;
    reader->at += *reader->at == '-';
    if (*reader->at == '0')
        reader->at++;
    else
        skip_digits(reader);
    if (*reader->at == '.') {
        value->kind = JSON_NUMBER;
        reader->at++;
        skip_digits(reader);
    }
    if (*reader->at == 'e' || *reader->at == 'E') {
        value->kind = JSON_NUMBER;
        reader->at += 1 + (reader->at[1] == '+' || reader->at[1] == '-');
        skip_digits(reader);
    }
}

static Json read_value(Reader *reader, int depth);

static void read_parts(Reader *reader, Json *value, JsonKind kind, int depth) {
    if (depth == JSON_MOST_DEPTH)
        fail(BALUN_INVALID, "the JSON is more than %d deep", JSON_MOST_DEPTH);
    value->kind = kind;
    while (!take(reader, kind == JSON_ARRAY ? "]" : "}")) {
        if (value->parts.count && !take(reader, ","))
            expected(reader, "',' or a closing bracket");
        const char *key = kind == JSON_OBJECT ? read_string(reader) : NULL;
        if (key && !take(reader, ":"))
            expected(reader, "':'");
        Json part = read_value(reader, depth + 1);
        part.key = key;
        PUSH(reader->arena, value->parts, part);
    }
}

static Json read_value(Reader *reader, int depth) {
    skip_blanks(reader);
    if (++reader->values > JSON_MOST_VALUES)
        fail(BALUN_INVALID, "the JSON has more than %d values", JSON_MOST_VALUES);
    Json value = {JSON_NULL, .start = reader->at};
    if (take(reader, "[")) {
        read_parts(reader, &value, JSON_ARRAY, depth);
    } else if (take(reader, "{")) {
        read_parts(reader, &value, JSON_OBJECT, depth);
    } else if (*reader->at == '"') {
        value.kind = JSON_STRING;
        value.string = read_string(reader);
    } else if (take(reader, "true") || take(reader, "false")) {
        value.kind = JSON_BOOLEAN;
        value.integer = *value.start == 't';
    } else if (!take(reader, "null")) {
        read_number(reader, &value);
    }
    value.end = reader->at;
    return value;
}

Json json_parse(Arena *arena, const char *text, size_t length) {
    Text copy = {.arena = arena};
    text_add_bytes(&copy, text, length);
    Reader reader = {arena, copy.chars, copy.chars};
    const Json value = read_value(&reader, 0);
    skip_blanks(&reader);
    if (reader.at != copy.chars + length)
        expected(&reader, "the end");
    return value;
}

const Json *json_of_kind(const Json *value, JsonKind kind, const char *what) {
    static const char *const kinds[] = {"null",     "true or false", "an integer", "a number",
                                        "a string", "a list",        "an object"};
    if (!value || value->kind != kind)
        fail(BALUN_INVALID, "'%.128s' must be %s", what, kinds[kind]);
    return value;
}

const Json *json_find(const Json *object, const char *key) {
    for (int i = 0; object->kind == JSON_OBJECT && i < object->parts.count; i++)
        if (!strcmp(object->parts.items[i].key, key))
            return &object->parts.items[i];
    return NULL;
}

const Json *json_member(const Json *object, const char *key, JsonKind kind) {
    return json_of_kind(json_find(object, key), kind, key);
}
