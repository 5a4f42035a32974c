/* An entry is one file: the binary, then its whole key, then a checksum of both. Loaders ignore
 * what follows a binary. The file's name is only a hash of the key, so a hit compares the key, and
 * an entry appears by rename, so that no process sees half of one. */
#include "runtime/cache.h"

#include "base/integers.h"
#include "cpu/threads.h"
#include "runtime/trim.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_COMPILERS = 32 };

static _Noreturn void fail_in_cache(const char *action, const char *path) {
    fail(BALUN_TOOLCHAIN,
         "cannot %s %s in the kernel cache: %s. Set BALUN_CACHE_DIR to a writable folder", action,
         path, strerror(errno));
}

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *configured_directory(Arena *arena) {
    if (setting("BALUN_CACHE_DIR"))
        return setting("BALUN_CACHE_DIR");
    if (setting("XDG_CACHE_HOME"))
        return formatted(arena, "%s/balun", setting("XDG_CACHE_HOME"));
    if (setting("HOME"))
        return formatted(arena, "%s/.cache/balun", setting("HOME"));
    fail(BALUN_TOOLCHAIN, "there is no folder for the kernel cache: set BALUN_CACHE_DIR or HOME");
}

/* Entries are native code that gets loaded, so nobody else may be able to write them. */
static const char *private_directory(Arena *arena) {
    const char *base = configured_directory(arena);
    char *path = (char *)formatted(arena, "%s%s/kernels-%u/", *base == '/' ? "" : "./", base,
                                   (unsigned)geteuid());
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0700) && errno != EEXIST)
            fail_in_cache("create", path);
        *slash = slash[1] ? '/' : '\0';
    }
    struct stat status;
    if (lstat(path, &status))
        fail_in_cache("open", path);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        fail(BALUN_TOOLCHAIN,
             "the kernel cache %s is not a folder that only you can write to. Remove it, or set "
             "BALUN_CACHE_DIR to another",
             path);
    return path;
}

static bool holds(Arena *arena, const char *path, const char *key) {
    Text entry = {.arena = arena};
    uint64_t checksum;
    const size_t key_length = strlen(key);
    if (!text_add_file(&entry, path) || entry.length < key_length + sizeof checksum)
        return false;
    const size_t end = entry.length - sizeof checksum;
    memcpy(&checksum, entry.chars + end, sizeof checksum);
    return !memcmp(entry.chars + end - key_length, key, key_length) &&
           checksum == hash_bytes(HASH_SEED, entry.chars, end);
}

static void remove_file(void *path) {
    unlink(path);
}

static void publish(Arena *arena, const Backend *backend, const Binary *binary, const char *key) {
    char *draft = (char *)formatted(arena, "%s.XXXXXX", binary->path);
    const int descriptor = mkstemp(draft);
    if (descriptor < 0)
        fail_in_cache("create", draft);
    close(descriptor);
    arena_defer(arena, remove_file, draft);
    backend->compile(backend, arena, binary->source, draft);

    Text contents = {.arena = arena};
    if (!text_add_file(&contents, draft))
        fail_in_cache("read", draft);
    const uint64_t checksum =
        hash_bytes(hash_bytes(HASH_SEED, contents.chars, contents.length), key, strlen(key));
    FILE *file = fopen(draft, "abe");
    if (!file)
        fail_in_cache("write", draft);
    const bool written = fputs(key, file) >= 0 && fwrite(&checksum, sizeof checksum, 1, file) == 1;
    if (fclose(file) || !written || rename(draft, binary->path))
        fail_in_cache("write", binary->path);
}

typedef struct Job {
    const Backend *backend;
    Binary *binary;
    const char *key;
    Arena arena;
} Job;

typedef struct Queue {
    LIST(Job) jobs;
    atomic_int next;
    atomic_int status; /* Of the first job to fail, which also leaves the message. */
    char message[MESSAGE_CAPACITY];
} Queue;

static void run_job(void *context) {
    Job *job = context;
    publish(&job->arena, job->backend, job->binary, job->key);
}

static void *work(void *context) {
    Queue *queue = context;
    for (int i; !queue->status && (i = queue->next++) < queue->jobs.count;) {
        Job *job = &queue->jobs.items[i];
        const balun_status status = attempt(run_job, job);
        arena_release(&job->arena);
        int none = BALUN_OK;
        if (status && atomic_compare_exchange_strong(&queue->status, &none, (int)status))
            snprintf(queue->message, sizeof queue->message, "%s", balun_error_message());
    }
    return NULL;
}

static void run_jobs(Queue *queue) {
    const int wanted =
        (int)min_of(min_of(processor_count(), queue->jobs.count), MOST_COMPILERS) - 1;
    pthread_t threads[MOST_COMPILERS];
    int started = 0;
    while (started < wanted && !pthread_create(&threads[started], NULL, work, queue))
        started++;
    work(queue);
    while (started)
        pthread_join(threads[--started], NULL);
    if (queue->status)
        fail((balun_status)queue->status, "%s", queue->message);
}

void cache_provide(Arena *arena, Backend *backend, Binary *binaries, int count) {
    const char *toolchain = backend->open_toolchain(backend, arena);
    const char *directory = private_directory(arena);
    Queue *queue = NEW(arena, Queue);
    for (Binary *binary = binaries; binary < binaries + count; binary++) {
        const char *key = formatted(arena, "\n%s\n%s", toolchain, binary->source);
        const uint64_t hash = hash_bytes(HASH_SEED, key, strlen(key));
        binary->path = formatted(arena, "%s/%016" PRIx64, directory, hash);
        binary->trailer_bytes = strlen(key) + sizeof(uint64_t);
        trim_note_use(binary->path);
        binary->compiled = !holds(arena_scratch(arena), binary->path, key);
        if (binary->compiled) {
            trim_cache(arena_scratch(arena), directory, hash);
            PUSH(arena, queue->jobs, (Job){backend, binary, key, {0}});
        }
    }
    run_jobs(queue);
}
