#include "cpu/compiler.h"

#include "base/text.h"

#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define REMEDY "install GCC 11 or Clang 12, or a later one, and name it in CC if it is not cc"

static const char *const flags[] = {
    "-std=gnu11",
    "-O2",
    "-ffp-contract=off", /* A program's a * b + c rounds twice, as it does in PyTorch. */
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fno-stack-protector",
    "-Werror=implicit-function-declaration",
    "-Wno-psabi",
    "-pipe",
    "-fPIC",
    "-shared",
    "-nostartfiles",
};

static void close_file(void *file) {
    (void)fclose(file);
}

/* Unlike a pipe, a file in memory can neither fill up nor raise SIGPIPE in the host. */
static FILE *memory_file(Arena *arena, const char *contents) {
    FILE *file = fdopen(memfd_create("balun", MFD_CLOEXEC), "r+");
    if (file)
        arena_defer(arena, close_file, file);
    if (!file || fputs(contents, file) == EOF || fseek(file, 0, SEEK_SET))
        fail(BALUN_TOOLCHAIN, "cannot make a temporary file for the C compiler: %s",
             strerror(errno));
    return file;
}

/* Runs the command with `more` arguments. Returns the start of what it printed. */
static const char *run_compiler(const Compiler *compiler, Arena *arena, const char *const *more,
                                int more_count, const char *input) {
    const int count = compiler->command.count;
    const char **words = NEW_ARRAY(arena, const char *, count + more_count + 1);
    for (int i = 0; i < count + more_count; i++)
        words[i] = i < count ? compiler->command.items[i] : more[i - count];
    Arena *files = arena_child(arena);
    const int in = fileno(memory_file(files, input)), out = fileno(memory_file(files, ""));

    posix_spawn_file_actions_t actions;
    pid_t child = 0;
    int error = posix_spawn_file_actions_init(&actions);
    if (!error) {
        const int redirections[][2] = {
            {in, STDIN_FILENO}, {out, STDOUT_FILENO}, {out, STDERR_FILENO}};
        for (int i = 0; !error && i < COUNT_OF(redirections); i++)
            error =
                posix_spawn_file_actions_adddup2(&actions, redirections[i][0], redirections[i][1]);
        if (!error)
            error = posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ);
        posix_spawn_file_actions_destroy(&actions);
    }
    if (error)
        fail(BALUN_TOOLCHAIN,
             "cannot run the C compiler '%s' (%s), which CPU kernels need; " REMEDY, words[0],
             strerror(error));

    int status = 0;
    while (waitpid(child, &status, 0) < 0)
        if (errno != EINTR)
            fail(BALUN_TOOLCHAIN,
                 "cannot wait for the C compiler '%s' (%s); this process must not "
                 "ignore SIGCHLD",
                 words[0], strerror(errno));

    enum { KEPT_BYTES = MESSAGE_CAPACITY * 3 / 4 };
    char *output = NEW_ARRAY(arena, char, KEPT_BYTES + 1);
    if (pread(out, output, KEPT_BYTES, 0) < 0)
        fail(BALUN_TOOLCHAIN, "cannot read the C compiler's output: %s", strerror(errno));
    arena_release(files);
    if (WIFSIGNALED(status))
        fail(BALUN_TOOLCHAIN,
             "the C compiler '%s' was stopped by signal %d; check that memory is "
             "not short",
             words[0], WTERMSIG(status));
    if (WEXITSTATUS(status))
        fail(BALUN_TOOLCHAIN, "the C compiler '%s' failed with status %d; " REMEDY ". It said:\n%s",
             words[0], WEXITSTATUS(status), output);
    return output;
}

Compiler compiler_find(Arena *arena, const char *instruction_set) {
    Compiler compiler = {0};
    const char *setting = getenv("CC");
    char *words = setting ? arena_copy(arena, setting, strlen(setting) + 1) : NULL;
    for (const char *word; (word = strsep(&words, " \t"));)
        if (*word)
            PUSH(arena, compiler.command, word);
    if (!compiler.command.count)
        PUSH(arena, compiler.command, "cc");

    const char *const ask_version[] = {"--version"};
    Text identity = {.arena = arena};
    text_add(&identity, "%s", run_compiler(&compiler, arena, ask_version, 1, ""));

    for (int i = 0; i < COUNT_OF(flags); i++)
        PUSH(arena, compiler.command, flags[i]);
    PUSH(arena, compiler.command,
         formatted(arena, "-march=%.*s", (int)strcspn(instruction_set, "+"), instruction_set));
    for (int i = 0; i < compiler.command.count; i++)
        text_add(&identity, "%s ", compiler.command.items[i]);
    compiler.identity = text_string(&identity);
    return compiler;
}

void compiler_build(const Compiler *compiler, Arena *arena, const char *source, const char *path) {
    const char *const files[] = {"-x", "c", "-", "-o", path, "-lm"};
    run_compiler(compiler, arena, files, COUNT_OF(files), source);
}
