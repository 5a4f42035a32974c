/* Workshops are numbered, and each is locked while in use. What a killed process leaves is thus
 * cleared by the next to need that number, and nothing piles up. */
#include "cpu/workshop.h"

#include "base/integers.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { MOST_WORKSHOPS = 4096, LEAST_FREE_BYTES = 16 << 20 };

static void clear(const Workshop *workshop) {
    rewinddir(workshop->folder);
    for (const struct dirent *entry; (entry = readdir(workshop->folder));)
        unlinkat(dirfd(workshop->folder), entry->d_name, 0);
}

static void close_workshop(void *context) {
    const Workshop *workshop = context;
    clear(workshop);
    rmdir(workshop->path);
}

/* Its last holder may have removed it between our opening and locking it. */
static bool still_stands(const Workshop *workshop) {
    struct stat opened, named;
    return !fstat(dirfd(workshop->folder), &opened) && !lstat(workshop->path, &named) &&
           opened.st_ino == named.st_ino;
}

static bool has_room(const char *place) {
    struct statvfs disk;
    if (statvfs(place, &disk))
        return false;
    errno = ENOSPC;
    return !disk.f_blocks || disk.f_bavail * disk.f_frsize >= LEAST_FREE_BYTES;
}

/* Hosts that share a disk cannot see each other's locks on its folders. */
static unsigned host_number(void) {
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, HOST_NAME_MAX);
    return (unsigned)hash_bytes(HASH_SEED, name, strlen(name));
}

static bool claim(Arena *arena, Workshop *workshop, const char *place) {
    Arena *holding = arena_child(arena);
    for (int number = 0; number < MOST_WORKSHOPS; number++) {
        arena_release(holding);
        workshop->path = formatted(holding, "%s/balun-%u-%x-%d", place, (unsigned)geteuid(),
                                   host_number(), number);
        if (mkdir(workshop->path, 0700) && errno != EEXIST)
            return false;
        workshop->folder = private_folder(holding, workshop->path);
        if (!workshop->folder || flock(dirfd(workshop->folder), LOCK_EX | LOCK_NB)) {
            /* Anything but a workshop that is busy, gone or another user's. */
            if (errno != EWOULDBLOCK && errno != ENOENT && errno != EPERM && errno != EACCES &&
                errno != ENOTDIR)
                return false;
        } else if (still_stands(workshop)) {
            clear(workshop);
            arena_defer(holding, close_workshop, workshop);
            return true;
        }
    }
    return false;
}

const Workshop *workshop_open(Arena *arena) {
    const char *const places[] = {getenv("TMPDIR"), "/tmp", "/dev/shm"};
    Workshop *workshop = NEW(arena, Workshop);
    Text problems = {.arena = arena};
    for (int i = 0; i < COUNT_OF(places); i++) {
        if (!places[i] || *places[i] != '/')
            continue;
        if (has_room(places[i]) && claim(arena, workshop, places[i]))
            return workshop;
        text_add(&problems, "%s%s: %s", problems.length ? "; " : "", places[i], strerror(errno));
    }
    fail(BALUN_TOOLCHAIN,
         "there is no folder for the C compiler's files (%s). Set TMPDIR to one with room",
         text_string(&problems));
}
