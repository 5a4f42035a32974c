/* c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n], with lanes along n.
 *
 * The names are BLIS's. A task is TASK_ROWS by NC of c. For each KC of k it packs b into panels NR
 * wide, which stay in L2; MR rows of a meet each panel in turn, so c is written along its rows.
 * Packing goes through the hooks, which makes a convolution's b its image's windows, and is skipped
 * when the thread holds that block already. The microkernel fetches what will be packed next. Sums
 * wait in scratch memory until the last KC, and only then reach the store hook.
 *
 *     A_IS_MATRIX  a is read where it lies. Otherwise it is packed, MC rows at a time.
 *     KEEPS_A      A task's rows stay packed, all of k, for the next columns.
 *     B_IS_FROZEN  contract_panels.c has packed all of b.
 *     C_ALONG_M    The store's lanes run along m. A Linear with few rows runs so, with its weights
 *                  as a: only its small input and output are transposed.
 *     SPLIT        Tasks also divide k into PARTS, whose sums are added at the end. */
#include "cpu/kernels/microkernel.h"
#include "cpu/kernels/operands.h"

#define ROW_BLOCKS blocks_in(M, TASK_ROWS)
#define COLUMN_BLOCKS blocks_in(N, NC)
#define DEPTH_BLOCKS blocks_in(K, KC)

/* Steps of k between prefetches. */
#define STRETCH LINE_FLOATS

/* Tasks with equal keys have the same rows of a, or the same columns of b. */
typedef struct Task {
    idx number, batch, part, a_key, b_key;
    Range rows, columns, depth_blocks;
} Task;

/* Neighbours share what stays packed. */
INLINE Task task_at(const Args *args, idx number) {
    const idx parts = SPLIT ? PARTS : 1, whole = number / ROW_BLOCKS / COLUMN_BLOCKS;
    const idx row = (KEEPS_A ? number / COLUMN_BLOCKS : number) % ROW_BLOCKS;
    const idx column = (KEEPS_A ? number : number / ROW_BLOCKS) % COLUMN_BLOCKS;
    return (Task){number,
                  whole / parts,
                  whole % parts,
                  whole * ROW_BLOCKS + row,
                  whole * COLUMN_BLOCKS + column,
                  block_of(row, TASK_ROWS, M),
                  block_of(column, NC, N),
                  part_of(whole % parts, parts, DEPTH_BLOCKS)};
}

/* Rows of sums, from the corner of the task or tile that they belong to. */
typedef struct Sums {
    float *start;
    idx stride;
} Sums;

INLINE Sums sums_at(Sums sums, idx row, idx column) {
    return (Sums){sums.start + row * sums.stride + column, sums.stride};
}

/* Packing */

INLINE void load_a_words(const Args *args, idx batch, idx group, idx tap, idx run, idx at,
                         lanes_t live, float *result) {
    load_words(args, load_a, A_ALONG_K, batch, group, tap, run, at, live, result);
}

INLINE Source a_source(const Args *args, idx batch, Range rows, Range depths) {
    return (Source){
        load_a_words, 1, A_RUN, batch, A_ALONG_K ? rows : depths, A_ALONG_K ? depths : rows};
}

INLINE void pack_a(const Args *args, float *start, idx batch, Range rows, Range depths) {
    const Panels to = {start, A_STRIDE, ONE_PANEL, 0};
    if (A_ALONG_K)
        pack_lines(args, a_source(args, batch, rows, depths), to);
    else
        pack_transposed(args, a_source(args, batch, rows, depths), to);
}

#if B_IS_FROZEN
INLINE float *frozen_panel(const Args *args, idx batch, idx panel, idx k) {
    return (float *)PANELS + (batch * blocks_in(N, NR) + panel) * PANEL_FLOATS + k * NR;
}
#endif

/* Prefetching */

/* What is left to fetch of a block. */
typedef struct Stream {
    idx batch, place;
    Range lines, places;
} Stream;

/* All that the microkernel needs to fetch the blocks that come next. */
typedef struct Coming {
    Args args;
    Stream a, b;
} Coming;

INLINE Stream stream_of(Source source) {
    return (Stream){source.batch, source.places.first, source.lines, source.places};
}

INLINE Stream b_stream(const Args *args, idx batch, Range depths, Range columns) {
    if (!B_IS_FROZEN)
        return stream_of(b_source(args, batch, depths, columns));
    const Range panels = {columns.first / NR, blocks_in(columns.end, NR)};
    return (Stream){batch, depths.first * NR, panels, {depths.first * NR, depths.end * NR}};
}

INLINE void fetch_b(const Args *args, idx batch, idx line, idx tap, idx run, idx at, lanes_t live,
                    float *unused) {
#if B_IS_FROZEN
    fetch_line_to_l2(frozen_panel(args, batch, line, 0) + at);
#else
    load_b_words(args, batch, line, tap, run, at, live, unused);
#endif
}

