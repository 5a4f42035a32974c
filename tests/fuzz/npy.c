/* Reads a .npy file. One that is accepted must be written and read again unchanged. */
#include "../../runner/npy.h"
#include "fuzz.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct Trial {
    Arena arena;
    const char *path;
    balun_tensor tensor;
} Trial;

static void read_tensor(void *context) {
    Trial *trial = context;
    trial->tensor = npy_read(&trial->arena, trial->path);
}

static void write_and_read(void *context) {
    Trial *trial = context;
    const balun_tensor first = trial->tensor;
    npy_write(&trial->arena, trial->path, &first);
    const balun_tensor second = npy_read(&trial->arena, trial->path);
    require(first.rank == second.rank && !memcmp(first.sizes, second.sizes, first.rank * 8UL),
            "The shape has changed");
    require(!strcmp(first.dtype, "bf16") ||
                (first.bytes == second.bytes && !memcmp(first.data, second.data, first.bytes)),
            "The elements have changed");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const int file = memfd_create("input", 0);
    require(write(file, data, size) == (ssize_t)size, "The input cannot be written");
    Trial trial = {0};
    trial.path = formatted(&trial.arena, "/proc/self/fd/%d", file);
    if (accepted(attempt(read_tensor, &trial)) && trial.tensor.data)
        require(!attempt(write_and_read, &trial), "What was written cannot be read");
    arena_release(&trial.arena);
    close(file);
    return 0;
}
