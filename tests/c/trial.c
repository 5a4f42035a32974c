#include "trial.h"

#include <fcntl.h>
#include <ftw.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct Variable {
    const char *name, *value;
} Variable;

static void restore_variable(void *context) {
    const Variable *before = context;
    if (before->value)
        setenv(before->name, before->value, true);
    else
        unsetenv(before->name);
}

void set_variable(Arena *arena, const char *name, const char *value) {
    const Variable before = {name, getenv(name) ? formatted(arena, "%s", getenv(name)) : NULL};
    arena_defer(arena, restore_variable, arena_copy(arena, &before, sizeof before));
    setenv(name, value, true);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void remove_tree(const char *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void remove_root(void *path) {
    remove_tree(path);
}

const char *path_in(const Sandbox *sandbox, const char *name) {
    return formatted(sandbox->arena, "%s/%s", sandbox->root, name);
}

void write_file(const char *path, Bytes contents) {
    const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0700);
    EXPECT(file >= 0 && file_write(file, contents) && !close(file));
}

Paths paths_in(Arena *arena, const char *folder) {
    Paths paths = {0};
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            PUSH(arena, paths, formatted(arena, "%s/%s", folder, entry->d_name));
    if (listing)
        closedir(listing);
    return paths;
}

/* What `build` remembers serves all of a program's sandboxes. */
static char memo[] = P_tmpdir "/balun-test-memo-XXXXXX";
static const char *real_compiler;

static void forget(void) {
    remove_tree(memo);
}

void set_compiler(const Sandbox *sandbox, const char *commands) {
    const char *script =
        formatted(sandbox->arena,
                  "#!/bin/sh\n"
                  "[ \"$1\" = --version ] && exit\n"
                  "root=${0%%/*}\n"
                  "for word; do [ \"$last\" = -o ] && out=$word; last=$word; done\n"
                  "build() {\n"
                  "  known=%s/$(tee \"$out.c\" | cksum)\n"
                  "  [ -e \"$known\" ] && cp \"$known\" \"$out\" && return\n"
                  "  %s \"$@\" <\"$out.c\" && cp \"$out\" \"$known.$$\" &&\n"
                  "    mv \"$known.$$\" \"$known\"\n"
                  "}\n"
                  "%s\n",
                  memo, real_compiler, commands);
    write_file(sandbox->compiler, (Bytes){script, strlen(script)});
}

Sandbox sandbox_start(void) {
    if (!real_compiler) {
        real_compiler = getenv("CC") && *getenv("CC") ? getenv("CC") : "cc";
        EXPECT(mkdtemp(memo) && !atexit(forget));
    }
    Arena *arena = case_start("sandbox")->arena;
    char *root = (char *)formatted(arena, P_tmpdir "/balun's \"Größe\" $(false); 試 XXXXXX");
    EXPECT(mkdtemp(root));
    arena_defer(arena, remove_root, root);
    const Sandbox sandbox = {arena, root, formatted(arena, "%s/cache/kernels-%u", root, geteuid()),
                             formatted(arena, "%s/temporary", root),
                             formatted(arena, "%s/my cc", root)};
    EXPECT(!mkdir(sandbox.temporary, 0700));
    set_variable(arena, "BALUN_CACHE_DIR", path_in(&sandbox, "cache"));
    set_variable(arena, "TMPDIR", sandbox.temporary);
    set_variable(arena, "CC", sandbox.compiler);
    set_compiler(&sandbox, "build \"$@\"");
    return sandbox;
}

const char trial_text[] = "balun 1\n size n\n input x: f32[n, 4]\n input w: f32[4]\n"
                          "output add(x, cumsum(w, 0))";
static const float weight[TRIAL_WIDTH] = {1, 2, 3, 4}, sums[TRIAL_WIDTH] = {1, 3, 6, 10};
const balun_weight trial_weight = {"w", weight, sizeof weight};

static float x[MOST_TRIAL_ROWS * TRIAL_WIDTH], y[MOST_TRIAL_ROWS * TRIAL_WIDTH];

void trial_save_options(balun_save_options *options, int64_t most_rows) {
    static const int threads = 2;
    static balun_range range;
    range = (balun_range){"n", 2, most_rows};
    *options = (balun_save_options){&trial_weight, 1, &range, 1, .threads = &threads, 1};
}

static void fill(int64_t rows) {
    for (int64_t i = 0; i < rows * TRIAL_WIDTH; i++)
        x[i] = (float)i, y[i] = -1;
}

static balun_status checked(balun_status status, int64_t rows) {
    for (int64_t i = 0; !status && i < rows * TRIAL_WIDTH; i++)
        EXPECT(y[i] == x[i] + sums[i % TRIAL_WIDTH]);
    return status;
}

balun_status trial_run(const balun_executable *executable, int64_t rows) {
    static char workspace[4096];
    fill(rows);
    const balun_buffers buffers = {
        (void *[]){x, (void *)weight}, (void *[]){y}, 2, 1, workspace, sizeof workspace};
    return checked(balun_run(executable, &buffers), rows);
}

balun_status trial_run_model(balun_model *model, int64_t rows) {
    fill(rows);
    const balun_tensor input = {x, sizeof x, "f32", 2, {rows, TRIAL_WIDTH}};
    return checked(balun_model_run(model, &input, 1, &(balun_tensor){y, sizeof y}, 1, NULL), rows);
}

balun_status trial_whole(const char **report) {
    static char copy[4096];
    const balun_options options = {.sizes = &(balun_binding){"n", 3}, .size_count = 1};
    balun_program *program;
    balun_executable *executable = NULL;
    balun_status status = balun_program_parse(trial_text, &program);
    status = status ? status : balun_compile(program, &options, &executable);
    status = status ? status : trial_run(executable, 3);
    snprintf(copy, sizeof copy, "%s", executable ? balun_describe(executable)->report : "");
    *report = copy;
    balun_executable_free(executable);
    balun_program_free(program);
    return status;
}

Census take_census(void) {
    const struct mallinfo2 heap = mallinfo2();
    Arena arena = {0};
    Census census = {paths_in(&arena, "/proc/self/fd").count,
                     paths_in(&arena, "/proc/self/task").count,
                     .heap_bytes = (int64_t)(heap.uordblks + heap.hblkhd)};
    arena_release(&arena);
    FILE *maps = fopen("/proc/self/maps", "re");
    for (char line[4096]; fgets(line, sizeof line, maps);) {
        census.mappings += strchr(line, '/') != NULL;
        census.kernels += strstr(line, "memfd:balun-") && strstr(line, " r-xp ");
    }
    fclose(maps);
    return census;
}
