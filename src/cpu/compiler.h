/* Runs the system's C compiler: $CC or else cc. No shell is involved: $CC is split at blanks,
 * but for those in the compiler's own path. */
#ifndef BALUN_CPU_COMPILER_H
#define BALUN_CPU_COMPILER_H

#include "base/files.h"

typedef struct Compiler {
    LIST(const char *) command; /* With every flag but the files. */
    const char *identity;       /* The command, and what the compiler says its version is. */
} Compiler;

/* `instruction_set` is a value for -march. Fails, naming the remedy, if nothing can be run. */
Compiler compiler_find(Arena *arena, const char *instruction_set);

/* Builds `source` as a shared library. */
Bytes compiler_build(const Compiler *compiler, Arena *arena, const char *source);

#endif
