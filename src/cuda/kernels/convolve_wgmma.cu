/* A TF32 convolution with stride 1 and filters of 3 x TAPS, on Hopper, in any layout.
 *
 * The images lie side by side on one axis of positions, SPAN apart, which is cut into strips of
 * 128. A persistent block keeps the filters of OUTPUTS output channels in shared memory and walks
 * down strips, reading each image row once.
 *
 * Pixels are wgmma's register operand, which is what lets NCHW in without a transpose, and a
 * horizontal tap is just another choice of registers. The three vertical taps are stacked along
 * wgmma's N: one image row adds to three output rows, and the oldest of them is then complete.
 *
 * One warpgroup runs the load hook and fills a ring. Two others own 64 positions each and take
 * turns at the tensor cores, so that the store hook of one always runs under the other's products.
 */
#include "cuda/kernels/ring.cuh"

constexpr int STRIP = 2 * 64, HALO = TAPS / 2 * 2;
constexpr int PITCH = STRIP + 8; /* Four channels of 16 pixels fall on different banks. */
constexpr int CHUNKS = pieces(CHANNELS, CHUNK), STEPS = CHUNK / 8; /* A stage is CHUNK channels. */
constexpr int ROW_SUMS = OUTPUTS / 2;                              /* Per thread. */
constexpr idx SPAN = pieces(WIDTH, 2) * 2, BANDS = pieces(IMAGES * SPAN, STRIP *BAND);
constexpr int GROUPS = pieces(FILTERS, OUTPUTS);
enum { FIRST_TURN = 1 }; /* Named barriers: one for each consumer. */

struct Shared {
    /* Along N the last vertical tap comes first, as it adds to the oldest output row. */
    u32 filters[CHUNKS * STEPS][TAPS][2][3 * OUTPUTS][4];
    u32 pixels[STAGES][CHUNK][PITCH];
    Ring ring;
};

/* A gang of blocks covers all output channels of BAND neighbouring strips, so that it shares its
 * input through L2 and writes whole lines. Gangs share out the bands' rows equally. A share starts
 * two rows early, to fill the accumulators. */
struct Share {
    int first_filter, strip;
    idx first, end; /* Counting the image rows of one band after another. */

    INLINE Share()
        : first_filter(block_index() % GROUPS * OUTPUTS), strip(block_index() / GROUPS % BAND) {
        const i64 gang = block_index() / (GROUPS * BAND), gangs = block_count() / (GROUPS * BAND);
        first = (idx)(gang * (BANDS * HEIGHT - 2) / gangs);
        end = (idx)((gang + 1) * (BANDS * HEIGHT - 2) / gangs + 2);
    }

    INLINE idx first_position(idx row) const {
        return (QUOTIENT(row, HEIGHT) * BAND + strip) * STRIP;
    }
};

INLINE void stage_filters(const Args *args, Shared &shared, int first_filter) {
    constexpr int channels = CHUNKS * CHUNK;
    _Pragma("unroll 2") for (int i = thread_index(); i < OUTPUTS * channels; i += THREADS) {
        const int output = i / 4 % OUTPUTS, channel = i / (4 * OUTPUTS) * 4 + i % 4;
        const bool live = first_filter + output < FILTERS && channel < CHANNELS;
        UNROLL
        for (int tap = 0; tap < 3 * TAPS; tap++) {
            float weight;
            load_filter(args, first_filter + output, channel, tap / TAPS, tap % TAPS, live,
                        &weight);
            shared.filters[channel / 8][tap % TAPS][channel / 4 % 2]
                          [(2 - tap / TAPS) * OUTPUTS + output][channel % 4] =
                live ? tf32_bits(weight) : 0;
        }
    }
    fence_for_async_readers();
}

INLINE float load_pixel(const Args *args, idx position, int channel, idx y, bool wanted = true) {
    const idx image = QUOTIENT(position, SPAN), x = position - image * SPAN;
    const bool exists = CHANNELS % CHUNK == 0 || channel < CHANNELS;
    float pixel;
    load_image(args, image, channel, y, x, wanted && exists && image < IMAGES && x < WIDTH, &pixel);
    return exists ? pixel : 0;
}

/* A thread fetches one position of every channel, and a little of the halo. */
INLINE void produce(const Args *args, Shared &shared, const Share &share) {
    constexpr int halo_turns = pieces(HALO * CHUNK, WARPGROUP);
    const int thread = thread_index();
    Cursor cursor;
    NO_UNROLL
    for (idx item = share.first * CHUNKS; item < share.end * CHUNKS; item++, cursor.advance()) {
        const idx row = item / CHUNKS, start = share.first_position(row), y = row % HEIGHT;
        const int first_channel = item % CHUNKS * CHUNK;
        float pixels[CHUNK], halo[halo_turns + 1];
        UNROLL
        for (int channel = 0; channel < CHUNK; channel++)
            pixels[channel] = load_pixel(args, start + thread, first_channel + channel, y);
        UNROLL
        for (int turn = 0; turn < halo_turns; turn++) {
            const int i = turn * WARPGROUP + thread;
            halo[turn] = load_pixel(args, start + STRIP + i % at_least(HALO, 1),
                                    first_channel + i / at_least(HALO, 1), y, i < HALO * CHUNK);
        }

        cursor.await_empty(shared.ring);
        auto &stage = shared.pixels[cursor.stage];
        UNROLL
        for (int channel = 0; channel < CHUNK; channel++)
            stage[channel][thread] = tf32_bits(pixels[channel]);
        UNROLL
        for (int turn = 0; turn < halo_turns; turn++) {
            const int i = turn * WARPGROUP + thread;
            if (i < HALO * CHUNK)
                stage[i / at_least(HALO, 1)][STRIP + i % at_least(HALO, 1)] = tf32_bits(halo[turn]);
        }
        arrive_as_warp(&shared.ring.full[cursor.stage]);
    }
}

