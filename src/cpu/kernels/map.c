/* A map over [ROWS, COLUMNS], with lanes along the columns. A task is one tile of TILE_ROWS by
 * TILE_COLUMNS: a long strip, or a tall one where some store runs down the rows. */
#include "cpu/kernels/prelude.h"

INLINE void map_vector(const Args *args, idx row, idx column, lanes_t live) {
    if (PREFETCH)
        store(PREFETCHING(args), row + ROWS_AHEAD, column + COLUMNS_AHEAD, live);
    store(args, row, column, live);
}

INLINE void run(const Args *args, const Team *team) {
    const idx across = blocks_in(COLUMNS, TILE_COLUMNS);
    const Range tasks = share_of(team, blocks_in(ROWS, TILE_ROWS) * across);
    for (idx task = tasks.first; task < tasks.end; task++) {
        const Range rows = block_of(task / across, TILE_ROWS, ROWS);
        const Range columns = block_of(task % across, TILE_COLUMNS, COLUMNS);
        for (idx row = rows.first; row < rows.end; row++) {
            idx column = columns.first;
            for (; column + LANES <= columns.end; column += LANES)
                map_vector(args, row, column, ALL_LANES);
            if (COLUMNS % LANES && column < columns.end)
                map_vector(args, row, column, lanes_below(COLUMNS % LANES));
        }
    }
}
