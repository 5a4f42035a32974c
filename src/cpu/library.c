#include "cpu/library.h"

#include "base/integers.h"
#include "base/lock.h"
#include "base/text.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <unistd.h>

/* The loader takes equal names for one library, and descriptors are reused. So the name spells the
 * binary's hash in steps that lead nowhere, and equal binaries share a copy. It goes through `task`
 * to name nothing in a debugger, which would otherwise read a descriptor of its own. */
static const char *name_of(Arena *arena, int file, uint64_t hash) {
    Text name = {.arena = arena};
    text_add(&name, "/proc/self/task/%d/fd/", (int)getpid());
    for (int bit = 0; bit < 64; bit++)
        text_add(&name, hash >> bit & 1 ? "./" : "/");
    text_add(&name, "%d", file);
    return name.chars;
}

static void close_library(void *library) {
    forks_hold();
    dlclose(library);
    forks_allow();
}

void *library_load(Arena *arena, Bytes binary) {
    const uint64_t hash = hash_bytes(HASH_SEED, binary.data, binary.length);
    Arena *loading = arena_child(arena);
    const int file = file_in_memory(loading, formatted(loading, "balun-%016" PRIx64, hash), binary);
    void *library = dlopen(name_of(loading, file, hash), RTLD_NOW | RTLD_LOCAL);
    arena_release(loading);
    if (library)
        arena_defer(arena, close_library, library);
    void *entry = library ? dlsym(library, "balun_kernel") : NULL;
    if (!entry)
        fail(BALUN_TOOLCHAIN, "cannot load a compiled kernel, which needs /proc to be mounted: %s",
             dlerror());
    return entry;
}
