/* Opens each file of test kernels. A kernel is a function of one Thread, named by TEST_KERNEL, that
 * checks its own results. tests/c/handwritten.c runs it. */

struct Thread {
    u32 *const memory; /* MEMORY_WORDS words, each holding its own position. */
    u32 *const report; /* Checks made; then the line, value and expectation of the first to fail. */
    const int index = thread_index(), lane = index % WARP, g = lane / 4, t = lane % 4;

    INLINE void check(int line, u32 got, u32 wanted) const {
        report[0]++;
        if (got != wanted && !report[1]) {
            report[1] = line;
            report[2] = got;
            report[3] = wanted;
        }
    }

    /* Hides a constant from the compiler, so that the hardware does the work. */
    INLINE float opaque(u32 bits) const { return float_from_bits(bits + memory[0]); }
};

#define CHECK(got, wanted) thread.check(__LINE__, got, wanted)
#define CHECK_FLOAT(got, wanted) CHECK(bits_of_float(got), bits_of_float(wanted))

INLINE void TEST_KERNEL(const Thread &thread);

KERNEL(1) {
    const Args *args = &arguments;
    TEST_KERNEL({(u32 *)MEMORY, (u32 *)REPORTS + 4 * (block_index() * THREADS + thread_index())});
}
