/* Compiles every variant with the real NVRTC, which needs no GPU, and reads what ptxas says. Set
 * BALUN_TEST_VERBOSE to see it too. */
#include "cuda/nvrtc.h"
#include "cuda_programs.h"
#include "handwritten.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NEWEST_DRIVER = 13000 };

typedef struct Opening {
    Arena *arena;
    bool hopper;
    const Nvrtc *nvrtc;
} Opening;

static void open_nvrtc(void *context) {
    Opening *opening = context;
    opening->nvrtc =
        nvrtc_open(opening->arena, NEWEST_DRIVER, opening->hopper ? "sm_90a" : "sm_80");
}

static const char *compile(Arena *arena, bool hopper, const Launch *launch) {
    Opening opening = {arena, hopper};
    const balun_status status = attempt(open_nvrtc, &opening);
    if (status && !getenv("BALUN_TEST_NEEDS_NVRTC"))
        skip_test(balun_error_message());
    pass_on(status);
    const char *log = nvrtc_compile(opening.nvrtc, arena, source_text(arena, launch->source)).log;
    if (getenv("BALUN_TEST_VERBOSE"))
        printf("%s\n%s", launch->variant, log);
    return log;
}

/* The number just before `words`. */
static long figure(const char *log, const char *words) {
    const char *at = strstr(log, words);
    if (!at)
        fail(BALUN_INTERNAL, "ptxas does not report%s: %s", words, log);
    while (at > log && at[-1] != ' ')
        at--;
    return strtol(at, NULL, 10);
}

/* What in the log would make a kernel slow, or NULL. */
static const char *complaint(const char *log) {
    if (figure(log, " bytes spill stores") > 0)
        return "spills registers";
    if (figure(log, " bytes stack frame") > 0)
        return "keeps an array in local memory";
    if (strstr(log, "serialized") || strstr(log, "injected"))
        return "has its wgmmas serialised";
    return strstr(log, "setmaxnreg") ? "has setmaxnreg ignored" : NULL;
}

static void check_tier(const CudaProgram *program, bool hopper) {
    Arena *arena = case_start("%s for %s", program->name, hopper ? "sm_90a" : "sm_80")->arena;
    const char *variant = hopper ? program->on_hopper : program->on_ampere;
    const Schedule schedule = schedule_program(arena, program, hopper);
    bool used = false;
    for (int i = 0; i < schedule.sources.count; i++) {
        const Launch *launch = first_launch_of(&schedule, i);
        used |= strstr(launch->variant, variant) != NULL;
        const char *log = compile(arena, hopper, launch);
        const char *found = complaint(log);
        if (found)
            fail(BALUN_INTERNAL, "\"%s\" %s:\n%s", launch->variant, found, log);
    }
    if (!used)
        fail(BALUN_INTERNAL, "no launch is \"%s\"", variant);
}

static void check_program(void *program) {
    check_tier(program, true);
    check_tier(program, false);
}

static void test_probes_compile(void) {
    for (const Handwritten *probe = probes; probe->name; probe++) {
        Arena *arena = case_start("%s", probe->name)->arena;
        const Launch launch = handwritten_launch(arena, probe);
        EXPECT(!strstr(compile(arena, probe->model == HOPPER, &launch), "setmaxnreg"));
    }
}

static void test_slow_kernels_are_noticed(void) {
    static const char *const kernels[][2] = {
        {"too_many_registers", "spills"},
        {"indexed_array", "local memory"},
        {"accumulator_read_in_flight", "serialised"},
    };
    for (int i = 0; i < COUNT_OF(kernels); i++) {
        Arena *arena = case_start("%s", kernels[i][0])->arena;
        const Launch launch =
            handwritten_launch(arena, &(Handwritten){"slow.cu", kernels[i][0], HOPPER, 1, 512});
        const char *found = complaint(compile(arena, true, &launch));
        EXPECT(found && strstr(found, kernels[i][1]));
    }
}

int main(int argc, char **argv) {
    Test tests[64] = {TEST(test_probes_compile), TEST(test_slow_kernels_are_noticed)};
    int count = 2;
    for (const CudaProgram *program = cuda_programs; program->name; program++)
        tests[count++] = (Test){program->name, .with = check_program, program};
    return run_tests(argc, argv, tests, count);
}
