/* How many of an access's lanes can move as one aligned vector. */
#ifndef BALUN_EMIT_ACCESS_H
#define BALUN_EMIT_ACCESS_H

#include "emit/trace.h"

/* What kernels/README.md calls an access's `width` and `phase`. */
int access_width(const Trace *trace, const Access *access);
int access_phase(const Trace *trace, const Access *access);

/* Whether all the lanes of an access are one aligned vector, and live or die together. */
bool access_is_whole(const Trace *trace, const Access *access);

#endif
