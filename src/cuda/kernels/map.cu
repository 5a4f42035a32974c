/* Pointwise work on [ROWS, COLUMNS]. A thread takes ITEMS runs of LANES columns. */

KERNEL(1) {
    const Args *args = &arguments;
    constexpr idx runs_per_row = pieces(COLUMNS, LANES);
    UNROLL
    for (int i = 0; i < ITEMS; i++) {
        const idx run = ((idx)block_index() * ITEMS + i) * THREADS + thread_index();
        const idx row = ROWS == 1 ? 0 : QUOTIENT(run, runs_per_row);
        const idx column = (run - row * runs_per_row) * LANES;
        store(args, row, column, live_lanes<COLUMNS, LANES>(column, row < ROWS));
    }
}
