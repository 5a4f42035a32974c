/* What both back ends' scatters share. Writes go to each place in their own order, as in eager. */
#ifndef BALUN_EMIT_KERNELS_SCATTER_H
#define BALUN_EMIT_KERNELS_SCATTER_H

#define NARROW_STATE
#include "emit/kernels/reducers.h"

/* Adding -0 changes no number, not even a zero. */
#define UNWRITTEN ((Element)(REDUCER == REDUCE_SUM ? -0.0 : -1))

INLINE void write_to(Element *place, Element value) {
    *place = state_first(state_merge(state_of(*place, 0), state_of(value, 0)));
}

#endif
