#include "model/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static _Noreturn void fail_to(const char *action, const char *name) {
    fail(errno == ENOMEM ? BALUN_NO_MEMORY : BALUN_INVALID, "cannot %s %s: %s", action, name,
         strerror(errno));
}

const Folder *folder_open(Arena *arena, const char *path) {
    Folder *folder = NEW(arena, Folder);
    char absolute[PATH_MAX];
    if (!realpath(path, absolute))
        fail_to("open", "the folder");
    folder->path = formatted(arena, "%s", absolute);
    folder->descriptor = file_kept(arena, open(absolute, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder->descriptor < 0)
        fail_to("open", "the folder");
    return folder;
}

static void unmap(void *bytes) {
    munmap((void *)((Bytes *)bytes)->data, ((Bytes *)bytes)->length);
}

Bytes folder_map(Arena *arena, const Folder *folder, const char *name, size_t most_bytes) {
    Bytes *bytes = NEW(arena, Bytes);
    const int file = openat(folder->descriptor, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status = {0};
    if (file < 0)
        fail_to("open", name);
    const bool regular = !fstat(file, &status) && S_ISREG(status.st_mode);
    bytes->length = (size_t)status.st_size;
    const bool mapped = regular && bytes->length && bytes->length <= most_bytes;
    bytes->data =
        mapped ? mmap(NULL, bytes->length, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0) : "";
    close(file);
    if (!regular)
        fail(BALUN_INVALID, "%s is not an ordinary file", name);
    if (bytes->length > most_bytes)
        fail(BALUN_INVALID, "%s is larger than the limit of %zu MiB", name, most_bytes >> 20);
    if (bytes->data == MAP_FAILED)
        fail_to("map", name);
    if (mapped)
        arena_defer(arena, unmap, bytes);
    return *bytes;
}

static int is_listed(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

typedef struct Listing {
    struct dirent **entries;
    int count;
} Listing;

static void free_listing(void *context) {
    const Listing *listing = context;
    for (int i = 0; i < listing->count; i++)
        free(listing->entries[i]);
    free((void *)listing->entries);
}

Names folder_list(Arena *arena, const Folder *folder, const char *name) {
    Listing *listing = NEW(arena, Listing);
    listing->count = scandirat(folder->descriptor, name, &listing->entries, is_listed, alphasort);
    if (listing->count < 0 && errno != ENOENT && errno != ENOTDIR)
        fail_to("list", name);
    arena_defer(arena, free_listing, listing);
    Names names = {0};
    for (int i = 0; i < listing->count; i++)
        PUSH(arena, names, listing->entries[i]->d_name);
    return names;
}

void folder_write(const Folder *folder, const char *name, const Bytes *pieces, int count) {
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        char above[PATH_MAX];
        snprintf(above, sizeof above, "%.*s", (int)(slash - name), name);
        if (mkdirat(folder->descriptor, above, 0777) && errno != EEXIST)
            fail_to("create", above);
    }
    const int file =
        openat(folder->descriptor, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool written = file >= 0;
    for (int i = 0; written && i < count; i++)
        written = file_write(file, pieces[i]);
    if (file < 0 || close(file) || !written)
        fail_to("write", name);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(void *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static int flush_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    const int failed = file < 0 || (fsync(file) && errno != EINVAL);
    if (file >= 0)
        close(file);
    return failed;
}

const Folder *folder_to_replace(Arena *arena, const char *path, const char *const *own_names) {
    struct stat status;
    if (lstat(path, &status))
        return NULL;
    if (stat(path, &status) || !S_ISDIR(status.st_mode))
        fail(BALUN_INVALID, "it exists and is not a folder");
    const Folder *earlier = folder_open(arena, path);
    if (faccessat(earlier->descriptor, ".", R_OK | X_OK, 0))
        fail_to("read", "the folder");
    const Names names = folder_list(arena, earlier, ".");
    for (int i = 0; i < names.count; i++) {
        const char *const *own = own_names;
        while (*own && strcmp(names.items[i], *own) != 0)
            own++;
        if (!*own)
            fail(BALUN_INVALID,
                 "it holds '%s', which is no part of a model and would be lost. Move that, or "
                 "choose another name",
                 names.items[i]);
    }
    if (names.count && faccessat(earlier->descriptor, *own_names, F_OK, 0))
        fail(BALUN_INVALID, "it holds '%s' but no '%s', so it is no model. Choose another name",
             names.items[0], *own_names);
    return earlier;
}

typedef struct Publication {
    const char *path;
    const char *const *own_names;
    void (*fill)(const Folder *draft, void *context);
    void *context;
    Arena arena;
} Publication;

/* Some file systems, NFS for one, cannot exchange two names. There the earlier folder first steps
 * aside, to a name that a failure leaves standing. */
static void replace(Arena *arena, const char *path, const char *draft) {
    if (!renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_EXCHANGE))
        return;
    char *aside = (char *)formatted(arena, "%s.earlier-%d", path, (int)getpid());
    if (rename(path, aside))
        fail_to("replace", "the earlier model");
    if (rename(draft, path))
        fail_to("replace the earlier model, which is now", aside);
    remove_tree(aside);
}

static void publish(void *context) {
    Publication *job = context;
    Arena *arena = &job->arena;
    const Folder *earlier = folder_to_replace(arena, job->path, job->own_names);
    char *path = (char *)formatted(arena, "%s", earlier ? earlier->path : job->path);
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/'; end--)
        path[end - 1] = '\0';
    const char *slash = strrchr(path, '/');
    char *workshop = (char *)formatted(arena, "%.*s.balun-draft-XXXXXX",
                                       slash ? (int)(slash + 1 - path) : 0, path);
    if (!mkdtemp(workshop))
        fail_to("create", "a folder there");
    arena_defer(arena, remove_tree, workshop);
    /* One level down, so that it has ordinary permissions. */
    const char *draft = formatted(arena, "%s/new", workshop);
    if (mkdir(draft, 0777))
        fail_to("create", "a folder there");

    job->fill(folder_open(arena, draft), job->context);
    if (nftw(draft, flush_entry, 8, FTW_PHYS))
        fail_to("write", "it to the disk");
    if (folder_to_replace(arena, job->path, job->own_names))
        replace(arena, path, draft);
    else if (rename(draft, path))
        fail_to("create", "the folder");
}

void folder_publish(const char *path, const char *const *own_names,
                    void (*fill)(const Folder *draft, void *context), void *context) {
    Publication job = {path, own_names, fill, context};
    const balun_status status = attempt(publish, &job);
    arena_release(&job.arena);
    pass_on(status);
}
