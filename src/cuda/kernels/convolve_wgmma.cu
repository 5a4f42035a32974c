/* A TF32 convolution with stride 1 and filters of 3 x TAPS, on Hopper, in any layout.
 *
 * The images lie side by side on one axis of positions, SPAN apart, which is cut into strips of 64.
 * A persistent block keeps the filters of TILE_FILTERS output channels in shared memory and walks
 * down two strips, reading each image row once.
 *
 * Pixels are wgmma's M, staged in groups of four channels, so a horizontal tap is just 16 bytes
 * added to a descriptor. The three vertical taps are stacked along N: one image row adds to three
 * output rows, and the oldest of them is then complete.
 *
 * Each strip has two producer warps, which run the load hook a row ahead, and a consumer warpgroup.
 * A consumer issues all the products of a row, and stores the row before while they are formed.
 * Even so every other instruction costs the tensor cores about a cycle, so there are few. */
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/split.cuh"
#include "cuda/kernels/turn.cuh"

constexpr int STRIP = 64, HALO = TAPS - 1;
constexpr int STEPS = pieces(K, 8), CHANNELS = 8 * STEPS;
constexpr int ROW_SUMS = TILE_FILTERS / 2; /* Per thread. */
constexpr int FILTER_TILES = pieces(FILTERS, TILE_FILTERS);
enum { FIRST_CONSUMER = 1 }; /* Named barriers: one for each consumer. */

#define SPAN (pieces(WIDTH, 2) * 2)
#define BANDS pieces(IMAGES *SPAN, 2 * STRIP * BAND)

/* Shared memory is kept under 196 KB, because the next size leaves L1 too small for the loads that
 * are in flight. So a row is turned 32 filters at a time. */
constexpr int TURN_FILTERS = 32, TURNS = TILE_FILTERS / TURN_FILTERS, TURN_SUMS = TURN_FILTERS / 2;

struct Shared {
    /* Along N the last vertical tap comes first, as it adds to the oldest output row. */
    Group filters[STEPS][TAPS][2][3 * TILE_FILTERS];
    Group pixels[2][CHANNELS / 4][STRIP + HALO];
    Turntable<TURN_FILTERS> turntables[2];
    Ring ring; /* A stage for each strip. */
};

/* A gang of blocks covers all output channels of a band of neighbouring strips, so that it shares
 * its input through L2 and writes whole lines. Gangs share out the bands' rows equally. A share
 * starts two rows early, to fill the accumulators. */
struct Share {
    int first_filter, place_in_band;
    idx first, end; /* Counting the image rows of one band after another. */

    INLINE explicit Share(const Args *args)
        : first_filter(block_index() % FILTER_TILES * TILE_FILTERS),
          place_in_band(block_index() / FILTER_TILES % BAND) {
        const i64 gang = block_index() / (FILTER_TILES * BAND);
        first = (idx)(gang * (BANDS * HEIGHT - 2) / GANGS);
        end = (idx)((gang + 1) * (BANDS * HEIGHT - 2) / GANGS + 2);
    }
};

struct Pixel {
    idx image, y, x;

    INLINE Pixel(const Args *args, const Share &share, idx row, int place_in_strips) {
        const idx band = QUOTIENT(row, HEIGHT);
        const idx position = (band * BAND + share.place_in_band) * 2 * STRIP + place_in_strips;
        image = QUOTIENT(position, SPAN);
        y = row - band * HEIGHT;
        x = position - image * SPAN;
    }

    /* No result depends on a position past the images, so any real pixel will do for it, and the
     * loads need no predicate. */
    INLINE float load(const Args *args, int channel, bool exists) const {
        float value;
        load_image(args, image < IMAGES ? image : 0, channel, y, x < WIDTH ? x : 0, exists, &value);
        return exists ? value : 0;
    }
};

/* One arrival for a whole warp. */
INLINE void arrive_as_warp(u64 *barrier) {
    sync_warp();
    if (thread_index() % WARP == 0)
        mbarrier_arrive(barrier);
}

INLINE void stage_filters(const Args *args, Shared &shared, int first_filter) {
    UNROLL_BY(2)
    for (int i = thread_index(); i < TILE_FILTERS * CHANNELS; i += THREADS) {
        const int output = i / 4 % TILE_FILTERS, channel = i / (4 * TILE_FILTERS) * 4 + i % 4;
        const bool live = first_filter + output < FILTERS && channel < K;
        UNROLL
        for (int tap = 0; tap < 3 * TAPS; tap++) {
            float weight;
            load_filter(args, first_filter + output, channel, tap / TAPS, tap % TAPS, live,
                        &weight);
            shared
                .filters[channel / 8][tap % TAPS][channel / 4 % 2]
                        [(2 - tap / TAPS) * TILE_FILTERS + output]
                .word[channel % 4] = live ? tf32_bits(weight) : 0;
        }
    }
    fence_for_async_readers();
}

