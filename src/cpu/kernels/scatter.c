/* A scatter of [ROWS, COLUMNS, RUNS, RUN] writes to [ROWS, COLUMNS, PLACES]. A task owns BLOCK
 * places of STRIP columns in scratch memory, and goes through all writes for those that are its
 * own. Lanes run along the columns, or if there are none (ALONG_WRITES), along a run. */
#include "emit/kernels/scatter.h"
#include "cpu/kernels/prelude.h"

typedef struct Task {
    idx row;
    Range places, columns;
    Element *totals; /* [BLOCK][STRIP] */
} Task;

/* Lane i goes to the column `lane_step` * i of its place. */
INLINE void write_lanes(const Args *args, Task task, idx run, idx at, idx column, idx count,
                        idx lane_step) {
    i64 places[LANES];
    Element values[LANES];
    load_place(args, task.row, column, run, at, lanes_below(count), places);
    load_value(args, task.row, column, run, at, lanes_below(count), values);
    for (idx lane = 0; lane < count; lane++) {
        const u64 own = (u64)places[lane] - (u64)task.places.first;
        if (own < (u64)range_size(task.places))
            write_to(&task.totals[own * STRIP + (column - task.columns.first) + lane * lane_step],
                     values[lane]);
    }
}

/* A write whose place is the same in every column. */
INLINE void write_strip(const Args *args, Task task, idx run, idx at) {
    i64 places[LANES];
    load_place(args, task.row, 0, run, at, 1, places);
    const u64 own = (u64)places[0] - (u64)task.places.first;
    if (own >= (u64)range_size(task.places))
        return;
    Element *totals = &task.totals[own * STRIP];
    for (idx column = task.columns.first; column < task.columns.end; column += LANES) {
        Element values[LANES] = {0};
        load_value(args, task.row, column, run, at, lanes_from(column, COLUMNS), values);
        for (int lane = 0; lane < LANES; lane++)
            write_to(totals++, values[lane]);
    }
}

INLINE void write_run(const Args *args, Task task, idx run) {
    for (idx at = 0; at < RUN; at += ALONG_WRITES ? LANES : 1) {
        if (ALONG_WRITES)
            write_lanes(args, task, run, at, 0, least(RUN - at, LANES), 0);
        else if (COLUMNS_SHARE_PLACES)
            write_strip(args, task, run, at);
        else
            for (idx column = task.columns.first; column < task.columns.end; column += LANES)
                write_lanes(args, task, run, at, column, least(COLUMNS - column, LANES), 1);
    }
}

INLINE void store_totals(const Args *args, Task task) {
    for (idx place = task.places.first; place < task.places.end; place += ALONG_WRITES ? LANES : 1)
        for (idx column = task.columns.first; column < task.columns.end; column += LANES)
            store(args, task.row, column, place,
                  ALONG_WRITES ? lanes_from(place, PLACES) : lanes_from(column, COLUMNS),
                  &task.totals[(place - task.places.first) * STRIP + column - task.columns.first]);
}

INLINE void run(const Args *args, const Team *team) {
    const idx strips = blocks_in(COLUMNS, STRIP), blocks = blocks_in(PLACES, BLOCK);
    const Range tasks = share_of(team, ROWS * strips * blocks);
    for (idx number = tasks.first; number < tasks.end; number++) {
        const Task task = {number / blocks / strips, block_of(number % blocks, BLOCK, PLACES),
                           block_of(number / blocks % strips, STRIP, COLUMNS), OWN_SCRATCH(team)};
        for (idx i = 0; i < (idx)BLOCK * STRIP; i++)
            task.totals[i] = UNWRITTEN;
        for (idx run = 0; run < RUNS; run++)
            write_run(args, task, run);
        store_totals(args, task);
    }
}
