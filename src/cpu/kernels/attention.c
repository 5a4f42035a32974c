/* An attention (ir/attention.h), whose scores never leave L1.
 *
 * A task is up to TASK_ROWS queries of one batch entry. It meets the keys and values BLOCK_KEYS at
 * a time, and takes a STRIP of queries through both products before it starts the next. Each query
 * keeps the highest score so far, and sums that are scaled down whenever that rises.
 *
 * Keys and values are packed into panels, or for a few queries are read where they lie (IN_PLACE).
 * With SKIPS, a strip leaves out the keys at either end of a block whose weights must be zero.
 * With PAIRS, bfloat16 factors that are neighbours in a sum are joined, two to a word. */
#include "cpu/kernels/pack.h"

#define ROUNDED_UP(count, multiple) (((count) + (multiple)-1) / (multiple) * (multiple))
#define QUERY_STRIDE (ROUNDED_UP(FEATURES, LANES) + LANES)
#define MIXED_STRIDE ROUNDED_UP(WIDTH, VALUE_PANEL)
#define SCORE_STRIDE (BLOCK_KEYS + LANES)
#define KEY_PANEL_FLOATS (FEATURES * KEY_PANEL + LANES)
#define VALUE_PANEL_FLOATS (BLOCK_KEYS * VALUE_PANEL + LANES)

#define NO_WEIGHT (SOFTMAX ? -INFINITE : 0) /* As a score. */
#define WORDS_FOR(count) (PAIRS ? ((count) + 1) / 2 : (count))

/* v_exp_bounded gives zero from here down. */
#define NEGLIGIBLE (-88.0F)

/* One thread's. Rows count from the task's first, and keys from the block's. */
typedef struct Scratch {
    vf peak[MOST_ROWS];                /* The same in all lanes. */
    vf sum[MOST_ROWS];                 /* Of exp(score - peak), lane by lane. */
    vf rescale[STRIP];                 /* What the latest block's peak does to earlier sums. */
    float scores[STRIP][SCORE_STRIDE]; /* Dots, then scores, then weights. */
    float queries[MOST_ROWS][QUERY_STRIDE];
    float mixed[MOST_ROWS][MIXED_STRIDE];
    float keys[BLOCK_KEYS / KEY_PANEL][KEY_PANEL_FLOATS];
    float values[MIXED_STRIDE / VALUE_PANEL][VALUE_PANEL_FLOATS];
} Scratch;

/* Some queries and the keys that they see. `row` and `first_key` lead back to the scratch. */
typedef struct Strip {
    idx batch, query, count, row;
    idx first_key;
    Range keys;
} Strip;

typedef struct Task {
    idx batch;
    Range queries;
} Task;

/* Later queries go first, since a causal mask leaves them the most to do. */
INLINE Task task_at(const Args *args, idx number) {
    const idx parts = blocks_in(QUERIES, TASK_ROWS);
    return (Task){number / parts, block_of(parts - 1 - number % parts, TASK_ROWS, QUERIES)};
}

/* Some of an operand's `extent` positions, each with `width` features. */
INLINE Source source_of(LoadHook *load, bool along_features, idx batch, Range positions, idx extent,
                        idx width) {
    const Range features = {0, width};
    return along_features ? (Source){load, 1, width, batch, positions, features}
                          : (Source){load, 1, extent, batch, features, positions};
}

/* What is packed at the start of a block. Only a task's first block has queries. */
typedef struct Block {
    Source queries, keys, values;
} Block;

INLINE Block block_at(const Args *args, Task task, idx first_key) {
    const Range keys = {first_key, least(first_key + BLOCK_KEYS, KEYS)};
    Block block = {
        source_of(load_query, QUERY_ALONG_FEATURES, task.batch, task.queries, QUERIES, FEATURES),
        source_of(load_key, KEY_ALONG_FEATURES, task.batch, keys, KEYS, FEATURES),
        source_of(load_value, VALUE_ALONG_FEATURES, task.batch, keys, KEYS, WIDTH)};
    block.queries.lines.end = first_key ? block.queries.lines.first : block.queries.lines.end;
    return block;
}

INLINE void pack(const Args *args, Source from, bool lines_become_rows, Panels to) {
    if (lines_become_rows)
        pack_lines(args, from, to);
    else
        pack_transposed(args, from, to);
}

/* Fetches the first `count` lines that are left of what is to be packed soon. */
INLINE void prefetch_lines(const Args *args, Source *coming, idx count) {
    for (; count > 0 && coming->lines.first < coming->lines.end; count--, coming->lines.first++)
        FOR_PIECES (piece, coming->run_length, coming->places)
            load_piece(PREFETCHING(args), *coming, coming->lines.first, piece);
}

