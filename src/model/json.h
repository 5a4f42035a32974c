/* A strict JSON reader, for a model's manifest and the header of its weights. */
#ifndef BALUN_MODEL_JSON_H
#define BALUN_MODEL_JSON_H

#include "base/text.h"

/* A value of two characters takes over a hundred bytes to hold. */
enum { JSON_MOST_DEPTH = 32, JSON_MOST_VALUES = 1 << 20 };

typedef enum JsonKind {
    JSON_NULL,
    JSON_BOOLEAN,
    JSON_INTEGER, /* That fits in 64 bits. */
    JSON_NUMBER,  /* Any other. */
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT,
} JsonKind;

/* Keys and strings keep their escapes: all that a model gives meaning to are plain. */
typedef struct Json {
    JsonKind kind;
    const char *key; /* In an object. */
    const char *string;
    int64_t integer;
    LIST(struct Json) parts;
    const char *start, *end; /* Its text. */
} Json;

Json json_parse(Arena *arena, const char *text, size_t length);

/* These fail, naming `what` or the key, unless the value is there and of that kind. */
const Json *json_of_kind(const Json *value, JsonKind kind, const char *what);
const Json *json_member(const Json *object, const char *key, JsonKind kind);

/* Null if there is none. */
const Json *json_find(const Json *object, const char *key);

#endif
