/* Several sweeps over each of ROWS rows of [SEGMENTS, LENGTH] elements, with lanes along them.
 *
 * A thread finishes one GROUP of rows before it starts the next, so later sweeps find them in the
 * cache. Short rows come several to a group, so that one need not wait for its own totals. With
 * PREFETCH, sweeps fetch the next group, and the lines that the last will write. */
#include "cpu/kernels/passes.h"

#define CHAINS 4
#define IS_LONG (LENGTH >= 4 * CHAINS * LANES)
#define BLOCK ((idx)256 * LANES)
#define VECTORS blocks_in(LENGTH, LANES)

INLINE Partial take(Sweep sweep, const Args *args, idx row, idx segment, idx at, lanes_t live,
                    const Known *known, Held *held, Partial partial) {
    if (PREFETCH && sweep.number == 1)
        prefetch_vector(0, args, row + GROUP, 0, segment, at);
    if (PREFETCH && sweep.number == SWEEPS - 2)
        prefetch_vector(SWEEPS - 1, args, row, 0, segment, at);
    return take_vector(sweep, args, row, 0, segment, at, live, known,
                       (Held *)((float *)(held + segment * VECTORS) + at * HELD), partial);
}

INLINE Partial sweep_block(Sweep sweep, const Args *args, idx row, idx segment, Range places,
                           const Known *known, Held *held) {
    Partial sum = partial_empty(sweep.kind);
    idx at = places.first;
    if (IS_LONG && sweep.kind != SWEEP_STORE) {
        Partial chains[CHAINS];
        UNROLL
        for (int i = 0; i < CHAINS; i++)
            chains[i] = sum;
        for (; at + (idx)CHAINS * LANES <= places.end; at += (idx)CHAINS * LANES) {
            UNROLL
            for (idx i = 0; i < CHAINS; i++)
                chains[i] = take(sweep, args, row, segment, at + i * LANES, ALL_LANES, known, held,
                                 chains[i]);
        }
        UNROLL
        for (int i = 0; i < CHAINS; i++)
            sum = i ? partial_merge(sweep.kind, sum, chains[i]) : chains[0];
    }
    if (sweep.kind == SWEEP_STORE || !IS_LONG || LENGTH / LANES % CHAINS != 0)
        for (; at + LANES <= places.end; at += LANES)
            sum = take(sweep, args, row, segment, at, ALL_LANES, known, held, sum);
    if (LENGTH % LANES && at < places.end)
        sum = take(sweep, args, row, segment, at, lanes_below(LENGTH % LANES), known, held, sum);
    return sum;
}

INLINE void sweep_row(Sweep sweep, const Args *args, idx row, Known *known, Held *held) {
    const Known so_far = *known; /* A copy, which no store can be thought to change. */
    Partial sum;
    if (SEGMENTS == 1 && LENGTH <= BLOCK) {
        sum = sweep_block(sweep, args, row, 0, (Range){0, LENGTH}, &so_far, held);
    } else {
        Total total = total_empty(sweep.kind);
        for (idx segment = 0; segment < SEGMENTS; segment++)
            for (idx block = 0; block < blocks_in(LENGTH, BLOCK); block++)
                total_add(sweep.kind, &total,
                          sweep_block(sweep, args, row, segment, block_of(block, BLOCK, LENGTH),
                                      &so_far, held));
        sum = total_rounded(sweep.kind, &total);
    }
    if (sweep.kind == SWEEP_STORE)
        return;
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2)
        sum = partial_merge(
            sweep.kind, sum,
            (Partial){v_exchange(sum.value, distance), v_exchange(sum.squares, distance)});
    end_sweep(sweep, args, row, 0, 1, sum, known);
}

INLINE void sweep_group(Sweep sweep, const Args *args, Range rows, Known *known, Held *held) {
    NO_UNROLL
    for (idx i = 0; i < (GROUP > 1 ? range_size(rows) : 1); i++)
        sweep_row(sweep, args, rows.first + i, &known[i],
                  held + i * SEGMENTS * VECTORS * (HELD > 0));
}

INLINE void run(const Args *args, const Team *team) {
    Held *const held = OWN_SCRATCH(team);
    Known known[GROUP];
    clear(known, sizeof known);
    const Range share = share_of(team, ROWS);
    for (idx row = share.first; row < share.end; row += GROUP) {
        const Range rows = {row, least(row + GROUP, share.end)};
#define RUN_SWEEP(...) sweep_group((Sweep){__VA_ARGS__}, args, rows, known, held);
        EACH_SWEEP(RUN_SWEEP)
    }
}
