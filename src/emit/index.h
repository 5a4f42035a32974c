/* Index arithmetic inside one hook: integer linear forms over its coordinates and their quotients.
 *
 * There is no remainder. Splitting i by 12 gives q = i / 12 and the form i - 12 q, so on a tensor
 * whose rows are 12 apart the address 12 q + (i - 12 q) collapses back to i with no further rule.
 */
#ifndef BALUN_EMIT_INDEX_H
#define BALUN_EMIT_INDEX_H

#include "base/arena.h"
#include "ir/shape.h"

enum { MAX_TERMS = 24 };

typedef struct Term {
    const struct Variable *variable;
    int64_t factor;
} Term;

typedef struct Index {
    int64_t offset;
    int count;
    Term term[MAX_TERMS]; /* By variable number, with no zero factors. */
} Index;

typedef enum Motion {
    STILL,     /* The same in all lanes. */
    STEPS,     /* The coordinate that lanes run along. */
    IRREGULAR, /* A quotient or a pick that can change from one lane to the next. */
} Motion;

/* A coordinate; dividend / divisor, where the dividend is not negative; or a pick, which is an
 * index that comes from the data. */
typedef struct Variable {
    int number;
    const char *name; /* Of a coordinate, as is its place in the frame. */
    int coordinate;
    const Index *dividend;
    int64_t divisor;
    int stage; /* How many picks there were once it was made. */
    Interval range;
    Motion motion;
    bool follows_lanes; /* Whether it depends on the lanes' coordinate at all. */
} Variable;

/* Equal indices from one Indexer are the same pointer. */
typedef struct Indexer {
    Arena *arena;
    int lanes;
    bool aligned; /* Whether the lanes' coordinate is a multiple of `lanes`. */
    int picks;
    LIST(const Variable *) variables;
    LIST(const Index *) indices;
} Indexer;

/* An index for each axis of a node. */
typedef struct Point {
    const Index *at[MAX_RANK];
} Point;

const Index *index_constant(Indexer *indexer, int64_t value);
const Index *index_coordinate(Indexer *indexer, const char *name, int coordinate, int64_t extent,
                              bool has_lanes);
const Index *index_pick(Indexer *indexer, int64_t extent, bool differs_by_lane);
const Index *index_affine(Indexer *indexer, const Affine *affine, const Point *point, int rank);

/* offset + factor * index */
const Index *index_scaled(Indexer *indexer, const Index *index, int64_t factor, int64_t offset);

/* Sets `point` along `axes` of `shape` from a row-major position within them, and back. */
void index_split(Indexer *indexer, const Index *position, const Shape *shape, Axes axes,
                 Point *point);
const Index *index_joined(Indexer *indexer, const Point *point, const Shape *shape, Axes axes);

Interval index_range(const Index *index);
bool index_same_terms(const Index *a, const Index *b); /* Equal but for their offsets. */
bool index_is_regular(const Index *index);
int64_t index_lane_step(const Index *index);

/* For a regular index: whether every group of `width` lanes (a power of two) has its lowest value
 * at `residue` modulo `modulus`. */
bool index_groups_align(const Indexer *indexer, const Index *index, int width, int64_t modulus,
                        int64_t residue);

#endif
