/* Stands in for libFuzzer: runs a harness once on each file that is named. */
#include "fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most) {
    (void)data, (void)most;
    return size;
}

static void replay(void *path) {
    Arena arena = {0};
    Text input = {.arena = &arena};
    require(text_add_file(&input, path), "The file cannot be read");
    LLVMFuzzerTestOneInput((const uint8_t *)input.chars, input.length);
    arena_release(&arena);
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        fprintf(stderr, "%s\n", argv[i]);
        require(!attempt(replay, argv[i]), "The harness failed");
    }
    return argc > 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
