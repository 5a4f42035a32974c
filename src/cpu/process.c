#include "cpu/process.h"

#include "base/files.h"
#include "base/interrupt.h"
#include "base/text.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KEPT_BYTES = MESSAGE_CAPACITY * 3 / 4 };

static char *const *environment_for(Arena *arena, const Command *command) {
    if (!command->temporary_folder)
        return environ;
    LIST(const char *) settings = {0};
    PUSH(arena, settings, formatted(arena, "TMPDIR=%s", command->temporary_folder));
    for (char **setting = environ; setting && *setting; setting++)
        if (strncmp(*setting, "TMPDIR=", strlen("TMPDIR=")) != 0)
            PUSH(arena, settings, *setting);
    PUSH(arena, settings, NULL);
    return (char *const *)settings.items;
}

/* It leads a process group, so that one signal reaches its children too. Returns an errno. */
static int start(pid_t *child, const Command *command, char *const *environment, int in, int out) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    int error = posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    for (int stream = STDIN_FILENO; !error && stream <= STDERR_FILENO; stream++)
        error = posix_spawn_file_actions_adddup2(&actions, stream ? out : in, stream);
    if (!error)
        error = posix_spawnp(child, command->words[0], &actions, &attributes,
                             (char *const *)command->words, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

static void kill_if_running(void *context) {
    const pid_t child = *(pid_t *)context;
    if (!child || waitpid(child, NULL, WNOHANG))
        return;
    kill(-child, SIGKILL);
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR)
        continue;
}

/* The naps grow with the wait, and so add little to a short run or to a long one's load. */
static Ending wait_for(pid_t *child, double seconds) {
    const double started = seconds_now();
    int status = 0;
    pid_t ended;
    while (!(ended = waitpid(*child, &status, WNOHANG))) {
        const double waited = seconds_now() - started;
        if (waited > seconds)
            return (Ending){.timed_out = true};
        usleep((useconds_t)(50 + 1e6 * fmin(waited / 64, 0.02)));
        check_interrupt();
    }
    *child = 0;
    if (ended < 0)
        return (Ending){.error = errno};
    return WIFSIGNALED(status) ? (Ending){.signal = WTERMSIG(status)}
                               : (Ending){.status = WEXITSTATUS(status)};
}

Ending process_run(Arena *arena, const Command *command) {
    char *output = NEW_ARRAY(arena, char, KEPT_BYTES + 1);
    Arena *running = arena_child(arena);
    /* Unlike a pipe, a file can neither fill up nor raise SIGPIPE in the host. */
    const int in =
        file_in_memory(running, "balun", (Bytes){command->input, strlen(command->input)});
    const int out = file_in_memory(running, "balun", (Bytes){0});
    pid_t *child = NEW(running, pid_t);
    arena_defer(running, kill_if_running, child);
    Ending ending = {.error = start(child, command, environment_for(running, command), in, out)};
    if (!ending.error)
        ending = wait_for(child, command->seconds);
    ending.output = pread(out, output, KEPT_BYTES, 0) > 0 ? output : "";
    arena_release(running);
    return ending;
}
