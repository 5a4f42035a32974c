/* c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n], for so few rows that packing b
 * would cost more than using it. All of a is packed, and b is read in place, once and in order:
 * as dot products if it lies along k, and otherwise a few of its rows at a time. A task is NC
 * columns. */
#include "cpu/kernels/pack.h"

/* A thread's scratch memory holds the rows of a, and from C_START those of c. */
INLINE float *a_row(const Args *args, float *scratch, idx row) {
    return scratch + row * A_STRIDE;
}

INLINE float *c_row(const Args *args, float *scratch, idx row) {
    return scratch + C_START + row * (NC + LANES);
}

INLINE void pack_a(const Args *args, float *scratch, idx batch) {
    const Range rows = {0, M}, depths = {0, K};
    const Panels to = {scratch, A_STRIDE, ONE_PANEL, 0};
    if (A_ALONG_K)
        pack_lines(args, (Source){load_a, 1, A_RUN, batch, rows, depths}, to);
    else
        pack_transposed(args, (Source){load_a, 1, A_RUN, batch, depths, rows}, to);
    for (idx row = 0; row < M; row++)
        v_store(a_row(args, scratch, row) + K, v_splat(0));
    clear(a_row(args, scratch, M), (blocks_in(M, MR) * MR - M) * A_STRIDE * sizeof(float));
}

#if B_ALONG_K
/* Adds a vector of products to each of MR by NR dot products. */
INLINE void add_products(const Args *args, vf sums[MR][NR], float *scratch, idx batch, idx row,
                         idx column, idx k, lanes_t live) {
    /* Near the end of its rows, the prefetch moves on to the next ones. */
    const idx ahead = k + least(K, 2 * PREFETCH_DISTANCE);
    const idx ahead_column = ahead < K ? column : column + NR,
              ahead_k = ahead < K ? ahead : ahead - K;
    UNROLL
    for (idx j = 0; j < NR; j++) {
        float values[LANES];
        if (row == 0)
            load_b(PREFETCHING(args), batch, ahead_column + j, 0, 0, ahead_k, live, values);
        load_b(args, batch, N % NR ? least(column + j, N - 1) : column + j, 0, 0, k, live, values);
        const vf b = v_where(lanes_as_mask(live), v_load(values), v_splat(0));
        UNROLL
        for (int i = 0; i < MR; i++)
            sums[i][j] = v_fma(v_load(a_row(args, scratch, row + i) + k), b, sums[i][j]);
    }
}

INLINE void multiply(const Args *args, float *scratch, idx batch, Range columns) {
    for (idx column = columns.first; column < columns.end; column += NR) {
        for (idx row = 0; row < M; row += MR) {
            vf sums[MR][NR];
            UNROLL
            for (int i = 0; i < MR * NR; i++)
                sums[i / NR][i % NR] = v_splat(0);
            for (idx k = 0; k + LANES <= K; k += LANES)
                add_products(args, sums, scratch, batch, row, column, k, ALL_LANES);
            if (K % LANES)
                add_products(args, sums, scratch, batch, row, column, K - K % LANES,
                             lanes_below(K % LANES));
            UNROLL
            for (int i = 0; i < MR * NR; i++)
                c_row(args, scratch, row + i / NR)[column - columns.first + i % NR] =
                    v_sum_across(sums[i / NR][i % NR]);
        }
    }
}
#else
/* Adds `count` rows of b, at most KR, to every row of c. */
INLINE void add_rows(const Args *args, float *scratch, idx batch, Range columns, idx k, idx count) {
    const Source from = {load_b, 1, B_RUN, batch, {0, K}, columns};
    FOR_PIECES (piece, B_RUN, columns) {
        vf b[KR];
        UNROLL
        for (idx i = 0; i < count; i++) {
            if (PREFETCH)
                load_piece(PREFETCHING(args), from, k + KR + i, piece);
            b[i] = load_piece(args, from, k + i, piece);
        }
        UNROLL
        for (idx row = 0; row < MOST_ROWS; row++) {
            if (row == M)
                break;
            vf sum = b[0] * a_row(args, scratch, row)[k];
            UNROLL
            for (idx i = 1; i < count; i++)
                sum = v_fma(b[i], v_splat(a_row(args, scratch, row)[k + i]), sum);
            float *const c = c_row(args, scratch, row) + piece.offset;
            v_store_lanes(c, v_load(c) + sum, piece.live);
        }
    }
}

INLINE void multiply(const Args *args, float *scratch, idx batch, Range columns) {
    clear(c_row(args, scratch, 0), M * (NC + LANES) * sizeof(float));
    for (idx k = 0; k + KR <= K; k += KR)
        add_rows(args, scratch, batch, columns, k, KR);
    for (idx k = K - K % KR; k < K; k++)
        add_rows(args, scratch, batch, columns, k, 1);
}
#endif

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    float *const scratch = OWN_SCRATCH(team);
    const idx across = blocks_in(N, NC);
    const Range tasks = share_of(team, BATCH * across);
    for (idx task = tasks.first; task < tasks.end; task++) {
        const idx batch = task / across;
        const Range columns = block_of(task % across, NC, N);
        if (task == tasks.first || columns.first == 0)
            pack_a(args, scratch, batch);
        multiply(args, scratch, batch, columns);
        for (idx row = 0; row < M; row++)
            FOR_PIECES (piece, C_RUN, columns)
                store(args, batch, row, piece.run, piece.at, piece.live,
                      c_row(args, scratch, row) + piece.offset);
    }
}