/* A thread fetches every channel of one pixel, and a little of the halo. */
INLINE void produce(const Args *args, Shared &shared, const Share &share) {
    constexpr int halo_turns = pieces(HALO * CHANNELS, STRIP), halo_wide = at_least(HALO, 1);
    const int own = thread_index() % STRIP, strip = thread_index() / STRIP;
    auto &stage = shared.pixels[strip];
    NO_UNROLL
    for (idx row = share.first; row < share.end; row++) {
        const Pixel pixel(args, share, row, thread_index());
        float values[CHANNELS], halo[halo_turns + 1];
        UNROLL
        for (int channel = 0; channel < CHANNELS; channel++)
            values[channel] = pixel.load(args, channel, channel < K);
        UNROLL
        for (int turn = 0; turn < halo_turns; turn++) {
            const int i = turn * STRIP + own;
            halo[turn] = Pixel(args, share, row, (strip + 1) * STRIP + i % halo_wide)
                             .load(args, i / halo_wide, i < HALO * K);
        }

        mbarrier_wait(&shared.ring.empty[strip], (row - share.first + 1) % 2);
        UNROLL
        for (int i = 0; i < CHANNELS; i += 4)
            stage[i / 4][own] = {{tf32_bits(values[i]), tf32_bits(values[i + 1]),
                                  tf32_bits(values[i + 2]), tf32_bits(values[i + 3])}};
        UNROLL
        for (int turn = 0; turn < halo_turns; turn++) {
            const int i = turn * STRIP + own, channel = i / halo_wide;
            if (channel < CHANNELS)
                stage[channel / 4][STRIP + i % halo_wide].word[channel % 4] = tf32_bits(halo[turn]);
        }
        fence_for_async_readers();
        arrive_as_warp(&shared.ring.full[strip]);
    }
}

/* The first turn's sums are on the turntable already, and any second turn's are `rest`. */
INLINE void store_row(const Args *args, Shared &shared, const Share &share, idx row, int strip,
                      const float (&rest)[TURN_SUMS]) {
    auto &turntable = shared.turntables[strip];
    Turntable<TURN_FILTERS>::Share sums[TURNS];
    UNROLL
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn > 0) {
            named_barrier_wait(FIRST_CONSUMER + strip, WARPGROUP);
            turntable.put(rest);
        }
        named_barrier_wait(FIRST_CONSUMER + strip, WARPGROUP);
        turntable.take(sums[turn]);
    }
    UNROLL
    for (int which = 0; which < (PAIRED ? 1 : 2); which++) {
        const Pixel pixel(args, share, row, strip * STRIP + turned_position(which));
        if (pixel.y < 2 || row < share.first + 2 || pixel.image >= IMAGES ||
            pixel.x >= WIDTH - HALO)
            continue;
        UNROLL
        for (int turn = 0; turn < TURNS; turn++)
            turntable.store_share(sums[turn], which, share.first_filter + turn * TURN_FILTERS,
                                  (WIDTH - HALO) % 2 ? live_lanes<2>(pixel.x, WIDTH - HALO) : 3,
                                  [&](idx filter, lanes_t live, const float *values) {
                                      store(args, pixel.image, filter, pixel.y - 2, pixel.x, live,
                                            values);
                                  });
    }
}

INLINE void multiply_row(const Shared &shared, int strip, float (&sums)[3 * ROW_SUMS]) {
    const u64 pixels = matrix_descriptor(shared.pixels[strip], sizeof shared.pixels[0][0]);
    const u64 filters = matrix_descriptor(shared.filters, sizeof shared.filters[0][0][0]);
    pin(sums);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < STEPS * TAPS; i++)
        wgmma_tf32_from_shared(sums, pixels + i / TAPS * 2 * (STRIP + HALO) + i % TAPS,
                               filters + i * 2 * 3 * TILE_FILTERS);
    wgmma_commit();
}

INLINE void consume(const Args *args, Shared &shared, const Share &share) {
    float sums[3 * ROW_SUMS] = {}, rest[TURN_SUMS] = {};
    NO_UNROLL
    for (idx row = share.first; row < share.end; row++) {
        /* The shuffle tells the compiler that a warp agrees on this, as descriptors require, and
         * keeps it from working them all out ahead of the loop. */
        const int strip = shuffle(thread_index() / WARPGROUP - 1, 0);
        mbarrier_wait(&shared.ring.full[strip], (row - share.first) % 2);
        multiply_row(shared, strip, sums);
        store_row(args, shared, share, row - 1, strip, rest);
        wgmma_wait<0>();
        pin(sums);
        arrive_as_warp(&shared.ring.empty[strip]);

        named_barrier_wait(FIRST_CONSUMER + strip, WARPGROUP);
        shared.turntables[strip].put(sums);
        UNROLL
        for (int i = 0; i < TURN_SUMS; i++)
            rest[i] = sums[TURN_SUMS + i];
        UNROLL
        for (int i = 0; i < 3 * ROW_SUMS; i++)
            sums[i] = i < 2 * ROW_SUMS ? sums[i + ROW_SUMS] : 0;
        pin(sums);
        pin(rest);
    }
    store_row(args, shared, share, share.end - 1, thread_index() / WARPGROUP - 1, rest);
}

KERNEL(1) {
    const Args *args = &arguments;
    Shared &shared = shared_as<Shared>();
    const Share share(args);
    if (thread_index() == 0)
        shared.ring.init(STRIP / WARP, WARPGROUP / WARP);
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
