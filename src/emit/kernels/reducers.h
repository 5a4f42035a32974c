/* The running State of a reduce or scan, for the REDUCER and ELEMENT that the header names.
 *
 *     state_empty()                 no elements yet
 *     state_of(element, position)   one element
 *     state_merge(a, b)             the elements of both, in any order
 *     state_add(a, element, position)
 *     state_first(a), state_second(a)   the results, of types Element and Second
 *
 * Float32 sums, products and moments are held in `Wide`, which is double unless the template
 * defines NARROW_STATE because it keeps its own runs short. */
#ifndef BALUN_EMIT_KERNELS_REDUCERS_H
#define BALUN_EMIT_KERNELS_REDUCERS_H

#define REDUCE_SUM 1
#define REDUCE_PRODUCT 2
#define REDUCE_MAX 3
#define REDUCE_MIN 4
#define REDUCE_MOMENTS 5
#define REDUCE_EXP_SUM 6
#define REDUCE_ARGMAX 7
#define REDUCE_ARGMIN 8

#define ELEMENT_BOOL 1
#define ELEMENT_I64 2
#define ELEMENT_F32 3
#define ELEMENT_F64 4

#define RESULTS (REDUCER >= REDUCE_MOMENTS ? 2 : 1)

#if ELEMENT == ELEMENT_BOOL
typedef mask Element, Wide;
#elif ELEMENT == ELEMENT_I64
typedef i64 Element;
typedef u64 Wide; /* So that overflow wraps. */
#elif ELEMENT == ELEMENT_F64
typedef double Element, Wide;
#elif defined(NARROW_STATE)
typedef float Element, Wide;
#else
typedef float Element;
typedef double Wide;
#endif

#if REDUCER == REDUCE_SUM || REDUCER == REDUCE_PRODUCT

typedef struct State {
    Wide value;
} State;

INLINE State state_of(Element element, idx position) {
    const State state = {(Wide)element};
    return state;
}

INLINE State state_empty(void) {
    return state_of(REDUCER == REDUCE_PRODUCT, 0);
}

INLINE State state_merge(State a, State b) {
    a.value = REDUCER == REDUCE_SUM ? a.value + b.value : a.value * b.value;
    return a;
}

INLINE Element state_first(State a) {
    return (Element)a.value;
}

#elif REDUCER == REDUCE_MOMENTS

typedef double Second;

/* Sums of differences from `pivot`, one of the elements, so that a large mean cancels nothing. */
typedef struct State {
    Wide count, pivot, sum, squares;
} State;

INLINE State state_empty(void) {
    const State state = {0, 0, 0, 0};
    return state;
}

/* A pivot that is not finite would turn an infinite mean into NaN. */
INLINE State state_of(Element element, idx position) {
    const Wide pivot = element - element == 0 ? element : 0, rest = element - pivot;
    const State state = {1, pivot, rest, rest * rest};
    return state;
}

INLINE State state_merge(State a, State b) {
    if (a.count == 0)
        return b;
    const Wide shift = b.count == 0 ? 0 : b.pivot - a.pivot;
    a.squares += b.squares + shift * (2 * b.sum + b.count * shift);
    a.sum += b.sum + b.count * shift;
    a.count += b.count;
    return a;
}

INLINE Element state_first(State a) {
    return (Element)(a.pivot + a.sum / a.count);
}

INLINE Second state_second(State a) {
    const Wide variance = (a.squares - a.sum * (a.sum / a.count)) / a.count;
    return (Second)(variance < 0 ? 0 : variance);
}

#elif REDUCER == REDUCE_EXP_SUM

typedef Element Second;

/* The sum of exp(x - peak), rescaled whenever the peak rises. */
typedef struct State {
    Wide sum;
    Element peak;
} State;

INLINE State state_empty(void) {
    const State state = {0, -INFINITE};
    return state;
}

INLINE State state_of(Element element, idx position) {
    const State state = {1, element};
    return state;
}

/* Equal peaks may be infinite. */
INLINE State state_merge(State a, State b) {
    const bool rises = b.peak > a.peak || b.peak != b.peak;
    const State high = rises ? b : a, low = rises ? a : b;
    const Element gap = low.peak == high.peak ? 0 : low.peak - high.peak;
    const Wide scale = ELEMENT == ELEMENT_F32 ? LIBM(expf)((float)gap) : LIBM(exp)((double)gap);
    const State state = {high.sum + low.sum * scale, high.peak};
    return state;
}

INLINE Element state_first(State a) {
    return a.peak;
}

INLINE Second state_second(State a) {
    return (Second)a.sum + (a.peak - a.peak);
}

#else

#define SEEKS_LARGEST (REDUCER == REDUCE_MAX || REDUCER == REDUCE_ARGMAX)

typedef i64 Second;

/* Not idx, on which the launch that leaves partial states and the one that merges them may differ.
 */
#if LONG_POSITIONS
typedef i64 Position;
#else
typedef i32 Position;
#endif

typedef struct State {
    Element value;
#if RESULTS == 2
    Position position;
#endif
} State;

INLINE State state_of(Element element, i64 position) {
    State state;
    state.value = ELEMENT == ELEMENT_BOOL ? (Element)(element != 0) : element;
#if RESULTS == 2
    state.position = (Position)position;
#endif
    return state;
}

INLINE State state_empty(void) {
    const i64 nowhere = LONG_POSITIONS ? 0x7fffffffffffffff : 0x7fffffff;
#if ELEMENT == ELEMENT_BOOL
    return state_of(!SEEKS_LARGEST, nowhere);
#elif ELEMENT == ELEMENT_I64
    return state_of((i64)((1ULL << 63) - !SEEKS_LARGEST), nowhere);
#else
    return state_of(SEEKS_LARGEST ? -INFINITE : INFINITE, nowhere);
#endif
}

INLINE bool beats(Element a, Element b) {
    return (SEEKS_LARGEST ? a > b : a < b) || (a != a && b == b);
}

INLINE State state_merge(State a, State b) {
#if RESULTS == 2
    if (b.position < a.position)
        return beats(a.value, b.value) ? a : b;
#endif
    return beats(b.value, a.value) ? b : a;
}

INLINE Element state_first(State a) {
    return ELEMENT == ELEMENT_BOOL ? (Element)MASK(a.value != 0) : a.value;
}

#if RESULTS == 2
INLINE Second state_second(State a) {
    return a.position;
}
#endif

#endif

INLINE State state_add(State a, Element element, idx position) {
    return state_merge(a, state_of(element, position));
}

#endif
