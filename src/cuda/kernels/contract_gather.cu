/* Adds up the SPLITS partial sums of partial.cuh, a pair of columns to a thread. */

KERNEL(1) {
    const Args *args = &arguments;
    const idx pairs_per_row = pieces(N, 2), pairs = BATCH * M * pairs_per_row;
    const idx pair = (idx)block_index() * THREADS + thread_index();
    if (pair >= pairs)
        return;
    double sums[2] = {};
    for (int split = 0; split < SPLITS; split++) {
        const Vector<float, 2> part = ((const Vector<float, 2> *)PARTIALS)[split * pairs + pair];
        sums[0] += part.element[0];
        sums[1] += part.element[1];
    }
    const idx row = pair / pairs_per_row, n = pair % pairs_per_row * 2;
    const float values[2] = {(float)sums[0], (float)sums[1]};
    store(args, row / M, row % M, n, live_lanes<2>(n, N), values);
}
