/* One probe for each fact that the simulator assumes of the hardware. The answers are written out
 * here, apart from both, and the same probes run on both. */

INLINE void shuffles(const Thread &thread) {
    CHECK(shuffle_word(thread.index, thread.lane ^ 5), thread.index ^ 5);
    /* Lane numbers wrap around. */
    const int first = thread.index - thread.lane;
    CHECK(shuffle_word(thread.index, thread.lane - 3), first + (thread.lane + 29) % WARP);
    CHECK(shuffle_word(thread.index, thread.lane + 7), first + (thread.lane + 7) % WARP);
}

template <int COUNT> INLINE void predicated_words(const Thread &thread) {
    const bool live = thread.lane % 3 == 0;
    const int from = 4 * thread.index, to = 4 * THREADS * COUNT + from;
    u32 words[COUNT];
    for (int i = 0; i < COUNT; i++)
        words[i] = 12345;
    load_words_if(live, live ? thread.memory + from : nullptr, words);
    store_words_if(thread.lane % 2, thread.memory + to, words);
    for (int i = 0; i < 4; i++)
        CHECK(thread.memory[to + i], i >= COUNT || thread.lane % 2 == 0 ? to + i
                                     : live                             ? from + i
                                                                        : 12345);
}

INLINE void predicated_accesses(const Thread &thread) {
    predicated_words<1>(thread);
    predicated_words<2>(thread);
    predicated_words<4>(thread);
}

INLINE bool is_nan(u32 bits) {
    return (bits & 0x7fffffff) > 0x7f800000;
}

INLINE void conversions(const Thread &thread) {
    CHECK(tf32_bits(thread.opaque(0x3f800fff)), 0x3f800000);
    CHECK(tf32_bits(thread.opaque(0x3f801000)), 0x3f800000);
    CHECK(tf32_bits(thread.opaque(0xbf803000)), 0xbf804000);
    CHECK(tf32_bits(thread.opaque(0x00003000)), 0x00004000);
    CHECK(tf32_bits(thread.opaque(0xff800000)), 0xff800000);
    CHECK(tf32_bits(thread.opaque(0x7f7fffff)), 0x7f800000);
    CHECK(is_nan(tf32_bits(thread.opaque(0xffffffff))), true);

    CHECK(bf16_pair(thread.opaque(0x3f808000), thread.opaque(0x40018000)), 0x40023f80);
    CHECK(bf16_pair(thread.opaque(0x00018000), thread.opaque(0xff7fffff)), 0xff800002);
    CHECK(is_nan(bf16_pair(0, thread.opaque(0x7f800001))), true);

    CHECK(f16_pair(thread.opaque(0x3f801000), thread.opaque(0xc0003000)), 0xc0023c00);
    CHECK(f16_pair(thread.opaque(0x33800000), thread.opaque(0xff800000)), 0xfc000001);
    CHECK(f16_from_float(thread.opaque(0x3f801000)), 0x3c00);
    CHECK(f16_from_float(thread.opaque(0x3f803000)), 0x3c02);
    CHECK(f16_from_float(thread.opaque(0x477ff000)), 0x7c00);
    CHECK(f16_from_float(thread.opaque(0x33800000)), 0x0001);
    CHECK_FLOAT(float_from_f16(0x8001 + thread.memory[0]), -0x1p-24f);
}

INLINE bool within_ulps(float got, double wanted, int ulps) {
    return (u32)(bits_of_float(got) - bits_of_float((float)wanted) + ulps) <= 2U * ulps;
}

INLINE void approximations(const Thread &thread) {
    const float zero = thread.opaque(0), x = zero + 0.73f * (float)thread.index - 20.1f;
    CHECK(within_ulps(fast_exp2(x), exp2((double)x), 2), true);
    CHECK(within_ulps(fast_reciprocal(x), 1 / (double)x, 1), true);
    CHECK_FLOAT(fast_exp2(zero - 130), 0);
    CHECK_FLOAT(fast_exp2(zero - INFINITE), 0);
    CHECK_FLOAT(fast_reciprocal(zero + 0x1p127f), 0);
    CHECK_FLOAT(fast_reciprocal(zero + INFINITE), 0);
    CHECK_FLOAT(fast_reciprocal(thread.opaque(0x00400000)), INFINITE);
}

