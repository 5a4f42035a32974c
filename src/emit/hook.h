/* The parts of a hook's text, for hooks that are put together in other ways. */
#ifndef BALUN_EMIT_HOOK_H
#define BALUN_EMIT_HOOK_H

#include "emit/trace.h"

/* Declares t0, t1... for the trace's values. */
void print_values(Text *text, const Trace *trace, const char *indent);

/* `arrays` declares the parameters after `live`, each behind a comma. */
void print_hook(Emitter *emitter, const char *name, const Frame *frame, const char *arrays,
                const Trace *trace);

/* The type of an array that holds such values. */
const char *scalar_type(DType dtype);

/* The position in Args of a pointer into `buffer`. A new one points `offset` bytes in. */
int emitter_operand(Emitter *emitter, int buffer, int64_t offset, bool written);

#endif
