/* A scan down [ROWS, LENGTH, COLUMNS] with lanes along the columns. A task is a strip of STRIP
 * vectors, whose carries stay in the nearest cache while memory is read in order. */
#include "cpu/kernels/carry.h"

INLINE void scan_vector(const Args *args, Carry *carry, idx row, idx at, idx column, lanes_t live) {
    Element values[LANES] = {0};
    if (PREFETCH) {
        const idx ahead = at + blocks_in(PREFETCH_DISTANCE, (idx)STRIP * LANES);
        load(PREFETCHING(args), row, ahead, column, live, values);
        store(PREFETCHING(args), row, ahead, column, live, values);
    }
    load(args, row, at, column, live, values);
    carry_down(carry, values);
    store(args, row, at, column, live, values);
}

INLINE void run(const Args *args, const Team *team) {
    const idx across = blocks_in(COLUMNS, (idx)STRIP * LANES);
    const Range strips = share_of(team, ROWS * across);
    for (idx strip = strips.first; strip < strips.end; strip++) {
        const idx row = strip / across;
        const Range columns = block_of(strip % across, (idx)STRIP * LANES, COLUMNS);
        Carry carries[STRIP];
        for (int i = 0; i < STRIP; i++)
            carries[i] = carry_start();
        for (idx at = 0; at < LENGTH; at++) {
            Carry *carry = carries;
            idx column = columns.first;
            for (; column + LANES <= columns.end; column += LANES)
                scan_vector(args, carry++, row, at, column, ALL_LANES);
            if (COLUMNS % LANES && column < columns.end)
                scan_vector(args, carry, row, at, column, lanes_below(COLUMNS % LANES));
        }
    }
}
