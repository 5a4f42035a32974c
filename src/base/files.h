/* Open files that an arena owns. Whatever returns -1 or false leaves the reason in errno. */
#ifndef BALUN_BASE_FILES_H
#define BALUN_BASE_FILES_H

#include "base/arena.h"

#include <dirent.h>
#include <stdbool.h>

typedef struct Bytes {
    const char *data;
    size_t length;
} Bytes;

/* Has the arena close what open() or its like returned, and returns that. */
int file_kept(Arena *arena, int descriptor);

bool file_write(int descriptor, Bytes bytes);

/* A file with no name on any disk. Fails if there can be none. */
int file_in_memory(Arena *arena, const char *label, Bytes contents);

/* These two are for what holds native code. They refuse, with EPERM, anything that another user
 * owns or may write to. They judge what they have opened, so changing a path deceives neither. */
DIR *private_folder(Arena *arena, const char *path);
Bytes private_file(Arena *arena, DIR *folder, const char *name); /* Its data are null if refused. */

#endif
