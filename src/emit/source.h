/* A launch's source, with its sizes, strides and offsets held apart from the rest of its text.
 *
 * Every shape is planned and emitted with concrete numbers. Shapes whose sources then differ only
 * in those numbers can share a binary, in which the numbers that differ are arguments:
 *
 *     row * 384 + head * 2880      and
 *     row * 384 + head * 4096      are both served by      row * 384 + head * args->size[0]
 *
 * So no symbolic reasoning is needed, and a binary is used only where it is the very same code. */
#ifndef BALUN_EMIT_SOURCE_H
#define BALUN_EMIT_SOURCE_H

#include "base/text.h"

enum { BAKED = -1 };

typedef struct Source {
    const char *pattern; /* The names of the files, and the header with a hole for each number. */
    uint64_t hash;       /* Of the pattern. */
    const int64_t *numbers;
    const int *slots; /* For each number, BAKED or its place in Args.size. Null if all are baked. */
    int count, slot_count;
} Source;

/* Prints a number that may become an argument, into the constants or hooks of a source. */
void source_add_number(Text *text, int64_t value);
void source_add_argument(Text *text, int64_t value); /* One that is an argument from the start. */

/* `prelude` and `body` name embedded files. With `narrow_indices`, idx has 32 bits. */
Source source_from(Arena *arena, const char *prelude, const char *body, const Text *constants,
                   const Text *hooks, int pointers, bool narrow_indices);

Source source_copy(Arena *arena, const Source *source);

bool source_same_pattern(const Source *a, const Source *b);

/* How many numbers stop `general` from serving `wanted`, which has the same pattern. If none do,
 * `sizes` is left with the arguments that make it do so. It has room for general->slot_count. */
int source_misfits(const Source *general, const Source *wanted, int64_t *sizes);

/* The source with the fewest arguments that serves `wanted` and all that `general` serves. */
Source source_widened(Arena *arena, const Source *general, const Source *wanted);

/* The constants and Args, #include of the prelude, the hooks, and #include of the body. */
const char *source_header(Arena *arena, const Source *source);

/* The same with each embedded file included once, for a compiler. */
const char *source_text(Arena *arena, const Source *source);

#endif
