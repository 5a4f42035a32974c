/* Convolutions of any geometry, and products with one operand small enough to pack beforehand:
 *
 *     result[batch, image, y, x, filter] = sum over k, r, s of filters[batch, filter, (r, s), k] *
 *         pixels[batch, image, y * STRIDE_Y + r * DILATION_Y, x * STRIDE_X + s * DILATION_X, k]
 *
 * Any further taps are part of k, and a plain product has one tap. A block is one warpgroup, and
 * makes TILE_FILTERS filters for boxes of TILE_IMAGES x TILE_Y x TILE_X positions. For each slab of
 * k it stages the patch of pixels under the box once, and all taps read their fragments from it.
 * The next patch is in flight meanwhile, and other blocks use the tensor cores while this one
 * stores. */
#include "cuda/kernels/split.cuh"
#include "cuda/kernels/turn.cuh"

constexpr int TAPS = TAPS_Y * TAPS_X, GROUPS = 2 * STEPS, SLAB_K = GROUPS * GROUP_K;
constexpr int SUMS = TILE_FILTERS / 2, BOX = TILE_IMAGES * TILE_Y * TILE_X;
constexpr idx SLABS = pieces(K, SLAB_K), FILTER_TILES = pieces(FILTERS, TILE_FILTERS);
/* Unrolling makes every k a constant, but takes registers that the largest mma.sync tiles lack. */
constexpr int SLABS_UNROLLED = SLABS <= 3 && (ON_WGMMA || FRAGMENTS * SUMS < 128) ? SLABS : 1;

#define TILES_X pieces(WIDTH, TILE_X)
#define TILES_Y pieces(HEIGHT, TILE_Y)
#define BOXES (pieces(IMAGES, TILE_IMAGES) * TILES_Y * TILES_X)

