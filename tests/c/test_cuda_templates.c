/* The cases that all back ends share, on CUDA. A tier gets those in which it differs. */
#include "gpu.h"
#include "template_cases.h"

static void test_operations(void) {
    check_operations(use_gpu(HOPPER, ""));
}

static void test_maps(void) {
    check_maps(use_gpu(RTX_3090, ""));
    EXPECT_VARIANTS("map");
}

static void test_gathers(void) {
    check_gathers(use_gpu(HOPPER, ""));
    EXPECT_VARIANTS("map");
}

static void test_alarms(void) {
    if (gpu_is_real())
        skip_test("a failed assertion would stop the tests after it");
    check_alarms(use_gpu(HOPPER, ""), BALUN_DEVICE);
}

static void test_reductions(void) {
    check_reductions(use_gpu(HOPPER, ""));
    EXPECT_VARIANTS("reduce along rows", "reduce across columns",
                    "reduce, gathering partial results");
}

static void test_passes(void) {
    check_passes(use_gpu(A100, ""));
    EXPECT_VARIANTS("passes along rows, in registers", "passes along rows, in shared memory",
                    "passes across columns, in registers",
                    "passes across columns, in shared memory");
}

static void test_scans(void) {
    check_scans(use_gpu(A100, ""));
    EXPECT_VARIANTS("scan along rows", "scan along rows, looking back", "scan across columns");
}

static void test_products(void) {
    check_products(use_gpu(RTX_3090, ""));
    EXPECT_VARIANTS("contract, bf16x6 on mma.sync", "contract, TF32 on mma.sync",
                    "contract, gathering partial sums", "contract, short k on mma.sync",
                    "reduce along rows", "reduce across columns");
}

static void test_convolutions(void) {
    check_convolutions(use_gpu(A100, ""));
    EXPECT_VARIANTS("contract, bf16x6 on mma.sync");
}

static void test_false_windows(void) {
    check_false_windows(use_gpu(A100, ""));
}

static void test_loops_on_ampere(void) {
    check_loops(use_gpu(RTX_3090, ""));
    EXPECT_VARIANTS("loop, on one block");
}

static void test_loops_on_hopper(void) {
    check_loops(use_gpu(HOPPER, ""));
    EXPECT_VARIANTS("loop, on one block", "loop, on a cluster");
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_operations), TEST(test_maps), TEST(test_gathers),
                     TEST(test_alarms), TEST(test_reductions), TEST(test_passes), TEST(test_scans),
                     TEST(test_products), TEST(test_convolutions), TEST(test_false_windows),
                     TEST(test_loops_on_ampere), TEST(test_loops_on_hopper));
}
