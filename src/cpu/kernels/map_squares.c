/* A map over [PLANES, LINES, COLUMNS] that stores along the columns, but has an operand that is
 * dense along the lines. Squares of that are loaded as they lie, and turned in registers. A task
 * is a tile, which it goes down a few columns wide, so that both sides touch whole cache lines. */
#include "cpu/kernels/prelude.h"

#define TILE_LINES 2048
#define TILE_COLUMNS 32
#define AHEAD 64

INLINE void map_square(const Args *args, idx plane, idx line, idx column) {
    const lanes_t lines = lanes_from(line, LINES), columns = lanes_from(column, COLUMNS);
    vf square[LANES];
    NO_UNROLL
    for (int i = 0; i < LANES; i++) {
        const lanes_t live = columns >> i & 1 ? lines : 0;
        if (PREFETCH)
            load(PREFETCHING(args), plane, line + AHEAD, column + i, live, (float *)&square[i]);
        load(args, plane, line, column + i, live, (float *)&square[i]);
    }
    v_transpose(square);
    for (int i = 0; i < LANES && lines >> i & 1; i++) {
        if (PREFETCH)
            store(PREFETCHING(args), plane, line + LANES + i, column, columns,
                  (const float *)&square[i]);
        store(args, plane, line + i, column, columns, (const float *)&square[i]);
    }
}

INLINE void run(const Args *args, const Team *team) {
    const idx down = blocks_in(LINES, TILE_LINES), across = blocks_in(COLUMNS, TILE_COLUMNS);
    const Range tasks = share_of(team, PLANES * down * across);
    for (idx task = tasks.first; task < tasks.end; task++) {
        const Range lines = block_of(task / across % down, TILE_LINES, LINES);
        const Range columns = block_of(task % across, TILE_COLUMNS, COLUMNS);
        for (idx line = lines.first; line < lines.end; line += LANES)
            for (idx column = columns.first; column < columns.end; column += LANES)
                map_square(args, task / across / down, line, column);
    }
}
