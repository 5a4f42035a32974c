/* Reduces [ROWS, COLUMNS] outputs over [SEGMENTS, LENGTH] elements each, with a team per output.
 *
 * ALONG, lanes run over the length and there is one column. Otherwise lanes run over the columns
 * and there is one segment. With SPLITS > 1 that many blocks share an output and leave States in
 * PARTIALS, which a second launch with GATHERING merges. The order never varies. */
#include "cuda/kernels/team.cuh"
#include "emit/kernels/zoom.h"

constexpr int OUTPUTS = ALONG ? 1 : LANES; /* Of one thread. */
constexpr int RUN = ALONG ? LANES : 1;     /* Elements of one output in one hook call. */
constexpr int BATCH = DEPTH * RUN;

#define RUNS_PER_SEGMENT pieces(LENGTH, RUN)
#define RUNS (SEGMENTS * RUNS_PER_SEGMENT)
#define GROUPS_PER_ROW pieces(COLUMNS, OUTPUTS)
#define GROUPS (ROWS * GROUPS_PER_ROW)
#define GROUP_TILES pieces(GROUPS, TEAMS)

/* A batch is summed in float32 and batches in double: no drift, and few conversions. */
INLINE State state_of_batch(const Element (&x)[BATCH], const bool (&live)[BATCH],
                            const idx (&position)[BATCH]) {
#if ELEMENT == ELEMENT_F32 && REDUCER == REDUCE_SUM
    float sum = 0;
    UNROLL
    for (int i = 0; i < BATCH; i++)
        sum += live[i] ? x[i] : 0;
    return state_of(sum, 0);
#elif ELEMENT == ELEMENT_F32 && REDUCER == REDUCE_MOMENTS
    float shares = 0, energy = 0, count = 0;
    UNROLL
    for (int i = 0; i < BATCH; i++) {
        const float value = live[i] ? x[i] : 0;
        shares = fmaf(value, 1.0f / BATCH, shares);
        energy = fmaf(value, value, energy);
        count += live[i] ? 1 : 0;
    }
    const float mean = shares * (BATCH * fast_reciprocal(count));
    const float pivot = mean - mean == 0 ? mean : 0, zoom = zoom_for(energy);
    float rest = 0, squares = 0;
    UNROLL
    for (int i = 0; i < BATCH; i++) {
        const float difference = live[i] ? fmaf(x[i], zoom, -pivot * zoom) : 0;
        rest += difference;
        squares = fmaf(difference, difference, squares);
    }
    const double back = inverse_zoom_for(energy);
    return {count, pivot, rest * back, squares * back * back};
#elif ELEMENT == ELEMENT_F32 && REDUCER == REDUCE_EXP_SUM
    float peak = -INFINITE, sum = 0;
    UNROLL
    for (int i = 0; i < BATCH; i++)
        peak = live[i] ? larger(peak, x[i]) : peak;
    const float centre = peak == -INFINITE ? 0 : peak;
    UNROLL
    for (int i = 0; i < BATCH; i++)
        sum += live[i] ? expf(x[i] - centre) : 0;
    return {sum, peak};
#else
    State state = state_empty();
    UNROLL
    for (int i = 0; i < BATCH; i++)
        state = live[i] ? state_add(state, x[i], position[i]) : state;
    return state;
#endif
}

#if !GATHERING
/* Adds the runs first, first + TEAM... to a thread's states. */
INLINE void add_batch(const Args *args, idx row, idx column, lanes_t outputs_live, idx first,
                      State (&states)[OUTPUTS]) {
    Element x[OUTPUTS][BATCH];
    bool live[BATCH];
    idx position[BATCH];
    UNROLL
    for (int depth = 0; depth < DEPTH; depth++) {
        const idx run = first + depth * TEAM;
        const idx segment = SEGMENTS == 1 ? 0 : QUOTIENT(run, RUNS_PER_SEGMENT);
        const idx start = (run - segment * RUNS_PER_SEGMENT) * RUN;
        const lanes_t run_live = live_lanes<RUN>(start, LENGTH, run < RUNS && outputs_live);
        Element loaded[LANES];
        load(args, row, column, segment, start,
             ALONG      ? run_live
             : run_live ? outputs_live
                        : 0,
             loaded);
        UNROLL
        for (int lane = 0; lane < LANES; lane++) {
            const int in_run = ALONG ? lane : 0, at = depth * RUN + in_run;
            x[ALONG ? 0 : lane][at] = loaded[lane];
            live[at] = run_live >> in_run & 1;
            position[at] = segment * LENGTH + start + in_run;
        }
    }
    UNROLL
    for (int output = 0; output < OUTPUTS; output++)
        states[output] = state_merge(states[output], state_of_batch(x[output], live, position));
}
#endif

INLINE void store_results(const Args *args, idx row, idx column, lanes_t live,
                          const State (&states)[OUTPUTS]) {
    Element first[OUTPUTS];
    UNROLL
    for (int output = 0; output < OUTPUTS; output++)
        first[output] = state_first(states[output]);
#if RESULTS == 2
    Second second[OUTPUTS];
    UNROLL
    for (int output = 0; output < OUTPUTS; output++)
        second[output] = state_second(states[output]);
    store(args, row, column, live, first, second);
#else
    store(args, row, column, live, first);
#endif
}

INLINE void reduce_tile(const Args *args, Team<OUTPUTS> &team, idx tile) {
    /* Neighbouring blocks read neighbouring memory. */
    const idx split = GATHERING ? 0 : ALONG ? tile % SPLITS : tile / GROUP_TILES;
    const idx group_tile = GATHERING ? tile : ALONG ? tile / SPLITS : tile % GROUP_TILES;
    const idx group = group_tile * TEAMS + team.index;
    const idx row = QUOTIENT(group, GROUPS_PER_ROW);
    const idx column = (group - row * GROUPS_PER_ROW) * OUTPUTS;
    const lanes_t live = live_lanes<OUTPUTS>(column, COLUMNS, group < GROUPS);

    State states[OUTPUTS];
    UNROLL
    for (State &state : states)
        state = state_empty();
#if GATHERING
    for (int part = team.member; live && part < SPLITS; part += TEAM)
        states[0] = state_merge(states[0], ((const State *)PARTIALS)[(i64)group * SPLITS + part]);
#else
    const idx stride = TEAM * DEPTH, share = pieces(pieces(RUNS, stride), SPLITS) * stride;
    NO_UNROLL
    for (idx run = split * share; run < (split + 1) * share && run < RUNS; run += stride)
        add_batch(args, row, column, live, run + team.member, states);
#endif
    team.reduce(states);
    if (team.member != 0)
        return;
    if (SPLITS == 1 || GATHERING) {
        store_results(args, row, column, live, states);
        return;
    }
    UNROLL
    for (int output = 0; output < OUTPUTS; output++)
        if (live >> output & 1)
            ((State *)PARTIALS)[((i64)row * COLUMNS + column + output) * SPLITS + split] =
                states[output];
}

KERNEL(1) {
    const Args *args = &arguments;
    if (!enabled(args))
        return;
    Team<OUTPUTS> team;
    const idx tiles = GROUP_TILES * (GATHERING ? 1 : SPLITS);
    /* A kernel that is rarely enabled gets few blocks, so that skipping it is quick. */
    for (idx tile = block_index(); tile < tiles; tile += block_count())
        reduce_tile(args, team, tile);
}
