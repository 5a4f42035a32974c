/* What a scan has seen so far. Float32 sums and products are carried in double throughout, as they
 * are in PyTorch, and have a vector form; the rest have a general one.
 *
 * A Carry is LANES scans side by side, and a Cursor is one scan that runs across the lanes.
 *
 *     carry_down(carry, values)              replaces the values with their results
 *     cursor_across(cursor, values, count)   does so for up to GROUP vectors
 *     carry_merge(a, b)                      lane by lane
 *     cursor_after(carry)                    has seen all that the lanes have */
#ifndef BALUN_CPU_KERNELS_CARRY_H
#define BALUN_CPU_KERNELS_CARRY_H

#include "cpu/kernels/prelude.h"
#include "emit/kernels/reducers.h"

#if ELEMENT == ELEMENT_F32 && (REDUCER == REDUCE_SUM || REDUCER == REDUCE_PRODUCT)

typedef Doubles Carry;

INLINE Carry carry_start(void) {
    return wide_splat(REDUCER == REDUCE_PRODUCT);
}

INLINE HalfDoubles combine(HalfDoubles a, HalfDoubles b) {
    return REDUCER == REDUCE_SUM ? a + b : a * b;
}

INLINE Carry carry_merge(Carry a, Carry b) {
    return (Carry){combine(a.low, b.low), combine(a.high, b.high)};
}

INLINE void carry_down(Carry *carry, float *values) {
    *carry = carry_merge(*carry, widen(v_load(values)));
    v_store(values, narrow(*carry));
}

/* Shuffles are what a scan costs, so neighbours are first added in pairs, which fill one register.
 * With P pairs in it, a pair's result is the result P pairs before plus the window of P pairs that
 * ends with it. Windows double in width at each level, and reach back into the previous vector. */
#define LEVELS (LANES == 16 ? 3 : LANES / 4)

typedef struct Cursor {
    HalfDoubles results, windows[LEVELS];
} Cursor;

INLINE Cursor cursor_after(Carry carry) {
    Cursor cursor;
    cursor.results = combine(carry.low, carry.high);
    UNROLL
    for (int level = 0; level < LEVELS; level++) {
        cursor.results =
            combine(cursor.results, (HalfDoubles)v_exchange((vf)cursor.results, 2 << level));
        cursor.windows[level] = carry_start().low;
    }
    return cursor;
}

/* The lanes of x move on by `distance`, and the last ones of `before` move in. */
INLINE HalfDoubles shifted(HalfDoubles before, HalfDoubles x, int distance) {
    if (MIRRORED)
        return half_shift(x, before, distance);
    return half_shift(before, x, LANES / 2 - distance);
}

/* Each stage runs over all the vectors, so that the core always has work that is ready. */
INLINE void cursor_across(Cursor *cursor, float (*values)[LANES], int count) {
    Doubles parts[GROUP];
    HalfDoubles windows[GROUP];
    UNROLL
    for (int i = 0; i < count; i++)
        parts[i] = widen_pairs(v_load(values[i]));
    UNROLL
    for (int i = 0; i < count; i++)
        windows[i] = combine(parts[i].low, parts[i].high);
    UNROLL
    for (int level = 0; level < LEVELS; level++) {
        UNROLL
        for (int i = 0; i < count; i++) {
            const HalfDoubles before = cursor->windows[level];
            cursor->windows[level] = windows[i];
            windows[i] = combine(shifted(before, windows[i], 1 << level), windows[i]);
        }
    }
    UNROLL
    for (int i = 0; i < count; i++) {
        const HalfDoubles second = combine(cursor->results, windows[i]);
        const HalfDoubles first =
            combine(shifted(cursor->results, second, 1), MIRRORED ? parts[i].high : parts[i].low);
        parts[i] = MIRRORED ? (Doubles){second, first} : (Doubles){first, second};
        cursor->results = second;
    }
    UNROLL
    for (int i = 0; i < count; i++)
        v_store(values[i], v_zip(narrow_half(parts[i].low), narrow_half(parts[i].high), 0));
}

#else

typedef struct Carry {
    State lane[LANES];
} Carry;

INLINE Carry carry_start(void) {
    Carry carry;
    for (int lane = 0; lane < LANES; lane++)
        carry.lane[lane] = state_empty();
    return carry;
}

INLINE Carry carry_merge(Carry a, Carry b) {
    for (int lane = 0; lane < LANES; lane++)
        a.lane[lane] = state_merge(a.lane[lane], b.lane[lane]);
    return a;
}

INLINE void carry_down(Carry *carry, Element *values) {
    for (int lane = 0; lane < LANES; lane++) {
        carry->lane[lane] = state_add(carry->lane[lane], values[lane], 0);
        values[lane] = state_first(carry->lane[lane]);
    }
}

typedef State Cursor;

INLINE Cursor cursor_after(Carry carry) {
    Cursor cursor = state_empty();
    for (int lane = 0; lane < LANES; lane++)
        cursor = state_merge(cursor, carry.lane[lane]);
    return cursor;
}

INLINE void cursor_across(Cursor *cursor, Element (*values)[LANES], int count) {
    for (int i = 0; i < count; i++) {
        for (int at = 0; at < LANES; at++) {
            const int lane = MIRRORED ? LANES - 1 - at : at;
            *cursor = state_add(*cursor, values[i][lane], 0);
            values[i][lane] = state_first(*cursor);
        }
    }
}

#endif

_Static_assert(sizeof(Carry) <= 32 * LANES, "the schedule has reserved too little");

#endif
