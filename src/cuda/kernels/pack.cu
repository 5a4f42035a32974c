/* Splits one operand of contract_wgmma.cu, [BATCH, ROWS, K], into the slabs that its stages hold:
 * PACKED[batch][row / TILE][k / 32][plane][k % 32 / 8][row % TILE], of 8 bfloat16 each. A block
 * does 64 rows of a slab. */
#include "cuda/kernels/split.cuh"

KERNEL(1) {
    const Args *args = &arguments;
    constexpr idx slabs = pieces(K, 32), bands = pieces(ROWS, TILE) * (TILE / 64);
    const idx place = block_index() % (slabs * bands), batch = block_index() / (slabs * bands);
    const idx slab = ALONG_K ? place % slabs : place / bands;
    const idx band = ALONG_K ? place / slabs : place % bands;
    const int octet = ALONG_K ? thread_index() / 8 % 4 : thread_index() / 64;
    const idx row = 64 * band + (ALONG_K ? thread_index() / WARP * 8 + thread_index() % 8
                                         : thread_index() % 64);

    Vector<u32, 4> planes[PLANES];
    UNROLL
    for (int quad = 0; quad < 2; quad++) {
        const idx k = 32 * slab + 8 * octet + 4 * quad;
        float x[4];
        load(args, batch, row, k, live_lanes<K, 4>(k, row < ROWS), x);
        zero_from(k, x);
        UNROLL
        for (int word = 0; word < 2; word++) {
            u32 parts[PLANES];
            split_pair(x[2 * word], x[2 * word + 1], parts);
            UNROLL
            for (int plane = 0; plane < PLANES; plane++)
                planes[plane].word[2 * quad + word] = parts[plane];
        }
    }
    typedef Vector<u32, 4> Slab[PLANES][4][TILE];
    Slab &to = ((Slab *)PACKED)[((i64)batch * pieces(ROWS, TILE) + row / TILE) * slabs + slab];
    UNROLL
    for (int plane = 0; plane < PLANES; plane++)
        to[plane][octet][row % TILE] = planes[plane];
}
