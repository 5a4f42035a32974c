#ifndef BALUN_CPU_CPU_H
#define BALUN_CPU_CPU_H

#include "emit/backend.h"

/* Fails, naming the remedy, if there is no C compiler. */
Backend *cpu_backend(Arena *arena);

#endif
