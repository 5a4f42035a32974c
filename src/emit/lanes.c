/* Which axes a template should run its lanes along, judged from trial traces. */
#include "base/integers.h"
#include "emit/access.h"

enum { TRIAL_LANES = 16, GATHER_PENALTY = 8, IRREGULAR_PENALTY = 16, FULL_LANES = 8 };
enum { PICK_PENALTY = 4 }; /* A vector of picks tends to lie in a few cache lines. */

static bool divides_lane_coordinate(const Index *index) {
    for (int i = 0; i < index->count; i++)
        if (index->term[i].variable->dividend && index->term[i].variable->follows_lanes)
            return true;
    return false;
}

static double penalty(const Emitter *emitter, const Access *access) {
    const int64_t step = magnitude(index_lane_step(access->index));
    if (!index_is_regular(access->index))
        return emitter->has_vectors && access->stage ? PICK_PENALTY : IRREGULAR_PENALTY;
    return step <= 1 ? 1 : (double)min_of(step, GATHER_PENALTY);
}

/* A gather reads no more of a table than the hook has elements. */
static int64_t elements_reached(const Access *access, const Shape *shape) {
    const int64_t elements = node_elements(access->node);
    return access->stage ? min_of(elements, shape_elements(shape)) : elements;
}

static int unit_step_axis(const Index *index, Axes others) {
    for (int i = 0; i < index->count; i++) {
        const Variable *variable = index->term[i].variable;
        if (magnitude(index->term[i].factor) == 1 && variable->name && !variable->follows_lanes)
            return others.axis[variable->coordinate - 1];
    }
    return -1;
}

LaneFit lane_fit(const Emitter *emitter, Node *node, Axes along) {
    const Plan *plan = emitter->schedule->plan;
    const Shape *shape = node ? &node->shape : &emitter->kernel->root->shape;
    const Axes others = axes_without(axes_range(0, shape->rank), along);
    Frame frame = {.coordinate = {{"lanes", along}}, .lanes = TRIAL_LANES};
    for (int i = 0; i < others.count; i++)
        frame.coordinate[1 + i] = (Coordinate){"other", AXES(others.axis[i])};
    Arena *scratch = arena_scratch(plan->arena);
    const Trace *trace = node ? trace_load(scratch, plan, node, &frame)
                              : trace_store(scratch, plan, emitter->kernel, &frame);

    LaneFit fit = {
        .regular = true, .width = 4, .contiguous_axis = -1, .backward = !trace->bounds.count};
    for (int i = 0; i < trace->bounds.count; i++)
        fit.regular &= !divides_lane_coordinate(trace->bounds.items[i]->index);
    int64_t largest = 0;
    for (int i = 0; i < trace->accesses.count; i++)
        if (trace->accesses.items[i]->place)
            largest = max_of(largest, elements_reached(trace->accesses.items[i], shape));
    for (int i = 0; i < trace->accesses.count; i++) {
        const Access *access = trace->accesses.items[i];
        fit.regular &= !divides_lane_coordinate(access->index);
        fit.gathers |= access->stage || !index_is_regular(access->index);
        const int64_t signed_step = index_lane_step(access->index);
        fit.backward &= index_is_regular(access->index) &&
                        (signed_step == 0 || (signed_step == -1 && access->place));
        if (!access->place)
            continue;
        /* A small tensor stays in cache, but gathering from it still takes instructions. */
        const int64_t elements = elements_reached(access, shape);
        const int64_t step = magnitude(signed_step);
        fit.cost += (double)max_of(elements, largest / 16) * penalty(emitter, access) *
                    (access->stored ? 2 : 1);
        const Buffer *buffer = &plan->buffers.items[access->place->buffer];
        if (!buffer->is_private)
            fit.uncached +=
                (double)(elements * (buffer->slides ? bands_total(emitter->kernel->bands) : 1)) *
                (access->stored ? 2 : 1);
        if (2 * elements >= largest && step >= GATHER_PENALTY)
            fit.contiguous_axis =
                (int)max_of(fit.contiguous_axis, unit_step_axis(access->index, others));
        if (2 * elements >= largest && (step || !index_is_regular(access->index)))
            fit.width = (int)min_of(fit.width, (int64_t)access_width(trace, access) *
                                                   (access_phase(trace, access) < 0 ? 1 : 2));
    }
    return fit;
}

static LaneFit joint_fit(const Emitter *emitter, Node *node, bool and_store, Axes along) {
    LaneFit fit = lane_fit(emitter, node, along);
    if (node && and_store) {
        const LaneFit store = lane_fit(emitter, NULL, along);
        fit.cost += store.cost;
        fit.regular &= store.regular;
    }
    return fit;
}

static Axes merge_outwards(const Emitter *emitter, Node *node, bool and_store, Axes along,
                           Axes candidates) {
    const Axes rest = axes_without(candidates, along);
    for (int i = rest.count - 1; i >= 0; i--) {
        const Axes longer = axes_joined(AXES(rest.axis[i]), along);
        if (joint_fit(emitter, node, and_store, longer).regular)
            return merge_outwards(emitter, node, and_store, longer, candidates);
    }
    return along;
}

Axes best_lane_axes(const Emitter *emitter, Node *node, bool and_store, Axes candidates) {
    const Shape *shape = node ? &node->shape : &emitter->kernel->root->shape;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dim[axis] == 1)
            candidates = axes_without(candidates, AXES(axis));
    Axes best = {0};
    double least = 0;
    for (int i = candidates.count - 1; i >= 0; i--) {
        Axes along = AXES(candidates.axis[i]);
        double cost = joint_fit(emitter, node, and_store, along).cost;
        if (best.count && cost >= least)
            continue;
        along = merge_outwards(emitter, node, and_store, along, candidates);
        cost *= FULL_LANES / (double)min_of(axes_extent(along, shape), FULL_LANES);
        if (!best.count || cost < least) {
            best = along;
            least = cost;
        }
    }
    return best;
}
