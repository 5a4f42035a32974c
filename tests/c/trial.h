/* For tests of faults and growth: a sandbox of folders, a small program, and a census. */
#ifndef BALUN_TESTS_TRIAL_H
#define BALUN_TESTS_TRIAL_H

#include "harness.h"

/* Its folders' names hold blanks, quotes and letters outside ASCII. */
typedef struct Sandbox {
    Arena *arena;
    const char *root;
    const char *cache;     /* Where the entries are. It does not exist yet. */
    const char *temporary; /* TMPDIR. */
    const char *compiler;  /* CC: see set_compiler. */
} Sandbox;

/* Starts a case, and points the environment at the sandbox until that is released. */
Sandbox sandbox_start(void);

void set_variable(Arena *arena, const char *name, const char *value); /* Until its release. */

/* Makes the compiler a script that answers --version, and otherwise runs these commands. They find
 * the library's path in $out and the sandbox's in $root. `build` stands for the real compiler, and
 * remembers what it has built. */
void set_compiler(const Sandbox *sandbox, const char *commands);

const char *path_in(const Sandbox *sandbox, const char *name);
void write_file(const char *path, Bytes contents);
void remove_tree(const char *path);

/* The paths of what a folder holds. */
typedef LIST(const char *) Paths;
Paths paths_in(Arena *arena, const char *folder);

/* y = x + cumsum(w, 0), for x: f32[n, 4]. It has two kernels, and with frozen weights runs one. */
enum { TRIAL_WIDTH = 4, MOST_TRIAL_ROWS = 1 << 17 };
extern const char trial_text[];
extern const balun_weight trial_weight;
void trial_save_options(balun_save_options *options, int64_t most_rows);

/* These fail if a run succeeds with a wrong answer. */
balun_status trial_run(const balun_executable *executable, int64_t rows);
balun_status trial_run_model(balun_model *model, int64_t rows);

/* Parses, compiles, runs and frees. Sets `report`, which lasts until the next call. */
balun_status trial_whole(const char **report);

/* What the process holds. */
typedef struct Census {
    int descriptors, threads, mappings, kernels;
    int64_t heap_bytes;
} Census;

Census take_census(void);

#endif