INLINE void extremes(const Thread &thread) {
    const float one = thread.opaque(0x3f800000), nan = thread.opaque(0x7fc00000);
    CHECK_FLOAT(larger(one, -2), 1);
    CHECK_FLOAT(smaller(one, -2), -2);
    CHECK(is_nan(bits_of_float(larger(one, nan))) && is_nan(bits_of_float(larger(nan, one))), true);
    CHECK(is_nan(bits_of_float(smaller(one, nan))) && is_nan(bits_of_float(smaller(nan, one))),
          true);
}

/* Two warps pass a count back and forth, and the third takes no part. */
INLINE void named_barriers(const Thread &thread) {
    u32(&counts)[WARP] = shared_as<u32[WARP]>();
    const int warp = thread.index / WARP;
    for (int turn = 0; warp < 2 && turn < 8; turn++) {
        if (turn % 2 == warp)
            counts[thread.lane] = turn + 1;
        named_barrier_wait(1, 2 * WARP);
        CHECK(counts[thread.lane], turn + 1);
        named_barrier_wait(2, 2 * WARP);
    }
    sync_block();
    CHECK(counts[thread.lane], 8);
}

/* There are more blocks than fit at once, and each waits for the one before it. */
INLINE void blocks_start_in_order(const Thread &thread) {
    u64 *own = (u64 *)thread.memory + block_index();
    u64 word = 0;
    if (thread.index == 0) {
        while (block_index() > 0 && !((word = peek(own - 1)) >> 63))
            continue;
        post(own, (word + 1) | 1ULL << 63);
    }
    CHECK(shuffle_word((u32)word, 0), block_index());
}

INLINE void matrix_loads(const Thread &thread) {
    u32(&rows)[WARP][4] = shared_as<u32[WARP][4]>();
    for (int word = 0; word < 4; word++)
        rows[thread.lane ^ 9][word] = 4 * thread.lane + word;
    sync_block();
    u32 words[4];
    load_matrices(words, rows[thread.lane ^ 9]);
    for (int i = 0; i < 4; i++)
        CHECK(words[i], 4 * (8 * i + thread.g) + thread.t);
}

INLINE void transposed_matrix_loads(const Thread &thread) {
    unsigned short(&rows)[WARP][8] = shared_as<unsigned short[WARP][8]>();
    for (int column = 0; column < 8; column++)
        rows[thread.lane ^ 9][column] = 8 * thread.lane + column;
    sync_block();
    u32 words[4];
    load_matrices_transposed(words, rows[thread.lane ^ 9]);
    for (int i = 0; i < 4; i++) {
        const u32 low = 8 * (8 * i + 2 * thread.t) + thread.g;
        CHECK(words[i], low | (low + 8) << 16);
    }
}

/* A dead copy writes zeros and reads nothing, and an empty batch counts like any other. */
INLINE void batches_of_copies(const Thread &thread) {
    auto &groups = shared_as<Vector<u32, 4>[3][WARP]>();
    const bool live = thread.lane % 3 != 0;
    for (int batch = 0; batch < 3; batch++) {
        groups[batch][thread.lane] = {{1, 1, 1, 1}};
        copy_async_or_zeros(live, &groups[batch][thread.lane],
                            live ? thread.memory + 4 * (batch * WARP + thread.lane) : nullptr);
        commit_copies();
    }
    for (int batch = 0; batch < 3; batch++) {
        await_batches<2>();
        for (int i = 0; i < 4; i++)
            CHECK(groups[batch][thread.lane].word[i],
                  live ? 4 * (batch * WARP + thread.lane) + i : 0);
        commit_copies();
    }
}

enum Type { TF32, BF16, F16 };

/* Small integers with no symmetry, so that products are exact and any wrong layout shows. */
INLINE int a_at(int row, int k) {
    return (row * 7 + k * k * 3 + row * k) % 23 - 11;
}
INLINE int b_at(int k, int column) {
    return (k * 5 + column * column + 2 * k * column) % 199 - 99;
}

template <Type TYPE> INLINE u32 word_of(int first, int second) {
    if (TYPE == F16)
        return f16_from_float((float)first) | (u32)f16_from_float((float)second) << 16;
    return TYPE == BF16 ? bits_of_float((float)first) >> 16 | bits_of_float((float)second)
                        : bits_of_float((float)first);
}

template <Type TYPE> INLINE u32 b_word(int word, int column) {
    return word_of<TYPE>(b_at(word << (TYPE != TF32), column), b_at(2 * word + 1, column));
}

