/* Faults of the cache, the compiler and the process. Each ends in the right answer or a clear
 * error. Root ignores permissions, so a disk that is read-only or full is a wrap at link time. */
#include "cpu/workshop.h"
#include "gpu.h"
#include "trial.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KERNELS = 2, PATIENCE_SECONDS = 120 };

static enum { HEALTHY, READ_ONLY, FULL } disk;

int __real_openat(int folder, const char *name, int flags, int mode);
int __wrap_openat(int folder, const char *name, int flags, int mode) {
    errno = EROFS;
    return disk == READ_ONLY && flags & O_CREAT ? -1 : __real_openat(folder, name, flags, mode);
}

/* A file in memory has no links. */
ssize_t __real_write(int file, const void *data, size_t bytes);
ssize_t __wrap_write(int file, const void *data, size_t bytes) {
    struct stat status;
    if (disk != FULL || fstat(file, &status) || !status.st_nlink)
        return __real_write(file, data, bytes);
    errno = ENOSPC;
    return status.st_size ? -1 : __real_write(file, data, bytes / 2);
}

int __real_statvfs(const char *path, struct statvfs *status);
int __wrap_statvfs(const char *path, struct statvfs *status) {
    const int result = __real_statvfs(path, status);
    if (disk == FULL && strstr(path, "temporary"))
        status->f_bavail = 0;
    return result;
}

static const char *host_name = "here";

int gethostname(char *name, size_t room) {
    return snprintf(name, room, "%s", host_name) < 0;
}

/* The answer must be right. `problem` is what the report must say of the cache, or null. */
static void expect_compiled(int count, const char *problem) {
    const char *report;
    const balun_status status = trial_whole(&report);
    disk = HEALTHY;
    pass_on(status);
    EXPECT(atoi(strchr(strstr(report, "binaries_compiled"), ':') + 1) == count);
    EXPECT(problem ? strstr(report, problem) != NULL : !strstr(report, "cache_problem"));
}

static void expect_refusal(balun_status status, const char *words) {
    const char *report;
    if (trial_whole(&report) != status || !strstr(balun_error_message(), words))
        fail(BALUN_INTERNAL, "expected '%s', but the last error is: %s", words,
             balun_error_message());
}

static void expect_tidy(const Sandbox *sandbox, int entries) {
    EXPECT(paths_in(sandbox->arena, sandbox->temporary).count == 0);
    EXPECT(paths_in(sandbox->arena, sandbox->cache).count == entries);
}

static void test_cache_that_takes_no_writes(void) {
    const Sandbox sandbox = sandbox_start();
    disk = READ_ONLY, expect_compiled(KERNELS, strerror(EROFS));
    disk = FULL, expect_compiled(KERNELS, strerror(ENOSPC));
    expect_tidy(&sandbox, 0);
    expect_compiled(KERNELS, NULL);
    disk = READ_ONLY, expect_compiled(0, NULL);
    set_variable(sandbox.arena, "BALUN_CACHE_DIR", "/dev/null/cache");
    set_variable(sandbox.arena, "TMPDIR", "/dev/null/temporary");
    expect_compiled(KERNELS, strerror(ENOTDIR));
}

static void test_damaged_entries_are_replaced(void) {
    enum { EMPTY, HALF, FLIP_CODE, FLIP_KEY, OTHER, VAST, FOLDER, PIPE, LINK, DAMAGES };
    const Sandbox sandbox = sandbox_start();
    expect_compiled(KERNELS, NULL);
    const Paths entries = paths_in(sandbox.arena, sandbox.cache);
    const char *path = entries.items[0];
    for (int damage = 0; damage < DAMAGES; damage++) {
        Text entry = {.arena = sandbox.arena};
        EXPECT(text_add_file(&entry, entries.items[damage == OTHER]) && !unlink(path));
        entry.chars[entry.length / 8] ^= damage == FLIP_CODE;
        entry.chars[entry.length - 100] ^= damage == FLIP_KEY;
        entry.length = damage == EMPTY ? 0 : entry.length >> (damage == HALF);
        if (damage <= VAST)
            write_file(path, (Bytes){entry.chars, entry.length});
        EXPECT(damage != VAST || !truncate(path, (off_t)1 << 36));
        EXPECT(damage != FOLDER || !mkdir(path, 0700));
        EXPECT(damage != PIPE || !mkfifo(path, 0600));
        EXPECT(damage != LINK || !symlink("/dev/zero", path));
        expect_compiled(1, NULL);
        expect_compiled(0, NULL);
    }
    expect_tidy(&sandbox, KERNELS);
}

