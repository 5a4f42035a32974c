/* A pool with lanes along the CHANNELS. A task is a TILE of columns of one row, and its line holds
 * a BLOCK of channels at a time. */
#include "cpu/kernels/pool.h"

INLINE void make_line(const Args *args, idx row, Range inputs, Range channels, float *line) {
    for (idx at = inputs.first; at < inputs.end; at++, line += BLOCK) {
        if (!is_within(at, WIDTH)) {
            for (idx i = 0; i < BLOCK; i += LANES)
                v_store(line + i, NEUTRAL);
            continue;
        }
        for (idx channel = channels.first; channel < channels.end; channel += LANES)
            v_store(line + (channel - channels.first),
                    reduce_rows(args, row, at, channel, lanes_from(channel, CHANNELS)));
    }
}

INLINE void store_line(const Args *args, idx row, Range columns, Range channels,
                       const float *line) {
    for (idx column = columns.first; column < columns.end; column++, line += (idx)STRIDE * BLOCK) {
        for (idx channel = channels.first; channel < channels.end; channel += LANES) {
            const vf total =
                reduce_taps(line + (channel - channels.first), 1, (idx)DILATION * BLOCK);
            store(args, row, column, channel, lanes_from(channel, CHANNELS), (const float *)&total);
        }
    }
}

INLINE void run(const Args *args, const Team *team) {
    if (!enabled(args))
        return;
    _Alignas(64) float line[LINES_FLOATS];
    const idx tiles = blocks_in(COLUMNS, TILE);
    const Range tasks = share_of(team, ROWS * tiles);
    for (idx task = tasks.first; task < tasks.end; task++) {
        const Range columns = block_of(task % tiles, TILE, COLUMNS);
        for (idx block = 0; block < blocks_in(CHANNELS, BLOCK); block++) {
            const Range channels = block_of(block, BLOCK, CHANNELS);
            make_line(args, task / tiles, inputs_of(args, columns), channels, line);
            store_line(args, task / tiles, columns, channels, line);
        }
    }
}
