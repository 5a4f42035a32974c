/* c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n], with lanes along n.
 *
 * The names are BLIS's. A task is TASK_ROWS by NC of c. For each KC of k it packs b into panels NR
 * wide, which stay in L2, and then MC rows of a at a time; MR of those rows meet each panel in
 * turn, so c is written along its rows. Packing goes through the hooks, which makes a convolution's
 * b its image's windows, and is skipped when the thread holds that block already. Sums wait in
 * scratch memory until the last KC, and only then reach the store hook.
 *
 * With few panels, packing a would not pay, and it is read where it lies (A_IN_PLACE). */
#include "cpu/kernels/microkernel.h"
#include "cpu/kernels/pack.h"

#define ROW_BLOCKS blocks_in(M, TASK_ROWS)
#define COLUMN_BLOCKS blocks_in(N, NC)
#define DEPTH_BLOCKS blocks_in(K, KC)
#define PANEL_FLOATS (KC * NR + LANES)

/* One thread's. Packing writes, and storing reads, up to a vector past the end of a row. */
typedef struct Scratch {
    float a[A_IN_PLACE ? 1 : MC + LANES][KC + 3 * LANES - KC % LANES];
    float b[NC / NR][PANEL_FLOATS];
    float sums[K > KC ? TASK_ROWS / MR : 1][K > KC ? NC / NR : 1][MR * NR];
    float slack[LANES];
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the schedule has reserved too little");
#define A_STRIDE ((idx)(sizeof((Scratch *)0)->a[0] / sizeof(float)))

typedef struct Task {
    idx batch;
    Range rows, columns;
} Task;

INLINE Task task_at(idx task) {
    return (Task){task / ROW_BLOCKS / COLUMN_BLOCKS, block_of(task % ROW_BLOCKS, TASK_ROWS, M),
                  block_of(task / ROW_BLOCKS % COLUMN_BLOCKS, NC, N)};
}

INLINE Range strip_from(idx row, Task task) {
    return (Range){row, least(row + MC, task.rows.end)};
}

INLINE Source a_source(idx batch, Range rows, Range depths) {
    return (Source){load_a, 1, A_RUN, batch, A_ALONG_K ? rows : depths, A_ALONG_K ? depths : rows};
}

INLINE Source b_source(idx batch, Range depths, Range columns) {
    return (Source){
        load_b, B_TAPS, B_RUN, batch, B_ALONG_K ? columns : depths, B_ALONG_K ? depths : columns};
}

INLINE void pack_a(const Args *args, Scratch *scratch, idx batch, Range rows, Range depths) {
    const Panels to = {scratch->a[0], A_STRIDE, ONE_PANEL, 0};
    if (M % MR && rows.end == M)
        clear(scratch->a[range_size(rows)], (MR - M % MR) * sizeof scratch->a[0]);
    if (A_ALONG_K)
        pack_lines(args, a_source(batch, rows, depths), to);
    else
        pack_transposed(args, a_source(batch, rows, depths), to);
}

INLINE void pack_b(const Args *args, Scratch *scratch, idx batch, Range depths, Range columns) {
    const Panels to = {scratch->b[0], NR, NR, PANEL_FLOATS};
    if (N % NR && columns.end == N)
        clear(scratch->b[range_size(columns) / NR], sizeof scratch->b[0]);
    if (B_ALONG_K)
        pack_transposed(args, b_source(batch, depths, columns), to);
    else if (B_TAPS > 1)
        pack_windows(args, b_source(batch, depths, columns), to);
    else
        pack_lines(args, b_source(batch, depths, columns), to);
}

INLINE void store_tile(const Args *args, idx batch, idx row, idx column, const float *sums) {
    const idx run = column / C_RUN, at = column % C_RUN;
    if (SHORT_EPILOGUE && row + MR <= M && at + NR <= C_RUN) {
        UNROLL
        for (idx i = 0; i < MR; i++) {
            UNROLL
            for (idx j = 0; j < NR_VECTORS; j++)
                store(args, batch, row + i, run, at + j * LANES, ALL_LANES,
                      &sums[i * NR + j * LANES]);
        }
        return;
    }
    const Range columns = {column, least(column + NR, N)};
    NO_UNROLL
    for (idx i = 0; i < least(MR, M - row); i++)
        FOR_PIECES (piece, C_RUN, columns)
            store(args, batch, row + i, piece.run, piece.at, piece.live,
                  &sums[i * NR + piece.offset]);
}

/* Stores that cannot stream would otherwise wait for each line to be read. */
INLINE void prefetch_tile(const Args *args, idx batch, idx row, idx column) {
    const float unused[LANES] = {0};
    UNROLL
    for (idx i = 0; i < MR; i++)
        for (idx j = 0; j < NR; j += LINE_FLOATS)
            store(PREFETCHING(args), batch, row + i, column / C_RUN, column % C_RUN + j, ALL_LANES,
                  unused);
}

/* Here the hook has no lanes: it repeats one element in all of them. */
MICROKERNEL void multiply_in_place(Args pointers, float *c, idx batch, idx row, Range depths,
                                   const float *b) {
    const Args *const args = PLAIN(&pointers);
    Tile tile;
    clear_tile(&tile);
    for (idx k = depths.first; k < depths.end; k++, b += NR) {
        UNROLL
        for (int i = 0; i < MR; i++) {
            vf a_value;
            load_a(args, batch, M % MR ? least(row + i, M - 1) : row + i, 0, 0, k, ALL_LANES,
                   (float *)&a_value);
            add_to_row(&tile, i, a_value, b);
        }
    }
    write_tile(c, NR, K > KC && depths.first > 0, &tile);
}

/* The blocks that will be packed next. A few of their lines are fetched before each tile. */
typedef struct Coming {
    Source a, b;
} Coming;

INLINE void multiply_block(const Args *args, Scratch *scratch, Task task, Range rows, Range depths,
                           Coming *coming) {
    for (idx row = rows.first; row < rows.end; row += MR) {
        for (idx panel = 0; panel * NR < range_size(task.columns); panel++) {
            prefetch_lines(args, &coming->a, PREFETCH_A_LINES);
            prefetch_lines(args, &coming->b, PREFETCH_B_LINES);
            const idx column = task.columns.first + panel * NR;
            if (PREFETCH_C && depths.end == K)
                prefetch_tile(args, task.batch, row, column + NR);
            float *const sums =
                K > KC ? scratch->sums[(row - task.rows.first) / MR][panel] : scratch->sums[0][0];
            if (A_IN_PLACE)
                multiply_in_place(*args, sums, task.batch, row, depths, scratch->b[panel]);
            else
                multiply_tile(sums, NR, K > KC && depths.first > 0, scratch->a[row - rows.first],
                              A_STRIDE, scratch->b[panel], K % KC ? range_size(depths) : KC);
            if (depths.end == K)
                store_tile(args, task.batch, row, column, sums);
        }
    }
}

/* Which block a thread holds packed: its batch, first row or column, and first depth. */
typedef struct Held {
    idx batch, place, depth;
} Held;

INLINE bool replace(Held *held, Held wanted) {
    const bool differs =
        held->batch != wanted.batch || held->place != wanted.place || held->depth != wanted.depth;
    *held = wanted;
    return differs;
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    Scratch *const scratch = OWN_SCRATCH(team);
    const idx task_count = BATCH * COLUMN_BLOCKS * ROW_BLOCKS;
    Held held_a = {-1, 0, 0}, held_b = held_a;
    FOR_CLAIMED (number, team, task_count, TASKS_PER_CLAIM) {
        const Task task = task_at(number), next = task_at(least(number + 1, task_count - 1));
        for (idx block = 0; block < DEPTH_BLOCKS; block++) {
            const Range depths = block_of(block, KC, K);
            const Task ahead = block + 1 < DEPTH_BLOCKS ? task : next;
            const Range depths_ahead = block_of((block + 1) % DEPTH_BLOCKS, KC, K);
            Coming coming = {.b = b_source(ahead.batch, depths_ahead, ahead.columns)};
            if (replace(&held_b, (Held){task.batch, task.columns.first, block}))
                pack_b(args, scratch, task.batch, depths, task.columns);
            for (idx row = task.rows.first; row < task.rows.end; row += MC) {
                const Range rows = strip_from(row, task);
                coming.a =
                    rows.end < task.rows.end
                        ? a_source(task.batch, strip_from(rows.end, task), depths)
                        : a_source(ahead.batch, strip_from(ahead.rows.first, ahead), depths_ahead);
                if (!A_IN_PLACE && replace(&held_a, (Held){task.batch, row, block}))
                    pack_a(args, scratch, task.batch, rows, depths);
                multiply_block(args, scratch, task, rows, depths, &coming);
            }
        }
    }
}
