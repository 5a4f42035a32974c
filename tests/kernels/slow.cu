/* Kernels that ptxas should complain of. They are compiled, never run. */

INLINE void too_many_registers(const Thread &thread) {
    u32 words[200];
    UNROLL
    for (int i = 0; i < 200; i++)
        words[i] = thread.memory[i * THREADS + thread.index];
    sync_block();
    UNROLL
    for (int i = 0; i < 200; i++)
        thread.memory[i * THREADS + thread.index] = words[199 - i];
}

INLINE void indexed_array(const Thread &thread) {
    u32 counts[64] = {};
    NO_UNROLL
    for (int i = 0; i < 100; i++)
        counts[thread.memory[i] % 64]++;
    CHECK(counts[thread.lane], 0);
}

INLINE void accumulator_read_in_flight(const Thread &thread) {
    const u32 a[4] = {thread.memory[0], thread.memory[1], thread.memory[2], thread.memory[3]};
    const u64 b = matrix_descriptor(shared_memory(), 2048);
    float d[48] = {};
    wgmma_fence();
    wgmma_tf32(d, a, b, true);
    d[0] *= 3;
    wgmma_tf32(d, a, b, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(d);
    CHECK_FLOAT(d[0], 0);
}