static void test_what_others_can_write_is_not_trusted(void) {
    const Sandbox sandbox = sandbox_start();
    expect_compiled(KERNELS, NULL);
    const char *entry = paths_in(sandbox.arena, sandbox.cache).items[0];
    const mode_t modes[] = {0720, 0702};
    for (int i = 0; i < COUNT_OF(modes); i++) {
        EXPECT(!chmod(entry, modes[i]));
        expect_compiled(1, NULL);
        EXPECT(!chmod(sandbox.cache, modes[i]));
        expect_compiled(KERNELS, "another user");
        EXPECT(!chmod(sandbox.cache, 0700));
    }
    if (!chown(entry, geteuid() + 1, (gid_t)-1)) { /* Only root can. */
        expect_compiled(1, NULL);
        EXPECT(!chown(sandbox.cache, geteuid() + 1, (gid_t)-1));
        expect_compiled(KERNELS, "another user");
        EXPECT(!chown(sandbox.cache, geteuid(), (gid_t)-1));
    }
    const char *elsewhere = path_in(&sandbox, "elsewhere");
    EXPECT(!rename(sandbox.cache, elsewhere) && !symlink(elsewhere, sandbox.cache));
    expect_compiled(KERNELS, "cache_problem");
}

static void test_folder_swapped_in_mid_compile_is_not_used(void) {
    const Sandbox sandbox = sandbox_start();
    set_compiler(&sandbox, "mkdir \"$root/once\" && mv \"$root/cache\" \"$root/away\" &&\n"
                           "  mkdir -p -m 777 \"$root/cache/kernels-$(id -u)\"\n build \"$@\"");
    expect_compiled(KERNELS, NULL);
    EXPECT(!access(sandbox.cache, F_OK));
    expect_tidy(&sandbox, 0);
}

static void test_loaded_kernels_outlast_their_files(void) {
    const Sandbox sandbox = sandbox_start();
    balun_program *program;
    balun_executable *executable;
    balun_save_options saving;
    balun_model *model;
    trial_save_options(&saving, 3);
    pass_on(balun_program_parse(trial_text, &program));
    pass_on(balun_compile(program, &(balun_options){.sizes = &(balun_binding){"n", 3}, 1},
                          &executable));
    pass_on(balun_model_save(program, &saving, path_in(&sandbox, "model")));
    pass_on(balun_model_load(path_in(&sandbox, "model"), NULL, &model));
    const Paths entries = paths_in(sandbox.arena, sandbox.cache);
    for (int i = 0; i < entries.count; i++)
        EXPECT(!truncate(entries.items[i], 0));
    remove_tree(path_in(&sandbox, "model"));
    set_compiler(&sandbox, "false");
    pass_on(trial_run(executable, 3));
    pass_on(trial_run_model(model, 3));
    balun_model_free(model);
    balun_executable_free(executable);
    balun_program_free(program);
}

static void test_trimming_clears_old_drafts_and_nothing_foreign(void) {
    const Sandbox sandbox = sandbox_start();
    set_variable(sandbox.arena, "BALUN_CACHE_MB", "1");
    EXPECT(!mkdir(path_in(&sandbox, "cache"), 0700) && !mkdir(sandbox.cache, 0700));
    static const struct {
        const char *name;
        bool old, stays;
    } files[] = {{"0123456789abcdef.1", true, false},
                 {"0123456789abcdef.2", false, true},
                 {"0123456789abcdef", true, false},
                 {"notes.txt", true, true}};
    const char *paths[COUNT_OF(files)];
    for (int i = 0; i < COUNT_OF(files); i++) {
        write_file(paths[i] = formatted(sandbox.arena, "%s/%s", sandbox.cache, files[i].name),
                   (Bytes){0});
        EXPECT(!truncate(paths[i], 2 << 20));
        EXPECT(!files[i].old || !utimensat(AT_FDCWD, paths[i], (struct timespec[2]){0}, 0));
    }
    expect_compiled(KERNELS, NULL);
    for (int i = 0; i < COUNT_OF(files); i++)
        EXPECT(!access(paths[i], F_OK) == files[i].stays);
}

