/* The kernel cache: compiled binaries on disk, found by everything that went into them. */
#ifndef BALUN_RUNTIME_CACHE_H
#define BALUN_RUNTIME_CACHE_H

#include "emit/backend.h"

typedef struct Binary {
    const char *source;
    Bytes bytes; /* Set by cache_provide. */
} Binary;

typedef struct Provision {
    int compiled;        /* Now, rather than found. */
    const char *problem; /* Why some of those could not be kept, or null. */
} Provision;

/* Finds each binary in the cache, compiling the missing ones in parallel. A cache that cannot be
 * read, written or trusted costs only time. */
Provision cache_provide(Arena *arena, Backend *backend, Binary *binaries, int count);

#endif