INLINE int row_of(const Thread &thread, bool lower) {
    return thread.index / WARP * 16 + thread.g + 8 * lower;
}

template <Type TYPE> INLINE void fill_a(const Thread &thread, u32 (&a)[4]) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        const int row = row_of(thread, i % 2), word = thread.t + i / 2 * 4;
        a[i] = word_of<TYPE>(a_at(row, word << (TYPE != TF32)), a_at(row, 2 * word + 1));
    }
}

/* Of element i of an accumulator. */
template <Type TYPE> INLINE float product_at(const Thread &thread, int i) {
    int sum = 0;
    NO_UNROLL
    for (int k = 0; k < 8 << (TYPE != TF32); k++)
        sum += a_at(row_of(thread, i / 2 % 2), k) * b_at(k, i / 4 * 8 + 2 * thread.t + i % 2);
    return (float)sum;
}

template <Type TYPE> INLINE void mma_fragments(const Thread &thread) {
    u32 a[4];
    fill_a<TYPE>(thread, a);
    float d[4] = {0.5f, 1.5f, 2.5f, 3.5f};
    (TYPE == F16 ? mma_f16
     : TYPE == BF16
         ? mma_bf16
         : mma_tf32)(d, a, b_word<TYPE>(thread.t, thread.g), b_word<TYPE>(thread.t + 4, thread.g));
    for (int i = 0; i < 4; i++)
        CHECK_FLOAT(d[i], product_at<TYPE>(thread, i) + (float)i + 0.5f);
}

INLINE void mma_tf32_fragments(const Thread &thread) {
    mma_fragments<TF32>(thread);
}
INLINE void mma_bf16_fragments(const Thread &thread) {
    mma_fragments<BF16>(thread);
}

INLINE void mma_f16_fragments(const Thread &thread) {
    mma_fragments<F16>(thread);
}

/* Subnormal operands count, and sums go beyond float16's range. */
INLINE void mma_f16_range(const Thread &thread) {
    const u32 word = thread.t == 0 ? (thread.g % 2 ? 0x7bff : 0x0001) : 0,
              a[4] = {word, word, 0, 0};
    float d[4] = {};
    mma_f16(d, a, 0x4400, 0);
    CHECK_FLOAT(d[0], thread.g % 2 ? 65504.0f * 4 : 0x1p-22f);
}

/* c plus `count` products of a and b, which are given as the bits of floats. */
template <bool HALF> INLINE float mma_sum(const Thread &thread, float c, int count, u32 a, u32 b) {
    const int k = thread.t << HALF;
    const u32 word =
        !HALF ? (k < count ? a : 0) : (k < count ? a >> 16 : 0) | (k + 1 < count ? a : 0);
    const u32 words[4] = {word, word, 0, 0};
    float d[4] = {c, c, c, c};
    (HALF ? mma_bf16 : mma_tf32)(d, words, HALF ? b | b >> 16 : b, 0);
    return d[0];
}

enum : u32 { ONE = 0x3f800000, MINUS_ONE = 0xbf800000, ALMOST_AN_ULP = 0x33c00000 };

INLINE void mma_truncation(const Thread &thread) {
    CHECK_FLOAT(mma_sum<false>(thread, 0, 1, 0x3f803fff, ONE), 0x1.004p0f);
    CHECK_FLOAT(mma_sum<false>(thread, 0, 1, ONE, 0x3f801fff), 1);
    CHECK_FLOAT(mma_sum<false>(thread, 1, 1, ALMOST_AN_ULP, ONE), 1);
    CHECK_FLOAT(mma_sum<true>(thread, 1, 1, ALMOST_AN_ULP, ONE), 1);
    CHECK_FLOAT(mma_sum<true>(thread, -1, 1, ALMOST_AN_ULP, MINUS_ONE), -1);
}

INLINE void mma_special_values(const Thread &thread) {
    CHECK_FLOAT(mma_sum<true>(thread, 1, 1, 0xff800000, ONE), -INFINITE);
    CHECK(is_nan(bits_of_float(mma_sum<true>(thread, 1, 1, 0x7f800000, 0))), true);
    CHECK(is_nan(bits_of_float(mma_sum<true>(thread, INFINITE, 1, 0xff800000, ONE))), true);
    CHECK_FLOAT(mma_sum<true>(thread, 0, 1, 0x7f000000, 0x7f000000), INFINITE);
    CHECK_FLOAT(mma_sum<true>(thread, 0, 1, 0x00010000, ONE), 0x1p-133f);
}