/* A lane's fragment rows g and g + 8 are the neighbouring pixels `own` and `own` + 1. */
INLINE void multiply_chunk(const u32 (&stage)[CHUNK][PITCH], u64 filters, int own, int first_step,
                           u32 (&a)[2][TAPS][4], float (&sums)[3 * ROW_SUMS]) {
    UNROLL
    for (int step = 0; step < STEPS; step++) {
        auto &fragments = a[(first_step + step) % 2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            const auto *pairs =
                (const Vector<u32, 2> *)&stage[8 * step + 4 * half + thread_index() % 4][own];
            Vector<u32, 2> pixels[1 + HALO / 2];
            UNROLL
            for (int i = 0; i <= HALO / 2; i++)
                pixels[i] = pairs[i];
            UNROLL
            for (int i = 0; i < 2 * TAPS; i++) {
                const int tap = i / 2, pixel = tap + i % 2;
                fragments[tap][2 * half + i % 2] = pixels[pixel / 2].word[pixel % 2];
            }
        }
        UNROLL
        for (int tap = 0; tap < TAPS; tap++)
            pin(fragments[tap]);
        wgmma_fence();
        UNROLL
        for (int tap = 0; tap < TAPS; tap++)
            wgmma_tf32(sums, fragments[tap],
                       filters + ((first_step + step) * TAPS + tap) * 2 * 3 * OUTPUTS, true);
        wgmma_commit();
        wgmma_wait<1>(); /* The other set of fragments is free again. */
    }
}

INLINE void store_row(const Args *args, const Share &share, idx row, int own,
                      const float (&sums)[3 * ROW_SUMS]) {
    const idx position = share.first_position(row) + own, y = row % HEIGHT - 2;
    const idx image = QUOTIENT(position, SPAN), x = position - image * SPAN;
    const bool complete = y >= 0 && row >= share.first + 2 && image < IMAGES;
    const lanes_t live = live_lanes<WIDTH - TAPS + 1, 2>(x, complete);
    UNROLL
    for (int i = 0; i < ROW_SUMS / 2; i++) {
        const int filter = share.first_filter + i / 2 * 8 + thread_index() % 4 * 2 + i % 2;
        const float pair[2] = {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
        store(args, image, filter, y, x, FILTERS % OUTPUTS == 0 || filter < FILTERS ? live : 0,
              pair);
    }
}

INLINE void consume(const Args *args, Shared &shared, const Share &share) {
    const int consumer = thread_index() / WARPGROUP - 1;
    const int own = (thread_index() - WARPGROUP) / 4 * 2;
    const u64 filters = matrix_descriptor(shared.filters, sizeof shared.filters[0][0][0]);
    float sums[3 * ROW_SUMS] = {};
    Cursor cursor;
    if (consumer == 1)
        named_barrier_arrive(FIRST_TURN, 2 * WARPGROUP);
    NO_UNROLL
    for (idx row = share.first; row < share.end; row++) {
        u32 a[2][TAPS][4];
        pin(sums);
        UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk++, cursor.advance()) {
            cursor.await_full(shared.ring);
            if (chunk == 0)
                named_barrier_wait(FIRST_TURN + consumer, 2 * WARPGROUP);
            multiply_chunk(shared.pixels[cursor.stage], filters, own, chunk * STEPS, a, sums);
            arrive_as_warp(&shared.ring.empty[cursor.stage]);
        }
        if (consumer == 0 || row + 1 < share.end)
            named_barrier_arrive(FIRST_TURN + 1 - consumer, 2 * WARPGROUP);
        wgmma_wait<0>();
        pin(sums);

        store_row(args, share, row, own, sums);
        UNROLL
        for (int i = 0; i < 3 * ROW_SUMS; i++)
            sums[i] = i < 2 * ROW_SUMS ? sums[i + ROW_SUMS] : 0;
    }
}

KERNEL(1) {
    const Args *args = &arguments;
    Shared &shared = shared_as<Shared>();
    const Share share;
    if (thread_index() == 0)
        shared.ring.init(WARPGROUP / WARP, 2 * WARPGROUP / WARP);
    stage_filters(args, shared, share.first_filter);
    sync_block();
    if (thread_index() < WARPGROUP) {
        shrink_registers<104>();
        produce(args, shared, share);
    } else {
        grow_registers<200>();
        consume(args, shared, share);
    }
}
