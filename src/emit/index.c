#include "emit/index.h"

#include "base/failure.h"
#include "base/integers.h"

#include <string.h>

bool index_same_terms(const Index *a, const Index *b) {
    return a->count == b->count && !memcmp(a->term, b->term, (size_t)a->count * sizeof(Term));
}

static const Index *intern(Indexer *indexer, const Index *index) {
    for (int i = indexer->indices.count - 1; i >= 0; i--) {
        const Index *known = indexer->indices.items[i];
        if (known->offset == index->offset && index_same_terms(known, index))
            return known;
    }
    const Index *copy = arena_copy(indexer->arena, index, sizeof *index);
    PUSH(indexer->arena, indexer->indices, copy);
    return copy;
}

static void add_term(Index *sum, Term term) {
    int at = 0;
    while (at < sum->count && sum->term[at].variable->number < term.variable->number)
        at++;
    Term *slot = &sum->term[at];
    if (at < sum->count && slot->variable == term.variable) {
        slot->factor += term.factor;
        if (!slot->factor)
            memmove(slot, slot + 1, (size_t)(--sum->count - at) * sizeof term);
    } else if (term.factor) {
        if (sum->count == MAX_TERMS)
            fail(BALUN_UNSUPPORTED, "a chain of reshapes needs over %d index terms", MAX_TERMS);
        memmove(slot + 1, slot, (size_t)(sum->count++ - at) * sizeof term);
        *slot = term;
    }
}

static void add_multiple(Index *sum, const Index *index, int64_t factor) {
    const Interval range = index_range(index);
    if ((double)magnitude(factor) * (double)max_of(-range.low, range.high) > 0x1p60)
        fail(BALUN_UNSUPPORTED, "a chain of reshapes needs indices of over 60 bits");
    sum->offset += factor * index->offset;
    for (int i = 0; i < index->count; i++)
        add_term(sum, (Term){index->term[i].variable, factor * index->term[i].factor});
}

static const Variable *add_variable(Indexer *indexer, Variable variable) {
    variable.number = indexer->variables.count;
    variable.stage = indexer->picks;
    const Variable *copy = arena_copy(indexer->arena, &variable, sizeof variable);
    PUSH(indexer->arena, indexer->variables, copy);
    return copy;
}

const Index *index_constant(Indexer *indexer, int64_t value) {
    return intern(indexer, &(Index){.offset = value});
}

const Index *index_coordinate(Indexer *indexer, const char *name, int coordinate, int64_t extent,
                              bool has_lanes) {
    if (extent == 1)
        return index_constant(indexer, 0);
    const Variable *variable =
        add_variable(indexer, (Variable){.name = name,
                                         .coordinate = coordinate,
                                         .range = {0, extent - 1},
                                         .motion = has_lanes && indexer->lanes > 1 ? STEPS : STILL,
                                         .follows_lanes = has_lanes});
    return intern(indexer, &(Index){.count = 1, .term = {{variable, 1}}});
}

const Index *index_pick(Indexer *indexer, int64_t extent, bool differs_by_lane) {
    indexer->picks++;
    const Variable *variable =
        add_variable(indexer, (Variable){.range = {0, extent - 1},
                                         .motion = differs_by_lane ? IRREGULAR : STILL});
    return intern(indexer, &(Index){.count = 1, .term = {{variable, 1}}});
}

const Index *index_affine(Indexer *indexer, const Affine *affine, const Point *point, int rank) {
    Index sum = {.offset = affine->offset};
    for (int axis = 0; axis < rank; axis++)
        if (affine->step[axis])
            add_multiple(&sum, point->at[axis], affine->step[axis]);
    return intern(indexer, &sum);
}

const Index *index_scaled(Indexer *indexer, const Index *index, int64_t factor, int64_t offset) {
    return index_affine(indexer, &(Affine){offset, {factor}}, &(Point){{index}}, 1);
}

Interval index_range(const Index *index) {
    Interval range = {index->offset, index->offset};
    for (int i = 0; i < index->count; i++) {
        const int64_t a = index->term[i].factor * index->term[i].variable->range.low;
        const int64_t b = index->term[i].factor * index->term[i].variable->range.high;
        range.low += min_of(a, b);
        range.high += max_of(a, b);
    }
    return range;
}

