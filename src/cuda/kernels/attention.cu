/* An attention (ir/attention.h) on mma.sync, whose scores never leave registers.
 *
 * Each warp of a block has 16 queries, and all meet the keys and values TILE_KEYS at a time. The
 * next tile is fetched into registers while this one, in shared memory, is multiplied. A fragment
 * of sums has the layout of half an operand, so the weights go straight into the second product.
 * Each query keeps the highest score so far, and sums that are scaled down whenever that rises.
 *
 * With SKIPS, a warp passes over a tile whose weights are zero whatever the dots are. */
#include "cuda/kernels/split.cuh"

constexpr int WARPS = THREADS / WARP, TILE_QUERIES = 16 * WARPS;
constexpr int QUERY_PART = 32; /* As many as are fetched at once. */

/* Rows of LENGTH features, padded with zeros, in each plane. Eight rows cover all the banks. */
template <int ROWS, int LENGTH> struct Operand {
    static constexpr int PADDED = (LENGTH + 15) / 16 * 16;
    alignas(16) u32 words[ROWS][USED_PLANES * PADDED / 2 + 4];

    INLINE const u32 *at(int row, int plane, int feature) const {
        return &words[row][(plane * PADDED + feature) / 2];
    }
};

struct Shared {
    Operand<QUERY_PART, FEATURES> queries[TILE_QUERIES / QUERY_PART];
    Operand<TILE_KEYS, FEATURES> keys;
    Operand<TILE_KEYS, WIDTH> values;
    u32 tainted[WARPS]; /* Whether a value that the warp staged is not finite. */
};

constexpr int DEPTH = Operand<1, FEATURES>::PADDED, COLUMNS = Operand<1, WIDTH>::PADDED;

/* A thread's share of an Operand, as quads of four consecutive features. */
template <auto LOAD_HOOK, int ROWS, int LENGTH> struct Slab {
    static constexpr int PER_ROW = Operand<ROWS, LENGTH>::PADDED / 4;
    static constexpr int QUADS = (ROWS * PER_ROW + THREADS - 1) / THREADS;
    float quads[QUADS][4];

    /* False past the last quad. */
    static INLINE bool locate(int quad, int &row, int &feature) {
        const int place = quad * THREADS + opaque(thread_index());
        row = place / PER_ROW;
        feature = place % PER_ROW * 4;
        return ROWS * PER_ROW % THREADS == 0 || row < ROWS;
    }

    INLINE void fetch(const Args *args, idx batch, idx first, idx extent) {
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            int row, feature;
            const bool exists = locate(i, row, feature) && first + row < extent;
            LOAD_HOOK(args, batch, first + row, feature, live_lanes<4>(feature, LENGTH, exists),
                      quads[i]);
        }
    }

    /* Returns whether some element is not finite. */
    INLINE bool stage(Operand<ROWS, LENGTH> &to, idx first, idx extent) {
        bool tainted = false;
        UNROLL
        for (int i = 0; i < QUADS; i++) {
            int row, feature;
            if (!locate(i, row, feature))
                continue;
            float(&x)[4] = quads[i];
            zero_from(feature, first + row < extent ? LENGTH : 0, x);
            UNROLL
            for (int e = 0; e < 4; e++)
                tainted |= !(fabsf(x[e]) < INFINITE);
            u32 low[PLANES], high[PLANES];
            encode_pair(x[0], x[1], low);
            encode_pair(x[2], x[3], high);
            UNROLL
            for (int plane = 0; plane < USED_PLANES; plane++)
                *(Vector<u32, 2> *)to.at(row, plane, feature) = {{low[plane], high[plane]}};
        }
        return tainted;
    }
};

/* Adds the products of 16 rows of a with all of b, over the 16 k from `k` on. Those are features of
 * the keys, but rows of the values (K_DOWN). */
