/* Prints the arithmetic of a trace, in the words of kernels/README.md. */
#ifndef BALUN_EMIT_VALUES_H
#define BALUN_EMIT_VALUES_H

#include "emit/trace.h"

typedef enum Style {
    BY_LANE,    /* A value is one lane's. */
    IN_VECTORS, /* It is all the lanes', and integers of up to 32 bits are held in 32. */
    IN_SPLATS,  /* Likewise, and all lanes are equal, so only one need be computed. */
} Style;

const char *scalar_type(DType dtype); /* In a template's arrays. */
const char *vector_type(DType dtype, Style style);

const char *live_lanes(const Trace *trace, const Bound *bound);

/* A number that may become an argument, between two pieces of text. */
void print_number(Text *text, const char *before, int64_t value, const char *after);

/* Sets `needed`, by number, for `value` and all that it is made of. */
void mark_needed(const Value *value, bool *needed);

/* Declares t0, t1... All of them if `needed` is null. */
void print_values(Text *text, const Trace *trace, const char *indent, const bool *needed,
                  Style style);

void print_return(Text *text, const char *array, const Value *value, Style style);

#endif
