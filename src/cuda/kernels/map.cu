/* Pointwise work on [ROWS, ACROSS, COLUMNS]. A thread takes ITEMS runs of LANES columns.
 *
 * ACROSS is 1 unless some tensor is contiguous along another axis than the columns. Then a warp
 * takes 8 of that axis by 4 runs, and a block 32 by 8, so that both kinds fill whole sectors. */

KERNEL(1) {
    const Args *args = &arguments;
    constexpr int tall = ACROSS > 1 ? 32 : 1, wide = ACROSS > 1 ? THREADS / tall : 1;
    constexpr idx tiles_wide = pieces(COLUMNS, LANES * wide), tiles_tall = pieces(ACROSS, tall);
    const int thread = thread_index();
    UNROLL
    for (int i = 0; i < ITEMS; i++) {
        const idx turn = (idx)block_index() * ITEMS + i;
        const idx tile = ACROSS > 1 ? turn : turn * THREADS + thread;
        const idx band = ROWS * ACROSS == 1 ? 0 : QUOTIENT(tile, tiles_wide);
        const idx row = QUOTIENT(band, tiles_tall);
        const idx across = (band - row * tiles_tall) * tall + (thread / 64 * 8 + thread % 8) % tall;
        const idx column = ((tile - band * tiles_wide) * wide + thread / 8 % wide) * LANES;
        store(args, row, across, column,
              live_lanes<COLUMNS, LANES>(column, row < ROWS && across < ACROSS));
    }
}
