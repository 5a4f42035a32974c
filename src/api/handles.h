/* What the public handles hold. */
#ifndef BALUN_API_HANDLES_H
#define BALUN_API_HANDLES_H

#include "program/program.h"
#include "runtime/executable.h"

struct balun_program {
    Arena arena;
    Program program;
    /* The first failure of a builder call, which later calls repeat. */
    balun_status status;
    char message[MESSAGE_CAPACITY];
};

/* Fails if the program is null or spoilt. */
const Program *program_of(const balun_program *handle);

typedef struct Argument {
    int alignment;
    bool written;
} Argument;

struct balun_executable {
    Arena arena;
    balun_description description;
    const Argument *arguments; /* The inputs, then the outputs. */
    /* Exactly one of these is set. */
    const Executable *compiled;
    const Graph *reference;
};

/* Unless it `runs` kernels, the back end of a session that imitates a GPU needs none. */
Backend *backend_for(Arena *arena, const balun_options *options, bool runs);

/* The JSON of docs/c-api.md. `compiled` is null in the reference mode. */
const char *report_json(Arena *arena, const Program *program, const balun_options *options,
                        const Graph *graph, const Executable *compiled, double seconds);

#endif
