/* The simulator catches the faults planted in kernels/faults.cu, and passes the kernels without. */
#include "handwritten.h"

#include <string.h>

typedef struct Fault {
    const char *name, *message;
} Fault;

static const Fault faults[] = {
    {"missing_barrier", "has 0xffffffff"},
    {"early_overwrite", "has 0x1, not 0"},
    {"skipped_barrier", "deadlock with seed"},
    {"divergent_warp", "a warp diverges"},
    {"endless_peeking", "is at a loop of peeks"},
    {"misaligned_load", "a load is misaligned"},
    {"misaligned_vector", "is misaligned, at line"},
    {"load_past_the_end", "outside the device's memory"},
    {"index_past_the_end", "index 128 is outside its array"},
    {"shared_overflow", "45056 bytes from the start of shared memory"},
    {"missing_mbarrier_wait", "has 0xffffffff"},
    {"missing_wgmma_wait", "has 0xffffffff"},
    {"missing_wgmma_fence", "no wgmma_fence"},
    {"missing_async_fence", "since fence_for_async_readers"},
    {"reused_registers", "an operand of a wgmma in flight was written"},
    {"reused_shared_memory", "since fence_for_async_readers"},
};

static void check_fault(void *context) {
    const Fault *fault = context;
    if (gpu_is_real())
        skip_test("these faults would hang or stop a real GPU");
    Handwritten kernel = {"faults.cu", fault->name, HOPPER, 1, 128, .faulty = true};
    EXPECT(attempt(check_handwritten, &kernel) != BALUN_OK);
    if (!strstr(balun_error_message(), fault->message))
        fail(BALUN_INTERNAL, "expected \"%s\" in: %s", fault->message, balun_error_message());
    kernel.faulty = false;
    check_handwritten(&kernel);
}

int main(int argc, char **argv) {
    Test tests[COUNT_OF(faults)];
    for (int i = 0; i < COUNT_OF(faults); i++)
        tests[i] = (Test){faults[i].name, .with = check_fault, &faults[i]};
    return run_tests(argc, argv, tests, COUNT_OF(tests));
}
