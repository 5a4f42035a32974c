/* A recurrence over [STEPS, BATCH, WIDTH]; ir/graph.h describes its Cell.
 *
 * The team packs the weights once, and they then stay in cache. Batch rows are independent, so each
 * thread takes some rows through every step alone. When rows are too few or the weights too large
 * for one core's cache (BY_COLUMNS), each takes some columns instead, and all meet once in every
 * stage. */
#include "cpu/kernels/loop_weights.h"

#define PARAMS (STATES + FEEDS + GATES)

/* There are two operands, so that a fast thread cannot overwrite one that is still being read. */
typedef struct Row {
    float operand[2][PANELS * NR], states_then_gates[STATES + GATES][PANELS * NR];
    float skew[LINE_FLOATS]; /* Keeps the rows of a tile in different sets of the cache. */
} Row;

#define ROW_STRIDE ((idx)(sizeof(Row) / sizeof(float)))

/* Some rows and columns. */
typedef struct Part {
    Range rows, columns;
} Part;

#define FOR_VECTORS(part)                                                                          \
    for (idx row = (part).rows.first; row < (part).rows.end; row++)                                \
        for (idx column = (part).columns.first; column < (part).columns.end; column += LANES)

INLINE lanes_t live_from(idx column) {
    return WIDTH % LANES ? lanes_from(column, WIDTH) : ALL_LANES;
}

/* The compiler drops the loads of those that the cell does not use. */
INLINE void load_params(const Args *args, const Row *rows, idx step, idx row, idx column,
                        vf *params) {
    UNROLL
    for (int i = 0; i < STATES + GATES; i++)
        params[i < STATES ? i : i + FEEDS] = v_load(&rows[row].states_then_gates[i][column]);
    UNROLL
    for (int feed = 0; feed < FEEDS; feed++)
        load_feed(args, feed, step, row, column, live_from(column),
                  (float *)&params[STATES + feed]);
}

/* Each gate's products hide the fetching of its share of the next step's feeds and results. */
INLINE void prefetch_share(const Args *args, int gate, idx step, Part tile) {
    FOR_VECTORS (tile) {
        vf unused[STATES] = {0};
        UNROLL
        for (int feed = 0; feed < FEEDS; feed++)
            if (feed % (GATES ? GATES : 1) == gate)
                load_feed(PREFETCHING(args), feed, step, row, column, ALL_LANES, (float *)unused);
        if (gate == GATES - 1)
            store(PREFETCHING(args), step, row, column, ALL_LANES, unused);
    }
}

INLINE void run_stage(const Args *args, const Team *team, Row *rows, Part part, idx step,
                      int stage) {
    const idx turn = BY_COLUMNS ? (step * STAGES + stage) % 2 : 0;
    FOR_VECTORS (part) {
        vf params[PARAMS];
        load_params(args, rows, step, row, column, params);
        v_store(&rows[row].operand[turn][column], cell_operand(stage, params));
    }
    if (BY_COLUMNS)
        wait_for(team);
    for (idx column = part.columns.first; column < part.columns.end; column += NR) {
        for (int gate = STAGE_START(stage); gate < STAGE_START(stage + 1); gate++) {
            for (idx row = part.rows.first; row < part.rows.end; row += MR) {
                if (PREFETCH && step + 1 < STEPS)
                    prefetch_share(
                        args, gate, step + 1,
                        (Part){{row, least(row + MR, BATCH)}, {column, least(column + NR, WIDTH)}});
                multiply_tile(&rows[row].states_then_gates[STATES + gate][column], ROW_STRIDE,
                              false, rows[row].operand[turn], ROW_STRIDE,
                              weight_panel(args, gate, column / NR), WIDTH);
            }
        }
    }
}

INLINE void advance(const Args *args, Row *rows, Part part, idx step) {
    FOR_VECTORS (part) {
        vf params[PARAMS], next[STATES];
        load_params(args, rows, step, row, column, params);
        cell_next(params, next);
        UNROLL
        for (int state = 0; state < STATES; state++)
            v_store(&rows[row].states_then_gates[state][column], next[state]);
        store(args, step, row, column, live_from(column), (void *)next);
    }
}

INLINE void run(const Args *args, const Team *team) {
    Row *const rows = SCRATCH;
    const Range tiles = share_of(team, blocks_in(BATCH, MR));
#if PACKS_WEIGHTS
    pack_weights(args, team);
#endif
    for (idx row = tiles.first * MR; row < tiles.end * MR; row++)
        clear(rows[row].operand, sizeof rows->operand);
    wait_for(team);

    Part part = {{0, BATCH}, {0, WIDTH}};
    if (BY_COLUMNS) {
        const Range panels = share_of(team, PANELS);
        part.columns = (Range){panels.first * NR, least(panels.end * NR, WIDTH)};
    } else {
        part.rows = (Range){tiles.first * MR, least(tiles.end * MR, BATCH)};
    }
    FOR_VECTORS (part) {
        UNROLL
        for (int state = 0; state < STATES; state++)
            load_initial(args, state, row, column, live_from(column),
                         &rows[row].states_then_gates[state][column]);
    }
    for (idx step = 0; step < STEPS; step++) {
        UNROLL
        for (int stage = 0; stage < STAGES; stage++)
            run_stage(args, team, rows, part, step, stage);
        advance(args, rows, part, step);
    }
}
