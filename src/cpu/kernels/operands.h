/* A packed product's operands as words, which is all that packing knows of them. K and the runs
 * along k count words; DEPTH counts values. */
#ifndef BALUN_CPU_KERNELS_OPERANDS_H
#define BALUN_CPU_KERNELS_OPERANDS_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/words.h"

#define ODD_DEPTH (DEPTH & 1)

/* Spares the division where there is only one run. */
INLINE idx run_of(idx place, idx run_length) {
    return place < run_length ? 0 : place / run_length;
}

INLINE void load_words(const Args *args, LoadHook *load, bool along_k, idx batch, idx group,
                       idx tap, idx run, idx at, lanes_t live, float *result) {
    if (!PAIRS) {
        load(args, batch, group, tap, run, at, live, result);
        return;
    }
    vf first, second = {0};
    if (along_k) {
        idx count = 2 * (idx)__builtin_popcount(live);
        if (ODD_DEPTH)
            count = least(count, DEPTH - 2 * at);
        const lanes_t first_live = lanes_below(count), second_live = lanes_below(count - LANES);
        load(args, batch, group, 0, run, 2 * at, first_live, (float *)&first);
        load(args, batch, group, 0, run, 2 * at + LANES, second_live, (float *)&second);
        if (ODD_DEPTH) {
            first = v_where(lanes_as_mask(first_live), first, v_splat(0));
            second = v_where(lanes_as_mask(second_live), second, v_splat(0));
        }
        v_store(result, neighbours_as_pairs(first, second));
    } else {
        load(args, batch, 2 * group, 0, run, at, live, (float *)&first);
        if (!ODD_DEPTH || 2 * group + 1 < DEPTH)
            load(args, batch, 2 * group + 1, 0, run, at, live, (float *)&second);
        v_store(result, as_pairs(first, second));
    }
}

/* Where a word is, in a matrix that lies in memory as words along k. */
INLINE const char *locate(const Args *args, LoadHook *load, idx batch, idx line, idx k) {
    const char *address = 0;
    float unused[LANES];
    load(LOCATING(args, &address), batch, line, 0, 0, k * PER_WORD, ALL_LANES, unused);
    return address;
}

INLINE idx bytes_between_lines(const Args *args, LoadHook *load) {
    return locate(args, load, 0, 1, 0) - locate(args, load, 0, 0, 0);
}

INLINE void load_b_words(const Args *args, idx batch, idx group, idx tap, idx run, idx at,
                         lanes_t live, float *result) {
    load_words(args, load_b, B_ALONG_K, batch, group, tap, run, at, live, result);
}

INLINE Source b_source(const Args *args, idx batch, Range depths, Range columns) {
    const Range lines = B_ALONG_K ? columns : depths, places = B_ALONG_K ? depths : columns;
    return (Source){load_b_words, B_TAPS, B_RUN, batch, lines, places};
}

/* Transposes straight from the tensor what it can. Returns the columns that are left. */
INLINE Range pack_whole_squares(const Args *args, idx batch, Range depths, Range columns,
                                Panels *to) {
    const idx stride = bytes_between_lines(args, load_b), depth = range_size(depths);
    if (depth < LANES)
        return columns;
    for (; range_size(columns) >= to->panel_width; to->start += to->panel_stride)
        for (idx column = 0; column < to->panel_width; column += LANES, columns.first += LANES) {
            const char *const from = locate(args, load_b, batch, columns.first, depths.first);
            for (idx next = 0; next < depth; next += LANES) {
                const idx k = least(next, depth - LANES);
                transpose_square(to->start + k * to->row_stride + column, to->row_stride, LANES,
                                 from + k * sizeof(float), stride);
            }
        }
    return columns;
}

/* The first panel of `columns`, from a b that lies along them. Most lie within one run. */
INLINE void pack_panel(const Args *args, idx batch, Range depths, Range columns, Panels to) {
    const idx run = run_of(columns.first, B_RUN), at = columns.first - run * B_RUN;
    if (B_RUN % to.panel_width && at + to.panel_width > B_RUN) {
        columns.end = least(columns.end, columns.first + to.panel_width);
        pack_lines(args, b_source(args, batch, depths, columns),
                   (Panels){to.start, to.row_stride, ONE_PANEL, 0});
        return;
    }
    for (idx k = depths.first; k < depths.end; k++, to.start += to.row_stride) {
        UNROLL_IF_LIGHT
        for (idx j = 0; j < to.panel_width; j += LANES)
            load_b_words(args, batch, k, 0, run, at + j, ALL_LANES, to.start + j);
    }
}

/* Into panels [k][column]. Whole vectors of columns are written, so that none holds stale
 * subnormals, which would be slow. */
INLINE void pack_b(const Args *args, idx batch, Range depths, Range columns, Panels to) {
    if (B_IS_MATRIX)
        columns = pack_whole_squares(args, batch, depths, columns, &to);
    const Source from = b_source(args, batch, depths, columns);
    if (B_ALONG_K) {
        pack_transposed(args, from, to);
    } else if (B_TAPS > 1) {
        if (range_size(columns) % LANES)
            clear(panel_element(to, 0, range_size(columns) / to.panel_width * to.panel_width),
                  to.panel_stride * sizeof(float));
        pack_windows(args, from, to);
    } else {
        for (; columns.first < columns.end; columns.first += to.panel_width) {
            pack_panel(args, batch, depths, columns, to);
            to.start += to.panel_stride;
        }
    }
}

#endif
