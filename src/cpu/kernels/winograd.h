/* A 3x3 convolution with stride 1 as Winograd's F(2x2, 3x3): 16 products for each 2x2 patch of the
 * output, in place of 36. Along one axis, four pixels d and three taps g give two outputs y:
 *
 *     v = (d0 - d2, d1 + d2, d2 - d1, d1 - d3)
 *     u = (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
 *     m = sum over channels of u * v
 *     y = (m0 + m1 + m2, m1 - m2 - m3)
 *
 * Along both axes, each of the 16 positions in m is a plane: one matrix product over the channels.
 *
 * An infinity or a NaN in an output's window or filter always leaves that output not finite, though
 * perhaps of the wrong kind, and so does an overflow. Such outputs are computed again directly. */
#ifndef BALUN_CPU_KERNELS_WINOGRAD_H
#define BALUN_CPU_KERNELS_WINOGRAD_H

#include "cpu/kernels/microkernel.h"

#define PLANES 16
#define PATCHES_DOWN blocks_in(HEIGHT, 2)
#define PATCHES (IMAGES * PATCHES_DOWN * PATCHES_ACROSS)

/* Between the rows of a product's left operand. */
#define CHANNEL_STRIDE ((idx)(CHANNELS + LANES - 1) / LANES * LANES)

INLINE void filter_line(vf *u, idx stride, vf g0, vf g1, vf g2) {
    u[0] = g0;
    u[stride] = (g0 + g2 + g1) * 0.5F;
    u[2 * stride] = (g0 + g2 - g1) * 0.5F;
    u[3 * stride] = g2;
}

INLINE void transform_filter(const Args *args, idx filter, idx channel, lanes_t live, float *to,
                             idx plane_stride) {
    vf g[9], half_done[12], u[PLANES];
    NO_UNROLL
    for (int tap = 0; tap < 9; tap++)
        load_filter(args, filter, channel, tap, live, (float *)&g[tap]);
    UNROLL
    for (idx row = 0; row < 3; row++)
        filter_line(&half_done[4 * row], 1, g[3 * row], g[3 * row + 1], g[3 * row + 2]);
    UNROLL
    for (int column = 0; column < 4; column++)
        filter_line(&u[column], 4, half_done[column], half_done[4 + column], half_done[8 + column]);
    UNROLL
    for (int plane = 0; plane < PLANES; plane++)
        v_store(to + plane * plane_stride, u[plane]);
}

INLINE void pixel_line(vf *d, idx stride) {
    const vf d1 = d[stride], d2 = d[2 * stride];
    d[0] -= d2;
    d[stride] = d1 + d2;
    d[2 * stride] = d2 - d1;
    d[3 * stride] = d1 - d[3 * stride];
}

INLINE void transform_pixels(vf pixels[PLANES], float *to, idx plane_stride) {
    UNROLL
    for (idx row = 0; row < 4; row++)
        pixel_line(&pixels[4 * row], 1);
    UNROLL
    for (int column = 0; column < 4; column++)
        pixel_line(&pixels[column], 4);
    UNROLL
    for (int plane = 0; plane < PLANES; plane++)
        v_store(to + plane * plane_stride, pixels[plane]);
}

INLINE void multiply_plane(float *m, const float *left, const float *right) {
    multiply_tile(m, NR, false, left, CHANNEL_STRIDE, right, CHANNELS);
}

/* A patch's four outputs, row by row. */
INLINE void transform_back(vf y[4], const float *from, idx plane_stride) {
    vf rows[2][4];
    UNROLL
    for (int column = 0; column < 4; column++) {
        vf m[4];
        UNROLL
        for (int row = 0; row < 4; row++)
            m[row] = v_load(from + (4 * row + column) * plane_stride);
        rows[0][column] = m[0] + m[1] + m[2];
        rows[1][column] = m[1] - m[2] - m[3];
    }
    UNROLL
    for (idx row = 0; row < 2; row++) {
        y[2 * row] = rows[row][0] + rows[row][1] + rows[row][2];
        y[2 * row + 1] = rows[row][1] - rows[row][2] - rows[row][3];
    }
}

/* A vector of outputs, as the store hook takes it. */
typedef struct Outputs {
    idx image, filter, y, x;
    lanes_t live;
} Outputs;

static __attribute__((noinline, cold)) vf convolve_directly(Args pointers, Outputs at) {
    const Args *const args = PLAIN(&pointers);
    vf sum = v_splat(0);
    for (idx channel = 0; channel < CHANNELS && at.live; channel++) {
        for (int tap = 0; tap < 9; tap++) {
            vf weights, pixels;
            load_filter(args, at.filter, channel, tap, CHANNELS_LAST ? at.live : 1,
                        (float *)&weights);
            load_image(args, at.image, channel, at.y + tap / 3, at.x + tap % 3,
                       CHANNELS_LAST ? 1 : at.live, (float *)&pixels);
            sum = CHANNELS_LAST ? v_fma(weights, v_splat(pixels[0]), sum)
                                : v_fma(v_splat(weights[0]), pixels, sum);
        }
    }
    return sum;
}

INLINE void store_guarded(const Args *args, const Outputs at[4], vf y[4]) {
    lanes_t spoiled = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        spoiled |= ~mask_as_lanes(v_is_finite(y[i])) & at[i].live;
    if (__builtin_expect(spoiled, 0)) {
        UNROLL
        for (int i = 0; i < 4; i++)
            y[i] = convolve_directly(*args, at[i]);
    }
    UNROLL
    for (int i = 0; i < 4; i++)
        if (at[i].live)
            store(args, at[i].image, at[i].filter, at[i].y, at[i].x, at[i].live, (float *)&y[i]);
}

#endif
