/* A TF32 convolution with stride 1 and filters of 3 x TAPS, on Hopper, in any layout.
 *
 * The images lie side by side on one axis of positions, SPAN apart, which is cut into strips of 64
 * for each consumer warpgroup. A persistent block keeps the filters of OUTPUTS output channels in
 * shared memory and walks down its strips, reading each image row once.
 *
 * Pixels are wgmma's M, staged in groups of four channels, so a horizontal tap is just 16 bytes
 * added to a descriptor. The three vertical taps are stacked along N: one image row adds to three
 * output rows, and the oldest of them is then complete.
 *
 * One warpgroup runs the load hook, and fills the consumers' stages in turn. A consumer issues a
 * whole row's products at once, and runs the store hook while the others' are being formed. */
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/split.cuh"

constexpr int CONSUMERS = THREADS / WARPGROUP - 1, STRIP = 64, HALO = TAPS - 1;
constexpr int CHUNKS = pieces(K, CHUNK), STEPS = CHUNK / 8; /* A stage has CHUNK channels. */
constexpr int ROW_SUMS = OUTPUTS / 2;                       /* Per thread. */
constexpr int FILTER_TILES = pieces(FILTERS, OUTPUTS);
constexpr idx SPAN = pieces(WIDTH, 2) * 2, BANDS = pieces(IMAGES * SPAN, STRIP *CONSUMERS *BAND);
constexpr int ROWS_PREFETCHED = AHEAD;
static_assert(STAGES == CONSUMERS * CHUNKS, "each stage has one consumer");

typedef Group Stage[CHUNK / 4][STRIP + HALO];

struct Shared {
    /* Along N the last vertical tap comes first, as it adds to the oldest output row. */
    Group filters[CHUNKS * STEPS][TAPS][2][3 * OUTPUTS];
    Stage stages[STAGES];
    Ring ring;
};

/* A gang of blocks covers all output channels of a band of neighbouring strips, so that it shares
 * its input through L2 and writes whole lines. Gangs share out the bands' rows equally. A share
 * starts two rows early, to fill the accumulators. */
struct Share {
    int first_filter, place_in_band;
    idx first, end; /* Counting the image rows of one band after another. */

    INLINE Share()
        : first_filter(block_index() % FILTER_TILES * OUTPUTS),
          place_in_band(block_index() / FILTER_TILES % BAND) {
        const i64 gang = block_index() / (FILTER_TILES * BAND);
        first = (idx)(gang * (BANDS * HEIGHT - 2) / GANGS);
        end = (idx)((gang + 1) * (BANDS * HEIGHT - 2) / GANGS + 2);
    }
};

struct Pixel {
    idx image, y, x;

    INLINE Pixel(const Share &share, idx row, int place_in_strips) {
        const idx band = QUOTIENT(row, HEIGHT);
        const idx position =
            (band * BAND + share.place_in_band) * STRIP * CONSUMERS + place_in_strips;
        image = QUOTIENT(position, SPAN);
        y = row - band * HEIGHT;
        x = position - image * SPAN;
    }

    INLINE bool exists(int channel) const {
        return image < IMAGES && x < WIDTH && (K % CHUNK == 0 || channel < K);
    }

    INLINE float load(const Args *args, int channel, bool wanted = true) const {
        float value;
        load_image(args, image, channel, y, x, wanted && exists(channel), &value);
        return K % CHUNK == 0 || channel < K ? value : 0;
    }
};

INLINE void stage_filters(const Args *args, Shared &shared, int first_filter) {
    UNROLL_BY(2)
    for (int i = thread_index(); i < OUTPUTS * CHUNKS * CHUNK; i += THREADS) {
        const int output = i / 4 % OUTPUTS, channel = i / (4 * OUTPUTS) * 4 + i % 4;
        const bool live = first_filter + output < FILTERS && channel < K;
        UNROLL
        for (int tap = 0; tap < 3 * TAPS; tap++) {
            float weight;
            load_filter(args, first_filter + output, channel, tap / TAPS, tap % TAPS, live,
                        &weight);
            shared
                .filters[channel / 8][tap % TAPS][channel / 4 % 2]
                        [(2 - tap / TAPS) * OUTPUTS + output]
                .word[channel % 4] = live ? tf32_bits(weight) : 0;
        }
    }
    fence_for_async_readers();
}

/* A thread fetches half the channels of one pixel, and a little of the halo. There is room for only
 * one stage in flight, so it has L2 fetch the rows to come. */
