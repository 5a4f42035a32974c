/* An entry is one file: the binary, then its whole key, then a checksum of both. The file's name is
 * only a hash of the key, so a hit compares the key, and an entry appears by rename, so that no
 * process sees half of one. What gets loaded is the copy that was checked, never the file. */
#include "runtime/cache.h"

#include "base/integers.h"
#include "base/interrupt.h"
#include "runtime/jobs.h"
#include "runtime/trim.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct Entry {
    Binary *binary;
    Bytes key;
    uint64_t hash;
    char name[ENTRY_NAME_LENGTH + 1];
    Arena *arena; /* Of the job that compiles it. */
} Entry;

typedef struct Cache {
    const Backend *backend;
    DIR *folder;      /* Null if there is none to trust. */
    atomic_int error; /* Why not, or why an entry could not be written, as in errno. */
    LIST(Entry) missing;
} Cache;

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *configured_directory(Arena *arena) {
    if (setting("BALUN_CACHE_DIR"))
        return setting("BALUN_CACHE_DIR");
    if (setting("XDG_CACHE_HOME"))
        return formatted(arena, "%s/balun", setting("XDG_CACHE_HOME"));
    return setting("HOME") ? formatted(arena, "%s/.cache/balun", setting("HOME")) : NULL;
}

static DIR *open_folder(Arena *arena) {
    const char *base = configured_directory(arena);
    errno = ENOENT;
    if (!base)
        return NULL;
    char *path = (char *)formatted(arena, "%s/kernels-%u/", base, (unsigned)geteuid());
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0700) && errno != EEXIST)
            return NULL;
        *slash = slash[1] ? '/' : '\0';
    }
    return private_folder(arena, path);
}

static uint64_t checksum_of(Bytes binary, Bytes key) {
    return hash_bytes(hash_bytes(HASH_SEED, binary.data, binary.length), key.data, key.length);
}

/* Empty unless the entry is there and sound. */
static Bytes look_up(Arena *arena, DIR *folder, const Entry *entry) {
    const Bytes file = private_file(arena, folder, entry->name), key = entry->key;
    uint64_t checksum;
    if (file.length <= key.length + sizeof checksum)
        return (Bytes){0};
    const Bytes binary = {file.data, file.length - key.length - sizeof checksum};
    memcpy(&checksum, file.data + file.length - sizeof checksum, sizeof checksum);
    if (memcmp(file.data + binary.length, key.data, key.length) != 0 ||
        checksum != checksum_of(binary, key))
        return (Bytes){0};
    trim_note_use(folder, entry->name);
    return binary;
}

/* Returns an errno. */
static int publish(DIR *cache, const Entry *entry) {
    const int folder = dirfd(cache);
    const char *draft =
        formatted(entry->arena, "%s.%d.%.0f", entry->name, (int)getpid(), 1e9 * seconds_now());
    const int file = openat(folder, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0)
        return errno;
    const uint64_t checksum = checksum_of(entry->binary->bytes, entry->key);
    const bool written = file_write(file, entry->binary->bytes) && file_write(file, entry->key) &&
                         file_write(file, (Bytes){(const char *)&checksum, sizeof checksum});
    int error = written ? 0 : errno;
    unlinkat(folder, entry->name, AT_REMOVEDIR); /* The one thing that a rename cannot replace. */
    if (close(file) || (written && renameat(folder, draft, folder, entry->name)))
        error = errno;
    if (error)
        unlinkat(folder, draft, 0);
    return error;
}

/* Each is published at once, so that an interrupted compile need not start from nothing. */
static void compile_entry(void *context, int job) {
    Cache *cache = context;
    const Entry *entry = &cache->missing.items[job];
    entry->binary->bytes =
        cache->backend->compile(cache->backend, entry->arena, entry->binary->source);
    const int error = cache->folder ? publish(cache->folder, entry) : 0;
    if (error)
        cache->error = error;
}

static const char *problem_of(Arena *arena, const Cache *cache) {
    if (!cache->error || !cache->missing.count)
        return NULL;
    return formatted(arena,
                     "the kernel cache cannot be used (%s), so each process compiles anew. Set "
                     "BALUN_CACHE_DIR to a folder of your own",
                     cache->error == EPERM ? "another user owns it or may write to it"
                                           : strerror(cache->error));
}

Provision cache_provide(Arena *arena, Backend *backend, Binary *binaries, int count) {
    if (!count)
        return (Provision){0};
    const char *toolchain = backend->open_toolchain(backend, arena);
    Arena *open = arena_child(arena);
    Cache cache = {backend, open_folder(open)};
    cache.error = cache.folder ? 0 : errno;
    for (Binary *binary = binaries; binary < binaries + count; binary++) {
        const char *key = formatted(arena, "\n%s\n%s", toolchain, binary->source);
        Entry entry = {binary, {key, strlen(key)}, hash_bytes(HASH_SEED, key, strlen(key))};
        snprintf(entry.name, sizeof entry.name, "%016" PRIx64, entry.hash);
        binary->bytes = cache.folder ? look_up(arena, cache.folder, &entry) : (Bytes){0};
        if (binary->bytes.data)
            continue;
        entry.arena = arena_child(arena);
        PUSH(arena, cache.missing, entry);
    }
    jobs_run(arena, cache.missing.count, compile_entry, &cache);
    for (int i = 0; cache.folder && i < cache.missing.count; i++)
        trim_cache(arena_scratch(open), cache.folder, cache.missing.items[i].hash);
    arena_release(open);
    return (Provision){cache.missing.count, problem_of(arena, &cache)};
}
