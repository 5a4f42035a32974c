/* A scatter of [COLUMNS, WRITES] to [COLUMNS, PLACES]. A thread owns BLOCK places of one column,
 * whose totals it keeps in global memory, and goes through all the writes for those that are its
 * own. So there are no atomics, and the result is the same every time. */
#include "emit/kernels/scatter.h"

KERNEL(1) {
    const Args *args = &arguments;
    const idx thread = (idx)block_index() * THREADS + thread_index();
    const idx column = thread % COLUMNS, first = thread / COLUMNS * BLOCK;
    if (first >= PLACES)
        return;
    const idx owned = PLACES - first < BLOCK ? PLACES - first : BLOCK;
    Element *const totals = (Element *)TOTALS + first * COLUMNS + column;
    for (idx own = 0; own < owned; own++)
        totals[own * COLUMNS] = UNWRITTEN;
    for (idx write = 0; write < WRITES; write++) {
        i64 place;
        load_place(args, column, write, 1, &place);
        const u64 own = (u64)place - (u64)first;
        if (own >= (u64)owned)
            continue;
        Element value;
        load_value(args, column, write, 1, &value);
        write_to(&totals[own * COLUMNS], value);
    }
    for (idx own = 0; own < owned; own++)
        store(args, column, first + own, 1, &totals[own * COLUMNS]);
}
