/* A convolution with too few filters for the tensor cores, a depthwise one above all. The sum is
 * that of contract_patch.cu. A thread makes a column of ROWS outputs, so that it loads each pixel
 * once for all the vertical taps; its neighbours' loads leave the horizontal ones in L1. */

constexpr int SPAN_Y = (ROWS - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;

#define PIXELS_HIGH ((HEIGHT - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1)

/* The tap by which row `line` of the pixels reaches output `row`, or -1. */
INLINE constexpr int tap_between(int line, int row) {
    const int gap = line - row * STRIDE_Y;
    return gap >= 0 && gap % DILATION_Y == 0 && gap / DILATION_Y < TAPS_Y ? gap / DILATION_Y : -1;
}

INLINE constexpr bool is_needed(int line) {
    for (int row = 0; row < ROWS; row++)
        if (tap_between(line, row) >= 0)
            return true;
    return false;
}

INLINE float operand(float x) {
    return TF32 ? v_round_tf32(x) : x;
}

KERNEL(1) {
    const Args *args = &arguments;
    idx rest = (idx)block_index() * THREADS + thread_index();
    const auto next_digit = [&](idx extent) {
        const idx digit = (idx)((unsigned_idx)rest % extent);
        rest = QUOTIENT(rest, extent);
        return digit;
    };
    const idx inner_batch = next_digit(BATCH_INNERMOST ? BATCH : 1), x = next_digit(WIDTH);
    const idx y = next_digit(pieces(HEIGHT, ROWS)) * ROWS, filter = next_digit(FILTERS);
    const idx batch = inner_batch + next_digit(BATCH_INNERMOST ? 1 : BATCH), image = rest;
    if (image >= IMAGES)
        return;

    float sums[ROWS] = {};
    NO_UNROLL
    for (idx k = 0; k < K; k++) {
        UNROLL
        for (int s = 0; s < TAPS_X; s++) {
            float weights[TAPS_Y];
            UNROLL
            for (int r = 0; r < TAPS_Y; r++)
                load_filter(args, batch, filter, r * TAPS_X + s, k, 1, &weights[r]);
            UNROLL
            for (int line = 0; line < SPAN_Y; line++) {
                if (!is_needed(line))
                    continue;
                const idx at = y * STRIDE_Y + line;
                float pixel;
                load_pixels(args, batch, image, at, x * STRIDE_X + s * DILATION_X, k,
                            HEIGHT % ROWS == 0 || at < PIXELS_HIGH, &pixel);
                UNROLL
                for (int row = 0; row < ROWS; row++)
                    if (tap_between(line, row) >= 0)
                        sums[row] = fmaf(operand(pixel), operand(weights[tap_between(line, row)]),
                                         sums[row]);
            }
        }
    }
    UNROLL
    for (int row = 0; row < ROWS; row++)
        store(args, batch, image, y + row, x, filter, HEIGHT % ROWS == 0 || y + row < HEIGHT,
              &sums[row]);
}
