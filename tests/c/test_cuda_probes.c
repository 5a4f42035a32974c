/* The facts that the simulator assumes of the hardware, one test each: see kernels/probes.cu. */
#include "handwritten.h"

int main(int argc, char **argv) {
    Test tests[64];
    int count = 0;
    for (; probes[count].name && count < COUNT_OF(tests); count++)
        tests[count] = (Test){probes[count].name, .with = check_handwritten, &probes[count]};
    return run_tests(argc, argv, tests, count);
}
