/* Puts steps on a stream: one by one, or as a CUDA graph when there are many. */
#ifndef BALUN_CUDA_LAUNCH_H
#define BALUN_CUDA_LAUNCH_H

#include "emit/backend.h"

typedef struct Launcher Launcher;

Launcher *launcher_create(Arena *arena);

typedef struct Call {
    Launcher *launcher;
    const Step *steps;
    int count;
    char *const *buffers;
    void *stream;
} Call;

/* Takes a Call, as attempt() passes it. The device's context must be current. */
void launch_steps(void *call);

#endif