template <bool K_DOWN, int FRAGMENTS, class B>
INLINE void multiply(float (&sums)[FRAGMENTS][4], const u32 (&a)[USED_PLANES][4], const B &from,
                     int k) {
    const int lane = thread_index() % WARP, n_part = lane / 16 * 8, k_part = k + lane / 8 % 2 * 8;
    UNROLL
    for (int n = 0; n < 8 * FRAGMENTS; n += 16) {
        u32 b[USED_PLANES][4];
        UNROLL
        for (int plane = 0; plane < USED_PLANES; plane++) {
            if (K_DOWN)
                load_matrices_transposed(b[plane], from.at(k_part + lane % 8, plane, n + n_part));
            else
                load_matrices(b[plane], from.at(n + n_part + lane % 8, plane, k_part));
        }
        UNROLL
        for (int half = 0; half < 2; half++) {
            /* Truncation would make a float32 sum drift, so each step is added with rounding. */
            float step[4] = {}, (&sum)[4] = sums[n / 8 + half];
            UNROLL
            for (int product = 0; product < USED_PRODUCTS; product++) {
                const u32 *words = &b[plane_of_b(product)][2 * half];
                mma(IS_SPLIT ? step : sum, a[plane_of_a(product)], words[0], words[1]);
            }
            UNROLL
            for (int e = 0; IS_SPLIT && e < 4; e++)
                sum[e] += step[e];
        }
    }
}

INLINE bool any_in_warp(bool truth) {
    u32 any = truth;
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2)
        any |= shuffle(any, thread_index() % WARP ^ distance);
    return any;
}

INLINE void note_taint(Shared &shared, bool own) {
    const bool any = SKIPS && any_in_warp(own);
    if (SKIPS && thread_index() % WARP == 0)
        shared.tainted[thread_index() / WARP] = any;
}

/* Over the four lanes that share a query. */
template <auto COMBINE> INLINE float across_quad(float x) {
    x = COMBINE(x, shuffle(x, thread_index() % WARP ^ 1));
    return COMBINE(x, shuffle(x, thread_index() % WARP ^ 2));
}

INLINE float weight_of(float shifted_score) {
    return fast_exp2(shifted_score * 0x1.715476p0f);
}

/* One thread's part of a warp's queries: `query`, and the one 8 after it. */
struct Rows {
    idx batch, query;
    float peak[2] = {-INFINITE, -INFINITE}, sum[2] = {};
    float mixed[COLUMNS / 8][4] = {};
};

typedef float Scores[TILE_KEYS / 8][4];
#define NO_WEIGHT (SOFTMAX ? -INFINITE : 0.0f)

/* Turns dots into scores. Past the last query or key they have no weight. */
INLINE void score_tile(const Args *args, const Rows &rows, idx first_key, Scores &scores) {
    UNROLL
    for (int i = 0; i < TILE_KEYS / 4; i++) {
        const idx query = rows.query + i % 2 * 8,
                  key = first_key + i / 2 * 8 + thread_index() % 4 * 2;
        const lanes_t live = query < QUERIES ? first_lanes(KEYS - key, 2) : 0;
        float *const pair = &scores[i / 2][i % 2 * 2];
        score(args, rows.batch, query, key, live, pair, pair);
        pair[0] = live & 1 ? pair[0] : NO_WEIGHT;
        pair[1] = live & 2 ? pair[1] : NO_WEIGHT;
    }
}

/* A score that a NaN dot leaves alone depends on no dot. Even no weight passes on a bad value. */
INLINE bool is_hidden(const Args *args, const Shared &shared, const Rows &rows, idx first_key) {
    Scores scores;
    UNROLL
    for (int i = 0; i < TILE_KEYS / 2; i++)
        scores[i / 4][i % 4] = NOT_A_NUMBER;
    score_tile(args, rows, first_key, scores);
    bool matters = shared.tainted[thread_index() % WARPS];
    UNROLL
    for (int i = 0; i < TILE_KEYS / 2; i++)
        matters |= scores[i / 4][i % 4] != NO_WEIGHT;
    return !any_in_warp(matters);
}

INLINE void weigh(Rows &rows, Scores &scores) {
    UNROLL
    for (int row = 0; row < 2; row++) {
        float peak = rows.peak[row];
        UNROLL
        for (int i = 0; i < TILE_KEYS / 4; i++)
            peak = v_max(peak, scores[i / 2][2 * row + i % 2]);
        peak = across_quad<v_max>(peak);
        const float base = peak == -INFINITE ? 0 : peak, rescale = weight_of(rows.peak[row] - base);
        float sum = 0;
        UNROLL
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            float &x = scores[i / 2][2 * row + i % 2];
            sum += x = weight_of(x - base);
        }
        rows.peak[row] = peak;
        rows.sum[row] = fmaf(rows.sum[row], rescale, sum);
        UNROLL
        for (int i = 0; i < COLUMNS / 4; i++)
            rows.mixed[i / 2][2 * row + i % 2] *= rescale;
    }
}

