/* A growing string in an arena. Start one as `Text text = {.arena = arena}`. */
#ifndef BALUN_BASE_TEXT_H
#define BALUN_BASE_TEXT_H

#include "base/arena.h"
#include "base/failure.h"

typedef struct Text {
    Arena *arena;
    char *chars;
    size_t length, capacity;
} Text;

void text_add(Text *text, const char *format, ...) PRINTF_LIKE(2);
void text_add_bytes(Text *text, const void *bytes, size_t length);
const char *text_string(const Text *text);

/* Appends a file's bytes. Returns false, with errno set, if it cannot be read. */
bool text_add_file(Text *text, const char *path);

const char *formatted(Arena *arena, const char *format, ...) PRINTF_LIKE(2);

#endif
