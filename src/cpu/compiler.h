/* Runs the system's C compiler: $CC, split at blanks, or else cc. No shell is involved. */
#ifndef BALUN_CPU_COMPILER_H
#define BALUN_CPU_COMPILER_H

#include "base/arena.h"

typedef struct Compiler {
    LIST(const char *) command; /* With every flag but the files. */
    const char *identity;       /* The command, and what the compiler says its version is. */
} Compiler;

/* `instruction_set` is a value for -march. Fails, naming the remedy, if nothing can be run. */
Compiler compiler_find(Arena *arena, const char *instruction_set);

/* Builds `source` as a shared library at `path`. */
void compiler_build(const Compiler *compiler, Arena *arena, const char *source, const char *path);

#endif