/* Rounds the first `length` floats of each row to bfloat16, and joins neighbours. */
static __attribute__((noinline, unused)) void pair_across(float *start, idx rows, idx stride,
                                                          idx length) {
    for (; rows; rows--, start += stride)
        for (idx at = 0; at < length; at += 2 * LANES)
            v_store(start + at / 2,
                    v_round_to_pairs(
                        v_load_lanes(start + at, lanes_below(length - at)),
                        v_load_lanes(start + at + LANES, lanes_below(length - at - LANES))));
}

/* Joins each even row of a panel with the next. They hold bfloat16 values already. */
INLINE void pair_down(float *panel, idx rows, idx width) {
    for (idx row = 0; row < rows; row += 2)
        for (idx at = 0; at < width; at += LANES) {
            const vf next = row + 1 < rows ? v_load(panel + (row + 1) * width + at) : v_splat(0);
            v_store(panel + row / 2 * width + at, as_pairs(v_load(panel + row * width + at), next));
        }
}

#if IN_PLACE

INLINE vf load_features(const Args *args, LoadHook *load, idx batch, idx key, idx at, idx width) {
    const lanes_t live = lanes_below(width - at);
    vf x;
    load(args, batch, key, 0, 0, at, live, (float *)&x);
    return v_where(lanes_as_mask(live), x, v_splat(0));
}

INLINE void form_dots(const Args *args, Scratch *scratch, Strip strip) {
    const float *const query = scratch->queries[strip.row];
    for (idx first = strip.keys.first; first < strip.keys.end; first += LANES) {
        vf sums[LANES] = {0};
        for (idx i = 0; i < least(LANES, strip.keys.end - first); i++) {
            vf sum = {0};
            PRAGMA(GCC unroll 8)
            for (idx at = 0; at < FEATURES; at += LANES)
                sum =
                    v_fma(v_load_lanes(query + at, lanes_from(at, FEATURES)),
                          load_features(args, load_key, strip.batch, first + i, at, FEATURES), sum);
            sums[i] = sum;
        }
        UNROLL
        for (int i = 0; i < LANES - 1; i++) {
            /* A tree, whose levels follow one another around the array. */
            const vf a = sums[2 * i % LANES], b = sums[(2 * i + 1) % LANES];
            sums[i] = v_unzip(a, b, 0) + v_unzip(a, b, 1);
        }
        v_store(&scratch->scores[0][first - strip.first_key], sums[LANES - 2]);
    }
}

INLINE void mix_values(const Args *args, Scratch *scratch, Strip strip) {
    for (idx column = 0; column < WIDTH; column += VALUE_PANEL) {
        vf sums[VALUE_PANEL / LANES] = {0};
        for (idx key = strip.keys.first; key < strip.keys.end; key++) {
            const vf weight = v_splat(scratch->scores[0][key - strip.first_key]);
            UNROLL
            for (idx j = 0; j < VALUE_PANEL / LANES; j++)
                sums[j] = v_fma(
                    weight,
                    load_features(args, load_value, strip.batch, key, column + j * LANES, WIDTH),
                    sums[j]);
        }
        UNROLL
        for (idx j = 0; j < VALUE_PANEL / LANES; j++) {
            float *const mixed = &scratch->mixed[strip.row][column + j * LANES];
            v_store(mixed, v_fma(v_load(mixed), scratch->rescale[0], sums[j]));
        }
    }
}

#else

/* c[i, j] becomes the sum over k of a[i, k] * b[k, j], for a strip and `vectors` of columns, plus
 * rescale[i] times itself if that is given. */
INLINE void multiply_strip(int vectors, float *c, idx c_stride, const vf *rescale, const float *a,
                           idx a_stride, const float *b, idx b_stride, idx depth) {
    vf sums[STRIP][KEY_PANEL / LANES];
    UNROLL
    for (int i = 0; i < STRIP * vectors; i++)
        sums[i / vectors][i % vectors] = v_splat(0);
    PRAGMA(GCC unroll 2)
    for (idx k = 0; k < depth; k++) {
        UNROLL
        for (int i = 0; i < STRIP; i++) {
            UNROLL
            for (idx j = 0; j < vectors; j++)
                sums[i][j] = (PAIRS ? v_fma_pairs : v_fma)(
                    v_splat(a[i * a_stride + k]), v_load(b + k * b_stride + j * LANES), sums[i][j]);
        }
    }
    UNROLL
    for (int i = 0; i < STRIP; i++) {
        UNROLL
        for (idx j = 0; j < vectors; j++) {
            float *const to = c + i * c_stride + j * LANES;
            v_store(to, rescale ? v_fma(v_load(to), rescale[i], sums[i][j]) : sums[i][j]);
        }
    }
}

