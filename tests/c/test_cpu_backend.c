/* The CPU back end's own promises: its errors, its cache key, and which bits it gives. */
#include "builders.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const Device cpu = {.backend = cpu_backend};

static void compile_a_map(void *unused) {
    (void)unused;
    Case *c = case_start("a small map");
    add_output(c, ir_unary(c->graph, OP_NEG, random_input(c, F32, SHAPE(5))));
    check_on_device(c, &cpu, "map");
}

static balun_status compile_with(const char *variable, const char *value) {
    Arena arena = {0};
    const char *before = getenv(variable) ? formatted(&arena, "%s", getenv(variable)) : "";
    setenv(variable, value, true);
    const balun_status status = attempt(compile_a_map, NULL);
    setenv(variable, before, true);
    arena_release(&arena);
    return status;
}

/* The compiler in use, which may be a cross compiler, with more words. */
static const char *compiler_with(const char *words) {
    static char command[1024];
    const char *chosen = getenv("CC");
    snprintf(command, sizeof command, " %s  %s ", chosen && *chosen ? chosen : "cc", words);
    return command;
}

static bool message_has(const char *words) {
    return strstr(balun_error_message(), words);
}

static void test_compiler_errors_name_the_remedy(void) {
    EXPECT(compile_with("CC", "no-such-compiler") == BALUN_TOOLCHAIN);
    EXPECT(message_has("'no-such-compiler'") && message_has("install GCC"));
    EXPECT(compile_with("CC", compiler_with("-include no-such-header.h")) == BALUN_TOOLCHAIN);
    EXPECT(message_has("no-such-header.h") && message_has("install GCC"));
}

static void test_compiler_setting_is_words_and_no_script(void) {
    EXPECT(compile_with("CC", compiler_with("-DUNUSED=(a;b)")) == BALUN_OK);
}

static void test_unknown_target_is_refused(void) {
    EXPECT(compile_with("BALUN_CPU_TARGET", "native") == BALUN_INVALID);
    EXPECT(message_has("BALUN_CPU_TARGET is 'native'"));
}

static void test_cache_key_names_the_instruction_set(void) {
    Arena *arena = case_start("toolchain")->arena;
    Backend *backend = cpu_backend(arena);
    const char *toolchain = backend->open_toolchain(backend, arena);
    EXPECT(strstr(toolchain, "-march=x86-64") || strstr(toolchain, "-march=armv8"));
}

static void test_products_are_rounded_before_they_are_added(void) {
    Case *c = case_start("a * a - 1");
    Node *a = random_input(c, F32, SHAPE(40));
    fill_uniform(c, a, 1 + 0x1p-13, 1 + 0x1p-13);
    add_output(c, build_with_number(c->graph, OP_ADD, ir_binary(c->graph, OP_MUL, a, a), -1));
    const Outcome outcome = outcome_on_device(c, &cpu, compile_for_device(c, &cpu));
    EXPECT(tensor_element(&outcome.tensors[0], 0) == 0x1p-12);
}

static void test_scans_carry_in_double(void) {
    for (int axis = 0; axis < 2; axis++) {
        Case *c = case_start("small terms beside a large one, along %d", axis);
        Node *x = random_input(c, F32, SHAPE(40, 40));
        set_element(c, x, 0, 1e9);
        set_element(c, x, axis ? 5 : 5 * 40, -1e9);
        add_output(c, ir_scan(c->graph, REDUCE_SUM, x, axis));
        check_on_device(c, &cpu, axis ? "along rows" : "down columns");
    }
}

static void test_small_work_wakes_no_thread(void) {
    Case *c = case_start("small map");
    add_output(c, ir_unary(c->graph, OP_EXP, random_input(c, F32, SHAPE(1000))));
    EXPECT(compile_for_device(c, &cpu)->steps[0].launch.geometry[0] == 1);
}

static void test_threads_do_not_change_the_bits(void) {
    threads_set_count(5);
    Case *c = case_start("split kernels");
    Graph *graph = c->graph;
    Node *x = random_input(c, F32, SHAPE(20000, 30));
    add_output(c, build_reduce(graph, REDUCE_SUM, x, AXES(0, 1)));
    add_output(c, build_reduce(graph, REDUCE_SUM, x, AXES(0)));
    add_output(c, ir_scan(graph, REDUCE_SUM, ir_reshape(graph, x, SHAPE(600000)), 0));
    add_output(c, build_matmul(graph, random_input(c, F32, SHAPE(100, 700)),
                               random_input(c, F32, SHAPE(700, 200)), false));
    add_output(c, ir_result(graph, build_loop(c, CELL_GRU, SHAPE(4, 1, 300), false), 0));
    const Executable *executable = compile_for_device(c, &cpu);
    const Outcome first = outcome_on_device(c, &cpu, executable);
    for (int threads = 1; threads <= 7; threads += 2) {
        threads_set_count(threads);
        const Outcome again = outcome_on_device(c, &cpu, executable);
        for (int i = 0; i < executable->output_count; i++)
            EXPECT(!memcmp(again.tensors[i].block, first.tensors[i].block,
                           first.tensors[i].block_bytes));
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(
        argc, argv, TEST(test_compiler_errors_name_the_remedy),
        TEST(test_compiler_setting_is_words_and_no_script), TEST(test_unknown_target_is_refused),
        TEST(test_cache_key_names_the_instruction_set),
        TEST(test_products_are_rounded_before_they_are_added), TEST(test_scans_carry_in_double),
        TEST(test_small_work_wakes_no_thread), TEST(test_threads_do_not_change_the_bits));
}
