/* A reduce with lanes along the outputs, over [ROWS, COLUMNS, DEPTH].
 *
 * A task is a strip of STRIP vectors of one row. It is swept once for each STEP of the depth, which
 * keeps every read sequential and every sum blocked. A shallow reduce, such as a pool, is one step
 * and stays in registers. With few outputs the steps are dealt into PARTS that meet in memory.
 * PREFETCH is how far ahead in depth to fetch, if at all. */
#include "cpu/kernels/accumulator.h"

#define STRIPS blocks_in(COLUMNS, (idx)STRIP *LANES)
#define STEPS blocks_in(DEPTH, STEP)

INLINE Accumulator reduce_step(const Args *args, idx row, idx column, lanes_t live, idx step) {
    Element values[LANES];
    load(args, row, column, 0, live, values);
    Accumulator sum = accumulator_start(values, true);
    UNROLL_IF_LIGHT
    for (idx i = 0; i < STEP; i++) {
        const idx depth = step * STEP + i;
        if (DEPTH % STEP && depth == DEPTH)
            break;
        if (PREFETCH)
            load(PREFETCHING(args), row, column, depth + PREFETCH, live, values);
        load(args, row, column, depth, live, values);
        accumulator_add(&sum, values, ALL_LANES, depth, 0);
    }
    return sum;
}

INLINE void take_vector(const Args *args, idx row, idx column, lanes_t live, idx step, bool first,
                        Accumulator *total) {
    const Accumulator sum = reduce_step(args, row, column, live, STEPS > 1 ? step : 0);
    if (STEPS == 1)
        accumulator_store(args, row, column, live, &sum);
    else if (first)
        *total = sum;
    else
        accumulator_merge(total, &sum);
}

INLINE void reduce_strip(const Args *args, idx strip, Range steps, Accumulator *totals) {
    const idx row = strip / STRIPS;
    const Range columns = block_of(strip % STRIPS, (idx)STRIP * LANES, COLUMNS);
    for (idx step = steps.first; step < steps.end; step++) {
        Accumulator *total = totals;
        idx column = columns.first;
        for (; column + LANES <= columns.end; column += LANES)
            take_vector(args, row, column, ALL_LANES, step, step == steps.first, total++);
        if (COLUMNS % LANES && column < columns.end)
            take_vector(args, row, column, lanes_below(COLUMNS % LANES), step, step == steps.first,
                        total);
    }
}

/* A strip's parts lie STRIP apart. */
INLINE void store_strip(const Args *args, idx strip, const Accumulator *totals) {
    const Range columns = block_of(strip % STRIPS, (idx)STRIP * LANES, COLUMNS);
    for (idx column = columns.first; column < columns.end; column += LANES, totals++) {
        Accumulator sum = *totals;
        for (idx part = 1; part < PARTS; part++)
            accumulator_merge(&sum, &totals[part * STRIP]);
        accumulator_store(args, strip / STRIPS, column, lanes_below(COLUMNS - column), &sum);
    }
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    const Range strips = share_of(team, ROWS * STRIPS);
#if SPLIT
    Accumulator(*const parts)[PARTS][STRIP] = SCRATCH;
    const Range tasks = share_of(team, ROWS * STRIPS * PARTS);
    for (idx task = tasks.first; task < tasks.end; task++)
        reduce_strip(args, task / PARTS, part_of(task % PARTS, PARTS, STEPS),
                     parts[task / PARTS][task % PARTS]);
    wait_for(team);
    for (idx strip = strips.first; strip < strips.end; strip++)
        store_strip(args, strip, parts[strip][0]);
#else
    for (idx strip = strips.first; strip < strips.end; strip++) {
        Accumulator totals[STRIP];
        reduce_strip(args, strip, (Range){0, STEPS}, totals);
        if (STEPS > 1)
            store_strip(args, strip, totals);
    }
#endif
}