static pid_t in_child(void (*body)(void *), void *context) {
    fflush(stdout);
    const pid_t child = fork();
    EXPECT(child >= 0);
    if (child)
        return child;
    alarm(PATIENCE_SECONDS);
    const balun_status status = attempt(body, context);
    if (status)
        dprintf(STDOUT_FILENO, "in a child: %s\n", balun_error_message());
    _exit((int)status);
}

static bool succeeds(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && !status;
}

static void compile_and_run(void *unused) {
    (void)unused;
    const char *report;
    pass_on(trial_whole(&report));
    EXPECT(!strstr(report, "cache_problem"));
}

static void test_eight_processes_share_a_cache(void) {
    enum { PROCESSES = 8 };
    const Sandbox sandbox = sandbox_start();
    /* No compiler goes on until each process has started one. */
    set_compiler(&sandbox, "touch \"$root/met-$PPID\"\n"
                           "until [ $(ls \"$root\" | grep -c met-) = 8 ]; do sleep 0.05; done\n"
                           "build \"$@\"");
    pid_t children[PROCESSES];
    for (int i = 0; i < PROCESSES; i++)
        children[i] = in_child(compile_and_run, NULL);
    int right = 0;
    for (int i = 0; i < PROCESSES; i++)
        right += succeeds(children[i]);
    EXPECT(right == PROCESSES);
    expect_compiled(0, NULL);
    expect_tidy(&sandbox, KERNELS);
}

static void *compile_after(void *thread) {
    pthread_join(*(pthread_t *)thread, NULL);
    _exit((int)attempt(compile_and_run, NULL));
}

static void hand_over_and_end(void *unused) {
    (void)unused;
    static pthread_t first, second;
    first = pthread_self();
    EXPECT(!pthread_create(&second, NULL, compile_after, &first));
    pthread_exit(NULL);
}

static void test_kernels_load_after_the_main_thread_has_ended(void) {
    sandbox_start();
    EXPECT(succeeds(in_child(hand_over_and_end, NULL)));
}

static void test_compilers_that_fail_leave_no_entry(void) {
    static const char *const ways[][2] = {
        {"echo no licence >&2; exit 3", "no licence"},
        {"kill -SEGV $$", "signal 11"},
        {"yes | head -c 1000000; exit 1", "status 1"},
        {"true", "left no library"},
        {"seq 1000 >\"$out\"", "left no library"},
        {"build \"$@\"; truncate -s 2000 \"$out\"", "left no library"},
        {"build \"$@\"; exit 1", "status 1"},
    };
    const Sandbox sandbox = sandbox_start();
    for (int i = 0; i < COUNT_OF(ways); i++) {
        set_compiler(&sandbox, ways[i][0]);
        expect_refusal(BALUN_TOOLCHAIN, ways[i][1]);
        expect_tidy(&sandbox, 0);
    }
    EXPECT(!unlink(sandbox.compiler));
    expect_refusal(BALUN_TOOLCHAIN, "cannot run the C compiler");
    set_variable(sandbox.arena, "CC", formatted(sandbox.arena, "%s -w", sandbox.compiler));
    set_compiler(&sandbox, "[ \"$2\" = --version ] || { [ \"$1\" = -w ] && build \"$@\"; }");
    expect_compiled(KERNELS, NULL);
}

/* A compiler that leaves a file, and waits for a child that waits for the file `go`. Both hold the
 * pipe that this returns, which therefore ends when they all have. */
