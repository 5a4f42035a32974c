/* Loads a kernel from its bytes, so that nothing which then happens to any file can reach it. */
#ifndef BALUN_CPU_LIBRARY_H
#define BALUN_CPU_LIBRARY_H

#include "base/files.h"

/* The entry point of a shared library, which stays loaded until the arena is released. */
void *library_load(Arena *arena, Bytes binary);

#endif
