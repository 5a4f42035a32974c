/* Vectors of LANES values, on the compiler's vector extensions: their masks, shuffles, loads and
 * stores. What else depends on the instruction set is in arithmetic.h, halves.h and doubles.h.
 * Builtins are used where GCC and Clang spell them alike, and single instructions of
 * assembly elsewhere: <immintrin.h> alone takes longer to compile than most kernels. */
#ifndef BALUN_CPU_KERNELS_VECTOR_H
#define BALUN_CPU_KERNELS_VECTOR_H

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)

/* UNROLL is for loops whose trip count is known once they are inlined. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL PRAGMA(clang loop unroll(full))
#define NO_UNROLL PRAGMA(clang loop unroll(disable))
#else
#define UNROLL PRAGMA(GCC unroll 64)
#define NO_UNROLL PRAGMA(GCC unroll 1)
#endif
#if defined(LIGHT_HOOK) && LIGHT_HOOK
#define UNROLL_IF_LIGHT UNROLL
#else
#define UNROLL_IF_LIGHT NO_UNROLL
#endif

#define MASK(condition) (-(int)(condition))
#define LIBM(name) __builtin_##name
#define INLINE_EXP

typedef _Bool bool;
enum { false, true };

#include "emit/kernels/scalar.h"

#define VECTOR_OF(type, count) type __attribute__((vector_size((count) * sizeof(type))))
typedef VECTOR_OF(float, LANES) vf;
typedef VECTOR_OF(double, LANES) vd;
typedef VECTOR_OF(i64, LANES) vl;
typedef VECTOR_OF(int, LANES) vi;
typedef VECTOR_OF(unsigned, LANES) vu;
typedef vi vb; /* All ones for true. */

#define ALL_LANES ((lanes_t)((1U << LANES) - 1))

#if defined(__AVX512F__)
#define AVX512 1
#define LANE_NUMBERS ((vi){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif defined(__AVX2__)
#define AVX2 1
#define LANE_NUMBERS ((vi){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANE_NUMBERS ((vi){0, 1, 2, 3})
#endif

/* Subtracting zero keeps the sign of a zero. */
INLINE vf v_splat(float x) {
    return x - (vf){0};
}

/* Four bytes at any address, as they are, in every lane. */
INLINE vf v_splat_word(const void *p) {
    int word;
    __builtin_memcpy(&word, p, sizeof word);
    return (vf)(word + (vi){0});
}

INLINE vf v_load(const void *p) {
    vf x;
    __builtin_memcpy(&x, p, sizeof x);
    return x;
}

INLINE void v_store(void *p, vf x) {
    __builtin_memcpy(p, &x, sizeof x);
}

INLINE lanes_t lanes_below(idx count) {
    return first_lanes(count, LANES);
}

/* The lanes within `extent` of a vector that starts at `at`, a multiple of LANES below it. */
INLINE lanes_t lanes_from(idx at, idx extent) {
    return extent % LANES ? lanes_below(extent - at) : ALL_LANES;
}

INLINE vb lanes_as_mask(lanes_t lanes) {
    return ((1 << LANE_NUMBERS) & (int)lanes) != 0;
}

INLINE lanes_t mask_as_lanes(vb truth) {
#if AVX512
    return __builtin_ia32_cvtd2mask512(truth);
#elif AVX2
    return (lanes_t)__builtin_ia32_movmskps256((vf)truth);
#elif defined(__x86_64__)
    return (lanes_t)__builtin_ia32_movmskps((vf)truth);
#else
    const vi bits = truth & (1 << LANE_NUMBERS);
    return (lanes_t)(bits[0] | bits[1] | bits[2] | bits[3]);
#endif
}

INLINE vf v_where(vb condition, vf a, vf b) {
    return (vf)((condition & (vi)a) | (~condition & (vi)b));
}

/* Lane i is lane from[i] of a followed by b. `from` should be known at compile time. */
INLINE vf v_shuffle(vf a, vf b, vi from) {
#ifdef __clang__
    vf result = a;
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = (from[lane] < LANES ? a : b)[from[lane] % LANES];
    return result;
#else
    return __builtin_shuffle(a, b, from);
#endif
}

INLINE vf v_reverse(vf x) {
    return v_shuffle(x, x, LANES - 1 - LANE_NUMBERS);
}

