#include "cpu/compiler.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "cpu/process.h"
#include "cpu/workshop.h"

#include <elf.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define USUAL_TIMEOUT_SECONDS 300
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

static double timeout_in_seconds(void) {
    const char *setting = getenv("BALUN_COMPILE_SECONDS");
    if (!setting || !*setting)
        return USUAL_TIMEOUT_SECONDS;
    char *end;
    const long seconds = strtol(setting, &end, 10);
    if (*end || seconds < 1)
        fail(BALUN_INVALID, "BALUN_COMPILE_SECONDS is '%.32s', which is no positive whole number",
             setting);
    return (double)seconds;
}

/* Runs the command with `more` arguments. Returns the start of what it printed. */
static const char *run_compiler(const Compiler *compiler, Arena *arena, const char *const *more,
                                int more_count, const char *input, const char *temporary_folder) {
    const int count = compiler->command.count;
    const char **words = NEW_ARRAY(arena, const char *, count + more_count + 1);
    for (int i = 0; i < count + more_count; i++)
        words[i] = i < count ? compiler->command.items[i] : more[i - count];
    const Command command = {words, input, temporary_folder, timeout_in_seconds()};
    const Ending ending = process_run(arena, &command);
    if (ending.error == ECHILD)
        fail(BALUN_TOOLCHAIN,
             "cannot wait for the C compiler '%s'; this process must not ignore SIGCHLD", words[0]);
    if (ending.error == ENOMEM || ending.error == EAGAIN)
        fail(BALUN_NO_MEMORY, "out of memory or processes: cannot start the C compiler '%s' (%s)",
             words[0], strerror(ending.error));
    if (ending.error)
        fail(BALUN_TOOLCHAIN,
             "cannot run the C compiler '%s' (%s), which CPU kernels need; " REMEDY, words[0],
             strerror(ending.error));
    if (ending.timed_out)
        fail(BALUN_TOOLCHAIN,
             "the C compiler '%s' was stopped after %.0f s; if it is only slow, raise "
             "BALUN_COMPILE_SECONDS",
             words[0], command.seconds);
    if (ending.signal)
        fail(BALUN_TOOLCHAIN,
             "the C compiler '%s' was stopped by signal %d; check that memory is not short",
             words[0], ending.signal);
    if (ending.status)
        fail(BALUN_TOOLCHAIN, "the C compiler '%s' failed with status %d; " REMEDY ". It said:\n%s",
             words[0], ending.status, ending.output);
    return ending.output;
}

/* How much of a command is the path of a file, which may hold blanks. 0 if no start of it is. */
static size_t path_length(char *command) {
    struct stat status;
    for (size_t length = strlen(command); memchr(command, '/', length); length--) {
        const char next = command[length];
        command[length] = '\0';
        const bool found =
            strchr(" \t", next) && !stat(command, &status) && S_ISREG(status.st_mode);
        command[length] = next;
        if (found)
            return length;
    }
    return 0;
}

Compiler compiler_find(Arena *arena, const char *instruction_set) {
    Compiler compiler = {0};
    const char *setting = getenv("CC");
    char *words = (char *)formatted(arena, "%s", setting ? setting : "");
    const size_t path = path_length(words);
    if (path)
        PUSH(arena, compiler.command, formatted(arena, "%.*s", (int)path, words));
    words += path;
    for (const char *word; (word = strsep(&words, " \t"));)
        if (*word)
            PUSH(arena, compiler.command, word);
    if (!compiler.command.count)
        PUSH(arena, compiler.command, "cc");

    const char *const ask_version[] = {"--version"};
    Text identity = {.arena = arena};
    text_add(&identity, "%s", run_compiler(&compiler, arena, ask_version, 1, "", NULL));

    for (int i = 0; i < COUNT_OF(flags); i++)
        PUSH(arena, compiler.command, flags[i]);
    PUSH(arena, compiler.command,
         formatted(arena, "-march=%.*s", (int)strcspn(instruction_set, "+"), instruction_set));
    for (int i = 0; i < compiler.command.count; i++)
        text_add(&identity, "%s ", compiler.command.items[i]);
    compiler.identity = text_string(&identity);
    return compiler;
}

/* A linker writes the section headers last. Loading a library that is cut short raises SIGBUS. */
static bool is_whole_library(Bytes binary) {
    Elf64_Ehdr header;
    if (binary.length < sizeof header)
        return false;
    memcpy(&header, binary.data, sizeof header);
    return !memcmp(header.e_ident, ELFMAG, SELFMAG) && header.e_type == ET_DYN &&
           header.e_shoff + (size_t)header.e_shnum * header.e_shentsize <= binary.length;
}

Bytes compiler_build(const Compiler *compiler, Arena *arena, const char *source) {
    Arena *building = arena_child(arena);
    const Workshop *workshop = workshop_open(building);
    /* Not the name that the compiler of a killed process may yet write to. */
    const char *name = formatted(building, "%.0f.so", 1e9 * seconds_now());
    const char *path = formatted(building, "%s/%s", workshop->path, name);
    const char *const files[] = {"-x", "c", "-", "-o", path, "-lm"};
    run_compiler(compiler, building, files, COUNT_OF(files), source, workshop->path);
    fchmodat(dirfd(workshop->folder), name, 0600, 0); /* Whatever the umask is. */
    const Bytes binary = private_file(arena, workshop->folder, name);
    if (!is_whole_library(binary))
        fail(BALUN_TOOLCHAIN,
             "the C compiler '%s' reported success but left no library (%s); " REMEDY,
             compiler->command.items[0], binary.data ? "its output is not one" : strerror(errno));
    arena_release(building);
    return binary;
}