/* Amid other code a compiler may spill one of a tile's sums. */
#define APART static __attribute__((noinline))

/* A softmax magnifies the rounding of a dot, so a wide head's is added up in short runs. */
#define DOT_RUN 128

INLINE void dots_of(int vectors, float *dots, const float *queries, const float *keys) {
    const idx words = WORDS_FOR(FEATURES);
    multiply_strip(vectors, dots, SCORE_STRIDE, 0, queries, QUERY_STRIDE, keys, KEY_PANEL,
                   least(words, DOT_RUN));
    vf ones[STRIP];
    for (int i = 0; i < STRIP; i++)
        ones[i] = v_splat(1);
    for (idx k = DOT_RUN; k < words; k += DOT_RUN)
        multiply_strip(vectors, dots, SCORE_STRIDE, ones, queries + k, QUERY_STRIDE,
                       keys + k * KEY_PANEL, KEY_PANEL, least(words - k, DOT_RUN));
}

APART void dots_of_panel(float *dots, const float *queries, const float *keys) {
    dots_of(KEY_PANEL / LANES, dots, queries, keys);
}

APART void dots_of_vector(float *dots, const float *queries, const float *keys) {
    dots_of(1, dots, queries, keys);
}

APART void mix_panel(float *mixed, const Scratch *scratch, idx key, const float *values, idx keys) {
    multiply_strip(VALUE_PANEL / LANES, mixed, MIXED_STRIDE, scratch->rescale,
                   &scratch->scores[0][key], SCORE_STRIDE, values, VALUE_PANEL, WORDS_FOR(keys));
}

INLINE void form_dots(const Args *args, Scratch *scratch, Strip strip) {
    const idx end = strip.keys.end - strip.first_key;
    for (idx key = strip.keys.first - strip.first_key; key < end;) {
        const bool whole = key % KEY_PANEL == 0 && end - key > KEY_PANEL - LANES;
        (whole ? dots_of_panel : dots_of_vector)(&scratch->scores[0][key],
                                                 scratch->queries[strip.row],
                                                 &scratch->keys[key / KEY_PANEL][key % KEY_PANEL]);
        key += whole ? KEY_PANEL : LANES;
    }
}

INLINE void mix_values(const Args *args, Scratch *scratch, Strip strip) {
    const idx key = strip.keys.first - strip.first_key;
    if (PAIRS)
        pair_across(&scratch->scores[0][key], strip.count, SCORE_STRIDE, range_size(strip.keys));
    for (idx panel = 0; panel < MIXED_STRIDE / VALUE_PANEL; panel++)
        mix_panel(&scratch->mixed[strip.row][panel * VALUE_PANEL], scratch, key,
                  &scratch->values[panel][WORDS_FOR(key) * VALUE_PANEL], range_size(strip.keys));
}

#endif

INLINE vf v_greatest_across(vf x) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2)
        x = v_at_least(x, v_exchange(x, distance));
    return x;
}

/* The greatest magnitude in `rows` rows of `length` floats, or NaN unless all are finite. */
static __attribute__((noinline, unused)) float magnitude_in(const float *start, idx rows,
                                                            idx stride, idx length) {
    vf greatest = {0}, taint = {0};
    for (idx row = 0; row < rows; row++) {
        vf in_row = {0}, row_taint = {0};
        for (idx at = 0; at < length; at += LANES) {
            const vf x = v_load_lanes(start + row * stride + at, lanes_from(at, length));
            in_row = v_at_least(in_row, v_abs(x));
            row_taint += x - x;
        }
        greatest = v_at_least(greatest, in_row);
        taint += row_taint;
    }
    return v_greatest_across(greatest)[0] + v_sum_across(taint);
}

/* No dot with a key of the packed block exceeds this. It is NaN if one might not be finite, and
 * zero if a value is not finite, as even a weight of zero passes that on. */
INLINE float limit_of_dots(const Scratch *scratch, float query_magnitude, idx keys) {
    float limit = 0x1p-60F, taint = 0;
    for (idx key = 0; key < keys; key += KEY_PANEL)
        limit += 2 * FEATURES * query_magnitude *
                 magnitude_in(scratch->keys[key / KEY_PANEL], FEATURES, KEY_PANEL,
                              least(KEY_PANEL, keys - key));
    for (idx column = 0; column < WIDTH; column += VALUE_PANEL)
        taint += 0 * magnitude_in(scratch->values[column / VALUE_PANEL], keys, VALUE_PANEL,
                                  least(VALUE_PANEL, WIDTH - column));
    return taint == 0 ? limit + (limit - limit) : 0;
}

