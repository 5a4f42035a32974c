/* c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n] in float64, with lanes along n.
 *
 * A task is TASK_ROWS by NC of c, whose sums wait in scratch memory. For each KC of k it packs both
 * operands through their hooks, and runs tiles of MR rows by one hook's lanes over them. */
#include "cpu/kernels/prelude.h"

typedef struct Scratch {
    double a[MC][KC + LANES];
    Doubles b[NC / LANES][KC];
    Doubles sums[MC][NC / LANES];
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the schedule has reserved too little");

/* Rows past the end repeat the last one, and are never stored. */
INLINE void pack_a(const Args *args, Scratch *scratch, idx batch, Range rows, Range depths) {
    for (idx i = 0; i < blocks_in(range_size(rows), MR) * MR; i++)
        for (idx k = depths.first; k < depths.end; k += LANES)
            load_a(args, batch, least(rows.first + i, M - 1), k,
                   K % LANES ? lanes_below(K - k) : ALL_LANES, &scratch->a[i][k - depths.first]);
}

INLINE void pack_b(const Args *args, Scratch *scratch, idx batch, Range depths, Range columns) {
    for (idx k = depths.first; k < depths.end; k++)
        for (idx n = columns.first; n < columns.end; n += LANES)
            load_b(args, batch, k, n, N % LANES ? lanes_below(N - n) : ALL_LANES,
                   (double *)&scratch->b[(n - columns.first) / LANES][k - depths.first]);
}

static __attribute__((noinline)) void multiply_tile(Scratch *scratch, idx row, idx panel, idx depth,
                                                    bool adds) {
    Doubles sums[MR];
    UNROLL
    for (int i = 0; i < MR; i++)
        sums[i] = wide_splat(0);
    for (idx k = 0; k < depth; k++) {
        UNROLL
        for (int i = 0; i < MR; i++)
            sums[i] = wide_fma(wide_splat(scratch->a[row + i][k]), scratch->b[panel][k], sums[i]);
    }
    UNROLL
    for (int i = 0; i < MR; i++) {
        Doubles *const total = &scratch->sums[row + i][panel];
        *total = adds ? wide_add(*total, sums[i]) : sums[i];
    }
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    Scratch *const scratch = OWN_SCRATCH(team);
    const idx down = blocks_in(M, TASK_ROWS), across = blocks_in(N, NC);
    FOR_CLAIMED (task, team, BATCH * across * down, 1) {
        const idx batch = task / down / across;
        const Range rows = block_of(task % down, TASK_ROWS, M);
        const Range columns = block_of(task / down % across, NC, N);
        for (idx block = 0; block < blocks_in(K, KC); block++) {
            const Range depths = block_of(block, KC, K);
            pack_a(args, scratch, batch, rows, depths);
            pack_b(args, scratch, batch, depths, columns);
            for (idx panel = 0; panel * LANES < range_size(columns); panel++)
                for (idx row = 0; row < range_size(rows); row += MR)
                    multiply_tile(scratch, row, panel, range_size(depths), block > 0);
        }
        for (idx row = rows.first; row < rows.end; row++)
            for (idx n = columns.first; n < columns.end; n += LANES)
                store(args, batch, row, n, N % LANES ? lanes_below(N - n) : ALL_LANES,
                      (double *)&scratch->sums[row - rows.first][(n - columns.first) / LANES]);
    }
}
