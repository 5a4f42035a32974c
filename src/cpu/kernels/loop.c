/* A recurrence over [STEPS, BATCH, WIDTH]; ir/graph.h describes its Cell.
 *
 * The team packs the weights once, and they then stay in cache. Batch rows are independent, so each
 * thread takes some rows through every step alone. When rows are too few or the weights too large
 * for one core's cache (BY_COLUMNS), each takes some columns instead, and all meet once in every
 * stage. */
#include "cpu/kernels/microkernel.h"
#include "cpu/kernels/pack.h"

#define PANELS ((WIDTH + NR - 1) / NR)
#define TILES ((BATCH + MR - 1) / MR)
#define STRIDE (PANELS * NR + LANES)
#define PANEL_FLOATS (WIDTH * NR + LANES)
#define PARAMS (STATES + FEEDS + GATES)

typedef float Plane[TILES * MR][STRIDE];

/* The operand has two planes, so that a fast thread cannot overwrite one still being read. */
typedef struct Scratch {
    Plane operand[2], states_then_gates[STATES + GATES];
    float weights[GATES][PANELS][PANEL_FLOATS];
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the schedule has reserved too little");

INLINE void load_weight_line(const Args *args, idx gate, idx line, idx tap, idx run, idx at,
                             lanes_t live, float *result) {
    load_weight(args, (int)gate, WEIGHTS_ALONG_K ? at : line, WEIGHTS_ALONG_K ? line : at, live,
                result);
}

INLINE void pack_weights(const Args *args, Scratch *scratch, int gate, idx panel) {
    const Range depths = {0, WIDTH}, columns = block_of(panel, NR, WIDTH);
    const Panels to = {scratch->weights[gate][panel], NR, ONE_PANEL, 0};
    if (range_size(columns) < NR)
        clear(to.start, sizeof scratch->weights[0][0]);
    if (WEIGHTS_ALONG_K)
        pack_transposed(args, (Source){load_weight_line, 1, WIDTH, gate, columns, depths}, to);
    else
        pack_lines(args, (Source){load_weight_line, 1, WIDTH, gate, depths, columns}, to);
}

/* The compiler drops the loads of those that the cell does not use. */
INLINE void load_params(const Args *args, const Scratch *scratch, idx step, idx row, idx column,
                        vf *params) {
    UNROLL
    for (int i = 0; i < STATES + GATES; i++)
        params[i < STATES ? i : i + FEEDS] = v_load(&scratch->states_then_gates[i][row][column]);
    UNROLL
    for (int feed = 0; feed < FEEDS; feed++)
        load_feed(args, feed, step, row, column, lanes_from(column, WIDTH),
                  (float *)&params[STATES + feed]);
}

/* One thread's rows and columns. */
typedef struct Part {
    Range rows, columns;
} Part;

#define FOR_VECTORS(part)                                                                          \
    for (idx row = (part).rows.first; row < (part).rows.end; row++)                                \
        for (idx column = (part).columns.first; column < (part).columns.end; column += LANES)

INLINE void run_stage(const Args *args, const Team *team, Scratch *scratch, Part part, idx step,
                      int stage) {
    float(*const operand)[STRIDE] = scratch->operand[BY_COLUMNS ? (step * STAGES + stage) % 2 : 0];
    FOR_VECTORS (part) {
        vf params[PARAMS];
        load_params(args, scratch, step, row, column, params);
        v_store(&operand[row][column], cell_operand(stage, params));
    }
    if (BY_COLUMNS)
        wait_for(team);
    for (int gate = STAGE_START(stage); gate < STAGE_START(stage + 1); gate++)
        for (idx column = part.columns.first; column < part.columns.end; column += NR)
            for (idx row = part.rows.first; row < part.rows.end; row += MR)
                multiply_tile(&scratch->states_then_gates[STATES + gate][row][column], STRIDE,
                              false, operand[row], STRIDE, scratch->weights[gate][column / NR],
                              WIDTH);
}

INLINE void advance(const Args *args, Scratch *scratch, Part part, idx step) {
    FOR_VECTORS (part) {
        vf params[PARAMS], next[STATES];
        load_params(args, scratch, step, row, column, params);
        cell_next(params, next);
        UNROLL
        for (int state = 0; state < STATES; state++)
            v_store(&scratch->states_then_gates[state][row][column], next[state]);
        store(args, step, row, column, lanes_from(column, WIDTH), (void *)next);
    }
}

INLINE void run(const Args *args, const Team *team) {
    Scratch *const scratch = SCRATCH;
    const Range panels = share_of(team, PANELS), tiles = share_of(team, TILES);
    for (int gate = 0; gate < GATES; gate++)
        for (idx panel = panels.first; panel < panels.end; panel++)
            pack_weights(args, scratch, gate, panel);
    if (team->rank == 0)
        clear(scratch->operand, sizeof scratch->operand);
    wait_for(team);

    Part part = {{0, BATCH}, {0, WIDTH}};
    if (BY_COLUMNS)
        part.columns = (Range){panels.first * NR, least(panels.end * NR, WIDTH)};
    else
        part.rows = (Range){tiles.first * MR, least(tiles.end * MR, BATCH)};
    FOR_VECTORS (part) {
        UNROLL
        for (int state = 0; state < STATES; state++)
            load_initial(args, state, row, column, lanes_from(column, WIDTH),
                         &scratch->states_then_gates[state][row][column]);
    }
    for (idx step = 0; step < STEPS; step++) {
        UNROLL
        for (int stage = 0; stage < STAGES; stage++)
            run_stage(args, team, scratch, part, step, stage);
        advance(args, scratch, part, step);
    }
}
