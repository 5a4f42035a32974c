/* Several sweeps down each of [ROWS, COLUMNS] columns of LENGTH elements, with lanes across them.
 *
 * A task is a strip of STRIP vectors, which is finished before the next starts. A sweep takes STEP
 * positions at a time across the whole strip, so that it reads few streams, each of them in order.
 * With PREFETCH they fetch the lines that the last will write, and a middle one fetches the next
 * strip. If there is none, the first fetches its own next step. */
#include "cpu/kernels/passes.h"

#define STRIPS blocks_in(COLUMNS, (idx)STRIP *LANES)
#define STEPS blocks_in(LENGTH, STEP)

/* What belongs to one vector of a strip. */
typedef struct Column {
    Known known;
    Total total;
} Column;

INLINE void take_step(Sweep sweep, const Args *args, idx row, idx column, lanes_t live, idx step,
                      Column *state, Held *held) {
    const Range places = block_of(step, STEP, LENGTH);
    const Known known = state->known;
    Partial sum = partial_empty(sweep.kind);
    for (idx at = places.first; at < places.end; at++) {
        if (PREFETCH && SWEEPS == 2 && sweep.number == 0 && step + 1 < STEPS)
            prefetch_vector(0, args, row, column, 0, at + STEP);
        else if (PREFETCH && sweep.number == (SWEEPS > 2))
            prefetch_vector(0, args, row, column + (idx)STRIP * LANES, 0,
                            SWEEPS > 2 ? at : at - places.first);
        if (PREFETCH && sweep.number == SWEEPS - 2)
            prefetch_vector(SWEEPS - 1, args, row, column, 0, at);
        sum = take_vector(sweep, args, row, column, 0, at, live, &known, held++, sum);
    }
    if (sweep.kind == SWEEP_STORE)
        return;
    if (STEPS > 1) {
        if (step == 0)
            state->total = total_empty(sweep.kind);
        total_add(sweep.kind, &state->total, sum);
        if (step < STEPS - 1)
            return;
        sum = total_rounded(sweep.kind, &state->total);
    }
    end_sweep(sweep, args, row, column, live, sum, &state->known);
}

INLINE void sweep_strip(Sweep sweep, const Args *args, idx row, Range columns, Column *states,
                        Held *held) {
    for (idx step = 0; step < STEPS; step++) {
        Column *state = states;
        idx column = columns.first;
        for (; column + LANES <= columns.end; column += LANES, held += HELD ? STEP : 0)
            take_step(sweep, args, row, column, ALL_LANES, step, state++, held);
        if (COLUMNS % LANES && column < columns.end) {
            take_step(sweep, args, row, column, lanes_below(COLUMNS % LANES), step, state, held);
            held += HELD ? STEP : 0;
        }
    }
}

INLINE void run(const Args *args, const Team *team) {
    Held *const held = OWN_SCRATCH(team);
    Column states[STRIP];
    clear(states, sizeof states);
    const Range strips = share_of(team, ROWS * STRIPS);
    for (idx strip = strips.first; strip < strips.end; strip++) {
        const Range columns = block_of(strip % STRIPS, (idx)STRIP * LANES, COLUMNS);
#define RUN_SWEEP(...)                                                                             \
    sweep_strip((Sweep){__VA_ARGS__}, args, strip / STRIPS, columns, states, held);
        EACH_SWEEP(RUN_SWEEP)
    }
}
