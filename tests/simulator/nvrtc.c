/* Stands in for NVRTC: the host's C++ compiler turns a kernel into a shared object. */
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 1, COMPILATION = 6 }; /* nvrtcResult */

typedef struct Program {
    Arena arena;
    const char *source;
    bool hopper;
    Text log, binary;
} Program;

/* The version is part of the kernel cache's key, so it follows the files that shape a binary. */
int nvrtcVersion(int *major, int *minor) {
    *major = 0;
    *minor = SIMULATOR_VERSION;
    return SUCCESS;
}

const char *nvrtcGetErrorString(int result) {
    return result == COMPILATION ? "the simulator's C++ compiler failed" : "out of memory";
}

/* The source must outlive the program, as Balun's does. */
int nvrtcCreateProgram(Program **program, const char *source, const char *name, int headers,
                       const char *const *contents, const char *const *names) {
    (void)name, (void)headers, (void)contents, (void)names;
    if (!(*program = calloc(1, sizeof **program)))
        return OUT_OF_MEMORY;
    (*program)->source = source;
    (*program)->log.arena = (*program)->binary.arena = &(*program)->arena;
    return SUCCESS;
}

int nvrtcDestroyProgram(Program **program) {
    arena_release(&(*program)->arena);
    free(*program);
    return SUCCESS;
}

static void remove_file(void *path) {
    unlink(path);
}

static const char *temporary_file(Arena *arena, const char *contents) {
    char *path = (char *)formatted(arena, "%s/balun-kernel-XXXXXX", P_tmpdir);
    const int file = mkostemp(path, O_CLOEXEC);
    if (file < 0)
        fail(BALUN_TOOLCHAIN, "cannot create %s: %s", path, strerror(errno));
    arena_defer(arena, remove_file, path);
    const bool written = write(file, contents, strlen(contents)) == (ssize_t)strlen(contents);
    if (close(file) || !written)
        fail(BALUN_TOOLCHAIN, "cannot write %s: %s", path, strerror(errno));
    return path;
}

static void compile(void *context) {
    Program *program = context;
    Arena *arena = &program->arena;
    const char *source = temporary_file(arena, program->source);
    const char *binary = temporary_file(arena, ""), *log = temporary_file(arena, "");
    /* The sanitizer's handlers are those of memory.c, even in a host that has its library. */
    const char *const command[] = {SIMULATOR_COMPILER,
                                   "-std=c++17",
                                   "-Og",
                                   "-w",
                                   "-pipe",
                                   "-shared",
                                   "-fPIC",
                                   "-nostdlib",
                                   "-fvisibility-inlines-hidden",
                                   "-fno-exceptions",
                                   "-fno-asynchronous-unwind-tables",
                                   "-fno-strict-aliasing",
                                   "-fwrapv",
                                   "-ffp-contract=off",
                                   "-fsanitize=alignment,bounds",
                                   "-Wl,--wrap=__ubsan_handle_type_mismatch_v1",
                                   "-Wl,--wrap=__ubsan_handle_out_of_bounds",
                                   program->hopper ? "-DSIMULATING_HOPPER=1"
                                                   : "-DSIMULATING_HOPPER=0",
                                   "-include",
                                   SIMULATOR_HEADER,
                                   "-o",
                                   binary,
                                   "-x",
                                   "c++",
                                   source,
                                   "-x",
                                   "none",
                                   SIMULATOR_LIBRARY,
                                   NULL};

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY, 0);
    pid_t child;
    const int error = posix_spawn(&child, command[0], &actions, NULL, (char **)command, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error)
        fail(BALUN_TOOLCHAIN, "cannot run %s: %s", command[0], strerror(error));
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    text_add_file(&program->log, log);
    if (status || !text_add_file(&program->binary, binary))
        fail(BALUN_TOOLCHAIN, "%s", text_string(&program->log));
}

static void log_failure(void *context) {
    Program *program = context;
    program->log.length = 0;
    text_add(&program->log, "%s", balun_error_message());
}

int nvrtcCompileProgram(Program *program, int count, const char *const *options) {
    for (int i = 0; i < count; i++)
        program->hopper |= !strcmp(options[i], "--gpu-architecture=sm_90a");
    if (attempt(compile, program) == BALUN_OK)
        return SUCCESS;
    return attempt(log_failure, program) == BALUN_OK ? COMPILATION : OUT_OF_MEMORY;
}

int nvrtcGetProgramLogSize(const Program *program, size_t *size) {
    *size = program->log.length + 1;
    return SUCCESS;
}

int nvrtcGetProgramLog(const Program *program, char *log) {
    memcpy(log, text_string(&program->log), program->log.length + 1);
    return SUCCESS;
}

int nvrtcGetCUBINSize(const Program *program, size_t *size) {
    *size = program->binary.length;
    return SUCCESS;
}

int nvrtcGetCUBIN(const Program *program, char *cubin) {
    memcpy(cubin, program->binary.chars, program->binary.length);
    return SUCCESS;
}
