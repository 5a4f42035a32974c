/* Kernels that are right unless FAULTY, when the simulator must notice. */

INLINE void missing_barrier(const Thread &thread) {
    u32(&words)[THREADS] = shared_as<u32[THREADS]>();
    words[thread.index] = thread.index;
    if (!FAULTY)
        sync_block();
    CHECK(words[thread.index ^ WARP], thread.index ^ WARP);
}

INLINE void early_overwrite(const Thread &thread) {
    u32(&words)[THREADS] = shared_as<u32[THREADS]>();
    for (int turn = 0; turn < 2; turn++) {
        words[thread.index] = turn;
        sync_block();
        CHECK(words[thread.index ^ WARP], turn);
        if (!FAULTY)
            sync_block();
    }
}

INLINE void skipped_barrier(const Thread &thread) {
    if (!FAULTY || thread.index >= WARP)
        sync_block();
    CHECK(thread.memory[1], 1);
}

INLINE void divergent_warp(const Thread &thread) {
    if (FAULTY && thread.lane == 7)
        sync_warp();
    CHECK(shuffle_word(thread.lane, 3), 3);
}

INLINE void endless_peeking(const Thread &thread) {
    u64 *word = (u64 *)thread.memory;
    if (thread.index == WARP)
        post(word + FAULTY, 7);
    while (peek(word) != 7)
        continue;
    CHECK(thread.memory[0], 7);
}

INLINE void misaligned_load(const Thread &thread) {
    u32 words[4] = {};
    load_words_if(true, thread.memory + (FAULTY ? 2 : 4), words);
    CHECK(words[1] - words[0], 1);
}

INLINE void misaligned_vector(const Thread &thread) {
    const auto *vector = (const Vector<u32, 4> *)(thread.memory + (FAULTY ? 2 : 4));
    CHECK(vector->word[1] - vector->word[0], 1);
}

INLINE void load_past_the_end(const Thread &thread) {
    u32 word[1] = {};
    load_words_if(true, thread.memory + MEMORY_WORDS - 1 + FAULTY, word);
    CHECK(word[0] != 0, true);
}

INLINE void index_past_the_end(const Thread &thread) {
    u32(&rows)[2][THREADS] = shared_as<u32[2][THREADS]>();
    rows[0][thread.index + FAULTY] = 1;
    CHECK(rows[0][thread.index + FAULTY], 1);
}

INLINE void shared_overflow(const Thread &thread) {
    u32 *word = (u32 *)shared_memory() + SHARED_BYTES / 4 - THREADS + thread.index + FAULTY;
    *word = 1;
    sync_block();
    CHECK(*word, 1);
}

INLINE void missing_mbarrier_wait(const Thread &thread) {
    struct Shared {
        u32 words[THREADS];
        u64 barrier;
    } &shared = shared_as<Shared>();
    if (thread.index == 0) {
        mbarrier_init(&shared.barrier, 1);
        mbarrier_arrive_expecting(&shared.barrier, sizeof shared.words);
        bulk_load(shared.words, thread.memory, sizeof shared.words, &shared.barrier);
    }
    sync_block();
    mbarrier_wait(&shared.barrier, FAULTY);
    CHECK(shared.words[thread.index], thread.index);
    sync_block();
    mbarrier_wait(&shared.barrier, 0);
}

enum Mistake { NO_WAIT, NO_FENCE, NO_ASYNC_FENCE, REUSED_REGISTERS, REUSED_SHARED };

INLINE void multiply_ones(const Thread &thread, Mistake mistake) {
    const auto makes = [&](Mistake which) { return FAULTY && mistake == which; };
    u32(&b)[2 * 96 * 4] = shared_as<u32[2 * 96 * 4]>();
    const u32 one = bits_of_float(1);
    for (int i = thread.index; i < 2 * 96 * 4; i += THREADS)
        b[i] = one;
    if (!makes(NO_ASYNC_FENCE))
        fence_for_async_readers();
    sync_block();

    u32 a[4] = {one, one, one, one};
    float d[48] = {};
    if (!makes(NO_FENCE))
        wgmma_fence();
    wgmma_tf32(d, a, matrix_descriptor(b, sizeof b / 2), true);
    wgmma_commit();
    sync_block();
    if (makes(REUSED_REGISTERS))
        a[2] = 0;
    if (makes(REUSED_SHARED))
        b[thread.index] = 0;
    if (makes(NO_WAIT))
        wgmma_wait<1>();
    else
        wgmma_wait<0>();
    CHECK_FLOAT(d[5], 8);
    wgmma_wait<0>();
}

INLINE void missing_wgmma_wait(const Thread &thread) {
    multiply_ones(thread, NO_WAIT);
}
INLINE void missing_wgmma_fence(const Thread &thread) {
    multiply_ones(thread, NO_FENCE);
}
INLINE void missing_async_fence(const Thread &thread) {
    multiply_ones(thread, NO_ASYNC_FENCE);
}
INLINE void reused_registers(const Thread &thread) {
    multiply_ones(thread, REUSED_REGISTERS);
}
INLINE void reused_shared_memory(const Thread &thread) {
    multiply_ones(thread, REUSED_SHARED);
}