/* Whether a vector of keys has no weight for any query of the strip, whatever their dots are. */
INLINE bool is_hidden(const Args *args, const Scratch *scratch, Strip strip, idx key, float limit) {
    const lanes_t live = lanes_below(KEYS - key);
    for (idx i = strip.count - 1; i >= 0; i--) {
        vb hidden = ~(vb){0};
        UNROLL
        for (int sign = -1; sign <= 1; sign += 2) {
            vf dot = v_splat((float)sign * limit), extreme;
            score(args, strip.batch, strip.query + i, key, live, (float *)&dot, (float *)&extreme);
            hidden &= SOFTMAX ? (extreme == -INFINITE) |
                                    (extreme - scratch->peak[strip.row + i] < NEGLIGIBLE)
                              : extreme == 0;
        }
        if (~mask_as_lanes(hidden) & live)
            return false;
    }
    return true;
}

INLINE Range visible_keys(const Args *args, const Scratch *scratch, Strip strip, float limit) {
    Range keys = strip.keys;
    NO_UNROLL
    for (int from_start = 0; from_start < 2; from_start++) {
        while (keys.first < keys.end) {
            const idx key = from_start ? keys.first : (keys.end - 1) & -LANES;
            if (!is_hidden(args, scratch, strip, key, limit))
                break;
            keys = from_start ? (Range){key + LANES, keys.end} : (Range){keys.first, key};
        }
    }
    return keys;
}

/* Turns a vector of dots into scores, which have no weight in dead lanes. */
INLINE vf score_in_place(const Args *args, Strip strip, idx i, idx key, lanes_t live, float *dots) {
    vf scores;
    score(args, strip.batch, strip.query + i, key, live, dots, (float *)&scores);
    scores = v_where(lanes_as_mask(live), scores, v_splat(NO_WEIGHT));
    v_store(dots, scores);
    return scores;
}

/* Turns the strip's dots into weights. A NaN is no peak, but it reaches the sum. */
INLINE void weigh(const Args *args, Scratch *scratch, Strip strip) {
    vf peaks[STRIP];
    for (idx i = 0; i < strip.count; i++) {
        float *dots = &scratch->scores[i][strip.keys.first - strip.first_key];
        vf peak = scratch->peak[strip.row + i];
        idx key = strip.keys.first;
        for (; key + LANES <= strip.keys.end; key += LANES, dots += LANES)
            peak = v_at_least(peak, score_in_place(args, strip, i, key, ALL_LANES, dots));
        if (key < strip.keys.end)
            peak = v_at_least(
                peak, score_in_place(args, strip, i, key, lanes_below(strip.keys.end - key), dots));
        peaks[i] = v_greatest_across(peak);
    }
    for (idx i = 0; SOFTMAX && i < strip.count; i++) {
        const idx row = strip.row + i;
        const vf base = v_where(peaks[i] == -INFINITE, v_splat(0), peaks[i]);
        vf sum = {0};
        for (idx key = strip.keys.first; key < strip.keys.end; key += LANES) {
            float *const scores = &scratch->scores[i][key - strip.first_key];
            const vf weights = v_exp_bounded(v_load(scores) - base);
            v_store(scores, weights);
            sum += weights;
        }
        if (strip.first_key)
            scratch->rescale[i] = v_exp_bounded(scratch->peak[row] - base);
        scratch->sum[row] = v_fma(scratch->sum[row], scratch->rescale[i], sum);
        scratch->peak[row] = peaks[i];
    }
}

INLINE void start_rows(Scratch *scratch, idx row) {
    for (idx i = 0; i < STRIP; i++) {
        scratch->peak[row + i] = v_splat(-INFINITE);
        scratch->sum[row + i] = v_splat(0);
        scratch->rescale[i] = v_splat(1);
        PRAGMA(GCC unroll 8)
        for (idx column = 0; column < MIXED_STRIDE; column += LANES)
            v_store(&scratch->mixed[row + i][column], v_splat(0));
    }
}

INLINE void store_rows(const Args *args, const Scratch *scratch, Strip strip) {
    for (idx i = 0; i < strip.count; i++) {
        const idx row = strip.row + i;
        const float sum = v_sum_across(scratch->sum[row]);
        const vf log_sum = scratch->peak[row] + v_log(v_splat(sum));
        const float scale = SOFTMAX && sum != 0 ? 1 / sum : 1;
        for (idx column = 0; column < WIDTH; column += LANES) {
            const vf mixed = v_load(&scratch->mixed[row][column]) * scale;
            store(args, strip.batch, strip.query + i, column, lanes_from(column, WIDTH),
                  (const float *)&mixed, (const float *)&log_sum);
        }
    }
}

