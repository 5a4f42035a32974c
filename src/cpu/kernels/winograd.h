/* A convolution with stride 1 as Winograd's F(2x2, 3x3): 16 products for each 2x2 patch of the
 * output and 3x3 block of taps, in place of 36. Along one axis, four pixels d and three taps g give
 * two outputs y:
 *
 *     v = (d0 - d2, d1 + d2, d2 - d1, d1 - d3)
 *     u = (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
 *     m = sum over channels of u * v
 *     y = (m0 + m1 + m2, m1 - m2 - m3)
 *
 * Along both axes, each of the 16 positions in m is a plane: one matrix product over the channels.
 * Taps along a third axis count as channels.
 *
 * Larger filters are several blocks, which add to the same planes. A short last block leaves planes
 * out, and unlike zero taps would, it reads no pixel outside an output's window:
 *
 *     v = (d0 - d1, d1, -, d1 - d2)    u = (g0, g0 + g1, -, g1)
 *     v = (d0, -, -, -d1)              u = (g0, -, -, g0)
 *
 * An infinity or a NaN in an output's window or filter always leaves that output not finite, though
 * perhaps of the wrong kind, and so does an overflow. Such outputs are computed again directly. */
#ifndef BALUN_CPU_KERNELS_WINOGRAD_H
#define BALUN_CPU_KERNELS_WINOGRAD_H

#include "cpu/kernels/microkernel.h"
#include "cpu/kernels/winograd_filters.h"

#define PATCHES_DOWN blocks_in(HEIGHT, 2)
#define PATCHES (IMAGES * PATCHES_DOWN * PATCHES_ACROSS)

/* A thread's scratch memory holds the planes of m, and then those of v. Each template defines
 * V_PLANE. The slack keeps the planes out of each other's cache sets. */
#define M_PLANE ((idx)MC * NR + LANES)

/* The terms of a plane are larger than a direct convolution's, and partly cancel in the outputs. To
 * be as accurate, a register adds up a much shorter run of them. */
INLINE idx run_length(idx channels) {
    return channels <= 96 ? channels : 64;
}

typedef struct Scratch {
    float *m, *v;
} Scratch;

INLINE Scratch own_scratch(const Args *args, const Team *team) {
    float *const start = OWN_SCRATCH(team);
    return (Scratch){start, start + PLANES * M_PLANE};
}

INLINE void pixel_line(vf *d, idx stride, idx taps) {
    const vf d0 = d[0], d1 = d[stride], d2 = d[2 * stride];
    if (taps == 3) {
        d[0] = d0 - d2;
        d[stride] = d1 + d2;
        d[2 * stride] = d2 - d1;
        d[3 * stride] = d1 - d[3 * stride];
    } else if (taps == 2) {
        d[0] = d0 - d1;
        d[3 * stride] = d1 - d2;
    } else {
        d[3 * stride] = -d1;
    }
}

INLINE void transform_pixels(Block block, vf pixels[PLANES], float *to, idx plane_stride) {
    UNROLL
    for (idx row = 0; row < 4; row++)
        pixel_line(&pixels[4 * row], 1, block.width);
    UNROLL
    for (int column = 0; column < 4; column++)
        pixel_line(&pixels[column], 4, block.height);
    UNROLL
    for (int plane = 0; plane < PLANES; plane++)
        if (has_plane(block, plane))
            v_store(to + plane * plane_stride, pixels[plane]);
}

/* A patch's four outputs, row by row. */
INLINE void transform_back(vf y[4], const float *from, idx plane_stride) {
    vf rows[2][4];
    UNROLL
    for (int column = 0; column < 4; column++) {
        vf m[4];
        UNROLL
        for (int row = 0; row < 4; row++)
            m[row] = has_plane(block_at(0), 4 * row + column)
                         ? v_load(from + (4 * row + column) * plane_stride)
                         : v_splat(0);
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
    idx image, filter, z, y, x;
    lanes_t live;
} Outputs;

static __attribute__((noinline, cold)) vf convolve_directly(Args pointers, Outputs at) {
    const Args *const args = PLAIN(&pointers);
    vf sum = v_splat(0);
    for (idx channel = 0; channel < CHANNELS && at.live; channel++) {
        for (int tap = 0; tap < TAPS; tap++) {
            vf weights = {0}, pixels, one;
            const idx k = TAPS_INSIDE ? channel * TAPS + tap : tap * CHANNELS + channel;
            for (int lane = 0; lane < (CHANNELS_LAST ? LANES : 1); lane++) {
                load_filter(args, 0, 0, least(at.filter + lane, FILTERS - 1), k, 1, (float *)&one);
                weights[lane] = one[0];
            }
            load_image(args, at.image, channel / LAYERS, at.z + channel % LAYERS,
                       at.y + tap / TAPS_X, at.x + tap % TAPS_X, CHANNELS_LAST ? 1 : at.live,
                       (float *)&pixels);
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
            store(args, at[i].image, at[i].filter, at[i].z, at[i].y, at[i].x, at[i].live,
                  (float *)&y[i]);
}

#endif
