/* What the fuzzing harnesses share. Each is linked with libFuzzer, or else with replay.c. */
#ifndef BALUN_TESTS_FUZZ_H
#define BALUN_TESTS_FUZZ_H

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

static inline void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "%s. The last error was: %s\n", what, balun_error_message());
        abort();
    }
}

/* Any input may be refused, but none may break an invariant or use up the memory. */
static inline bool accepted(balun_status status) {
    require(status != BALUN_INTERNAL && status != BALUN_NO_MEMORY, "Bad input was not refused");
    return status == BALUN_OK;
}

#endif
