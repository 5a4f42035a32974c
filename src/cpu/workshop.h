/* A private folder for one run of the C compiler: its output, and its own temporary files. */
#ifndef BALUN_CPU_WORKSHOP_H
#define BALUN_CPU_WORKSHOP_H

#include "base/files.h"

typedef struct Workshop {
    const char *path; /* Absolute. */
    DIR *folder;
} Workshop;

/* An empty one, which goes when the arena is released. */
const Workshop *workshop_open(Arena *arena);

#endif
