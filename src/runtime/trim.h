/* Keeps the kernel cache under its size limit. */
#ifndef BALUN_RUNTIME_TRIM_H
#define BALUN_RUNTIME_TRIM_H

#include "base/files.h"

#include <stdint.h>

/* An entry's name is this many hexadecimal digits. While it is a draft, a dot and more follow. */
enum { ENTRY_NAME_LENGTH = 16 };

/* Marks an entry as just used. */
void trim_note_use(DIR *folder, const char *name);

/* Call for each new entry. Now and then, it removes the entries that have gone unused longest, and
 * the drafts that killed processes have left. */
void trim_cache(Arena *arena, DIR *folder, uint64_t new_entry_hash);

#endif
