/* Several sweeps over each of ROWS rows of [SEGMENTS, LENGTH] elements, with lanes along them.
 *
 * A thread finishes one GROUP of rows before it starts the next, so later sweeps find them in the
 * cache. Short rows come several to a group, in two halves of up to LANES. A half's totals are
 * finished as one vector, while the other half is swept. With PREFETCH, sweeps fetch the next
 * group, and the lines that the last will write. */
#include "cpu/kernels/passes.h"

#define CHAINS 4
#define IS_LONG (LENGTH >= 4 * CHAINS * LANES)
#define BLOCK ((idx)256 * LANES)
#define VECTORS blocks_in(LENGTH, LANES)
#define HALF blocks_in(GROUP, 2)
#define HELD_BY_ROW (SEGMENTS * VECTORS * (HELD > 0))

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

INLINE Partial sweep_row(Sweep sweep, const Args *args, idx row, const Known *known, Held *held) {
    Partial sum;
    if (SEGMENTS == 1 && LENGTH <= BLOCK) {
        sum = sweep_block(sweep, args, row, 0, (Range){0, LENGTH}, known, held);
    } else {
        Total total = total_empty(sweep.kind);
        for (idx segment = 0; segment < SEGMENTS; segment++)
            for (idx block = 0; block < blocks_in(LENGTH, BLOCK); block++)
                total_add(sweep.kind, &total,
                          sweep_block(sweep, args, row, segment, block_of(block, BLOCK, LENGTH),
                                      known, held));
        sum = total_rounded(sweep.kind, &total);
    }
    return sum;
}

INLINE Partial unzipped(Partial a, Partial b, int parity) {
    return (Partial){v_unzip(a.value, b.value, parity), v_unzip(a.squares, b.squares, parity)};
}

/* Lane i becomes the total of the lanes of rows[i]. Each round packs two vectors into one. */
INLINE Partial fold_rows(SweepKind kind, Partial *rows, idx count) {
    UNROLL
    for (int width = LANES; width > 1; width /= 2, count = blocks_in(count, 2)) {
        for (idx i = 0; i < count; i += 2) {
            const Partial a = rows[i], b = rows[least(i + 1, count - 1)];
            rows[i / 2] = partial_merge(kind, unzipped(a, b, 0), unzipped(a, b, 1));
        }
    }
    return rows[0];
}

INLINE void sweep_half(Sweep sweep, const Args *args, Range rows, Known *known, Held *held) {
    const idx count = HALF > 1 ? range_size(rows) : 1;
    Partial sums[LANES];
    NO_UNROLL
    for (idx i = 0; i < HALF; i++) {
        Known own;
        take_known(&own, known, i);
        sums[i] = i < count ? sweep_row(sweep, args, rows.first + i, &own, held + i * HELD_BY_ROW)
                            : sums[0];
    }
    if (sweep.kind != SWEEP_STORE)
        end_sweep(sweep, args, rows.first, 0, lanes_below(count), fold_rows(sweep.kind, sums, HALF),
                  known);
}

INLINE void sweep_group(Sweep sweep, const Args *args, Range rows, Known known[2], Held *held) {
    NO_UNROLL
    for (idx at = 0; at < (GROUP > 1 ? range_size(rows) : 1); at += HALF)
        sweep_half(sweep, args, (Range){rows.first + at, least(rows.first + at + HALF, rows.end)},
                   known++, held + at * HELD_BY_ROW);
}

INLINE void run(const Args *args, const Team *team) {
    Held *const held = OWN_SCRATCH(team);
    Known known[2];
    clear(known, sizeof known);
    const Range share = share_of(team, ROWS);
    for (idx row = share.first; row < share.end; row += GROUP) {
        const Range rows = {row, least(row + GROUP, share.end)};
#define RUN_SWEEP(...) sweep_group((Sweep){__VA_ARGS__}, args, rows, known, held);
        EACH_SWEEP(RUN_SWEEP)
    }
}
