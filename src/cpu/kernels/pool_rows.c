/* A pool with lanes along the rows. A task is a TILE of columns in a GROUP of rows. It makes all
 * its lines before it reads any, because a load that straddles two fresh stores waits for them. */
#include "cpu/kernels/pool.h"

/* `inputs` starts at a multiple of LANES. */
INLINE void make_line(const Args *args, idx row, Range inputs, float *line) {
    idx at = inputs.first;
    for (; at < 0 && at < inputs.end; at += LANES, line += LANES)
        v_store(line, NEUTRAL);
    for (; at < least(inputs.end, WIDTH - WIDTH % LANES); at += LANES, line += LANES)
        v_store(line, reduce_rows(args, row, at, 0, ALL_LANES));
    if (WIDTH % LANES && at < least(inputs.end, WIDTH)) {
        const lanes_t live = lanes_below(WIDTH % LANES);
        v_store(line, v_where(lanes_as_mask(live), reduce_rows(args, row, at, 0, live), NEUTRAL));
        at += LANES, line += LANES;
    }
    for (; at < inputs.end; at += LANES, line += LANES)
        v_store(line, NEUTRAL);
}

INLINE void store_windows(const Args *args, idx row, idx column, lanes_t live, const float *first) {
    const vf total = reduce_taps(first, STRIDE, DILATION);
    if (PREFETCH)
        store(PREFETCHING(args), row + ROWS_AHEAD, column + COLUMNS_AHEAD, 0, live,
              (const float *)&total);
    store(args, row, column, 0, live, (const float *)&total);
}

INLINE void store_line(const Args *args, idx row, Range columns, const float *first) {
    idx column = columns.first;
    for (; column + LANES <= columns.end; column += LANES, first += (idx)LANES * STRIDE)
        store_windows(args, row, column, ALL_LANES, first);
    if (COLUMNS % LANES && column < columns.end)
        store_windows(args, row, column, lanes_below(COLUMNS % LANES), first);
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    _Alignas(64) float lines[LINES_FLOATS];
    clear(lines, sizeof(float) * GROUP * LINE);
    const idx tiles = blocks_in(COLUMNS, TILE), skipped = START & (LANES - 1);
    const Range tasks = share_of(team, blocks_in(ROWS, GROUP) * tiles);
    for (idx task = tasks.first; task < tasks.end; task++) {
        const Range rows = block_of(task / tiles, GROUP, ROWS);
        const Range columns = block_of(task % tiles, TILE, COLUMNS);
        Range inputs = inputs_of(args, columns);
        inputs.first -= skipped;
        for (idx row = rows.first; row < rows.end; row++)
            make_line(args, row, inputs, lines + (row - rows.first) * LINE);
        for (idx row = rows.first; row < rows.end; row++)
            store_line(args, row, columns, lines + (row - rows.first) * LINE + skipped);
    }
}
