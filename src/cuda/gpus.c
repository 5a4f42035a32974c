#include "cuda/gpus.h"

#include <stdlib.h>
#include <string.h>

enum { KIB = 1024, MOST_MULTIPROCESSORS = 1024 };

static const Processor known[] = {
    {"sm_80", 108, 163LL * KIB},  /* A100 */
    {"sm_80", 56, 99LL * KIB},    /* Any other of capability 8.x. */
    {"sm_86", 72, 99LL * KIB},    /* A10 */
    {"sm_89", 58, 99LL * KIB},    /* L4 */
    {"sm_89", 128, 99LL * KIB},   /* RTX 4090 */
    {"sm_90a", 132, 227LL * KIB}, /* H100 SXM, H200 */
    {"sm_90a", 114, 227LL * KIB}, /* H100 PCIe */
    {"sm_100", 148, 227LL * KIB}, /* B200 */
    {"sm_120", 170, 99LL * KIB},  /* RTX 5090 */
};

int gpus_of_target(const char *target, const Processor **gpus) {
    int count = 0;
    for (int i = COUNT_OF(known) - 1; i >= 0; i--)
        if (!strcmp(known[i].target, target))
            *gpus = &known[i], count++;
    if (!count)
        fail(BALUN_INVALID,
             "the target '%.32s' is unknown. For GPUs Balun has sm_80, sm_86, sm_89, sm_90a, "
             "sm_100 and sm_120",
             target);
    return count;
}

static int capability_of(const Processor *gpu) {
    return strncmp(gpu->target, "sm_", 3) ? 0 : (int)strtol(gpu->target + 3, NULL, 10);
}

/* A cubin runs on later GPUs of the same major version, unless its target ends in 'a'. Among those
 * that run, the best has the most multiprocessors that this GPU can give it, or else the fewest. */
int gpu_rating(const Processor *actual, const Processor *made_for) {
    const int has = capability_of(actual), needs = capability_of(made_for);
    const bool runs = strchr(made_for->target, 'a') ? !strcmp(made_for->target, actual->target)
                                                    : needs / 10 == has / 10 && needs <= has;
    if (!runs || made_for->near_bytes > actual->near_bytes)
        return 0;
    return MOST_MULTIPROCESSORS +
           (made_for->cores <= actual->cores ? made_for->cores : -made_for->cores);
}
