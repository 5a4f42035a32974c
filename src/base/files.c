#include "base/files.h"

#include "base/failure.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_PRIVATE_BYTES = 256 << 20 };

static void close_file(void *descriptor) {
    close((int)(intptr_t)descriptor);
}

int file_kept(Arena *arena, int descriptor) {
    if (descriptor >= 0) // NOLINTNEXTLINE(performance-no-int-to-ptr)
        arena_defer(arena, close_file, (void *)(intptr_t)descriptor);
    return descriptor;
}

bool file_write(int descriptor, Bytes bytes) {
    for (size_t done = 0; done < bytes.length;) {
        const ssize_t more = write(descriptor, bytes.data + done, bytes.length - done);
        if (more < 0 && errno != EINTR)
            return false;
        done += more > 0 ? (size_t)more : 0;
    }
    return true;
}

int file_in_memory(Arena *arena, const char *label, Bytes contents) {
    const int file = file_kept(arena, memfd_create(label, MFD_CLOEXEC));
    if (file < 0 || !file_write(file, contents) || lseek(file, 0, SEEK_SET))
        fail(errno == ENOMEM ? BALUN_NO_MEMORY : BALUN_TOOLCHAIN,
             "cannot make a file in memory: %s", strerror(errno));
    return file;
}

static bool is_private(int descriptor, struct stat *status) {
    if (descriptor < 0 || fstat(descriptor, status))
        return false;
    errno = EPERM;
    return status->st_uid == geteuid() && !(status->st_mode & (S_IWGRP | S_IWOTH));
}

static void close_folder(void *folder) {
    closedir(folder);
}

DIR *private_folder(Arena *arena, const char *path) {
    const int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat status;
    DIR *folder = is_private(descriptor, &status) ? fdopendir(descriptor) : NULL;
    if (folder)
        arena_defer(arena, close_folder, folder);
    else if (descriptor >= 0)
        close(descriptor);
    return folder;
}

Bytes private_file(Arena *arena, DIR *folder, const char *name) {
    Arena *reading = arena_child(arena);
    const int file = file_kept(
        reading, openat(dirfd(folder), name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    struct stat status;
    Bytes bytes = {0};
    if (is_private(file, &status) && S_ISREG(status.st_mode) &&
        status.st_size <= MOST_PRIVATE_BYTES) {
        char *data = NEW_ARRAY(arena, char, status.st_size);
        if (read(file, data, (size_t)status.st_size) == status.st_size)
            bytes = (Bytes){data, (size_t)status.st_size};
    }
    arena_release(reading);
    return bytes;
}
