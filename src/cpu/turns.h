/* Runs launches, among them those that take turns on bands. */
#ifndef BALUN_CPU_TURNS_H
#define BALUN_CPU_TURNS_H

#include "emit/backend.h"

void cpu_run_steps(const Step *steps, int count, char *const *buffers);

#endif
