#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static char *reserve(Text *text, size_t extra) {
    if (text->length + extra >= text->capacity) {
        const size_t capacity = 2 * text->length + extra + 16;
        char *grown = arena_alloc(text->arena, capacity, 1);
        text->chars = memcpy(grown, text_string(text), text->length);
        text->capacity = capacity;
    }
    return text->chars + text->length;
}

static void add_formatted(Text *text, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    char *end = reserve(text, 0);
    const size_t room = text->capacity - text->length;
    const size_t length = (size_t)vsnprintf(end, room, format, again);
    va_end(again);
    if (length >= room)
        vsnprintf(reserve(text, length), length + 1, format, arguments);
    text->length += length;
}

void text_add(Text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_formatted(text, format, arguments);
    va_end(arguments);
}

void text_add_bytes(Text *text, const void *bytes, size_t length) {
    memcpy(reserve(text, length), bytes, length);
    text->length += length;
    text->chars[text->length] = '\0';
}

const char *text_string(const Text *text) {
    return text->chars ? text->chars : "";
}

bool text_add_file(Text *text, const char *path) {
    struct stat status;
    if (stat(path, &status))
        return false;
    char *end = reserve(text, (size_t)status.st_size);
    FILE *file = fopen(path, "rbe");
    if (!file)
        return false;
    text->length += fread(end, 1, (size_t)status.st_size, file);
    text->chars[text->length] = '\0';
    const bool complete = !ferror(file);
    fclose(file);
    return complete;
}

const char *formatted(Arena *arena, const char *format, ...) {
    Text text = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    add_formatted(&text, format, arguments);
    va_end(arguments);
    return text.chars;
}