#if HOPPER

/* Products count down to two bits below the last of the largest term. */
INLINE void mma_guard_bits(const Thread &thread) {
    CHECK_FLOAT(mma_sum<true>(thread, 1, 4, bits_of_float(0x1p-25f), ONE), 1 + 0x1p-23f);
    CHECK_FLOAT(mma_sum<true>(thread, 1, 8, bits_of_float(0x1p-26f), ONE), 1);
}

struct Mailbox {
    alignas(16) u32 words[2 * THREADS];
    u64 barrier;
};

INLINE Mailbox &open_mailbox(const Thread &thread, int arrivals) {
    Mailbox &box = shared_as<Mailbox>();
    if (thread.index == 0) {
        mbarrier_init(&box.barrier, arrivals);
        fence_for_async_readers();
    }
    if (CLUSTER > 1)
        sync_cluster();
    else
        sync_block();
    return box;
}

INLINE void mbarrier_phases(const Thread &thread) {
    Mailbox &box = open_mailbox(thread, THREADS);
    mbarrier_wait(&box.barrier, 1);
    for (int phase = 0; phase < 5; phase++) {
        box.words[phase % 2 * THREADS + thread.index] = phase * thread.index;
        mbarrier_arrive(&box.barrier);
        mbarrier_wait(&box.barrier, phase % 2);
        CHECK(box.words[phase % 2 * THREADS + (thread.index ^ WARP)],
              phase * (thread.index ^ WARP));
    }
}

INLINE void bulk_loads(const Thread &thread) {
    Mailbox &box = open_mailbox(thread, 1);
    for (int phase = 0; phase < 3; phase++) {
        if (thread.index == 0) {
            mbarrier_arrive_expecting(&box.barrier, 4 * THREADS);
            bulk_load(box.words, thread.memory + 4 * phase, 16, &box.barrier);
            bulk_load(box.words + 4, thread.memory + 4 * phase + 4, 4 * THREADS - 16, &box.barrier);
        }
        mbarrier_wait(&box.barrier, phase % 2);
        CHECK(box.words[thread.index], 4 * phase + thread.index);
        sync_block();
    }
}

/* Ranks follow block indices, and bytes may come before they are announced. */
INLINE void sends_in_a_cluster(const Thread &thread) {
    Mailbox &box = open_mailbox(thread, 1);
    const int rank = block_index() % CLUSTER, own = block_index() * THREADS + thread.index;
    send_to_block((rank + 1) % CLUSTER, (float *)&box.words[thread.index], (float)own,
                  &box.barrier);
    send_to_block(rank, (float *)&box.words[THREADS + thread.index], (float)-own, &box.barrier);
    sync_cluster();
    if (thread.index == 0)
        mbarrier_arrive_expecting(&box.barrier, sizeof box.words);
    mbarrier_wait(&box.barrier, 0);
    CHECK(box.words[thread.index],
          bits_of_float((float)(own + (rank ? -1 : CLUSTER - 1) * THREADS)));
    CHECK(box.words[THREADS + thread.index], bits_of_float((float)-own));
    sync_cluster();
}

/* Three warpgroups start with 168 registers each, and two can take what the third gives up. */
INLINE void register_handover(const Thread &thread) {
    if (thread.index < 4 * WARP)
        shrink_registers<24>();
    else
        grow_registers<240>();
    CHECK(thread.memory[thread.index], thread.index);
}

template <int COUNT> INLINE void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool add) {
    if constexpr (COUNT == 64)
        wgmma_bf16(d, a, b, add);
    else if constexpr (COUNT == 32)
        wgmma_f16(d, a, b, add);
    else
        wgmma_tf32(d, a, b, add);
}