INLINE void fetch_vectors(const Args *args, LoadHook *load, idx run_length, Stream *stream,
                          idx count) {
    idx line = stream->lines.first, place = stream->place;
    for (; count > 0 && line < stream->lines.end; count--) {
        const idx run = run_of(place, run_length);
        float unused[LANES];
        load(PREFETCHING(args), stream->batch, line, 0, run, place - run * run_length, ALL_LANES,
             unused);
        place += LANES;
        if (place >= stream->places.end)
            line++, place = stream->places.first;
    }
    stream->lines.first = line, stream->place = place;
}

/* The microkernels */

typedef struct Factors {
    const char *a;
    const float *b;
    idx depth, rows;
} Factors;

INLINE idx a_row_bytes(const Args *args) {
    return A_IS_MATRIX ? bytes_between_lines(args, load_a) : A_STRIDE * (idx)sizeof(float);
}

/* If it is `ragged`, a tile repeats its last row, into sums that are never stored. */
INLINE void multiply_some(Coming *coming, Factors factors, Sums sums, bool adds, int rows,
                          int vectors, bool ragged) {
    const Args *const args = PLAIN(&coming->args);
    const idx stride = a_row_bytes(args);
    const char *a[MR];
    UNROLL
    for (int i = 0; i < rows; i++)
        a[i] = factors.a + (ragged ? least(i, factors.rows - 1) : i) * stride;
    Tile tile;
    clear_tile(&tile);
    for (idx k = 0; k < factors.depth;) {
        if (!A_IS_MATRIX)
            fetch_vectors(args, load_a_words, A_RUN, &coming->a, A_FETCHES);
        if (B_TAPS == 1)
            fetch_vectors(args, fetch_b, B_IS_FROZEN ? ONE_PANEL : B_RUN, &coming->b, B_FETCHES);
        UNROLL
        for (int i = 0; i < rows; i++)
            if (rows == MR && (A_IS_MATRIX || KEEPS_A))
                fetch_line_to_l2(a[i] + MR * stride + k * sizeof(float));
        for (const idx end = least(k + STRETCH, factors.depth); k < end; k++) {
            UNROLL
            for (idx j = 0; j < NR; j += LINE_FLOATS)
                if (B_IS_FROZEN && rows < MR) /* If these are the only rows, b is in memory. */
                    fetch_line(factors.b + k * NR + j + 2LL * PREFETCH_DISTANCE);
            UNROLL
            for (int i = 0; i < rows; i++) {
                const vf a_value = v_splat_word(a[i] + k * sizeof(float));
                UNROLL
                for (idx j = 0; j < vectors; j++) {
                    const vf b_value = v_load(factors.b + k * NR + j * LANES);
                    tile.sums[i][j] = v_fma_words(a_value, b_value, tile.sums[i][j]);
                }
            }
        }
    }
    write_part_of_tile(sums.start, sums.stride, adds, &tile, rows, vectors);
}

MICROKERNEL void multiply_whole(Coming *coming, const Factors *factors, Sums sums, bool adds) {
    multiply_some(coming, *factors, sums, adds, MR, NR_VECTORS, false);
}

MICROKERNEL void multiply_low(Coming *coming, const Factors *factors, Sums sums, bool adds) {
    multiply_some(coming, *factors, sums, adds, EDGE_ROWS, NR_VECTORS, true);
}

MICROKERNEL void multiply_slim(Coming *coming, const Factors *factors, Sums sums, bool adds) {
    multiply_some(coming, *factors, sums, adds, MR, EDGE_VECTORS, true);
}

/* A tile at an edge of c is made of smaller ones, so that little is computed in vain. */
INLINE void multiply_chain(const Args *args, Coming *coming, Factors factors, idx columns,
                           Sums sums, bool adds) {
    if (EDGE_VECTORS < NR_VECTORS && columns <= NR - LANES) {
        for (; columns > 0; columns -= (idx)EDGE_VECTORS * LANES) {
            multiply_slim(coming, &factors, sums, adds);
            factors.b += (idx)EDGE_VECTORS * LANES, sums.start += (idx)EDGE_VECTORS * LANES;
        }
    } else if (EDGE_ROWS < MR && factors.rows < MR) {
        for (; factors.rows > 0; factors.rows -= EDGE_ROWS) {
            multiply_low(coming, &factors, sums, adds);
            factors.a += EDGE_ROWS * a_row_bytes(args), sums = sums_at(sums, EDGE_ROWS, 0);
        }
    } else {
        multiply_whole(coming, &factors, sums, adds);
    }
}

/* Rounding errors grow with the run of products that one register adds up. With runs of this
 * length they are about those of eager's libraries. */
#define LONGEST_CHAIN 384

