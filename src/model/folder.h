/* The files of a model's folder. It is held open, so that a reader sees one model throughout even
 * if an export puts another in its place. */
#ifndef BALUN_MODEL_FOLDER_H
#define BALUN_MODEL_FOLDER_H

#include "base/files.h"
#include "base/text.h"

#include <stdio.h>

typedef struct Folder {
    const char *path; /* Absolute. */
    int descriptor;
} Folder;

/* The arena owns what these open and map. */
const Folder *folder_open(Arena *arena, const char *path);
Bytes folder_map(Arena *arena, const Folder *folder, const char *name, size_t most_bytes);

/* The names in a folder below it, or none if there is no such folder. */
typedef LIST(const char *) Names;
Names folder_list(Arena *arena, const Folder *folder, const char *name);

/* Makes a file of the pieces, and any folders above it. */
void folder_write(const Folder *folder, const char *name, const Bytes *pieces, int count);

/* The folder at `path`, or null if there is nothing. Fails unless it is empty, or holds the first
 * of `own_names` and nothing that they do not list. They end with a null. */
const Folder *folder_to_replace(Arena *arena, const char *path, const char *const *own_names);

/* Has `fill` write a hidden folder beside `path`, which then takes that name in one step. */
void folder_publish(const char *path, const char *const *own_names,
                    void (*fill)(const Folder *draft, void *context), void *context);

#endif
