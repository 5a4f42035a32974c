/* The kernel cache: compiled binaries on disk, found by everything that went into them. */
#ifndef BALUN_RUNTIME_CACHE_H
#define BALUN_RUNTIME_CACHE_H

#include "emit/backend.h"

typedef struct Binary {
    const char *source;
    const char *path;     /* Set by cache_provide. */
    bool compiled;        /* Now, rather than found. */
    size_t trailer_bytes; /* What follows the binary in that file. */
} Binary;

/* Finds each binary in the cache, compiling the missing ones in parallel. */
void cache_provide(Arena *arena, Backend *backend, Binary *binaries, int count);

#endif
