#include "cpu/target.h"

#include "base/failure.h"
#include "base/integers.h"
#include "cpu/threads.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* Each includes the later ones of its architecture. */
static const InstructionSet instruction_sets[] = {
    {"x86-64-v4+bf16", 16, 32, true},
    {"x86-64-v4", 16, 32},
    {"x86-64-v3", 8, 16},
    {"x86-64", 4, 16},
    {"armv8-a", 4, 32},
};

#if defined(__x86_64__)
/* What x86-64-v3 has beside AVX2, FMA and BMI. A virtual machine may hide any of them. */
static bool has_rest_of_v3(void) {
    const unsigned wanted = bit_F16C | bit_MOVBE | bit_POPCNT | bit_SSE4_2;
    unsigned unused, features = 0, extended = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
    return (features & wanted) == wanted && extended & bit_LZCNT;
}

static int best_supported(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2") || !has_rest_of_v3())
        return 3;
    if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512cd"))
        return 2;
    /* Intel's cores take longer over that instruction than over two multiply-adds. */
    if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_is("amd"))
        return 1;
    return 0;
}
#elif defined(__aarch64__)
static int best_supported(void) {
    return 4;
}
#else
#error "Balun's CPU back end needs x86-64 or AArch64"
#endif

static const InstructionSet *chosen_instruction_set(void) {
    const int best = best_supported();
    const char *name = getenv("BALUN_CPU_TARGET");
    if (!name || !*name)
        return &instruction_sets[best];
    const int steps = steps_below(&instruction_sets[best], name);
    if (steps >= 0)
        return &instruction_sets[best + steps];
    fail(BALUN_INVALID,
         "BALUN_CPU_TARGET is '%s', which is no instruction set that Balun can run on this "
         "processor; unset it, or set it to %s",
         name, instruction_sets[best].name);
}

Target host_target(void) {
    /* The system reports 0 where it does not know. The cap keeps scratch memory small. */
    const int64_t l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    Target target = {
        .isa = chosen_instruction_set(),
        .l2_bytes = l2_bytes > 0 ? min_of(max_of(l2_bytes, 256 << 10), 2 << 20) : 512 << 10,
        .threads = (int)max_of(processor_count(), threads_available()),
    };
    /* The third level may be that of a whole socket, which other programs use too. */
    const int64_t l3_share = sysconf(_SC_LEVEL3_CACHE_SIZE) / 2 / target.threads;
    target.l3_bytes = target.threads * min_of(max_of(l3_share, target.l2_bytes), 8 << 20);
    return target;
}

const InstructionSet *instruction_set_named(const char *name) {
    for (int i = 0; i < COUNT_OF(instruction_sets); i++)
        if (!strcmp(name, instruction_sets[i].name))
            return &instruction_sets[i];
    fail(BALUN_INVALID,
         "the target '%.32s' is unknown. Balun has x86-64, x86-64-v3, x86-64-v4, armv8-a, and GPUs "
         "such as sm_80 and sm_90a",
         name);
}

int steps_below(const InstructionSet *isa, const char *name) {
    for (const InstructionSet *at = isa; at < instruction_sets + COUNT_OF(instruction_sets); at++)
        if (!strcmp(name, at->name) && *name == *isa->name)
            return (int)(at - isa);
    return -1;
}
