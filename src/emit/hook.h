/* The parts of a hook's text, for hooks that are put together in other ways. */
#ifndef BALUN_EMIT_HOOK_H
#define BALUN_EMIT_HOOK_H

#include "emit/values.h"

/* `arrays` declares the parameters after `live`, each behind a comma. */
void print_hook(Emitter *emitter, const char *name, const Frame *frame, const char *arrays,
                const Trace *trace);

/* The position in Args of a pointer into `buffer`. A new one points `offset` bytes in. */
int emitter_operand(Emitter *emitter, int buffer, int64_t offset, bool written);

#endif
