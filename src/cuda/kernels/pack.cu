/* Lays out an operand [BATCH, ROWS, TAPS, K] as the tensor cores read it from shared memory:
 * PACKED[batch][row / TILE][slab][tap][plane][group][row % TILE], where a slab is GROUPS groups of
 * k. A thread makes one group, and neighbours read neighbouring memory. */
#include "cuda/kernels/split.cuh"

KERNEL(1) {
    const Args *args = &arguments;
    constexpr int near = at_most(TILE, 8); /* Rows that neighbouring threads take. */
    const idx slabs = pieces(K, GROUPS * GROUP_K), row_tiles = pieces(ROWS, TILE);
    const idx per_row = slabs * TAPS * GROUPS, padded_rows = row_tiles * TILE;
    const idx item = (idx)block_index() * THREADS + thread_index();
    const idx batch = item / (per_row * padded_rows), place = item % (per_row * padded_rows);
    const idx row = ALONG_K ? place / (near * per_row) * near + place % near : place % padded_rows;
    const idx in_row = ALONG_K ? place / near % per_row : place / padded_rows;
    const idx group = in_row % GROUPS, tap = in_row / GROUPS % TAPS, slab = in_row / GROUPS / TAPS;
    if (batch >= BATCH)
        return;

    const idx k = (slab * GROUPS + group) * GROUP_K;
    float x[GROUP_K];
    UNROLL
    for (int i = 0; i < GROUP_K; i += 4)
        load(args, batch, row, tap, k + i, live_lanes<4>(k + i, K, row < ROWS), &x[i]);
    Group planes[USED_PLANES];
    encode_group(k, K, x, planes);

    typedef Group Slab[TAPS][USED_PLANES][GROUPS][TILE];
    Slab &to = ((Slab *)PACKED)[((i64)batch * row_tiles + row / TILE) * slabs + slab];
    UNROLL
    for (int plane = 0; plane < USED_PLANES; plane++)
        to[tap][plane][group][row % TILE] = planes[plane];
}
