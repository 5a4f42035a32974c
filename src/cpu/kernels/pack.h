/* Copies a block of an operand, through its hook, into the layout that the microkernel reads. */
#ifndef BALUN_CPU_KERNELS_PACK_H
#define BALUN_CPU_KERNELS_PACK_H

#include "cpu/kernels/prelude.h"

/* An operand is seen as lines, with lanes along each line. Memory is regular only within a run of a
 * line, such as one row of an image, so a hook takes a place on the line as `run` and `at`. Lines
 * come in groups of `taps`: a convolution's window on one channel, and otherwise one line. */
typedef void LoadHook(const Args *args, idx batch, idx group, idx tap, idx run, idx at,
                      lanes_t live, float *result);

typedef struct Source {
    LoadHook *load;
    idx taps, run_length;
    idx batch;
    Range lines, places;
} Source;

/* Element (row, column) is in panel column / panel_width. A vector's worth of floats after the last
 * column of each row may be overwritten, in order of rows, so each panel needs that much slack. */
typedef struct Panels {
    float *start;
    idx row_stride, panel_width, panel_stride;
} Panels;

#define ONE_PANEL ((idx)1 << 62)

INLINE float *panel_element(Panels panels, idx row, idx column) {
    const u64 panel = (u64)column / (u64)panels.panel_width;
    return panels.start + panel * panels.panel_stride + row * panels.row_stride +
           (column - panel * panels.panel_width);
}

/* Up to a vector of places within one run, none of them in the next aligned vector. */
typedef struct Piece {
    idx run, at, offset, count;
    lanes_t live;
} Piece;

/* Sizes the piece. False at the end of its run, or of all `total` places. */
INLINE bool measure_piece(Piece *piece, idx run_length, idx total) {
    const idx left = least(run_length - piece->at, total - piece->offset);
    piece->count = run_length % LANES ? least(left, LANES - (piece->offset & (LANES - 1))) : LANES;
    piece->live = (lanes_t)((1U << piece->count) - 1);
    return left > 0;
}

/* Loops over the pieces of `places`, whose ends are multiples of LANES or the end of the line. */
#define FOR_PIECES(piece, run_length, places)                                                      \
    for (Piece piece = {(places).first / (run_length), (places).first % (run_length), 0, 0, 0};    \
         (piece).offset < range_size(places); (piece).run++, (piece).at = 0)                       \
        for (; measure_piece(&(piece), run_length, range_size(places));                            \
             (piece).at += (piece).count, (piece).offset += (piece).count)

INLINE vf load_piece(const Args *args, Source from, idx line, Piece piece) {
    vf values;
    from.load(args, from.batch, line / from.taps, line % from.taps, piece.run, piece.at, piece.live,
              (float *)&values);
    return values;
}

/* Lines become rows. */
INLINE void pack_lines(const Args *args, Source from, Panels to) {
    for (idx line = from.lines.first; line < from.lines.end; line++)
        FOR_PIECES (piece, from.run_length, from.places)
            v_store(panel_element(to, line - from.lines.first, piece.offset),
                    load_piece(args, from, line, piece));
}

/* The same, with channels innermost, so that a tap's padding is worked out once for all of them. */
INLINE void pack_windows(const Args *args, Source from, Panels to) {
    FOR_PIECES (piece, from.run_length, from.places) {
        for (idx tap = 0; tap < from.taps; tap++) {
            const idx end = blocks_in(from.lines.end - tap, from.taps);
            for (idx group = blocks_in(from.lines.first - tap, from.taps); group < end; group++) {
                vf values;
                from.load(args, from.batch, group, tap, piece.run, piece.at, piece.live,
                          (float *)&values);
                v_store_lanes(
                    panel_element(to, group * from.taps + tap - from.lines.first, piece.offset),
                    values, piece.live);
            }
        }
    }
}

/* Stores the first `count` columns of a square of LANES rows as rows. */
static __attribute__((noinline, unused)) void transpose_square(float *to, idx row_stride, idx count,
                                                               const char *from, idx from_bytes) {
    vf rows[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        rows[i] = v_load(from + i * from_bytes);
    v_transpose(rows);
    UNROLL
    for (int i = 0; i < LANES; i++)
        if (i < count)
            v_store(to + i * row_stride, rows[i]);
}

INLINE void store_transposed(float *to, idx row_stride, idx count, const vf *square) {
    transpose_square(to, row_stride, count, (const char *)square, sizeof(vf));
}

/* Lines become columns. */
INLINE void pack_transposed(const Args *args, Source from, Panels to) {
    for (idx first = from.lines.first; first < from.lines.end; first += LANES)
        FOR_PIECES (piece, from.run_length, from.places) {
            vf square[LANES];
            NO_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = load_piece(args, from, least(first + i, from.lines.end - 1), piece);
            store_transposed(panel_element(to, piece.offset, first - from.lines.first),
                             to.row_stride, piece.count, square);
        }
}

#endif
