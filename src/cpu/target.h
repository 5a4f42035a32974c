/* What the choice of variants and tiles knows about a processor. */
#ifndef BALUN_CPU_TARGET_H
#define BALUN_CPU_TARGET_H

#include <stdbool.h>
#include <stdint.h>

typedef struct InstructionSet {
    const char *name;     /* As BALUN_CPU_TARGET spells it, and up to any '+' as -march does. */
    int lanes, registers; /* Floats in a vector register, and how many registers there are. */
    bool bf16_pairs;      /* Whether it multiplies pairs of bfloat16 as fast as single floats. */
} InstructionSet;

typedef struct Target {
    const InstructionSet *isa;
    int64_t l2_bytes; /* Of one core. */
    int64_t l3_bytes; /* What all cores together can count on. */
    int threads;      /* The most that a launch may use; each has its own scratch memory. */
} Target;

/* This machine, with its best instruction set or the one that BALUN_CPU_TARGET names. */
Target host_target(void);

/* Of any architecture, so that kernels can be cross-compiled. Fails if there is none. */
const InstructionSet *instruction_set_named(const char *name);

/* How far down the named set is among those that `isa` includes, or -1 if it is not. */
int steps_below(const InstructionSet *isa, const char *name);

#endif