constexpr int PATCH_Y = (TILE_Y - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
constexpr int PATCH_X = (TILE_X - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1;
constexpr int PATCH = TILE_IMAGES * PATCH_Y * PATCH_X;

/* The eight rows of a matrix are STRIDE_X pixels apart, so a patch row is stored by residue, which
 * puts them side by side: with a stride of 2, as 0 2 4 ... 1 3 5 ... */
constexpr int RESIDUE_PITCH = pieces(PATCH_X, STRIDE_X), ROW_PITCH = STRIDE_X * RESIDUE_PITCH;
constexpr int GROUP_PITCH = TILE_IMAGES * PATCH_Y * ROW_PITCH | 1;

INLINE constexpr int slot_in_row(int x) {
    return x % STRIDE_X * RESIDUE_PITCH + x / STRIDE_X;
}

typedef Group FilterSlab[TAPS][USED_PLANES][GROUPS][TILE_FILTERS];
typedef Group Patch[USED_PLANES][GROUPS][GROUP_PITCH];

constexpr int TURN_FILTERS = at_most(TILE_FILTERS, 32);

struct Shared {
    FilterSlab filters[KEEPS_FILTERS ? SLABS : 2];
    union { /* While a box is stored, the next one's first patch is still in registers. */
        Patch patches[2];
#if TURNED
        Turntable<TURN_FILTERS> turntables[2];
#endif
    };
};

struct Position {
    idx image, y, x;

    INLINE Position(idx image_, idx y_, idx x_) : image(image_), y(y_), x(x_) {}
};

INLINE Position corner_of(const Args *args, idx box) {
    return {QUOTIENT(box, TILES_X * TILES_Y) * TILE_IMAGES,
            QUOTIENT(box, TILES_X) % TILES_Y * TILE_Y, box % TILES_X * TILE_X};
}

/* A thread's share of a patch, on its way from memory. ALONG_K, neighbouring threads take the
 * groups of one pixel; otherwise each takes all the groups of its own pixels. */
struct PatchShare {
    static constexpr int ITEMS =
        ALONG_K ? pieces(PATCH * GROUPS, THREADS) : pieces(PATCH, THREADS) * GROUPS;
    float values[ITEMS][GROUP_K];

    static INLINE int group_of(int item) { return (ALONG_K ? thread_index() : item) % GROUPS; }

    static INLINE int pixel_of(int item) {
        return ALONG_K ? (item * THREADS + thread_index()) / GROUPS
                       : item / GROUPS * THREADS + thread_index();
    }

    INLINE void fetch(const Args *args, idx batch, idx box, idx slab) {
        const idx height = (HEIGHT - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
        const idx width = (WIDTH - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1;
        const Position corner = corner_of(args, box);
        UNROLL
        for (int item = 0; item < ITEMS; item++) {
            const int pixel = pixel_of(item);
            const idx image = corner.image + pixel / (PATCH_Y * PATCH_X);
            const idx y = corner.y * STRIDE_Y + pixel / PATCH_X % PATCH_Y;
            const idx x = corner.x * STRIDE_X + pixel % PATCH_X;
            const bool live = pixel < PATCH && image < IMAGES && y < height && x < width;
            UNROLL
            for (int i = 0; i < GROUP_K; i += K_LANES) {
                const idx k = slab * SLAB_K + group_of(item) * GROUP_K + i;
                load_pixels(args, batch, image, y, x, k,
                            K % SLAB_K == 0 ? (live ? (1U << K_LANES) - 1 : 0)
                                            : live_lanes<K_LANES>(k, K, live),
                            &values[item][i]);
            }
        }
    }

    INLINE void stage(Patch &patch, idx slab) {
        UNROLL
        for (int item = 0; item < ITEMS; item++) {
            const int pixel = pixel_of(item), group = group_of(item);
            Group planes[USED_PLANES];
            encode_group(K % SLAB_K ? slab * SLAB_K + group * GROUP_K : 0, K, values[item], planes);
            UNROLL
            for (int plane = 0; plane < USED_PLANES; plane++)
                if (pixel < PATCH)
                    patch[plane][group][pixel / PATCH_X * ROW_PITCH +
                                        slot_in_row(pixel % PATCH_X)] = planes[plane];
        }
    }
};

INLINE void copy_filters(void *to, const FilterSlab *from, int slabs) {
    const int groups = slabs * (int)(sizeof(FilterSlab) / sizeof(Group));
    UNROLL
    for (int first = 0; first < groups; first += THREADS)
        if (first + THREADS <= groups || first + thread_index() < groups)
            copy_async((Group *)to + first + thread_index(),
                       (const Group *)from + first + thread_index());
}

typedef u32 Fragments[FRAGMENTS][USED_PLANES][4];
typedef float Sums[FRAGMENTS][SUMS];

/* Adds the products of one step of k, whose filters start at `b`. */
INLINE void multiply_step(Fragments &a, const Group (&b)[USED_PLANES][GROUPS][TILE_FILTERS],
                          int step, Sums &sums) {
#if ON_WGMMA
    UNROLL
    for (int i = 0; i < FRAGMENTS * USED_PLANES; i++)
        pin(a[i / USED_PLANES][i % USED_PLANES]);
    const u64 descriptor = matrix_descriptor(b, sizeof b[0][0]) + 2 * step * TILE_FILTERS;
    wgmma_fence();
    UNROLL
    for (int i = 0; i < USED_PRODUCTS * FRAGMENTS; i++) {
        const int fragment = i % FRAGMENTS, product = i / FRAGMENTS;
        wgmma(sums[fragment], a[fragment][plane_of_a(product)],
              descriptor + plane_of_b(product) * GROUPS * TILE_FILTERS);
    }
    wgmma_commit();
    wgmma_wait<1>(); /* The other set of fragments is free again. */
#else
    const int lane = thread_index() % WARP;
    UNROLL
    for (int filter = 0; filter < TILE_FILTERS; filter += 16) {
        u32 words[USED_PLANES][4];
        UNROLL
        for (int plane = 0; plane < USED_PLANES; plane++)
            load_matrices(words[plane],
                          &b[plane][2 * step + lane / 8 % 2][filter + lane / 16 * 8 + lane % 8]);
        UNROLL
        for (int i = 0; i < USED_PRODUCTS * FRAGMENTS * 2; i++) {
            const int half = i % 2, fragment = i / 2 % FRAGMENTS, product = i / 2 / FRAGMENTS;
            const u32 *pair = &words[plane_of_b(product)][2 * half];
            mma((float(&)[4])sums[fragment][filter / 2 + 4 * half],
                a[fragment][plane_of_a(product)], pair[0], pair[1]);
        }
    }
#endif
}

INLINE void settle(Sums &sums) {
#if ON_WGMMA
    wgmma_wait<0>();
    UNROLL
    for (int fragment = 0; fragment < FRAGMENTS; fragment++)
        pin(sums[fragment]);
#endif
}

/* Calls `meanwhile` once the tensor cores have work. `rows` are the slots, at the first tap, of the
 * rows that this lane names to load_matrices. */
template <class Work>
INLINE void multiply_slab(const Patch &patch, const FilterSlab &filters,
                          const int (&rows)[FRAGMENTS], Sums &sums, Work meanwhile) {
    const int lane = thread_index() % WARP;
    Fragments a[2];
    settle(sums);
    UNROLL
    for (int turn = 0; turn < TAPS * STEPS; turn++) {
        const int tap = turn / STEPS, step = turn % STEPS, x = tap % TAPS_X * DILATION_X;
        const int shift = tap / TAPS_X * DILATION_Y * ROW_PITCH + slot_in_row(x);
        UNROLL
        for (int i = 0; i < FRAGMENTS * USED_PLANES; i++)
            load_matrices(
                a[turn % 2][i / USED_PLANES][i % USED_PLANES],
                &patch[i % USED_PLANES][2 * step + lane / 16][rows[i / USED_PLANES] + shift]);
        multiply_step(a[turn % 2], filters[tap], step, sums);
        if (turn == 0)
            meanwhile();
    }
    settle(sums);
}

/* The `place`-th position of a box. */
struct Output : Position {
    bool exists;

    INLINE Output(const Args *args, Position corner, int place)
        : Position{corner.image + place / (TILE_Y * TILE_X), corner.y + place / TILE_X % TILE_Y,
                   corner.x + place % TILE_X},
          exists(place < BOX && image < IMAGES && y < HEIGHT && x < WIDTH) {}
};

#if TURNED
/* Alternating between two turntables makes one barrier a turn enough. */
INLINE void store_box(const Args *args, idx batch, idx box, idx first_filter, const Sums &sums) {
    constexpr int turns = TILE_FILTERS / TURN_FILTERS;
    const Position corner = corner_of(args, box);
    sync_block();
    UNROLL
    for (int turn = 0; turn < FRAGMENTS * turns; turn++) {
        auto &turntable = shared_as<Shared>().turntables[turn % 2];
        Turntable<TURN_FILTERS>::Share share;
        turntable.put(&sums[turn / turns][turn % turns * TURN_FILTERS / 2]);
        sync_block();
        turntable.take(share);
        if (turn == FRAGMENTS * turns - 1)
            sync_block();
        UNROLL
        for (int which = 0; which < (PAIRED ? 1 : 2); which++) {
            const Output at(args, corner, turn / turns * 64 + turned_position(which));
            if (at.exists)
                turntable.store_share(share, which, first_filter + turn % turns * TURN_FILTERS,
                                      WIDTH % 2 ? live_lanes<2>(at.x, WIDTH) : 3,
                                      [&](idx filter, lanes_t live, const float *values) {
                                          store(args, batch, at.image, at.y, at.x, filter, live,
                                                values);
                                      });
        }
    }
}
#else
INLINE void store_box(const Args *args, idx batch, idx box, idx first_filter, const Sums &sums) {
    /* With mma.sync there are no registers for addresses that are worked out ahead of the loop. */
    const int thread = ON_WGMMA ? thread_index() : opaque(thread_index()), lane = thread % WARP;
    const Position corner = corner_of(args, box);
    UNROLL
    for (int row = 0; row < 2 * FRAGMENTS; row++) {
        const Output at(args, corner, row / 2 * 64 + thread / WARP * 16 + row % 2 * 8 + lane / 4);
        UNROLL
        for (int i = 0; i < SUMS; i += 4) {
            const idx filter = first_filter + 2 * i + lane % 4 * 2;
            store(args, batch, at.image, at.y, at.x, filter,
                  live_lanes<2>(filter, FILTERS, at.exists), &sums[row / 2][i + row % 2 * 2]);
        }
    }
}
#endif

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    Shared &shared = shared_as<Shared>();
    /* Neighbouring blocks share pixels. Each keeps to one tile of filters, and takes every
     * WORKERS-th box. */
    const idx filter_tile = block_index() % FILTER_TILES,
              batch = block_index() / FILTER_TILES / WORKERS;
    const idx first_box = block_index() / FILTER_TILES % WORKERS;
    const FilterSlab *filters =
        (const FilterSlab *)PACKED + (i64)(batch * FILTER_TILES + filter_tile) * SLABS;

    int rows[FRAGMENTS];
    UNROLL
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        const int place =
            at_most(64 * fragment + thread_index() / WARP * 16 + thread_index() % 16, BOX - 1);
        rows[fragment] =
            (place / (TILE_Y * TILE_X) * PATCH_Y + place / TILE_X % TILE_Y * STRIDE_Y) * ROW_PITCH +
            place % TILE_X;
    }

    PatchShare share;
    copy_filters(shared.filters, filters, KEEPS_FILTERS ? SLABS : 1);
    share.fetch(args, batch, first_box, 0);
    int buffer = 0;
    NO_UNROLL
    for (idx box = first_box; box < BOXES; box += WORKERS) {
        Sums sums = {};
        UNROLL_BY(SLABS_UNROLLED)
        for (idx slab = 0; slab < SLABS; slab++, buffer ^= 1) {
            share.stage(shared.patches[buffer], slab);
            await_copies();
#if ON_WGMMA
            fence_for_async_readers();
#endif
            sync_block();

            const auto fetch_next = [&] {
                const bool last = slab == SLABS - 1;
                /* Past the last box every pixel is dead. */
                share.fetch(args, batch, last ? box + WORKERS : box, last ? 0 : slab + 1);
                if (!KEEPS_FILTERS)
                    copy_filters(shared.filters[buffer ^ 1], filters + (last ? 0 : slab + 1), 1);
            };

            /* The tensor cores truncate, so a long float32 sum adds each slab with rounding. */
            Sums part = {};
            multiply_slab(shared.patches[buffer], shared.filters[KEEPS_FILTERS ? slab : buffer],
                          rows, RESTARTS ? part : sums, fetch_next);
            UNROLL
            for (int i = 0; RESTARTS && i < FRAGMENTS * SUMS; i++)
                sums[i / SUMS][i % SUMS] += part[i / SUMS][i % SUMS];
        }
        store_box(args, batch, box, filter_tile * TILE_FILTERS, sums);
    }
    await_copies();
}