/* Multiplies twice. The first discards the NaNs that the accumulator held. */
template <int COUNT>
INLINE void wgmma_twice(float (&d)[COUNT], u32 (&a)[4], u64 first, u64 second) {
    UNROLL
    for (float &sum : d)
        sum = NOT_A_NUMBER;
    fence_for_async_readers();
    sync_block();
    pin(a);
    pin(d);
    wgmma_fence();
    wgmma(d, a, first, false);
    wgmma(d, a, second, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(d);
}

/* The operand starts three columns in, which the descriptor reaches both ways. */
template <Type TYPE, int COUNT> INLINE void wgmma_fragments(const Thread &thread) {
    constexpr int columns = 2 * COUNT, skipped = 3;
    auto &b = shared_as<u32[2][columns + 8][4]>();
    for (int i = thread.index; i < 8 * columns; i += THREADS)
        b[i % 8 / 4][skipped + i / 8][i % 4] = b_word<TYPE>(i % 8, i / 8);
    u32 a[4];
    fill_a<TYPE>(thread, a);
    float d[COUNT];
    wgmma_twice(d, a, matrix_descriptor(b[0][skipped], sizeof b[0]),
                matrix_descriptor(b, sizeof b[0]) + skipped);
    UNROLL
    for (int i = 0; i < COUNT; i++)
        CHECK_FLOAT(d[i], 2 * product_at<TYPE>(thread, i));
}

INLINE void wgmma_tf32_fragments(const Thread &thread) {
    wgmma_fragments<TF32, 48>(thread);
}
INLINE void wgmma_wide_fragments(const Thread &thread) {
    wgmma_fragments<TF32, 96>(thread);
}
INLINE void wgmma_bf16_fragments(const Thread &thread) {
    wgmma_fragments<BF16, 64>(thread);
}

INLINE void wgmma_f16_fragments(const Thread &thread) {
    wgmma_fragments<F16, 32>(thread);
}

/* Both operands are in swizzled lines of 64 halves. The product is of the third 16 of their 64 k.
 */
template <Type TYPE, bool A_TRANSPOSED, bool B_TRANSPOSED, int COUNT>
INLINE void wgmma_swizzled(const Thread &thread) {
    constexpr int first_k = 32, panel_bytes = 64 * 128;
    auto &lines = shared_as<unsigned short[64 + 2 * COUNT][64], 1024>();
    for (int i = thread.index; i < (64 + 2 * COUNT) * 16; i += THREADS) {
        const int k = i % 16, row = i / 16; /* Those of a, then those of b. */
        const bool transposed = row < 64 ? A_TRANSPOSED : B_TRANSPOSED;
        const int line = transposed ? row / 64 * 64 + first_k + k : row;
        const int place = transposed ? row % 64 : first_k + k;
        lines[line][place ^ line % 8 * 8] =
            word_of<TYPE>(row < 64 ? a_at(row, k) : b_at(k, row - 64), 0);
    }
    float d[COUNT] = {};
    fence_for_async_readers();
    sync_block();
    pin(d);
    wgmma_fence();
    wgmma_half_from_shared<TYPE == F16, A_TRANSPOSED, B_TRANSPOSED>(
        d, swizzled_descriptor(A_TRANSPOSED ? lines[first_k] : &lines[0][first_k], panel_bytes),
        swizzled_descriptor(B_TRANSPOSED ? lines[64 + first_k] : &lines[64][first_k], panel_bytes));
    wgmma_commit();
    wgmma_wait<0>();
    pin(d);
    UNROLL
    for (int i = 0; i < COUNT; i++)
        CHECK_FLOAT(d[i], product_at<TYPE>(thread, i));
}

INLINE void wgmma_swizzled_operands(const Thread &thread) {
    wgmma_swizzled<BF16, false, false, 128>(thread);
}
INLINE void wgmma_transposed_a(const Thread &thread) {
    wgmma_swizzled<F16, true, false, 64>(thread);
}
INLINE void wgmma_transposed_b(const Thread &thread) {
    wgmma_swizzled<BF16, false, true, 64>(thread);
}

/* Both operands lose their low bits, and adding almost an ulp changes nothing. */
INLINE void wgmma_truncation(const Thread &thread) {
    auto &b = shared_as<u32[2][2][96][4]>();
    for (int i = thread.index; i < 2 * 2 * 96 * 4; i += THREADS)
        b[i / 768][i / 384 % 2][i / 4 % 96][i % 4] = i < 768 ? 0x3f801fff : ALMOST_AN_ULP;
    const u32 word = thread.t == 0 ? 0x3f803fff : 0;
    u32 a[4] = {word, word, 0, 0};
    float d[48];
    wgmma_twice(d, a, matrix_descriptor(b[0], sizeof b[0][0]),
                matrix_descriptor(b[1], sizeof b[0][0]));
    CHECK_FLOAT(d[0], 0x1.004p0f);
}

#endif
