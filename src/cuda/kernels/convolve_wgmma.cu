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
 * One warpgroup runs the load hook and fills a ring, a chunk of channels at a time: more at once
 * would overrun the little L1 that is left, and hold up the stores behind it. Two others own 64
 * positions each. They run the store hook on a finished row bit by bit, between the next row's
 * wgmmas, so it costs the tensor cores nothing and its stores come at an even pace. */
#include "cuda/kernels/ring.cuh"

constexpr int STRIP = 2 * 64, HALO = TAPS / 2 * 2;
constexpr int PITCH = STRIP + 8; /* Four channels of 16 pixels fall on different banks. */
constexpr int CHUNKS = pieces(CHANNELS, CHUNK), STEPS = CHUNK / 8; /* A stage is CHUNK channels. */
constexpr int ROW_SUMS = OUTPUTS / 2;                              /* Per thread. */
constexpr idx SPAN = pieces(WIDTH, 2) * 2, BANDS = pieces(IMAGES * SPAN, STRIP *BAND);
constexpr int GROUPS = pieces(FILTERS, OUTPUTS);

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
    UNROLL_BY(2)
    for (int i = thread_index(); i < OUTPUTS * channels; i += THREADS) {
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

/* A lane's fragment rows g and g + 8 are neighbouring pixels. These are the pixels that all their
 * taps need, in the lane's two channels of one step. */
struct Pixels {
    Vector<u32, 2> pairs[2][1 + HALO / 2];

    INLINE void read(const u32 (&stage)[CHUNK][PITCH], int step, int own) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            const u32 *channel = stage[8 * step + 4 * half + thread_index() % 4];
            UNROLL
            for (int i = 0; i <= HALO / 2; i++)
                pairs[half][i] = *(const Vector<u32, 2> *)&channel[own + 2 * i];
        }
    }

    INLINE void arrange(u32 (&fragments)[TAPS][4]) const {
        UNROLL
        for (int tap = 0; tap < TAPS; tap++) {
            UNROLL
            for (int i = 0; i < 4; i++)
                fragments[tap][i] = pairs[i / 2][(tap + i % 2) / 2].word[(tap + i % 2) % 2];
            pin(fragments[tap]);
        }
    }
};

/* A complete output row, waiting to be stored a pair of pixels at a time. */
struct Finished {
    static constexpr int PAIRS = ROW_SUMS / 2;
    float sums[ROW_SUMS];
    idx image, y, x;
    lanes_t live;

    INLINE void take(const Share &share, idx row, int own, float (&from)[3 * ROW_SUMS]) {
        const idx position = share.first_position(row) + own;
        image = QUOTIENT(position, SPAN);
        x = position - image * SPAN;
        y = row % HEIGHT - 2;
        live =
            live_lanes<WIDTH - TAPS + 1, 2>(x, y >= 0 && row >= share.first + 2 && image < IMAGES);
        UNROLL
        for (int i = 0; i < ROW_SUMS; i++)
            sums[i] = from[i];
        UNROLL
        for (int i = 0; i < 3 * ROW_SUMS; i++)
            from[i] = i < 2 * ROW_SUMS ? from[i + ROW_SUMS] : 0;
    }

    /* The part-th of `parts` equal shares. */
    INLINE void store_part(const Args *args, int first_filter, int part, int parts) const {
        UNROLL
        for (int i = 0; i < PAIRS; i++) {
            if (i * parts / PAIRS != part)
                continue;
            const int filter = first_filter + i / 2 * 8 + thread_index() % 4 * 2 + i % 2;
            const float pair[2] = {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
            store(args, image, filter, y, x, FILTERS % OUTPUTS == 0 || filter < FILTERS ? live : 0,
                  pair);
        }
    }
};

INLINE void consume(const Args *args, Shared &shared, const Share &share) {
    constexpr int steps = CHUNKS * STEPS;
    const int own = (thread_index() - WARPGROUP) / 4 * 2;
    const u64 filters = matrix_descriptor(shared.filters, sizeof shared.filters[0][0][0]);
    float sums[3 * ROW_SUMS] = {};
    Finished finished = {};
    Cursor cursor;
    Pixels pixels;
    const auto read_step = [&](int step) {
        if (step % STEPS == 0)
            cursor.await_full(shared.ring);
        pixels.read(shared.pixels[cursor.stage], step % STEPS, own);
    };

    read_step(0);
    NO_UNROLL
    for (idx row = share.first; row < share.end; row++) {
        u32 fragments[2][TAPS][4];
        pin(sums);
        UNROLL
        for (int step = 0; step < steps; step++) {
            wgmma_wait<1>(); /* Frees this set of fragments. */
            pixels.arrange(fragments[step % 2]);
            wgmma_fence();
            UNROLL
            for (int tap = 0; tap < TAPS; tap++)
                wgmma_tf32(sums, fragments[step % 2][tap],
                           filters + (step * TAPS + tap) * 2 * 3 * OUTPUTS, true);
            wgmma_commit();

            if (step % STEPS == STEPS - 1) {
                arrive_as_warp(&shared.ring.empty[cursor.stage]);
                cursor.advance();
            }
            if (step + 1 < steps || row + 1 < share.end)
                read_step(step + 1);
            finished.store_part(args, share.first_filter, step, steps);
        }
        wgmma_wait<0>();
        pin(sums);
        finished.take(share, row, own, sums);
    }
    finished.store_part(args, share.first_filter, 0, 1);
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
        shrink_registers<88>();
        produce(args, shared, share);
    } else {
        grow_registers<208>();
        consume(args, shared, share);
    }
}
