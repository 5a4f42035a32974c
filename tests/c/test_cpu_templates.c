/* The shared cases on the CPU. BALUN_CPU_TARGET picks the instruction set. */
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "template_cases.h"

static const Device cpu = {cpu_backend};

static void test_operations(void) {
    check_operations(&cpu);
}

static void test_maps(void) {
    check_maps(&cpu);
    EXPECT_VARIANTS("map", "map, in tiles", "map, in squares");
}

static void test_gathers(void) {
    check_gathers(&cpu);
    EXPECT_VARIANTS("map");
}

static void test_alarms(void) {
    check_alarms(&cpu, BALUN_OUT_OF_RANGE);
}

static void test_reductions(void) {
    check_reductions(&cpu);
    EXPECT_VARIANTS("reduce, along rows", "reduce, along rows, split", "reduce, down columns",
                    "reduce, down columns, split", "pool, along rows", "pool, along channels");
}

static void test_passes(void) {
    check_passes(&cpu);
    EXPECT_VARIANTS("passes, along rows", "passes, down columns");
}

static void test_scans(void) {
    check_scans(&cpu);
    EXPECT_VARIANTS("scan, along rows", "scan, along rows, split", "scan, down columns");
}

static void test_products(void) {
    check_products(&cpu);
    EXPECT_VARIANTS("contract, packed", "contract, packed, turned", "contract, thin, dot products",
                    "contract, thin, by rows", "reduce, down columns");
}

static void test_convolutions(void) {
    check_convolutions(&cpu);
    EXPECT_VARIANTS("contract, Winograd along rows", "contract, Winograd along channels",
                    "contract, direct along rows", "contract, direct along channels",
                    "contract, depthwise along channels");
}

static void test_loops(void) {
    check_loops(&cpu);
    EXPECT_VARIANTS("loop, by rows", "loop, by columns");
}

static void test_large_outputs(void) {
    check_large_outputs(&cpu);
    EXPECT_VARIANTS("map, streaming", "scan, along rows, streaming", "contract, packed, streaming");
}

int main(int argc, char **argv) {
    threads_set_count(3); /* So that work seldom divides evenly, on any machine. */
    return RUN_TESTS(argc, argv, TEST(test_operations), TEST(test_maps), TEST(test_gathers),
                     TEST(test_alarms), TEST(test_reductions), TEST(test_passes), TEST(test_scans),
                     TEST(test_products), TEST(test_convolutions), TEST(test_loops),
                     TEST(test_large_outputs));
}