INLINE void multiply(const Args *args, Coming *coming, Factors factors, idx columns, Sums sums,
                     bool adds) {
    const idx depth = factors.depth;
    const idx chain = blocks_in(depth, blocks_in(depth, LONGEST_CHAIN) * STRETCH) * STRETCH;
    NO_UNROLL
    for (idx k = 0; k < depth; k += chain) {
        factors.depth = least(chain, depth - k);
        multiply_chain(args, coming, factors, columns, sums, adds || k > 0);
        factors.a += chain * sizeof(float), factors.b += chain * NR;
    }
}

/* Storing */

/* Lines are rows of c, or with C_ALONG_M its columns. */
INLINE void store_lines(const Args *args, idx batch, Range lines, Range places, Sums sums) {
    NO_UNROLL
    for (idx line = lines.first; line < lines.end; line++)
        FOR_PIECES (piece, C_RUN, places)
            store(args, batch, line, piece.run, piece.at, piece.live,
                  sums_at(sums, line - lines.first, piece.offset).start);
}

INLINE void store_tile(const Args *args, idx batch, idx row, idx column, Sums sums) {
    const idx run = run_of(column, C_RUN), at = column - run * C_RUN;
    const Range rows = {row, least(row + MR, M)};
    if (C_RUN % NR && at + NR > C_RUN) {
        store_lines(args, batch, rows, (Range){column, least(column + NR, N)}, sums);
        return;
    }
    NO_UNROLL
    for (; row < rows.end; row++, sums.start += sums.stride) {
        NO_UNROLL
        for (idx j = 0; j < NR; j += LANES)
            store(args, batch, row, run, at + j, ALL_LANES, sums.start + j);
    }
}

/* Up to MC rows. */
INLINE void store_strip(const Args *args, idx batch, Range rows, Range columns, Sums sums) {
    if (!C_ALONG_M) {
        store_lines(args, batch, rows, columns, sums);
        return;
    }
    for (idx column = 0; column < range_size(columns); column += LANES) {
        float turned[LANES + 1][MC];
        for (idx row = 0; row < range_size(rows); row += LANES)
            transpose_square(&turned[0][row], MC, LANES,
                             (const char *)sums_at(sums, row, column).start,
                             sums.stride * (idx)sizeof(float));
        const idx first = columns.first + column;
        store_lines(args, batch, (Range){first, least(first + LANES, columns.end)}, rows,
                    (Sums){turned[0], MC});
    }
}

/* What the epilogue reads, and the lines that it writes unless it streams. */
INLINE void prefetch_tile(const Args *args, idx batch, idx row, idx column) {
    const idx run = run_of(column, C_RUN), at = column - run * C_RUN;
    const float unused[LANES] = {0};
    NO_UNROLL
    for (idx i = 0; i < MR; i++)
        for (idx j = 0; j < NR + (C_RUN % LINE_FLOATS != 0); j += LINE_FLOATS)
            store(PREFETCHING(args), batch, row + i, run, at + j, ALL_LANES, unused);
}

/* The loops */

#if SPLIT
INLINE Sums sums_of_part(const Args *args, idx batch, idx part) {
    return (Sums){(float *)PART_SUMS + (batch * PARTS + part) * PART_FLOATS, SUMS_STRIDE};
}

INLINE void add_parts(const Args *args, const Team *team) {
    const idx strips = blocks_in(M, MC);
    const Range tasks = share_of(team, BATCH * strips);
    for (idx task = tasks.first; task < tasks.end; task++) {
        const Range rows = block_of(task % strips, MC, M);
        const Sums total = sums_at(sums_of_part(args, task / strips, 0), rows.first, 0);
        for (idx part = 1; part < PARTS; part++)
            for (idx row = 0; row < range_size(rows); row++)
                for (idx column = 0; column < N; column += LANES) {
                    float *const sum = sums_at(total, row, column).start;
                    v_store(sum, v_load(sum) + v_load(sum + part * PART_FLOATS));
                }
        store_strip(args, task / strips, rows, (Range){0, N}, total);
    }
}
#endif

/* What a task does with one KC of k. */
typedef struct Block {
    Task task;
    Range depths;
    bool adds, is_last;
} Block;

INLINE void multiply_strip(const Args *args, Coming *coming, Block block, Range rows, const char *a,
                           const float *b, Sums strip) {
    const Range columns = block.task.columns;
    const bool stores_tiles = !SPLIT && !C_ALONG_M && block.is_last;
    for (idx row = rows.first; row < rows.end; row += MR, a += MR * a_row_bytes(args)) {
        const float *panel = b;
        for (idx column = columns.first; column < columns.end; column += NR) {
            const Sums sums =
                KEEPS_SUMS ? sums_at(strip, row - rows.first, column - columns.first) : strip;
            if (PREFETCH_C && stores_tiles)
                prefetch_tile(args, block.task.batch, row, column);
            multiply(args, coming, (Factors){a, panel, range_size(block.depths), rows.end - row},
                     columns.end - column, sums, block.adds);
            if (stores_tiles)
                store_tile(args, block.task.batch, row, column, sums);
            panel += PANEL_FLOATS;
        }
    }
    if (!SPLIT && C_ALONG_M && block.is_last)
        store_strip(args, block.task.batch, rows, columns, strip);
}

