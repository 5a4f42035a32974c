/* A CUDA template compiles only behind a generated header. This writes, into the folder that it is
 * given, one file for each variant that holds such a header and includes the template, so that
 * clang-tidy can check the template where it stands. */
#include "cuda_programs.h"

#include "base/integers.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A key is the prelude's name and the template's, a line each, then the constants and the hooks. */
static void write_unit(Arena *arena, const char *path, const char *key) {
    static const char end_of_constants[] = "} Args;\n";
    const char *body = strchr(key, '\n') + 1, *constants = strchr(body, '\n') + 1;
    const char *hooks = strstr(constants, end_of_constants);
    REQUIRE(hooks);
    hooks += strlen(end_of_constants);
    const char *unit = formatted(
        arena, "/* NOLINTBEGIN */\n%.*s#include \"%.*s\"\n%s#include \"%.*s\"\n/* NOLINTEND */\n",
        (int)(hooks - constants), constants, (int)(body - 1 - key), key, hooks,
        (int)(constants - 1 - body), body);
    FILE *file = fopen(path, "w");
    const bool written = file && fputs(unit, file) >= 0;
    if (!file || fclose(file) || !written)
        fail(BALUN_INVALID, "cannot write %s", path);
}

static void write_units(void *folder) {
    static Arena arena;
    for (const CudaProgram *program = cuda_programs; program->name; program++) {
        const Schedule schedule = schedule_program(&arena, program, true);
        for (int i = 0; i < schedule.sources.count; i++) {
            const char *variant = first_launch_of(&schedule, i)->variant;
            write_unit(&arena,
                       formatted(&arena, "%s/%016" PRIx64 ".cpp", (const char *)folder,
                                 hash_bytes(HASH_SEED, variant, strlen(variant))),
                       schedule.sources.items[i].key);
        }
        arena_release(&arena);
    }
}

int main(int argc, char **argv) {
    if (argc == 2 && attempt(write_units, argv[1]) == BALUN_OK)
        return 0;
    fprintf(stderr, "%s\n", argc == 2 ? balun_error_message() : "usage: write_kernel_units FOLDER");
    return 1;
}
