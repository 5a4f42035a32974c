#include "cpu/library.h"

#include "base/integers.h"
#include "base/lock.h"
#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* The loader takes equal names for one library, and descriptors are reused. So the name spells the
 * binary's hash in steps that lead nowhere, and a thread's equal binaries share a copy. It goes
 * through this thread, as the main one may have ended, and by number, so that a debugger does not
 * read a descriptor of its own. */
static const char *name_of(Arena *arena, int file, uint64_t hash) {
    char thread[64] = ""; /* As in 12/task/15. */
    if (readlink("/proc/thread-self", thread, sizeof thread - 1) < 0)
        fail(BALUN_TOOLCHAIN, "cannot load a compiled kernel, which needs /proc to be mounted: %s",
             strerror(errno));
    Text name = {.arena = arena};
    text_add(&name, "/proc/self%s/fd/", thread + strcspn(thread, "/"));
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
        fail(BALUN_TOOLCHAIN, "cannot load a compiled kernel: %s", dlerror());
    return entry;
}
