/* Whether a call would write to memory that it also reaches another way. */
#ifndef BALUN_API_OVERLAP_H
#define BALUN_API_OVERLAP_H

#include <stdbool.h>
#include <stdint.h>

typedef struct Span {
    uintptr_t start, bytes;
    bool written;
} Span;

/* Whether a written span meets any other. Sorts the spans. */
bool spans_conflict(Span *spans, int count);

#endif
