/* A contraction seen as any convolution: along up to three sides, grouped, and with the joined
 * phases of a transposed one. Axes are those of its operands, as in contraction.h. */
#ifndef BALUN_PLAN_STENCIL_H
#define BALUN_PLAN_STENCIL_H

#include "plan/contraction.h"

enum { SIDE_Z, SIDE_Y, SIDE_X, SIDES };

/* Each position reads the pixels position * stride + tap * dilation, and has an output for each
 * phase. A side that the convolution lacks has no axes, or is its batch with a single tap. */
typedef struct Side {
    Axes position, tap, phase; /* One axis each, or none where the extent is 1. */
    int64_t positions, taps, phases;
    int64_t stride, dilation; /* With no common divisor. */
    /* Bit (phase * taps + tap) % 64 is clear if the sum may leave that tap out. */
    uint64_t live_taps;
    Interval pixels; /* The sum may leave out those before and after. */
} Side;

typedef struct Stencil {
    Node *image, *filter;
    Axes image_axes, group_axes, channel_axes, filter_axes; /* The images include z's positions. */
    int64_t images, groups, channels, filters;              /* The last two are of one group. */
    Side side[SIDES];
    Axes tap_axes, phase_axes; /* Of all sides, as are these counts. */
    int64_t taps, phases;
} Stencil;

/* False if no window slides and there are no phases, as in a matrix product. */
bool contraction_as_stencil(const Node *contraction, Stencil *stencil);

/* The image without repeats. Along each side the taps' axis keeps its first planes[side] entries,
 * and the positions' axis gains halo[side]. With stride 2 and 3 taps, two planes are the even and
 * the odd pixels, and the last tap is the first plane again, one position further. */
Node *stencil_planes(Graph *graph, const Stencil *stencil, const int64_t planes[SIDES],
                     const int64_t halo[SIDES]);

#endif
