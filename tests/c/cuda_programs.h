/* Full-size programs that between them use every CUDA variant. They are scheduled, never run. */
#ifndef BALUN_TESTS_CUDA_PROGRAMS_H
#define BALUN_TESTS_CUDA_PROGRAMS_H

#include "emit/emit.h"

typedef struct CudaProgram {
    const char *name;
    const char *on_ampere, *on_hopper; /* Part of a variant that it must use there. */
    const char *text;
    bool tf32;
    void (*add_text)(Text *text); /* For one too long to write out. */
    const char *tuning;           /* As BALUN_CUDA_TUNE, or null. */
    int64_t n; /* If not 0, the size of that name, which varies and so is an argument of kernels. */
} CudaProgram;

/* Up to one with no name. */
extern const CudaProgram cuda_programs[];

const char *program_text(Arena *arena, const CudaProgram *program);

/* For an H100 or an A100. */
Schedule schedule_program(Arena *arena, const CudaProgram *program, bool hopper);

const Launch *first_launch_of(const Schedule *schedule, int source);

#endif