INLINE void attend(const Args *args, const Shared &shared, Rows &rows, idx first_key) {
    const int warp = thread_index() / WARP, lane = thread_index() % WARP;
    const auto &queries = shared.queries[16 * warp / QUERY_PART];
    Scores scores = {};
    u32 a[USED_PLANES][4];
    NO_UNROLL
    for (int k = 0; k < DEPTH; k += 16) {
        UNROLL
        for (int plane = 0; plane < USED_PLANES; plane++)
            load_matrices(a[plane],
                          queries.at(16 * warp % QUERY_PART + lane % 16, plane, k + lane / 16 * 8));
        multiply<false>(scores, a, shared.keys, k);
    }
    score_tile(args, rows, first_key, scores);
    if (SOFTMAX)
        weigh(rows, scores);
    UNROLL
    for (int k = 0; k < TILE_KEYS; k += 16) {
        UNROLL
        for (int word = 0; word < 4; word++) {
            const float *const pair = &scores[k / 8 + word / 2][word % 2 * 2];
            u32 planes[PLANES];
            encode_pair(pair[0], pair[1], planes);
            UNROLL
            for (int plane = 0; plane < USED_PLANES; plane++)
                a[plane][word] = planes[plane];
        }
        multiply<true>(rows.mixed, a, shared.values, k);
    }
}

INLINE void store_rows(const Args *args, const Rows &rows) {
    UNROLL
    for (int row = 0; row < 2; row++) {
        const float sum = across_quad<v_add>(rows.sum[row]),
                    scale = SOFTMAX && sum != 0 ? 1 / sum : 1;
        const float log_sum[] = {rows.peak[row] + logf(sum), rows.peak[row] + logf(sum)};
        const idx query = rows.query + 8 * row;
        UNROLL
        for (int j = 0; j < COLUMNS / 8; j++) {
            const int feature = 8 * j + thread_index() % 4 * 2;
            const float mixed[] = {rows.mixed[j][2 * row] * scale,
                                   rows.mixed[j][2 * row + 1] * scale};
            store(args, rows.batch, query, feature, live_lanes<2>(feature, WIDTH, query < QUERIES),
                  mixed, log_sum);
        }
    }
}

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    Shared &shared = shared_as<Shared>();
    const int warp = thread_index() / WARP, lane = thread_index() % WARP;
    /* Later queries go first, since a causal mask leaves them the most to do. */
    const idx tiles = pieces(QUERIES, TILE_QUERIES);
    const idx first_query = (tiles - 1 - block_index() % tiles) * TILE_QUERIES;
    Rows rows = {block_index() / tiles, first_query + 16 * warp + lane / 4};

    NO_UNROLL
    for (int part = 0; part < TILE_QUERIES / QUERY_PART; part++) {
        Slab<load_query, QUERY_PART, FEATURES> queries;
        queries.fetch(args, rows.batch, first_query + part * QUERY_PART, QUERIES);
        queries.stage(shared.queries[part], first_query + part * QUERY_PART, QUERIES);
    }
    Slab<load_key, TILE_KEYS, FEATURES> keys;
    Slab<load_value, TILE_KEYS, WIDTH> values;
    keys.fetch(args, rows.batch, 0, KEYS);
    values.fetch(args, rows.batch, 0, KEYS);
    NO_UNROLL
    for (idx first_key = 0; first_key < KEYS; first_key += TILE_KEYS) {
        sync_block();
        keys.stage(shared.keys, first_key, KEYS);
        note_taint(shared, values.stage(shared.values, first_key, KEYS));
        sync_block();
        keys.fetch(args, rows.batch, first_key + TILE_KEYS, KEYS);
        values.fetch(args, rows.batch, first_key + TILE_KEYS, KEYS);
        if (first_query + 16 * warp < QUERIES &&
            !(SKIPS && is_hidden(args, shared, rows, first_key)))
            attend(args, shared, rows, first_key);
    }
    store_rows(args, rows);
}
