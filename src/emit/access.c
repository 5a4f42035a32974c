#include "emit/access.h"

#include "base/integers.h"

int access_phase(const Trace *trace, const Access *access) {
    if (index_lane_step(access->index) != 2 || !index_is_regular(access->index) || access->stored)
        return -1;
    const int phase = (int)floor_mod(access->index->offset, 2);
    const int64_t last = affine_range(&access->place->layout, &access->node->shape).high;
    const int64_t elements =
        trace->plan->buffers.items[access->place->buffer].bytes / dtype_size(access->node->dtype);
    const bool whole_pairs = phase == 1 || (last | 1) < elements;
    return whole_pairs && index_groups_align(&trace->indexer, access->index, 1, 2, phase) ? phase
                                                                                          : -1;
}

static bool groups_live_together(const Trace *trace, const Bound *bound, int width) {
    for (; bound; bound = bound->within) {
        if (!index_is_regular(bound->index))
            return false;
        const int64_t step = magnitude(index_lane_step(bound->index)), span = step * width;
        if (step &&
            (bound->extent % span || !index_groups_align(&trace->indexer, bound->index, width, span,
                                                         floor_mod(bound->index->offset, step))))
            return false;
    }
    return trace->lane_extent % width == 0;
}

bool access_is_whole(const Trace *trace, const Access *access) {
    const int lanes = trace->indexer.lanes;
    return index_is_regular(access->index) && index_lane_step(access->index) == 1 &&
           lanes * dtype_size(access->node->dtype) <=
               trace->plan->buffers.items[access->place->buffer].alignment &&
           index_groups_align(&trace->indexer, access->index, lanes, lanes, 0) &&
           groups_live_together(trace, access->bound, lanes);
}

int access_width(const Trace *trace, const Access *access) {
    enum { WIDEST_ELEMENTS = 4, WIDEST_BYTES = 16 };
    const int64_t step = index_lane_step(access->index);
    const int phase = access_phase(trace, access);
    if (!index_is_regular(access->index) || (magnitude(step) != 1 && phase < 0))
        return 1;
    const int alignment = trace->plan->buffers.items[access->place->buffer].alignment;
    int width = (int)min_of(trace->indexer.lanes, WIDEST_ELEMENTS / magnitude(step));
    for (; width > 1; width /= 2) {
        const int64_t span = magnitude(step) * width;
        if (span * dtype_size(access->node->dtype) <= min_of(alignment, WIDEST_BYTES) &&
            index_groups_align(&trace->indexer, access->index, width, span, max_of(phase, 0)) &&
            groups_live_together(trace, access->bound, width))
            break;
    }
    return width;
}