static int start_hanging(const Sandbox *sandbox) {
    const char *pipe = path_in(sandbox, "pipe");
    EXPECT(!mkfifo(pipe, 0600));
    set_compiler(sandbox, "exec 9>\"$root/pipe\"; echo half >\"$out\"; touch \"$TMPDIR/scrap\"\n"
                          "(touch \"$root/started\"\n"
                          " until [ -e \"$root/go\" -o ! -e \"$root\" ]; do sleep 0.05; done) &\n"
                          "wait; build \"$@\"");
    return file_kept(sandbox->arena, open(pipe, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

static bool has_started(void *sandbox) {
    char path[512];
    snprintf(path, sizeof path, "%s/started", ((const Sandbox *)sandbox)->root);
    return !access(path, F_OK);
}

static bool has_ended(void *pipe) {
    return read(*(int *)pipe, &(char){0}, 1) == 0;
}

static void await(bool (*condition)(void *), const void *context) {
    for (int naps = 0; !condition((void *)context); naps++, usleep(10000))
        EXPECT(naps < 100 * PATIENCE_SECONDS);
}

static void let_go(const Sandbox *sandbox) {
    write_file(path_in(sandbox, "go"), (Bytes){0});
}

static void test_compiler_that_hangs_is_stopped(void) {
    const Sandbox sandbox = sandbox_start();
    const int pipe = start_hanging(&sandbox);
    Arena *impatient = arena_child(sandbox.arena);
    set_variable(impatient, "BALUN_COMPILE_SECONDS", "1");
    expect_refusal(BALUN_TOOLCHAIN, "stopped after 1 s");
    set_variable(impatient, "BALUN_COMPILE_SECONDS", "soon");
    expect_refusal(BALUN_INVALID, "BALUN_COMPILE_SECONDS is 'soon'");
    arena_release(impatient);
    await(has_ended, &pipe);
    let_go(&sandbox);
    expect_compiled(KERNELS, NULL);
    expect_tidy(&sandbox, KERNELS);
}

static void test_interrupt_ends_the_compilers(void) {
    const Sandbox sandbox = sandbox_start();
    const int pipe = start_hanging(&sandbox);
    balun_set_interrupt(has_started, (void *)&sandbox);
    const char *report;
    const balun_status status = trial_whole(&report);
    balun_set_interrupt(NULL, NULL);
    EXPECT(status == BALUN_INTERRUPTED);
    await(has_ended, &pipe);
    let_go(&sandbox);
    expect_compiled(KERNELS, NULL);
    expect_tidy(&sandbox, KERNELS);
}

static bool always(void *unused) {
    return !unused;
}

static void test_interrupt_ends_planning(void) {
    Text text = {.arena = case_start("long")->arena};
    text_add(&text, "balun 1\n input v0: f32[4]\n");
    for (int i = 1; i < 100; i++)
        text_add(&text, "v%d = sin(v%d)\n", i, i - 1);
    balun_program *program;
    pass_on(balun_program_parse(text.chars, &program));
    balun_set_interrupt(always, NULL);
    usleep(60000); /* Until it is due to be asked. */
    const balun_status status = balun_infer(program, NULL, NULL);
    balun_set_interrupt(NULL, NULL);
    EXPECT(status == BALUN_INTERRUPTED && balun_infer(program, NULL, NULL) == BALUN_OK);
    balun_program_free(program);
}

static const char *first_workshop(Arena *arena) {
    Arena *open = arena_child(arena);
    const char *path = formatted(arena, "%s", workshop_open(open)->path);
    arena_release(open);
    return path;
}

/* They may share TMPDIR, and cannot see each other's locks. */
static void test_hosts_have_workshops_of_their_own(void) {
    const Sandbox sandbox = sandbox_start();
    const char *ours = first_workshop(sandbox.arena);
    EXPECT(!strcmp(first_workshop(sandbox.arena), ours));
    host_name = "../there";
    EXPECT(strcmp(first_workshop(sandbox.arena), ours) != 0);
    expect_tidy(&sandbox, 0);
}

static void test_kills_leave_nothing_that_lasts(void) {
    const Sandbox sandbox = sandbox_start();
    const char *workshop = first_workshop(sandbox.arena);
    const int pipe = start_hanging(&sandbox);
    for (int round = 0; round < 8; round++) {
        unlink(path_in(&sandbox, "started"));
        const pid_t child = in_child(compile_and_run, NULL);
        await(has_started, &sandbox);
        EXPECT(!kill(child, SIGKILL) && !succeeds(child));
        const int left = paths_in(sandbox.arena, sandbox.temporary).count;
        EXPECT(left >= 1 && left <= 2 * KERNELS);
    }
    let_go(&sandbox);
    await(has_ended, &pipe);
    EXPECT(paths_in(sandbox.arena, sandbox.cache).count == 0);
    expect_compiled(KERNELS, NULL);
    EXPECT(access(workshop, F_OK));
}

static void run_model(void *model) {
    pass_on(trial_run_model(model, MOST_TRIAL_ROWS));
}

static void *run_model_in_thread(void *model) {
    return attempt(run_model, model) ? model : NULL;
}

/* A thread holds the model's lock and its session's, and waits for the compiler. */
static void test_fork_in_mid_compile(void) {
    const Sandbox sandbox = sandbox_start();
    balun_program *program;
    balun_save_options saving;
    balun_model *model;
    trial_save_options(&saving, MOST_TRIAL_ROWS);
    saving.sizes = &(balun_range){"n", MOST_TRIAL_ROWS, MOST_TRIAL_ROWS};
    pass_on(balun_set_threads(2));
    pass_on(balun_program_parse(trial_text, &program));
    pass_on(balun_model_save(program, &saving, path_in(&sandbox, "model")));
    pass_on(balun_model_load(path_in(&sandbox, "model"), NULL, &model));
    run_model(model); /* Starts the pool's threads, which the child will lack. */
    balun_model_free(model);
    remove_tree(sandbox.cache);
    start_hanging(&sandbox);
    pass_on(balun_model_load(path_in(&sandbox, "model"), &(balun_load_options){.recompile = true},
                             &model));
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, run_model_in_thread, model));
    await(has_started, &sandbox);
    const pid_t child = in_child(run_model, model);
    let_go(&sandbox);
    void *failed;
    EXPECT(!pthread_join(thread, &failed) && succeeds(child) && !failed);
    balun_model_free(model);
    balun_program_free(program);
}

static void test_names_stay_out_of_sources_and_commands(void) {
    static const char text[] = "balun 1\n size zz__asm__\n input zz_main: f32[zz__asm__, 8]\n"
                               "input zz_define: i64[3]\n"
                               "zz_system = index_select(zz_main, 0, zz_define)\n"
                               "output gelu(zz_system, approximate=\"tanh\")";
    static const char *const bad[] = {"a b", "a;b", "$(id)", "a\n#include", "*/", "-o", "é", "%n"};
    const Sandbox sandbox = sandbox_start();
    set_compiler(&sandbox, "echo \"$@\" >>\"$root/log\"; tee -a \"$root/log\" | build \"$@\"");
    balun_program *program;
    pass_on(balun_program_parse(text, &program));
    for (balun_device device = BALUN_CPU; device <= BALUN_CUDA; device++) {
        if (device == BALUN_CUDA)
            use_gpu(A100, "");
        balun_executable *executable;
        pass_on(balun_compile(program,
                              &(balun_options){device, 0, &(balun_binding){"zz__asm__", 5}, 1},
                              &executable));
        balun_executable_free(executable);
    }
    balun_program_free(program);
    Paths files = paths_in(sandbox.arena, sandbox.cache); /* Each entry holds its source. */
    EXPECT(files.count >= 2);
    PUSH(sandbox.arena, files, path_in(&sandbox, "log"));
    for (int i = 0; i < files.count; i++) {
        Text file = {.arena = sandbox.arena};
        EXPECT(text_add_file(&file, files.items[i]));
        EXPECT(memmem(file.chars, file.length, "typedef struct Args", 19));
        EXPECT(!memmem(file.chars, file.length, "zz_", 3));
    }
    for (int i = 0; i < 5 * COUNT_OF(bad); i++) {
        const char *name = bad[i / 5];
        pass_on(balun_program_create(&program));
        const balun_value none = balun_none(program);
        const balun_value value = i % 5 == 0   ? balun_size(program, name)
                                  : i % 5 == 1 ? balun_input(program, name, "f32", none)
                                  : i % 5 == 2 ? balun_call(program, name, NULL, 0)
                                  : i % 5 == 3 ? balun_keyword(program, name, none)
                                               : balun_string(program, name);
        EXPECT(value == BALUN_NO_VALUE && strstr(balun_error_message(), "not a valid name"));
        balun_program_free(program);
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(
        argc, argv, TEST(test_cache_that_takes_no_writes), TEST(test_damaged_entries_are_replaced),
        TEST(test_what_others_can_write_is_not_trusted),
        TEST(test_folder_swapped_in_mid_compile_is_not_used),
        TEST(test_loaded_kernels_outlast_their_files),
        TEST(test_trimming_clears_old_drafts_and_nothing_foreign),
        TEST(test_eight_processes_share_a_cache), TEST(test_compilers_that_fail_leave_no_entry),
        TEST(test_compiler_that_hangs_is_stopped), TEST(test_interrupt_ends_the_compilers),
        TEST(test_interrupt_ends_planning), TEST(test_kills_leave_nothing_that_lasts),
        TEST(test_hosts_have_workshops_of_their_own),
        TEST(test_kernels_load_after_the_main_thread_has_ended), TEST(test_fork_in_mid_compile),
        TEST(test_names_stay_out_of_sources_and_commands));
}
