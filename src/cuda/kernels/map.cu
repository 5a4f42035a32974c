/* Pointwise work on [ROWS, ACROSS, COLUMNS]. A thread takes ITEMS runs of LANES columns.
 *
 * ACROSS is 1 unless TRANSPOSING, when some tensor is contiguous along it and not along the
 * columns. Then a warp takes 8 of that axis by 4 runs, and a block 32 by 8, so that both kinds fill
 * whole sectors. */

KERNEL(1) {
    const Args *args = &arguments;
    constexpr int tall = TRANSPOSING ? 32 : 1, wide = TRANSPOSING ? THREADS / tall : 1;
    const idx tiles_wide = pieces(COLUMNS, LANES * wide), tiles_tall = pieces(ACROSS, tall);
    const int thread = thread_index();
    UNROLL
    for (int i = 0; i < ITEMS; i++) {
        const idx turn = (idx)block_index() * ITEMS + i;
        const idx tile = TRANSPOSING ? turn : turn * THREADS + thread;
        const idx band = ROWS * ACROSS == 1 ? 0 : QUOTIENT(tile, tiles_wide);
        const idx row = QUOTIENT(band, tiles_tall);
        const idx across = (band - row * tiles_tall) * tall + (thread / 64 * 8 + thread % 8) % tall;
        const idx column = ((tile - band * tiles_wide) * wide + thread / 8 % wide) * LANES;
        store(args, row, across, column,
              live_lanes<LANES>(column, COLUMNS, row < ROWS && across < ACROSS));
    }
}