/* One thread's state from task to task. */
typedef struct Worker {
    float *scratch;            /* Packed a, then packed b from B_START and sums from SUMS_START. */
    idx a_key, b_key, b_depth; /* What is packed there. */
    Coming coming;
} Worker;

INLINE Range strip_from(idx row, Task task) {
    return (Range){row, least(row + MC, task.rows.end)};
}

INLINE Range first_depths(const Args *args, Task task) {
    return block_of(task.depth_blocks.first, KC, K);
}

INLINE Range deeper(const Args *args, Block block) {
    return (Range){block.depths.end, least(block.depths.end + KC, K)};
}

INLINE Sums sums_of_strip(const Args *args, const Worker *worker, Task task, idx row) {
#if SPLIT
    return sums_at(sums_of_part(args, task.batch, task.part), row, task.columns.first);
#else
    const Sums sums = {worker->scratch + SUMS_START, SUMS_STRIDE};
    return sums_at(sums, K > KC ? row - task.rows.first : 0, 0);
#endif
}

/* The block's panels. A thread fetches ahead only within the share that it is working on. */
INLINE const float *provide_b(const Args *args, Worker *worker, Block block, idx share_end) {
    const Task task = block.task;
#if B_IS_FROZEN
    float *const b = frozen_panel(args, task.batch, task.columns.first / NR, block.depths.first);
#else
    float *const b = worker->scratch + B_START;
#endif
    if (worker->b_key == task.b_key && worker->b_depth == block.depths.first)
        return b;
    worker->b_key = task.b_key, worker->b_depth = block.depths.first;
    if (!B_IS_FROZEN)
        pack_b(args, task.batch, block.depths, task.columns, (Panels){b, NR, NR, PANEL_FLOATS});
    const idx with_another_b = K > KC || KEEPS_A ? task.number + 1 : (task.b_key + 1) * ROW_BLOCKS;
    if (K > KC && !block.is_last) {
        worker->coming.b = b_stream(args, task.batch, deeper(args, block), task.columns);
    } else if (with_another_b < share_end) {
        const Task next = task_at(args, with_another_b);
        worker->coming.b = b_stream(args, next.batch, first_depths(args, next), next.columns);
    }
    return b;
}

/* The block's `rows` of a. */
INLINE const char *provide_a(const Args *args, Worker *worker, Block block, Range rows,
                             idx share_end) {
    Task task = block.task;
    Range depths = block.depths;
    if (A_IS_MATRIX)
        return locate(args, load_a, task.batch, rows.first, depths.first);
    float *const a =
        worker->scratch + (KEEPS_A ? (rows.first - task.rows.first) * A_STRIDE + depths.first : 0);
    if (KEEPS_A && worker->a_key == task.a_key)
        return (const char *)a;
    pack_a(args, a, task.batch, rows, depths);
    if (rows.end < task.rows.end) {
        task.rows.first = rows.end;
    } else if (K > KC && !block.is_last) {
        depths = deeper(args, block);
    } else if (!KEEPS_A && task.number + 1 < share_end) {
        task = task_at(args, task.number + 1);
        depths = first_depths(args, task);
    } else {
        return (const char *)a;
    }
    worker->coming.a =
        stream_of(a_source(args, task.batch, strip_from(task.rows.first, task), depths));
    return (const char *)a;
}

INLINE void run_task(const Args *args, Worker *worker, Task task, idx share_end) {
    for (idx i = task.depth_blocks.first; i < task.depth_blocks.end; i++) {
        const Block block = {task, block_of(i, KC, K), i > task.depth_blocks.first,
                             i + 1 == task.depth_blocks.end};
        const float *const b = provide_b(args, worker, block, share_end);
        for (idx row = task.rows.first; row < task.rows.end; row += MC) {
            const Range rows = strip_from(row, task);
            multiply_strip(args, &worker->coming, block, rows,
                           provide_a(args, worker, block, rows, share_end), b,
                           sums_of_strip(args, worker, task, row));
        }
    }
    worker->a_key = task.a_key;
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    Worker worker = {OWN_SCRATCH(team), -1, -1, -1, {.args = *args}};
    FOR_CLAIMED (number, team, TASKS, TASKS_PER_CLAIM)
        run_task(args, &worker, task_at(args, number), claim.share_end);
#if SPLIT
    wait_for(team);
    add_parts(args, team);
#endif
}
