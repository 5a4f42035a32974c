/* A reduce with lanes along the reduced axes, over [OUTPUTS, RUNS, RUN_LENGTH].
 *
 * Runs are cut into segments, each summed afresh and then merged, so that long sums do not drift.
 * With few outputs (SPLIT), each output's segments are dealt into PARTS that meet in memory.
 * Neither cut depends on the number of threads, so the result does not. */
#include "cpu/kernels/accumulator.h"

#define SEGMENT ((idx)32 * CHAINS * LANES)
#define SEGMENTS_IN_RUN blocks_in(RUN_LENGTH, SEGMENT)

INLINE Accumulator empty_accumulator(const Args *args, idx output) {
    Element sample[LANES];
    load(args, output, 0, 0, 1, sample);
    return accumulator_start(sample, false);
}

INLINE void add_vector(Accumulator *sum, const Args *args, idx output, idx run, idx at,
                       lanes_t live) {
    Element values[LANES];
    if (PREFETCH)
        load(PREFETCHING(args), output, run, at + PREFETCH, live, values);
    load(args, output, run, at, live, values);
    accumulator_add(sum, values, live, run * RUN_LENGTH + at, 1);
}

INLINE Accumulator reduce_segment(const Args *args, const Accumulator *empty, idx output,
                                  idx segment) {
    const idx run = segment / SEGMENTS_IN_RUN;
    const Range places = block_of(segment % SEGMENTS_IN_RUN, SEGMENT, RUN_LENGTH);
    Accumulator sum = *empty;
    idx at = places.first;
    if (CHAINS > 1 && RUN_LENGTH >= 4 * CHAINS * LANES) {
        Accumulator chains[CHAINS];
        UNROLL
        for (int i = 0; i < CHAINS; i++)
            chains[i] = *empty;
        for (; at + (idx)CHAINS * LANES <= places.end; at += (idx)CHAINS * LANES) {
            UNROLL
            for (idx i = 0; i < CHAINS; i++)
                add_vector(&chains[i], args, output, run, at + i * LANES, ALL_LANES);
        }
        sum = chains[0];
        UNROLL
        for (int i = 1; i < CHAINS; i++)
            accumulator_merge(&sum, &chains[i]);
    }
    for (; at + LANES <= places.end; at += LANES)
        add_vector(&sum, args, output, run, at, ALL_LANES);
    if (RUN_LENGTH % LANES && at < places.end)
        add_vector(&sum, args, output, run, at, lanes_below(RUN_LENGTH % LANES));
    return sum;
}

INLINE Accumulator reduce_part(const Args *args, idx output, idx part) {
    const Accumulator empty = empty_accumulator(args, output);
    if (RUNS * SEGMENTS_IN_RUN == 1)
        return reduce_segment(args, &empty, output, 0);
    const Range segments = part_of(part, PARTS, RUNS * SEGMENTS_IN_RUN);
    Accumulator sum = empty;
    for (idx segment = segments.first; segment < segments.end; segment++) {
        const Accumulator more = reduce_segment(args, &empty, output, segment);
        accumulator_merge(&sum, &more);
    }
    return sum;
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
#if SPLIT
    Accumulator *const parts = SCRATCH;
    const Range tasks = share_of(team, (idx)PARTS * OUTPUTS);
    for (idx task = tasks.first; task < tasks.end; task++)
        parts[task] = reduce_part(args, task % OUTPUTS, task / OUTPUTS);
    wait_for(team);
#endif
    const Range groups = share_of(team, blocks_in(OUTPUTS, LANES));
    for (idx group = groups.first; group < groups.end; group++) {
        const Range outputs = block_of(group, LANES, OUTPUTS);
        Accumulator results = {0};
        for (idx output = outputs.first; output < outputs.end; output++) {
#if SPLIT
            Accumulator sum = parts[output];
            for (idx part = 1; part < PARTS; part++)
                accumulator_merge(&sum, &parts[part * OUTPUTS + output]);
#else
            const Accumulator sum = reduce_part(args, output, 0);
#endif
            accumulator_fold(&results, (int)(output - outputs.first), &sum);
        }
        accumulator_store(args, 0, outputs.first, lanes_below(range_size(outputs)), &results);
    }
}
