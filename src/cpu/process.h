/* Runs a program, with no shell, and waits for it. */
#ifndef BALUN_CPU_PROCESS_H
#define BALUN_CPU_PROCESS_H

#include "base/arena.h"

#include <stdbool.h>

typedef struct Command {
    const char *const *words; /* They end with a null. */
    const char *input;
    const char *temporary_folder; /* Its TMPDIR, unless null. */
    double seconds;               /* How long it may take. */
} Command;

typedef struct Ending {
    int error; /* Why it could not be started or waited for, as in errno. */
    bool timed_out;
    int signal, status;
    const char *output; /* The start of what it printed. */
} Ending;

/* If it times out or the call is interrupted, it is killed with all that it has started. */
Ending process_run(Arena *arena, const Command *command);

#endif
