#include "runtime/trim.h"

#include "base/failure.h"
#include "base/integers.h"
#include "base/text.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    USUAL_MEGABYTES = 1024,
    USUAL_ENTRY_BYTES = 64 << 10,
    LOOKS_PER_FILLING = 32, /* Listing the folder takes time, and so is not done for each entry. */
    DRAFT_SECONDS = 600,    /* Nobody is still writing an older one. */
};

typedef struct Entry {
    const char *name;
    int64_t bytes;
    time_t used;
} Entry;

void trim_note_use(DIR *folder, const char *name) {
    utimensat(dirfd(folder), name, NULL, AT_SYMLINK_NOFOLLOW);
}

static int64_t limit_in_bytes(void) {
    const char *setting = getenv("BALUN_CACHE_MB");
    if (!setting || !*setting)
        return (int64_t)USUAL_MEGABYTES << 20;
    char *end;
    const long long megabytes = strtoll(setting, &end, 10);
    if (*end || megabytes < 1 || megabytes > INT32_MAX)
        fail(BALUN_INVALID, "BALUN_CACHE_MB is '%.32s', which is no positive number of megabytes",
             setting);
    return megabytes << 20;
}

static int oldest_first(const void *a, const void *b) {
    const time_t x = ((const Entry *)a)->used, y = ((const Entry *)b)->used;
    return (x > y) - (x < y);
}

void trim_cache(Arena *arena, DIR *folder, uint64_t new_entry_hash) {
    const int64_t limit = limit_in_bytes();
    if (new_entry_hash % (uint64_t)max_of(1, limit / USUAL_ENTRY_BYTES / LOOKS_PER_FILLING))
        return;
    LIST(Entry) entries = {0};
    int64_t total = 0;
    struct stat status;
    rewinddir(folder);
    for (const struct dirent *file; (file = readdir(folder));) {
        const char *name = file->d_name;
        if (strspn(name, "0123456789abcdef") != ENTRY_NAME_LENGTH ||
            fstatat(dirfd(folder), name, &status, AT_SYMLINK_NOFOLLOW) || !S_ISREG(status.st_mode))
            continue;
        if (!name[ENTRY_NAME_LENGTH]) {
            PUSH(arena, entries,
                 (Entry){formatted(arena, "%s", name), status.st_size, status.st_mtime});
            total += status.st_size;
        } else if (name[ENTRY_NAME_LENGTH] == '.' && status.st_mtime < time(NULL) - DRAFT_SECONDS) {
            unlinkat(dirfd(folder), name, 0);
        }
    }
    if (total <= limit || !entries.items)
        return;
    qsort(entries.items, (size_t)entries.count, sizeof(Entry), oldest_first);
    for (int i = 0; i < entries.count && total > limit - limit / 8; i++) {
        unlinkat(dirfd(folder), entries.items[i].name, 0); /* Unless another process just has. */
        total -= entries.items[i].bytes;
    }
}