/* The even (0) or odd (1) lanes of a followed by b. */
INLINE vf v_unzip(vf a, vf b, int parity) {
#if AVX2 /* GCC would take three slower shuffles. */
    const vf in_halves = v_shuffle(a, b, (vi){0, 2, 8, 10, 4, 6, 12, 14} + parity);
    return (vf)__builtin_ia32_permdf256((VECTOR_OF(double, 4))in_halves, 0xd8);
#else
    return v_shuffle(a, b, 2 * LANE_NUMBERS + parity);
#endif
}

/* The first (0) or second (1) half of a[0], b[0], a[1], b[1]... */
INLINE vf v_zip(vf a, vf b, int half) {
    return v_shuffle(a, b, (LANE_NUMBERS >> 1) + (LANE_NUMBERS & 1) * LANES + half * LANES / 2);
}

/* Turns the LANES rows of a square into its columns. */
INLINE void v_transpose(vf *rows) {
    UNROLL
    for (int round = 1; round < LANES; round *= 2) {
        vf zipped[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++)
            zipped[i] = v_zip(rows[i / 2], rows[i / 2 + LANES / 2], i % 2);
        UNROLL
        for (int i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

/* Each lane's neighbour `distance` away, a power of two. */
INLINE vf v_exchange(vf x, int distance) {
    return v_shuffle(x, x, LANE_NUMBERS ^ distance);
}

INLINE float v_sum_across(vf x) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2)
        x += v_exchange(x, distance);
    return x[0];
}

/* Dead lanes touch no memory, and load as zero. */
INLINE vf v_load_lanes(const float *p, lanes_t live) {
#if AVX512
    if (__builtin_constant_p(live) && live == ALL_LANES)
        return v_load(p);
    return __builtin_ia32_loadups512_mask(p, (vf){0}, (unsigned short)live);
#else
    if (__builtin_expect(live == ALL_LANES, 1))
        return v_load(p);
#if AVX2
    return __builtin_ia32_maskloadps256((const vf *)p, lanes_as_mask(live));
#else
    return (vf){live & 1 ? p[0] : 0, live & 2 ? p[1] : 0, live & 4 ? p[2] : 0, live & 8 ? p[3] : 0};
#endif
#endif
}

INLINE void v_store_lanes(float *p, vf x, lanes_t live) {
#if AVX512
    if (__builtin_constant_p(live) && live == ALL_LANES)
        v_store(p, x);
    else
        __builtin_ia32_storeups512_mask(p, x, (unsigned short)live);
#else
    if (__builtin_expect(live == ALL_LANES, 1)) {
        v_store(p, x);
        return;
    }
#if AVX2
    __builtin_ia32_maskstoreps256((vf *)p, lanes_as_mask(live), x);
#else
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            p[lane] = x[lane];
#endif
#endif
}

/* A gather instruction is no faster than separate loads, but it can skip lanes. */
INLINE vf v_gather(const float *p, idx stride, lanes_t live) {
    vf x = {0};
    if (__builtin_constant_p(live) && live == ALL_LANES) {
        UNROLL
        for (idx lane = 0; lane < LANES; lane++)
            x[lane] = p[lane * stride];
        return x;
    }
#if AVX512
    if (stride == (int)(stride * LANES) / LANES)
        return __builtin_ia32_gathersiv16sf(x, p, LANE_NUMBERS * (int)stride, (unsigned short)live,
                                            sizeof(float));
#endif
    for (idx lane = 0; lane < LANES; lane++)
        if (live >> lane & 1)
            x[lane] = p[lane * stride];
    return x;
}

/* Stores to an aligned vector without reading its cache line first. Other threads may see it only
 * after end_streaming. ARM cores notice runs of whole lines by themselves. */
INLINE void v_stream(float *p, vf x) {
#if AVX512 || AVX2
    __asm__("vmovntps %1, %0" : "=m"(*(vf *)p) : "v"(x));
#else
    v_store(p, x);
#endif
}

/* GCC deletes a loop that holds nothing but its own builtin for this. */
INLINE void fetch_line(const void *p) {
#if defined(__x86_64__)
    __asm__ volatile("prefetcht0 %0" : : "m"(*(const char *)p));
#else
    __asm__ volatile("prfm pldl1keep, [%0]" : : "r"(p));
#endif
}

/* For a line that is not wanted for a while. */
INLINE void fetch_line_to_l2(const void *p) {
#if defined(__x86_64__)
    __asm__ volatile("prefetcht1 %0" : : "m"(*(const char *)p));
#else
    __asm__ volatile("prfm pldl2keep, [%0]" : : "r"(p));
#endif
}

INLINE void end_streaming(void) {
#if AVX512 || AVX2
    __asm__ volatile("sfence" ::: "memory");
#endif
}

#endif