INLINE void fill_stage(const Args *args, Shared &shared, const Share &share, idx row, int strip,
                       int first_channel, const Cursor &cursor) {
    constexpr int halo_turns = pieces(HALO * CHUNK, WARPGROUP);
    const int thread = thread_index(), own = thread % STRIP, half = thread / STRIP;
    const Pixel pixel(share, row, strip + own);
    const int own_channel = opaque(first_channel + half * (CHUNK / 2));
    float values[CHUNK / 2], halo[halo_turns + 1];
    UNROLL
    for (int i = 0; i < CHUNK / 2; i++)
        values[i] = pixel.load(args, own_channel + i);
    UNROLL
    for (int turn = 0; turn < halo_turns; turn++) {
        const int i = turn * WARPGROUP + thread;
        halo[turn] = Pixel(share, row, strip + STRIP + i / CHUNK)
                         .load(args, first_channel + i % CHUNK, i < HALO * CHUNK);
    }
    const Pixel later(share, row + ROWS_PREFETCHED, strip + thread % 2 * (STRIP / 2));
    const int later_channel = first_channel + thread / 2;
    if (ROWS_PREFETCHED < 100)
        prefetch_image(args, later.image, later_channel, later.y, later.x,
                       thread / 2 < CHUNK && later.exists(later_channel));

    cursor.await_empty(shared.ring);
    Stage &stage = shared.stages[cursor.stage];
    UNROLL
    for (int i = 0; i < CHUNK / 2; i += 4)
        stage[half * (CHUNK / 8) + i / 4][own] = {{tf32_bits(values[i]), tf32_bits(values[i + 1]),
                                                   tf32_bits(values[i + 2]),
                                                   tf32_bits(values[i + 3])}};
    UNROLL
    for (int turn = 0; turn < halo_turns; turn++) {
        const int i = turn * WARPGROUP + thread, x = STRIP + i / CHUNK;
        if (i < HALO * CHUNK)
            stage[i % CHUNK / 4][x].word[i % 4] = tf32_bits(halo[turn]);
    }
    fence_for_async_readers();
    arrive_as_warp(&shared.ring.full[cursor.stage]);
}

INLINE void produce(const Args *args, Shared &shared, const Share &share) {
    constexpr int per_row = CONSUMERS * CHUNKS;
    Cursor cursor;
    NO_UNROLL
    for (idx item = share.first * per_row; item < share.end * per_row; item++, cursor.advance())
        fill_stage(args, shared, share, QUOTIENT(item, per_row),
                   QUOTIENT(item, CHUNKS) % CONSUMERS * STRIP, item % CHUNKS * CHUNK, cursor);
}

INLINE void multiply_chunk(const Shared &shared, int stage, int chunk,
                           float (&sums)[3 * ROW_SUMS]) {
    const u64 pixels = matrix_descriptor(shared.stages[stage], sizeof shared.stages[0][0]);
    const u64 filters =
        matrix_descriptor(shared.filters[chunk * STEPS], sizeof shared.filters[0][0][0]);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < STEPS * TAPS; i++)
        wgmma_tf32_from_shared(sums, pixels + i / TAPS * 2 * (STRIP + HALO) + i % TAPS,
                               filters + i * 2 * 3 * OUTPUTS);
    wgmma_commit();
}

/* Lane (g, t) holds pixels g and g + 8 of a channel. Stores are cheapest when eight neighbouring
 * lanes cover a channel's 16 pixels, so lane 8t + i collects pixels 2i and 2i + 1. */
INLINE void collect_pair(float near, float far, float (&pair)[2]) {
    const int lane = thread_index() % WARP, even_holder = lane % 4 * 8 + lane / 8;
    const bool holds_odd = lane / 4 % 2, wants_far = lane / 4 % 2;
    const float first = shuffle(holds_odd ? far : near, even_holder + (wants_far ? 4 : 0));
    const float second = shuffle(holds_odd ? near : far, even_holder + (wants_far ? 0 : 4));
    pair[0] = wants_far ? second : first;
    pair[1] = wants_far ? first : second;
}

INLINE void store_row(const Args *args, const Share &share, idx row,
                      const float (&sums)[3 * ROW_SUMS]) {
    const int lane = thread_index() % WARP;
    const Pixel pixel(share, row, (thread_index() - WARPGROUP) / WARP * 16 + lane % 8 * 2);
    const bool complete = pixel.y >= 2 && row >= share.first + 2 && pixel.image < IMAGES;
    const int own_filter = opaque(share.first_filter + lane / 8 * 2);
    const lanes_t live = live_lanes<WIDTH - HALO, 2>(pixel.x, complete);
    UNROLL
    for (int i = 0; i < ROW_SUMS / 2; i++) {
        const int filter = own_filter + (i / 2 * 8 + i % 2);
        float pair[2];
        collect_pair(sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2], pair);
        store(args, pixel.image, filter, pixel.y - 2, pixel.x,
              FILTERS % OUTPUTS == 0 || filter < FILTERS ? live : 0, pair);
    }
}

INLINE void consume(const Args *args, Shared &shared, const Share &share) {
    float sums[3 * ROW_SUMS] = {};
    NO_UNROLL
    for (idx row = share.first; row < share.end; row++) {
        /* The shuffle tells the compiler that a warp agrees on this, as descriptors require, and
         * keeps it from working them all out ahead of the loop. */
        const int first_stage = shuffle(thread_index() / WARPGROUP - 1, 0) * CHUNKS;
        pin(sums);
        UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            mbarrier_wait(&shared.ring.full[first_stage + chunk], (row - share.first) % 2);
            multiply_chunk(shared, first_stage + chunk, chunk, sums);
        }
        wgmma_wait<0>();
        pin(sums);
        UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk++)
            arrive_as_warp(&shared.ring.empty[first_stage + chunk]);

        store_row(args, share, row, sums);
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
        shared.ring.init(WARPGROUP / WARP, WARPGROUP / WARP);
    stage_filters(args, shared, share.first_filter);
    sync_block();
    if (thread_index() < WARPGROUP) {
        shrink_registers<CONSUMERS == 2 ? 104 : 56>();
        produce(args, shared, share);
    } else {
        grow_registers<CONSUMERS == 2 ? 200 : 152>();
        consume(args, shared, share);
    }
}
