/* A scan with lanes along the scanned axis, over [ROWS, LENGTH]. A flip lives in the hooks.
 *
 * With fewer rows than threads (SPLIT), the team walks along each row together. In each round a
 * thread totals one CHUNK, learns the totals before it, and scans that chunk out of its cache. */
#include "cpu/kernels/carry.h"

/* Several vectors at once give the core independent work while each waits on its own shuffles. */
INLINE void scan_vectors(const Args *args, Cursor *cursor, idx row, idx at, int count,
                         lanes_t live) {
    Element values[GROUP][LANES];
    UNROLL
    for (idx i = 0; i < count; i++) {
        if (PREFETCH)
            load(PREFETCHING(args), row, at + i * LANES + PREFETCH_DISTANCE, live, values[i]);
        load(args, row, at + i * LANES, live, values[i]);
    }
    cursor_across(cursor, values, count);
    UNROLL
    for (idx i = 0; i < count; i++)
        store(args, row, at + i * LANES, live, values[i]);
}

INLINE void scan_places(const Args *args, Carry before, idx row, Range places) {
    Cursor cursor = cursor_after(before);
    idx at = places.first;
    for (; at + (idx)GROUP * LANES <= places.end; at += (idx)GROUP * LANES)
        scan_vectors(args, &cursor, row, at, GROUP, ALL_LANES);
    if (at < places.end) {
        if (IS_FIXED(LENGTH))
            scan_vectors(args, &cursor, row, at, LENGTH / LANES % GROUP, ALL_LANES);
        else
            for (; at + LANES <= places.end; at += LANES)
                scan_vectors(args, &cursor, row, at, 1, ALL_LANES);
        if (LENGTH % LANES)
            scan_vectors(args, &cursor, row, LENGTH - LENGTH % LANES, 1,
                         lanes_below(LENGTH % LANES));
    }
}

#if SPLIT
/* No chunk comes after a partial vector, so that is left out. */
INLINE Carry total_of(const Args *args, idx row, Range places) {
    Carry total = carry_start();
    for (idx at = places.first; at + LANES <= places.end; at += LANES) {
        Element values[LANES];
        load(args, row, at, ALL_LANES, values);
        carry_down(&total, values);
    }
    return total;
}

INLINE void run(const Args *args, const Team *team) {
    /* Two sets, so that a fast thread's next total cannot overwrite one still being read. */
    Carry(*const totals)[2] = SCRATCH;
    int set = 0;
    for (idx row = 0; row < ROWS; row++) {
        Carry before_round = carry_start();
        for (idx first = 0; first < blocks_in(LENGTH, CHUNK); first += team->size, set ^= 1) {
            const Range places = block_of(first + team->rank, CHUNK, LENGTH);
            totals[team->rank][set] = total_of(args, row, places);
            wait_for(team);
            Carry before_chunk = before_round;
            for (int rank = 0; rank < team->size; rank++) {
                if (rank == team->rank)
                    before_chunk = before_round;
                before_round = carry_merge(before_round, totals[rank][set]);
            }
            scan_places(args, before_chunk, row, places);
        }
    }
}
#else
INLINE void run(const Args *args, const Team *team) {
    const Range rows = share_of(team, ROWS);
    for (idx row = rows.first; row < rows.end; row++)
        scan_places(args, carry_start(), row, (Range){0, LENGTH});
}
#endif
