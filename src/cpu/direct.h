/* The form of a direct convolution: kernels/convolution.h explains the patch, and its users the
 * tiles. */
#ifndef BALUN_CPU_DIRECT_H
#define BALUN_CPU_DIRECT_H

#include "cpu/schedule.h"
#include "plan/stencil.h"

enum { BLOCKED_POSITIONS = 256 }; /* Whose sums can wait between blocks of taps. */

typedef struct Direct {
    Stencil c;
    int64_t planes[SIDES], halo[SIDES];
    Node *patch;
    bool along_channels, channels_inside, depthwise;
    bool in_place; /* Then nothing is staged, and there are no tiles or blocks. */
    bool pairs;    /* Then c.channels counts pairs of bfloat16. */
    /* A depthwise convolution along channels has one group, whose filters are the groups. */
    Axes group_axes, filter_axes, channel_axes;
    int64_t groups, filters;
    Tile tile;
    int64_t stack; /* Rows in a tile of convolution_stacks.c, or 1 for the others. */
    int64_t panel, panels, task_panels, block_taps;
    int64_t height, width, block_height, block_width;
} Direct;

/* False if the kernel is no convolution, or does not suit these templates. */
bool choose_direct(const Scheduler *s, Direct *d);

/* For one panel and phase of a whole block. */
int64_t tiles_in_block(const Scheduler *s, const Direct *d, Tile tile);

static inline Axes output_row(const Direct *d) {
    return axes_joined(d->c.side[SIDE_X].position, d->c.side[SIDE_X].phase);
}

static inline int64_t plane_count(const Direct *d) {
    return d->planes[SIDE_Z] * d->planes[SIDE_Y] * d->planes[SIDE_X];
}

static inline int64_t patch_channels(const Direct *d) {
    return d->depthwise ? d->panel : d->c.channels;
}

/* Room for one channel of a plane. An odd number of lines spreads the channels over the cache. */
static inline int64_t patch_area(const Direct *d) {
    const int64_t area = (round_up(d->block_height, d->stack) + d->halo[SIDE_Y]) *
                         (d->block_width + d->halo[SIDE_X]);
    return d->channels_inside ? area : (ceil_div(area, LINE_FLOATS) | 1) * LINE_FLOATS;
}

static inline int64_t patch_bytes(const Direct *d) {
    return 4 * plane_count(d) * patch_channels(d) * patch_area(d);
}

static inline int64_t task_count(const Direct *d) {
    return d->c.images * d->groups * ceil_div(d->height, d->block_height) *
           ceil_div(d->width, d->block_width) * ceil_div(d->panels, d->task_panels);
}

static inline int64_t filter_bytes(const Direct *d) {
    return 4 * d->groups * d->c.phases * d->panels * d->c.taps * d->c.channels * d->panel;
}

static inline bool blocks_taps(const Direct *d) {
    return d->along_channels && d->block_taps < d->c.taps;
}

#endif