bool index_is_regular(const Index *index) {
    for (int i = 0; i < index->count; i++)
        if (index->term[i].variable->motion == IRREGULAR)
            return false;
    return true;
}

int64_t index_lane_step(const Index *index) {
    for (int i = 0; i < index->count; i++)
        if (index->term[i].variable->motion == STEPS)
            return index->term[i].factor;
    return 0;
}

bool index_groups_align(const Indexer *indexer, const Index *index, int width, int64_t modulus,
                        int64_t residue) {
    for (int i = 0; i < index->count; i++) {
        const bool in_groups = index->term[i].variable->motion == STEPS && indexer->aligned;
        if (index->term[i].factor * (in_groups ? width : 1) % modulus)
            return false;
    }
    const int64_t lowest = index->offset + min_of(index_lane_step(index), 0) * (width - 1);
    return floor_mod(lowest, modulus) == residue;
}

static Motion quotient_motion(const Indexer *indexer, const Index *dividend, int64_t divisor) {
    if (!index_is_regular(dividend))
        return IRREGULAR;
    const int64_t step = index_lane_step(dividend), span = magnitude(step) * indexer->lanes;
    if (step == 0)
        return STILL;
    /* All lanes lie in one aligned block of `span`, and no block straddles a multiple. */
    const int64_t residue = floor_mod(dividend->offset, magnitude(step));
    return divisor % span == 0 &&
                   index_groups_align(indexer, dividend, indexer->lanes, span, residue)
               ? STILL
               : IRREGULAR;
}

static const Variable *quotient(Indexer *indexer, const Index *dividend, int64_t divisor) {
    const Term *only = dividend->term;
    if (dividend->count == 1 && !dividend->offset && only->factor == 1 && only->variable->dividend)
        return quotient(indexer, only->variable->dividend, only->variable->divisor * divisor);
    for (int i = 0; i < indexer->variables.count; i++) {
        const Variable *known = indexer->variables.items[i];
        if (known->dividend == dividend && known->divisor == divisor)
            return known;
    }
    const Interval range = index_range(dividend);
    Variable variable = {.dividend = dividend,
                         .divisor = divisor,
                         .range = {range.low / divisor, range.high / divisor},
                         .motion = quotient_motion(indexer, dividend, divisor)};
    for (int i = 0; i < dividend->count; i++)
        variable.follows_lanes |= dividend->term[i].variable->follows_lanes;
    return add_variable(indexer, variable);
}

/* Whole multiples of the divisor go straight to the quotient; only the rest may need dividing. */
static const Index *divide(Indexer *indexer, const Index *index, int64_t divisor,
                           const Index **remainder) {
    Index whole = {0}, rest = {.offset = index->offset};
    for (int i = 0; i < index->count; i++) {
        const Term term = index->term[i];
        if (term.factor % divisor)
            add_term(&rest, term);
        else
            add_term(&whole, (Term){term.variable, term.factor / divisor});
    }
    whole.offset = floor_div(index_range(&rest).low, divisor);
    rest.offset -= whole.offset * divisor;
    if (index_range(&rest).high >= divisor) {
        const Variable *carried = quotient(indexer, intern(indexer, &rest), divisor);
        add_term(&whole, (Term){carried, 1});
        add_term(&rest, (Term){carried, -divisor});
    }
    *remainder = intern(indexer, &rest);
    return intern(indexer, &whole);
}

void index_split(Indexer *indexer, const Index *position, const Shape *shape, Axes axes,
                 Point *point) {
    int outermost = 0;
    for (; outermost < axes.count - 1 && shape->dim[axes.axis[outermost]] == 1; outermost++)
        point->at[axes.axis[outermost]] = index_constant(indexer, 0);
    for (int i = axes.count - 1; i > outermost; i--)
        position = divide(indexer, position, shape->dim[axes.axis[i]], &point->at[axes.axis[i]]);
    if (axes.count)
        point->at[axes.axis[outermost]] = position;
}

const Index *index_joined(Indexer *indexer, const Point *point, const Shape *shape, Axes axes) {
    Index sum = {0};
    int64_t step = 1;
    for (int i = axes.count - 1; i >= 0; i--) {
        add_multiple(&sum, point->at[axes.axis[i]], step);
        step *= shape->dim[axes.axis[i]];
    }
    return intern(indexer, &sum);
}