INLINE void prefetch_results(const Args *args, Strip strip) {
    const float unused[LANES] = {0};
    for (idx i = 0; i < strip.count; i++)
        for (idx column = 0; column < WIDTH; column += LINE_FLOATS)
            store(PREFETCHING(args), strip.batch, strip.query + i, column, ALL_LANES, unused,
                  unused);
}

INLINE idx lines_per_strip(Source coming, idx rows) {
    return PREFETCH ? blocks_in(range_size(coming.lines), blocks_in(rows, STRIP)) : 0;
}

/* A head's rows lie far apart, which defeats the processor's own prefetching. So between its steps
 * each strip fetches a share of the block that is `coming`. */
INLINE void run_block(const Args *args, Scratch *scratch, Task task, Range keys, float limit,
                      Block coming) {
    const idx rows = range_size(task.queries);
    const idx query_lines = lines_per_strip(coming.queries, rows);
    const idx key_lines = lines_per_strip(coming.keys, rows);
    const idx value_lines = lines_per_strip(coming.values, rows);
    for (idx row = 0; row < rows; row += STRIP) {
        Strip strip = {
            task.batch, task.queries.first + row, least(STRIP, rows - row), row, keys.first, keys};
        if (keys.first == 0)
            start_rows(scratch, row);
        if (limit != 0)
            strip.keys = visible_keys(args, scratch, strip, limit);
        const bool visible = strip.keys.first < strip.keys.end;
        prefetch_lines(args, &coming.keys, key_lines);
        if (visible)
            form_dots(args, scratch, strip);
        prefetch_lines(args, &coming.values, value_lines);
        if (visible)
            weigh(args, scratch, strip);
        prefetch_lines(args, &coming.queries, query_lines);
        if (PREFETCH && keys.end == KEYS)
            prefetch_results(args, strip);
        if (visible)
            mix_values(args, scratch, strip);
        if (keys.end == KEYS)
            store_rows(args, scratch, strip);
    }
}

INLINE void run_task(const Args *args, Scratch *scratch, Task task, Task next) {
    const idx rows = range_size(task.queries);
    pack(args, block_at(args, task, 0).queries, QUERY_ALONG_FEATURES,
         (Panels){scratch->queries[0], QUERY_STRIDE, ONE_PANEL, 0});
    if (rows % STRIP)
        clear(scratch->queries[rows], (STRIP - rows % STRIP) * sizeof scratch->queries[0]);
    const float query_magnitude =
        SKIPS ? magnitude_in(scratch->queries[0], rows, QUERY_STRIDE, FEATURES) : 0;
    if (PAIRS)
        pair_across(scratch->queries[0], rows, QUERY_STRIDE, FEATURES);
    for (idx first_key = 0; first_key < KEYS; first_key += BLOCK_KEYS) {
        const Range keys = {first_key, least(first_key + BLOCK_KEYS, KEYS)};
        if (!IN_PLACE) {
            const Block block = block_at(args, task, first_key);
            pack(args, block.keys, !KEY_ALONG_FEATURES,
                 (Panels){scratch->keys[0], KEY_PANEL, KEY_PANEL, KEY_PANEL_FLOATS});
            pack(args, block.values, VALUE_ALONG_FEATURES,
                 (Panels){scratch->values[0], VALUE_PANEL, VALUE_PANEL, VALUE_PANEL_FLOATS});
        }
        const float limit = SKIPS ? limit_of_dots(scratch, query_magnitude, range_size(keys)) : 0;
        for (idx key = 0; PAIRS && key < range_size(keys); key += KEY_PANEL)
            pair_down(scratch->keys[key / KEY_PANEL], FEATURES, KEY_PANEL);
        for (idx column = 0; PAIRS && column < WIDTH; column += VALUE_PANEL)
            pair_down(scratch->values[column / VALUE_PANEL], range_size(keys), VALUE_PANEL);
        const bool last = keys.end == KEYS;
        run_block(args, scratch, task, keys, limit,
                  block_at(args, last ? next : task, last ? 0 : keys.end));
    }
}

INLINE void run(const Args *args, const Team *team) {
    const idx tasks = BATCH * blocks_in(QUERIES, TASK_ROWS);
    FOR_CLAIMED (number, team, tasks, TASKS_PER_CLAIM)
        run_task(args, OWN_SCRATCH(team), task_at(args, number),
                 task_at(args, least(number + 1, tasks - 1)));
}
