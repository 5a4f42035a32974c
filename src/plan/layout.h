/* How temporaries lie in memory. */
#ifndef BALUN_PLAN_LAYOUT_H
#define BALUN_PLAN_LAYOUT_H

#include "plan/fusion.h"

/* For the first `count` nodes: channels-last strides, or NULL where row-major is better. */
const Affine **choose_layouts(const Graph *graph, const bool *live, const Fusion *fusion, int count,
                              bool likes_channels_last);

#endif
