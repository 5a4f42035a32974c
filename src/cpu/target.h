/* What the choice of variants and tiles knows about a processor. */
#ifndef BALUN_CPU_TARGET_H
#define BALUN_CPU_TARGET_H

#include <stdint.h>

typedef struct InstructionSet {
    const char *name;     /* As -march and BALUN_CPU_TARGET spell it. */
    int lanes, registers; /* Floats in a vector register, and how many registers there are. */
} InstructionSet;

typedef struct Target {
    const InstructionSet *isa;
    int64_t l2_bytes; /* Of one core. */
    int threads;      /* The most that a launch may use; each has its own scratch memory. */
} Target;

/* This machine, with its best instruction set or the one that BALUN_CPU_TARGET names. */
Target host_target(void);

#endif
