/* Keeps the kernel cache under its size limit. */
#ifndef BALUN_RUNTIME_TRIM_H
#define BALUN_RUNTIME_TRIM_H

#include "base/arena.h"

#include <stdint.h>

/* Marks an entry as just used. */
void trim_note_use(const char *path);

/* Call for each new entry. Now and then, it removes the entries that have gone unused longest. */
void trim_cache(Arena *arena, const char *directory, uint64_t new_entry_hash);

#endif
